"""Replaying and freezing ops whose arguments do not say all that they read and write."""

import ctypes
import itertools

import pytest

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._runs.scope import trial_scope
from tests.tracing.marks import found

torch = pytest.importorskip("torch")

from pytest_gpudet._libraries.torch.ops import table  # noqa: E402

TRITON = """
import itertools, pytest, torch, triton, triton.language as tl
from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._runs.scope import trial_scope
turns = itertools.count()

def replayed(function):
    with trial_scope(Conditions(0).using(replay=True)) as (trial, _):
        function()
    return [each.place.op for each in trial.observed.varying]

@triton.jit
def add(x, varies: tl.constexpr, kind: tl.constexpr = tl.float32):
    tl.store(x + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) + (next(turns) if varies else 1))
@triton.jit
def add_to_block(x, varies: tl.constexpr):
    x.store([0], x.load([0]) + (next(turns) if varies else 1))
@triton.jit
def add_to_first(table):
    x = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(x, tl.load(x) + 1)
@triton.jit
def second_row(first_row, out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.load(first_row + N + tl.arange(0, N)))

@pytest.mark.parametrize("form", ["tensor", "reinterpreted", "descriptor"])
def test_the_kernel_runs_once_on_the_real_memory(form):
    kernel, x = add, torch.zeros(4)
    argument = triton.reinterpret(x, tl.float32) if form == "reinterpreted" else x
    if form == "descriptor":
        tools = pytest.importorskip("triton.tools.tensor_descriptor")
        kernel, argument = add_to_block, tools.TensorDescriptor.from_tensor(x, [4])
    assert replayed(lambda: kernel[lambda meta: (1,)](argument, False)) == []
    assert x.tolist() == [1] * 4
    assert replayed(lambda: kernel[(1,)](argument, varies=True)) == [f"triton.{kernel.fn.__name__}"]

def test_a_dtype_is_no_reason_to_skip_it():
    assert replayed(lambda: add[(1,)](torch.zeros(4), True, tl.float32)) == ["triton.add"]

@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64])
def test_a_table_of_pointers(dtype):
    x = torch.zeros(4)
    table = torch.tensor([x.data_ptr()], dtype=dtype)
    assert replayed(lambda: add_to_first[(1,)](table)) == []
    assert x[0] == 1

def test_a_read_beyond_the_view():
    x, out = torch.arange(2048.0).view(2, 1024), torch.zeros(1024)
    assert replayed(lambda: second_row[(1,)](x[0], out, 1024)) == []
    assert torch.equal(out, x[1])
"""


def test_a_triton_kernel_is_replayed_on_copies_or_not_at_all(project):
    pytest.importorskip("triton")
    project.write(TRITON)
    output = project.run(env={"TRITON_INTERPRET": "1"}).expect(0).output
    assert "could not" not in output


_turns = itertools.count()
_ops = torch.library.Library("gpudet_kernels", "DEF")


def op(schema):
    def define(function):
        _ops.define(function.__name__ + schema)
        _ops.impl(function.__name__, function, "CompositeExplicitAutograd")
        return getattr(torch.ops.gpudet_kernels, function.__name__)

    return define


@op("(Tensor x, int address) -> ()")
def add_at(x, address):
    ctypes.c_float.from_address(address).value += 1


@op("(Tensor x, Tensor(a!) out) -> ()")
def write(x, out):
    out.copy_(x + next(_turns))


def test_an_op_that_is_given_an_address_runs_once():
    x = torch.zeros(2**20)  # so large that it is mapped on its own, far from small numbers
    with trial_scope(Conditions(0).using(replay=True)):
        add_at(x, x.data_ptr())
    assert x[0] == 1


def test_a_frozen_op_ignores_its_unwritten_buffer_and_no_other_input():
    from pytest_gpudet._libraries.ops import OpTask
    from pytest_gpudet._libraries.torch import Torch

    def run(x, written=None, **task):
        stop = Torch(torch).watch_ops(OpTask(lambda: False, fill=next(_turns) % 256, **task))
        try:
            out = torch.empty(2)
            if written is not None:
                out.numpy()[:] = written
            write(torch.full((2,), x), out)
        finally:
            stop()
        return out.tolist()

    varying = []
    run(1.0, on_varying=varying.append)
    frozen = {"frozen": {each.place.key for each in varying}, "memo": {}}
    assert run(1.0, **frozen) == run(1.0, **frozen) != run(1.5, **frozen)
    assert run(1.0, 7, **frozen) != run(1.0, 8, **frozen)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("_scaled_dot_product_flash_attention_backward", ["philox_seed", "philox_offset"]),
        ("_scaled_dot_product_cudnn_attention_backward", ["philox_seed", "philox_offset"]),
        ("_cudnn_rnn_backward", ["dropout_state", "reserve"]),
        ("cudnn_batch_norm_backward", ["reserveSpace"]),
        ("mkldnn_rnn_layer_backward", ["workspace"]),
        ("_ctc_loss_backward", ["log_alpha"]),
    ],
)
def test_the_scratch_of_a_forward_op_is_no_input_of_its_backward(name, arguments):
    kind = table.kind_of(getattr(torch.ops.aten, name).default)
    assert [name for _, name in kind.scratch_arguments] == arguments


