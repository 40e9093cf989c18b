"""assert_batch_invariant: what it says broke, and where."""

import inspect

import numpy as np
import pytest

import gpuops
from pytest_gpudet import assert_batch_invariant, seeded

torch = pytest.importorskip("torch")
nn = torch.nn
LEAK = "A row's result depends on the other rows"
X = np.random.default_rng(0).normal(size=(12, 5)).astype("float32")


@pytest.fixture(autouse=True)
def _same_numbers():
    with seeded(0):
        yield


def message(fn, *arrays, **options):
    with pytest.raises(AssertionError) as failure:
        assert_batch_invariant(fn, *arrays, **options)
    return str(failure.value)


def culprit(code):
    lines, first = inspect.getsourcelines(code)
    [number] = (n for n, line in enumerate(lines, first) if line.endswith("# culprit\n"))
    return f"test_batches.py:{number}"


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5)

    def forward(self, x):
        hidden = x.relu() + 1
        hidden = self.norm(hidden)  # culprit
        return hidden * 2


def test_a_batch_statistic_is_a_leak_with_its_op_line_and_module():
    model, x = Normed(), torch.randn(6, 5, 3)
    text = message(model, x)
    assert text.startswith(LEAK)
    assert "has 2 rows" in text
    assert "in aten.native_batch_norm, at" in text
    assert f"{culprit(Normed)}\n  in norm (BatchNorm1d)" in text
    assert_batch_invariant(model.eval(), x)


@pytest.mark.parametrize("rows", [2, 6])
def test_a_leak_is_told_even_if_the_function_refuses_a_single_row(rows):
    text = message(Normed(), torch.randn(rows, 5))
    assert text.startswith(LEAK)
    assert "other sizes: raises an error" in text
    assert culprit(Normed) in text


