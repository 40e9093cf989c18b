"""What only a GPU would reach, run on the CPU against PyTorch's own results."""

import sys
from unittest.mock import Mock

import numpy as np
import pytest

from pytest_gpudet._comparing.calls import traced
from pytest_gpudet._libraries.digests import is_from_device
from pytest_gpudet._libraries.nodes import Plan
from tests.comparing.support import mark, parting

torch = pytest.importorskip("torch")
F, tree_map_only = torch.nn.functional, torch.utils._pytree.tree_map_only


def equivalent(name, given, result, exact=None):
    from pytest_gpudet._libraries.torch.ops.graph.exact import equivalents

    op = getattr(torch.ops.aten, name).default
    named = {each.name: each.default_value for each in op._schema.arguments}
    assert named.keys() >= given.keys()
    real = equivalents.Real(f"aten.{name}", named | given, result)
    return equivalents.equivalent(real.name, real.arguments)(exact or real.arguments, real)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def agree_exactly(a, b):
    found = parting(a, b)
    return found.verdict == "same" or (found.verdict == "rounding" and found.exact_distance < 1e-12)


def math_attention(given, kernel):
    query, key, mask = given["query"], given["key"], given.get("attn_bias")
    is_causal = given["is_causal"]
    if kernel == "flash" and is_causal:  # `CausalBias` calls this op for the lower right triangle
        from torch.nn.attention.bias import causal_lower_right

        mask, is_causal = causal_lower_right(query.shape[2], key.shape[2])._materialize(), False
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        options = {"is_causal": is_causal, "scale": given["scale"], "enable_gqa": True}
        return F.scaled_dot_product_attention(query, key, given["value"], mask, **options)


