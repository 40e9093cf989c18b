"""Each replacement computes what PyTorch's own kernel does, over random shapes and options."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")

from gpuops.torch import enforce  # noqa: E402
from gpuops.torch._enforce import kernels, sampling, statistics, table  # noqa: E402
from tests.enforce.cases import CASES, Draw, evaluated  # noqa: E402

F, aten = torch.nn.functional, torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|deprecated|[Ss]parse):UserWarning")
every_case = pytest.mark.parametrize("name", CASES)


def assert_agrees(function, tolerance=1e-9):
    expected = function()
    with enforce():
        found = function()
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def gradients(function, *inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    out = function(*inputs)
    weights = torch.arange(1, out.numel() + 1).view(out.shape).sin().to(out.dtype)
    return out, *torch.autograd.grad(out, inputs, weights)


@every_case
def test_results_and_gradients_agree_in_float64(name):
    expected = [evaluated(name, seed) for seed in range(25)]
    with enforce():
        found = [evaluated(name, seed) for seed in range(25)]
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9, equal_nan=True)


@every_case
def test_every_dtype_that_pytorch_takes_agrees(name):
    tolerances = {torch.float32: 1e-4, torch.bfloat16: 0.1, torch.complex128: 1e-9, torch.int32: 0}
    if "grid_sample" in name:  # the CPU's kernel rounds the coordinates too
        del tolerances[torch.bfloat16]
    for dtype, tolerance in tolerances.items():
        for run in (partial(evaluated, name, seed, dtype) for seed in range(4)):
            try:
                run()
            except (RuntimeError, UserWarning):
                break
            assert_agrees(run, tolerance)


@every_case
def test_first_and_second_derivatives_pass_gradcheck(name):
    for seed in 100, 101:
        function, *inputs = CASES[name](Draw(seed))
        inputs = [each.detach().requires_grad_() for each in inputs]
        if not inputs or not all(each.numel() for each in inputs):
            continue
        checks = [torch.autograd.gradcheck, torch.autograd.gradgradcheck]
        for check in (partial(each, function, inputs, fast_mode=True) for each in checks):
            try:
                check()
            except RuntimeError:
                assert check.func is checks[1]  # PyTorch has no second derivative of it
                continue
            with enforce():
                assert check()


def test_the_cases_reach_every_replacement(monkeypatch):
    reached, run = set(), kernels.Kernel.run

    def noting(kernel, *args):
        reached.add(kernel.replacement)
        return run(kernel, *args)

    monkeypatch.setattr(kernels.Kernel, "run", noting)
    with enforce():
        every = {each.replacement for each in kernels.registered.values()}
        for name in CASES:
            for seed in range(8):
                evaluated(name, seed)
    missed = {each.ops for each in every - reached}
    if not kernels._KEEPS_ORIGINALS:
        missed -= {each.ops for each in table.SPARSE}
    assert missed == {"cudnn_grid_sampler_backward", "_embedding_bag_dense_backward"}


def test_the_ops_that_only_cuda_reaches_agree():
    x, grid, grad = torch.randn(2, 3, 4, 5), torch.randn(2, 3, 3, 2), torch.randn(2, 3, 3, 3)
    expected = aten.grid_sampler_2d_backward(grad, x, grid, 0, 0, True, [True, True])
    with enforce():
        torch.testing.assert_close(aten.cudnn_grid_sampler_backward(x, grid, grad), expected)
    ids, grad = torch.randint(5, (9,)), torch.randn(3, 4)
    rest = torch.embedding_bag(torch.randn(5, 4), ids, torch.tensor([0, 4, 4]), mode=2)[1:]
    assert_agrees(lambda: aten._embedding_bag_dense_backward(grad, ids, *rest, 5, False, 2, None))
    numbers = torch.randint(-9, 30, (99,))
    for bounds in (), (0, 20):
        expected = torch.histc(numbers.double(), 7, *bounds).long()
        assert torch.equal(statistics.histc(numbers, 7, *bounds), expected)


def test_kthvalue_takes_ties_in_the_order_of_a_stable_sort():
    x = torch.randint(4, (6, 9)).double()
    values, indices = x.sort(stable=True)
    for k in range(1, 10):
        torch.testing.assert_close(statistics.kthvalue(x, k), (values[:, k - 1], indices[:, k - 1]))


@pytest.mark.parametrize("length", [700, 701])
def test_nanmedian_agrees_among_hundreds_of_nans_and_ties_at_infinity(length):
    draws = torch.rand(2, 40, length, generator=torch.Generator().manual_seed(0))
    x = (draws[0] * 4).floor().log()
    x[::2] = x[::2].where(x[::2] > 1, -torch.inf)
    x[draws[1] < torch.linspace(0, 0.95, 40)[:, None]] = torch.nan
    assert_agrees(lambda: tuple(x.nanmedian(1)), 0)


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_a_sample_outside_its_image_reaches_no_other_row_or_image(mode, dims):
    steps = torch.tensor([-90, -2.3, -1.6, -1.1, 0.1, 1.1, 1.6, 2.3, 90]).double()
    grid = torch.cartesian_prod(*[steps] * dims).view(*[9] * dims, dims)
    x, sample = torch.randn(3, 2, *[2] * dims).double(), partial(F.grid_sample, align_corners=False)
    assert_agrees(lambda: gradients(partial(sample, mode=mode), x, torch.stack([grid] * 3)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [False, True])
def test_a_grid_that_lies_on_the_pixels_takes_the_same_side_of_each(dtype, padding, corners):
    identity = torch.eye(2, 3, dtype=dtype)[None]
    sample = partial(F.grid_sample, padding_mode=padding, align_corners=corners)
    for size in (5, 9), (28, 28), (7, 12):
        x = torch.randn(1, 2, *size, dtype=dtype)
        grid = F.affine_grid(identity, x.shape, corners)
        assert_agrees(partial(gradients, sample, x, grid), 1e-4 if dtype == torch.float32 else 1e-9)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_agrees_in_parts_and_for_one_input_alone(monkeypatch, mode):
    monkeypatch.setattr(sampling, "_TERMS", 1)
    x, grid = torch.randn(3, 2, 5, 6).double(), torch.randn(3, 7, 9, 2).double()
    sample = partial(F.grid_sample, mode=mode, align_corners=False)
    assert_agrees(lambda: gradients(sample, x, grid))
    assert_agrees(lambda: gradients(partial(sample, x), grid))
    assert_agrees(lambda: gradients(partial(sample, grid=grid), x))


@pytest.mark.parametrize(
    "function",
    [
        partial(F.adaptive_avg_pool2d, output_size=5),
        partial(F.interpolate, scale_factor=1.5, mode="bicubic"),
        partial(F.interpolate, scale_factor=0.6, mode="bilinear", antialias=True),
        partial(F.pad, pad=[2, 1, 0, 3], mode="reflect"),
        partial(F.grid_sample, grid=torch.full((1, 2, 2, 2), -1.05), align_corners=False),
    ],
)
def test_an_infinite_gradient_reaches_only_its_own_inputs(function):
    def finite():
        out = function(x := torch.zeros(1, 1, 9, 9, requires_grad=True))
        grad = torch.ones_like(out)
        grad[..., 1, 1] = torch.inf
        return torch.autograd.grad(out, x, grad)[0].isfinite()

    assert_agrees(finite)


def test_a_long_signal_takes_no_square_matrix():
    x = torch.randn(1, 1, 200_000).double()
    assert_agrees(lambda: gradients(partial(F.interpolate, scale_factor=2, mode="linear"), x))


def test_products_of_floats_keep_zeros_signs_and_exact_values():
    terms = [2, 3, -0.0, 5, -torch.inf, -1, 0, torch.inf, 0.1, torch.nan]
    index = torch.arange(len(terms)) // 2
    with enforce():
        found = torch.ones(6).scatter_reduce(0, index, torch.tensor(terms), "prod")
    assert str(found.tolist()) == "[6.0, -0.0, inf, nan, nan, 1.0]"


def test_histc_takes_a_range_or_a_bin_number_that_its_dtype_cannot_hold():
    with enforce():  # PyTorch 2.6's own kernel raises
        assert torch.histc(torch.full((2,), 1e30), 4).tolist() == [0, 0, 2, 0]
        counts = torch.histc(torch.tensor([10, 200, 250]).half(), 512, 0, 255)
        assert counts.nonzero().flatten().tolist() == [20, 401, 501]
    assert_agrees(lambda: torch.histc(torch.linspace(-1, 1, 9).bfloat16(), 600, -1, 1))


def test_an_impossible_ctc_target_gives_nan_unless_zeroed():
    x = torch.randn(2, 2, 3).double().log_softmax(2)
    lengths = {"input_lengths": [2, 2], "target_lengths": [3, 1], "reduction": "none"}
    for zeroed in False, True:
        loss = partial(F.ctc_loss, targets=torch.tensor([1, 2, 1, 2]), zero_infinity=zeroed)
        assert_agrees(partial(gradients, partial(loss, **lengths), x))


def test_out_forms_fill_their_buffers_and_in_place_forms_write_through_views():
    x, index, grad = torch.randn(2, 3, 6), torch.tensor([1, 1, 0]), torch.randn(2, 3, 9)
    matrix = torch.randn(3, 3).to_sparse_csr()

    def run():
        out, row = [torch.empty(0) for _ in range(6)], x.clone()
        indices, wide = torch.empty(0, dtype=torch.int64), torch.empty(0).double()
        assert torch.median(x, 1, out=(out[0], indices)).values is out[0]
        assert torch.cumprod(x.flatten(), 0, out=wide) is wide
        torch.index_reduce(x, 1, index, x, "prod", out=out[1])
        torch.histc(x, 4, out=out[2])
        torch.mm(matrix, x[0], out=out[3].resize_(3, 6))
        torch.addmv(x[0, :, 0], matrix, x[1, :, 0], beta=2, out=out[4].resize_(3))
        aten.upsample_linear1d_backward.grad_input(grad, [9], x.shape, True, grad_input=out[5])
        row[0, 1].cumprod_(0)
        row[1].t().put_(index, x[0, 0, :3], accumulate=True)
        row[1].addmm_(matrix.to_sparse_coo(), x[0])
        return *out, indices, wide, row, row._version

    assert_agrees(run, 1e-5)


def test_sparse_factors_get_gradients_and_other_products_are_left_alone():
    dense, x = torch.randn(4, 4).double().relu(), torch.randn(4, 3).double()
    assert_agrees(lambda: gradients(torch.sparse.mm, dense.to_sparse(), x))
    assert_agrees(lambda: dense.float().to_sparse_bsr(2) @ x.float(), 1e-5)
    assert_agrees(lambda: torch.zeros(4, 4).double().to_sparse() @ x)
    assert_agrees(lambda: (dense.to_sparse() @ dense.to_sparse()).to_dense())


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x, i: x.put(i + 9, x),
        lambda x, i: x.put(i[:2], x),
        lambda x, i: x.put(i.int(), x),
        lambda x, i: x.put(i, x.double()),
        lambda x, i: x.index_reduce(0, i + 9, x, "mean"),
        lambda x, i: x.index_reduce(0, i - 9, x.double(), "prod"),
        lambda x, i: x.index_reduce(0, i, x, "most"),
        lambda x, i: x.scatter_reduce(0, i + 9, x, "prod"),
        lambda x, i: x.scatter_reduce(0, i, x[:2], "prod"),
        lambda x, i: torch.bincount(i - 9, x),
        lambda x, i: torch.bincount(x, x),
        lambda x, i: torch.histc(x, 3, 2, 1),
        lambda x, i: torch.histc(x / 0),
        lambda x, i: x.median(2),
        lambda x, i: x[:0].median(0),
        lambda x, i: x.cumprod(3),
        lambda x, i: torch.median(x, 0, out=(i.clone(), i.clone())),
        lambda x, i: F.max_unpool1d(x[None], i[None] + 9, 2),
        lambda x, i: F.nll_loss(x.view(1, 2, 2), i[None, :2] + 9),
        lambda x, i: x[None].to_sparse() @ x[None],
    ],
)
def test_wrong_arguments_raise_and_write_nothing(wrong):
    x, index = torch.arange(4.0), torch.arange(4)
    with pytest.raises((RuntimeError, IndexError)):
        wrong(x, index)
    with pytest.raises((RuntimeError, IndexError)) as raised, enforce():
        wrong(x, index)
    assert "deterministic" not in str(raised.value)
    assert x.tolist() == index.tolist() == [0, 1, 2, 3]
