"""The quick ways to record a run must give the same graph as the general ones."""

import gc
import weakref
from itertools import product

import numpy as np
import pytest

from pytest_gpudet._comparing.calls import traced
from pytest_gpudet._libraries import sketches
from pytest_gpudet._libraries.adapter import Raw
from pytest_gpudet._libraries.nodes import Plan
from pytest_gpudet._patching.callers import source_line

NUMBERS = "site", "detail", "digest", "starts", "edges", "views", "row_starts"
ARRAYS = "sketch", "exact", "measures", "rows"


def _program(torch, dtype):
    """Return a function with ordinary ops, and with each thing that the shortcut must notice."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 16), layer).to(dtype)
    ids = torch.randint(9, (2, 5))

    def program():
        torch.manual_seed(1)
        model.zero_grad()
        x = model(ids)
        x.square().mean().backward()
        x = x.detach()
        scaled = x / (x.norm().item() + 1)
        table = torch.zeros(1024, 80, dtype=dtype)
        table[3] = scaled[0].flatten()
        rows = table[3:5] * 2, table * 2, torch.cat([x, x[:, :2]], 1).to(torch.float32)
        unseen = x.float() + 1
        np.from_dlpack(unseen)[0] = 7
        bits = (x.float() * 3).view(torch.int32)
        turned = torch.view_as_real(torch.fft.fft(x.float())) * 2
        chosen = x[x.argmax(0).max(), None] + x.masked_fill(x > 0, -torch.inf).exp()
        attend = torch.nn.functional.scaled_dot_product_attention
        attended = (
            attend(x[None], x[None], x[None]),
            torch.rand_like(x),
            torch.bernoulli(x.sigmoid()),
        )
        shared = torch.from_numpy(np.ones(16, np.float32)) * x
        sparse = x[0].float().to_sparse()
        return (
            (sparse * 2).to_dense(),
            torch._neg_view(x) + x,
            x.roll([1, 2], [0, 1]),
            *rows,
            *attended,
            unseen * 2,
            bits * x,
            turned,
            chosen,
            shared,
            layer.linear1.weight.grad,
        )

    return program


@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_shortcut_gives_the_graph_of_the_general_way(dtype, is_exact, monkeypatch):
    torch = pytest.importorskip("torch")
    from pytest_gpudet._libraries.torch.ops.graph.shortcut import Shortcut

    program, add, taken, graphs = _program(torch, getattr(torch, dtype)), Shortcut.add, [], []
    # From Python 3.12 a function of this file would get nodes too, so its graph is not compared.
    counted = "add", lambda *args: taken.append(add(*args)) or taken[-1]
    for name, way in counted, ("add", add), ("suits", callable):  # no `Call` is callable
        monkeypatch.setattr(Shortcut, name, way)
        graphs.append(traced(program, Plan(is_exact, is_at_hand=True)).graph)
    assert taken.count(True) > 20
    assert taken.count(False) > 5
    _, quick, general = graphs
    for name in "sites", "details", *NUMBERS:
        assert getattr(quick, name) == getattr(general, name), name
    for name in ARRAYS:
        np.testing.assert_array_equal(getattr(quick, name), getattr(general, name), name)


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 7), (5, 1021), (2, 2000), (1022,), (8192,)])
@pytest.mark.parametrize("odd", [1.0, np.inf])
def test_an_array_is_sketched_alike_in_any_batch(shape, odd):
    exact = np.random.default_rng(0).normal(size=(9, int(np.prod(shape))))
    exact[4, :1] = odd
    raws = [Raw("float32", shape, each.astype(np.float32).tobytes()) for each in exact]
    waiting = list(map(sketches.summarize, raws, exact))
    exact[...] = 0  # the run may write its arrays before they are sketched
    [(_, batched)] = sketches.measured(waiting)
    for n, (raw, each) in enumerate(zip(raws, waiting, strict=True)):
        [(_, alone)] = sketches.measured([each])
        for x, y in zip(alone, batched, strict=True):
            np.testing.assert_array_equal(x[0], y[n])
        np.testing.assert_array_equal(batched.sketch[n], sketches.sketch(raw))
    np.testing.assert_allclose(batched.exact, batched.sketch, atol=1e-3)


def test_each_call_of_a_module_has_its_own_callers():
    torch = pytest.importorskip("torch")

    class Twice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Tanh())

        def forward(self, x):
            x = self.parts(x)  # first
            return self.parts(x)  # second

    def program():
        model = Twice()
        x = model(torch.tensor([1.0, 2.0]))  # outer
        return model(x)  # again

    places = [x.place for x in traced(program, Plan()).graph.sites if x.place.op == "aten.tanh"]
    marks = [[source_line(x).partition("# ")[2] for x in place.stack] for place in places]
    found = [(*filter(None, each), place.module) for each, place in zip(marks, places, strict=True)]
    modules = "parts.0 (Tanh)", "parts.1 (Tanh)"
    assert found == list(product(("outer", "again"), ("first", "second"), modules))


def test_a_run_is_recorded_only_as_far_as_its_plan_asks():
    torch = pytest.importorskip("torch")

    def program():
        x = torch.linspace(0, 1, 9)
        for _ in range(20):
            x = x.cos()
        return x

    whole, part = (traced(program, Plan(is_at_hand=True, last=x)) for x in (np.inf, 5))
    assert part.graph.digest == whole.graph.digest[:6]
    assert torch.equal(part.result, whole.result)


def test_a_dispatch_rule_that_is_added_while_recording_applies():
    torch = pytest.importorskip("torch")

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {})

    def program():
        x = torch.zeros(3).cos()
        with torch.library._scoped_library("aten", "FRAGMENT") as library, Mode():
            torch.library.register_torch_dispatch("aten::cos", Mode, lambda *_: x, lib=library)
            return x.cos()

    assert traced(program, Plan()).result.tolist() == [1, 1, 1]


def test_a_recorded_function_s_variables_are_freed_as_it_returns():
    """Left to the garbage collector, a CUDA graph could be destroyed during a later capture."""
    held = []

    def program():
        scratch = np.ones(3)
        held.append(weakref.ref(scratch))
        return scratch * 2

    gc.disable()
    try:
        traced(program, Plan(is_at_hand=True))
        assert held[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
def test_a_product_with_a_large_weight_has_its_exact_value(dtype):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    shapes = (3, 600), (600, 600), (600,), (3, 1)
    given = [torch.randn(each).to(getattr(torch, dtype)) for each in shapes]

    def products(x, weight, bias, column):
        # The first call that reads a weight is recorded in the general way, and later ones are not.
        return [
            x @ weight,
            torch.nn.functional.linear(x, weight, bias),
            torch.addmm(column, x, weight, beta=0.5, alpha=3),
            x @ (weight * 3),
            weight @ weight,
        ]

    found = traced(lambda: products(*given), Plan(is_at_hand=True)).graph.outputs
    wide = [x.to(torch.promote_types(x.dtype, torch.float64)) for x in given]
    for output, expected in zip(found, products(*wide), strict=True):
        numbers = expected.numpy().view(np.float64).ravel()
        np.testing.assert_allclose(output.exact.view(np.float64), numbers, rtol=0, atol=1e-10)


@pytest.mark.parametrize("odd", [1.0, np.inf])
def test_a_large_input_is_measured_as_its_copy_in_float64_is(odd):
    array = np.random.default_rng(0).normal(size=(700, 500)).astype(np.float32)
    array[400, 3] = odd
    raw = Raw("float32", array.shape, array.tobytes())
    alone, with_copy = sketches.summarize(raw), sketches.summarize(raw, array.astype(np.float64))
    np.testing.assert_array_equal(alone.exact, with_copy.exact)
    np.testing.assert_array_equal(alone.rows, with_copy.rows)
