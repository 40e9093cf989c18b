"""A difference is followed through variables, containers and branches. Each case marks its line."""

import asyncio
import collections
import contextlib
import dataclasses
import random

import numpy as np
import pytest

from pytest_gpudet import record
from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis.locate import traced
from pytest_gpudet._runs.scope import trial_scope
from pytest_gpudet._tracing.divergence import Divergence
from tests.tracing.test_origins import marks
from tests.tracing.test_set_order import ARRANGED

torch = pytest.importorskip("torch")
PLAIN, RNG, X = random.Random(1), np.random.default_rng(0), np.arange(8.0)
WORDS, CASES = [f"w{n}" for n in range(12)], []
flag = arranged = None  # they differ between the two runs, in code that is not traced


def case(function):
    CASES.append(function)
    return function


@case
def scalar_branch():
    scale = 1
    if flag():  # scalar_branch
        scale = 2
    return X * scale


@case
def loop_branch():
    x = X
    for i in range(4):
        if flag() == i % 2:  # loop_branch
            x = x[::-1] + i
        x = x * 2
    return x


@case
def loop_branch_with_ops():
    x = torch.arange(4.0)
    for i in range(4):
        if flag() == i % 2:  # loop_branch_with_ops
            x = x + 1
            x = x * 3
        x = x * 2
    return x


def pick():
    if flag():  # early_scalar
        return 1
    return 2


@case
def early_scalar():
    return X * pick()


@case
def in_dict():
    cfg = {"lr": PLAIN.random(), "n": 3}  # in_dict
    y = X * cfg["n"]
    return y * cfg["lr"]


@dataclasses.dataclass
class Cfg:
    lr: float
    tag: str = ""


@case
def in_attribute():
    cfg = Cfg(1.0)
    cfg.lr = PLAIN.random()  # in_attribute
    return X * cfg.lr


@case
def beside_a_harmless_attribute():
    cfg = Cfg(1.0, str(flag()))
    y = X * cfg.lr
    return y * cfg.lr + RNG.random(8)  # beside_a_harmless_attribute


def fill(out):
    out.append(PLAIN.random())  # callee_append


@case
def callee_append():
    out = []
    fill(out)
    return np.array(out)


def gen():
    for _ in range(3):
        yield PLAIN.random()  # generator


@case
def generator():
    total = 0
    for v in gen():
        total += v
    return X * total


@case
def closure():
    k = PLAIN.random()  # closure

    def f(x):
        return x * k

    return f(X)


@case
def with_return():
    def f():
        with contextlib.nullcontext():
            return RNG.random(3)  # with_return

    return f() + 1


@case
def exception():
    try:
        [1][int(flag())]  # exception
        y = X + 1
    except IndexError:
        y = X + 2
    return y * 2


@case
def chosen_tensor():
    a, b = torch.ones(3), torch.zeros(3)
    y = a if flag() else b  # chosen_tensor
    return y * 2


@case
def sliced_tensor():
    x = torch.arange(9.0)
    i = int(flag())  # sliced_tensor
    return x[i : i + 3].sum()


@case
def polling():
    n = 0
    while n < 2 + flag():
        n += 1
    y = X + 1
    return y * RNG.random(8)  # polling


@case
def written_by_a_call():
    x = X.copy()
    RNG.random(out=x)  # written_by_a_call
    return x + 1


@case
def stored_by_row():
    x = np.zeros((3, 2))
    for i in range(3):
        x[i] = PLAIN.random()  # stored_by_row
    return x + 1


@case
def plain_list():
    out = []
    out.append(PLAIN.randrange(10**6))  # plain_list
    return out


@case
def coroutine():
    async def f():
        await asyncio.sleep(0)
        return PLAIN.random()  # coroutine

    async def g():
        v = await f()
        return X * v

    return asyncio.run(g())


def size(w):
    return len(w) + WORDS.index(w)


@case
def set_calls_harmless():
    s = arranged(WORDS)
    y = X * sum(size(w) for w in s)
    return y + RNG.random(8)  # set_calls_harmless


class Vocabulary:
    def __init__(self):
        self.ids = {}

    def add(self, w):
        self.ids.setdefault(w, len(self.ids))


@case
def large_set():
    words = [f"w{n}" for n in range(2500)]
    s = arranged(words)
    v = Vocabulary()
    for w in s:  # large_set
        v.add(w)
    return np.array([v.ids[w] for w in words[1200:1210]])


@case
def set_queue():
    q = collections.deque()
    s = arranged(WORDS)
    q.extend(s)  # set_queue
    first = q.popleft()
    return X * WORDS.index(first)


@case
def set_modules():
    s = arranged(WORDS[:3])
    m = torch.nn.ModuleDict({w: torch.nn.Linear(2, 2) for w in s})  # set_modules
    return m["w0"](torch.ones(2))


@case
def set_sum_tensors():
    d = {w: torch.rand(3) * 10.0**n for n, w in enumerate(WORDS)}
    s = arranged(WORDS)
    total = sum(d[w] for w in s)  # set_sum_tensors
    record("t", total)


@case
def stored_at_another_index():
    x, i = np.zeros(3), int(flag())  # stored_at_another_index
    x[i] = 1
    return x + 1


@case
def rows_in_the_order_of_a_set():
    weight, unique = torch.arange(24.0).view(12, 2), arranged(WORDS)
    names = list(unique)  # rows_in_the_order_of_a_set
    for n, name in enumerate(names):
        weight.data[WORDS.index(name)] *= n
    return weight


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.ones(2), index + PLAIN.gauss(0, 0.1)  # returned_through_a_library


@case
def returned_through_a_library():
    for x, y in torch.utils.data.DataLoader(Noisy(), 2):
        x * y[:, None]


@pytest.mark.parametrize("function", CASES)
def test_the_line_to_blame(function, monkeypatch):
    traces = []
    for step in 1, -1:
        monkeypatch.setitem(globals(), "flag", (step > 0).__bool__)
        monkeypatch.setitem(globals(), "arranged", eval(ARRANGED.format(step)))
        with trial_scope(traced(Conditions(0), 1e9)) as (trial, _):
            function()
        traces.append(trial.observed.trace)
    [found] = Divergence(*traces).suspects()
    assert function.__name__ in marks(found.place.where)
