"""Diagnosing what really varies in CUDA's own kernels. These tests need a real GPU."""

import sys

import pytest

from tests.tracing.marks import marked_lines

pytestmark = pytest.mark.usefixtures("on_hardware")

HEAD = """
import torch, torch.nn.functional as F, triton, triton.language as tl
def randn(*shape, **options): return torch.randn(shape, device="cuda", **options)
@triton.jit
def total(x, out): tl.atomic_add(out, tl.load(x + tl.program_id(0)))
"""
FAULTS = {  # the cause, what the advice must name, and the test's body
    "index_add": (
        "unordered-sum",
        "use_deterministic_algorithms",
        """
    x, index = randn(50_000, 16).tanh(), torch.randint(4, (50_000,), device="cuda")
    pooled = x.new_zeros(4, 16).index_add(0, index, x)  # culprit
    return pooled * 2""",
    ),
    "bicubic": (
        "unordered-sum",
        "gpuops.torch.enforce()",
        """
    x = randn(8, 16, 32, 32, requires_grad=True)
    y = F.interpolate(x.tanh(), scale_factor=4, mode="bicubic")  # culprit
    y.square().mean().backward()
    return x.grad""",
    ),
    "attention": (
        "unordered-sum",
        "use_deterministic_algorithms",
        """
    x = randn(3, 2, 8, 2048, 64, dtype=torch.bfloat16, requires_grad=True)
    y = F.scaled_dot_product_attention(*x.tanh())  # culprit
    y.float().square().sum().backward()
    return x.grad""",
    ),
    "convolution": (
        "unordered-sum",
        "cudnn.deterministic",
        """
    x, layer = randn(64, 3, 64, 64), torch.nn.Conv2d(3, 16, 3).cuda()
    y = layer(x)  # culprit
    y.square().mean().backward()
    return layer.weight.grad""",
    ),
    "sparse": (
        "unordered-sum",
        "gpuops.torch.enforce()",
        """
    matrix = F.dropout(randn(200, 50_000), 0.9).to_sparse_csr()
    y = matrix @ randn(50_000, 64)  # culprit
    return y * 2""",
    ),
    "triton": (
        "unordered-sum",
        "triton.total",
        """
    x, out = randn(100_000), torch.zeros(1, device="cuda")
    total[(100_000,)](x, out)  # culprit
    return out * 2""",
    ),
    "empty": (
        "uninitialized-memory",
        "",
        """
    x = torch.empty(1000, device="cuda")  # culprit
    x[:999] = randn(999)
    return x.nan_to_num().clamp(-1, 1)""",
    ),
    "streams": (
        "race",
        "",
        """
    x, y = torch.zeros(1000, device="cuda"), torch.zeros(1000, device="cuda")
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    x += 1
    with torch.cuda.stream(side):
        torch.mul(x, 2, out=y)  # culprit
    torch.cuda.synchronize()
    return y""",
    ),
    "non_blocking": (
        "race",
        "",
        """
    on_host = randn(1000).to("cpu", non_blocking=True)
    return on_host.nan_to_num().clamp(-9, 9)  # culprit""",
    ),
}


def source(*names):
    return HEAD + "".join(f"def test_{name}():{FAULTS[name][2]}\n" for name in names)


@pytest.mark.parametrize("name", FAULTS)
def test_an_audit_finds_the_cause_and_the_line(torch_project, name):
    cause, advice, _ = FAULTS[name]
    torch_project.write(source(name))
    result = torch_project.run("--gpudet-audit").expect(1, f"Cause: {cause}", advice)
    assert result.test["culprit"] == marked_lines(torch_project)["culprit"], result


def test_an_audit_passes_under_enforce(torch_project):
    names = "index_add", "bicubic", "attention", "convolution", "sparse"
    torch_project.write(source(*names))
    torch_project.run("--gpudet-audit", "--gpudet-enforce").expect(0, "5 passed")


def test_compiled_interpolation_repeats_under_enforce(torch_project):
    torch_project.write("""
        import torch, torch.nn.functional as F
        resize = torch.compile(lambda x: F.interpolate(x, scale_factor=4, mode="bilinear").sin())
        def test_it():
            x = torch.randn(8, 16, 32, 32, device="cuda", requires_grad=True)
            return torch.autograd.grad(resize(x).sum(), x)
    """)
    torch_project.run("--gpudet-repeat=10", "--gpudet-enforce").expect(0)


def test_an_extracted_script_varies(torch_project):
    torch_project.write(source("index_add"))
    torch_project.run("--gpudet-audit", "--gpudet-extract=ops").expect(1, "reproduce.py")
    result = torch_project.shell(f"'{sys.executable}' ops/aten.index_add-1/reproduce.py")
    assert "Traceback" not in result.expect(1).output


def test_a_training_script(torch_project):
    script = """
        import torch, torch.nn.functional as F
        torch.manual_seed(0)
        data = torch.utils.data.TensorDataset(torch.randn(256, 16, 32, 32))
        weight = torch.ones(16, 1, 1, device="cuda", requires_grad=True)
        optimizer = torch.optim.AdamW([weight])
        for [x] in torch.utils.data.DataLoader(data, 32, True, num_workers=2, pin_memory=True):
            x = x.to("cuda", non_blocking=True) * weight
            y = F.interpolate(x, scale_factor=4, mode="bicubic")  # culprit
            y.square().mean().backward()
            optimizer.step()
    """
    torch_project.write(script, "train.py")
    culprit = marked_lines(torch_project)["culprit"]
    torch_project.shell("gpudet train.py").expect(1, f"Cause: unordered-sum, from {culprit}")
    torch_project.shell("gpudet --enforce train.py").expect(0)
