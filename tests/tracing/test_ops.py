"""Replaying and tracing PyTorch's ops, in this process."""

import inspect
import itertools
import random
import sys
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis.locate import filled, traced
from pytest_gpudet._runs.scope import trial_scope
from pytest_gpudet._tracing.divergence import Divergence

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint

_turns, _coin = itertools.count(), itertools.cycle([0, 1])
_own = torch.Generator().manual_seed(0)
_orders = itertools.cycle(np.array([[0, 1, 2, 3], [1, 0, 2, 3]]))


@torch.library.custom_op("gpudet_test::wobble_", mutates_args=["x"])
def wobble_(x: torch.Tensor) -> None:
    x.view(-1)[0] += next(_turns) * 2**-22


@torch.library.custom_op("gpudet_test::wobble", mutates_args=[])
def wobble(x: torch.Tensor) -> torch.Tensor:
    return x + next(_turns) % 64 * 2**-7


@torch.library.custom_op("gpudet_test::steady", mutates_args=[])
def steady(x: torch.Tensor) -> torch.Tensor:
    """Its gradient is what varies."""
    return x + random.random()


steady.register_autograd(lambda context, gradient: wobble(gradient))


class Custom(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, gradient: wobble(gradient))


def observe(function, conditions):
    with trial_scope(conditions) as (trial, _):
        function()
    return trial.observed


def text_at(where):
    file, _, line = where.rpartition(":")
    assert file == __file__
    return inspect.getsourcelines(sys.modules[__name__])[0][int(line) - 1].strip()


def sources(function):
    varying = observe(function, filled(Conditions(0)).using(replay=True)).varying
    return [(x.place.op, x.place.phase, text_at(x.place.where), x.place.module) for x in varying]


def parting(function):
    a, b = (observe(function, traced(Conditions(0))).trace for _ in range(2))
    return [(each.place.op, text_at(each.place.where)) for each in Divergence(a, b).suspects()]


class Layer(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return steady(y)


def test_each_source_is_listed_and_no_op_that_passes_a_difference_on():
    def step():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Sequential(Layer(4, 4)))
        x = torch.ones(2, 4)
        wobble_(x[1])
        y = Custom.apply(model(x))
        y.sum().backward()
        torch.optim.Adam(model.parameters(), foreach=True).step()

    assert sources(step) == [
        ("gpudet_test.wobble_", "forward", "wobble_(x[1])", None),
        ("gpudet_test.wobble", "backward", "y = Custom.apply(model(x))", None),
        ("gpudet_test.wobble", "backward", "return steady(y)", "1.0 (Layer)"),
    ]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_autocast_keep_the_forward_line(reentrant):
    def step():
        model, x = torch.nn.Sequential(Layer(4, 4)), torch.ones(2, 4, requires_grad=True)
        with torch.autocast("cpu"):
            y = checkpoint(model, x, use_reentrant=reentrant)
        y.sum().backward()

    assert sources(step) == [("gpudet_test.wobble", "backward", "return steady(y)", "0 (Layer)")]


