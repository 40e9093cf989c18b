"""The functions of `gpuops.torch`, and what all its ops share, on the CPU."""

import re
import warnings

import numpy as np
import pytest

import gpuops
from pytest_gpudet import assert_no_draws, assert_respects_seed, assert_same_bits
from tests.gpuops import sums

torch = pytest.importorskip("torch")

import gpuops.torch as ours  # noqa: E402
from gpuops.torch import _bridge  # noqa: E402
from tests.gpuops.tensors import normal, run_checkpointed, with_gradients  # noqa: E402

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def after_seed(function, *arguments, **options):
    torch.manual_seed(1)
    return function(*arguments, **options)


def next_generator():
    return gpuops.Generator(torch.randint(2**63 - 1, ()).item())


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("axes", [(), (0, 2)])
def test_dropout_is_that_of_gpuops_with_a_seed_from_pytorch(dtype, axes):
    x, dy = (normal(3, 5, 7, dtype=dtype) for _ in range(2))
    y = after_seed(ours.dropout, x, 0.3, axes=axes)
    generator = after_seed(next_generator)
    expected, backward = gpuops.dropout_vjp(x.detach().numpy(), 0.3, axes=axes, generator=generator)
    [dx] = torch.autograd.grad(y, x, dy)
    assert_same_bits([y.detach().numpy(), dx.numpy()], [expected, backward(dy.detach().numpy())])


@pytest.mark.parametrize("p", [0.01, 1 / 3])  # a scale of 1.5 makes many ties
def test_every_bfloat16_is_scaled_in_float32_and_rounded_as_by_pytorch(p):
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).repeat(3)
    found, wide = after_seed(ours.dropout, x, p), after_seed(ours.dropout, x.float(), p)
    assert torch.equal(found.isnan(), wide.isnan())
    assert_same_bits(found[~found.isnan()], wide.bfloat16()[~found.isnan()])


def test_dropout_follows_pytorchs_seed_and_no_other():
    x, before = torch.ones(200), gpuops.default_generator("cpu").state
    first, second = after_seed(lambda: [ours.dropout(x), ours.dropout(x)])
    assert gpuops.default_generator("cpu").state == before
    assert not torch.equal(first, second)
    gpuops.seed(before[0] ^ 1)
    assert_same_bits(after_seed(ours.Dropout(), x), first)
    assert_respects_seed(lambda: ours.dropout(x))


def test_dropout_that_needs_no_mask_draws_nothing():
    x = normal(9)
    with assert_no_draws():
        assert ours.Dropout().eval()(x) is x
        assert ours.dropout(x, 0) is x
        assert_same_bits(with_gradients([ours.dropout(x, 1)], x), [torch.zeros(9).double()] * 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dropout_works_in_place_and_its_result_may_be_changed_in_place(dtype):
    x = normal(50, dtype=dtype)
    expected, copy = with_gradients([after_seed(ours.dropout, x).relu_()], x), x.clone()
    assert after_seed(ours.Dropout(inplace=True), copy) is copy
    assert_same_bits(with_gradients([copy.relu()], x), expected)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_replays_the_masks(reentrant):
    assert_same_bits(*(after_seed(run_checkpointed, each, "cpu") for each in (reentrant, None)))


def test_the_sums_are_those_of_gpuops():
    given = sums.scattered((40, 3), 300, "float32", 10)
    y = ours.index_add(*map(torch.from_numpy, given))
    assert_same_bits(y.numpy(), gpuops.index_add(*given))
    for axis in None, 0, -1:
        assert_same_bits(ours.cumsum(y, dim=axis).numpy(), gpuops.cumsum(y.numpy(), axis))


def test_the_sums_and_their_gradients_agree_with_pytorchs():
    x, values, index = normal(50, 3), normal(200, 3), torch.randint(50, (200,))
    found = with_gradients([ours.cumsum(ours.index_add(x, index, values), 0)], x, values)
    expected = with_gradients([x.index_add(0, index, values).cumsum(0)], x, values)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)


INDEX = torch.tensor([2, -1, 0, 2, 1, -3], dtype=torch.int32)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: after_seed(ours.dropout, x, 0.4, axes=1), [(5, 3)]),
        (lambda x, values: ours.index_add(x, INDEX, values), [(3, 2), (6, 2)]),
        (lambda x, values: ours.index_add(x, INDEX, values), [(3,), (6,)]),
        (ours.cumsum, [(5, 7)]),
        (ours.cumsum, [()]),
        (lambda x: ours.cumsum(x, -1), [(2, 35)]),
    ],
)
def test_first_and_second_gradients_pass_gradcheck(function, shapes):
    inputs = [normal(*shape) for shape in shapes]
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.parametrize(("rows", "pairs"), [(0, 0), (3, 0)])
def test_empty_tensors_have_gradients(rows, pairs):
    x, values = normal(rows, 2), normal(pairs, 2)
    y = ours.dropout(ours.cumsum(ours.index_add(x, torch.arange(pairs), values), 0))
    assert_same_bits(with_gradients([y], x, values)[2], torch.zeros(pairs, 2).double())


