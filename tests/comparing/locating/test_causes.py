"""The line that is named made the wrong array. It did not merely read it."""

import numpy as np
import pytest

from pytest_gpudet._patching.callers import source_line
from pytest_gpudet._report.parting import describe
from tests.comparing.support import mark, parting

torch = pytest.importorskip("torch")
F = torch.nn.functional
_own = torch.Generator().manual_seed(0)
X, W = torch.randn(2, 12, 12, generator=_own)


def interleaved(groups):
    hidden = (X @ W).tanh()
    if groups is None:
        mixed = F.channel_shuffle(hidden[..., None], 3)[..., 0]
    else:
        mixed = hidden.view(12, groups, -1).transpose(1, 2).reshape(12, 12)  # interleaved
    return (mixed * W).sum(1)


@pytest.mark.parametrize("reference", [3, None])
def test_a_copy_that_puts_the_elements_in_another_order(reference):
    found = parting(lambda: interleaved(reference), lambda: interleaved(4))
    assert mark(found) == "interleaved"
    assert "another order" in found.why


@pytest.mark.parametrize("library", [np, torch], ids=lambda x: x.__name__)
def test_a_line_that_computes_an_old_value_again(library):
    points, first = (X.numpy(), W.numpy()) if library is np else (X, W)

    def relaxed(is_stale):
        residual = points - first
        second = first + 0.5 * residual
        residual = points - (first if is_stale else second)  # stale
        return second + 0.5 * residual

    assert mark(parting(lambda: relaxed(False), lambda: relaxed(True))) == "stale"


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_step_that_changes_nothing_and_is_then_repeated(is_fused):
    def descended(first, is_fused=False):
        weight, velocity = W, torch.zeros(12, 12)
        for step in range(first, first + 3):
            gradient = X.T @ (X @ weight).tanh()
            velocity = velocity.lerp(gradient, 0.5) if is_fused else (velocity + gradient) / 2
            rate = 0.01 * step / weight.norm()  # rate
            weight = weight - rate * velocity
        return weight

    assert mark(parting(lambda: descended(1), lambda: descended(0, is_fused))) == "rate"


def test_a_single_number_that_goes_into_a_rewritten_formula():
    def turned(angle, is_expanded):
        angle = torch.tensor(0.25) + angle  # angle
        if not is_expanded:
            return (X + angle).sin()
        first = X.sin() * angle.cos()
        return first + X.cos() * angle.sin()

    assert mark(parting(lambda: turned(0.5, False), lambda: turned(0.6, True))) == "angle"


def test_several_ops_that_are_applied_twice():
    def normalized(x):
        scale = x.square().mean(1, keepdim=True).rsqrt()
        return x * scale * W[0]

    def twice():
        hidden = normalized(X)
        hidden = normalized(hidden)  # twice
        return torch.cat([hidden @ half for half in W.chunk(2, 1)], 1)

    found = parting(lambda: normalized(X) @ W, twice)
    assert any(line.endswith(f":{twice.__code__.co_firstlineno + 2}") for line in found.stack)


def test_a_port_to_numpy_is_narrowed_down_in_the_reference():
    def reference():
        weights = (X.abs() + 1).log() + 1
        return F.normalize(weights * W)

    def port():
        x, w = X.numpy(), W.numpy()
        weights = np.log(np.abs(x) + 1.2) + 1  # smoothed
        scaled = weights * w
        return scaled / np.linalg.norm(scaled, axis=1, keepdims=True)

    assert mark(parting(reference, port)) == "smoothed"


def test_an_op_that_is_left_out_has_a_line_in_each_run():
    def whole():
        hidden = (X @ W).tanh()
        hidden = hidden / 2  # halved
        return hidden @ W

    def lacking():
        hidden = (X @ W).tanh()
        return hidden @ W  # lacks

    found = parting(whole, lacking)
    assert (mark(found), found.op, found.is_confirmed) == ("lacks", "aten.div", True)
    assert source_line(found.other.where).endswith("# halved")
    assert "The runs diverge at" in describe(found)


def test_an_op_that_shared_code_leaves_out_is_named_with_the_line_that_lacks_it():
    def layers(is_halved):
        hidden = (X @ W).tanh()
        if is_halved:
            hidden = hidden / 2  # halved
        return hidden @ W  # lacks

    found = parting(lambda: layers(True), lambda: layers(False))
    assert (mark(found), found.shows.op, found.shows_input) == ("halved", "aten.mm", "self")
    assert source_line(found.shows.where).endswith("# lacks")


def test_a_gradient_that_is_left_over_from_another_loss_is_named_where_it_is_added_to():
    def trained(clears):
        maker, critic = (torch.nn.Parameter(each / 4) for each in (X, W))
        optimizers = [torch.optim.SGD([each], 0.1) for each in (maker, critic)]
        for noise in W.view(3, 4, 12):
            fakes = (noise @ maker).tanh()
            if clears:
                optimizers[1].zero_grad()
            loss = F.softplus(F.linear(fakes.detach(), critic)).mean()
            loss.backward()  # added
            optimizers[1].step()
            optimizers[0].zero_grad()
            F.softplus(-F.linear(fakes, critic)).mean().backward()
            optimizers[0].step()
        return maker, critic

    assert mark(parting(lambda: trained(True), lambda: trained(False))) == "added"
