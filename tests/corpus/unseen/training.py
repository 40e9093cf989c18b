"""Training loops that take two passes, clip by example, alternate players or average weights."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from tests.corpus.variant import program


def _network(v, inputs, outputs):
    return v.convert(nn.Sequential(nn.Linear(inputs, 12), nn.ELU(), nn.Linear(12, outputs)))


def _parameters(*nets):
    return [p.detach() for net in nets for p in net.parameters()]


def sharpness_aware(v):
    start, x, y = _network(v, 6, 4), v.randn(10, 6), torch.randint(4, (10,))

    def descend(net):
        with v.autocast():
            scores = net(x)
        F.cross_entropy(scores.float(), y).backward()

    def run():
        net = copy.deepcopy(start)
        weights = list(net.parameters())
        optimizer = torch.optim.SGD(weights, 0.2, momentum=0.8, foreach=v.alt("foreach"))
        for _ in range(2):
            optimizer.zero_grad()
            descend(net)
            with torch.no_grad():
                saved = [p.clone() for p in weights]
                if v.alt("norm_of_norms"):
                    total = torch.stack([p.grad.float().norm() for p in weights]).norm()
                else:
                    total = torch.cat([p.grad.float().flatten() for p in weights]).norm()
                for p in weights:
                    norm = p.grad.norm() if v.bug("norm_of_each", at="/ norm") else total
                    p.add_(p.grad * (0.1 * v.off("radius") / norm))
            if not v.bug("first_gradient_kept", at=r"\.backward\("):
                optimizer.zero_grad()
            descend(net)
            with torch.no_grad():
                if not v.bug("not_moved_back", at=r"optimizer\.step"):
                    torch._foreach_copy_(weights, saved)
            optimizer.step()
        return _parameters(net)

    return run


def private_gradients(v):
    x, y, start = v.randn(8, 6), v.randn(8, 3), v.randn(6, 3, scale=0.3)
    noises = v.randn(3, 6, 3)

    def loss(weight, x, y):
        with v.autocast():
            output = (x @ weight).tanh()
        return (output.float() - y).square().sum()

    def run():
        weight = start
        for noise in noises:
            if v.alt("vmap"):
                each = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weight, x, y)
            else:
                leaf = weight.detach().requires_grad_()
                rows = zip(x, y, strict=True)
                each = torch.stack([torch.autograd.grad(loss(leaf, *row), leaf)[0] for row in rows])
            factors = 4 / each.flatten(1).norm(dim=1)
            if not v.bug("small_ones_grow", at=r"factors\["):
                factors = factors.clamp(max=1)
            total = (each * factors[:, None, None]).sum(0)
            total = total + noise * (0.1 if v.bug("noise_ignores_bound") else 0.1 * 4)
            weight = weight - 0.1 * total / (8 * v.off("expected_batch"))
        return weight

    return run


def adversarial(v):
    players = _network(v, 4, 6), _network(v, 6, 1)
    real, codes = v.randn(2, 8, 6, mean=0.5), v.randn(2, 8, 4)

    def run():
        maker, critic = copy.deepcopy(players)
        options = {"lr": 0.02, "eps": 1e-2, "foreach": v.alt("foreach")}
        options["alpha"] = 0.99 if v.bug("default_smoothing", at=r"_optimizer\.step") else 0.9
        maker_optimizer = torch.optim.RMSprop(maker.parameters(), **options)
        critic_optimizer = torch.optim.RMSprop(critic.parameters(), **options)
        for samples, code in zip(real, codes, strict=True):
            with v.autocast():
                fakes = maker(code)
                if v.alt("one_batch"):
                    on_real, on_fake = critic(torch.cat([samples, fakes.detach()])).chunk(2)
                else:
                    on_real, on_fake = critic(samples), critic(fakes.detach())
            if not v.bug("critic_not_cleared", at=r"\.backward\("):
                critic_optimizer.zero_grad()
            (F.softplus(-on_real.float()) + F.softplus(on_fake.float())).mean().backward()
            critic_optimizer.step()
            with v.autocast():
                scores = critic(fakes).float()
            losses = -F.softplus(scores) if v.bug("saturating_loss") else F.softplus(-scores)
            maker_optimizer.zero_grad()
            losses.mean().backward()
            maker_optimizer.step()
        return _parameters(maker, critic)

    return run


def layerwise_rates(v):
    """LAMB on master weights in float32, with a warm-up, and an average of the iterates."""
    x, y, start = v.randn(12, 6), v.randn(12, 4), v.randn(6, 4, scale=0.4)

    def run():
        weight = start.float()
        first, second, average = (torch.zeros(6, 4) for _ in range(3))
        for step in range(1, 4):
            leaf = weight.to(x.dtype).detach().requires_grad_()
            with v.autocast():
                output = x @ leaf
            gradient = torch.autograd.grad(F.huber_loss(output.float(), y.float()), leaf)[0].float()
            if v.alt("in_place"):
                first.lerp_(gradient, 0.1)
                second.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
            else:
                first, second = 0.9 * first + 0.1 * gradient, 0.99 * second + 0.01 * gradient**2
            debiased = second / (1 if v.bug("no_bias_correction") else 1 - 0.99**step)
            adam = first / (1 - 0.9**step) / (debiased.sqrt() + 1e-2)
            update = adam + 0.05 * weight
            trust = weight.norm() / (adam if v.bug("trust_without_decay") else update).norm()
            warmed = (step - 1 if v.bug("warm_up_from_zero", at="warmed") else step) / 2
            weight = weight - 0.1 * min(warmed, 1) * trust * update
            average += (weight - average) / (step + 1 if v.bug("average_count") else step)
        return weight.to(x.dtype), average.to(x.dtype)

    return run


PROGRAMS = [*map(program, [sharpness_aware, private_gradients, adversarial, layerwise_rates])]
