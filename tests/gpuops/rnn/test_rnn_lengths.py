import numpy as np
import pytest

from pytest_gpudet import assert_same_bits
from tests.gpuops.networks import DTYPES, KINDS, arguments, build, each, results, spoil_padding

LENGTHS = [3, 5, 0, 1, 5, 2]
DEEP = {"num_layers": 2, "bidirectional": True}

pytestmark = pytest.mark.parametrize("kind", KINDS)


def alone(net, given, row, length):
    x, state, d_out, d_state = each(lambda array: array[:, row : row + 1], given)
    return results(net, x[:length], state, d_out[:length], d_state)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, DEEP], ids=["plain", "deep"])
def test_a_sequence_has_the_bits_that_it_has_alone_and_zeros_past_its_end(kind, dtype, options):
    net = build(kind, 67, 7, dtype=dtype, **options)
    given = spoil_padding(arguments(net, 5, len(LENGTHS)), LENGTHS)
    together = results(net, *given, lengths=LENGTHS)
    totals = each(np.zeros_like, net.params)
    for row, length in enumerate(LENGTHS):
        for name, expected in alone(net, given, row, length).items():
            if name in totals:
                totals[name] += expected
                continue
            if name in ("out", "d_x"):
                expected = np.pad(expected, [(0, 5 - length), (0, 0), (0, 0)])
            assert_same_bits({name: together[name][:, row : row + 1]}, {name: expected})
    for name, total in totals.items():
        np.testing.assert_allclose(together[name], total, atol=200 * np.finfo(dtype).eps)


def test_full_lengths_change_no_bit_with_dropout_too(kind):
    one, other = (build(kind, 5, 7, dropout=0.3, **DEEP) for _ in range(2))
    given = arguments(one, 4, 3)
    with_lengths = results(one, *given, training=True, lengths=np.full(3, 4, "uint8"))
    assert_same_bits(with_lengths, results(other, *given, training=True))


def test_batch_first_and_a_plain_call_take_lengths_too(kind):
    net, swapped = (build(kind, 5, 7, batch_first=first, **DEEP) for first in (False, True))
    x = arguments(net, 5, len(LENGTHS))[0]
    out, final = net.vjp(x, lengths=LENGTHS)[0]
    assert_same_bits(swapped(x.swapaxes(0, 1), lengths=LENGTHS), (out.swapaxes(0, 1), final))
    assert_same_bits(net(x[:, 0], lengths=LENGTHS[:1])[0], out[:, 0])


def test_an_unused_infinite_state_reaches_no_gradient_of_a_weight(kind):
    net = build(kind, 5, 7)
    x, state, d_out, d_state = arguments(net, 3, 2)
    each(lambda array: array[:, 0].fill(np.inf), state)
    found = results(net, x, state, d_out, d_state, lengths=[0, 3])
    assert all(np.isfinite(found[name]).all() for name in net.params)


def test_backward_is_untouched_by_a_later_change_to_the_lengths(kind):
    net, lengths = build(kind, 5, 7), np.array(LENGTHS)
    x, _, d_out, _ = arguments(net, 5, len(LENGTHS))
    _, backward = net.vjp(x, lengths=lengths)
    before = backward(d_out)
    lengths[:] = 1
    assert_same_bits(backward(d_out), before)
