"""What each verdict takes, on results that a norm or half precision would hide."""

import ctypes

import numpy as np
import pytest

from pytest_gpudet import assert_equivalent
from tests.comparing.support import AGREES, both_ways, mark, parting

torch = pytest.importorskip("torch")
F = torch.nn.functional
_own = torch.Generator().manual_seed(0)
X, W = torch.randn(2, 64, 64, generator=_own)
H, V = X.bfloat16(), (W / 8).bfloat16()


def test_the_figures_are_returned():
    found = assert_equivalent(lambda: X @ W @ W, lambda: H @ (W.bfloat16() @ W.bfloat16()))
    assert (found.verdict, found.exact_distance < 1e-12, found.resolution) == (
        "rounding",
        True,
        1e-6,
    )
    assert found.errors[1] < 1e-6 < 1e-3 < found.errors[0] < 1e-2
    assert found.costly_lines


def test_a_weight_cast_beforehand_hides_no_small_change():
    half = W.bfloat16()
    for found in both_ways(lambda: X @ W, lambda: H @ half * 1.0001):
        assert (found.verdict, found.exact_distance) == ("differs", pytest.approx(1e-4, rel=0.01))


def test_a_tolerance_decides_whatever_the_verdict():
    assert assert_equivalent(lambda: X, lambda: X * 1.001, tolerance=0.01).verdict == "differs"
    with pytest.raises(
        AssertionError, match=r"(?s)tolerance is 1e-05.*own error.*arises mostly at"
    ):
        assert_equivalent(lambda: X @ W, lambda: (H @ W.bfloat16()).float(), tolerance=1e-5)
    with pytest.raises(AssertionError, match="The shape of"):
        assert_equivalent(lambda: X[0], lambda: X[0, :, None], tolerance=1.0)
    with pytest.raises(ValueError, match="not negative"):
        assert_equivalent(lambda: X, lambda: X, tolerance=-1)


def test_one_wrong_row_of_an_array_with_no_exact_value():
    x = np.random.default_rng(0).normal(size=(40_000, 16)).astype("float16")

    def all_but_the_last():
        y = np.zeros_like(x)
        y[:-1] = np.tanh(x[:-1])
        return y

    assert parting(lambda: np.tanh(x), all_but_the_last).verdict == "differs"


@pytest.mark.parametrize("library", [torch, np], ids=["torch", "numpy"])
def test_a_mask_hides_no_score(library):
    x, w, mask = (library.asarray(each) for each in (X, W, torch.ones(64, 64).triu(1).bool()))
    fill = library.asarray(-1e9, dtype=x.dtype)
    found = parting(
        lambda: library.where(mask, fill, x @ w), lambda: library.where(mask, fill, w @ x)
    )
    assert found.verdict == "differs"


def test_integers_do_not_round():
    assert (
        parting(lambda: np.arange(5) + 2**60, lambda: np.arange(1, 6) + 2**60).verdict == "differs"
    )


def test_a_near_tie_is_rounding_and_is_named():
    x = 1 + torch.rand(32, 64, generator=torch.Generator().manual_seed(0)) / 100
    found = parting(lambda: x.argmax(1), lambda: x.bfloat16().argmax(1))
    assert found.verdict == "rounding"
    assert any("near tie in aten.argmax" in each for each in found.remarks)


@pytest.mark.parametrize(("scale", "verdict"), [(1.0, "rounding"), (1.001, "differs")])
def test_choices_and_numbers_that_go_through_python(scale, verdict):
    def run(x, factor=1.0):
        chosen = x[x > x.median().item() + 1e-3]
        return (chosen * factor).sum() / (chosen.norm().item() + 1)

    assert parting(lambda: run(X), lambda: run(X.bfloat16(), scale)).verdict == verdict


LABELS = torch.arange(1, 7).view(2, 3)
AGAINST_FLOAT64 = {
    # Their backward reads scratch memory that the forward op has filled.
    "logsigmoid": (torch.bfloat16, F.logsigmoid),
    "ctc_loss": (torch.float32, lambda x: F.ctc_loss(x.view(-1, 2, 8), LABELS, [4, 4], [3, 3])),
    # LAPACK may give their vectors other signs in float64.
    "svdvals": (torch.float32, torch.linalg.svdvals),
    "eigvalsh": (torch.float32, lambda x: torch.linalg.eigvalsh(x + x.T)),
}


@pytest.mark.parametrize("name", AGAINST_FLOAT64)
def test_a_gradient_has_the_exact_value_that_float64_gives(name):
    dtype, function = AGAINST_FLOAT64[name]

    def gradient(x):
        return torch.autograd.grad(function(x.requires_grad_()).square().sum(), x)

    for x in H.view(-1, 8, 8)[:6]:
        found = parting(lambda x=x: gradient(x.double()), lambda x=x: gradient(x.to(dtype).clone()))
        assert found.verdict == "rounding"
        assert found.exact_distance < 1e-10
        assert found.errors[0] < 100 * torch.finfo(dtype).eps


