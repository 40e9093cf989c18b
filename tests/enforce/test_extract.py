"""--gpudet-extract: the script gives an op the very inputs that it had."""

import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from pytest_gpudet._libraries.torch.ops import reproducers  # noqa: E402
from pytest_gpudet._libraries.torch.ops.calls import Call  # noqa: E402
from pytest_gpudet._libraries.torch.ops.table import kind_of  # noqa: E402
from tests.atomics import uses  # noqa: E402

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]parse")


def reproducer(op, *args, **kwargs):
    return reproducers.reproducer(Call(kind_of(op), op, args, kwargs))


def run_here(found, folder):
    """Run a script in this process, and return its variables."""
    (folder / "inputs.bin").write_bytes(found.inputs)
    exec(found.script, variables := {"__file__": str(folder / "reproduce.py")})
    return variables


class Noting(TorchDispatchMode):
    def __init__(self, op):
        super().__init__()
        self.op, self.args = op, None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.args = args if op is self.op else self.args
        return op(*args, **kwargs or {})


def test_strides_dtypes_and_shared_memory_are_kept_and_nothing_else_is_written(tmp_path):
    base = torch.arange(4096.0).bfloat16().view(64, 64)
    base[:, 1::2] = secret = -7.0
    x, index = base[3:7, ::2].t(), torch.tensor([1, 1, 0], dtype=torch.int32)
    given = x, 1, index, base[4:5, :1].expand(32, 3)
    found = reproducer(aten.index_add.default, *given, alpha=float("inf"))
    assert secret not in torch.frombuffer(bytearray(found.inputs), dtype=torch.bfloat16)
    assert len(found.inputs) < 1024
    assert not {"pickle", "load", "numpy", "gpudet"} & set(found.script.replace(".", " ").split())
    outputs = run_here(found, tmp_path)["outputs"]
    with Noting(aten.index_add.default) as noted:
        outputs()
    torch.testing.assert_close(noted.args, given, rtol=0, atol=0, check_stride=True)
    assert noted.args[0].untyped_storage() is noted.args[3].untyped_storage()


def test_the_settings_are_kept(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with uses.switch(warn_only=True):
        script = reproducer(aten.sum.default, torch.ones(2)).script
    assert "torch.backends.cudnn.benchmark = True\n" in script
    assert "torch.use_deterministic_algorithms(True, warn_only=True)\n" in script
    assert f"torch.set_num_threads({torch.get_num_threads()})\n" in script


X, INDEX = torch.arange(12.0).view(3, 4), torch.tensor([0, 2, 2])


@pytest.mark.parametrize(
    "make",
    [
        lambda: (aten.index_put_.default, (X.clone(), [None, INDEX], X[:, :3], True), {}),
        lambda: (aten.mm.default, (X.to_sparse(), X.t()), {}),
        lambda: (aten.mm.default, (X.to_sparse_csr(), X.t()), {}),
        lambda: (aten.mm.default, ((X * 1j).conj(), X.t() + 0j), {}),
        lambda: (aten.cumsum.out, (X, 0), {"dtype": torch.float32, "out": torch.empty(0)}),
        lambda: (aten.median.dim, (X[0, 0], 0), {}),
        lambda: (aten.sum.default, (X[:0] > 0,), {}),
        lambda: (aten._embedding_bag.default, (X, INDEX, INDEX[:1]), {}),
    ],
)
def test_each_kind_of_argument_gives_the_ops_own_result(tmp_path, capsys, make):
    op, args, kwargs = make()
    outputs = run_here(reproducer(op, *args, **kwargs), tmp_path)["outputs"]
    assert "runs agree on cpu" in capsys.readouterr().out
    assert torch.equal(tree_leaves(outputs())[0], tree_leaves(op(*args, **kwargs))[0])


def test_the_cpus_attention_becomes_the_function_that_cuda_has_too(tmp_path):
    op = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    with Noting(op) as noted:
        uses.outputs(lambda: uses.attention(9, is_causal=True))
    outputs = run_here(reproducer(op, *noted.args), tmp_path)["outputs"]
    torch.testing.assert_close(outputs(), op(*noted.args))


def test_inputs_past_the_limit_get_no_script(monkeypatch):
    monkeypatch.setattr(reproducers, "_MOST_BYTES", 40)
    assert "more than 1 GiB" in reproducer(aten.sum.default, X).obstacle


def test_a_script_is_written_for_each_op_and_tried_and_no_file_is_replaced(project):
    library = """
        import os, random, torch
        ops, hardware = torch.library.Library("lib", "DEF"), random.Random(os.getpid())
        ops.define("wobble(Tensor x) -> Tensor")
        def ulps(x): return torch.tensor([hardware.randrange(256) for _ in x])
        ops.impl("wobble", lambda x: x * (1 + ulps(x) * 2**-23), "CPU")
        unnamed = torch.library.Library("unnamed", "DEF")
        unnamed.define("wobble(Tensor x) -> Tensor")
        unnamed.impl("wobble", torch.ops.lib.wobble, "CPU")
    """
    project.write(library, "site-packages/lib.py")
    project.write("mine", "out/lib.wobble-1/reproduce.py")
    project.write("""
        import lib, torch
        x = torch.full((4,), 0.3)
        def test_real(): return torch.ops.lib.wobble(x), torch.ops.unnamed.wobble(x)
        def test_emulated():
            return torch.zeros(9).scatter_add(0, torch.arange(900) % 9, torch.randn(900))
    """)
    env = {"PYTHONPATH": str(project.path / "site-packages")}
    flags = "--gpudet-repeat=4", "--gpudet-shake=atomics", "--gpudet-extract=out"
    result = project.run(*flags, env=env | {"CUDA_VISIBLE_DEVICES": ""}).expect(
        1,
        "out/lib.wobble-2/reproduce.py runs the op alone, and reproduced the variation.",
        "No script was written: the op is not one of PyTorch's",
        "out/aten.scatter_add-1/reproduce.py runs the op alone. It needs a GPU to vary",
    )
    script, none = (each["script"] for each in result.tests["test_real"]["sources"])
    assert none is None
    assert project.read("out/lib.wobble-1/reproduce.py") == "mine"
    done = subprocess.run([sys.executable, script], env=project.environment(**env), check=False)
    assert done.returncode == 1
