"""JAX's arrays have exact values, eagerly and under `jit`, and the run itself is not altered."""

import numpy as np
import pytest

from tests.comparing.support import AGREES, both_ways, mark, parting

jax = pytest.importorskip("jax")
jnp = jax.numpy

X = jnp.asarray(np.random.default_rng(0).normal(size=(4, 8)), "float32")
HALF = X.astype("bfloat16")
MODES = pytest.mark.parametrize("mode", [lambda f: f, jax.jit], ids=["eager", "jit"])


def block(scale=0.3, approximate=True):
    def function(x):
        x = x * scale  # scale
        return jax.nn.gelu(x, approximate=approximate)  # gelu

    return function


@MODES
def test_a_small_change_of_a_constant_gets_its_line(mode):
    found = parting(lambda: block()(HALF), lambda: mode(block(0.302))(HALF))
    assert (found.verdict, found.place.op, mark(found)) == ("differs", "jax.mul", "scale")


@MODES
def test_a_port_from_pytorch_has_the_same_exact_values(mode):
    torch = pytest.importorskip("torch")
    x = torch.tensor(np.asarray(X))

    def original():
        return torch.nn.functional.gelu(x * 0.3, approximate="tanh")

    for found in both_ways(original, lambda: mode(block())(HALF)):
        assert found.verdict == "rounding"
        assert found.exact_distance < 1e-12
    found = parting(original, lambda: mode(block(approximate=False))(HALF))
    assert found.verdict == "differs"


def test_a_function_that_was_traced_before_the_comparison_still_agrees():
    compiled = jax.jit(lambda x: x * 0.3 + 0.1)
    compiled(HALF)
    assert parting(lambda: X * 0.3 + 0.1, lambda: compiled(HALF)).verdict == "rounding"


def test_the_line_of_a_cached_jaxpr_is_that_of_its_present_caller():
    def run(ddof):
        first = jnp.var(X, ddof=1)
        return first + jnp.var(X * 2, ddof=ddof)  # second

    assert mark(parting(lambda: run(1), lambda: run(0))) == "second"


@pytest.mark.parametrize("turns", [3, 200])
def test_loops_agree_with_python_s(turns):
    def step(x):
        return x * 0.9 + X

    def unrolled():
        x = X
        for _ in range(turns):
            x = step(x)
        return x

    def scanned():
        return jax.lax.scan(lambda x, _: (step(x), x), X, length=turns + 1)[1][-1]

    def looped():
        def body(state):
            return state[0] + 1, step(state[1])

        return jax.lax.while_loop(lambda state: state[0] < turns, body, (0, X))[1]

    for function in scanned, looped:
        found = parting(unrolled, function)
        assert found.verdict in AGREES
        assert (found.exact_distance or 0) < 1e-12


def test_a_fault_in_a_scanned_body_s_gradient_gets_its_line():
    def gradient(slope):
        def body(total, row):
            row = jax.nn.leaky_relu(row, slope)  # slope
            return total + row @ row, None

        return jax.jit(jax.grad(lambda x: jax.lax.scan(body, 0.0, x)[0]))(X)

    assert mark(parting(lambda: gradient(0.1), lambda: gradient(0.101))) == "slope"


def test_a_number_that_passes_through_python_is_no_change():
    found = parting(lambda: HALF / HALF.std(), lambda: HALF * (1 / float(HALF.std())))
    assert found.verdict in AGREES


def test_effects_happen_once_and_donated_arrays_are_deleted():
    calls, given = [], []

    def noisy(x):
        jax.debug.callback(calls.append, x)
        return x * 0.3

    def run():
        given.append(X + 0)
        return jax.jit(noisy, donate_argnums=0)(given[-1])

    assert parting(lambda: X * 0.3, run).verdict == "same"
    jax.effects_barrier()
    assert len(calls) == 1
    assert given[0].is_deleted()


def test_a_mesh_can_be_set_and_shards_have_exact_values():
    spec = jax.sharding.PartitionSpec

    def sharded():
        with jax.set_mesh(jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))):
            total = jax.shard_map(
                lambda x: jax.lax.psum(x * 0.3, "rows"), in_specs=spec("rows"), out_specs=spec()
            )
            return jax.jit(total)(HALF)

    found = parting(lambda: X * 0.3, sharded)
    assert found.verdict == "rounding"
    assert found.exact_distance < 1e-12


def test_code_that_was_compiled_ahead_of_time_is_one_op():
    compiled = jax.jit(jnp.tanh).lower(X).compile()
    assert parting(lambda: 2 * jax.nn.sigmoid(2 * X) - 1, lambda: compiled(X)).verdict in AGREES
    assert parting(lambda: jnp.sin(X), lambda: compiled(X)).verdict == "differs"


def test_a_version_whose_internals_have_moved_never_passes(monkeypatch):
    monkeypatch.setattr("pytest_gpudet._libraries.problems.listener", print)
    monkeypatch.delattr("jax._src.interpreters.partial_eval.const_fold_rules")
    assert parting(lambda: X, lambda: X).verdict == "undecided"


