"""What to do about one source. Where a setting may cure it, that is tried."""

import os
import re
from collections.abc import Sequence

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis import locate
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Source
from pytest_gpudet._diagnosis.evidence import Evidence, Fact
from pytest_gpudet._diagnosis.lab import Lab, varies
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.ops import Advice
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._runs.trials import Halt

_XLA_FLAG = "--xla_gpu_deterministic_ops=true"
_PROCESSES = 4
# What is said instead where the op's order, and so the setting's effect, was emulated.
_ON_CUDA = {
    Fact.CURES: Fact.CURES_ON_CUDA,
    Fact.CURES_REPLAY: Fact.CURES_ON_CUDA,
    Fact.IGNORED: Fact.IGNORED_ON_CUDA,
    Fact.REFUSED: Fact.REFUSED_ON_CUDA,
}
# The calls that gpuops has a replacement for. A library that shows its ops knows its own.
_REPLACEMENTS = {
    "gpuops.index_add(x, index, values)": r"cupy\.add\.at|cupy.*\.scatter_add",
    "gpuops.cumsum": r"cupy\.(ndarray\.)?cumsum",
}


def advice(place: Place) -> Advice:
    """Returns what the libraries know may make the op at a place deterministic."""
    found = (library.advice(place.op or "") for library in registry.loaded())
    return next(filter(None, found), Advice())


def with_cause(source: Source, cause: Cause) -> Source:
    """Gives a source the remedy of that cause, unless it has a better one."""
    return source if source.remedy else _advised(source, Fact.ADVICE(text=cause.remedy))


def _advised(source: Source, *remedy: Evidence) -> Source:
    return source._replace(remedy=(*source.remedy, *remedy))


def with_replacement(source: Source) -> Source:
    place = source.place
    names = (name for name, calls in _REPLACEMENTS.items() if re.fullmatch(calls, place.op or ""))
    name = next(names, None) or advice(place).replacement
    if name is None or place.phase == "backward":
        return source
    return _advised(source, Fact.REPLACEMENT(name=name))


def try_switches(
    lab: Lab, sources: list[Source], base: Conditions, varying: Sequence[Place]
) -> list[Source]:
    """Tries settings on ops that vary on replay. `varying` also has those that reach no value."""
    known = {each.place: advice(each.place) for each in sources}
    untried = {place: [*each.switches, each.one_thread] for place, each in known.items()}
    emulated = {x.place for x in sources if any(y.fact is Fact.EMULATED for y in x.evidence)}
    for place in emulated:
        untried[place].pop()  # the CPU's threads mean nothing to CUDA
    outcomes: dict[object, Evidence] = {}
    try:
        while untried:
            setting = max(untried.values(), key=len)[0]  # the narrowest that is left
            places = [place for place, settings in untried.items() if settings[0] == setting]
            found = _try(lab, setting, base, places, varying)
            for place in places:
                outcome = found.get(place.key)
                cured = outcome is not None and outcome.fact in (Fact.CURES, Fact.CURES_REPLAY)
                if outcome is not None and place in emulated:
                    outcome = outcome._replace(fact=_ON_CUDA.get(outcome.fact, outcome.fact))
                if outcome is not None and (cured or setting != known[place].one_thread):
                    outcomes[place.key] = outcome
                del untried[place][0]
                if cured or not untried[place]:
                    del untried[place]
    except Halt as halt:  # the sources are worth having without their remedies
        lab.halted = lab.halted or str(halt)
    tried = [_advised(x, *filter(None, [outcomes.get(x.place.key)])) for x in sources]
    return [with_replacement(source) for source in tried]