def on_the_cpu(op, compute):
    """Returns a kernel whose outputs are laid out as PyTorch's meta kernel says that CUDA's are."""

    def kernel(*args, **kwargs):
        given = {each.name: each.default_value for each in op._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        outputs = tree_map_only(
            torch.Tensor, lambda x: torch.zeros_like(x, device="cpu"), op(*meta[0], **meta[1])
        )
        for output, value in zip(outputs, compute(given), strict=False):
            if output is not None:
                output.copy_(value)
        return outputs

    return kernel


@pytest.mark.parametrize("case", ["causal", "causal, with more keys", "bias", "grouped heads"])
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_attention_forward_and_backward(kernel, case):
    """The real op and autograd's real formula run, on a kernel that takes only half precision."""
    if (kernel, case) in (("flash", "bias"), ("efficient", "grouped heads")):
        pytest.skip("the kernel does not take that")
    heads, keys = 2 if case == "grouped heads" else 4, 5 if case == "causal" else 16
    given = {"query": randn(2, 4, 5, 8), "key": randn(2, heads, keys, 8, seed=1)}
    given["value"] = randn(2, heads, keys, 8, seed=2)
    given |= {"attn_bias": randn(2, 4, 5, keys, seed=3)} if case == "bias" else {}
    leaves = [name for name in given if name != "attn_bias" or kernel == "efficient"]
    options = {"is_causal": case.startswith("causal"), "scale": 0.3 if case == "bias" else None}
    name = f"_scaled_dot_product_{kernel}_attention"
    forward, backward = (getattr(torch.ops.aten, x).default for x in (name, f"{name}_backward"))

    def run(attention):
        own = given | {each: given[each].clone().requires_grad_() for each in leaves}
        output = attention(own | options)
        return output, torch.autograd.grad(output, [own[x] for x in leaves], randn(2, 4, 5, 8))

    def fused(arguments):
        more = {} if kernel == "flash" else {"attn_bias": None, "compute_log_sumexp": True}
        return forward(**more | arguments)[0]

    def plain(arguments):
        return math_attention(arguments, kernel)

    rounded = tree_map_only(torch.Tensor, lambda x: x.detach() * 1.004, run(plain))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(forward, on_the_cpu(forward, lambda _: rounded[:1]), "CPU")
        library.impl(backward, on_the_cpu(backward, lambda _: rounded[1]), "CPU")
        assert agree_exactly(lambda: run(plain), lambda: run(fused))
        options["scale"], wrong = 0.301, dict(options)
        assert (
            parting(lambda: run(lambda x: plain(x | wrong)), lambda: run(fused)).verdict
            == "differs"
        )


@pytest.mark.parametrize("is_by_rows", [False, True])
def test_scaled_products(is_by_rows):
    left, right = (randn(16, 32, seed=n).to(torch.float8_e4m3fn) for n in (0, 1))
    shapes = [(16, 1), (1, 16)] if is_by_rows else [(), ()]
    scales = [randn(*each, seed=n + 2).float().abs() for n, each in enumerate(shapes)]
    try:
        wanted = torch._scaled_mm(left, right.T, *scales, randn(16).float(), None, torch.float32)
    except RuntimeError:
        pytest.skip("this PyTorch has no such product on the CPU")
    given = {"self": left.double(), "mat2": right.T.double(), "bias": randn(16).double()}
    given |= {"scale_a": scales[0].double(), "scale_b": scales[1].double()}
    torch.testing.assert_close(equivalent("_scaled_mm", given, wanted).float(), wanted)
    if hasattr(torch.ops.aten, "_scaled_mm_v2"):
        given |= {name: [given[name]] for name in ("scale_a", "scale_b")}
        torch.testing.assert_close(equivalent("_scaled_mm_v2", given, wanted).float(), wanted)


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_products_with_an_output_dtype(name):
    op, batch = getattr(torch.ops.aten, name), (3,) * name.endswith("bmm")
    if "dtype" not in op.overloads():
        pytest.skip("this PyTorch has no `out_dtype`")
    operands, options = [randn(*batch, 4, 8), randn(*batch, 8, 6, seed=1)], {}
    if "add" in name:
        operands, options = [randn(6, seed=2), *operands], {"beta": 0.5, "alpha": 3}

    def kernel(*args, **kwargs):
        return op(*(each.to(args[-1]) for each in args[:-1]), **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op.dtype, kernel, "CPU")
        assert agree_exactly(
            lambda: op(*(each.float() for each in operands), **options),
            lambda: op.dtype(*operands, torch.float32, **options),
        )


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_softmax_from_half_to_float(name):
    x = randn(4, 8).double()
    found = equivalent(f"_{name}", {"self": x, "dim": 0, "half_to_float": True}, None)
    assert torch.equal(found, getattr(torch, name)(x, 0))


@pytest.mark.parametrize("eps", [None, 1e-3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_rms_norm_keeps_the_epsilon_of_the_real_dtype(dtype, eps):
    if not hasattr(torch.ops.aten, "_fused_rms_norm"):
        pytest.skip("this PyTorch has no fused RMS norm")
    x, weight = (randn(3, 4, 8) * 3e-4).to(dtype), randn(4, 8, seed=1).to(dtype)  # so eps counts
    given = {"input": x, "normalized_shape": [4, 8], "weight": weight, "eps": eps}
    wanted = torch.ops.aten._fused_rms_norm(**given)
    exact = given | {"input": x.double(), "weight": weight.double()}
    for found, real in zip(
        equivalent("_fused_rms_norm", given, wanted, exact), wanted, strict=True
    ):
        torch.testing.assert_close(found.to(real.dtype), real)


@pytest.mark.parametrize(("rate", "train"), [(0.3, True), (0.3, False), (1.0, True)])
def test_fused_dropout_takes_the_real_mask(rate, train):
    def run(is_fused):
        x = randn(8, 16).requires_grad_()
        y, mask = torch.native_dropout(x * 3, rate, train)
        if not is_fused:
            y = x * 3 * mask / (1 if train is False or rate == 1 else 1 - rate)
        return y, torch.autograd.grad(y.square().sum(), x)

    assert agree_exactly(lambda: run(False), lambda: run(True))


def test_a_gradient_scaler_leaves_the_exact_values_alone():
    def run(is_enabled):
        weight = torch.nn.Parameter(randn(8, 8).float())
        optimizer = torch.optim.SGD([weight], 0.1)
        scaler = torch.amp.GradScaler("cpu", 2.0**10, enabled=is_enabled)
        with torch.autocast("cpu", torch.float16, enabled=is_enabled):
            loss = (randn(4, 8, seed=1).float() @ weight).tanh().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        return weight

    assert agree_exactly(lambda: run(False), lambda: run(True))


def test_weights_that_share_a_storage_keep_their_names():
    """cuDNN keeps the weights of an RNN so."""
    x = randn(4, 8).float()

    def run(rate):
        model, flat = torch.nn.Linear(8, 8), torch.nn.functional.pad(randn(64).float(), (0, 8))
        with torch.no_grad():
            model.weight.set_(flat.untyped_storage(), 0, (8, 8))
            model.bias.set_(flat.untyped_storage(), 64, (8,))
        groups = [{"params": [model.weight], "lr": rate}, {"params": [model.bias]}]
        model(x).sin().sum().backward()
        torch.optim.SGD(groups, 0.1).step()
        return model.weight, model.bias

    found = parting(lambda: run(0.1), lambda: run(0.2))
    assert (found.verdict, found.on) == ("differs", "weight")


@pytest.mark.parametrize("index", [3, 99])
def test_an_index_that_an_experiment_gives_is_first_tried_on_the_host(index, monkeypatch):
    from pytest_gpudet._libraries.torch.ops.graph.exact import hazards

    errors, tried = [], hazards.error_on_host
    monkeypatch.setattr(hazards, "integers_on_gpu", lambda call: call.tensors[1:])
    monkeypatch.setattr(hazards, "error_on_host", lambda *x: errors.append(tried(*x)) or errors[-1])
    x, plan = randn(4), Plan(is_at_hand=True, given={0: np.array([0, 1, index])})
    result = traced(lambda: x[torch.arange(3)], plan).result
    assert torch.equal(result, x[:3])
    assert [type(each) for each in errors] == [IndexError if index == 99 else type(None)]


def test_a_default_device_adds_no_line_to_a_place():
    def run(eps):
        with torch.device("cpu"):
            return torch.nn.LayerNorm(8, eps)(randn(4, 8).float())

    stack = parting(lambda: run(1e-5), lambda: run(1e-2)).place.stack
    assert not [each for each in stack if "_device.py" in each]
    assert "functional.py" in stack[-1]


SHORT_OF_MEMORY = """
    import resource, torch
    from pytest_gpudet._assertions.equivalence import compared

    def run(scale):
        return lambda: (x[:, None] * x[None]).mul_(scale).sum(0)

    x = torch.rand(5000).bfloat16()  # the product takes 50 MB, and its exact value 200
    compared(lambda: x * 3, lambda: x * 2)
    in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 180 * 2**20, resource.RLIM_INFINITY))
    for scale in 1.0, 1.5:
        found = compared(lambda: x * x.sum(), run(scale))[0]
        print(found.verdict, found.exact_distance)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_without_room_for_exact_values_the_allowance_is_measured(project):
    project.write(SHORT_OF_MEMORY, "script.py")
    result = project.shell(f"OMP_NUM_THREADS=1 '{sys.executable}' script.py")
    result.expect(0, "rounding None\ndiffers None")


def test_an_op_that_lacks_room_for_the_sake_of_exact_values_is_tried_again():
    from pytest_gpudet._libraries.torch.ops.graph.exact import Exact
    from pytest_gpudet._libraries.torch.ops.graph.memories import Memories
    from pytest_gpudet._recording.recording import Recording

    memories, x = Memories(log := Recording(Plan())), randn(4)
    memories.set_exact(x, x.double())

    def op():
        if memories.exact(x) is not None:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return "result"

    assert Exact(log, memories)._making_room(op) == "result"
    assert not memories.is_exact


@pytest.mark.parametrize("shapes", [[(16, 8), (2, 8, 8)], [(2, 8, 8), (8, 16)], [(8, 16), (16, 8)]])
def test_grouped_products(shapes):
    left, right = (torch.randn(each, generator=torch.Generator().manual_seed(0)) for each in shapes)
    offsets = torch.tensor([8, 16], dtype=torch.int32)
    try:
        wanted = torch._grouped_mm(left, right, offsets)
    except (AttributeError, NotImplementedError):
        pytest.skip("this PyTorch has no grouped product on the CPU")
    given = {"self": left.double(), "mat2": right.double(), "offs": offsets}
    torch.testing.assert_close(equivalent("_grouped_mm", given, wanted).float(), wanted)


@pytest.mark.parametrize("is_finite", [True, False])
@pytest.mark.parametrize(
    ("dtype", "rows"),  # the largest is summed in two blocks
    [(torch.bfloat16, 60_000), (torch.float32, 700), (torch.int64, 700)],
    ids=str,
)
def test_a_summary_made_on_the_device_is_that_of_the_host(dtype, rows, is_finite, monkeypatch):
    from pytest_gpudet._libraries.torch.ops.graph import summaries

    exact = 50 * torch.rand(rows, 301, dtype=torch.float64) - 25
    if dtype.is_floating_point and not is_finite:
        exact[3, 5], exact[-1, -1], exact[-2, 0] = -torch.inf, torch.nan, torch.finfo(dtype).max
    real, exact = exact.to(dtype), exact if dtype.is_floating_point else None
    on_host = summaries.summary_of(real, exact, is_wide=True)
    monkeypatch.setattr(summaries, "stays_on_device", lambda tensor: True)
    on_device = summaries.summary_of(real, exact, is_wide=True)
    np.testing.assert_allclose(on_device.exact, on_host.exact, rtol=1e-9)
    np.testing.assert_allclose(on_device.sketch, on_host.sketch, atol=1e-5 * on_host.sketch[0])
    np.testing.assert_array_equal(on_device.rows, on_host.rows)
    assert on_device.mean_error == pytest.approx(on_host.mean_error)
    assert on_device.digest == summaries.digest_of(real) != summaries.digest_of(real.flip(0))
    assert is_from_device(on_device.digest) > is_from_device(on_host.digest)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_a_digest_made_on_the_device_shows_regular_changes(dtype, monkeypatch):
    from pytest_gpudet._libraries.torch.ops.graph import summaries

    monkeypatch.setattr(summaries, "stays_on_device", lambda tensor: True)
    x = torch.rand(256, 256).to(dtype)
    signs = [1 - 2 * (torch.arange(256) % period == 0) for period in (1, 2, 4, 256)]
    mask, flat = torch.ones_like(x).tril(), x.view(-1)
    others = [x, x.T, x.flip(0), x.roll(1), *(x * each for each in signs), mask, mask.T]
    others += [flat[1:], flat[:-1], *(flat.index_fill(0, torch.tensor([n]), 7) for n in (0, -1))]
    assert len(set(map(summaries.digest_of, others))) == len(others)
    assert summaries.digest_of(flat[1:]) == summaries.digest_of(flat[1:].clone())


@pytest.mark.parametrize("is_cpu_first", [True, False])
def test_unlike_digests_are_never_taken_for_a_differing_bit(is_cpu_first, monkeypatch):
    from pytest_gpudet._libraries.torch.ops.graph import shortcut, summaries

    x, is_on_device = randn(64, 64).float(), [False]
    monkeypatch.setattr(summaries, "stays_on_device", lambda tensor: is_on_device[0])
    monkeypatch.setattr(shortcut.Shortcut, "suits", Mock(return_value=False))

    def run(on_device):
        is_on_device[0] = on_device
        y = x * 2
        return y / 3 if on_device else y * (1 / 3)  # rounds

    found = parting(lambda: run(not is_cpu_first), lambda: run(is_cpu_first))
    assert (found.verdict, mark(found)) == ("rounding", "rounds" if is_cpu_first else None)
