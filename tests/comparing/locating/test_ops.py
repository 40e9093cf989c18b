"""PyTorch code written in two ways. The line to blame is marked with its case's name."""

import copy
import linecache
import math

import pytest

from pytest_gpudet import assert_equivalent
from pytest_gpudet._comparing.comparison import parting_of
from pytest_gpudet._libraries.nodes import Plan
from pytest_gpudet._recording.recording import Recording
from tests.comparing.support import AGREES, both_ways, graph_of, mark, parting

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn
_own = torch.Generator().manual_seed(0)
X, W, Q = (torch.randn(shape, generator=_own) for shape in [(16, 32), (32, 32), (3, 2, 4, 8, 8)])
LONG = torch.rand(200_000, generator=_own)


def attention(scale=8**-0.5, fill=-math.inf):
    scores = Q[0] @ Q[1].transpose(-1, -2) * scale  # scale
    scores = scores.masked_fill(torch.ones(8, 8).triu(1).bool(), fill)
    return scores.softmax(-1) @ Q[2]


def gelu(x):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return 0.5 * x * (1 + torch.tanh(inner))


def layer_norm(x, eps=1e-5):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()


def by_rows():
    out = torch.empty(16, 32)
    for row in range(16):
        out[row] = X[row] @ W
    return out


def train(steps=8, halves=1, dtype=torch.float32, decay=0.01, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 2)).to(
        dtype
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=decay, **options)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        for x in X.to(dtype).chunk(halves):
            (F.mse_loss(model(x), x[:, :2]) / halves).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(F.mse_loss(model(X.to(dtype)), X[:, :2].to(dtype)).item())
    return model.state_dict(), losses


def chaos(step):
    x = X.sigmoid()
    for _ in range(150):
        x = step(x)
    return x


ROUNDS = {
    "attention": (attention, lambda: F.scaled_dot_product_attention(*Q, is_causal=True)),
    "mask": (attention, lambda: attention(fill=-1e9) * 3 / 3),
    "gelu": (lambda: gelu(X) @ W, lambda: F.gelu(X, approximate="tanh") @ W),
    "layer_norm": (lambda: layer_norm(X) @ W, lambda: F.layer_norm(X, [32]) @ W),
    "order_of_products": (lambda: (X @ W) @ W, lambda: X @ (W @ W)),
    "scale_moved": (lambda: (X * 0.3) @ W, lambda: (X @ W) * 0.3),
    "softmax": (lambda: (X * 9).softmax(1), lambda: (e := (X * 9).exp()) / e.sum(1, keepdim=True)),
    "log_softmax": (lambda: X.log_softmax(1), lambda: X - X.logsumexp(1, keepdim=True)),
    "sum_that_cancels": (lambda: (X - X.mean()).sum(), lambda: (X - X.mean()).double().sum()),
    "long_sum": (lambda: LONG.sum(), lambda: LONG.cumsum(0)[-1]),
    "variance": (
        lambda: (X + 30).var(1, correction=0),
        lambda: (y := X + 30).square().mean(1) - y.mean(1) ** 2,
    ),
    "rows": (lambda: X @ W + 0.1, lambda: by_rows() * 3 / 3 + 0.1),
    "half_inside": (lambda: X @ W, lambda: X.half().float() @ W),
    "python_number": (lambda: X / X.norm().item(), lambda: X / X.double().norm().item() * 3 / 3),
    "slice": (lambda: (X @ W)[:, -1], lambda: (X.double() @ W.double())[:, -1]),
    "foreach": (train, lambda: train(foreach=True, halves=2)),
    "fused_optimizer": (train, lambda: train(fused=True)),
    "accumulation": (train, lambda: train(halves=4)),
    "float64": (train, lambda: train(dtype=torch.float64)),
}


@pytest.mark.parametrize("name", ROUNDS)
def test_rounding_is_no_difference(name):
    assert {each.verdict for each in both_ways(*ROUNDS[name])} <= AGREES


def test_chaos_in_two_formulas_is_undecided_since_float64_diverges_too():
    steps = (lambda x: 3.9 * x * (1 - x)), (lambda x: 3.9 * (x - x * x))
    found = both_ways(lambda: chaos(steps[0]), lambda: chaos(steps[1]))
    assert [each.verdict for each in found] == ["undecided"] * 2


