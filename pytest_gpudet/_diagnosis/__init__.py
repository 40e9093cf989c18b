"""Find a failure's cause by experiment. A wrong cause is worse than `nondeterministic`."""

from pytest_gpudet._diagnosis.experiments import EXPERIMENTS
from pytest_gpudet._diagnosis.lab import Lab, Subject, Verdict
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.trials import FreshRunner, Halt, Runner

__all__ = ["Subject", "diagnose"]


def diagnose(run: Runner, fresh: FreshRunner, subject: Subject, findings: Findings) -> None:
    """Add to `findings` the first cause whose experiment shows it."""
    lab, verdict = Lab(run, fresh, subject, findings), None
    for experiment in EXPERIMENTS:
        try:
            if verdict := experiment(lab):
                break
        except Halt as halt:  # where fresh processes fail, the other experiments may yet tell
            findings.halted = findings.halted or str(halt)
    if verdict is None and findings.varies:
        verdict = Verdict("nondeterministic", "No experiment showed why.", lab.parting_by_chance)
    if verdict is None:
        if findings.halted is None:
            findings.evidence.append("No experiment changed the outcome.")
        return
    findings.cause = verdict.cause
    findings.evidence += verdict.evidence.splitlines()
    findings.recipe = verdict.recipe or findings.recipe
    try:
        findings.culprit = verdict.culprit()
    except Halt as halt:
        findings.halted = findings.halted or str(halt)
