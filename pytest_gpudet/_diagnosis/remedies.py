"""What to do about one source. Where a setting may cure it, that is tried."""

import os
import re

from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Source
from pytest_gpudet._diagnosis.evidence import Evidence, Fact
from pytest_gpudet._diagnosis.lab import Lab, varies
from pytest_gpudet._libraries.ops import Advice
from pytest_gpudet._libraries.torch.ops import advice as torch_advice
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._runs.trials import Halt

_XLA_FLAG = "--xla_gpu_deterministic_ops=true"
_PROCESSES = 4
# The calls that gpuops can replace. PyTorch's adapter has its own list.
_REPLACEMENTS = {
    "gpuops.index_add(x, index, values)": r"cupy\.add\.at|cupy.*\.scatter_add",
    "gpuops.cumsum": r"cupy\.(ndarray\.)?cumsum",
}


def advice(place: Place) -> Advice:
    """Return what may make the op at a place deterministic. Only PyTorch shows us its ops."""
    return torch_advice.advice(place.op or "")


def with_cause(source: Source, cause: Cause) -> Source:
    """Give a source the remedy of that cause, unless it has a better one."""
    return source if source.remedy else advised(source, Fact.ADVICE(text=cause.remedy))


def advised(source: Source, *remedy: Evidence) -> Source:
    return source._replace(remedy=(*source.remedy, *remedy))


def with_replacement(source: Source) -> Source:
    place = source.place
    names = (name for name, calls in _REPLACEMENTS.items() if re.fullmatch(calls, place.op or ""))
    name = next(names, None) or advice(place).replacement
    if name is None or place.phase == "backward":
        return source
    return advised(source, Fact.REPLACEMENT(name=name))


def for_unordered(lab: Lab, sources: list[Source]) -> list[Source]:
    """Add remedies for an unordered sum or a race that a trace has found."""
    if sources and sources[0].library in ("jax", "jaxlib"):
        sources = [advised(sources[0], *_try_xla(lab)), *sources[1:]]
    return [with_replacement(source) for source in sources]


def _try_xla(lab: Lab) -> list[Evidence]:
    flags = f"{os.environ.get('XLA_FLAGS', '')} {_XLA_FLAG}".strip()
    try:
        if not all(map(varies, lab.fresh_controls())):
            return []
        count = max(len(lab.fresh_controls()[0]), lab.afford(lab.runs_to_trust()))
        runs = [lab.base()] * (count - 2) + [lab.base().using(whole=True)] * 2
        trials = lab.fresh(lab.process(env={"XLA_FLAGS": flags}), runs)
    except Halt:
        return []
    setting = f"XLA_FLAGS={_XLA_FLAG}"
    if len(trials) < count or varies(trials[:-2]) or varies(trials[-2:]) or trials[-1].error:
        return [Fact.IGNORED(setting=setting)]
    return [Fact.CURES(setting=setting, runs=len(trials))]


def for_processes(lab: Lab, sources: list[Source]) -> list[Source]:
    """Test whether processes differ because a library autotunes its kernels."""
    if not (sources and lab.subject.has_ops):
        return sources
    op, settings = sources[0].place.op or "", lab.fresh_controls()[0][0].settings
    if (setting := torch_advice.against_timing(op, settings)) is None:
        return sources
    runs = [lab.base().using(switch=setting, whole=True)]
    try:
        trials = [lab.fresh(lab.process(), runs)[0] for _ in range(_PROCESSES)]
    except Halt:
        return sources
    if varies(trials) or trials[0].error:
        return [advised(sources[0], Fact.IGNORED(setting=setting)), *sources[1:]]
    cure = Fact.CURES_PROCESSES(setting=setting, processes=_PROCESSES)
    return [advised(sources[0], cure), *sources[1:]]
