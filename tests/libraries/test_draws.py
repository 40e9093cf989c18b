"""Threads that share a global generator are seen to, and can be given streams of their own."""

import importlib
import threading

import pytest

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._conditions.draws import BESIDE_THREAD, IN_THREAD
from pytest_gpudet._runs.scope import trial_scope

DRAWS = {
    "random": lambda module: module.uniform(0, 1) + module.random(),
    "numpy.random": lambda module: module.rand(2).sum(),
    "torch": lambda module: module.rand(2).sum().item(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_order_of_two_threads_matters_only_while_they_share_a_stream(name):
    pytest.importorskip(name)
    module, draw = importlib.import_module(name), DRAWS[name]

    def run(thread_streams, *, thread_is_first):
        drawn, turn, done = {}, threading.Event(), threading.Event()

        def work():
            turn.wait()
            drawn["thread"] = draw(module)
            done.wait()

        with trial_scope(Conditions(1, thread_streams=thread_streams)) as (trial, _):
            (thread := threading.Thread(target=work)).start()
            while thread_is_first and not drawn:
                turn.set()
            drawn["main"] = draw(module)
            turn.set(), done.set(), thread.join()
        return drawn, {kind for kind, places in trial.sites.items() if places}

    first, second = (run(False, thread_is_first=each) for each in (True, False))
    assert first[0] != second[0]
    assert first[0] == run(None, thread_is_first=True)[0]
    assert first[1] == {IN_THREAD + name, BESIDE_THREAD + name}
    assert run(True, thread_is_first=True) == run(True, thread_is_first=False)
