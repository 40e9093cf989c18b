"""Try settings on the ops that vary. One is called a cure only if the whole test passes with it."""

from collections.abc import Sequence

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis import locate, remedies
from pytest_gpudet._diagnosis.diagnosis import Source
from pytest_gpudet._diagnosis.evidence import Evidence, Fact
from pytest_gpudet._diagnosis.lab import Lab
from pytest_gpudet._libraries.ops import Advice
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._runs.trials import Halt

_CLAIMS = Fact.CURES, Fact.CURES_ON_CUDA, Fact.CURES_WITH_OTHER
_TIMED_PAIRS = 2  # at most
_SHARE_FOR_TIMING = 0.01  # of the budget


def with_cures(
    lab: Lab, sources: list[Source], base: Conditions, varying: Sequence[Place], claim: Fact
) -> list[Source]:
    """Add remedies to the ops that vary under `base`.

    `varying` also has the ops that affect no value, and `claim` is the sentence for a cure.
    """
    search = _Search(lab, [each.place for each in sources], base, varying, claim)
    try:
        search.run()
    except Halt as halt:  # the sources are worth having without their remedies
        lab.halted = lab.halted or str(halt)
    advised = (remedies.advised(each, *search.remedy(each.place)) for each in sources)
    return list(map(remedies.with_replacement, advised))


def holds_here(lab: Lab, sources: Sequence[Source]) -> bool:
    """Return False if a cure was found for these sources in another test, and this one fails it."""
    claim = next((x for each in sources for x in each.remedy if x.fact in _CLAIMS), None)
    advice = _advice([each.place for each in sources])
    if claim is None or (setting := str(claim.data["setting"])) not in _settings(advice):
        return True
    return not _failure(lab, _under(lab.findings.last.conditions, setting, advice), 2)


def _advice(places: Sequence[Place]) -> Advice:
    return max(map(remedies.advice, places), key=lambda x: len(x.switches), default=Advice())


def _settings(advice: Advice) -> list[str]:
    """Return the settings to try, with the most preferred first."""
    return list(filter(None, [*advice.switches, advice.lenient_switch, advice.one_thread]))


def _under(base: Conditions, setting: str, advice: Advice) -> Conditions:
    """Return the conditions for a whole run with this setting, and with no op held constant."""
    whole = base.using(frozen_ops=frozenset(), whole=True)
    return whole._replace(threads=1) if setting == advice.one_thread else whole.using(cure=setting)


def _held(conditions: Conditions) -> Conditions:
    """Keep the setting on even if the test turns it off, and only note the ops that it refuses."""
    return conditions.using(cure=None, switch=conditions.instruments.cure)


def _failure(lab: Lab, conditions: Conditions, runs: int) -> str:
    """Return how the test fails in some runs, or "" if they all pass and agree."""
    sample = lab.sample(conditions, runs)
    if error := sample.first.error or (sample.other and sample.other.error):
        return f"raises {error}"
    return "varies" if sample.changes else ""


