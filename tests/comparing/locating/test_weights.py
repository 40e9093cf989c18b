"""Two models with the same code, one of which has loaded a weight wrongly."""

import copy
from functools import partial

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


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.RMSNorm(16), nn.RMSNorm(16)
        self.gate, self.up = nn.Linear(16, 16), nn.Linear(16, 16)
        for norm in self.first, self.second:
            nn.init.normal_(norm.weight, 1, 0.02)

    def forward(self, x):
        hidden = self.first(x)
        return self.second(x + self.gate(hidden).sigmoid() * self.up(hidden))


class Port(nn.Module):
    """It has its own code and names, and fuses two layers beforehand."""

    def __init__(self, model):
        super().__init__()
        self.a, self.b = (nn.Parameter(x.weight.clone()) for x in (model.first, model.second))
        self.fused = nn.Parameter(torch.cat([model.gate.weight, model.up.weight]).T.contiguous())
        self.shift = nn.Parameter(torch.cat([model.gate.bias, model.up.bias]))
        self.slope = 1.0

    def forward(self, x):
        def normalized(y):
            return y * (y.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

        gate, up = (normalized(x) * self.a @ self.fused + self.shift).chunk(2, -1)
        gate = (gate * self.slope).sigmoid()  # slope
        return normalized(x + gate * up) * self.b


def ported(dtype):
    with seeded(1):
        model = Gated().to(dtype).requires_grad_(False)
    model.first.eps = model.second.eps = 1e-6
    return partial(model, X.to(dtype)), Port(model).bfloat16().requires_grad_(False)


@pytest.mark.parametrize("is_reference_first", [True, False])
def test_weights_that_were_fused_and_cast_beforehand_hide_no_small_change(is_reference_first):
    reference, port = ported(torch.float32)
    functions = [lambda: reference.func(X.float()), lambda: port(X)]
    functions = functions if is_reference_first else functions[::-1]
    assert (found := parting(*functions)).verdict == "rounding"
    assert found.exact_distance < 1e-12
    port.slope = 1.01
    assert parting(*functions).verdict == "differs"


def test_a_weight_that_was_folded_before_the_cast_is_no_false_alarm():
    reference, port = ported(torch.float32)
    model, port.slope = reference.func, 1 / 1.1
    port.fused[:, :16], port.shift[:16] = 1.1 * model.gate.weight.T, 1.1 * model.gate.bias
    assert parting(reference, lambda: port(X)).verdict == "rounding"


@pytest.mark.parametrize("fault", ["unloaded", "swapped"])
def test_a_ports_own_weight_is_named(fault):
    reference, port = ported(torch.bfloat16)
    port.a.data, port.b.data = port.b.data, port.a.data
    if fault == "unloaded":
        port.b.data, port.a.data = port.a.data, torch.ones_like(port.a)
    found = parting(reference, lambda: port(X))
    assert found.on == "a"
    assert ("all ones" in found.why) == (fault == "unloaded")


@pytest.mark.parametrize("way", ["data", "parameter"])
def test_a_function_that_replaces_a_weight_is_called_once(way):
    model, calls = nn.Linear(16, 16).bfloat16(), []
    original = copy.deepcopy(model)

    def merged():
        calls.append(weight := model.weight.data + 0.01)
        if way == "data":
            model.weight.data = weight
        else:
            model.weight = nn.Parameter(weight)
        return model(X).tanh()

    assert parting(lambda: original(X).tanh(), merged).verdict == "differs"
    assert len(calls) == 1


def test_a_fused_weight_is_named_beside_the_lines_that_read_it():
    reference, port = ported(torch.bfloat16)
    port.fused.data = port.fused.data.roll(16, 1)
    assert "nothing equal to fused" in parting(reference, lambda: port(X)).hint


def test_dropout_that_only_one_run_applies_is_called_that():
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.1), nn.Tanh()).bfloat16()
    evaluated = copy.deepcopy(model).eval()
    assert "training mode" in parting(lambda: evaluated(X), lambda: model(X)).hint


@pytest.mark.parametrize("kept", ["a float32 copy", "a number near 1"])
def test_what_a_port_keeps_in_float32_is_not_rounded(kept):
    weight, scale = torch.randn(16, 16), torch.tensor(0.999)
    given, wide = X.float(), weight.T.contiguous()
    half = wide.bfloat16()
    if kept == "a float32 copy":
        found = parting(lambda: given @ weight @ weight, lambda: (X @ half.T).float() @ wide.T)
    else:
        found = parting(lambda: given @ weight * scale, lambda: (X @ half.T).float() * 0.999)
    assert found.verdict == "rounding"
