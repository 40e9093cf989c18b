"""`gpuops.torch` gives the CPU's bits on a GPU. On the simulator, CPU tensors stand in."""

import contextlib
import weakref

import cupy
import pytest

from pytest_gpudet import assert_no_draws, assert_same_bits
from tests import simgpu

torch = pytest.importorskip("torch")

import gpuops.torch as ours  # noqa: E402
from gpuops.torch import _bridge  # noqa: E402
from tests.gpu.ops.cpu_tensors_as_cuda import cpu_tensors_as_cuda  # noqa: E402
from tests.gpuops import tensors  # noqa: E402

# A CUDA build of PyTorch finds no real driver on the simulator.
pytestmark = pytest.mark.filterwarnings("ignore:CUDA initialization")
needs_the_simulator = pytest.mark.skipif(not simgpu.simulated(), reason="needs the simulator")


@pytest.fixture
def cuda(gpudet):
    """PyTorch's name for the leased GPU."""
    if simgpu.simulated() or not torch.cuda.is_available():
        pytest.skip("needs PyTorch on a real GPU")
    return str(gpudet.device)


@pytest.fixture
def gpu(gpudet, request):
    """Makes a block that gives the device on which tensors take the CUDA code."""
    if simgpu.simulated():
        return cpu_tensors_as_cuda
    device = request.getfixturevalue("cuda")
    return lambda: contextlib.nullcontext(device)


def assert_agrees(gpu, work, *arguments):
    def run(device):
        torch.manual_seed(5)
        return [each.detach().cpu() for each in work(*arguments, device)]

    with gpu() as device:
        found = run(device)
    assert_same_bits(found, run("cpu"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("axes", [(), (0, 2)], ids=str)
def test_dropout_agrees(gpu, dtype, axes):
    assert_agrees(gpu, tensors.run_dropout, getattr(torch, dtype), axes)


@pytest.mark.parametrize("p", [0.01, 1 / 3])
def test_every_bfloat16_agrees(gpu, p):
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    assert_agrees(gpu, lambda device: [ours.dropout(x.to(device)[1:], p)])


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 1)], ids=str)
def test_the_smallest_tensors_agree(gpu, shape):
    def work(device):
        x = tensors.normal(*shape, device=device)
        y = ours.cumsum(ours.dropout(x, 0.1), 0)
        return [y, *torch.autograd.grad(y.sum(), x)]

    assert_agrees(gpu, work)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_sums_agree(gpu, dtype):
    assert_agrees(gpu, tensors.run_sums, dtype)


@pytest.mark.parametrize("kind", tensors.LAYERS)
@pytest.mark.parametrize("form", ["tensor", "batch-first", "unbatched", "packed"])
def test_a_layer_built_and_run_after_the_same_seed_agrees(gpu, kind, form):
    assert_agrees(gpu, tensors.run_network, kind, form)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_replays_the_masks(gpu, reentrant):
    with gpu() as device:
        found = []
        for each in reentrant, None:
            torch.manual_seed(5)
            found.append(tensors.run_checkpointed(each, device))
    assert_same_bits(*found)


def test_nothing_is_copied_and_all_memory_is_pytorchs(gpu):
    pool = cupy.cuda.MemoryPool()
    with gpu() as device, cupy.cuda.using_allocator(pool.malloc):
        x = torch.ones(4, 6, device=device)
        with _bridge.bridge_for(x) as bridge:
            view, result = bridge.array("x", x.T[1:]), cupy.zeros((3, 5), "float32")
            assert (view.data.ptr, view.strides) == (x[0, 1].data_ptr(), (4, 24))
            tensor, storage = bridge.tensor(result[1:]), weakref.ref(result.data.mem.storage)
            assert tensor.data_ptr() == result[1].data.ptr
        del result
        assert tensor.add_(1).tolist() == [[1] * 5] * 2
        del tensor
        assert storage() is None
        tensors.run_network("lstm", "packed", device)
        assert cupy.cuda.get_allocator() == pool.malloc
    assert pool.total_bytes() == 0


@needs_the_simulator
def test_all_work_goes_to_pytorchs_stream_and_cupys_own_is_put_back(gpudet, monkeypatch):
    monkeypatch.setenv("SIMGPU_ORDER", "forward")  # the CPU's ops do not wait for a stream
    theirs, before = cupy.cuda.Stream(), cupy.cuda.get_current_stream()
    cupys = cupy.cuda.Stream().use()
    try:
        with cpu_tensors_as_cuda(theirs.ptr) as device, simgpu.activity() as seen:
            tensors.run_network("lstm", "packed", device)
            tensors.run_sums(torch.float32, device)
        assert cupy.cuda.get_current_stream() is cupys
    finally:
        before.use()
    assert {(each.kind, each.stream) for each in seen} == {("launch", theirs.ptr)}


@needs_the_simulator
def test_a_capture_of_pytorchs_stream_refuses_what_would_draw(gpudet):
    stream, x, net = cupy.cuda.Stream(), torch.ones(3, 2, 4), ours.GRU(4, 4, 2, dropout=0.5)
    stream.begin_capture()
    try:
        with cpu_tensors_as_cuda(stream.ptr), assert_no_draws(), simgpu.activity() as seen:
            for call in lambda: ours.dropout(x), lambda: net(x), lambda: ours.GRU(4, 4):
                with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
                    call()
    finally:
        stream.end_capture()
    assert seen == []


def test_work_on_a_side_stream_waits_its_turn(cuda):
    x, side = torch.zeros(1000, device=cuda), torch.cuda.Stream(cuda)
    ours.cumsum(x)  # compiles it
    torch.cuda.synchronize(cuda)
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        found = ours.cumsum(x.fill_(1)).cpu()  # on any other stream, it would sum zeros
    assert_same_bits(found, torch.arange(1.0, 1001.0))


def test_a_graph_replays_what_draws_nothing_and_refuses_the_rest(cuda):
    net, x = ours.LSTM(4, 8, 2, dropout=0.5, device=cuda).eval(), torch.ones(5, 2, 4, device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        ours.cumsum(net(x)[0])  # compiles them
        with torch.cuda.graph(graph):
            with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
                ours.dropout(x)
            replayed = ours.cumsum(net(x)[0])
        x.fill_(2)
        graph.replay()
        assert_same_bits(replayed, ours.cumsum(net(x)[0]))


def test_a_tensor_on_the_wrong_device_is_refused(cuda):
    net, x = ours.GRU(4, 4, 2, dropout=0.5, device=cuda), torch.ones(2, 2, 4, device=cuda)
    with assert_no_draws():
        for name, call in [
            ("input", lambda: net(x.cpu())),
            ("hx", lambda: net(x, x.cpu())),
            ("index", lambda: ours.index_add(x, torch.arange(2), x)),
        ]:
            with pytest.raises(ValueError, match=f"{name} must be on {cuda}, got a tensor on cpu"):
                call()