@pytest.mark.parametrize("number", [torch.Tensor.double, torch.Tensor.item, torch.Tensor.bfloat16])
def test_a_list_of_losses_in_another_precision(number):
    def losses(convert, scale=1.0):
        return [convert(row.square().mean() * scale) for row in X[:4]]

    assert parting(lambda: losses(torch.clone), lambda: losses(number)).verdict == "rounding"
    assert parting(lambda: losses(torch.clone), lambda: losses(number, 1.001)).verdict == "differs"


@torch.library.custom_op("gpudet_tests::swish", mutates_args=())
def swish(x: torch.Tensor, slope: float, inside: str) -> torch.Tensor:
    if inside == "refuses" and x.dtype != torch.bfloat16:
        raise TypeError("half precision only")
    wide = x.bfloat16() if inside == "rounds" else x.float()
    return (wide * torch.sigmoid(slope * wide)).to(x.dtype)


@pytest.mark.parametrize(
    ("inside", "least"), [("widens", 1.001), ("rounds", 1.3), ("refuses", 1.3)]
)
def test_a_custom_kernel_is_trusted_as_far_as_its_precision_is_measured(inside, least):
    def run(slope):
        return parting(lambda: F.silu(H @ V) @ V, lambda: swish(H @ V, slope, inside) @ V)

    assert run(1.0).verdict in AGREES
    assert run(least).verdict == "differs"


def test_a_write_that_no_op_shows_is_placed():
    def run(factor):
        h = X[0] @ W
        ctypes.c_float.from_address(h.data_ptr()).value *= factor  # write
        return h.tanh()

    found = parting(lambda: run(1.0), lambda: run(0.01))
    assert (found.verdict, mark(found)) == ("differs", "write")


def test_inference_mode_shows_the_same_ops():
    layer = torch.nn.Linear(64, 64).bfloat16()

    def run(mode, eps):
        with mode():
            return F.layer_norm(layer(H), [64], eps=eps)

    found = parting(lambda: run(torch.no_grad, 1e-5), lambda: run(torch.inference_mode, 1e-2))
    assert (found.op, found.is_confirmed) == ("aten.native_layer_norm", True)


def test_the_users_run_is_only_watched():
    x, seen = np.linspace(1, 2, 64, dtype="float32"), []

    def run(dtype):
        seen.append((X.to(dtype) @ W.to(dtype)).argmax(1).tolist())
        return np.sqrt(x) * (1.01 if dtype == torch.bfloat16 else 1)

    assert parting(lambda: run(torch.float32), lambda: run(torch.bfloat16)).verdict == "differs"
    assert seen[1] == (H @ W.bfloat16()).argmax(1).tolist()
    assert (x == np.linspace(1, 2, 64, dtype="float32")).all()


