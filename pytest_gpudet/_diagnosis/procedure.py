"""Make the experiments in turn. A wrong cause is worse than `nondeterministic`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pytest_gpudet._diagnosis import locate, probes
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Diagnosis, from_runs
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.experiments import EXPERIMENTS
from pytest_gpudet._diagnosis.lab import Conclusion, Lab, Subject
from pytest_gpudet._libraries import problems
from pytest_gpudet._runs.findings import CTRL_C, Findings
from pytest_gpudet._runs.trials import FreshRunner, Halt, Runner


def diagnose(run: Runner, fresh: FreshRunner, subject: Subject, findings: Findings) -> Diagnosis:
    """The first cause whose experiment shows it. What was found survives any early end."""
    best = from_runs(findings)
    try:
        for better in _ever_better(Lab(run, fresh, subject, findings), best):
            best = better
    except Halt as halt:
        return replace(best, halted=best.halted or str(halt))
    except KeyboardInterrupt:
        return replace(best, halted=CTRL_C, interrupted=True)
    except Exception as error:
        problems.note("finish the diagnosis", error)
        return replace(best, halted="An error in gpudet itself ended the search.")
    return best


def _ever_better(lab: Lab, known: Diagnosis) -> Iterator[Diagnosis]:
    conclusion = None
    for experiment in EXPERIMENTS:
        try:
            if conclusion := experiment(lab):
                break
        except Halt as halt:  # where fresh processes fail, the other experiments may yet tell
            lab.halted = lab.halted or str(halt)
    if conclusion is None and lab.varies:
        unexplained = [Fact.UNEXPLAINED()]
        conclusion = Conclusion(
            Cause.NONDETERMINISTIC,
            unexplained,
            lambda: locate.by_chance(lab),
            probe=probes.Parting(exactly=True),
        )
    if conclusion is None:
        unchanged = [Fact.UNCHANGED()] * (lab.halted is None)
        always = known.cause == Cause.ALWAYS_FAILS and unchanged and lab.subject.crash
        known = replace(known, probe=probes.Always(lab.subject.crash) if always else None)
        yield replace(known, evidence=(*lab.remarks, *unchanged), halted=lab.halted)
        return
    known = Diagnosis(
        conclusion.cause,
        earlier_test=conclusion.earlier_test,
        evidence=(*conclusion.evidence, *lab.remarks),
        recipe=conclusion.recipe or known.recipe,
        direct=conclusion.direct,
        halted=lab.halted,
    )
    yield known
    lab.begin_locating()
    sources = tuple(conclusion.locate())
    evidence = (*conclusion.evidence, *lab.remarks)
    probe = conclusion.probe if (sources or known.earlier_test) and not lab.halted else None
    known = replace(known, sources=sources, evidence=evidence, halted=lab.halted)
    yield known
    with suppress(Halt):  # the diagnosis is whole without a probe
        if isinstance(probe, probes.Parting):
            probe = replace(probe, others=probes.other_suspects(lab))
        yield replace(known, probe=probe)
