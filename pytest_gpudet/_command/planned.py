"""Make a program's planned runs, and check that gpudet itself caused no difference among them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

from pytest_gpudet._command import written
from pytest_gpudet._command.runner import ProgramRunner
from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis.diagnosis import Diagnosis
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._libraries import problems
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.noise import NoiseFilter
from pytest_gpudet._runs.repeats import repeat
from pytest_gpudet._runs.trials import Process, Trial
from pytest_gpudet._seeding.seeds import nth_seed
from pytest_gpudet._values.training.steps import first_difference

_TIMES = 4  # Forked and unforked runs must each repeat this often before forking is blamed.
_IMPORTS = (
    "gpudet: the program gives different results if its libraries are imported ahead of it. So "
    "each run did its own imports, which takes longer."
)
_ONLY_FIRST = (
    "gpudet: all runs but the first agree. The first may have changed something that cannot be "
    "restored, such as a server's data. Experiment trackers are also switched off after it."
)
_IDLE = "it is the state of a generator that the program never draws from"


class Program(ProgramRunner):
    def audit(self, noise: NoiseFilter, make_runs: Callable[[], Findings]) -> Findings:
        findings, self.diagnosis = _audit(self._case, self, noise, make_runs)
        return findings


def _audit(
    case: Case, program: ProgramRunner, noise: NoiseFilter, make_runs: Callable[[], Findings]
) -> tuple[Findings, Diagnosis | None]:
    """Return the findings, and a diagnosis if the program has forgotten to seed.

    Under `python`, the global generators start from a different seed each time. So the runs are
    first made that way, which a correct program passes at no extra cost.
    """
    options = case.session.options
    follows_seed = options.sweep or options.traces or options.baseline or options.pin_entropy
    reseeds = not follows_seed and options.seed is None and options.test_seed is None

    def start_over() -> None:
        program.replays_first = True
        case.begin_stage("run", case.total, done=1)

    findings = reseeded = _with_other_seeds(case, program, noise) if reseeds else make_runs()
    if reseeds and not reseeded.failed and (files := written.follow_seed(case, program, noise)):
        program.compare_files(files)
        start_over()
        findings = reseeded = _with_other_seeds(case, program, noise)
    if reseeds and reseeded.varies:
        start_over()
        findings = make_runs()
    if findings.varies and not findings.last.process and findings.seed == case.seed:
        with case.aside("to check that the difference is the program's own"):
            checked = _checked(program, noise, findings)
        if checked is None:
            start_over()
            return _audit(case, program, noise, make_runs)
        findings = checked
    if findings.failed:
        return findings, None
    from pytest_gpudet._command import unseeded  # it loads NumPy, which the runs need not wait for

    if reseeded.varies:
        return unseeded.explain(case, program, noise, reseeded, findings)
    if program.first and (drawn := program.first.unseeded):
        problems.listener(unseeded.note(drawn, tried_seeds=reseeds))
    if not options.sweep:
        findings.first.left_out = findings.first.left_out | written.varying(program)
    return findings, None


def _with_other_seeds(case: Case, program: ProgramRunner, noise: NoiseFilter) -> Findings:
    seeds = (nth_seed(case.seed, number) for number in count(1))

    def run(conditions: Conditions, reference: Trial | None = None, **_: bool) -> Trial:
        if reference is not None:
            return noise.run(conditions._replace(seed=next(seeds)), reference)
        first = noise.run(conditions)
        idle = program.first.idle_states if program.first else ()
        states = (key for key, x in first.values.items() if x.is_doubtful and x.digest in idle)
        noise.dropped |= dict.fromkeys(states, _IDLE)
        return first

    def fresh(
        process: Process, runs: Sequence[Conditions], reference: Trial | None = None
    ) -> list[Trial]:
        return noise.fresh(process, [x._replace(seed=next(seeds)) for x in runs], reference)

    return repeat(run, fresh, case.schedule, case.seed)


def _checked(program: ProgramRunner, noise: NoiseFilter, findings: Findings) -> Findings | None:
    """Check that gpudet's own optimizations did not cause the difference.

    The first run started a new interpreter and found empty caches. The later runs were forked,
    perhaps with another hash seed, and found filled caches. If one of those differences is
    responsible, remove it and return None. Otherwise return the findings to diagnose.
    """
    first, last = findings.first, findings.last

    def forked() -> Trial:
        return noise.run(first.conditions, first)

    def cold() -> Trial:
        return noise.filtered(program.run_cold(first.conditions, first), first)

    # If two forked runs differ, the program is at fault. Stopping at the step shows that sooner.
    if (step := first_difference(first.values, last.values)) and program.files.guard:
        cut = noise.run(first.conditions._replace(last_step=step))
        if first_difference(cut.values, last.values):
            return findings
    if (warm := forked()).result != last.result:
        return findings
    if program.use_first_hash_seed():
        return None
    if (other := cold()).result == warm.result and forked().result == warm.result:
        if program.files.guard is not None and program.files.guard.empty_caches():
            return None
        if cold().result == warm.result:
            problems.listener(_ONLY_FIRST)
        return findings
    if other.fails(first):  # Forked runs agree, but separate interpreters do not.
        if warm.error is not None:
            return findings
        other = program.as_fresh(other, Process(program.fresh.hash_seed))
        return replace(findings, first=warm, last=other)
    if any(cold().fails(first) or forked().result != warm.result for _ in range(_TIMES - 1)):
        return findings
    program.stop_importing_ahead()
    problems.listener(_IMPORTS)
    return None
