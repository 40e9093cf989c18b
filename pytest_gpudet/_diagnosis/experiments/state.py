"""State that outlives a run: a generator, a cache, a shared fixture's value."""

from pytest_gpudet._diagnosis import locate, probes
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Recipe, Source
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.lab import Conclusion, Lab, once, results, varies
from pytest_gpudet._runs.trials import Trial
from pytest_gpudet._tracing.divergence import Divergence
from pytest_gpudet._tracing.state import state_of

_TELLING = 4  # distinct results, enough to rule out a match by chance


def long_sequence(lab: Lab) -> Conclusion | None:
    """Test whether every run differs, and a fresh process gives the same sequence of results."""
    findings = lab.findings
    if not lab.control().changes or lab.control().changes < lab.control().runs - 1:
        return None
    alone = lab.alone()
    if len(set(results(alone))) < max(len(alone), _TELLING):
        return None
    ours = results([findings.first, findings.last]) if findings.runs == 2 else []
    if ours == results(alone[:2]) and findings.last.process is None:
        return _hidden_state(lab, alone, Fact.SAME_AS_HERE)
    # Forks are quick to refute it, but cannot confirm it, as a library may read entropy at import.
    if results(lab.fresh_controls()[0]) != results(lab.fresh_controls()[1]):
        return None
    started = lab.fresh(lab.process(parent=None), [each.conditions for each in alone])
    if results(started) == results(alone):
        return _hidden_state(lab, alone, Fact.SAME_SEQUENCE)
    return None


def same_sequence(lab: Lab) -> Conclusion | None:
    """Test whether runs differ within a process, but each process gives the same sequence."""
    a, b = lab.fresh_controls()
    if not (varies(a) and varies(b)) or results(a[1:]) != results(b[1:]):
        return None
    if varies(a[1:]):
        return _hidden_state(lab, a, Fact.SAME_SEQUENCE) if a[0].result == b[0].result else None
    evidence = [Fact.ONLY_FIRST(runs=len(a))]
    return Conclusion(Cause.FIRST_RUN, evidence, lambda: _in_fresh_process(lab, a), _recipe(a))


def _hidden_state(lab: Lab, sequence: list[Trial], fact: Fact) -> Conclusion:
    changed = changed_fixtures(lab)

    def sources() -> list[Source]:
        found = locate.by_chance(lab) or _in_fresh_process(lab, sequence)
        found = locate.within_workers(lab, found) if found or not lab.hidden_by else []
        return [each._replace(remedy=(Fact.OWN_COPY(),) if changed else ()) for each in found]

    evidence = [fact(runs=len(sequence)), *(Fact.CHANGES_FIXTURE(name=name) for name in changed)]
    return Conclusion(
        Cause.HIDDEN_STATE, evidence, sources, _recipe(sequence), probe=probes.Parting()
    )


def changed_fixtures(lab: Lab) -> list[str]:
    """Return the shared fixtures whose values one more run changes."""
    if not (shared := lab.subject.fixtures):
        return []
    before = {name: state_of(value) for name, value in shared.items()}
    lab.run(lab.base())
    return [name for name, value in shared.items() if state_of(value) != before[name]]


def _in_fresh_process(lab: Lab, sequence: list[Trial]) -> list[Source]:
    length = next(n for n, trial in enumerate(sequence) if trial.result != sequence[0].result) + 1
    return locate.sources(lab, _first_and_second(lab) if length == 2 else _traced(lab, length))


def first_run_draws_more(lab: Lab) -> bool:
    """Return True if a trace shows that an odd first run only finds a generator in another state.

    No op then gives two results for one input, as it would from unwritten memory or a race.
    """
    divergence = _first_and_second(lab) if lab.so_far(Lab.first_run_is_odd) else None
    return divergence is not None and divergence.begins_at_draw()


@once
def _first_and_second(lab: Lab) -> Divergence | None:
    return _traced(lab, 2)


def _traced(lab: Lab, length: int) -> Divergence | None:
    """Compare the first and the last of so many traced runs in one fresh process."""
    trials = lab.fresh(lab.process(), [locate.traced(lab.base(), lab.now)] * length)
    return locate.compared(trials[0], trials[-1])


def _recipe(sequence: list[Trial]) -> Recipe:
    return Recipe(next((n for n, trial in enumerate(sequence) if trial.fails(sequence[0])), 0) + 1)
