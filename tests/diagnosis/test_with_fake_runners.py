"""The experiments' logic, on runners that compute a result from the conditions."""

import itertools
import random

import pytest

from pytest_gpudet._diagnosis.inquiry import Inquiry
from pytest_gpudet._diagnosis.lab import Lab, Subject, follows
from pytest_gpudet._diagnosis.precedents import Precedent
from pytest_gpudet._diagnosis.procedure import diagnose
from pytest_gpudet._diagnosis.subsets import smallest
from pytest_gpudet._libraries.cuda import driver
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._runs.noise import NoiseFilter
from pytest_gpudet._runs.repeats import repeat
from pytest_gpudet._runs.reruns import rerun
from pytest_gpudet._runs.schedule import Schedule
from pytest_gpudet._runs.trials import Halt, Trial
from pytest_gpudet._values.recorder import Recorder


def cause_of(result, processes=0, *, can_spawn=True):
    """`result(conditions, process, run)`: `process` is a number, and `run` counts within it."""
    numbers = itertools.count()

    def runner(process=None):
        number, runs = next(numbers), itertools.count()

        def run(conditions, reference=None, *, last=False):
            recorder = Recorder()
            recorder.add("x", result(conditions, number, next(runs)), [])
            sites = {x: {f"{x}.py:1": Place(f"{x}.py:1")} for x in ("entropy", "clock")} | {
                "threads": {}
            }
            return Trial(conditions, recorder.values, process=process, sites=sites)

        return run

    def fresh(process, runs, reference=None):
        if not can_spawn:
            raise Halt("no fresh processes")
        return list(map(runner(process), runs))

    run, schedule = runner(), Schedule(repeats=600, processes=processes)
    findings = repeat(run, fresh, schedule, 0)
    assert findings.failed
    findings = rerun(run, schedule, findings, 60)
    return diagnose(run, fresh, Subject(schedule, ["a", "b"], 1, 300), findings).cause


@pytest.mark.parametrize("seed", range(8))
def test_a_rare_fault_is_not_cured_by_a_change_that_it_ignores(seed):
    chance = random.Random(seed)
    assert cause_of(lambda *_: chance.random() < 0.02) == "nondeterministic"


@pytest.mark.parametrize("seed", range(8))
def test_a_rare_fault_is_cured_by_the_change_that_it_follows(seed):
    chance = random.Random(seed)
    assert (
        cause_of(lambda c, *_: c.entropy is None and chance.random() < 0.02) == "unseeded-entropy"
    )


@pytest.mark.parametrize("period", [2, 3, 4, 7])
def test_a_cycle_is_hidden_state_and_not_whatever_was_being_varied(period):
    assert cause_of(lambda conditions, process, run: run % period) == "hidden-state"


@pytest.mark.parametrize(
    ("results", "events"), [("aaaa", 0), ("abaa", 1), ("abab", 2), ("abca", 2), ("abcd", 3)]
)
def test_a_sample_counts_the_fewest_odd_runs_that_explain_it(results, events):
    remaining = iter(results)

    def run(conditions, reference=None):
        recorder = Recorder()
        recorder.add("x", next(remaining, results[-1]), [])
        return Trial(conditions, recorder.values)

    schedule = Schedule(repeats=1)
    findings = repeat(lambda conditions, *_, **__: Trial(conditions), None, schedule, 0)
    lab = Lab(run, None, Subject(schedule, [], 1, 300), findings)
    assert lab.sample(schedule.conditions(0, 0), 4, events=9).events == events


def test_an_odd_first_run_that_a_fresh_process_repeats_needs_no_long_control():
    here = []

    def result(conditions, process, run):
        here.extend([run] * (process == 0))
        return run == 0

    assert cause_of(result) == "first-run"
    assert len(here) < 60 + 50  # the reruns, and then the experiments


@pytest.mark.parametrize("seed", range(8))
def test_a_rare_fault_that_hits_the_first_run_still_gets_its_cause(seed):
    def result(conditions, process, run):
        is_odd = (process, run) == (0, 0) or run % 17 == 9 + seed
        return conditions.entropy is None and is_odd

    assert cause_of(result) == "unseeded-entropy"


def test_a_state_that_settles_is_not_taken_for_a_cure():
    assert cause_of(lambda conditions, process, run: min(run, 120)) == "hidden-state"


@pytest.mark.parametrize("seed", range(40))
def test_a_choice_between_two_kernels_is_not_hash_order(seed):
    def result(conditions, process, run):
        return random.Random(f"{seed} {process}").random() < 0.5

    assert cause_of(result, processes=12) == "process-dependent"