def test_an_op_in_an_optimizer_is_found():
    class Optimizer(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            wobble_(self.param_groups[0]["params"][0])

    [(op, _, line, _)] = sources(lambda: Optimizer(torch.nn.Linear(2, 2).parameters()).step())
    assert (op, line) == ("gpudet_test.wobble_", 'wobble_(self.param_groups[0]["params"][0])')


def sound_step():
    nn, x = torch.nn, torch.randn(5, 3, 16)
    models = [
        nn.TransformerEncoderLayer(16, 2, 32),
        nn.LSTM(16, 16, 2, dropout=0.5),
        nn.GRU(16, 16, bidirectional=True),
        nn.Sequential(nn.Conv1d(3, 3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.LogSigmoid()),
    ]
    for model in models:
        y = model(x)
        (y[0] if isinstance(y, tuple) else y).square().sum().backward()
        torch.optim.AdamW(model.parameters()).step()
    nn.EmbeddingBag(9, 4)(torch.randint(9, (3, 2))).sum().backward()
    with warnings.catch_warnings(action="ignore"):
        (x[0].to_sparse() @ x[1].T).conj()
    torch.vmap(torch.sin)(x)
    torch.randn(3, generator=torch.Generator().manual_seed(1))
    return [each for model in models for each in model.state_dict().values()]


def test_sound_models_have_no_source_and_replay_changes_nothing():
    results = []
    assert sources(lambda: results.append(sound_step())) == []
    assert parting(lambda: results.append(sound_step())) == []
    assert all(map(torch.equal, results[0], results[1]))


def swapped():
    x = torch.arange(4.0)
    y = x[torch.from_numpy(next(_orders))]
    return y.sum()


def signs():
    x = torch.ones(4)
    x[:2] *= (-1) ** next(_coin)
    return x.abs()


def in_place():
    x = torch.zeros(4)
    torch._foreach_add_([x], next(_coin))
    return x + 1


def own_generator():
    x = torch.zeros(4)
    x.normal_(generator=_own)
    return x + torch.rand(4)


def beside_infinity():
    x = torch.tensor([-torch.inf, torch.nan, 1.0])
    y = x + next(_coin)
    return y * 2


def branches():
    x = torch.ones(4)
    if next(_coin):
        x = x * 2
        x = x + 1
    else:
        x = x - 1
    return x.sum()


def loops():
    x = torch.ones(4)
    for _ in range(next(_coin) + 2):
        x = x * 2
    return x.sum()


def sized():
    size = 4 + next(_coin)
    return torch.nn.Embedding(size, 2).weight


def through_numpy():
    x = torch.zeros(4)
    x.numpy()[1] = next(_coin)
    return x + 1


@pytest.mark.parametrize(
    ("function", "op", "line"),
    [
        (swapped, None, "y = x[torch.from_numpy(next(_orders))]"),
        (signs, None, "x[:2] *= (-1) ** next(_coin)"),
        (in_place, None, "torch._foreach_add_([x], next(_coin))"),
        (own_generator, "aten.normal_", "x.normal_(generator=_own)"),
        (beside_infinity, None, "y = x + next(_coin)"),
        (branches, None, "if next(_coin):"),
        (loops, None, "for _ in range(next(_coin) + 2):"),
        (sized, None, "size = 4 + next(_coin)"),
        (through_numpy, None, "x.numpy()[1] = next(_coin)"),
    ],
)
def test_two_traces_part_at_the_right_line(function, op, line):
    assert parting(function) == [(op, line)]


def test_what_an_op_overwrites_is_no_input_of_it():
    def step():
        x = torch.from_numpy(np.array([next(_coin)], np.float32))
        x.normal_(generator=_own)

    pairs = Divergence(*(observe(step, traced(Conditions(0))).trace for _ in range(2)))
    [draw] = (node for node in pairs.differing if pairs.site(node).generator)
    assert pairs.is_source(draw)


def test_a_tensor_from_elsewhere_is_not_taken_for_a_dead_one():
    def step():
        for _ in range(200):
            torch.ones(3)
            torch.from_numpy(np.ones(3)).neg()

    graph = observe(step, traced(Conditions(0))).trace.graph
    ops = [n for n in range(len(graph)) if graph.site_of(n).role == "op"]
    inputs = [graph.inputs(n) for n in ops if graph.site_of(n).place.op == "aten.neg"]
    assert [graph.site_of(each).role for [each] in inputs] == ["given"] * 200


def test_modules_that_share_their_lines_keep_their_own_paths():
    def step():
        model = torch.nn.Sequential(Layer(2, 2), Layer(2, 2), torch.nn.Sequential(Layer(2, 2)))
        model(torch.ones(1, 2)).sum().backward()

    modules = [module for *_, module in sources(step)]
    assert modules == ["2.0 (Layer)", "1 (Layer)", "0 (Layer)"]


def test_equal_nans_and_a_slice_of_empty_are_no_difference():
    def step():
        x = torch.empty(1000)[:500]
        x[:250] = torch.nan
        return x[:250] * 2

    assert parting(step) == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_a_function_that_torchscript_traces_shows_no_difference():
    def double(x):
        y = x * 2
        return y.sin()

    assert parting(lambda: torch.jit.trace(double, torch.ones(2))(torch.ones(2))) == []


def test_a_trace_keeps_no_tensor():
    def step():
        x = torch.ones(2**20)
        for _ in range(50):
            alive.append(weakref.ref((x := x + 1).untyped_storage()))
        assert sum(each() is not None for each in alive) == 1

    alive = []
    observe(lambda: torch.ones(1) + 1, traced(Conditions(0)))
    tracemalloc.start()
    trace = observe(step, traced(Conditions(0))).trace
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(trace.graph) > 100
    assert held < 2**20


def test_the_digest_for_devices_depends_on_every_bit_and_its_place():
    from pytest_gpudet._libraries.torch.digests import _on_device

    x = torch.tensor([1.0, 2.0, -0.0, torch.nan, -torch.inf])
    others = [x[[1, 0, 2, 3, 4]], x * torch.tensor([-1, -1, 1, 1, 1]), x + 0, x.roll(1), x.half()]
    assert len({int(_on_device(each)) for each in (x, *others)}) == 6
    assert _on_device(x) == _on_device(x.clone())


class Unseen(torch.autograd.Function):
    """Its forward runs no op that computes, as with gradient reversal or a C extension."""

    forward = staticmethod(lambda x: x.view_as(x))
    setup_context = staticmethod(lambda context, inputs, output: None)
    backward = staticmethod(lambda context, gradient: wobble(gradient))


def test_a_custom_backward_gets_the_line_that_applied_it():
    alias, early = Custom.apply, Custom.apply(torch.ones(2, requires_grad=True))

    def step():
        x = torch.ones(2, requires_grad=True) * 2
        x = Unseen.apply(x)
        x = x + 1
        x = alias(x)
        (x * early).sum().backward()

    assert [line for _, _, line, _ in sources(step)] == [
        "x = alias(x)",
        "x = Unseen.apply(x)",
        "backward = staticmethod(lambda context, gradient: wobble(gradient))",
    ]
    assert "__init__" not in vars(torch.autograd.function.BackwardCFunction)


@pytest.mark.parametrize(("first_op", "is_draw"), [(torch.clone, True), (wobble, False)])
def test_a_moved_generator_is_told_from_an_op_that_varies(first_op, is_draw):
    calls = itertools.count()

    def step():
        x = first_op(torch.ones(8))
        if not next(calls):
            torch.rand(1)
        return x + torch.rand(8)

    a, b = (observe(step, traced(Conditions(0))).trace for _ in range(2))
    assert Divergence(a, b).begins_at_draw() == is_draw
