"""Each row of the table: its result is one that CUDA could give, and it heeds the switch."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")

from pytest_gpudet._libraries import problems  # noqa: E402
from pytest_gpudet._libraries.torch.ops.atomics import table  # noqa: E402
from tests.atomics import check, uses  # noqa: E402
from tests.atomics.uses import N, emulated, i, r, runs, z  # noqa: E402


@pytest.fixture(autouse=True)
def one_thread_and_no_problem(monkeypatch):
    monkeypatch.setattr(problems, "listener", pytest.fail)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", uses.SUMS)
def test_a_sum_varies_within_rounding(name):
    effect, use = uses.SUMS[name]
    [plain], shaken = runs(use, count=1), runs(use, emulated)
    assert uses.varies(shaken)
    rounding = 1e-4 if "ctc" in name else 1e-5  # that adds logarithms, of about 300
    for outputs in shaken:
        for ours, theirs in zip(outputs, plain, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert (ours - theirs).abs().max() <= rounding * theirs.abs().max()
    assert uses.under_switch(use, emulated, 4) == effect


@pytest.mark.parametrize("name", uses.WINNERS)
def test_a_winner_varies_among_the_candidates(name):
    effect, use = uses.WINNERS[name]
    assert uses.varies(runs(use, emulated, 2))
    assert uses.under_switch(use, emulated, 2) == effect


@pytest.mark.parametrize("name", uses.STEADY)
def test_what_has_one_order_on_cuda_keeps_its_bits(name):
    effect, use = uses.STEADY[name]
    assert not uses.varies(runs(use, count=1) + runs(use, emulated, 3))
    assert uses.under_switch(use, emulated, 2) == effect


def test_the_uses_reach_every_row_that_reorders(monkeypatch):
    reached = set()

    def noting(number, row):
        return row._replace(way=row.way and (lambda op, _: reached.add(number) or op.plain()))

    rows = table.ROWS
    with monkeypatch.context() as patch:
        patch.setattr(table, "ROWS", [noting(*each) for each in enumerate(rows)])
        table.rows_of.cache_clear()
        for _, use in (*uses.SUMS.values(), *uses.WINNERS.values()):
            runs(use, emulated, 1)
    table.rows_of.cache_clear()
    missed = [row.ops for n, row in enumerate(rows) if row.way and n not in reached]
    # Each of these is left to other versions of PyTorch.
    assert set(missed) <= {"kthvalue", "embedding_dense_backward"}


@pytest.mark.parametrize("first", [5, 4090, 8000])
@pytest.mark.parametrize("op", ["index_add", "index_add_", "scatter_add", "scatter_add_"])
def test_a_large_sum_varies_wherever_its_only_collision_lies(op, first):
    values, index = torch.randn(8192, 128), torch.arange(8192)
    index[first : first + 8] = first
    index = index if "index" in op else index[:, None].expand_as(values)

    def use():
        return getattr(torch.zeros_like(values), op)(0, index, values)

    [[plain]], shaken = runs(use, count=1), runs(use, emulated, 2)
    assert uses.varies(shaken)
    for [ours] in shaken:
        assert set((ours != plain).any(1).nonzero().flatten().tolist()) <= {first}
        torch.testing.assert_close(ours, plain)


def test_in_place_forms_write_through_views_and_out_forms_to_their_buffer():
    index, values = i(4, N), torch.randn(N)
    expected, totals = z(4).index_add(0, index, values), set()
    for number in range(3):
        base, out = z(2, 4), z(0)
        with emulated(number):
            assert (row := base[1]).index_add_(0, index, values) is row
            assert torch.scatter_add(z(4), 0, index, values, out=out) is out
        assert base._version == 1
        torch.testing.assert_close([base[1], out], [expected] * 2, rtol=1e-4, atol=1e-4)
        assert not base[0].any()
        totals.add((*base[1].tolist(), *out.tolist()))
    assert len(totals) == 3


@pytest.mark.parametrize(
    "wrong",
    [
        lambda: z(4).index_add_(0, i(4, 20), z(21)),
        lambda: z(4).index_add_(0, i(4, 20) + 4, z(20)),
        lambda: z(4).index_add_(3, i(4, 20), z(20)),
        lambda: z(4).index_add_(0, z(20), z(20)),
        lambda: (x := z(20)).index_add_(0, i(4, 20), x),
        lambda: z(4).scatter_add_(0, i(4, 20), z(19)),
        lambda: z(4).index_put_((i(4, 20),), z(3)),
        lambda: z(4).index_put_((i(4, 20), i(4, 20)), z(20)),
        lambda: z(4).put_(i(4, 20), z(19)),
        lambda: torch.bincount(i(4, 20), z(19)),
        lambda: z(9000).cumsum(2),
        lambda: z(9000).multinomial(2, True),
        lambda: z(4).median(2),
    ],
)
def test_wrong_arguments_raise_what_they_did(wrong):
    with pytest.raises((RuntimeError, IndexError)) as plain:
        wrong()
    with pytest.raises(plain.type), emulated(0):
        wrong()


@pytest.mark.parametrize(
    "edge",
    [
        lambda: z(4).scatter_add(0, i(4, 0), z(0)),
        lambda: z().scatter_add(0, i(1), r()),
        lambda: z(4).index_copy(0, i(4), r()),
        lambda: z(4).put(i(4), r()),
        lambda: z(4).put(i(4, 0), z(0)),
        lambda: z(4, 0).index_add(0, i(4, 20), z(20, 0)),
        lambda: z(4, 2).index_put((torch.arange(4), i(2)), r(4)),
        lambda: z(2, 3, 4).index_put((z(2, 3) == 0, torch.arange(6) % 4), r(6)),
        lambda: torch.ops.aten.index_put(z(2, 5, 3), [i(1, 3), None, torch.arange(3)], r(3, 5)),
        lambda: r().median(0),
        lambda: torch.tensor([[1, torch.nan, 2]]).median(1).indices,
        lambda: torch.vmap(lambda x: z(4).scatter_add(0, torch.arange(4), x))(r(3, 4)),
    ],
)
def test_empty_scalar_and_mixed_arguments_give_what_they_did(edge):
    assert not uses.varies(runs(edge, count=1) + runs(edge, emulated, 2))


@pytest.mark.parametrize("name", ["gather", "cumsum", "multinomial", "median", "bilinear"])
def test_the_tests_generator_moves_as_it_did(name):
    draws = {"multinomial": lambda: torch.rand(9000).multinomial(5, True)}
    use = draws.get(name) or (uses.SUMS | uses.WINNERS)[name][1]
    uses.outputs(use)
    expected = torch.get_rng_state()
    with emulated(0):
        uses.outputs(use)
        assert torch.equal(torch.get_rng_state(), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_on_the_way_in_each_form(dtype):
    def use(index):
        x, zeros = torch.randn(99, 8, dtype=dtype), z(99, 8).to(dtype)
        spread = index[:, None].expand(99, 8)
        return (
            zeros.index_add(0, index, x),
            zeros.clone().scatter_add_(0, spread, x),
            torch.scatter_reduce(zeros, 0, spread, x, "sum", out=zeros.clone()),
        )

    for slots in 5, 99:
        collides = partial(use, torch.arange(99) % slots)
        [plain], shaken = runs(collides, count=1), runs(collides, emulated, 2)
        for one, other, theirs in zip(*shaken, plain, strict=True):
            assert torch.equal(one, other) == torch.equal(one, theirs) == (slots == 99)
            assert (one - theirs).abs().max() < 0.02 * theirs.abs().max()


def test_grouped_attention_in_half_precision_is_as_exact_as_it_was():
    heads = 1 if uses.VERSION >= (2, 13) else 2  # the CPU's kernel once took no groups
    use = partial(uses.attention, 300, heads=heads, dtype=torch.bfloat16, enable_gqa=True)
    with emulated(0) as (trial, _):
        shaken = uses.outputs(use)
    assert trial.observed.emulation.reordered
    for ours, theirs in zip(shaken, uses.outputs(use), strict=True):
        assert (ours - theirs).abs().max() <= 0.02 * theirs.abs().max()


def test_inference_mode_hides_no_op():
    def use():
        with torch.inference_mode():
            return torch.nn.functional.cross_entropy(torch.randn(64, 3, 5), i(3, 64, 5))

    shaken = runs(use, emulated)
    assert uses.varies(shaken)
    torch.testing.assert_close(shaken[0], uses.outputs(use))


def test_a_kernel_that_conjugates_lazily_gives_what_it_did():
    def use():
        return torch.linalg.pinv(torch.randn(3, 3, dtype=torch.cfloat))

    torch.testing.assert_close(runs(use, emulated, 1), runs(use, count=1))


def test_an_infinite_gradient_stays_infinite():
    x, gradient = r(1, 3), torch.tensor([[torch.inf, 1, 1, 1, 1]])
    with emulated(0):
        torch.nn.functional.pad(x, (2, 0), "replicate").backward(gradient)
    assert x.grad.tolist() == [[torch.inf, 1, 1]]


def test_the_check_for_a_gpu_tells_a_card_that_is_unlike_the_table():
    def never_varies(number):
        return torch.device("cpu")

    assert check.verdict("take", emulated) == check.verdict("amax", emulated) == check.AGREES
    assert check.verdict("cumprod", never_varies) == check.UNSEEN
    assert check.verdict("take", never_varies).startswith("WRONG: the switch gives")


def test_autocast_and_a_second_derivative_work_as_they_did():
    def use():
        x, weight = r(300, 16), r(16, 16)
        with torch.autocast("cpu"):
            h = x @ weight
            sums = h.new_zeros(5, 16).index_add(0, i(5, 300), h)
            attended = torch.nn.functional.scaled_dot_product_attention(*[h[None, None]] * 3)
        [first] = torch.autograd.grad(sums.float().square().sum(), x, create_graph=True)
        return first + attended[0, 0]

    [plain], shaken = runs(use, count=1), runs(use, emulated, 2)
    assert uses.varies(shaken)
    for ours, theirs in zip(shaken[0], plain, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_warn_only_warns_of_a_refusal_and_leaves_attention_open():
    with uses.switch(warn_only=True):
        assert uses.varies(runs(uses.SUMS["attention"][1], emulated, 3))
        assert not uses.varies(runs(uses.SUMS["gather"][1], emulated, 2))
        with pytest.warns(UserWarning, match="aten.bincount .* on CUDA.* emulated"), emulated(0):
            uses.SUMS["bincount"][1]()


def test_the_replacements_in_gpuops_are_steady():
    import gpuops.torch as ops

    assert not uses.varies(runs(lambda: ops.index_add(z(5, 8), i(5, N), r(N, 8)), emulated, 2))
    assert not uses.varies(runs(lambda: ops.cumsum(r(60_000), 0), emulated, 2))