def test_rounding_is_no_unordered_sum_while_other_experiments_are_missing():
    chance = random.Random(0)

    def result(conditions, process, run):
        return 0.1 + chance.random() * 1e-15

    assert cause_of(result) == "unordered-sum"
    assert cause_of(result, can_spawn=False) == "nondeterministic"


def test_follows_needs_each_option_to_hold():
    assert follows(lambda option: option > 1, [0, 1, 2], 5) == (0, 2)
    assert follows(lambda option: 0, [0, 1, 2], 5) is None
    turns = itertools.cycle([0, 1])
    assert follows(lambda option: next(turns), [0, 1], 5) is None


@pytest.mark.parametrize("needed", [{0}, {999}, {412}, {3, 900}, {10, 11, 500}])
def test_bisection_finds_just_the_tests_that_are_needed(needed):
    tries = []

    def shows(tests):
        tries.append(tests)
        return needed <= set(tests)

    assert smallest(tuple(range(1000)), shows) == tuple(sorted(needed))
    assert len(needed) > 1 or len(tries) <= 11


def inquire(result, most_runs=None, **asked):
    """Take a failure through a whole inquiry. Returns its findings, diagnosis and stages."""
    runs, stages = itertools.count(), []

    def run(conditions, reference=None, *, last=False):
        if (number := next(runs)) == most_runs:
            raise KeyboardInterrupt
        (recorder := Recorder()).add("x", result(conditions, number), [])
        sites = {"entropy": {"a.py:1": Place("a.py:1")}, "clock": {}, "threads": {}}
        return Trial(conditions, recorder.values, sites=sites)

    def fresh(process, runs, reference=None):
        raise Halt("no fresh processes")

    schedule = Schedule(repeats=2)
    inquiry = Inquiry(
        Subject(schedule, [], 1, 300), begin_stage=lambda name, _: stages.append(name), **asked
    )
    return *inquiry(NoiseFilter(run, fresh), repeat(run, fresh, schedule, 0)), stages


def unseeded(conditions, run):
    if conditions.entropy is None:
        return run
    return -conditions.entropy - len(conditions.instruments.perturbed_lines) / 2


def test_an_inquiry_reruns_and_then_experiments_and_a_like_failure_needs_neither():
    findings, diagnosis, stages = inquire(unseeded)
    assert (diagnosis.cause, diagnosis.culprit) == ("unseeded-entropy", "a.py:1")
    assert findings.same_seed.failures == findings.same_seed.runs > 0
    assert stages == ["rerun", "experiment"]

    findings, diagnosis, stages = inquire(unseeded, precedents=[Precedent("first", diagnosis)])
    assert (diagnosis.like, findings.same_seed, stages) == ("first", None, ["experiment"])


def test_a_fault_that_shows_in_every_run_gets_few_runs_and_both_controls(monkeypatch):
    monkeypatch.setattr(driver, "has_started", lambda: False)  # an earlier test may have used a GPU
    made = []

    def result(conditions, run):
        made.append(conditions.entropy is not None)
        return unseeded(conditions, run)

    assert inquire(result)[1].cause == "unseeded-entropy"
    assert len(made) <= 25
    stretches = [len(list(runs)) for _, runs in itertools.groupby(made)]
    assert min(stretches[:2]) >= 7  # the control, and then the cure
    assert stretches[2] >= 2  # the control again


def test_an_inquiry_that_only_reruns_makes_as_many_as_it_is_asked():
    findings, diagnosis, stages = inquire(unseeded, reruns=10, diagnose=False)
    assert findings.same_seed.runs + findings.other_seeds.runs == 10
    assert (diagnosis.cause, stages) == ("nondeterministic", ["rerun"])


def test_a_test_that_always_fails_gets_few_runs_and_processes():
    made = []

    def run(conditions, reference=None, *, last=False):
        made.append("run")
        return Trial(conditions, error="AssertionError")

    def fresh(process, runs, reference=None):
        made.append(process.hash_seed)
        return [Trial(each, error="AssertionError", process=process) for each in runs]

    schedule = Schedule()
    inquiry = Inquiry(Subject(schedule, ["earlier"], 1, 300))
    findings, diagnosis = inquiry(NoiseFilter(run, fresh), repeat(run, fresh, schedule, 0))
    assert (diagnosis.cause, findings.other_seeds.seeds) == ("always-fails", 30)
    hash_seeds = [each for each in made if each != "run"]
    assert len(hash_seeds) == len(set(hash_seeds)) == 5
    assert made.count("run") <= 80


@pytest.mark.parametrize("most_runs", [3, 15])
def test_ctrl_c_ends_an_inquiry_and_keeps_the_failure(most_runs):
    findings, diagnosis, _ = inquire(unseeded, most_runs)
    assert findings.failed
    assert findings.interrupted or diagnosis.interrupted
    assert diagnosis.cause == "nondeterministic"
