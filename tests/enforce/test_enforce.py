"""What `gpuops.torch.enforce()` sets and puts back, and where it holds."""

import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from gpuops.torch import enforce  # noqa: E402
from gpuops.torch._enforce import kernels  # noqa: E402
from tests.atomics import uses  # noqa: E402
from tests.enforce import check  # noqa: E402
from tests.enforce.cases import CASES, evaluated  # noqa: E402

F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|deprecated|[Ss]parse)")


def state():
    return (
        torch.get_deterministic_debug_mode(),
        torch.backends.cudnn.benchmark,
        torch.backends.cudnn.deterministic,
        os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        torch._C._dispatch_has_kernel_for_dispatch_key("aten::put_", "BackendSelect"),
        torch._C._dispatch_dump("aten::addmm.out"),
    )


@pytest.fixture
def replaced(monkeypatch):
    """The name and the thread of each replacement that runs."""
    calls, run = [], kernels.Kernel.run

    def noting(kernel, *args):
        calls.append((kernel.op.overloadpacket.__name__, threading.get_ident()))
        return run(kernel, *args)

    monkeypatch.setattr(kernels.Kernel, "run", noting)
    return calls


def test_a_block_puts_everything_back_after_an_error_and_blocks_nest(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with uses.switch(warn_only=True):
        before = state()
        with enforce():
            with pytest.raises(ZeroDivisionError), enforce():
                _ = 1 / 0
            assert state()[:5] == (2, False, True, ":4096:8", True)
        assert state() == before
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_bare_call_outlasts_a_block():
    with enforce():
        bare = enforce()
    is_on = torch.are_deterministic_algorithms_enabled()
    bare.__exit__(None, None, None)
    assert is_on


def test_a_script_cannot_weaken_it():
    with enforce():
        torch.set_deterministic_debug_mode("warn")
        torch.backends.cudnn.benchmark = True
        with torch.backends.cudnn.flags(benchmark=True):
            assert state()[:2] == (2, False)


def test_an_op_with_no_replacement_raises():
    quantized = torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8)
    with enforce(), pytest.raises(RuntimeError, match="does not have a deterministic impl"):
        quantized.resize_(9)


def test_other_ops_and_devices_do_not_pass_through_a_replacement(replaced):
    with enforce():
        torch.nn.TransformerEncoderLayer(8, 2)(torch.randn(3, 2, 8)).sum().backward()
        torch.randn(3, 9).cumprod(1)
        assert torch.ones(9, device="meta").cumprod(0).is_meta
    assert not replaced


def resized(x):
    return F.interpolate(F.adaptive_avg_pool2d(x, 5), scale_factor=2, mode="bicubic").square().sum()


def plain_gradient(x):
    return torch.autograd.grad(resized(x), x)[0]


def in_thread(x):
    with ThreadPoolExecutor() as pool:
        return pool.submit(plain_gradient, x).result()


def under_autocast(x):
    with torch.autocast("cpu"):
        return plain_gradient(x)


def checkpointed(x):
    torch.utils.checkpoint.checkpoint(resized, x, use_reentrant=True).backward()
    return x.grad


def per_sample(x):
    with warnings.catch_warnings(action="ignore"):  # of a slow batching rule
        return torch.vmap(torch.func.grad(lambda each: resized(each[None])))(x)


def on_default_device(x):
    with torch.device("meta"):
        return plain_gradient(x)


def compiled(x):
    with warnings.catch_warnings(action="ignore"):
        return torch.autograd.grad(torch.compile(resized, backend="eager")(x), x)[0]


@pytest.mark.parametrize(
    "way", [in_thread, under_autocast, checkpointed, per_sample, on_default_device, compiled]
)
def test_it_holds_however_the_op_is_reached(replaced, way):
    pytest.importorskip("torch.utils.checkpoint")
    x = torch.randn(2, 2, 7, 7, requires_grad=True)
    expected = plain_gradient(x)
    with enforce():
        torch.testing.assert_close(way(x), expected, rtol=1e-4, atol=1e-5)
    names = {name for name, _ in replaced}
    assert names == {"upsample_bicubic2d_backward", "_adaptive_avg_pool2d_backward"}


