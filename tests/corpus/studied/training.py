"""Training loops with schedules, parameter groups, running statistics and their own optimizers."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from tests.corpus.variant import program


def _classifier(v, *middle):
    net = nn.Sequential(nn.Linear(8, 16), *middle, nn.Softsign(), nn.Linear(16, 5))
    return v.convert(net), v.randn(4, 12, 8), torch.randint(5, (4, 12))


def _weights(net):
    return {name: each.detach() for name, each in net.state_dict().items()}


def fine_tuning(v):
    start, batches, labels = _classifier(v, nn.LayerNorm(16))

    def loss_of(scores, y):
        class_weights = torch.tensor([1.0, 2, 1, 0.5, 1])
        if not v.alt("own_weighting"):
            return F.cross_entropy(scores.float(), y, class_weights)
        losses = F.cross_entropy(scores.float(), y, reduction="none") * class_weights[y]
        return (
            losses.mean() if v.bug("weights_not_counted") else losses.sum() / class_weights[y].sum()
        )

    def run():
        net = copy.deepcopy(start)
        matrices, vectors = ([p for p in net.parameters() if p.ndim == n] for n in (2, 1))
        decay = 0.1 if v.bug("biases_decay", at=r"optimizer\.step") else 0
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": decay}]
        kind = getattr(torch.optim, v.pick("optimizer", "Adagrad", "Adamax", "Adadelta"))
        optimizer = kind(groups, 0.05, weight_decay=0.1, eps=1e-2, foreach=v.alt("foreach"))
        length = 5 if v.bug("schedule_length", at=r"optimizer\.step") else 4
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
        for step in range(3):
            batch = 1 if v.bug("batch_repeated", at=r"net\(batches") and step == 2 else step
            with v.autocast():
                scores = net(batches[batch])
            loss_of(scores, labels[batch]).backward()
            nn.utils.clip_grad_value_(net.parameters(), 0.05 * v.off("clip_value"))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return _weights(net)

    return run


def running_statistics(v):
    start, batches, labels = _classifier(v, nn.BatchNorm1d(16))

    def normalize(norm, x):
        if not v.alt("own_norm"):
            return norm(x)
        variance, mean = torch.var_mean(x.float(), 0, correction=0)
        with torch.no_grad():
            unbiased = (
                variance
                if v.bug("biased_running_variance", at="running_var")
                else variance * 12 / 11
            )
            norm.running_var.copy_(0.9 * norm.running_var + 0.1 * unbiased)
            norm.running_mean.lerp_(mean.to(norm.weight.dtype), 0.1 * v.off("momentum"))
            norm.num_batches_tracked += 1
        if v.bug("statistics_detached", at=r"x - mean|var_mean"):
            mean = mean.detach()
        return ((x - mean) * (variance + norm.eps).rsqrt() * norm.weight + norm.bias).to(x.dtype)

    def run():
        net = copy.deepcopy(start)
        optimizer = torch.optim.SGD(net.parameters(), 0.2, foreach=v.alt("foreach"))
        for x, y in zip(batches[:2], labels, strict=False):
            optimizer.zero_grad()
            with v.autocast():
                scores = net[2:](normalize(net[1], net[0](x)))
            F.cross_entropy(scores.float(), y).backward()
            optimizer.step()
        return _weights(net)

    return run


def orthogonalized_updates(v):
    x, y, start = v.randn(16, 8), v.randn(16, 6), v.randn(8, 6, scale=0.3)

    def orthogonal(update):
        update = update.float() / update.float().norm()
        for _ in range(3):
            cubic = 0.5 * v.off("coefficient", at=r"cubic \*|-cubic")
            if v.alt("addmm"):
                update = torch.addmm(update, update @ update.T, update, beta=1.5, alpha=-cubic)
            else:
                update = 1.5 * update - cubic * update @ (update.T @ update)
        return update

    def run():
        weight, momentum = start.clone().requires_grad_(), torch.zeros_like(start)
        for _ in range(3):
            with v.autocast():
                loss = F.mse_loss((x @ weight).float(), y.float())
            (gradient,) = torch.autograd.grad(loss, weight)
            with torch.no_grad():
                momentum.mul_(0.9).add_(gradient, alpha=0.1 if v.bug("dampened") else 1)
                update = orthogonal(gradient + 0.9 * momentum)
                if v.bug("decay_after_update"):
                    weight.sub_(update, alpha=0.1).mul_(0.98)
                else:
                    weight.mul_(0.98).sub_(update, alpha=0.1)
        return weight.detach()

    return run


def target_network(v):
    start, states, actions = _classifier(v)
    rewards = v.randn(4, 12)

    def run():
        net, target = copy.deepcopy(start), copy.deepcopy(start).requires_grad_(False)
        optimizer = torch.optim.SGD(net.parameters(), 0.3)
        for step in range(3):
            with v.autocast():
                values = net(states[step]).gather(1, actions[step, :, None])[:, 0]
                with torch.no_grad():
                    future = (net if v.bug("no_target_network") else target)(states[step + 1])
            goal = rewards[step].float() + 0.9 * future.float().amax(1)
            optimizer.zero_grad()
            F.smooth_l1_loss(
                values.float(), goal, beta=0.5 if v.bug("huber_beta") else 1
            ).backward()
            optimizer.step()
            with torch.no_grad():
                slow, fast = list(target.parameters()), list(net.parameters())
                if v.alt("foreach"):
                    torch._foreach_lerp_(slow, fast, 0.25)
                    continue
                for old, new in zip(slow, fast, strict=True):
                    old.copy_(0.75 * old + 0.25 * v.off("polyak") * new)
        return _weights(net), _weights(target)

    return run


PROGRAMS = [
    *map(program, [fine_tuning, running_statistics, orthogonalized_updates, target_network])
]