def test_it_says_how_fast_rounding_grew():
    found = parting(
        lambda: chaos(lambda x: 3.9 * x * (1 - x)),
        lambda: chaos(lambda x: 3.9 * x.double() * (1 - x)),
    )
    assert found.verdict == "rounding"
    assert found.result_distance > 0.1
    assert "doubling about every" in found.remarks[0]


def net(variant=""):
    h = X @ W
    if variant == "approximate":
        h = F.gelu(h, approximate="tanh")  # approximate
    elif variant == "relu":
        h = h.relu()  # relu
    elif variant == "formula":
        h = 0.5 * h * (1 + torch.tanh(0.7978845608 * (h + 0.044715 * h**3)))  # formula
    else:
        h = F.gelu(h)
    if variant == "extra":
        h = h + 3e-5  # extra
    h = h @ (W.T if variant == "transposed" else W)  # transposed
    h = F.layer_norm(h, [32], eps=1e-2 if variant == "eps" else 1e-5)  # eps
    if variant == "draw":
        torch.rand(1)
    h = F.dropout(h, 0.2)  # draw
    h = h.softmax(0 if variant == "axis" else 1)  # axis
    h = h / (h.std(correction=(variant == "biased" and 0) or int(variant != "biased")))  # biased
    return h[:, 1:5] + 1 if variant == "slice" else h[:, :4] + 1  # slice


WHY = {
    "approximate": "the inputs are equal, but its argument `approximate` is 'tanh', and was 'none'",
    "relu": "this run computes it with aten.relu, and the other with aten.gelu",
    "formula": "and the other with aten.gelu",
    "extra": "only this run has aten.add",
    "transposed": "its input `mat2` is another part of the same array, or is laid out in another",
    "eps": "its argument `eps` is 0.01, and was 1e-05",
    "draw": "its generator is in another state",
    "axis": "its argument `dim` is 0, and was 1",
    "biased": "its argument `correction` is 0, and was 1",
    "slice": "another part of the same array",
}


@pytest.mark.parametrize("name", WHY)
def test_a_change_is_placed_and_explained(name):
    found, back = both_ways(net, lambda: net(name))
    assert (found.verdict, back.verdict, mark(found)) == ("differs", "differs", name)
    assert WHY[name] in found.why


def on_parts(variant=""):
    q, k, v, _ = (X @ W / 4).chunk(4, 1)
    if variant == "normalized":
        q = F.normalize(q, dim=1)  # normalized
    if variant == "scaled":
        k = k * 0.9  # scaled
    if variant == "ramped":
        ramp = torch.linspace(0.5, 1.5, 8)
        k = k * ramp  # ramped
    if variant in ("copied", "alpha"):
        k, v = k.contiguous(), v.contiguous()
    h = torch.add((q @ k.T).softmax(1) @ v, v, alpha=0.4 if variant == "alpha" else 0.5)  # alpha
    if variant == "written":
        h[:, :2] *= 0.9  # written
    target = X[:, :1] if variant == "broadcast" else X[:, 0]
    return (h.sum(1) - target).square().mean()  # broadcast


@pytest.mark.parametrize(
    "name", ["normalized", "scaled", "ramped", "alpha", "written", "broadcast"]
)
def test_a_change_to_a_view_is_placed_at_its_own_line(name):
    found = both_ways(on_parts, lambda: on_parts(name))
    assert [(each.verdict, mark(each)) for each in found] == [("differs", name)] * 2


def test_a_copy_of_a_view_is_no_change():
    assert {each.verdict for each in both_ways(on_parts, lambda: on_parts("copied"))} <= AGREES


def test_momentum_that_is_lost_without_an_optimizer():
    def run(lost_at):
        w, momentum = W[0].clone(), torch.zeros(32)
        for step, x in enumerate(X):
            if step == lost_at:
                momentum = torch.zeros(32)
            gradient = x * (x @ w - 1)
            momentum.mul_(0.9).add_(gradient)  # momentum
            w -= 0.01 * momentum
        return w

    found, back = both_ways(lambda: run(None), lambda: run(8))
    assert (mark(found), mark(back)) == ("momentum", "momentum")
    assert "all zeros here" in found.why