# As the CUDA kernels do: the seed and offset are left unwritten with no dropout, the backward is
# ordered only in strict mode, and up to 2.9 a product asks for cuBLAS's workspace.
KERNELS = """
    import itertools, os, random, torch
    hardware, garbage = random.Random(os.getpid()), itertools.count()
    aten = torch.library.Library("aten", "IMPL")
    def ulps(x): return torch.tensor([hardware.randrange(64) for _ in x.flatten()]).view(x.shape)
    def is_strict():
        is_on = torch.are_deterministic_algorithms_enabled()
        return is_on and not torch.is_deterministic_algorithms_warn_only_enabled()
    def forward(q, k, v, *args, **kwargs):
        seed, offset = torch.tensor(next(garbage)), torch.tensor(next(garbage))
        return q + k + v, torch.zeros(q.shape[:-1]), seed, offset
    def backward(g, *args, **kwargs):
        return g * (1 + (0 if is_strict() else ulps(g)) * 2**-23), g + 0, g + 0, None
    def product(a, b):
        if is_strict():
            raise RuntimeError("this operation is not deterministic because it uses CuBLAS. You "
                "must set an environment variable: CUBLAS_WORKSPACE_CONFIG=:4096:8")
        return (a * b).sum()
    aten.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
    aten.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
    aten.impl("dot", product, "CPU")
    ops = torch.library.Library("lib", "DEF")
    ops.define("add(Tensor x) -> Tensor")
    def add(x):
        is_on = torch.are_deterministic_algorithms_enabled()
        return x * (1 + (0 if is_on else ulps(x)) * 2**-23)
    ops.impl("add", add, "CPU")
"""
ATTENTION = """
    import concurrent.futures, kernels, torch
    def attend():
        q = torch.randn(1, 2, 4, 8, requires_grad=True)
        out = torch.ops.aten._scaled_dot_product_efficient_attention(q, q + 1, q + 2, None, True)[0]
        return torch.autograd.grad(out.square().sum(), q)
    def refused(): return torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    def test_alone(): return attend()
    def test_beside_a_refused_op(): return attend(), refused()
    def test_beside_a_product(): return attend(), torch.dot(torch.ones(2), torch.ones(2))
    def test_cured_by_warn_only(): return torch.ops.lib.add(torch.full((6,), 0.3)), refused()
    def test_refused_out_of_sight():
        out = attend()
        with concurrent.futures.ThreadPoolExecutor() as pool: pool.submit(refused).result()
        return out
"""


ADVICE = {
    "alone": "torch.use_deterministic_algorithms(True) cures it",
    "beside_a_refused_op": "an error for aten.put_. gpuops.torch.enforce() cures it",
    "beside_a_product": "unless the environment has CUBLAS_WORKSPACE_CONFIG=:4096:8",
    "cured_by_warn_only": "also passes with torch.use_deterministic_algorithms(True, warn_only",
    "refused_out_of_sight": "could not be tried, since the run raises RuntimeError",
}


@pytest.mark.parametrize("name", ADVICE)
def test_attention_has_one_cause_and_the_advice_is_one_that_works(project, name):
    project.write(KERNELS, "site-packages/kernels.py")
    project.write(ATTENTION)
    flags = "--gpudet-repeat=6", "--gpudet-diagnose", "-k", name
    result = project.run(*flags, env={"PYTHONPATH": "site-packages"}).expect(1)
    cause, [(where, op)] = found(result.test)
    assert cause == "unordered-sum"
    assert op == "lib.add" or (where, op[-18:]) == ("test_it.py:4", "attention_backward")
    assert ADVICE[name] in str(result.test), result
    assert ("warn_only" in str(result.test)) == (name == "cured_by_warn_only")