@pytest.mark.parametrize("mode", ["bilinear", "trilinear"])
def test_off_the_cpu_interpolate_keeps_the_op_that_has_a_replacement(mode):
    x = torch.empty([4] * (4 if mode == "bilinear" else 5), device="meta", requires_grad=True)
    with enforce():
        y = torch.nn.functional.interpolate(x, scale_factor=2, mode=mode)
    assert y.grad_fn.name().startswith(f"Upsample{mode.title()}")


def test_dynamo_traces_no_replacement():
    from torch._dynamo.utils import counters

    def frames_compiled():
        torch._dynamo.reset()
        counters.clear()
        step = torch.compile(lambda x: resized(x).backward(), backend="eager")
        with warnings.catch_warnings(action="ignore"):
            step(torch.randn(2, 2, 7, 7, requires_grad=True))
        return counters["frames"]["total"]

    frames_compiled()  # the first time, Dynamo also meets frames of its own
    with enforce():
        found = frames_compiled()
    assert found == frames_compiled()


def test_it_holds_in_inference_mode_and_under_ddp(replaced, tmp_path):
    x, labels = torch.randn(2, 2, 4, 4), torch.randint(2, (2, 4, 4))
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    with pytest.MonkeyPatch.context() as patch, enforce():
        with torch.inference_mode():
            F.cross_entropy(x, labels)
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        try:
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(2, 2, 1))
            resized(model(x)).backward()
            # If DDP outlived the group, it would hold the GIL and join a thread that may need it.
            del model
        finally:
            torch.distributed.destroy_process_group()
    assert len(replaced) == 3


def test_inductor_compiles_in_its_deterministic_mode_and_a_warning_says_what_is_not_promised():
    from torch._inductor import config

    seen = []
    with pytest.MonkeyPatch.context() as patch:

        def compile_fx(graph, inputs, config_patches, **_):  # the real one takes half a minute
            return seen.append(config_patches.get("deterministic", False)) or graph

        patch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
        with enforce(), pytest.warns(UserWarning, match="cannot guarantee .* torch.compile"):
            assert torch.compile(lambda x: x + 1)(torch.zeros(1)) == 1
    assert seen == [hasattr(config, "deterministic")]


_USES = {name: use for name, (_, use) in (uses.SUMS | uses.WINNERS | uses.STEADY).items()}


@pytest.mark.parametrize("name", _USES)
def test_under_the_shake_each_use_is_steady_and_none_raises(name):
    with enforce():
        assert not uses.varies(uses.runs(_USES[name], uses.emulated, 2))


@pytest.mark.parametrize("name", CASES)
def test_under_the_shake_no_replacement_has_an_op_that_cuda_would_refuse_or_reorder(name):
    with enforce():
        for seed in range(3):
            with uses.emulated(seed) as (trial, _):
                evaluated(name, seed)
            emulation = trial.observed.emulation
            assert not emulation.reordered
            assert not emulation.left_to_libraries


def test_the_shake_sees_the_ops_within_a_replacement():
    set_mode = torch._C._set_deterministic_algorithms
    with enforce():
        set_mode(False)  # the replacement relies on it
        assert uses.varies(uses.runs(_USES["grid_sample"], uses.emulated, 2))


def test_the_check_for_a_gpu_tells_a_wrong_replacement_and_one_that_varies(monkeypatch):
    assert check.disagreement("take", "cpu") is None
    assert check.variation(check.sparse_product, lambda number: torch.device("cpu")) is None
    assert check.variation(lambda: torch.tensor(os.urandom(4)[0]), uses.emulated) == "it varies"
    run = kernels.Kernel.run
    monkeypatch.setattr(kernels.Kernel, "run", lambda *args: run(*args).mul_(1 + 1e-6))
    assert "differs" in check.disagreement("take", "cpu")
