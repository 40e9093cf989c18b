"""PyTorch, on the CPU."""

import mmap
import warnings

import numpy as np
import pytest

from pytest_gpudet import assert_no_draws, assert_respects_seed, assert_same_bits, seeded
from pytest_gpudet._libraries.torch import Torch
from pytest_gpudet._values.distance import measure
from tests.values.test_recorder import snapshot

torch = pytest.importorskip("torch")

KINDS = {
    "bfloat16": lambda x: x.bfloat16(),
    "float8": lambda x: x.to(torch.float8_e4m3fn),
    "requires grad": lambda x: x.clone().requires_grad_() * 1,
    "transposed": lambda x: x.T,
    "one strided element": lambda x: x[1:, 2],
    "scalar": lambda x: x[1, 2],
    "conjugate view": lambda x: (x * 1j).conj(),
    "coo": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8),
    "nested": lambda x: torch.nested.nested_tensor([x[0, :1], x[1]]),
    "state dict": lambda x: {"w": torch.nn.Parameter(x), "empty": x[:0]},
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tensor_is_a_value(kind):
    x = torch.arange(6.0).reshape(2, 3)
    with warnings.catch_warnings(action="ignore"):
        a, same, other = (KINDS[kind](each) for each in (x, x.clone(), x + 1))
    assert_same_bits(a, same)
    with pytest.raises(AssertionError, match="values differ"):
        assert_same_bits(a, other)


def test_tensors_compare_with_arrays_and_bfloat16_has_ulps():
    assert_same_bits(torch.ones(2, 3).T, np.ones((3, 2), "float32"))
    with pytest.raises(AssertionError, match=r"by 1 ULP\n.*1.0 vs 1.0078125"):
        assert_same_bits(torch.ones(1).bfloat16(), torch.ones(1).bfloat16() + 2**-7)


@pytest.mark.parametrize("large", [(100, 100), (100, 100.5), (1000, 1000)], ids=str)
def test_a_change_of_sign_beside_a_large_bfloat16_is_no_rounding(large):
    def is_rounding(a, b):
        [first], [second] = (snapshot(each.bfloat16()).values() for each in (a, b))
        return measure(first, second).rounding

    assert not is_rounding(torch.tensor([large[0], 1.5]), torch.tensor([large[1], -4.25]))
    terms = torch.randn(30, 200, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert is_rounding(sum(terms), sum(terms.flip(0)))


def freed():
    x = torch.ones(2**20)
    return x, lambda: x.untyped_storage().resize_(0)


def unmapped():
    memory = mmap.mmap(-1, 2**22)
    return torch.from_numpy(np.ndarray(2**20, "float32", memory)), memory.close


@pytest.mark.parametrize("make", [freed, unmapped])
def test_memory_that_is_gone_is_neither_read_nor_written(make):
    library, (x, give_up) = Torch(torch), make()
    views, holder = (x, x[::2], x[5:]), torch.zeros(2**20)
    holder.grad, restore = x, library.keep(x)
    give_up()
    assert [library.digest(each) for each in views] == [""] * 3
    assert [library.keep(each) for each in views] == [None] * 3
    library.keep(holder)()
    restore()
    assert make is unmapped or x.sum() == 2**20


def test_watched_checks_keep_their_identity_and_their_results():
    class Boxed:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func in (torch.equal, torch.allclose) or NotImplemented

    x, equal, seen = torch.ones(2), torch.equal, []
    undo = Torch(torch).watch_checks(lambda name, arguments, frame: seen.append(name))
    try:
        assert torch.equal is equal
        assert torch.equal(Boxed(), Boxed())
        assert torch.allclose(Boxed(), Boxed())
        assert not x.equal(x + 1)
        assert torch.allclose(x, x + 1, atol=2)
        with torch.inference_mode():
            assert not torch.allclose(torch.ones(2), x + 1)
    finally:
        undo()
    assert torch.equal(x, x)
    assert seen == ["torch.equal", "torch.allclose", "torch.allclose"]


def test_it_is_seeded_and_put_back():
    with assert_no_draws(), seeded(9):
        assert_same_bits(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(9)))
    assert_respects_seed(lambda: torch.nn.Linear(2, 2).state_dict())
    with pytest.raises(AssertionError, match="drew from torch"), assert_no_draws():
        torch.rand(1)


