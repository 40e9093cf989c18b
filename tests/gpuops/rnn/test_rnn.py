import copy
import math
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gpuops
from pytest_gpudet import assert_no_draws, assert_same_bits
from tests.gpuops import scalar
from tests.gpuops.networks import DTYPES, KINDS, arguments, build, each, parts, results

every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.mark.parametrize("dtype", DTYPES)
def test_initial_weights_are_the_documented_words_of_one_draw(dtype):
    generator = gpuops.Generator(0)
    generator.state = (77, 5)
    net = gpuops.GRU(2, 3, num_layers=2, bidirectional=True, dtype=dtype, generator=generator)
    values = np.concatenate([array.ravel() for array in net.params.values()])
    words = [scalar.word(77, 5, i) for i in range(values.size)]
    expected = [((word + 0.5) / 2**31 - 1) / math.sqrt(3) for word in words]
    assert_same_bits(values, np.array(expected, dtype))
    assert generator.state == (77, 6)


def test_initial_weights_are_uniform_within_the_bound():
    weights = build("lstm", 100, 100).params["weight_hh_l0"]
    evenly = np.linspace(-0.1, 0.1, weights.size)
    np.testing.assert_allclose(np.sort(weights, axis=None), evenly, atol=2e-3)
    assert abs(weights).max() <= np.float32(0.1)


@every_kind
def test_gradients_with_dropout_pass_a_finite_difference_check(kind):
    net = build(kind, 3, 4, num_layers=3, bidirectional=True, dropout=0.4, dtype="float64")
    x, state, d_out, d_state = arguments(net, 3, 2)

    def loss():
        net.generator.state = (9, 0)
        out, final = net(x, state, training=True)
        return (out * d_out).sum() + (np.array(final) * d_state).sum()

    net.generator.state = (9, 0)
    gradients = net.vjp(x, state, training=True)[1](d_out, d_state)
    inputs = [x, *parts(state), *net.params.values()]
    slopes = [gradients.x, *parts(gradients.state), *gradients.params.values()]
    rng = np.random.default_rng(0)
    for array, gradient in zip(inputs, slopes, strict=True):
        nudge = 1e-6 * rng.standard_normal(array.shape)
        array += nudge
        above = loss()
        array -= 2 * nudge
        below = loss()
        array += nudge
        assert (above - below) / 2 == pytest.approx((gradient * nudge).sum(), rel=1e-6, abs=1e-13)


@pytest.mark.parametrize("batch_first", [False, True])
def test_dropout_between_layers_is_gpuops_dropout_with_time_first(batch_first):
    net = build("gru", 4, 4, num_layers=2, dropout=0.3, batch_first=batch_first)
    lower, upper = build("gru", 4, 4), build("gru", 4, 4)
    for layer, single in enumerate([lower, upper]):
        single.load_params({name: net.params[f"{name[:-1]}{layer}"] for name in single.params})
    x, twin = arguments(lower, 5, 3)[0], copy.copy(net.generator)
    expected = upper(gpuops.dropout(lower(x)[0], 0.3, generator=twin))[0]
    axes = (1, 0, 2) if batch_first else (0, 1, 2)
    assert_same_bits(net(x.transpose(axes), training=True)[0], expected.transpose(axes))
    assert net.generator.state == twin.state


def test_only_a_training_forward_pass_draws():
    gpuops.seed(3)
    net = gpuops.LSTM(3, 4, num_layers=3, dropout=0.5)
    x, _, d_out, _ = arguments(net, 2, 2)
    _, backward = net.vjp(x, training=True)
    assert gpuops.default_generator("cpu").state == (3, 1 + 2)
    with assert_no_draws():
        net.to("cpu")(x)
        backward(d_out)


@every_kind
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sequence_gives_the_same_bits_alone_and_in_any_batch(kind, dtype):
    net = build(kind, 67, 9, num_layers=2, bidirectional=True, dtype=dtype)
    given = arguments(net, 3, 41)
    given[0][:, 20] = np.nan
    whole = results(net, *given)
    for members in ([0], [40], [17, 3, 29]):
        few = results(net, *each(lambda array, members=members: array[:, members], given))
        for name in few.keys() - net.params.keys():
            assert_same_bits(few[name], whole[name][:, members])


@every_kind
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sequence_gives_the_same_bits_whole_and_in_chunks(kind, dtype):
    net = build(kind, 5, 7, num_layers=2, dtype=dtype)
    x, state, chunks = arguments(net, 9, 3)[0], None, []
    for chunk in np.split(x, [1, 1, 5]):
        out, state = net(chunk, state)
        chunks.append(out)
    assert_same_bits((np.concatenate(chunks), state), net(x))


