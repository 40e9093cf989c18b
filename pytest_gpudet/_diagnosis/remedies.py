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
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._runs.trials import Halt

_ONE_THREAD = "torch.set_num_threads(1)"
_NO_BENCHMARK = "torch.backends.cudnn.benchmark = False"
_WARN_ONLY = "torch.use_deterministic_algorithms(True, warn_only=True)"
_XLA_FLAG = "--xla_gpu_deterministic_ops=true"
_PROCESSES = 4
# Ops that gpuops has a replacement for.
_REPLACEMENTS = {
    "gpuops.index_add(x, index, values)": r"cupy\.add\.at|cupy.*\.scatter_add",
    "gpuops.cumsum": r"cupy\.(ndarray\.)?cumsum",
    "gpuops.torch.index_add(x, index, values)": r"aten\.(index_add|scatter_add|put|bincount)_?",
    "gpuops.torch.cumsum": r"aten\.cumsum_?",
    "gpuops.torch's RNN, LSTM or GRU": r"aten\._cudnn_rnn",
}


def with_cause(source: Source, cause: Cause) -> Source:
    """With that cause's remedy, unless it has a better one."""
    return source if source.remedy else _advised(source, Fact.ADVICE(text=cause.remedy))


def _advised(source: Source, *remedy: Evidence) -> Source:
    return source._replace(remedy=(*source.remedy, *remedy))


def _with_replacement(source: Source) -> Source:
    for name, pattern in _REPLACEMENTS.items():
        if source.place.phase != "backward" and re.fullmatch(pattern, source.place.op or ""):
            return _advised(source, Fact.REPLACEMENT(name=name))
    return source


def try_switches(
    lab: Lab, sources: list[Source], base: Conditions, varying: Sequence[Place]
) -> list[Source]:
    """For ops that vary on replay. `varying` has them all, even those that reach no value."""
    libraries = registry.loaded()
    untried = {
        each.place: [
            *(x for lib in libraries for x in lib.switches(each.place.op or "")),
            _ONE_THREAD,
        ]
        for each in sources
    }
    outcomes: dict[object, Evidence] = {}
    try:
        while untried:
            setting = max(untried.values(), key=len)[0]  # the narrowest that is left
            places = [place for place, settings in untried.items() if settings[0] == setting]
            found = _try(lab, setting, base, places, varying)
            for place in places:
                outcome = found.get(place.key)
                cured = outcome is not None and outcome.fact in (Fact.CURES, Fact.CURES_REPLAY)
                if outcome is not None and (cured or setting != _ONE_THREAD):
                    outcomes[place.key] = outcome
                del untried[place][0]
                if cured or not untried[place]:
                    del untried[place]
    except Halt as halt:  # the sources are worth having without their remedies
        lab.halted = lab.halted or str(halt)
    tried = [_advised(x, *filter(None, [outcomes.get(x.place.key)])) for x in sources]
    return [_with_replacement(source) for source in tried]


def _try(
    lab: Lab, setting: str, base: Conditions, places: Sequence[Place], varying: Sequence[Place]
) -> dict[object, Evidence]:
    """What one setting does to each op: first on replay, and then in whole runs."""
    changed = base.using(frozen_ops=frozenset())
    changed = (
        changed._replace(threads=1) if setting == _ONE_THREAD else changed.using(switch=setting)
    )
    trial = lab.run(locate.filled(changed).using(replay=True))
    if (observed := trial.observed) is None:
        return {}
    # The refusal of an op that we do not see, as on another thread, makes all runs end alike.
    if trial.error not in (None, "AssertionError", lab.findings.last.error):
        return {each.key: Fact.RAISES(setting=setting, error=trial.error) for each in places}
    known = {each.key for each in varying}

    def is_among(place: Place, others: Sequence[Place]) -> bool:
        """Under a setting, a line may run another op in the place of the usual one."""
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
        held = (known | {each.key for each in still}) - {each.key for each in cured}
        runs = lab.afford(lab.runs_to_trust())
        sample = lab.sample(changed := changed.using(frozen_ops=frozenset(held)), runs)
        if not sample.changes:
            result = Fact.CURES(setting=setting, runs=sample.runs)
            if ops := ", ".join(sorted({x.op or "" for x in refused if x.key not in known})):
                varies_again = lab.sample(changed.using(switch=_WARN_ONLY), runs).changes
                fact = Fact.NEEDS_STRICT if varies_again else Fact.REFUSES_OTHERS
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
    """For an unordered sum or a race that a trace has found."""
    if sources and sources[0].library in ("jax", "jaxlib"):
        sources = [_advised(sources[0], *_try_xla(lab)), *sources[1:]]
    return [_with_replacement(source) for source in sources]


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
    """For a result that differs between processes. cuDNN may be choosing its kernels by timing."""
    settings = lab.fresh_controls()[0][0].settings
    is_on = settings.get("torch.backends.cudnn.benchmark") == "True"
    if not sources or not (is_on or "conv" in (sources[0].place.op or "")):
        return sources
    runs = [lab.base().using(switch=_NO_BENCHMARK)]
    try:
        trials = [lab.fresh(lab.process(), runs)[0] for _ in range(_PROCESSES)]
    except Halt:
        return sources
    if varies(trials):
        return [_advised(sources[0], Fact.IGNORED(setting=_NO_BENCHMARK)), *sources[1:]]
    cure = Fact.CURES_PROCESSES(setting=_NO_BENCHMARK, processes=_PROCESSES)
    return [_advised(sources[0], cure), *sources[1:]]
