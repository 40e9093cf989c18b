"""The recurrent layers of `gpuops.torch`, on the CPU."""

import copy
import io
import itertools
import re
import tracemalloc

import pytest

from pytest_gpudet import assert_no_draws, assert_same_bits
from tests.gpuops import networks

torch = pytest.importorskip("torch")

from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import gpuops.torch as ours  # noqa: E402
from tests.gpuops.tensors import LAYERS, flat, layer, normal, state_for, with_gradients  # noqa: E402

every_kind = pytest.mark.parametrize("kind", LAYERS)
TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-12}
FORMS = {
    "tensor": lambda x: x,
    "unbatched": lambda x: x[:, 0],
    "sorted": lambda x: pack_padded_sequence(x, [4, 3, 3, 1]),
    "unsorted": lambda x: pack_padded_sequence(x, [2, 4, 1, 3], enforce_sorted=False),
}


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


@every_kind
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_outputs_and_gradients_agree_with_torch_nn(kind, dtype, form):
    for *values, has_state in itertools.product([1, 2], *[[True, False]] * 4):
        names = "num_layers", "bias", "batch_first", "bidirectional"
        options = dict(zip(names, values, strict=True), dtype=dtype)
        net, peer = (layer(kind, 5, 7, module=module, **options) for module in (ours, torch.nn))
        peer.load_state_dict(net.state_dict())
        x = normal(4, 4, 5, dtype=dtype)
        state = state_for(net, *[4] * (form != "unbatched")) if has_state else None
        results = [each(FORMS[form](x), state) for each in (net, peer)]
        torch.testing.assert_close(*results, rtol=0, atol=TOLERANCE[dtype])
        assert [type(part) for part in results[0]] == [type(part) for part in results[1]]
        found, expected = (
            with_gradients(result, x, state, [*each.parameters()])
            for result, each in zip(results, (net, peer), strict=True)
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE[dtype])


@every_kind
@pytest.mark.parametrize("form", ["tensor", "unsorted"])
def test_gradcheck_passes_with_dropout(kind, form):
    net = layer(kind, 2, 3, 2, dropout=0.3, bidirectional=True, dtype=torch.float64)
    names, weights = zip(*net.named_parameters(), strict=True)

    def run(x, *others):
        torch.default_generator.manual_seed(1)
        params, state = dict(zip(names, others, strict=False)), others[len(names) :]
        arguments = FORMS[form](x), state if kind == "lstm" else state[0]
        return tuple(flat(torch.func.functional_call(net, params, arguments)))

    inputs = normal(4, 4, 2), *weights, *flat([state_for(net, 4)])
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)


@every_kind
def test_the_bits_are_those_of_the_numpy_network(kind):
    net, twin = layer(kind, 5, 7, 2), networks.build(kind, 5, 7, 2)
    twin.load_params(net.state_dict())
    x = torch.randn(4, 3, 5)
    with torch.inference_mode():
        assert_same_bits(networks.each(torch.Tensor.numpy, net(x)), twin(x.numpy()))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RNN", (5, 7, 2, "relu", False, True, 0.5, True)),
        ("LSTM", (5, 7, 2, False, True, 0.5, True, 0, "cpu", torch.float64)),
        ("GRU", (5, 7)),
    ],
)
def test_the_constructor_and_the_initial_weights_are_those_of_torch_nn(name, arguments):
    def built(module):
        torch.manual_seed(3)
        return getattr(module, name)(*arguments), torch.rand(2)

    (net, ours_next), (peer, their_next) = built(ours), built(torch.nn)
    assert isinstance(net, type(peer))
    assert (repr(net), net.mode, list(net.state_dict())) == (
        repr(peer),
        peer.mode,
        list(peer.state_dict()),
    )
    assert_same_bits(ours_next, their_next)
    # Equal, unless the CPU has no fused multiply-add, where PyTorch's are rounded twice.
    torch.testing.assert_close(net.state_dict(), peer.state_dict(), rtol=0, atol=1e-7)