def test_a_constant_that_one_run_has_rounded_to_half_precision():
    scale = lambda: torch.tensor(48**0.5, dtype=torch.bfloat16).item()  # noqa: E731
    for found in both_ways(lambda: X * 48**0.5, lambda: X * scale()):
        assert (found.verdict, found.place.op) == ("differs", "aten.mul")


def test_a_formula_is_followed_through_the_fused_op_that_it_stands_for():
    fused = lambda: F.scaled_dot_product_attention(*Q, is_causal=True)  # noqa: E731
    found, back = both_ways(fused, lambda: attention(scale=0.3))
    assert (found.verdict, mark(found), found.is_confirmed) == ("differs", "scale", True)
    assert "scaled_dot_product" in back.place.op


@pytest.mark.parametrize(
    "options", [{"decay": 0.0}, {"decay": 0.02}, {"eps": 1e-6}, {"betas": (0.9, 0.99)}], ids=str
)
def test_a_setting_of_the_optimizer_is_no_rounding(options):
    for found in both_ways(train, lambda: train(**options)):
        assert (found.verdict, found.place.phase, found.step) == ("differs", "optimizer", 0)


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.tanh())
    backward = staticmethod(lambda context, gradient: gradient * 0.5)  # custom


def test_a_wrong_backward_is_placed_there():
    def gradient(function):
        w = W.clone().requires_grad_()
        h = function(X @ w)
        h.square().sum().backward()
        return w.grad

    found = parting(lambda: gradient(torch.tanh), lambda: gradient(Clipped.apply))
    assert (found.verdict, found.place.phase, mark(found)) == ("differs", "backward", "custom")


def test_a_long_run_keeps_the_places_of_its_latest_nodes(monkeypatch):
    monkeypatch.setattr("pytest_gpudet._libraries.torch.ops.places._MOST_NODES", 8)
    w, recording = W.clone().requires_grad_(), Recording(Plan())
    with recording.watching(lambda: False):
        early = w.sin().sum()
        for _ in range(20):
            late = w.exp().sum()
        (early + late).backward()
    lines = {
        (place.op, linecache.getline(__file__, int(place.where.rpartition(":")[2])).strip())
        for place in (each.place for each in recording.graph().sites)
        if place.phase == "backward"
    }
    assert ("aten.mul", "late = w.exp().sum()") in lines
    assert ("aten.cos", "(early + late).backward()") in lines


def test_a_weight_that_an_op_changes_is_placed_there():
    def run(change):
        model = nn.Sequential(nn.Linear(32, 8), nn.Linear(8, 8))
        if change:
            model[1].weight.data[2, 3] += 0.01  # changed
        return model(X)

    found = parting(lambda: run(False), lambda: run(True))
    assert (mark(found), found.place.module) == ("changed", "1 (Linear)")


def convolutions(layout=torch.contiguous_format, momentum=0.1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=momentum), nn.ReLU())
    optimizer = torch.optim.Adam(model.to(memory_format=layout).parameters(), 0.01)
    for x in torch.randn(4, 6, 3, 8, 8):
        optimizer.zero_grad()
        model(x.contiguous(memory_format=layout)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def test_a_gradient_that_is_all_noise_is_rounding():
    assert parting(convolutions, lambda: convolutions(torch.channels_last)).verdict in AGREES


def test_running_statistics_are_outputs_of_their_op():
    found = parting(convolutions, lambda: convolutions(momentum=0.11))
    assert found.why == "the inputs are equal, but its argument `momentum` is 0.11, and was 0.1"


def test_an_overflow_is_no_rounding():
    found = parting(lambda: (X * 1e3).square(), lambda: (X.half() * 1e3).square())
    assert found.verdict == "differs"
    assert "NaNs or infinities" in found.why


def test_a_sum_that_is_wrongly_zero_is_no_rounding():
    assert [x.verdict for x in both_ways(lambda: X - X * 0.5, lambda: X - X)] == ["differs"] * 2


def test_half_batches_that_are_not_scaled_are_placed_at_the_mean():
    model = nn.Sequential(nn.Linear(32, 8), nn.Tanh(), nn.Linear(8, 1))

    def gradients(parts):
        own = copy.deepcopy(model)
        for x in X.chunk(parts):
            own(x).square().mean().backward()  # mean
        return [each.grad for each in own.parameters()]

    for found in both_ways(lambda: gradients(1), lambda: gradients(2)):
        assert (found.verdict, mark(found)) == ("differs", "mean")


def test_a_result_that_is_all_noise_is_rounding_whatever_led_to_it():
    def gradients(order):
        model = nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8), nn.Tanh())
        model(X[order]).sum().backward()
        return model[0].bias.grad

    found = both_ways(lambda: gradients([*range(16)]), lambda: gradients([*range(16)][::-1]))
    assert {each.verdict for each in found} <= AGREES