@every_kind
@pytest.mark.parametrize(("steps", "batch"), [(3, 0), (2**40, 0), (0, 2)])
def test_empty_input_passes_the_state_through_and_gives_zero_gradients(kind, steps, batch):
    net = build(kind, 5, 7, num_layers=2, bidirectional=True, dropout=0.5)
    x, state, d_out, d_state = arguments(net, steps, batch)
    (out, final), backward = net.vjp(x, state, training=True)
    gradients = backward(d_out, d_state)
    assert_same_bits([out, final, gradients.x, gradients.state], [d_out, state, x, d_state])
    assert_same_bits(gradients.params, each(np.zeros_like, net.params))


@every_kind
def test_missing_states_are_zeros_and_a_plain_call_equals_vjp(kind):
    net = build(kind, 5, 7, num_layers=2)
    x, state, d_out, _ = arguments(net, 3, 2)
    zeros = each(np.zeros_like, state)
    assert_same_bits(results(net, x, None, d_out, None), results(net, x, zeros, d_out, zeros))
    assert_same_bits(net(x, state), net.vjp(x, state)[0])


@every_kind
def test_arguments_may_have_any_layout_and_are_never_written(kind):
    def odd(array):
        array = np.asfortranarray(array.astype(array.dtype.newbyteorder()))
        array.flags.writeable = False
        return array

    net = build(kind, 5, 7, bidirectional=True)
    given = arguments(net, 3, 2)
    expected = results(net, *given)
    net.params = each(odd, net.params)
    assert_same_bits(results(net, *each(odd, given)), expected)


@every_kind
def test_backward_is_untouched_by_what_happens_after_forward(kind):
    net = build(kind, 5, 7)
    x, state, d_out, d_state = arguments(net, 3, 2)
    outputs, backward = net.vjp(x, state)
    first = backward(d_out, d_state)
    expected = copy.deepcopy(first)
    each(lambda array: array.fill(9), (x, state, outputs, net.params, vars(first)))
    net.vjp(x)
    assert_same_bits(backward(d_out, d_state), expected)


def test_no_two_results_share_memory():
    net = build("lstm", 5, 7, bidirectional=True)
    arrays = list(results(net, *arguments(net, 1, 1)).values())
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_threads_can_share_a_network():
    net = build("lstm", 16, 16, num_layers=2)
    inputs = [arguments(net, steps, 8) for steps in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda given: results(net, *given), inputs))
    assert_same_bits(together, [results(net, *given) for given in inputs])


@pytest.mark.parametrize(
    "clone", [lambda net: net.to("cpu"), copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))]
)
def test_a_copy_is_equal_and_independent(clone):
    net = build("relu", 5, 7, batch_first=True)
    x = arguments(net, 3, 2)[0]
    twin, expected = clone(net), net(x)
    each(lambda array: array.fill(0), net.params)
    assert_same_bits(twin(x), expected)


def test_networks_pickled_by_the_first_release_open_and_run():
    stored = pickle.loads((Path(__file__).parents[2] / "formats/networks-1.pickle").read_bytes())
    shared = {"generator": gpuops.Generator(5)}
    built = [
        gpuops.RNN(2, 3, nonlinearity="relu", bias=False, **shared),
        gpuops.LSTM(2, 2, num_layers=2, dropout=0.5, batch_first=True, **shared),
        gpuops.GRU(2, 1, bidirectional=True, dtype="float64", **shared),
    ]
    for old, new in zip(stored, built, strict=True):
        given = arguments(new, 3, 2)
        assert repr(old) == repr(new)
        assert_same_bits(*(results(net, *given, training=True) for net in (old.to("cpu"), new)))


def test_load_params_copies():
    net, source = build("tanh", 2, 3), gpuops.RNN(2, 3).params
    net.load_params(source)
    assert_same_bits(net.params, source)
    assert not any(np.shares_memory(net.params[name], source[name]) for name in source)


def memory(function, steps):
    """Bytes held after `function(x)`, and at its peak, for each byte of `x`."""
    x = np.ones((steps, 256, 8), "float32")
    tracemalloc.start()
    try:
        _result = function(x)
        return np.array(tracemalloc.get_traced_memory()) / x.nbytes
    finally:
        tracemalloc.stop()


def test_memory_grows_linearly_with_the_sequence():
    net = build("lstm", 8, 8)
    short, long = (memory(lambda x: net.vjp(x)[1](x), steps)[1] for steps in (30, 300))
    assert long <= short


def test_a_plain_forward_pass_keeps_nothing_for_backward():
    held, peak = memory(build("lstm", 8, 8, num_layers=4, dropout=0.5), 50)
    assert held < 1.3  # the output and the final state
    assert peak < 1.2 * memory(build("lstm", 8, 8, num_layers=2), 50)[1]
