"""A resumed run against an uninterrupted one, as two traces and within one function."""

import io
from dataclasses import replace

import pytest

from pytest_gpudet._comparing.comparison import parting_of
from pytest_gpudet._report.parting import describe
from tests.comparing.support import graph_of, parting

torch = pytest.importorskip("torch")
nn = torch.nn
DATA = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))


class Job:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 4))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 0.9**n)
        self.row = self.count = 0

    def train(self, steps):
        for _ in range(steps):
            x = DATA[self.row : self.row + 5]
            self.row, self.count = self.row + 5, self.count + 1
            self.optimizer.zero_grad()
            ((self.model(x) - x).square().mean() * (self.count / 10)).backward()
            self.optimizer.step()
            self.schedule.step()
        return self.model.state_dict()

    def saved(self):
        parts = [each.state_dict() for each in (self.model, self.optimizer, self.schedule)]
        torch.save([*parts, torch.get_rng_state(), self.row, self.count], file := io.BytesIO())
        return file.getvalue()

    def load(self, saved, forgets):
        weights, state, schedule, draws, row, count = torch.load(io.BytesIO(saved))
        if forgets != "the weights":
            self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(
            {**state, "state": {}} if forgets == "the optimizer's state" else state
        )
        if forgets != "the schedule":
            self.schedule.load_state_dict(schedule)
        if forgets != "a generator":
            torch.set_rng_state(draws)
        self.row = 0 if forgets == "the data's order" else row
        self.count = 0 if forgets == "a counter" else count
        return self


def halfway():
    (job := Job()).train(4)
    return job.saved()


def as_traces(forgets):
    saved = halfway()
    whole = graph_of(lambda: Job().train(7))
    resumed = graph_of(lambda: Job().load(saved, forgets).train(3))
    found = parting_of(replace(resumed, outputs=[]), replace(whole, outputs=[]), is_training=True)
    print(describe(found))
    return found


def in_one_function(forgets):
    return parting(
        lambda: Job().train(7), lambda: (s := halfway()) and Job().load(s, forgets).train(3)
    )


THINGS = [
    "the weights",
    "the optimizer's state",
    "the schedule",
    "a generator",
    "the data's order",
    "a counter",
]


@pytest.mark.parametrize("compare", [as_traces, in_one_function])
def test_a_whole_resume_gives_the_same_bits(compare):
    assert compare(None).verdict == "same"


@pytest.mark.parametrize("compare", [as_traces, in_one_function])
@pytest.mark.parametrize("thing", THINGS)
def test_what_was_not_restored_is_named(compare, thing):
    found = compare(thing)
    assert (found.verdict, found.step) == ("differs", 5 if thing == "the schedule" else 4)
    assert found.why.rpartition(": ")[2] in (
        f"{thing} was not restored",
        f"{thing} were not restored",
    )


def test_an_empty_state_is_told_by_its_name():
    found = as_traces("the optimizer's state")
    assert found.why.startswith(
        "its input `exp_avg` is all zeros here, and had a root mean square of "
    )
    assert (found.place.phase, found.on) == ("optimizer", "0.weight")


def test_a_run_that_takes_fewer_steps_is_no_resume():
    graphs = [replace(graph_of(lambda n=n: Job().train(n)), outputs=[]) for n in (3, 5)]
    found = parting_of(*graphs, is_training=True)
    assert (found.verdict, found.why) == (
        "differs",
        "this run took 3 optimizer steps, and the other 5",
    )
    assert (
        parting_of(replace(graphs[0], ending="stopped"), graphs[1], is_training=True).verdict
        == "same"
    )


def test_batches_that_start_over_are_not_paired_with_the_first_steps():
    def train(steps, weights=None):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        if weights:
            model.load_state_dict(weights)
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randint(20, (16,))).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    weights = train(4)
    graphs = (graph_of(each) for each in (lambda: train(3, weights), lambda: train(7)))
    found = parting_of(*graphs, is_training=True)
    assert found.step == 4
    assert found.why.endswith("a generator and the data's order were not restored")
    assert "weight" not in found.why


@pytest.mark.parametrize(("steps", "verdict"), [(2, "same"), (4, "undecided")])
def test_a_resume_that_ends_at_another_step(steps, verdict):
    saved = halfway()
    resumed = replace(graph_of(lambda: Job().load(saved, None).train(steps)), outputs=[])
    whole = replace(graph_of(lambda: Job().train(7)), outputs=[])
    found = parting_of(resumed, whole, is_training=True)
    assert found.verdict == parting_of(whole, resumed, is_training=True).verdict == verdict
    assert f"resumed run ends after {4 + steps} steps in all" in describe(found)
    cut = replace(resumed, ending="stopped")
    assert parting_of(cut, whole, is_training=True).verdict == "same"


SCRIPT = """
    import sys, torch
    x = torch.randn(8, 4)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    optimizer, start = torch.optim.SGD(model.parameters(), 0.1), 0
    if resume := sys.argv[1:]:
        saved, start = torch.load("half.pt"), 2
        model.load_state_dict({k: x for k, x in saved.items() if resume[0] not in k}, strict=False)
    for step in range(start, 4):
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
        torch.save(model.state_dict(), f"{step}.pt")
        if step == 1:
            torch.save(model.state_dict(), "half.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize("end", ["", 'torch.save(model.state_dict(), "last.pt"); del model'])
def test_running_statistics_that_a_resume_does_not_load(project, end):
    project.write(SCRIPT + f"    {end}", "train.py")
    project.shell("gpudet --trace=whole train.py").expect(0)
    project.shell("gpudet --against=whole train.py nothing").expect(0, "the same bits")
    project.shell("gpudet --against=whole train.py running").expect(1, "`running_")
