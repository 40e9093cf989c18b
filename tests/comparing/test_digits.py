"""A run that loses most of its digits, where the other keeps them, has a fault."""

import math

import numpy as np
import pytest

from pytest_gpudet._comparing.comparison import parting_of
from tests.comparing.support import both_ways, graph_of, mark, parting

torch = pytest.importorskip("torch")
X = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))[0]
H, FAR, NEAR = X.bfloat16(), X + 300, (X / 10 - 3).bfloat16()
NEAR_THREE = (X[0].sigmoid() / 2 + 2.5).half()
STARTS = X[1].double().sigmoid()


def running_sum(dtype):
    total = torch.zeros(16, dtype=dtype)
    for row in X.abs().view(-1, 16).repeat(3, 1).bfloat16():
        total += row  # running_sum
    return total.float()


def variance(dtype):
    x = FAR if dtype == torch.bfloat16 else FAR.double()
    return ((x * x).mean(0) - x.mean(0) ** 2).float()  # variance


def overflow(dtype):
    x = (X * 200).to(torch.float16 if dtype == torch.bfloat16 else dtype)
    scale = (x * x).mean(1, keepdim=True).rsqrt()  # overflow
    return (x * scale).float()


def large_total(dtype):
    total = torch.full((8,), 2.0**15, dtype=dtype)
    for row in (X.view(-1, 8)[:100] > -1).bfloat16() * 33:
        total = total + row  # large_total
    return (total - 2**15).float()


def one_minus_small(dtype):
    chance = (H.to(dtype) / 2 - 7.5).sigmoid()
    return (1 - chance).log().sum(1).float()  # one_minus_small


def few_differences(dtype):
    x, y = NEAR.view(2, 8, -1)
    if dtype == torch.float32:
        return (x.float() - y.float()).sum(1)
    return (x.sum(1) - y.sum(1)).float()  # few_differences


@pytest.mark.parametrize(
    "case",
    [running_sum, variance, overflow, large_total, one_minus_small, few_differences],
    ids=lambda x: x.__name__,
)
def test_lost_digits_are_a_fault_and_the_cure_is_tried(case):
    found = parting(lambda: case(torch.float32), lambda: case(torch.bfloat16))
    assert (found.verdict, found.loses_digits, mark(found)) == ("differs", True, case.__name__)
    assert "the error falls from" in found.cure


def test_digits_that_no_single_op_loses():
    rows = (X.view(-1, 8)[:100] > -1).half() * 33

    def count(dtype):
        total = torch.full((8,), 2.0**15, dtype=dtype)
        for row in rows:
            total = total + row  # total
        return (total - 2**15).half()

    found = parting(lambda: count(torch.float32), lambda: count(torch.float16))
    assert (found.verdict, found.loses_digits, mark(found)) == ("differs", True, "total")


def horner(x):
    total = x**0
    for n in range(1, 13):
        total = total * x + (-1) ** n * math.comb(12, n)  # horner
    return total


@pytest.mark.parametrize("reference", [torch.float16, torch.float32], ids=str)
def test_digits_that_are_lost_a_few_at_a_time(reference):
    x = NEAR_THREE
    found = parting(lambda: ((x.to(reference) - 1) ** 12).half(), lambda: horner(x))
    assert (found.verdict, found.loses_digits, mark(found)) == ("differs", True, "horner")


def power(x):
    return (x - 1) ** 12


def logistic(x, *, is_square=False):
    """Each turn about doubles an error, with either formula."""
    for _ in range(9):
        x = 1 - (2 * x - 1) ** 2 if is_square else 4 * x * (1 - x)
    return x


def test_a_float64_reference_shows_what_it_would_lose():
    wide = NEAR_THREE.double()
    for found in both_ways(lambda: power(wide), lambda: horner(NEAR_THREE)):
        assert (found.verdict, found.loses_digits, mark(found)) == ("differs", True, "horner")
        assert "the error falls from" in found.cure
    assert torch.equal(wide, NEAR_THREE.double())


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_an_ill_conditioned_problem_is_no_fault(convert):
    x = STARTS.half()
    for found in both_ways(
        lambda: logistic(convert(x.double())), lambda: logistic(x, is_square=True)
    ):
        assert found.verdict == "rounding"
        assert max(found.errors) > 0.1


def test_the_rounding_of_an_input_counts_for_the_reference_too():
    x = 1 + STARTS / 64
    found = parting(lambda: x**512, lambda: ((x.half() ** 8) ** 8) ** 8)
    assert found.verdict == "rounding"
    assert found.errors[0] > 0.05


