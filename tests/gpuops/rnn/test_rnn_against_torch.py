import itertools

import numpy as np
import pytest

from tests.gpuops.networks import DTYPES, KINDS, arguments, build, each, parts, results

torch = pytest.importorskip("torch")

TOLERANCE = {"float32": 2e-5, "float64": 1e-12}
OPTIONS = ("num_layers", "bias", "batch_first", "bidirectional")

pytestmark = [pytest.mark.parametrize("dtype", DTYPES), pytest.mark.parametrize("kind", KINDS)]


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, PyTorch's spinning threads make tiny networks ten times slower."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def peer_of(kind, net):
    options = {name: getattr(net, name) for name in OPTIONS}
    if kind in ("tanh", "relu"):
        options["nonlinearity"] = kind
    return getattr(torch.nn, type(net).__name__)(net.input_size, net.hidden_size, **options)


def errors(kind, net, x, state, d_out, d_state):
    """Against PyTorch in float64, relative to each array's largest element or 1."""

    def tensor(array):
        return torch.tensor(array, dtype=torch.float64, requires_grad=True)

    found = results(net, x, state, d_out, d_state)
    peer = peer_of(kind, net).double()
    peer.load_state_dict(each(tensor, net.params))
    if state is None:
        state = each(np.zeros_like, d_state)
    x, state, d_out, d_state = each(tensor, (x, state, d_out, d_state))
    out, final = peer(x, state)
    outputs, inputs = [out, *parts(final)], [x, *parts(state), *peer.parameters()]
    expected = [*outputs, *torch.autograd.grad(outputs, inputs, [d_out, *parts(d_state)])]
    relative = {}
    for (name, ours), theirs in zip(found.items(), expected, strict=True):
        theirs = theirs.detach().numpy()
        assert (ours.shape, ours.dtype) == (theirs.shape, net.dtype)
        relative[name] = abs(ours - theirs).max() / max(abs(theirs).max(), 1)
    return relative


def assert_close(kind, net, *given):
    relative = errors(kind, net, *given)
    assert all(error <= TOLERANCE[net.dtype] for error in relative.values()), relative


def test_every_combination_of_options_agrees(kind, dtype):
    for *values, given in itertools.product([1, 3], *[[True, False]] * 4):
        net = build(kind, 5, 7, dtype=dtype, **dict(zip(OPTIONS, values, strict=True)))
        x, state, d_out, d_state = arguments(net, 4, 3)
        assert_close(kind, net, x, state if given else None, d_out, d_state)


def test_a_long_wide_network_agrees(kind, dtype):
    net = build(kind, 70, 130, num_layers=2, dtype=dtype)
    assert_close(kind, net, *arguments(net, 40, 5))


@pytest.mark.parametrize("batch_first", [False, True])
def test_one_sequence_without_a_batch_axis_agrees(kind, dtype, batch_first):
    net = build(kind, 5, 7, num_layers=2, bidirectional=True, dtype=dtype)
    given = each(lambda array: array[:, 0], arguments(net, 4, 1))
    net.batch_first = batch_first
    assert_close(kind, net, *given)


def test_a_state_dict_loads_as_it_is(kind, dtype):
    net = build(kind, 5, 7, num_layers=2, bidirectional=True, dtype=dtype)
    state_dict = peer_of(kind, net).to(getattr(torch, dtype)).state_dict(keep_vars=True)
    net.load_params(state_dict)
    assert list(net.params) == list(state_dict)
    for name, tensor in state_dict.items():
        np.testing.assert_array_equal(net.params[name], tensor.detach().numpy(), strict=True)