class _Search:
    """Tries one setting after another, and records the effect of each on each op."""

    def __init__(
        self, lab: Lab, places: list[Place], base: Conditions, varying: Sequence[Place], claim: Fact
    ) -> None:
        self._lab, self._places, self._base, self._claim = lab, places, base, claim
        self._known = {each.key for each in (*varying, *places)}
        self._advice, self._is_emulated = _advice(places), claim is Fact.CURES_ON_CUDA
        self._outcomes: dict[str, dict[Place, Evidence]] = {}  # of the settings that are no cure
        self._has_refused = False
        self._cure: list[Evidence] = []

    def remedy(self, place: Place) -> list[Evidence]:
        """Return why the narrower settings do not work, and then the cure, if there is one."""
        found: list[Evidence] = []
        for setting, outcomes in self._outcomes.items():
            if (outcome := outcomes.get(place)) is None or outcome in found:
                continue
            if outcome.fact in (Fact.STEADIES, Fact.UNTRIED):
                return [*found, outcome, *self._cure]
            if setting in self._advice.switches[-2:]:  # nothing was expected of the others
                found.append(outcome)
        return found + self._cure

    def run(self) -> None:
        advice = self._advice
        for setting in _settings(advice):
            if setting == advice.lenient_switch and not self._has_refused:
                continue
            if setting == advice.one_thread and self._is_emulated:
                continue  # the CPU's threads mean nothing to CUDA
            if self._cures(setting):
                self._note_cost(setting)
                may_warn = self._has_refused and setting in advice.switches
                if may_warn and not self._failure(advice.lenient_switch, is_held=True):
                    self._cure.append(Fact.ALSO_PASSES(setting=advice.lenient_switch))
                return

    def _replay(self, setting: str) -> list[Place]:
        """Return the ops that a setting makes deterministic, if the test can run with it."""
        lab, conditions = self._lab, _under(self._base, setting, self._advice)
        trial = lab.run(locate.filled(_held(conditions)).using(whole=False, replay=True))
        if (observed := trial.observed) is None:
            return []
        # If an op that we cannot see is refused, as on another thread, all runs fail alike.
        if trial.error not in (None, "AssertionError", lab.findings.last.error):
            self._note(setting, self._places, Fact.RAISES(setting=setting, error=trial.error))
            return []
        ignored = self._among([each.place for each in observed.varying])
        fact = Fact.IGNORED_ON_CUDA if self._is_emulated else Fact.IGNORED
        self._note(setting, ignored, fact(setting=setting))
        steady = [each for each in self._places if each not in ignored]
        if observed.refused:
            self._has_refused = True
            ops = ", ".join(sorted({each.op or "" for each in observed.refused}))
            self._note(setting, steady, Fact.REFUSES_OTHERS(setting=setting, ops=ops))
            fact = Fact.REFUSED_ON_CUDA if self._is_emulated else Fact.REFUSED
            keys = {each.key for each in observed.refused}
            self._note(setting, [x for x in self._places if x.key in keys], fact())
        elif variables := " and ".join(sorted(observed.lacking)):
            self._note(setting, steady, Fact.NEEDS_VARIABLE(setting=setting, variables=variables))
        return [] if observed.refused or observed.lacking else steady

    def _among(self, others: Sequence[Place]) -> list[Place]:
        """Return the sources that are among `others`. A setting may make a line run another op."""
        keys = {each.key for each in others}
        lines = {key[1:] for key in keys - self._known}
        return [each for each in self._places if each.key in keys or each.key[1:] in lines]

    def _note(self, setting: str, places: Sequence[Place], outcome: Evidence) -> None:
        self._outcomes.setdefault(setting, {}).update(dict.fromkeys(places, outcome))

    def _cures(self, setting: str) -> bool:
        steady, failure = self._replay(setting), "varies"
        if steady == self._places:
            self._note(setting, steady, Fact.UNTRIED(setting=setting))  # in case the time runs out
            failure = self._failure(setting)
            is_switch = setting in self._advice.switches
            if failure == "varies" and is_switch and not self._failure(setting, is_held=True):
                self._note(setting, steady, Fact.OVERRIDDEN(setting=setting))
                return False
        if failure:
            self._note(setting, steady, Fact.STEADIES(setting=setting, fails=failure))
            return False
        del self._outcomes[setting]
        self._cure.append(self._claim(setting=setting, runs=self._runs))
        if lines := dict(self._advice.lines).get(setting):
            self._cure.append(Fact.LINES(lines=lines))
        return True

    @property
    def _runs(self) -> int:
        return self._lab.afford(self._lab.runs_to_trust() if self._lab.varies else 0)

    def _failure(self, setting: str, *, is_held: bool = False) -> str:
        """Run many times up to the step that differed, and then twice to a program's end."""
        lab, whole = self._lab, _under(self._base, setting, self._advice)
        whole = _held(whole) if is_held else whole
        return _failure(lab, whole.using(whole=False), self._runs) or _failure(lab, whole, 2)

    def _note_cost(self, setting: str) -> None:
        """Time whole runs with the cure and without, in turn, and with no order emulated."""
        lab, plain = self._lab, self._base._replace(atomics=None).using(whole=True)
        cured, pairs = _under(plain, setting, self._advice), list[tuple[float, float]]()
        seconds = _SHARE_FOR_TIMING * lab.subject.budget
        while len(pairs) < _TIMED_PAIRS and sum(map(sum, pairs)) < seconds:
            pairs.append((lab.run(cured).seconds, lab.run(plain).seconds))
        if pairs:
            fact = Fact.COST_ON_CPU if self._is_emulated else Fact.COST
            self._cure.append(fact(cured=min(pairs)[0], plain=min(x for _, x in pairs)))
