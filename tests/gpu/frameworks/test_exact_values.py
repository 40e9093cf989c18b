"""Comparing two runs of CUDA's own kernels. These tests need a real GPU."""

import copy
import math
from contextlib import nullcontext

import numpy as np
import pytest

from pytest_gpudet import assert_same_bits
from pytest_gpudet._assertions.equivalence import compared
from pytest_gpudet._comparing.calls import traced
from pytest_gpudet._libraries.nodes import Plan
from tests.comparing.support import AGREES, mark, parting

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn
pytestmark = [pytest.mark.usefixtures("on_hardware"), pytest.mark.filterwarnings("ignore")]


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def agree_exactly(a, b):
    found = parting(a, b)
    return found.verdict == "same" or (found.verdict == "rounding" and found.exact_distance < 1e-10)


def with_gradients(function, *inputs):
    leaves = [each.clone().requires_grad_() for each in inputs]
    output = function(*leaves)
    return output, torch.autograd.grad(output.float().sin().sum(), leaves)


@pytest.mark.parametrize("case", ["plain", "causal", "bias", "grouped heads", "odd sizes"])
@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", "CUDNN"])
def test_attention(kernel, case):
    if (kernel, case) in (("FLASH", "bias"), ("EFFICIENT", "grouped heads")):
        pytest.skip("the kernel does not take that")
    heads, (queries, keys) = 2 if "heads" in case else 4, (77, 333) if "odd" in case else (256, 256)
    inputs = randn(2, 4, queries, 64), randn(2, heads, keys, 64), randn(2, heads, keys, 64)
    options = {"is_causal": case == "causal", "enable_gqa": heads == 2}
    options["attn_mask"] = randn(2, 1, queries, keys) if case == "bias" else None

    def run(backend, scale=0.125):
        def attend(*given):
            return F.scaled_dot_product_attention(*given, scale=scale, **options)  # attend

        with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
            return with_gradients(attend, *inputs)

    fused = f"{kernel}_ATTENTION"
    assert agree_exactly(lambda: run("MATH"), lambda: run(fused))
    found = parting(lambda: run("MATH"), lambda: run(fused, 0.1251))
    assert (found.verdict, mark(found)) == ("differs", "attend")


def test_attention_with_dropout_has_a_measured_allowance():
    inputs = [randn(2, 4, 512, 64) for _ in range(3)]

    def run(factor):
        def attend(*given):
            return F.scaled_dot_product_attention(*given, dropout_p=0.1).mul(3).div(factor)

        return with_gradients(attend, *inputs)

    assert parting(lambda: run(3), lambda: run(3)).verdict in AGREES
    assert parting(lambda: run(3), lambda: run(4)).verdict == "differs"


@pytest.mark.parametrize("is_by_rows", [False, True])
def test_a_product_in_float8(is_by_rows):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a Hopper GPU or a later one")
    left, right = (randn(256, 512).to(torch.float8_e4m3fn) for _ in range(2))
    shapes = [(256, 1), (1, 256)] if is_by_rows else [(), ()]
    one, other = (randn(*each, dtype=torch.float32).abs() for each in shapes)

    def plain():
        return ((left.float() * one) @ (right.float().T * other)).bfloat16()

    def scaled(factor=1.0):
        return torch._scaled_mm(left, right.T, one * factor, other, out_dtype=torch.bfloat16)

    assert agree_exactly(plain, scaled)
    assert parting(plain, lambda: scaled(1.001)).verdict == "differs"


def test_a_grouped_product():
    ends = torch.tensor([64, 96, 256], device="cuda", dtype=torch.int32)

    def looped(x, weights):
        return torch.cat([a @ b for a, b in zip(x.split([64, 32, 160]), weights, strict=True)])

    inputs = randn(256, 128), randn(3, 128, 128) / 11
    assert agree_exactly(
        lambda: with_gradients(looped, *inputs),
        lambda: with_gradients(lambda x, weights: torch._grouped_mm(x, weights, ends), *inputs),
    )