def test_a_float64_reference_in_jax():
    jax = pytest.importorskip("jax")

    def in_float64(function, x):
        with jax.enable_x64(True):
            return jax.jit(function)(x.astype("float64"))

    x, starts = (jax.numpy.asarray(each.half().numpy()) for each in (NEAR_THREE, STARTS))
    for found in both_ways(lambda: in_float64(power, x), lambda: horner(x)):
        assert (found.verdict, found.loses_digits, mark(found)) == ("differs", True, "horner")
    found = parting(lambda: in_float64(logistic, starts), lambda: logistic(starts, is_square=True))
    assert found.verdict == "rounding"
    assert found.errors[0] > 0.1


def test_a_loss_is_undecided_if_the_reference_cannot_be_rounded():
    def points():
        return torch.arange(128, 144) / 64

    def lossy():
        return horner(points())

    def in_numpy():
        x = points().numpy().astype(np.float64)
        return power(x)

    def changes_its_input():
        x = points().double()
        return lambda: x.sub_(1) ** 12

    known = power(points().double())
    for found in (
        *both_ways(in_numpy, lossy),
        *both_ways(lambda: known, lossy),
        parting(changes_its_input(), lossy),
        parting(lossy, changes_its_input()),
    ):
        assert (found.verdict, mark(found)) == ("undecided", "horner")
        assert "over half of its digits" in found.doubt


@pytest.mark.parametrize(("formula", "verdict"), [(power, "undecided"), (horner, "rounding")])
def test_stored_traces_pass_a_loss_only_if_their_formula_is_the_same(formula, verdict):
    graphs = graph_of(lambda: horner(NEAR_THREE)), graph_of(lambda: formula(NEAR_THREE.double()))
    assert parting_of(*graphs).verdict == parting_of(*graphs[::-1]).verdict == verdict


def test_a_sound_comparison_with_float64_makes_no_experiment():
    calls = []

    def reference():
        calls.append(None)
        return power(NEAR_THREE.double())

    assert parting(reference, lambda: power(NEAR_THREE)).verdict == "rounding"
    assert len(calls) == 1


def test_digits_that_a_custom_backward_loses_a_few_at_a_time():
    def gradient(is_expanded):
        class Power(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return (x - 1) ** 13 / 13e3

            @staticmethod
            def backward(context, incoming):
                [x] = context.saved_tensors
                return incoming * (horner(x) if is_expanded else (x - 1) ** 12) / 1e3

        x = NEAR_THREE.clone().requires_grad_()
        return torch.autograd.grad(Power.apply(x).sum(), x)

    found = parting(lambda: gradient(False), lambda: gradient(True))
    assert (found.verdict, found.loses_digits, mark(found)) == ("differs", True, "horner")


def test_a_formula_that_cancels_is_blamed_if_both_runs_round_its_inputs_alike():
    x = H.abs() + 30

    def gap(is_direct):
        root = (x * x + 8).sqrt()
        if is_direct:
            return root - x  # cancels
        return 8 / (root + x)

    found = parting(lambda: gap(False), lambda: gap(True))
    assert (found.loses_digits, mark(found)) == (True, "cancels")
    assert "the error falls from" in found.cure


@pytest.mark.parametrize("row", [7, 8, 10, 13])
def test_a_recurrence_that_passes_near_zero_loses_no_digits_there(row):
    def returns(rewards):
        found = [0]
        for reward in rewards:
            found.append(reward + 0.99 * found[-1])
        return found[1:]

    rewards = H.view(-1, 128)[row]
    found = parting(
        lambda: np.array(returns(rewards.tolist())), lambda: torch.stack(returns(rewards))
    )
    assert found.verdict == "rounding"


def test_a_single_number_that_loses_all_of_its_digits_is_a_fault():
    def run(dtype):
        kept, x = (1 - torch.linspace(1e-4, 0.02, 1000).to(dtype)).cumprod(0).float(), X
        for step in range(200, 0, -40):
            now, then, noise = kept[step], kept[step - 40], (x @ X / 8).half().float().tanh()
            clean = (x - (1 - now).sqrt() * noise) / now.sqrt()
            x = then.sqrt() * clean + (1 - then).sqrt() * noise
        return x

    assert parting(lambda: run(torch.float32), lambda: run(torch.float16)).loses_digits


def test_digits_that_float8_loses_are_said_to_be_lost_in_it():
    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    found = parting(x.tanh, lambda: x.to(torch.float8_e4m3fn).float().tanh())
    assert found.loses_digits
    assert "in float8_e4m3fn" in found.why
