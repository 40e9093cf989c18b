"""Two models with the same code, one of which has loaded a weight wrongly."""

import copy

import pytest

from pytest_gpudet import assert_same_bits, seeded
from pytest_gpudet._comparing.comparison import parting_of
from tests.comparing.support import graph_of, mark, parting

torch = pytest.importorskip("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.router = nn.LayerNorm(16), nn.Linear(16, 2)
        self.experts = nn.Parameter(torch.randn(2, 16, 16) / 4)
        self.register_buffer("rates", torch.linspace(0.5, 1, 16))
        self.gain = 1

    def forward(self, x):
        hidden = self.norm(x) * self.rates
        choice, out = self.router(hidden).argmax(1), torch.zeros_like(x)
        for expert in choice.unique().tolist():
            out[choice == expert] = hidden[choice == expert] @ self.experts[expert]
        return x + out * self.gain  # gain


with seeded(0):
    MODEL = nn.Sequential(Block(), Block()).bfloat16().requires_grad_(False)
    X = torch.randn(24, 16).bfloat16()
FAULTS = {
    "1.norm.weight": lambda x: x.zero_(),
    "1.norm.bias": lambda x: x.add_(0.1),
    "0.router.weight": lambda x: x.copy_(x.flip(0)),
    "0.experts": lambda x: x.copy_(x.mT.clone()),
    "1.rates": lambda x: x.mul_(1.05),
}


def loaded_wrongly(name):
    model = copy.deepcopy(MODEL)
    FAULTS[name](model.state_dict()[name])
    return model


def in_pieces(model, count=3):
    return torch.cat([model(each) for each in X.chunk(count)])


@pytest.mark.parametrize("pieces", [1, 3])
@pytest.mark.parametrize("name", FAULTS)
def test_the_weight_is_confirmed_by_giving_it_the_other_value(name, pieces):
    other = loaded_wrongly(name)
    found = parting(lambda: MODEL(X), lambda: in_pieces(other, pieces))
    assert (found.on, found.is_confirmed) == (name, True)
    assert found.remarks[0] == f"The models start with other values in {name}."
    assert_same_bits(other, loaded_wrongly(name))


def test_a_weight_that_the_code_makes_up_for_is_not_blamed():
    other = copy.deepcopy(MODEL)
    other[0].rates.mul_(2)
    other[0].norm.weight.div_(2)
    other[1].gain = 1.05
    assert mark(parting(lambda: MODEL(X), lambda: other(X))) == "gain"


def test_without_an_experiment_the_weight_is_still_named():
    other = loaded_wrongly("1.norm.weight")
    found = parting_of(graph_of(lambda: in_pieces(other)), graph_of(lambda: MODEL(X)))
    assert "The models start with other values in 1.norm.weight." in found.remarks
    assert not found.is_confirmed