def quantized(is_changed):
    w = W * 2
    if is_changed:
        w = (w * 40).round() / 40  # quantized
    return X @ w


def smoothed(is_changed):
    loss = F.cross_entropy(X, torch.arange(16), label_smoothing=0.01 * is_changed)  # smoothed
    return loss * 2


def broadcast(is_changed):
    guess = X @ W[:, :1]
    error = (guess if is_changed else guess[:, 0]) - X[:, 0]  # broadcast
    return error.square().mean()


def angles(is_changed):
    places = torch.arange(2000, dtype=torch.bfloat16 if is_changed else torch.float32)  # angles
    waves = (places.float()[:, None] * W[0].abs()).cos()
    return waves @ W


@pytest.mark.parametrize("case", [quantized, smoothed, broadcast, angles], ids=lambda x: x.__name__)
def test_the_line_is_the_same_from_either_side(case):
    for found in both_ways(lambda: case(False), lambda: case(True)):
        assert (found.verdict, mark(found)) == ("differs", case.__name__)


def test_a_change_that_reaches_no_result_is_none():
    assert (
        parting(lambda: ((X * 2).sum(), X + 1)[1], lambda: ((X * 3).sum(), X + 1)[1]).verdict
        == "same"
    )


def test_the_assertion():
    assert_equivalent(lambda: F.dropout(X), lambda: F.dropout(X), exact=True)
    assert_equivalent(*ROUNDS["gelu"])
    with pytest.raises(AssertionError, match=r"only by rounding.*\nThe first bit differs in aten"):
        assert_equivalent(*ROUNDS["gelu"], exact=True)
    with pytest.raises(
        AssertionError, match=r"The runs diverge in aten.gelu, at tests/.*test_ops.py"
    ):
        assert_equivalent(net, lambda: net("approximate"))
    with pytest.raises(AssertionError, match=r"is \[32, 16\], and was \[16, 32\]"):
        assert_equivalent(lambda: X, lambda: X.view(32, 16))
    with pytest.raises(AssertionError, match=r"(?i)only one of the runs gives `result\['b'\]"):
        assert_equivalent(lambda: {"a": X}, lambda: {"a": X, "b": X})
    with pytest.raises(TypeError, match="takes two functions, got Tensor"):
        assert_equivalent(X, X)
    with pytest.raises(TypeError, match="one gave None"):
        assert_equivalent(lambda: None, lambda: None)


def test_what_only_compiled_code_does_is_not_missed():
    def backend(graph, inputs):
        return lambda *given: [each * 1.01 for each in graph(*given)]

    assert_equivalent(lambda: gelu(X), lambda: torch.compile(gelu, backend="eager")(X))
    with pytest.raises(AssertionError, match=r"comes from torch\.compile"):
        assert_equivalent(
            lambda: layer_norm(X), lambda: torch.compile(layer_norm, backend=backend)(X)
        )


def test_runs_without_exact_values_still_place_a_change():
    runs = (lambda: train(decay=0.02)), train
    found = parting_of(*(graph_of(each).without_exact_values() for each in runs), is_training=True)
    assert (found.verdict, found.op, found.step) == ("differs", "aten.mul_", 0)
