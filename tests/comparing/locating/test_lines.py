"""Libraries that show no ops are compared by line. The line to blame is marked."""

import numpy as np
import pytest

from tests.comparing.support import AGREES, both_ways, mark, parting

X = np.random.default_rng(0).normal(size=(64, 8))
MIXER = np.random.default_rng(1).normal(size=(8, 8)) / 3


def standardized(x, variant):
    mean = x.mean(0)
    if variant == "formula":
        spread = np.sqrt((x * x).mean(0) - mean**2)
    elif variant == "ddof":
        spread = x.std(0, ddof=1)  # ddof
    else:
        spread = x.std(0)
    return (x - mean) / spread


def fit(variant="", dtype=np.float64):
    x = standardized(X.astype(dtype), variant)
    rate = 0.11 if variant == "rate" else 0.1  # rate
    w = np.zeros(8, dtype)
    if variant == "draw":
        np.random.rand()
    y = x[:, 0] + np.random.normal(size=64).astype(dtype)  # draw
    for _ in range(20):
        error = x @ w - y
        gradient = np.einsum("ij,i->j", x, error) / 64 if variant == "einsum" else x.T @ error / 64
        if variant == "in_place":
            gradient[0] *= 0.9  # in_place
        w -= rate * gradient
    return w, float(np.square(error).mean())


@pytest.mark.parametrize(
    "variant", [{"variant": "formula"}, {"variant": "einsum"}, {"dtype": np.float32}], ids=str
)
def test_rounding_is_no_difference(variant):
    assert {x.verdict for x in both_ways(fit, lambda: fit(**variant))} <= AGREES


@pytest.mark.parametrize("variant", ["ddof", "rate", "draw", "in_place"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_change_is_placed(variant, dtype):
    found, back = both_ways(fit, lambda: fit(variant, dtype))
    assert (found.verdict, back.verdict, mark(found)) == ("differs", "differs", variant)


def test_a_line_that_scales_its_input_far_down_excuses_no_change():
    def scaled(factor):
        x = X[0].astype(np.float32)
        return x * factor

    assert parting(lambda: scaled(1e-8), lambda: scaled(2e-8)).verdict == "differs"


def test_rounding_that_grows_without_bound_is_rounding():
    def orbit(start):
        x = start()
        for _ in range(300):
            x = 3.9 * x * (1 - x)
        return x

    base = np.linspace(0.1, 0.9, 50)
    found = parting(lambda: orbit(lambda: base * 0.7), lambda: orbit(lambda: base * 7 / 10))
    assert (found.verdict, found.result_distance > 0.1) == ("rounding", True)


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        (0.1 + 0.2, 0.3, "rounding"),
        (0.3, 0.3001, "differs"),
        (10**9, 10**9 + 1, "differs"),
        ("a", "b", "differs"),
        (np.nan, np.nan, "same"),
        (np.array([1.0, np.nan]), np.array([np.nan, 1.0]), "differs"),
        (np.array([1e30, 1.0]), np.array([1e30, np.inf]), "differs"),
        (np.arange(9.0).reshape(3, 3), np.arange(9.0).reshape(3, 3).T, "differs"),
        (np.arange(4, dtype=np.int32), np.arange(4), "rounding"),
        (np.zeros(0), np.zeros(0), "same"),
    ],
)
def test_results_that_no_line_made(a, b, verdict):
    assert parting(lambda: a, lambda: b).verdict == verdict


def filled(late=1.0, dtype=np.float64):
    out, row = np.zeros((40, 500), dtype), np.linspace(1, 2, 500, dtype=dtype)
    for n in range(40):
        out[n] = row * (n + 1) / 3 * (late if n > 20 else 1.0)  # filled
    return out


def test_a_large_array_that_a_loop_fills():
    assert parting(filled, lambda: filled(dtype=np.float32)).verdict == "rounding"
    found = parting(filled, lambda: filled(1.001))
    assert (found.verdict, mark(found)) == ("differs", "filled")


def test_large_inputs_excuse_no_change():
    x = (X * 1e5).astype(np.float32)
    assert parting(lambda: x / x.std(), lambda: x / x.std(ddof=1)).verdict == "differs"


def lorenz(r=28.0):
    p = np.ones(3)
    for _ in range(1200):
        slope = np.array([10 * (p[1] - p[0]), p[0] * (r - p[2]) - p[1], p[0] * p[1] - 8 / 3 * p[2]])
        p = p + slope * 0.02
    return p


def test_chaos_hides_no_change():
    found = parting(lorenz, lambda: lorenz(28.001))
    assert (found.verdict, found.why) == (
        "differs",
        "the inputs are equal, but its argument `r` is 28.001, and was 28",
    )


