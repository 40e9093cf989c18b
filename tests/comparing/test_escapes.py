"""Values that leave PyTorch, as numbers, arrays or answers, neither hide a change nor feign one."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from pytest_gpudet._comparing.comparison import parting_of
from tests.comparing.support import AGREES, both_ways, graph_of, mark, parting

torch = pytest.importorskip("torch")
F = torch.nn.functional
X, Y = torch.randn(2, 32, 16, generator=torch.Generator().manual_seed(0))
W = Y[:16] / 4
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def batch_losses(dtype, size):
    batches = zip(X.to(dtype).split(size), Y.to(dtype).split(size), strict=True)
    return [(F.mse_loss(x, y).item(), len(x)) for x, y in batches]


@DTYPES
@pytest.mark.parametrize("size", [4, 8, 10, 16])
@pytest.mark.parametrize("finish", [float, math.exp])
def test_losses_that_python_averages_agree_with_the_whole(dtype, size, finish):
    def whole():
        return finish(F.mse_loss(X.to(dtype), Y.to(dtype)).item())

    def averaged():
        total = sum(loss * count for loss, count in batch_losses(dtype, size))
        return finish(total / len(X))

    assert {each.verdict for each in both_ways(whole, averaged)} <= AGREES


@DTYPES
def test_a_mean_of_means_that_python_takes_differs(dtype):
    def whole():
        return math.exp(F.mse_loss(X.to(dtype), Y.to(dtype)).item())

    def averaged():
        losses = [loss for loss, _ in batch_losses(dtype, 11)]
        return math.exp(sum(losses) / len(losses))

    assert {each.verdict for each in both_ways(whole, averaged)} == {"differs"}


@DTYPES
@pytest.mark.parametrize("convert", [lambda x: x.numpy(), np.asarray], ids=["numpy", "asarray"])
def test_numpy_at_the_end_hides_no_change_that_came_before_it(dtype, convert):
    x, w = X.to(dtype), W.to(dtype)

    def layer(rows, approximate="none"):
        return F.gelu(rows @ w, approximate=approximate)  # gelu

    def whole():
        return convert(layer(x).float()).mean(0)

    def in_batches(approximate):
        hidden = [layer(each, approximate) for each in x.split(8)]
        return np.concatenate([convert(each.float()) for each in hidden]).mean(0)

    assert parting(whole, lambda: in_batches("none")).verdict in AGREES
    found = parting(whole, lambda: in_batches("tanh"))
    assert (found.verdict, mark(found)) == ("differs", "gelu")


def test_an_array_still_shares_its_memory_when_the_exact_values_steer():
    def run(dtype):
        hidden = (X.to(dtype) @ W.to(dtype)).float()
        hidden.numpy()[0] = 0
        return hidden.numpy().sum(0)

    def reference():
        return (X @ W)[1:].sum(0).numpy()

    assert parting(reference, lambda: run(torch.bfloat16)).verdict == "rounding"


@pytest.mark.parametrize(("total", "verdict"), [(2.0, "rounding"), (2.001, "differs")])
@pytest.mark.parametrize("has_settled", [torch.equal, partial(torch.allclose, rtol=1e-9, atol=0)])
def test_a_loop_that_stops_once_rounding_stalls_it(has_settled, total, verdict):
    squares = X.abs().bfloat16() + 1

    def roots():
        guess = squares
        for _ in range(200):
            guess, last = (guess + squares / guess) / total * 0.5 + guess * 0.5, guess
            if has_settled(guess, last):
                break
        return guess

    assert parting(squares.sqrt, roots).verdict == verdict


@pytest.mark.parametrize(("scale", "verdict"), [(1.0, "rounding"), (1.001, "differs")])
def test_an_array_that_is_compared_with_its_own_maximum_from_numpy(scale, verdict):
    def by_index():
        scores = X @ W
        return scores * F.one_hot(scores.argmax(1), 16)

    def by_value():
        scores = (X[:, :, None] * W).sum(1)
        return scores * (scores == torch.tensor(scores.numpy().max(1))[:, None]) * scale

    assert parting(by_index, by_value).verdict == verdict


def test_no_line_is_confirmed_for_what_another_thread_has_computed():
    def pooled():
        with ThreadPoolExecutor(2) as pool:
            return torch.cat(list(pool.map(lambda x: x @ W, (X * 1.01).chunk(2)))).tanh()

    found = parting(lambda: (X @ W).tanh(), pooled)
    assert (found.verdict, found.is_confirmed) == ("differs", False)
    assert any("another thread" in each for each in found.remarks)


def test_a_write_through_numpy_is_placed_at_its_line():
    x = torch.randn(6, 6, generator=torch.Generator().manual_seed(0))

    def scaled():
        y = x.exp()
        view = y.numpy()
        view *= 0.303  # write
        return y @ x

    assert mark(parting(lambda: (x.exp() * 0.3) @ x, scaled)) == "write"


def test_a_write_that_only_a_later_op_notices_is_not_said_to_be_on_that_line():
    x = torch.randn(6, 6, generator=torch.Generator().manual_seed(0))

    def scaled(factor):
        array = np.empty((6, 6), np.float32)
        y = torch.from_numpy(array).copy_(x.exp())
        array *= factor
        return y @ x

    found = parting(lambda: (x.exp() * 0.3) @ x, lambda: scaled(0.303))
    assert (found.verdict, found.is_confirmed) == ("differs", False)
    assert "before this line reads it" in found.why


def test_rounded_numbers_that_go_back_into_a_tensor_are_no_change_in_a_stored_trace():
    x = X.bfloat16()

    def by_parts():
        total = sum(each.exp().mean().item() * len(each) for each in x.chunk(4))
        sums = torch.tensor([total, len(x)])
        return sums[0] / sums[1]

    assert (
        parting_of(graph_of(by_parts), graph_of(lambda: x.exp().mean().float())).verdict in AGREES
    )


def test_a_literal_that_equals_a_rounded_number_keeps_its_exact_value():
    def scaled(last):
        assert (X.bfloat16() * 3).sigmoid().max().item() == 1
        return X[:, :4].bfloat16() * torch.tensor([1.0, 2.0, 3.0, last]).bfloat16()

    graphs = graph_of(lambda: scaled(4.0)), graph_of(lambda: scaled(4.03125))
    assert parting_of(*graphs).verdict == "differs"
