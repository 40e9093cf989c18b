"""What only a GPU would reach, run on the CPU against PyTorch's own results."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional


def equivalent(name, given, result):
    from pytest_gpudet._libraries.torch.ops.graph import equivalents

    op = getattr(torch.ops.aten, name).default
    named = {each.name: each.default_value for each in op._schema.arguments}
    assert named.keys() >= given.keys()
    real = equivalents.Real(f"aten.{name}", named | given, result)
    return equivalents.equivalent(real.name, real.arguments)(real.arguments, real)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_attention_forward_and_backward(kernel):
    own = torch.Generator().manual_seed(0)
    shapes = (2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8), (2, 4, 5, 8)
    q, k, v, gradient = (torch.randn(x, dtype=torch.float64, generator=own) for x in shapes)
    leaves = [each.requires_grad_() for each in (q, k, v)]
    wanted = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)
    gradients = torch.autograd.grad(wanted, leaves, gradient)
    given = {"query": q, "key": k, "value": v, "is_causal": True, "scale": 0.3, "dropout_p": 0.0}
    name = f"_scaled_dot_product_{kernel}_attention"
    sums = torch.zeros(2, 4, 32 if kernel == "efficient" else 5)
    with torch.no_grad():
        torch.testing.assert_close(equivalent(name, given, (wanted, sums))[0], wanted)
        given["grad_out_" if kernel == "efficient" else "grad_out"] = gradient
        torch.testing.assert_close(equivalent(f"{name}_backward", given, gradients), gradients)


@pytest.mark.parametrize("shapes", [[(16, 8), (2, 8, 8)], [(2, 8, 8), (8, 16)], [(8, 16), (16, 8)]])
def test_grouped_products(shapes):
    left, right = (torch.randn(each, generator=torch.Generator().manual_seed(0)) for each in shapes)
    offsets = torch.tensor([8, 16], dtype=torch.int32)
    try:
        wanted = torch._grouped_mm(left, right, offsets)
    except (AttributeError, NotImplementedError):
        pytest.skip("this PyTorch has no grouped product on the CPU")
    given = {"self": left.double(), "mat2": right.double(), "offs": offsets}
    torch.testing.assert_close(equivalent("_grouped_mm", given, wanted).float(), wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_a_summary_made_on_the_device_is_that_of_the_host(dtype, monkeypatch):
    from pytest_gpudet._libraries.torch.ops.graph import summaries

    exact = 50 * torch.randn(
        700, 300, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    exact[3, 5] = -torch.inf if dtype.is_floating_point else 0
    real, exact = exact.to(dtype), exact if dtype.is_floating_point else None
    on_host = summaries.summary_of(real, exact, is_wide=True)
    monkeypatch.setattr(summaries, "stays_on_device", lambda tensor: True)
    on_device = summaries.summary_of(real, exact, is_wide=True)
    np.testing.assert_allclose(on_device.exact, on_host.exact, rtol=1e-9)
    np.testing.assert_allclose(on_device.sketch, on_host.sketch, atol=0.1)
    np.testing.assert_array_equal(on_device.rows, on_host.rows)
    assert on_device.mean_error == pytest.approx(on_host.mean_error)
    assert on_device.digest == summaries.digest_of(real) != summaries.digest_of(real.flip(0))