def running_variance(x, count):
    mean, squares = x[0] * 0, x[0] * 0
    for number, row in enumerate(x, 1):
        change = row - mean
        mean = mean + change / number
        squares = squares + change * (row - mean)
    return squares / count


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("count", "verdict"), [(300, "rounding"), (280, "differs")])
def test_a_loop_against_a_formula_is_allowed_no_more_than_rounding(dtype, count, verdict):
    x = np.random.normal(10, size=(300, 5)).astype(dtype)
    found = both_ways(lambda: x.var(0), lambda: running_variance(x, count))
    assert [each.verdict for each in found] == [verdict] * 2


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("width", [6, 40])
def test_an_optimizer_that_starts_over_is_no_rounding(width, compiles):
    optax, jax = pytest.importorskip("optax"), pytest.importorskip("jax")
    batches, adam = np.random.normal(size=(25, 8, width)).astype("float32"), optax.adam(0.05)

    def loss(params, x):
        return ((x @ params["w"] - params["b"].sum()) ** 2).mean()

    def train(gradient, starts_over=None):
        params = {"w": jax.numpy.zeros(width), "b": jax.numpy.ones(3)}
        state = adam.init(params)
        for step, x in enumerate(batches):
            if step == starts_over:
                state = adam.init(params)
            gradients = gradient(params, x)
            updates, state = adam.update(gradients, state)  # update
            params = optax.apply_updates(params, updates)
        return params

    plain = jax.grad(loss)
    other = jax.jit(plain) if compiles else plain
    found = both_ways(lambda: train(plain), lambda: train(other, starts_over=10))
    assert [(each.verdict, mark(each)) for each in found] == [("differs", "update")] * 2
    assert parting(lambda: train(plain), lambda: train(other)).verdict in AGREES


def rowwise(change=None, in_rows=False):
    h = np.tanh(X @ MIXER)
    if change == "other axis":
        h = h - h.mean(1)[:, None]  # other axis
    elif change == "reversed":
        h = h - h.mean(0)
        h = h[:, ::-1] + 0  # reversed
    else:
        h = h - h.mean(0)
    h = np.tanh(h)
    if in_rows:
        rows = [row @ MIXER for row in h]
        return np.stack(rows)
    return np.einsum("ij,jk", h, MIXER)


@pytest.mark.parametrize("in_rows", [False, True], ids=["whole", "before a loop over rows"])
def test_a_replaced_line_is_placed_before_a_rewrite(in_rows):
    found = parting(rowwise, lambda: rowwise("other axis", in_rows))
    assert (found.verdict, mark(found)) == ("differs", "other axis")


def test_a_line_that_leaves_no_twin_is_placed():
    for found in both_ways(rowwise, lambda: rowwise("reversed")):
        assert (found.verdict, mark(found)) == ("differs", "reversed")


def test_a_port_is_followed_through_the_fused_op_of_its_original():
    torch = pytest.importorskip("torch")
    x, w = X.astype("float32") / 10, MIXER.astype("float32")

    def original():
        h = torch.tensor(x)
        for _ in range(2):
            h = torch.nn.functional.layer_norm(h, [8], eps=1e-12)
            h = h + (h @ torch.tensor(w)).tanh()
        return h

    def port(eps):
        h = x
        for _ in range(2):
            centred = h - h.mean(-1, keepdims=True)
            variance = (centred**2).mean(-1, keepdims=True)
            h = centred / np.sqrt(variance + eps)  # eps
            h = h + np.tanh(h @ w)
        return h

    assert parting(original, lambda: port(1e-12)).verdict == "rounding"
    found = parting(original, lambda: port(1e-5))
    assert (found.verdict, mark(found)) == ("differs", "eps")


def test_a_generator_of_its_own_is_not_called_the_global_one():
    def shuffled(seed):
        return np.random.RandomState(seed).permutation(np.arange(9.0))

    found = parting(lambda: shuffled(1), lambda: shuffled(2))
    assert found.verdict == "differs"
    assert "global" not in " ".join(found.remarks)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_result_that_is_zero_but_for_rounding(dtype):
    x = X[:30].astype(dtype)

    def by_sum():
        y = x - x.sum(0) * (1 / 30)
        return y, y.sum(0) / 30

    def by_mean(shift=0.0):
        y = x - x.mean(0)
        return y, y.mean(0) + shift

    assert parting(by_sum, by_mean).verdict == "rounding"
    assert parting(by_sum, lambda: by_mean(1e-3)).verdict not in AGREES


def test_a_result_that_has_become_zero_is_no_residual():
    def applied(function):
        return function(np.abs(X))

    for found in both_ways(lambda: applied(np.sqrt), lambda: applied(np.zeros_like)):
        assert found.verdict == "differs"


def test_a_result_that_only_one_formula_turns_into_noise_does_not_pass():
    x = (1000 + X / 10).astype(np.float32)
    assert parting(lambda: x.var(0), lambda: (x * x).mean(0) - x.mean(0) ** 2).verdict not in AGREES