def test_fused_norms_and_dropout():
    def plain(x, weight):
        x = x.float()
        normed = x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight
        return F.dropout(normed.bfloat16(), 0.3)

    def fused(x, weight, eps=1e-5):
        normed = F.rms_norm(x, [512], weight, eps)  # norm
        return F.dropout(normed, 0.3)

    inputs = randn(300, 512), randn(512)
    assert agree_exactly(*(lambda f=f: with_gradients(f, *inputs) for f in (plain, fused)))
    found = parting(lambda: plain(*inputs), lambda: fused(*inputs, eps=1e-4))
    assert (found.verdict, mark(found)) == ("differs", "norm")


MODELS = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv1d(32, 32, 3), nn.BatchNorm1d(32), nn.GELU(), nn.Conv1d(32, 8, 3)
    ),
    "channels last": lambda: nn.Sequential(
        nn.Unflatten(2, (8, 8)), nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.Conv2d(32, 8, 3)
    ).to(memory_format=torch.channels_last),
    "gru": lambda: nn.GRU(64, 32, bidirectional=True),
    "lstm": lambda: nn.LSTM(64, 64, 2, batch_first=True),
    "gru cell": lambda: nn.Sequential(nn.Flatten(0, 1), nn.GRUCell(64, 64)),
    "transformer": lambda: nn.TransformerEncoderLayer(64, 2, 128, 0.0, "gelu", batch_first=True),
}


def trained(model, x, dtype=None, rate=1e-3, **options):
    model, x = copy.deepcopy(model), x.to(next(model.parameters()).device)
    optimizer = torch.optim.AdamW(model.parameters(), rate, eps=1e-4, **options)
    scaler = torch.amp.GradScaler(enabled=dtype == torch.float16, init_scale=256)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            output = model(x)
            loss = (output[0] if type(output) is tuple else output).float().sin().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return loss, list(model.parameters())


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_training_on_the_gpu_against_the_cpu(name, dtype):
    on_cpu, x = MODELS[name](), torch.randn(16, 32, 64)
    model = copy.deepcopy(on_cpu).cuda()
    with torch.backends.mkldnn.flags(enabled=False):
        assert agree_exactly(lambda: trained(on_cpu, x), lambda: trained(model, x, dtype))
        found = parting(lambda: trained(on_cpu, x), lambda: trained(model, x, dtype, 1.1e-3))
    assert found.verdict == "differs"


def test_the_dropout_of_an_rnn_draws_as_it_would_without_us():
    lstm, x = nn.LSTM(64, 64, 2, dropout=0.5).cuda(), randn(5, 3, 64, dtype=torch.float32)

    def twice():
        torch.manual_seed(0)
        return [with_gradients(lambda x: lstm(x)[0], x) for _ in range(2)]

    assert_same_bits(twice(), compared(twice, twice)[1])


@pytest.mark.parametrize("option", ["foreach", "fused", "capturable"])
def test_the_optimizers_kernels(option):
    model, x = MODELS["transformer"]().cuda(), torch.randn(16, 32, 64)
    found = parting(
        lambda: trained(model, x, foreach=False), lambda: trained(model, x, **{option: True})
    )
    assert found.verdict in AGREES


def test_the_first_bit_to_differ_from_the_cpus():
    x = torch.randn(300, 300)

    def run(device):
        y = x.to(device) * 2
        return y @ y  # product

    assert mark(parting(lambda: run("cpu"), lambda: run("cuda"))) == "product"
    assert mark(parting(lambda: run("cuda"), lambda: run("cpu"))) is None


def test_a_gradual_loss_of_digits_against_float64():
    x = (torch.rand(50_000, device="cuda") / 2 + 2.5).half()

    def horner():
        total = torch.ones_like(x)
        for power in range(1, 13):
            total = total * x + (-1) ** power * math.comb(12, power)
        return total

    assert parting(lambda: (x.double() - 1) ** 12, horner).verdict == "differs"


