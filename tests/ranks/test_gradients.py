"""The gradients that an optimizer is given are results, in one process too."""

from functools import partial

import pytest

from tests.comparing.support import AGREES, mark, parting

torch = pytest.importorskip("torch")


def train(scale=1.0, norm=None, as_closure=False, dtype=torch.float32):
    torch.manual_seed(0)
    model = torch.nn.MultiheadAttention(8, 2).to(dtype)
    model.key_bias = torch.nn.Parameter(torch.zeros(1, 1, 8, dtype=dtype))  # its gradient is zero
    optimizer, x = torch.optim.Rprop([model.in_proj_weight]), torch.randn(5, 2, 8).to(dtype)
    optimizer.add_param_group({"params": model.key_bias, "lr": 0.0, "step_sizes": (0, 0)})

    def backward():
        loss = model(x, x + model.key_bias, x)[0].square().sum()
        if scale != 1:
            loss = loss * scale  # scale
        loss.backward()
        if norm is not None:
            torch.nn.utils.clip_grad_norm_(model.in_proj_weight, norm)

    optimizer.step(backward) if as_closure else (backward(), optimizer.step())
    return model.in_proj_weight


@pytest.mark.parametrize("options", [{}, {"norm": 1e-3}, {"as_closure": True}], ids=str)
def test_a_scale_that_leaves_the_parameters_alone_is_found(options):
    assert torch.equal(train(**options), train(2.0, **options))
    found = parting(partial(train, **options), partial(train, 2.0, **options))
    assert (found.verdict, mark(found)) == ("differs", "scale")
    assert found.result.startswith("the gradient")


def test_a_gradient_that_is_only_noise_is_no_result():
    def nudged():
        return train(1 + 2**-52, dtype=torch.float64)

    assert parting(partial(train, dtype=torch.float64), nudged).verdict in AGREES
