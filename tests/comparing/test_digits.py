"""A run that loses most of its digits, where the other keeps them, has a fault."""

import math

import pytest

from tests.comparing.support import mark, parting

torch = pytest.importorskip("torch")
X = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))[0]
H, FAR, NEAR = X.bfloat16(), X + 300, (X / 10 - 3).bfloat16()
NEAR_THREE = (X[0].sigmoid() / 2 + 2.5).half()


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
    total = torch.ones_like(x)
    for power in range(1, 13):
        total = total * x + (-1) ** power * math.comb(12, power)  # horner
    return total


@pytest.mark.parametrize("reference", [torch.float16, torch.float32], ids=str)
def test_digits_that_are_lost_a_few_at_a_time(reference):
    x = NEAR_THREE
    found = parting(lambda: ((x.to(reference) - 1) ** 12).half(), lambda: horner(x))
    assert (found.verdict, found.loses_digits, mark(found)) == ("differs", True, "horner")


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