def test_tensor_float_32():
    x, weight = (randn(512, 512, dtype=torch.float32) for _ in range(2))

    def run(is_allowed):
        torch.backends.cuda.matmul.allow_tf32 = is_allowed
        try:
            return (x @ weight / 20).tanh() @ weight
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False

    assert agree_exactly(lambda: run(False), lambda: run(True))


def test_one_wrong_row_of_many_in_half_precision():
    x = randn(20_000, 512)

    def wrong():
        y = x.softmax(-1)
        y[12_345] *= 1.01  # row
        return y * 3

    found = parting(lambda: x.softmax(-1) * 3, wrong)
    assert (found.verdict, mark(found), found.index) == ("differs", "row", (12_345,))


@pytest.mark.parametrize("steers", [False, True])
def test_an_experiments_bad_index_leaves_the_gpu_usable(steers):
    x = randn(4)
    plan = Plan(is_at_hand=True, steers=steers, given={0: np.array([0, 1, 99])})
    with pytest.raises(IndexError) if steers else nullcontext():
        traced(lambda: x[torch.arange(3, device="cuda") + 1] * 2, plan)
    assert x.sum().isfinite()


def test_a_probability_that_is_exactly_just_over_one_leaves_the_gpu_usable():
    x, y = torch.tensor([[0.25, 0.6], [0.1, 0.4]], device="cuda")

    def loss(factor):
        return F.binary_cross_entropy(x + y, torch.ones_like(x)) * factor / factor

    assert agree_exactly(lambda: loss(1), lambda: loss(3))


def test_streams_and_copies_that_do_not_block():
    x, side = torch.randn(1000, 1000).pin_memory(), torch.cuda.Stream()

    def overlapped():
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**7)
            y = x.to("cuda", non_blocking=True).exp()
        torch.cuda.current_stream().wait_stream(side)
        result = (y * 3).to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        return result + 1

    assert agree_exactly(lambda: x.exp() * 3 + 1, overlapped)


def test_a_graph_is_captured_and_replayed():
    x, weight = randn(300, 300), randn(300, 300) / 17

    def graphed(factor):
        (x @ weight).tanh()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = (x @ weight * factor).tanh() * 3 / 3
        graph.replay()
        return y.clone()

    assert parting(lambda: (x @ weight).tanh(), lambda: graphed(1)).verdict in AGREES
    assert parting(lambda: (x @ weight).tanh(), lambda: graphed(1.5)).verdict == "differs"


def test_compiled_code():
    def layer(x, weight):
        return F.gelu(F.layer_norm(x, [512]) * weight).mean(-1)

    inputs, compiled = (randn(300, 512), randn(512)), torch.compile(layer)
    found = parting(*(lambda f=f: with_gradients(f, *inputs) for f in (layer, compiled)))
    assert found.verdict in AGREES


def test_a_triton_kernel(torch_project):
    torch_project.write("""
        import pytest, torch, triton, triton.language as tl
        from pytest_gpudet import assert_equivalent
        @triton.autotune([triton.Config({}, num_warps=n) for n in (2, 4)], key=[])
        @triton.jit
        def norm(x, out, eps, N: tl.constexpr):
            at = tl.program_id(0) * N + tl.arange(0, N)
            row = tl.load(x + at).to(tl.float32)
            tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / N + eps))
        @pytest.mark.parametrize("eps", [1e-5, 1e-3])
        def test_it(eps):
            x = torch.randn(300, 512, device="cuda", dtype=torch.bfloat16)
            def fused():
                norm[(300,)](x, out := torch.empty_like(x), eps, 512)
                return out
            assert_equivalent(lambda: x * (x.square().mean(-1, True) + 1e-5).rsqrt(), fused)
    """)
    result = torch_project.run().expect(1, "triton.norm, called from test_it.py:13")
    assert list(result.outcomes.values()) == ["passed", "failed"], result


