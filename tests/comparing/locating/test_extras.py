"""An op that one run alone has is a change, unless something makes up for it."""

import pytest

from tests.comparing.support import AGREES, both_ways, mark

torch = pytest.importorskip("torch")
F = torch.nn.functional
attention = F.scaled_dot_product_attention
FULL, HALF = torch.float32, torch.bfloat16
_own = torch.Generator().manual_seed(0)
X = torch.randn(1, 4, 12, 16, generator=_own)
W, V, QKV = (torch.randn(16, width, generator=_own) / 4 for width in (16, 16, 48))

MADE_UP_FOR = {
    "a scale after a product": (lambda x, w, v: x @ w @ v * 0.8, lambda x, w, v: x @ w * 0.8 @ v),
    "a scale after a sum": (
        lambda x, w, v: (x @ w / 1.2).relu().sum(2),
        lambda x, w, v: (x @ w).relu().sum(2) / 1.2,
    ),
    "a scale on each term": (
        lambda x, w, v: (x @ w + v[0]) * 0.9,
        lambda x, w, v: x @ w * 0.9 + v[0] * 0.9,
    ),
    "terms in another order": (
        lambda x, w, v: x + 0.1 * (x @ w) + 0.1 * (x @ v),
        lambda x, w, v: x + 0.1 * (x @ v) + 0.1 * (x @ w),
    ),
    "a merged adapter": (
        lambda x, w, v: x @ w + x @ v * 0.2,
        lambda x, w, v: x @ (w + 0.2 * v),
    ),
    "a folded bias": (lambda x, w, v: (x + v[0]) @ w, lambda x, w, v: x @ w + v[0] @ w),
    "a scale as an argument": (
        lambda x, w, v: x + x @ w * 1.01,
        lambda x, w, v: torch.add(x, x @ w, alpha=1.01),
    ),
    "a scale on the keys or the queries": (
        lambda x, w, v: attention(x @ w * 1.05, x @ v, x),
        lambda x, w, v: attention(x @ w, x @ v * 1.05, x),
    ),
    "a scale on the values": (
        lambda x, w, v: attention(x @ w, x @ v, x * 1.05),
        lambda x, w, v: attention(x @ w, x @ v, x) * 1.05,
    ),
    "a scale that a norm ignores": (
        lambda x, w, v: F.normalize(x @ w * 1.04, dim=-1),
        lambda x, w, v: F.normalize(x @ w, dim=-1),
    ),
    "a shift that a softmax ignores": (
        lambda x, w, v: (x @ w @ (x @ v + 0.3).mT).softmax(-1),
        lambda x, w, v: (x @ w @ (x @ v).mT).softmax(-1),
    ),
    "a scale that a logarithm makes a shift": (
        lambda x, w, v: ((x @ w).exp() * 1.1).log().softmax(-1),
        lambda x, w, v: (x @ w).exp().log().softmax(-1),
    ),
    "a scale before a closed gate": (
        lambda x, w, v: x + x @ w * 1.1 @ (0 * v),
        lambda x, w, v: x + x @ w @ (0 * v),
    ),
}


@pytest.mark.parametrize("dtypes", [(FULL, FULL), (FULL, HALF), (HALF, HALF)], ids=str)
@pytest.mark.parametrize("name", MADE_UP_FOR)
def test_an_op_that_is_made_up_for_is_rounding(name, dtypes):
    def run(side):
        return lambda: MADE_UP_FOR[name][side](*(x.to(dtypes[side]) for x in (X, W, V))).float()

    for found in both_ways(run(0), run(1)):
        assert found.verdict in AGREES


def test_two_scales_that_change_places_leave_the_gradient():
    def gradient(first, second):
        x, w, v = X.to(HALF), W.to(HALF), V.to(HALF).requires_grad_()
        (x * first @ v * second @ w).square().mean().backward()
        return v.grad

    for found in both_ways(lambda: gradient(0.9, 1.2), lambda: gradient(1.2, 0.9)):
        assert found.verdict in AGREES


def test_a_change_after_a_moved_scale_gets_its_own_line():
    def moved():
        product = X @ W * 0.8 @ V
        return product + 0.1  # shift

    for found in both_ways(lambda: X @ W @ V * 0.8, moved):
        assert (found.verdict, mark(found)) == ("differs", "shift")


def block(dtype, fused, extra=None):
    x = X.to(dtype)
    q, k, v = (x @ QKV.to(dtype) / 2).chunk(3, -1)
    if extra == "keys":
        k = k * 1.05  # keys
    elif extra == "values":
        v = v + 0.03  # values
    elif extra == "capped":
        v = v.tanh()  # capped
    mixed = attention(q, k, v) if fused else (q @ k.mT / 4).softmax(-1) @ v
    gate, up = (x + mixed).chunk(2, -1)
    if extra == "gate":
        gate = gate / 1.05  # gate
    return (x[..., :8] + F.silu(gate) * up / 8).float()


@pytest.mark.parametrize("fused", [False, True], ids=["eager", "fused"])
@pytest.mark.parametrize("dtype", [FULL, HALF], ids=str)
@pytest.mark.parametrize("extra", ["keys", "values", "capped", "gate"])
def test_half_precision_hides_no_extra_op(extra, dtype, fused):
    for found in both_ways(lambda: block(dtype, fused), lambda: block(HALF, fused, extra)):
        assert (found.verdict, mark(found)) == ("differs", extra)
        assert found.result_distance < 0.016  # which rounding alone may make


def layers(change=None, is_rewritten=False):
    w, v = W.clone().requires_grad_(), V.clone().requires_grad_()
    h = X * 1.3 @ w @ v if is_rewritten else X @ w @ v * 1.3
    h = h.tanh() * 0.5
    if change == "twice":
        h = h * 0.5  # twice
    elif change == "flipped":
        h = h.flip(-1)  # flipped
    elif change == "scaled":
        h = h * 1.01  # scaled
    h = h.tanh() * 1.3
    (h @ w).square().mean().backward()
    return w.grad, v.grad


@pytest.mark.parametrize("is_rewritten", [False, True], ids=["alone", "after a rewrite"])
@pytest.mark.parametrize("change", ["twice", "flipped", "scaled"])
def test_neither_the_next_op_nor_a_sound_rewrite_is_blamed(change, is_rewritten):
    for found in both_ways(layers, lambda: layers(change, is_rewritten)):
        assert (found.verdict, mark(found)) == ("differs", change)


def test_an_activation_that_stays_near_its_input_is_known_for_one():
    def activated(function):
        return lambda: function((X @ W + 0.5).tanh() * 1.3).tanh() * 1.3 @ V

    for found in both_ways(activated(F.gelu), activated(F.silu)):
        assert {found.place.op, found.other.op} == {"aten.gelu", "aten.silu"}


def test_half_batches_get_no_line_for_an_activation_that_both_runs_have():
    def run(pieces, halvings):
        def layer(x):
            h = (x @ W).tanh() * 1.3
            for _ in range(halvings):
                h = h * 0.5  # halved
            return (h.tanh() * 1.3 @ V).tanh()

        return lambda: torch.cat([layer(x) for x in X[0].chunk(pieces)])

    for found in both_ways(run(1, 1), run(2, 2)):
        assert found.verdict == "differs"
        assert mark(found) in (None, "halved")