def _try(
    lab: Lab, setting: str, base: Conditions, places: Sequence[Place], varying: Sequence[Place]
) -> dict[object, Evidence]:
    """Returns what one setting does to each op: first on replay, and then in whole runs."""
    changed, settings = base.using(frozen_ops=frozenset()), advice(places[0])
    is_threads = setting == settings.one_thread
    changed = changed._replace(threads=1) if is_threads else changed.using(switch=setting)
    trial = lab.run(locate.filled(changed).using(replay=True))
    if (observed := trial.observed) is None:
        return {}
    # The refusal of an op that we do not see, as on another thread, makes all runs end alike.
    if trial.error not in (None, "AssertionError", lab.findings.last.error):
        return {each.key: Fact.RAISES(setting=setting, error=trial.error) for each in places}
    known = {each.key for each in varying}

    def is_among(place: Place, others: Sequence[Place]) -> bool:
        """Tells whether the op is there, or another that its line runs under the setting."""
        return any(
            x.key == place.key or (x.key not in known and x.key[1:] == place.key[1:])
            for x in others
        )

    still, refused = [each.place for each in observed.varying], list(observed.refused)
    cured = [x for x in places if not is_among(x, still) and not is_among(x, refused)]
    outcomes: dict[object, Evidence] = {
        x.key: Fact.REFUSED() if is_among(x, refused) else Fact.IGNORED(setting=setting)
        for x in places
    }
    if cured:
        frozen = (known | {each.key for each in still}) - {each.key for each in cured}
        runs = lab.afford(lab.runs_to_trust())
        sample = lab.sample(changed := changed.using(frozen_ops=frozenset(frozen)), runs)
        if not sample.changes:
            result = Fact.CURES(setting=setting, runs=sample.runs)
            if ops := ", ".join(sorted({x.op or "" for x in refused if x.key not in known})):
                lenient = lab.sample(changed.using(switch=settings.lenient_switch), runs)
                fact = Fact.NEEDS_STRICT if lenient.changes else Fact.REFUSES_OTHERS
                lab.remarks.append(fact(setting=setting, ops=ops))
        elif base.instruments.frozen_ops:  # another cause is still at work
            result = Fact.CURES_REPLAY(setting=setting)
        else:
            result = Fact.IGNORED(setting=setting)
        outcomes |= {each.key: result for each in cured}
        if observed.lacking and result.fact is not Fact.IGNORED:
            variables = " and ".join(sorted(observed.lacking))
            lab.remarks.append(Fact.NEEDS_VARIABLE(setting=setting, variables=variables))
    return outcomes


def for_unordered(lab: Lab, sources: list[Source]) -> list[Source]:
    """Adds remedies for an unordered sum or a race that a trace has found."""
    if sources and sources[0].library in ("jax", "jaxlib"):
        sources = [_advised(sources[0], *_try_xla(lab)), *sources[1:]]
    return [with_replacement(source) for source in sources]


def _try_xla(lab: Lab) -> list[Evidence]:
    flags = f"{os.environ.get('XLA_FLAGS', '')} {_XLA_FLAG}".strip()
    try:
        if not all(map(varies, lab.fresh_controls())):
            return []
        runs = [lab.base()] * max(len(lab.fresh_controls()[0]), lab.afford(lab.runs_to_trust()))
        trials = lab.fresh(lab.process(env={"XLA_FLAGS": flags}), runs)
    except Halt:
        return []
    setting = f"XLA_FLAGS={_XLA_FLAG}"
    if len(trials) < len(runs) or varies(trials):
        return [Fact.IGNORED(setting=setting)]
    return [Fact.CURES(setting=setting, runs=len(trials))]


def for_processes(lab: Lab, sources: list[Source]) -> list[Source]:
    """Tries whether processes differ because a library chooses its kernels by timing them."""
    if not sources:
        return sources
    op, settings = sources[0].place.op or "", lab.fresh_controls()[0][0].settings
    found = (library.switch_against_timing(op, settings) for library in registry.loaded())
    if (setting := next(filter(None, found), None)) is None:
        return sources
    runs = [lab.base().using(switch=setting)]
    try:
        trials = [lab.fresh(lab.process(), runs)[0] for _ in range(_PROCESSES)]
    except Halt:
        return sources
    if varies(trials):
        return [_advised(sources[0], Fact.IGNORED(setting=setting)), *sources[1:]]
    cure = Fact.CURES_PROCESSES(setting=setting, processes=_PROCESSES)
    return [_advised(sources[0], cure), *sources[1:]]