def test_without_room_for_exact_values_the_allowance_is_measured(torch_project):
    torch_project.write("""
        import torch
        from pytest_gpudet._assertions.equivalence import compared
        def test_it():
            x = torch.rand(20_000, device="cuda").bfloat16()  # the product takes 0.8 GB
            torch.cuda.set_per_process_memory_fraction(3e9 / torch.cuda.mem_get_info()[1])
            for scale, verdict in (1.0, "rounding"), (1.5, "differs"):
                found = compared(lambda: x * x.sum(), lambda: x.outer(x).mul_(scale).sum(0))[0]
                assert (found.verdict, found.exact_distance) == (verdict, None)
    """)
    torch_project.run().expect(0)


GATED = """
    import os, torch
    def test_it():
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(128, 2, 256, 0.0, "gelu", batch_first=True)
        x, index = torch.randn(4, 512, 128), torch.randint(4, (2048,))
        layer, x, index = (each.to(os.environ["ON"]) for each in (layer, x, index))
        with torch.autocast("cuda", torch.bfloat16):
            y = layer(x).flatten(0, 1)
        y = y * float(os.environ["SCALE"])
        pooled = y.new_zeros(4, 128).index_add(0, index, y)
        pooled.square().mean().backward()
        return pooled, layer.linear1.weight.grad
"""


@pytest.mark.parametrize("stored_on", ["cuda", "cpu"])
def test_the_gate_passes_atomic_adds_and_places_a_small_change(torch_project, stored_on):
    torch_project.write(GATED)
    torch_project.run("--gpudet-trace=traces", env={"ON": stored_on, "SCALE": "1"}).expect(0)
    torch_project.run("--gpudet-against=traces", env={"ON": "cuda", "SCALE": "1"}).expect(0)
    result = torch_project.run("--gpudet-against=traces", env={"ON": "cuda", "SCALE": "1.0001"})
    result.expect(1, "aten.mul, at test_it.py:9")


def test_a_sharded_model_over_nccl(torch_project):
    torch_project.write("""
        import copy, pytest, torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from pytest_gpudet import assert_equivalent
        @pytest.fixture(scope="module", autouse=True)
        def group():
            dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
            yield
            dist.destroy_process_group()
        @pytest.mark.parametrize("wrap", [torch.nn.parallel.DistributedDataParallel, fully_shard])
        def test_it(wrap):
            model, x = torch.nn.Linear(256, 256).cuda(), torch.randn(300, 256, device="cuda")
            def run(wrap, dtype):
                wrapped = wrap(copy.deepcopy(model))
                with torch.autocast("cuda", dtype):
                    wrapped(x).float().sin().mean().backward()
                gradients = [each.grad for each in wrapped.parameters()]
                return [getattr(each, "full_tensor", each.clone)() for each in gradients]
            found = assert_equivalent(
                lambda: run(lambda same: same, torch.float16), lambda: run(wrap, torch.bfloat16)
            )
            assert found.exact_distance < 1e-10
    """)
    torch_project.run().expect(0, "2 passed")


def test_jax(torch_project):
    pytest.importorskip("jax")
    torch_project.write("""
        import jax, jax.numpy as jnp, pytest
        from pytest_gpudet import assert_equivalent
        @pytest.mark.parametrize("eps", [1e-5, 1e-3])
        def test_it(eps):
            x = jax.random.normal(jax.random.key(0), (300, 512), jnp.bfloat16)
            @jax.jit
            def new(x):
                variance = jnp.square(x).mean(-1, keepdims=True)
                variance = variance + eps
                return (x * jax.lax.rsqrt(variance)) @ x.T
            def old():
                return (x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)) @ x.T
            assert_equivalent(old, lambda: new(x))
    """)
    result = torch_project.run(env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    assert list(result.expect(1, "test_it.py:9").outcomes.values()) == ["passed", "failed"], result
