"""A set's order is followed into PyTorch's ops, and out of a callback."""

import pytest

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis.locate import traced
from pytest_gpudet._runs.scope import trial_scope
from pytest_gpudet._tracing.divergence import Divergence
from tests.tracing.test_origins import marks

torch = pytest.importorskip("torch")


# Sets that give their items in a chosen order, so that nothing is left to luck. They have no file,
# and so are not traced.
ARRANGED = "lambda x: type('Set', (set,), {{'__iter__': staticmethod(x[::{}].__iter__)}})(x)"


def concatenated(model, arrange):
    unique = arrange(list(model.parameters()))
    return torch.cat([each.flatten() for each in unique])  # concatenated


def initialized(model, arrange):
    layers = arrange([model[0], model[2]])
    for layer in layers:  # initialized
        torch.nn.init.normal_(layer.weight)
    return model(torch.ones(8))


def written_by_a_hook(model, arrange):
    names = arrange(["0", "2"])

    def hook(module, inputs):
        for turn, name in enumerate(names):  # written_by_a_hook
            if turn == 0:
                module.get_submodule(name).weight.data.zero_()

    model.register_forward_pre_hook(hook)
    return model(torch.ones(8))


def flags_set_by_a_hook(model, arrange):
    names = arrange(["1", "3"])

    def hook(module, inputs):
        for turn, name in enumerate(names):  # flags_set_by_a_hook
            module.get_submodule(name).negative_slope = turn / 10

    model.register_forward_pre_hook(hook)
    return model(torch.ones(8))


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        (concatenated, "address"),
        (initialized, "address"),
        (written_by_a_hook, "set"),
        (flags_set_by_a_hook, "set"),
    ],
)
def test_the_line_that_iterates_is_to_blame(case, kind):
    def trace(step):
        arrange = eval(ARRANGED.format(step))
        torch.manual_seed(0)
        layers = ((torch.nn.Linear(8, 8), torch.nn.LeakyReLU()) for _ in range(2))
        model = torch.nn.Sequential(*(each for pair in layers for each in pair))
        with trial_scope(traced(Conditions(0))) as (trial, _):
            case(model, arrange)
        return trial.observed.trace

    [found] = Divergence(trace(1), trace(-1), same_hash_seed=True).suspects()
    assert case.__name__ in marks(found.place.where)
    assert found.kind == kind
