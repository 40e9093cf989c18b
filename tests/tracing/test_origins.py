"""Which of several lines is to blame, in this process. Each case's is marked with its name."""

import itertools
import linecache
import random
import time

import numpy as np
import pytest

from pytest_gpudet import assert_batch_invariant
from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis.locate import traced
from pytest_gpudet._runs.scope import trial_scope
from pytest_gpudet._tracing.divergence import Divergence

LOG, RNG, PLAIN = np.random.default_rng(1), np.random.default_rng(2), random.Random(3)
X = np.arange(1000.0)
turns, coins = itertools.count(), itertools.cycle([True, False, False, True])
CASES, NOW = [], time.time()


def case(function):
    CASES.append(function)
    return function


def early(x):
    return x + LOG.random(len(x))  # scaled_in_place stored branched seeded counted hidden_away


def late(x):
    return x * RNG.random(len(x))  # printed warmed_up


@case
def printed():
    rows = LOG.choice(len(X), 3)
    print(X[rows])
    return late(X)


@case
def warmed_up():
    for _ in range(20):
        early(X)
    return late(X)


@case
def scaled_in_place():
    x = early(X)
    x = x * RNG.random(len(x))
    return [x]


@case
def stored():
    kept = []
    kept.append(early(X))
    y = late(X)
    return y + kept.pop()


@case
def branched():
    x, scale = early(X), 1
    if x[0] > 2:
        scale = 2
    return late(X) * scale


@case
def seeded():
    x = early(X)
    rng = np.random.default_rng(int(x[0] * 1e9))
    return rng.random(3)


@case
def counted():
    """A sum that follows the draw, by a way that no trace shows."""
    put, take = (queue := []).append, queue.pop
    put(early(X))
    return np.sum(take())


@case
def hidden_away():
    def inner(x):
        x = x * RNG.random(len(x))
        return [x]

    return inner(early(X))


def jitter(rng):
    return rng.uniform(0.9, 1.1)  # a_float a_list an_argument


def offset(n):
    return PLAIN.randrange(n)  # an_int


def coin():
    return next(coins)  # a_branch a_branch_on_other_data


def flip(x):
    if coin():
        x = x[::-1]
    return x


def double(n):
    return 2 * n


@case
def a_float():
    return X * jitter(RNG)


@case
def a_list():
    return np.array([jitter(RNG) for _ in range(3)])


@case
def an_argument():
    return X * double(1 + jitter(RNG))


@case
def an_int():
    return np.roll(X, offset(900))


@case
def a_branch():
    return flip(X), flip(X)


@case
def a_branch_on_other_data():
    return flip(X), flip(-X)


@case
def a_helper_that_passes_a_number_on():
    order = PLAIN.sample
    numbers = [double(n) for n in order(range(99), 99)]  # a_helper_that_passes_a_number_on
    return np.array(numbers)


@case
def a_lambda():
    steps = [
        lambda x: np.tanh(x),
        lambda x: x + next(turns),  # a_lambda
    ]
    return steps[1](steps[0](X))


def marks(where):
    file, _, line = where.rpartition(":")
    return linecache.getline(file, int(line)).partition("  # ")[2].split()


def partings(function):
    traces = []
    for _ in range(2):
        with trial_scope(traced(Conditions(0), NOW)) as (trial, _):
            function()
        traces.append(trial.observed.trace)
    return [marks(each.place.where) for each in Divergence(*traces).suspects()]


@pytest.mark.parametrize("function", CASES)
def test_the_line_to_blame(function):
    [found] = partings(function)
    assert function.__name__ in found


def test_an_op_whose_draw_goes_nowhere_is_no_source():
    torch = pytest.importorskip("torch")
    log, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)

    class Layer(torch.nn.Module):
        def forward(self, x):
            self.preview = x[torch.randperm(len(x), generator=log)]
            return x * torch.rand(x.shape, generator=own)  # noise

    def used():
        x = torch.rand(9, generator=log).add(1)  # first
        return x * torch.rand(9, generator=own)  # second

    layer = Layer()
    assert partings(lambda: layer(layer(torch.arange(99.0)))) == [["noise"]] * 2
    assert partings(used) == [["first"], ["second"]]


def test_a_call_from_a_lambda_is_followed():
    def center(x):
        return x - x.mean(0)  # mean

    with pytest.raises(
        AssertionError, match=r"The results diverge in numpy\.ndarray\.mean"
    ) as raised:
        assert_batch_invariant(lambda x: center(x + 1), np.sqrt(X[:12]).reshape(4, 3))
    assert marks(f"{__file__}:{str(raised.value).rpartition(':')[2]}") == ["mean"]