def reloaded(net):
    file = io.BytesIO()
    torch.save(net, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def from_meta(net):
    twin = ours.LSTM(3, 4, device="meta").to_empty(device="cpu")
    twin.load_state_dict(net.state_dict())
    return twin


@pytest.mark.parametrize("clone", [copy.deepcopy, reloaded, from_meta])
def test_a_copy_gives_the_same_bits(clone):
    net, x = ours.LSTM(3, 4), torch.randn(5, 2, 3)
    assert_same_bits(clone(net)(x), net(x))


def test_only_training_draws():
    net, x = ours.GRU(3, 4, 2, dropout=0.5), torch.randn(5, 2, 3)
    assert not torch.equal(net(x)[0], net(x)[0])
    out = net(x)[0]
    with assert_no_draws():
        out.sum().backward()
        net.eval()(x)


def test_under_autocast_it_takes_half_precision_and_computes_in_its_own():
    net, x = ours.GRU(3, 4), torch.randn(5, 2, 3).bfloat16()
    with torch.autocast("cpu"):
        found = net(x)
    assert_same_bits(found, net(x.float()))


def test_a_result_may_be_changed_in_place_but_a_weight_may_not():
    net, x = ours.LSTM(3, 4), normal(5, 2, 3, dtype=torch.float32)
    expected = with_gradients([each * 2 for each in flat(net(x))], x)
    assert_same_bits(with_gradients([each.mul_(2) for each in flat(net(x))], x), expected)
    out = net(x)[0]
    with torch.no_grad():
        net.weight_hh_l0 += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_second_derivative_is_refused():
    x = normal(5, 2, 3, dtype=torch.float32)
    [gradient] = torch.autograd.grad(ours.GRU(3, 4)(x)[0].square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


def test_a_gradient_penalty_is_refused_though_the_outputs_gradient_is_constant():
    net, x = ours.GRU(3, 4), normal(5, 2, 3, dtype=torch.float32)
    out = net(x)[0]
    [gradient] = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.grad(out.mean() + gradient.norm(), net.weight_ih_l0)


def test_a_gradient_penalty_on_the_state_of_a_frozen_layer_is_refused():
    net, state = ours.GRU(3, 4).requires_grad_(False), normal(1, 2, 4, dtype=torch.float32)
    out = net(torch.randn(5, 2, 3), state)[0]
    [gradient] = torch.autograd.grad(out.sum(), state, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        (out.mean() + gradient.norm()).backward()


def test_what_backward_needs_is_freed_by_it_and_is_not_kept_by_a_checkpoint():
    net, x = ours.LSTM(8, 8), normal(20, 500, 8, dtype=torch.float32)

    def held(function):
        """NumPy's bytes for each byte of the output, while the output lives."""
        tracemalloc.start()
        try:
            out = function()
            return tracemalloc.get_traced_memory()[0] / out.nbytes
        finally:
            tracemalloc.stop()

    def after_backward():
        out = net(x)[0]
        torch.autograd.grad(out.sum(), x)
        return out

    def checkpointed():
        return checkpoint(net, x, use_reentrant=False)[0]

    checkpointed()  # imports modules
    assert held(lambda: net(x)[0]) > 7
    assert held(after_backward) < 1.5
    assert held(checkpointed) < 1.5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"proj_size": 2}, ValueError, "proj_size is not supported, got 2"),
        ({"dtype": torch.float16}, TypeError, "or torch.float64, got torch.float16"),
        ({"hidden_size": 2**62}, ValueError, "is too large for this machine's memory"),
        ({"num_layers": 10**11}, ValueError, "is too large for this machine's memory"),
        ({"input_size": 0}, ValueError, "input_size must be at least 1, got 0"),
    ],
)
def test_a_bad_option_is_refused_and_draws_nothing(options, error, message):
    with assert_no_draws(), pytest.raises(error, match=re.escape(message)):
        ours.LSTM(**{"input_size": 3, "hidden_size": 4, **options})


X, H = torch.ones(5, 6, 3), torch.ones(2, 6, 4)
PACKED = pack_sequence([X[:2, 0], X[:, 0]], enforce_sorted=False)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([X.numpy()], TypeError, "input must be a tensor, got ndarray"),
        ([X[..., :2]], ValueError, "x must have shape (steps, batch, 3)"),
        ([X.double()], TypeError, "input must have dtype torch.float32, got torch.float64"),
        ([X.half()], TypeError, "input must have dtype torch.float32, got torch.float16"),
        ([X.to("meta")], ValueError, "input must be on the CPU or a CUDA device, got meta"),
        ([X, H], TypeError, "hx must be a pair (h, c), got Tensor"),
        ([X, (H, H[:1])], ValueError, "state's c must have shape (2, 6, 4), got (1, 6, 4)"),
        ([PACKED, (H, H)], ValueError, "state's h must have shape (2, 2, 4), got (2, 6, 4)"),
        ([pack_sequence([X[:, 0, 0]] * 3)], ValueError, "packed data must have 2 dimensions"),
    ],
)
def test_a_bad_argument_is_refused_and_draws_nothing(arguments, error, message):
    net = ours.LSTM(3, 4, 2, dropout=0.5)
    with assert_no_draws(), pytest.raises(error, match=re.escape(message)):
        net(*arguments)