def test_with_no_leak_its_error_for_a_single_row_stands():
    with pytest.raises(ZeroDivisionError):
        assert_batch_invariant(lambda x: x * (0 // (len(x) - 1)), X)


def test_a_single_row_may_be_squeezed():
    assert_batch_invariant(lambda x: (x.squeeze(), x[:, :1].squeeze()), X)
    assert "depends on the size" in message(lambda x: x.squeeze() * len(x), X)


def test_a_librarys_own_function_is_located_too():
    text = message(nn.BatchNorm1d(5), torch.randn(6, 5, 3))
    assert "in aten.native_batch_norm, at" in text


class Pooled(nn.Module):
    """Pads each batch to its longest sequence, and forgets to mask the padding."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)

    def forward(self, tokens, lengths):
        vectors = self.embedding(tokens)
        padded = vectors[:, : lengths.max()]  # culprit
        return {"pooled": [padded.amax(1)], "extra": None}


def test_padding_that_is_not_masked_is_a_leak():
    lengths = torch.tensor([2, 2, 2, 2, 2, 6])
    tokens = torch.randint(1, 9, (6, 6)) * (torch.arange(6) < lengths[:, None])
    model = Pooled()
    model.embedding.weight.data[0] = 9
    text = message(model, tokens, lengths)
    assert text.startswith(LEAK)
    assert "has 2 rows" in text
    assert "result['pooled'][0]" in text
    assert culprit(Pooled) in text


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.product = nn.Linear(1024, 256)

    def forward(self, x):
        return self.product(x * 2).relu()  # culprit


def test_a_product_whose_kernel_follows_the_size_is_rounding():
    model, x = Wide(), torch.randn(16, 1024)
    if torch.equal(model(x), torch.cat([model(row[None]) for row in x])):
        pytest.skip("this BLAS sums alike at every size")
    text = message(model, x)
    assert text.partition("\n")[0].endswith("but only by rounding.")
    assert "beside other rows: same" in text
    assert "in aten.addmm, at" in text
    assert culprit(Wide) in text


def centred(x):
    doubled = x * 2
    mean = np.mean(doubled, axis=0)  # culprit
    return doubled - mean


def chunked(x):
    squares = x * x
    order = slice(None, None, -1 if len(x) > 6 else 1)
    return np.cumsum(squares[:, order], axis=1)[:, -1]  # culprit


def test_in_numpy():
    assert "in numpy.mean, at" in message(centred, X)
    assert culprit(centred) in message(centred, X)
    text = message(chunked, X)
    assert text.startswith("A row's result depends on the size of the batch, but only by rounding")
    assert "has 7 rows" in text
    assert culprit(chunked) in text


def rolled(x):
    x = x * 2
    x = (torch if torch.is_tensor(x) else np).roll(x, 1, 0)  # culprit
    return x + 1


def heads(x):
    hidden = x.reshape(len(x), 5, 1).swapaxes(0, 1) * 2
    joined = hidden.reshape(len(x), 5)  # culprit
    return joined.cumsum(1) + x


def recurrent(x):
    states = [0]
    for row in x:
        hidden = row * 2
        state = hidden + states[-1] / 2  # culprit
        states.append(state)
    return states[1:]


@pytest.mark.parametrize("x", [X, torch.tensor(X)], ids=["numpy", "torch"])
@pytest.mark.parametrize("fn", [rolled, heads, recurrent])
def test_a_leak_that_moves_rows_or_loops_over_them_gets_its_line(fn, x):
    text = message(fn, x)
    assert text.startswith(LEAK)
    assert culprit(fn) in text


def test_the_op_that_moves_rows_is_named():
    assert "in aten.roll, at" in message(rolled, torch.tensor(X))
    assert "in numpy.roll, at" in message(lambda x: np.roll(x, 1, 0), X)


def put_back(x):
    backwards = x[::-1] * 2
    forwards = backwards[::-1]
    return np.roll(forwards, 1, 0)  # culprit


def only_printed(x):
    before = np.roll(x, 1, 0)
    print(before)
    return x[::-1]  # culprit


def routed(x):
    out, chosen = x * 0, np.flatnonzero(x[:, 0] > 0)
    out[chosen[:1]] = x[chosen[:1]]  # culprit
    return out


@pytest.mark.parametrize("fn", [put_back, only_printed, routed])
def test_a_harmless_move_is_not_blamed(fn):
    text = message(fn, X)
    assert "The results diverge" not in text or culprit(fn) in text


def labels(x, limit=0):
    return ["cat" if row[0] > limit else "horse" for row in x]


@pytest.mark.parametrize("kind", [list, np.array, lambda x: np.array(x, "S")])
def test_labels_are_compared_whatever_their_width(kind):
    assert_batch_invariant(lambda x: kind(labels(x)), X)
    assert message(lambda x: (x, kind(labels(x, x[:, 0].mean()))), X).startswith(LEAK)


def test_a_list_may_have_an_entry_for_each_row():
    assert_batch_invariant(lambda x: ([{"boxes": row[row > 0]} for row in x], x.tolist()), X)
    assert_batch_invariant(lambda x: [float(row[0]) if row[0] > 0 else None for row in x], X)
    assert_batch_invariant(lambda x: x.argmax(1).squeeze().tolist(), X)
    text = message(lambda x: [{"y": row - x.max()} for row in x], X)
    assert text.startswith(LEAK)
    assert "result[row]['y']" in text


def test_a_result_trimmed_to_the_longest_sequence_is_not_called_a_leak():
    lengths = np.arange(len(X)) % 5 + 1
    text = message(lambda x, n: x[:, : n.max()], X, lengths)
    assert text.startswith("A row's shape depends on the batch")
    assert_batch_invariant(lambda x, n: [row[:k] for row, k in zip(x, n, strict=True)], X, lengths)


def test_scipys_sparse_result_gets_a_clear_error():
    with pytest.raises(ValueError, match=r"it is sparse\. .* dense"):
        assert_batch_invariant(pytest.importorskip("scipy.sparse").csr_array, X)


def test_position_and_size_are_told_apart():
    text = message(lambda x: x + np.arange(len(x))[:, None], X)
    assert "depends on its position in the batch, by more than rounding" in text
    text = message(lambda x: x / len(x), X)
    assert "at another position: same" in text
    assert "depends on the size of the batch, by more than rounding" in text


def test_in_jax():
    jax = pytest.importorskip("jax")
    x = jax.numpy.asarray(X[:3])
    assert_batch_invariant(jax.jit(lambda x: {"y": x * 2}), x)
    assert message(jax.jit(lambda x: x - x.max()), x).startswith(LEAK)


def test_gpuops_networks_pass_with_their_states_and_lengths():
    net = gpuops.LSTM(5, 7, num_layers=2, bidirectional=True)
    x = np.random.default_rng(1).normal(size=(4, 9, 5)).astype("float32")
    assert_batch_invariant(net, x, axis=1)
    lengths = np.arange(9)[None] % 4 + 1
    assert_batch_invariant(lambda x, n: net(x, lengths=n[0]), x, lengths, axis=1)


def test_the_arguments_are_left_as_they_were():
    x = X.copy()
    assert_batch_invariant(lambda x: np.multiply(x, 2, out=x), x, axis=-1)
    assert (x == X).all()


def test_a_function_that_varies_by_itself_is_not_blamed_on_the_batch():
    assert "for the same batch" in message(nn.Dropout(), torch.ones(8, 8))


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((X, X), TypeError, "takes a function"),
        ((abs,), TypeError, "at least one array"),
        ((abs, [1, 2]), TypeError, "array 1 is of type list"),
        ((abs, np.float32(1)), ValueError, "has no axis 0"),
        ((np.add, X, X[:3]), ValueError, r"\[12, 3\] rows"),
        ((abs, X[:1]), ValueError, "at least 2 rows"),
        ((np.sum, X), ValueError, "no axis with an entry for each row"),
        ((lambda x: None, X), ValueError, "returned no array"),
        ((lambda x: (x, object()), X), TypeError, r"result\[1\], which .* leave that part out"),
        ((lambda x: x.astype(object), X), ValueError, r"Python objects.* tolist\(\)"),
        ((torch.Tensor.to_sparse, torch.tensor(X)), ValueError, "it is sparse"),
    ],
)
def test_bad_input_gets_a_clear_error(arguments, error, text):
    with pytest.raises(error, match=text):
        assert_batch_invariant(*arguments)


def test_rows_that_are_all_equal_prove_nothing():
    with pytest.raises(ValueError, match="needs rows that differ"):
        assert_batch_invariant(lambda x: x - x.mean(axis=0), np.arange(3.0) * np.ones((8, 1)))


def test_the_labels_of_a_table_are_not_among_its_rows():
    pandas = pytest.importorskip("pandas")
    assert_batch_invariant(lambda x: pandas.Series(x[:, 0] * 2), X)
    assert_batch_invariant(lambda table: table * 2, pandas.DataFrame(X))
    assert LEAK in message(lambda table: table - table.mean(), pandas.DataFrame(X))
    assert LEAK in message(lambda x: pandas.Series(x[:, 0], x[:, 1] - x[:, 1].mean()), X)
