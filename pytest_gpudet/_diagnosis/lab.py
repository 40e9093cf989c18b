"""What every experiment works with: the two runners, and a control in each."""

import inspect
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Probe, Recipe, Source, from_runs
from pytest_gpudet._diagnosis.evidence import Evidence
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.rates import runs_to_see
from pytest_gpudet._runs.schedule import FILLS, Schedule
from pytest_gpudet._runs.trials import FreshRunner, Halt, Process, Runner, Trial

_Option = TypeVar("_Option")
_Result = TypeVar("_Result")
_FEW, _SOME, _MANY, _MOST = 12, 60, 1000, 5000  # runs
_PLAIN = 6  # runs that settle a sample, if all of them differ or all give the expected result
_EVENTS = 3  # enough for a lower bound on a rate


class Subject(NamedTuple):
    """What the experiments know of the test, apart from the results of its runs."""

    schedule: Schedule
    history: Sequence[str]  # the tests that this process ran before
    hash_seed: int  # for fresh processes, wherever it is not the thing being varied
    budget: float
    modules: Sequence[str] = ()  # the other test modules that this process imported
    base_seed_consumers: Sequence[str] = ()  # what drew numbers for the test from the base seed
    fixtures: Mapping[str, object] = {}  # the values of its shared fixtures
    has_ops: bool = False  # a library is loaded that shows us its ops
    crash: str = ""  # the line at which it raised, and the message
    is_plain_bug: bool = False  # the two sides of its check compute different things
    is_rounding: bool = False  # the two sides differ only by rounding
    has_more_tests: bool = True  # the session has other tests, which may fail alike
    extract: Path | None = None  # the folder for a script that reproduces each op that varies
    extend_time: Callable[[], object] = lambda: None  # frees the time reserved for locating
    expect: Callable[[Sequence[Process]], object] = lambda processes: None  # see `Lab.expect`


class Conclusion(NamedTuple):
    """What an experiment returns when it has shown its cause."""

    cause: Cause
    evidence: Sequence[Evidence]
    locate: Callable[[], Sequence[Source]] = list  # takes further runs, if the budget allows
    recipe: Recipe | None = None
    earlier_test: str | None = None
    steady: Conditions | None = None  # conditions under which the fault does not show
    probe: Probe | None = None


Experiment = Callable[["Lab"], Conclusion | None]


@dataclass
class Sample:
    """Runs under one set of conditions."""

    first: Trial
    runs: int = 1
    changes: int = 0  # how often a result differed from the one before
    other: Trial | None = None  # the first run that differed from `first`
    results: int = 1  # how many different ones there were

    @property
    def events(self) -> int:
        """Return the fewest odd runs that would explain the sample. One makes two changes."""
        return max(math.ceil(self.changes / 2), self.results - 1)

    @property
    def always_varies(self) -> bool:
        """Whether each of several runs gave a different result."""
        return self.results == self.runs >= _PLAIN

    @property
    def is_by_chance(self) -> bool:
        """Whether the result changed between some runs, but not between all."""
        return bool(self.changes) and not self.always_varies

    @property
    def counts(self) -> dict[str, int]:
        """The counts with which the evidence describes a control."""
        return {"changes": self.changes, "control": self.runs}


def once(method: Callable[["Lab"], _Result]) -> Callable[["Lab"], _Result]:
    """Cache a method that runs the test, so that later calls give the first one's result."""

    @wraps(method)
    def call(lab: "Lab") -> _Result:
        if method not in lab.known:
            lab.known[method] = method(lab)
        result: _Result = lab.known[method]
        return result

    return call


