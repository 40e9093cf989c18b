"""A program's optimizer steps and its saves, watched in this process."""

import io
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest

from pytest_gpudet._command.compared import describe
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.training import OptimizerStep, Parameters
from pytest_gpudet._program import training
from pytest_gpudet._program.ending import LastStep
from pytest_gpudet._report import differences
from pytest_gpudet._values.difference import compare
from pytest_gpudet._values.run import Run
from pytest_gpudet._values.training.replicas import Drift, Replicas


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def watched(function, *arguments, last=None):
    run = Run(0, everything=True)
    run.steps.last = last
    with training.watching(run), suppress(LastStep):
        function(*arguments)
        registry.each("wait for", lambda library: library.synchronize(()))
    return run


def names(run):
    return list(map(str, run.values()))


def test_a_failure_leads_with_the_first_step_and_its_parameters(torch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))

    def train(odd_step):
        torch.manual_seed(0)
        wrapper = torch.nn.DataParallel(Net())
        optimizer = torch.optim.SGD(wrapper.parameters(), 0.1)
        for step in range(1, 13):
            wrapper.module.layers[1].bias.grad = torch.ones(1) * (1 + (step == odd_step))
            optimizer.step()

    a, same, b = (watched(train, each).values() for each in (0, 0, 9))
    assert describe(a, {}) == "the 4 parameters of Net, at each of 12 steps"
    assert not compare(a, same).first
    [line] = differences.describe(compare(a, b)).splitlines()
    assert line.startswith(f"  The first difference is after optimizer step 9 ({__file__}:")
    assert line.endswith("in 1 of the 4 parameters of Net: layers.1.bias")


def test_each_call_of_step_counts_once(torch):
    class Subclass(torch.optim.SGD):
        def step(self):
            super().step()

    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__([torch.zeros(1)], {})
            self.inner = inner

        def step(self):
            self.inner.step()

    def train():
        model, free = torch.nn.Linear(2, 1), torch.ones(3, requires_grad=True)
        torch.optim.SGD([free])  # now the base class has hooks too
        Subclass(model.parameters()).step()
        Wrapper(torch.optim.SGD(model.parameters())).step()

        def closure():
            (loss := free.square().sum()).backward()
            return loss

        lbfgs = torch.optim.LBFGS([free], max_iter=3)
        with pytest.raises(ZeroDivisionError):
            lbfgs.step(lambda: 1 / 0)
        lbfgs.step(closure)
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters())
        scaler.scale(model(torch.full((2,), torch.inf)).sum()).backward()
        scaler.step(optimizer)  # it skips the step

    run = watched(train)
    assert run.steps.count == 3
    assert [leaf.data.parameters.names for leaf in run.values().values()] == [
        ("weight", "bias"),
        ("weight", "bias", "parameter 2"),
        ("parameter 0",),
    ]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_step_is_seen(torch):
    def train():
        model = torch.nn.Linear(2, 1)
        step = torch.compile(torch.optim.SGD(model.parameters()).step, backend="eager")
        for _ in range(3):
            model(torch.ones(2)).backward()
            step()

    assert len({leaf.digest for leaf in watched(train).values().values()}) == 3


def test_the_last_step_ends_a_program_that_catches_everything(torch):
    optimizer, turns = torch.optim.SGD([torch.ones(1)]), []

    def train():
        while len(turns) < 100:
            try:
                turns.append(optimizer.step())
            except BaseException:
                turns.append("caught")

    before = sys.gettrace()
    assert names(watched(train, last=2)) == ["optimizer step 1", "optimizer step 2"]
    assert turns == [None, "caught"]
    assert sys.gettrace() is before


def test_digests_that_are_on_a_device_are_fetched_in_batches():
    steps, fetched = Run(0).steps, []
    step = OptimizerStep(Parameters("", ("w",)), [lambda: fetched.append(1) or "digest"], "")
    for steps.count in range(1, 41):
        steps.add(step, None)
    assert len(fetched) == 32
    assert len(steps.values()) == len(fetched) == 40


