"""Further calls leave the user's tensors as one call of each function would."""

import copy

import pytest

from tests.comparing.support import both_ways, mark, parting

torch = pytest.importorskip("torch")
nn = torch.nn
X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def test_a_model_that_each_function_casts_ends_in_the_second_dtype():
    model, x = nn.Linear(4, 4).bfloat16(), X.bfloat16()
    found = parting(lambda: model.float()(x.float()), lambda: model.bfloat16()(x))
    assert (found.verdict, model.weight.dtype) == ("rounding", torch.bfloat16)


def test_running_statistics_are_updated_once():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    twin, expected = copy.deepcopy(model), copy.deepcopy(model)
    expected(X)
    found = parting(lambda: model(X).tanh(), lambda: (twin(X) * 2.1).sigmoid() * 2 - 1)
    assert found.verdict == "differs"
    for each in model, twin:
        torch.testing.assert_close(each.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_gradients_that_a_further_call_adds_to_are_put_back():
    model = nn.Linear(4, 4)
    twin = copy.deepcopy(model)

    def gradient(layer, activation):
        activation(layer(X)).sum().backward()
        return layer.weight.grad.clone()

    expected = gradient(copy.deepcopy(model), torch.tanh)
    found = parting(lambda: gradient(model, torch.tanh), lambda: gradient(twin, torch.sin))
    assert found.verdict == "differs"
    assert torch.equal(model.weight.grad, expected)


def test_a_function_that_undoes_its_own_write_is_called_again():
    weight = torch.ones(4, 4)

    def layers(x, scale):
        weight.add_(1)
        hidden = (x @ weight).tanh()
        weight.sub_(1)
        return (hidden * 0.9 if scale else hidden).sin()  # scale

    found = parting(lambda: layers(X, True), lambda: torch.cat([layers(x, 0) for x in X.split(4)]))
    assert (mark(found), found.is_confirmed) == ("scale", True)
    assert (weight == 1).all()


def test_gradients_are_put_back_after_an_experiment_on_the_forward_pass():
    model = nn.Linear(4, 4)
    twin = copy.deepcopy(model)

    def old(x):
        scaled = x * 2
        return (scaled + 1) * x

    def new(x):
        square = x * x
        scaled = square * 2.1
        return scaled + x

    def output(layer, activation):
        y = activation(layer(X))
        y.sum().backward()
        return y

    output(expected := copy.deepcopy(model), new)
    assert parting(lambda: output(model, old), lambda: output(twin, new)).verdict == "differs"
    assert torch.equal(twin.weight.grad, expected.weight.grad)


def test_weights_that_one_function_casts_and_the_other_is_given_hide_no_change():
    def layer():
        torch.manual_seed(0)
        return nn.Linear(4, 4).bfloat16()

    given, x = layer(), X.bfloat16()

    def sigmoid_of_given():
        return (given(x) * 2.004).sigmoid() * 2 - 1

    for found in both_ways(lambda: layer()(x).tanh(), sigmoid_of_given):
        assert found.verdict == "differs"
        assert found.exact_distance < 0.002
