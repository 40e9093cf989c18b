"""Take a failure from its runs to a diagnosis: an earlier one's probe, reruns, then experiments."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Diagnosis, from_runs
from pytest_gpudet._diagnosis.lab import Lab, Subject
from pytest_gpudet._diagnosis.precedents import Precedent, confirm
from pytest_gpudet._libraries.problems import contained
from pytest_gpudet._runs.cut import Cut
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.noise import NoiseFilter
from pytest_gpudet._runs.reruns import rerun
from pytest_gpudet._runs.trials import Halt, Process, Runner, Trial

_RERUNS_FOR_DIAGNOSIS = 60
# The share of the budget by which each stage ends. The rest is for trying the reproduce command.
_FOR_RERUNS, _FOR_EXPERIMENTS, _FOR_LOCATING = 0.3, 0.6, 0.85


@dataclass(frozen=True)
class Inquiry:
    """The investigation of one failure. The runners raise `Halt` when its time is up."""

    subject: Subject
    reruns: int = 0  # 0 leaves the number to us
    diagnose: bool = True
    is_seeded: bool = True  # without that, no experiment has a control
    precedents: Sequence[Precedent] = ()
    last_step: int | None = None  # the optimizer step at which a program's runs first differed
    compare_sides: Callable[[Runner, Trial], Parting | None] = lambda run, failure: None
    allow: Callable[[float], object] = lambda share: None  # a share of the budget, in all
    begin_stage: Callable[[str, int | None], object] = lambda name, runs: None
    # False once the device or a shared fixture is broken.
    can_run: Callable[[], bool] = lambda: True

    def __call__(self, noise: NoiseFilter, findings: Findings) -> tuple[Findings, Diagnosis]:
        """Return the findings with the reruns added, and the diagnosis."""
        self.allow(_FOR_RERUNS if self.diagnose else 1)
        try:
            if self.last_step is None:
                return self._look_into(noise, findings)
            self.begin_stage("experiment", None)
            cut = Cut(noise.run, noise.fresh, self.last_step)
            found = self._look_into(NoiseFilter(cut.run, cut.fresh), cut.shortened(findings))
            return replace(found[0], first=findings.first, last=findings.last), found[1]
        except KeyboardInterrupt:  # the reruns and experiments catch their own, to keep their work
            return findings.interrupt(), from_runs(findings)

    def _look_into(self, noise: NoiseFilter, findings: Findings) -> tuple[Findings, Diagnosis]:
        if self.diagnose:
            try:
                # So that no experiment mistakes a timing for a result.
                noise.examine_all(findings.first)
                findings.last.drop(noise.dropped)
            except Halt as halt:
                findings = replace(findings, halted=str(halt))
            else:
                if like := self._like_an_earlier(noise, findings):
                    return self._rerun(noise, findings) if self.reruns else findings, like
        findings = self._rerun(noise, findings)
        has_ended = findings.interrupted or not self.can_run()
        if self.diagnose and self.is_seeded and not has_ended:
            findings = replace(findings, halted=None)  # only the reruns' share of the time ran out
            return findings, self._experiment(noise, findings)
        diagnosis = from_runs(findings)
        if diagnosis.cause == Cause.INCONCLUSIVE and has_ended:
            return findings, Diagnosis()  # the time did not run out
        return findings, diagnosis

    def _like_an_earlier(self, noise: NoiseFilter, findings: Findings) -> Diagnosis | None:
        if self.precedents and self.is_seeded:
            self.begin_stage("experiment", None)
            with contained("compare the failure with earlier ones"), suppress(Halt):
                return confirm(Lab(noise.run, noise.fresh, self.subject, findings), self.precedents)
        return None

    def _rerun(self, noise: NoiseFilter, findings: Findings) -> Findings:
        affordable = int(self.subject.budget / 10 / findings.seconds)  # experiments need the rest
        limit = self.reruns or max(4, min(_RERUNS_FOR_DIAGNOSIS, affordable))
        self.begin_stage("rerun", limit)
        return rerun(noise.run, self.subject.schedule, findings, limit, briefly=not self.reruns)

    def _experiment(self, noise: NoiseFilter, findings: Findings) -> Diagnosis:
        from pytest_gpudet._diagnosis.procedure import diagnose

        self.begin_stage("experiment", None)
        self.allow(_FOR_EXPERIMENTS)
        subject = self.subject._replace(extend_time=lambda: self.allow(_FOR_LOCATING))
        parting = None
        if from_runs(findings).cause == Cause.ALWAYS_FAILS:
            with contained("compare the two sides of the check"), suppress(Halt):
                subject.expect([Process(subject.hash_seed, parent=0)])
                parting = self.compare_sides(noise.run, findings.last)
        if parting is not None:
            is_rounding = parting.verdict == "rounding"
            subject = subject._replace(is_plain_bug=parting.is_explained, is_rounding=is_rounding)
        found = diagnose(noise.run, noise.fresh, subject, findings)
        if parting is None or found.cause != Cause.ALWAYS_FAILS:
            return found
        evidence = () if subject.is_plain_bug else found.evidence
        return replace(found, parting=parting, evidence=evidence, probe=None)