class Lab:
    """The two runners, and all that the experiments have learned from them so far."""

    def __init__(self, run: Runner, fresh: FreshRunner, subject: Subject, findings: Findings):
        self._run, self.subject, self.findings = run, subject, findings
        self.now = time.time()  # the time at which simulated clocks start
        self.hidden_by: set[str] = set()  # what has run ops that we could not see
        self.varies = findings.varies  # two runs at one seed have differed
        self.halted: str | None = None  # why some experiment could not be made
        self.remarks: list[Evidence] = []  # evidence from experiments that found no cause
        self.cleared: list[Cause | None] = []  # causes that such experiments tested here
        self.known: dict[object, Any] = {}
        self._fresh = fresh
        self._no_fresh: Halt | None = None
        self.forks = True  # its fresh processes share a parent, which has imported the libraries
        self._first_trials: dict[str, Trial] = {}
        self.processes_differ: tuple[Trial, Trial] | None = None
        """The first runs of two identical fresh processes, if those have differed."""

    def run(self, conditions: Conditions, reference: Trial | None = None, **_: bool) -> Trial:
        """Make one run in this process, and keep the shared fixtures for further runs."""
        trial = self._run(conditions, reference)
        self.hidden_by |= trial.observed.hidden_by if trial.observed else set()
        return trial

    def freezing(self, ops: frozenset[object]) -> "Lab":
        """Return a new lab, in whose every run these ops are frozen."""

        def run(conditions: Conditions, reference: Trial | None = None, **_: bool) -> Trial:
            return self._run(conditions.using(frozen_ops=ops), reference)

        return Lab(run, self._fresh, self.subject, self.findings)

    def begin_locating(self) -> None:
        self.subject.extend_time()
        self._no_fresh = None

    def while_there_is_time(self, found: Iterable[_Result], most: int) -> Iterator[_Result]:
        """Yield what a search finds before the budget ends it."""
        try:
            yield from islice(found, most)
        except Halt as halt:
            self.halted = self.halted or str(halt)

    def afford(self, runs: int, least: int = 6) -> int:
        """Reduce a number of runs for a slow test, so that no step uses much of the budget."""
        return max(least, min(runs, int(self.subject.budget / 20 / self.findings.seconds)))

    def sample(
        self,
        conditions: Conditions,
        most: int,
        *,
        events: int = 1,
        is_expected: Callable[[Trial], bool] = lambda trial: False,
    ) -> Sample:
        """Run until the result has changed on `events` occasions, or `most` times.

        A few runs are enough if they all differ, or if they all give one expected result.
        """
        sample = Sample(self.run(conditions))
        seen = {previous := sample.first.result}
        fewest = _FEW if events > 1 else 0
        while sample.runs < most and (sample.events < events or sample.runs < fewest):
            is_steady = len(seen) == 1 and sample.runs == _PLAIN
            if sample.always_varies or (is_steady and is_expected(sample.first)):
                break
            trial = self.run(conditions, sample.first)
            if sample.runs == 1:  # That comparison may have dropped a timing from the first run.
                seen = {previous := sample.first.result}
            sample.runs += 1
            if trial.result != previous:
                sample.changes += 1
                sample.other = sample.other or trial
            seen.add(previous := trial.result)
            sample.results = len(seen)
        return sample

    @once
    def control(self) -> Sample:
        """Run in this process with nothing changed from the failing run, or else the first."""
        findings, same = self.findings, self.findings.same_seed
        rare = findings.last.process is None and same is not None and same.failures < same.runs / 4
        samples = []
        for conditions in dict.fromkeys([findings.last.conditions, findings.first.conditions]):
            most = self.afford(_MANY if rare else _SOME)
            sample = self.sample(conditions, most, events=_EVENTS, is_expected=self._is_expected)
            if 0 < sample.events < _EVENTS and not rare:
                longer = self.sample(conditions, self.afford(_MANY), events=_EVENTS)
                sample = longer if longer.changes else sample
            if sample.changes:
                self.varies = True
                return sample
            samples.append(sample)
        return samples[0]

    def _is_expected(self, trial: Trial) -> bool:
        """Return True if a control's result shows that the failure did not come by chance."""
        first, last = self.findings.first, self.findings.last
        is_shaken = self.findings.differed and first.conditions != last.conditions
        may_follow = is_shaken or from_runs(self.findings).cause == Cause.ALWAYS_FAILS
        earlier = last if trial.conditions == last.conditions else first
        if may_follow and trial.result == earlier.result:
            return True
        return trial.result == last.result and self.first_run_is_odd()

    @once
    def first_run_is_odd(self) -> bool:
        """Return True if our first two runs differed, and a fresh process repeats both results."""
        ours = [self.findings.first, self.findings.last]
        if self.findings.runs != 2 or self.findings.last.process or not varies(ours):
            return False
        try:
            theirs = self.fresh(self.process(), [each.conditions for each in ours])
        except Halt:  # the experiments that need fresh processes will report that
            return False
        return results(theirs) == results(ours)

    @once
    def survey(self) -> Sample | None:
        """Run with memory, entropy, the clock and listings all pinned, to see which it uses.

        If every run differs, a second run shows whether those can be the cause at all. The result
        is None if the test cannot run so.
        """
        control, byte = self.control(), FILLS[2]
        pinned = self.base()._replace(host_fill=byte, gpu_fill=byte, fill_ops=True, listing=0)
        pinned = pinned._replace(entropy=0, clock_start=self.now, children=True)
        sample = self.sample(pinned, 1 + control.always_varies)
        if sample.changes and any(sample.first.sites.get(kind) for kind in ("clock", "entropy")):
            sample = self.sample(pinned, 2)  # a first run may take extra readings as it sets up
        errors = {each.error for each in (sample.first, sample.other) if each}
        return sample if errors <= {None, control.first.error} else None

    def may_follow(self, kind: str) -> bool:
        """Return False if the survey rules out memory, entropy, the clock or listings."""
        if (survey := self.survey()) is None:
            return True
        return not survey.changes and (kind == "memory" or bool(survey.first.sites.get(kind)))

    @once
    def starts_threads(self) -> bool:
        return bool(self.run(self.base()._replace(serial=True)).sites["threads"])

    def so_far(self, method: Callable[["Lab"], _Result]) -> _Result | None:
        """Return the result of a cached method if it has been called, and make no runs."""
        return self.known.get(inspect.unwrap(method))

    def base(self) -> Conditions:
        """Return the control's conditions, from which each experiment departs."""
        return self.control().first.conditions

    def simulated_clock(self) -> Conditions:
        """Return a simulated clock for a process. It shifts dates only if the test's runs do."""
        shift = None if self.findings.first.conditions.clock_shift is None else 0.0
        return Conditions(0, clock_shift=shift, clock_start=self.now)

    def runs_to_trust(self) -> int:
        """Return how many equal runs it takes to call the control's variation cured."""
        if (control := self.control()).always_varies:  # every run after the first changed
            return runs_to_see(control.events, control.runs - 1) + 1
        return min(max(runs_to_see(control.events, control.runs), _FEW), _MOST)

    def runs_to_show(self) -> int:
        """Return the runs that a fresh process needs to show the failure again."""
        control = self.control()
        typical = math.ceil(7 * control.runs / control.events) if control.events else _FEW
        typical = _PLAIN if control.always_varies else typical
        return max(self.afford(min(typical, _MOST)), self.findings.runs + 2)

    def view(self, trials: Sequence[Trial]) -> object:
        """Return what an experiment must change. A test that always raised must start to pass."""
        if self.varies:
            return results(trials)
        return [trial.error is None for trial in trials]

    def process(self, **changes: Any) -> Process:
        """Describe a fresh process that is like this one, but for `changes`."""
        return Process(self.subject.hash_seed, parent=0 if self.forks else None)._replace(**changes)

    def apart(self, number: int = 1, **changes: Any) -> Process:
        """Describe a process with its own interpreter. `number` tells several such apart."""
        return self.process(**changes, parent=number if self.forks else None)

    def expect(self, processes: Sequence[Process]) -> None:
        """Announce the processes that will come next, so that their imports can begin now."""
        if self.forks and self._no_fresh is None:
            self.subject.expect(processes)

    def stop_forking(self) -> None:
        """Start a new interpreter for each further process, since the cause may be in start-up."""
        self.expect([])
        self.forks = False
        for method in Lab.alone, Lab.fresh_controls:
            self.known.pop(inspect.unwrap(method), None)

    def fresh(self, process: Process, runs: Sequence[Conditions]) -> list[Trial]:
        """Make runs in one fresh process. After one fails to start, no more are tried."""
        if self._no_fresh is not None:
            raise self._no_fresh
        try:
            trials = self._fresh(process, runs)
            if reason := next(filter(None, (trial.skipped for trial in trials)), None):
                raise Halt(f"A fresh process skipped this test: {reason}")
        except Halt as halt:
            self._no_fresh = halt
            raise
        start = process.start and (process.start.entropy, process.start.clock_start)
        is_plain = not (process.before or process.listing) and process.base_seed is None
        if is_plain and start in (None, (None, None)):
            given = repr((process.hash_seed, process.env, process.parent is None, runs[0]))
            earlier = self._first_trials.setdefault(given, trials[0])
            if earlier.result != trials[0].result and not runs[0].instruments.switch:
                self.processes_differ, self.varies = (earlier, trials[0]), True
        return trials

    @once
    def alone(self) -> list[Trial]:
        """Run the test's own schedule in a fresh process, for as long as it takes to fail."""
        findings = self.findings
        total = 1 if findings.last.process else findings.runs
        if not (findings.last.process or self.subject.is_plain_bug) and self.control().changes:
            total = self.runs_to_show()
        runs = [self.subject.schedule.conditions(findings.seed, index) for index in range(total)]
        return self.fresh(self.process(), runs)

    @once
    def fresh_controls(self) -> tuple[list[Trial], list[Trial]]:
        """Run two unchanged fresh processes, and note the lines that read entropy or the clock."""
        process = self.process(start=Conditions(0).using(describe_sites=True))
        runs = [self.base()] * self.runs_to_show()
        controls = self.fresh(process, runs), self.fresh(process, runs)
        self.varies |= any(map(varies, controls))
        return controls


def results(trials: Sequence[Trial]) -> list[object]:
    return [trial.result for trial in trials]


def varies(trials: Sequence[Trial]) -> bool:
    return any(a.result != b.result for a, b in pairwise(trials))


def processes_to_trust(seen: Sequence[Trial]) -> int:
    """Return the processes per option that make a chance result rarer than 1 in 300."""
    return 3 if len(set(results(seen))) > 2 else 6


def follows(
    observe: Callable[[_Option], object], options: Sequence[_Option], times: int
) -> tuple[_Option, _Option] | None:
    """Return two options that give different results, each repeated `times` times."""
    first, expected = options[0], observe(options[0])
    for other in options[1:]:
        if (seen := observe(other)) != expected:
            break
    else:
        return None
    # Use Thue-Morse order, which no alternating or cycling state can match.
    for turn in range(2, 2 * times):
        option, result = (other, seen) if turn.bit_count() % 2 else (first, expected)
        if observe(option) != result:
            return None
    return first, other