def test_a_tensor_and_its_array_share_memory_and_the_tensor_can_still_grow():
    x = torch.ones(4, 6)
    with _bridge.bridge_for(x) as bridge:
        array = bridge.array("x", x.T[1:])
        assert array.ctypes.data == x[0, 1].data_ptr()
        result = np.ones(3)
        assert bridge.tensor(result).data_ptr() == result.ctypes.data
    del array
    assert x.resize_(100).shape == (100,)


def test_a_lazily_negated_tensor_has_its_sign():
    x = torch.tensor([1 + 2j, 3 + 4j]).conj().imag
    assert ours.cumsum(x).tolist() == [-2, -6]


def test_torch_compile_changes_no_bit():
    net, x = ours.GRU(70, 4), normal(40, 2, 70, dtype=torch.float32)

    def step(x):
        y = ours.cumsum(net(ours.dropout(x))[0], 0)
        return y, *torch.autograd.grad(ours.index_add(y, torch.arange(40) // 2, y).sum(), x)

    with warnings.catch_warnings(
        action="ignore"
    ):  # the compiler's, of graph breaks and its imports
        compiled = after_seed(torch.compile(step, backend="eager"), x)
    assert_same_bits(compiled, after_seed(step, x))


@pytest.mark.parametrize("half", DTYPES[:2], ids=str)
def test_under_autocast_the_sums_widen_half_precision(half):
    x, rows = normal(3, 2).detach().to(half).requires_grad_(), torch.tensor([0, 0, 2])
    wide = x.float()
    with torch.autocast("cpu", half):
        found = ours.cumsum(x, 0), ours.index_add(x, rows, x), ours.index_add(wide, rows, x)
    assert_same_bits(found, (ours.cumsum(wide, 0), *[ours.index_add(wide, rows, wide)] * 2))
    assert torch.autograd.grad(found[0].sum(), x)[0].tolist() == [[3, 3], [2, 2], [1, 1]]


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


X = torch.ones(3, 2)
ROWS = torch.arange(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ours.dropout(X.numpy()), TypeError, "input must be a tensor, got ndarray"),
        (lambda: ours.dropout(X.long()), TypeError, "or torch.float64, got torch.int64"),
        (lambda: ours.dropout(X.to_sparse()), TypeError, "input must be a plain dense tensor"),
        (lambda: ours.dropout(X.as_subclass(Wrapper)), TypeError, "must be a plain dense tensor"),
        (lambda: ours.dropout(X.to("meta")), ValueError, "on the CPU or a CUDA device, got meta"),
        (lambda: ours.dropout(X, 10**400), ValueError, "p must be from 0 to 1, got 1000"),
        (lambda: ours.dropout(X, axes=2), ValueError, "axes has axis 2, but x has 2 dimensions"),
        (lambda: ours.Dropout(float("nan")), ValueError, "p must be from 0 to 1, got nan"),
        (lambda: ours.index_add(X, ROWS, X.T), ValueError, "must have shape (3, 2), got (2, 3)"),
        (lambda: ours.index_add(X, ROWS + 1, X), IndexError, "index 3 is out of range"),
        (lambda: ours.index_add(X, ROWS, X.double()), TypeError, "values must have dtype torch.f"),
        (lambda: ours.index_add(X, X[:, 0], X), TypeError, "torch.int32 or torch.int64, got torch"),
        (lambda: ours.cumsum(X.bfloat16()), TypeError, "or torch.float64, got torch.bfloat16"),
        (lambda: ours.cumsum(X, 2), ValueError, "axis is 2, but x has 2 dimensions"),
        (lambda: ours.cumsum(X, 0, dim=0), TypeError, "cumsum takes axis or dim, not both"),
    ],
)
def test_bad_input_is_refused_and_draws_nothing(call, error, message):
    with assert_no_draws(), pytest.raises(error, match=re.escape(message)):
        call()


def test_a_small_model_learns_and_trains_to_the_same_bits_in_every_run(project):
    project.write("""
        import torch, gpuops.torch as ours
        from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

        def test_training():
            lstm, drop = ours.LSTM(3, 8, 2, dropout=0.1, bidirectional=True), ours.Dropout(0.1)
            x, groups = torch.randn(6, 8, 3), torch.arange(8) % 3
            packed = pack_padded_sequence(x, [3, 6, 2, 5, 4, 6, 1, 4], enforce_sorted=False)
            losses = []
            for _ in range(20):
                totals = ours.cumsum(drop(pad_packed_sequence(lstm(packed)[0])[0]), 0)[-1]
                loss = (ours.index_add(torch.zeros(3, 16), groups, totals) - 3).square().mean()
                loss.backward()
                for weight in lstm.parameters():
                    weight.data -= 0.1 * weight.grad
                lstm.zero_grad()
                losses.append(loss.item())
            assert losses[-1] < losses[0] / 5
            return losses, lstm.state_dict()
    """)
    [test] = project.run("--gpudet-repeat=3", "--gpudet-shake=memory").expect(0).report["tests"]
    assert (test["outcome"], test["runs"]) == ("passed", 3)
    assert test["values"]
