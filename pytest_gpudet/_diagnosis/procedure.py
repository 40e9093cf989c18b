"""Make the experiments in turn. A wrong cause is worse than `nondeterministic`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pytest_gpudet._diagnosis import locate, probes
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Diagnosis, from_runs
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.experiments import EXPERIMENTS, FOR_PLAIN_BUGS, IN_PROCESS
from pytest_gpudet._diagnosis.experiments.in_process import Cures, Follows
from pytest_gpudet._diagnosis.lab import Conclusion, Lab, Subject
from pytest_gpudet._libraries import problems
from pytest_gpudet._runs.findings import CTRL_C, Findings
from pytest_gpudet._runs.trials import FreshRunner, Halt, Runner


def diagnose(run: Runner, fresh: FreshRunner, subject: Subject, findings: Findings) -> Diagnosis:
    """Find the first cause whose experiment shows it. What was found survives any early end."""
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
        return replace(best, halted="An error in gpudet itself ended the diagnosis.")
    return best


def _ever_better(lab: Lab, known: Diagnosis) -> Iterator[Diagnosis]:
    conclusion, by_chance = None, lambda: locate.by_chance(lab)
    for experiment in FOR_PLAIN_BUGS if lab.subject.is_plain_bug else EXPERIMENTS:
        try:
            if conclusion := experiment(lab):
                break
            if isinstance(experiment, Follows | Cures):
                lab.cleared.append(experiment.cause)
        except Halt as halt:  # if fresh processes fail, other experiments may still find it
            lab.halted = lab.halted or str(halt)
    if conclusion is None and lab.halted:
        known = _so_far(lab, known)
        yield known
        if known.cause != Cause.NONDETERMINISTIC:
            return
        lab.remarks.clear()  # they are in the evidence already
        conclusion = Conclusion(known.cause, known.evidence, by_chance)
    if conclusion is None and lab.varies:
        conclusion = Conclusion(Cause.NONDETERMINISTIC, [Fact.UNEXPLAINED()], by_chance)
        conclusion = conclusion._replace(probe=probes.Parting(exactly=True))
    if conclusion is None:
        always = known.cause == Cause.ALWAYS_FAILS and lab.subject.crash
        known = replace(known, probe=probes.Always(lab.subject.crash) if always else None)
        yield replace(known, evidence=(*lab.remarks, Fact.UNCHANGED()))
        return
    known = Diagnosis(
        conclusion.cause,
        earlier_test=conclusion.earlier_test,
        evidence=(*conclusion.evidence, *lab.remarks),
        recipe=conclusion.recipe or known.recipe,
        halted=lab.halted,
    )
    yield known
    lab.begin_locating()
    sources = tuple(conclusion.locate())
    evidence = (*conclusion.evidence, *lab.remarks)
    probe = conclusion.probe if (sources or known.earlier_test) and not lab.halted else None
    known = replace(known, sources=sources, evidence=evidence, halted=lab.halted)
    yield known
    with suppress(Halt):  # the diagnosis is complete without a probe
        if isinstance(probe, probes.Parting) and lab.subject.has_more_tests:
            probe = replace(probe, others=probes.other_suspects(lab))
        yield replace(known, probe=probe)


def _so_far(lab: Lab, known: Diagnosis) -> Diagnosis:
    """Add what the experiments had established to a diagnosis that ended early."""
    findings, control, evidence = lab.findings, lab.so_far(Lab.control), []
    cause = Cause.NONDETERMINISTIC if lab.varies else known.cause
    if control is not None and control.changes:
        evidence.append(Fact.VARIES_HERE(changes=control.changes, runs=control.runs))
    elif findings.last.process and not (findings.same_seed and findings.same_seed.failures):
        runs = findings.runs - 1 + (control.runs if control else 0)
        evidence.append(Fact.STEADY_HERE(runs=runs, seed=findings.last.process.hash_seed))
        cause = Cause.INCONCLUSIVE
    # Some causes have several experiments, and are cleared only by all of them.
    tried = Counter(each.cause for each in IN_PROCESS if isinstance(each, Follows | Cures))
    cleared = [x for x, count in Counter(lab.cleared).items() if x and count == tried[x]]
    if cleared and cause != Cause.INCONCLUSIVE:  # they were not tested in a fresh process
        evidence.append(Fact.CLEARED(what=", ".join(cleared)))
    return replace(known, cause=cause, evidence=(*evidence, *lab.remarks), halted=lab.halted)