def test_a_trace_that_could_not_be_followed_never_passes(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("planted")

    monkeypatch.setattr("pytest_gpudet._libraries.torch.ops.graph.stage._role", fail)
    monkeypatch.setattr("pytest_gpudet._libraries.problems.listener", lambda text: None)
    with pytest.raises(AssertionError, match="undecided: gpudet could not follow"):
        assert_equivalent(lambda: X + 1, lambda: X + 1, tolerance=1.0)


def test_a_result_that_is_not_finite_is_never_rounding():
    def run(dtype):
        x = (X * 3).to(dtype).requires_grad_()
        (1 - x.sigmoid()).log().sum().backward()
        return x.grad

    assert not run(torch.float16).isfinite().all()
    assert parting(lambda: run(torch.float32), lambda: run(torch.float16)).verdict == "differs"


def test_an_op_that_takes_a_number_for_a_tensor_is_given_that_number():
    assert parting(lambda: X < 0, lambda: torch._prims.lt(X, 0.0)).verdict == "same"


def test_results_with_equal_bits_keep_their_own_exact_values():
    def results(x):
        return {"weight": x * 1.00001, "bias": x * 0.99999}

    assert parting(lambda: results(H.float()), lambda: results(H)).verdict == "rounding"


def test_an_exponent_that_was_rounded_to_float32_is_rounding():
    def power(exponent):
        x = X.abs().requires_grad_()
        return (y := x.pow(exponent) * 2).detach(), torch.autograd.grad(y.sum(), x)

    assert parting(lambda: power(0.7), lambda: power(float(np.float32(0.7)))).verdict in AGREES


def test_zeros_of_either_sign_agree_whatever_noise_their_exact_values_hold():
    def nothing(x, sign):
        return sign * (x * 0.1 * 10 - x).half() / 1e4

    found = parting(lambda: nothing(X, 1), lambda: nothing(X, -1))
    assert found.verdict == "rounding"


@pytest.mark.parametrize(("scale", "verdict"), [(1.0, AGREES), (1.001, {"differs"})])
def test_a_jagged_tensor_has_exact_values(scale, verdict):
    layer, samples = torch.nn.Linear(64, 64).bfloat16(), [H[:3], H[3:8]]

    def gradient(outputs):
        return torch.autograd.grad(outputs.square().sum(), layer.weight)

    def jagged():
        batch = torch.nested.nested_tensor(samples, layout=torch.jagged)
        return gradient((layer(batch).tanh() * scale).values())

    found = parting(lambda: gradient(torch.cat([layer(x).tanh() for x in samples])), jagged)
    assert found.verdict in verdict


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_an_encoder_that_nests_its_padded_batch_is_followed():
    layer = torch.nn.TransformerEncoderLayer(64, 2, 16, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(layer, 1).eval(), X[:10].view(2, 5, 64)
    is_padding = torch.arange(5) >= torch.tensor([[3], [5]])
    found = parting(
        lambda: torch.cat([encoder(x[:1, :3])[0], encoder(x[1:])[0]]),
        lambda: encoder(x, src_key_padding_mask=is_padding)[~is_padding],
    )
    assert found.verdict in AGREES


@pytest.mark.parametrize("finish", [torch.clone, torch.Tensor.item])
def test_a_loss_that_has_the_same_bits_by_chance_hides_no_change(finish):
    def loss(eps):
        return finish(F.rms_norm(H, [64], eps=eps).abs().mean())  # eps

    assert loss(1e-6) == loss(1e-4)
    found = parting(lambda: loss(1e-6), lambda: loss(1e-4))
    assert (found.verdict, mark(found), found.has_same_bits) == ("differs", "eps", True)
    assert_equivalent(lambda: loss(1e-6), lambda: loss(1e-4), tolerance=0)


def test_equal_bits_decide_for_an_array_and_for_code_that_relies_on_rounding():
    assert parting(lambda: H * 1, lambda: H * 1.0001).verdict == "same"
    x = X[0, :4].abs() * 10
    assert parting(x.round, lambda: x + 2**23 - 2**23).verdict == "same"


def test_a_loss_with_the_same_bits_passes_though_python_rounded_its_scale():
    def loss(scale):
        return (H / scale(H.square().mean())).abs().mean()

    assert parting(lambda: loss(torch.clone), lambda: loss(float)).verdict == "same"


@pytest.mark.parametrize("levels", [7, 127])
@pytest.mark.parametrize(
    "whole", [torch.round, torch.floor, lambda x: x.to(torch.int8), lambda x: x >= 3.5]
)
def test_a_tie_in_quantizing_is_not_left_to_the_rounding_of_float64(levels, whole):
    largest = H.abs().amax(0)

    def by_step(factor=1.0):
        return whole(H / (largest / levels) * factor).double()

    def by_inverse():
        return whole(H * (levels / largest)).double()

    assert parting(by_inverse, by_step).verdict in AGREES
    assert parting(by_inverse, lambda: by_step(1.01)).verdict == "differs"


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_ops_that_have_kernels_for_nested_tensors_run_them():
    samples, layer = [X[:6].view(3, 2, 64), X[6:16].view(5, 2, 64)], torch.nn.Linear(64, 8)

    def attention():
        x = torch.nested.nested_tensor(samples, layout=torch.jagged).transpose(1, 2)
        return F.scaled_dot_product_attention(x, x, x).transpose(1, 2).values()

    def linear():
        return layer(torch.nested.nested_tensor([each[:, 0] for each in samples])).unbind()

    assert [parting(each, each).verdict for each in (attention, linear)] == ["same", "same"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@torch.no_grad()
def test_a_convolution_that_torchscript_traces_is_not_made_a_constant():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3)).eval()
    x, example = X.view(2, 4, 2, 16, 16)
    found = parting(lambda: model(x), lambda: torch.jit.trace(model, example, check_trace=False)(x))
    assert found.verdict in AGREES


@pytest.mark.parametrize("cutoff", [None, 1e-5])
def test_a_default_cutoff_for_singular_values_is_that_of_the_real_dtype(cutoff):
    matrix, target = X[:20, :3] @ W[:3, :8], X[20:40, :3]

    def solution():
        return torch.linalg.lstsq(matrix, target, cutoff, driver="gelsd").solution

    assert parting(lambda: torch.linalg.pinv(matrix) @ target, solution).verdict == "rounding"


def test_equal_bits_hide_no_change_though_both_runs_lose_digits_alike():
    def excess(scale):
        return (1 + H[0, :4].abs() * scale) - 1

    assert torch.equal(excess(0.005), excess(0.005005))
    assert parting(lambda: excess(0.005), lambda: excess(0.005005)).verdict == "differs"
