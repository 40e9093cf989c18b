"""A resumed program that has no optimizer of PyTorch's, against an uninterrupted one."""

import pickle

import numpy as np
import pytest

from pytest_gpudet._comparing.comparison import parting_of
from pytest_gpudet._report.parting import describe
from tests.comparing.support import graph_of

DATA = np.random.default_rng(1).normal(size=(100, 6))


def start():
    return {"weights": np.zeros(6), "momentum": np.zeros(6), "rng": np.random.default_rng(0)}


def train(steps, weights, momentum, rng):
    for _ in range(steps):
        x = DATA[rng.integers(100, size=8)]
        gradient = x.T @ (x @ weights - 1) / 8
        momentum = 0.9 * momentum + gradient
        weights = weights - 0.05 * momentum
    return {"weights": weights, "momentum": momentum, "rng": rng}


def compared(forgets=None, steps=20, swaps=False):
    saved = pickle.dumps(train(10, **start()))

    def resumed():
        state = pickle.loads(saved)
        if forgets:
            state[forgets] = start()[forgets]
        return train(steps, **state)["weights"]

    graphs = [graph_of(each) for each in (resumed, lambda: train(30, **start())["weights"])]
    found = parting_of(*reversed(graphs) if swaps else graphs, is_training=True)
    print(describe(found))
    return found


@pytest.mark.parametrize("swaps", [False, True])
def test_a_whole_resume_gives_the_same_bits(swaps):
    found = compared(swaps=swaps)
    assert found.verdict == "same"
    assert "The resumed run joins the other at step 10." in found.remarks


def test_a_resumed_run_that_ends_early_is_compared_as_far_as_it_goes():
    assert compared(steps=5).verdict == "same"
    assert compared("momentum", steps=5).verdict == "differs"


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("name", ["weights", "momentum"])
def test_an_array_that_was_not_restored_is_named(name, swaps):
    found = compared(name, swaps=swaps)
    assert (found.verdict, found.step) == ("differs", None)
    assert found.why.startswith(f"its input `{name}` ")
    assert found.why.endswith("not restored")


def test_a_generator_that_was_not_restored_is_named():
    found = compared("rng")
    assert found.place.op == "numpy.random.Generator.integers"
    assert found.why.endswith("a generator was not restored")


PROGRAM = """
    import pickle, sys, numpy as np
    def gradient(x, weights):
        error = x @ weights - 1
        return x.T @ error / 8
    weights, first = np.zeros(6), 0
    if sys.argv[1] == "resume":
        weights, first = pickle.load(open("saved.pkl", "rb")), 10
    initial = weights.copy()
    for step in range(first, 30):
        x = np.random.default_rng(step).normal(size=(8, 6))
        weights = weights - 0.05 * gradient(x, weights)
        if step == 9:
            pickle.dump(weights, open("saved.pkl", "wb"))
"""


def test_what_a_program_held_before_the_resume_or_in_its_first_turns_is_no_result(project):
    project.write(PROGRAM, "train.py")
    project.shell("gpudet --trace=whole train.py start").expect(0)
    result = project.shell("gpudet --against=whole train.py resume")
    result.expect(0, "the same bits", "joins the other at step 10")