@MODES
def test_a_constant_that_jax_rounds_to_float32_is_not_blamed_for_a_later_fault(mode):
    """JAX's `gelu` is 2e-8 from PyTorch's, so that one stretch runs from there to the fault."""
    torch = pytest.importorskip("torch")
    weight = X.T @ X[:, ::-1] / 4
    x, other_weight = (torch.tensor(np.asarray(each)) for each in (X, weight))

    def original():
        return torch.nn.functional.gelu(x, approximate="tanh") @ other_weight

    def port(x, weight):
        hidden = jax.nn.gelu(x)
        return hidden @ weight.T  # transposed

    found = parting(original, lambda: mode(port)(X, weight))
    assert (found.verdict, mark(found), found.is_confirmed) == ("differs", "transposed", True)


@MODES
@pytest.mark.parametrize("fault", ["scale", "residual"])
def test_an_op_that_the_batches_lack_is_confirmed_by_leaving_it_out(mode, fault):
    weight = HALF.T @ HALF / 4

    def layers(x, fault=None):
        for _ in range(2):
            hidden = jnp.tanh(x @ weight)
            if fault != "scale":
                hidden = hidden * 0.9  # scale
            x = hidden if fault == "residual" else hidden + x  # residual
        return jnp.sin(x)

    def in_batches():
        return jnp.concatenate([mode(lambda x: layers(x, fault))(x) for x in jnp.split(HALF, 2)])

    for found in both_ways(lambda: mode(layers)(HALF), in_batches):
        assert (mark(found), found.is_confirmed) == (fault, True)


@MODES
def test_a_tie_in_quantizing_is_not_left_to_the_rounding_of_float64(mode):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(64, 64)), "bfloat16")

    def by_step(x):
        return jnp.round(x / (abs(x).max(0) / 127))

    def by_inverse(x):
        return jnp.round(x * (127 / abs(x).max(0)))

    assert parting(lambda: by_step(x), lambda: mode(by_inverse)(x)).verdict in AGREES


@MODES
def test_a_fault_in_a_custom_backward_is_placed_there(mode):
    @jax.custom_vjp
    def swish(x):
        return x * jax.nn.sigmoid(x)

    def backward(x, gradient):
        gate = jax.nn.sigmoid(x)
        return (gradient * (gate + gate * (1 - gate)),)  # backward

    def gradient(function):
        return mode(jax.grad(lambda x: (function(x) ** 2).sum()))(X[:, :7])

    swish.defvjp(lambda x: (swish(x), x), backward)
    found = parting(lambda: gradient(jax.nn.silu), lambda: gradient(swish))
    assert (mark(found), found.phase) == ("backward", "backward")


def test_a_function_that_was_traced_beforehand_has_exact_values():
    old, new = jax.jit(block(0.3)), jax.jit(block(0.302))
    old(HALF), new(HALF)
    found = parting(lambda: old(HALF), lambda: new(HALF))
    assert (found.verdict, mark(found)) == ("differs", "scale")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_wider_copy_in_numpy_hides_no_change(dtype):
    def run(activation):
        return np.asarray(activation(X.astype(dtype)), np.float32)

    found = parting(lambda: run(jax.nn.silu), lambda: run(lambda x: x / (1 + jnp.exp(-x * 1.002))))
    assert found.verdict == "differs"
    assert found.exact_distance < 1e-3


@MODES
def test_a_whole_number_is_an_argument(mode):
    found = parting(lambda: mode(block(3))(X), lambda: mode(block(3.3))(X))
    assert "is 3.3, and was 3" in found.why


def test_a_key_may_be_a_result():
    keys = jax.random.split(jax.random.key(0))
    assert parting(lambda: (X + X, keys[0]), lambda: (X * 2, keys[1])).verdict == "differs"


def test_a_function_that_donates_its_input_is_called_once():
    weight, step = X + 0, jax.jit(block(0.31), donate_argnums=0)
    assert mark(parting(lambda: block()(X), lambda: step(weight))) == "scale"


def test_modules_of_flax_can_be_changed_within_a_comparison_and_after_it():
    nnx = pytest.importorskip("flax.nnx")
    norms = [nnx.BatchNorm(8, rngs=nnx.Rngs(0))]

    def normed(norm):
        norms.append(norm)
        return nnx.grad(lambda each: each(X).var())(norm), norm

    found = parting(lambda: normed(norms[0]), lambda: normed(nnx.BatchNorm(8, rngs=nnx.Rngs(0))))
    assert found.verdict == "same"
    assert found.compared >= 6
    assert norms[-1](X).shape == X.shape


def test_a_constant_of_float32_in_another_formula_is_no_change():
    x = jnp.linspace(-6, 8, 32)
    found = parting(
        lambda: jax.scipy.special.log_ndtr(x), lambda: jnp.log(0.5 * jax.lax.erfc(-x / 2**0.5))
    )
    assert found.verdict == "rounding"


def test_no_tracer_is_kept():
    def gradient():
        with jax.checking_leaks():
            return jax.jit(jax.grad(lambda x: block()(x).sum()))(X)

    assert parting(gradient, gradient).verdict == "same"


def test_a_name_that_only_exact_values_need_leaves_the_verdict_undecided(monkeypatch):
    monkeypatch.setattr("pytest_gpudet._libraries.problems.listener", print)
    monkeypatch.delattr(jax, "enable_x64")
    found = parting(lambda: jnp.sum(HALF * 0.3, 1), lambda: jnp.sum(HALF, 1) * 0.3)
    assert found.verdict == "undecided"