@pytest.mark.parametrize("how", ["eager", "jit", "scan"])
def test_optax(how):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")

    def step(parameters, change):
        return optax.apply_updates(parameters, {"b": change, "none": None, "w": np.ones(2)}), None

    def train(changes):
        parameters = {"b": jax.numpy.zeros(()), "none": None, "w": jax.numpy.zeros(2, "bfloat16")}
        if how == "scan":
            jax.lax.scan(lambda *given: step(*given), parameters, np.array(changes))
        function = jax.jit(lambda *given: step(*given)) if how == "jit" else step
        for change in () if how == "scan" else changes:
            parameters, _ = function(parameters, change)

    a, b = (watched(train, [1.0, second, 1.0]) for second in (1.0, 2.0))
    [first] = compare(a.values(), b.values()).first
    assert (a.steps.count, str(first.key), first.parameters) == (3, "optimizer step 2", ("b",))
    assert len(watched(train, [1.0] * 50, last=2).values()) == 2


def test_what_is_saved_is_named_by_what_is_steady_in_its_file(tmp_path):
    def save():
        x = np.arange(3.0)
        np.save(tmp_path / "run7.npy", x)
        np.savez(tmp_path / f"model-{2026_12_29}.npz", x, w=x + 1)
        np.savetxt(tmp_path / ("zqx" + "jv_k.txt"), x)
        with open(tmp_path / "weights", "wb") as file:
            np.savez_compressed(file, w=x)
        np.save(io.BytesIO(), x)

    assert names(watched(save)) == [
        *("run7.npy", "model-*.npz['arr_0']", "model-*.npz['w']", "*.txt", "weights['w']"),
        "numpy.save",
    ]


def test_checkpoints_pair_by_their_step(torch, tmp_path):
    save_file = pytest.importorskip("safetensors.torch").save_file

    def train():
        optimizer = torch.optim.SGD([w := torch.ones(1)])
        save_file({"w": w}, tmp_path / "first.safetensors")
        optimizer.step()
        torch.save({"w": w, "note": "text"}, tmp_path / "last.pt")

    expected = ["optimizer step 1", "first.safetensors['w']", "last.pt (step 1)['w']"]
    assert names(watched(train)) == expected


def test_the_order_in_which_threads_save_is_no_result(tmp_path):
    def save(numbers):
        for number in numbers:
            arguments = tmp_path / f"part-{number}.npy", np.full(2, number)
            (thread := threading.Thread(target=np.save, args=arguments)).start()
            thread.join()

    a, b, c = (watched(save, each).values() for each in ([1, 2], [2, 1], [1, 3]))
    assert not compare(a, b).first
    assert compare(a, c).first


def test_replicas_pair_by_their_own_steps_and_within_their_group():
    replicas = Replicas()

    def hear(rank, step, shared, own):
        group = (0, 1) if rank < 2 else (2, 3)
        replicas.check(rank, step, Parameters("Net", ("w", "own"), (group, ())), [shared, own])

    for rank, step in enumerate([2, 1, 1, 1]):  # rank 0 has a further optimizer
        hear(rank, step, bytes([rank // 2]), bytes([rank]))
    assert replicas.drift is None
    hear(3, 2, b"a", b"")
    hear(2, 2, b"b", b"")
    assert replicas.drift == Drift(2, (2, 3), "Net", ("w",), 1)


def test_a_timestamp_does_not_make_a_cure_look_overridden(project):
    pytest.importorskip("torch")
    project.write("""
        import time, torch
        torch.manual_seed(0)
        start, weight = time.time(), torch.randn(500, 8, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        pooled = torch.zeros(4, 8).index_add(0, torch.arange(500) % 4, weight)
        pooled.square().sum().backward()
        optimizer.step()
    """, "train.py")  # fmt: skip
    project.shell("gpudet --seed=1 --shake=atomics train.py").expect(
        1, "torch.use_deterministic_algorithms(True) cures it"
    )
