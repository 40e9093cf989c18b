"""Under `torch.func`, a backward op belongs to the line of its own forward op."""

import pytest

from tests.comparing.support import mark, parting

torch = pytest.importorskip("torch")
F = torch.nn.functional
X, W = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # forward mode uses it
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("transform", ["jacrev", "hessian"])
def test_a_backward_op_is_placed_at_its_forward_line(transform, is_trained):
    weight = W.clone().requires_grad_(is_trained)

    def derivative(approximate):
        def f(x):
            hidden = x @ weight
            active = F.gelu(hidden, approximate=approximate)  # gelu
            return active @ weight

        return torch.func.vmap(getattr(torch.func, transform)(f))(X)

    assert mark(parting(lambda: derivative("none"), lambda: derivative("tanh"))) == "gelu"