def test_an_unedited_suite(project):
    project.write("""
        import itertools, pytest
        counter = itertools.count()
        def test_first_import():
            import torch
            torch.testing.assert_close(torch.rand(2), torch.zeros(2), atol=1, rtol=0)
        def test_drifts():
            from torch.testing import assert_close
            import torch
            assert_close(torch.tensor(next(counter) * 1e-9), torch.tensor(0.0))
    """)
    project.write(
        """
        import pytest, torch
        torch.manual_seed(0)
        @pytest.mark.parametrize("w", [torch.ones(2, requires_grad=True)])
        @pytest.mark.deterministic
        def test_gradients_start_afresh(w):
            w.sum().backward(); return w.grad
        @pytest.mark.parametrize(
            "x, layer, draws", [(torch.ones(3), torch.nn.BatchNorm1d(3), torch.Generator())]
        )
        @pytest.mark.deterministic
        def test_parameters_start_afresh(x, layer, draws):
            layer(x.unsqueeze_(0) * torch.rand(4, 3, generator=draws))
            return x.requires_grad_(), layer.eval().state_dict()
        @pytest.mark.parametrize("x", [torch.ones(1).expand(3)])
        @pytest.mark.deterministic
        def test_an_expanded_tensor_starts_afresh(x): return x[:1].mul_(2)
        def test_pinned():
            assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(0))
    """,
        "test_pinned.py",
    )
    steady, drifts = project.run("test_it.py", "--gpudet-repeat=3").expect(1).tests.values()
    assert (steady["outcome"], steady["values"][0]["shape"]) == ("passed", [2])
    assert drifts["difference"]["name"] == "assert_close"
    project.run("test_pinned.py", "-v").expect(0, "torch.backends.cudnn.benchmark=False")


def test_shaking_leaves_a_thread_count_that_the_suite_has_fixed(project):
    count = "\ndef test_it(): return torch.get_num_threads()"
    project.write(f"import torch; torch.set_num_threads(13){count}", "test_at_import.py")
    project.write(f"import torch{count}", "test_shaken.py")
    project.write("""
        import pytest, torch
        @pytest.fixture(scope="module")
        def one(): torch.set_num_threads(torch.get_num_threads())
        def test_it(one): return torch.get_num_threads()
    """)
    flags = "--gpudet-repeat=4", "--gpudet-shake=threads"
    project.run(*flags, "test_at_import.py").expect(0)
    project.write(
        f"import torch; torch.set_num_threads(torch.get_num_threads()){count}", "test_default.py"
    )
    project.run(*flags, "test_default.py").expect(0)
    result = project.run(*flags, "test_it.py", "test_shaken.py")
    result.expect(1, "1 failed, 1 passed", "FAILED test_shaken.py")


def test_the_audit_shows_tf32_however_it_was_set(project):
    if torch.__version__ < "2.9":
        pytest.skip("this version has only the older flags")
    project.write("""
        import torch
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        def test_it(): pass
    """)
    settings = project.run().expect(0).report["environment"]["settings"]
    assert settings["torch.backends.cuda.matmul.fp32_precision"] == "tf32"


def test_a_tensor_that_was_compared_can_still_be_resized():
    x = torch.ones(2)
    assert_same_bits(x, x)
    assert x.resize_(1000)[:2].tolist() == [1, 1]


def test_one_thread_is_tried_as_a_cure_though_the_suite_has_fixed_the_count(project):
    project.write("""
        import itertools, numpy as np, torch
        torch.set_num_threads(2)
        turns = itertools.count()
        def test_it(): return np.ones(2) + (torch.get_num_threads() > 1) * hash(str(next(turns)))
    """)
    result = project.run("--gpudet-repeat=3", "--gpudet-diagnose")
    result.expect(1, "With one BLAS and OpenMP thread")


@pytest.mark.filterwarnings("ignore")  # PyTorch means to move quantization to another package
@pytest.mark.parametrize("layer", ["Linear", "LSTM", "GRU", "GRUCell"])
def test_the_packed_weights_of_a_quantized_model_count(layer):
    quantization = pytest.importorskip("torch.ao.quantization")

    def quantized(seed):
        with seeded(seed):
            model = torch.nn.Sequential(getattr(torch.nn, layer)(4, 4))
            return quantization.quantize_dynamic(model)

    assert_same_bits(quantized(0), quantized(0))
    with pytest.raises(AssertionError, match=r"_packed_|_all_weight_values"):
        assert_same_bits(quantized(0), quantized(1))
