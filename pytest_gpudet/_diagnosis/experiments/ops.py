"""Find ops that give different bits from identical inputs, which takes only one run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis import cures, extraction, locate, probes, remedies
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Source
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.lab import Conclusion, Experiment, Lab, Sample, once
from pytest_gpudet._tracing.watch import VaryingOp

_REPLAYED_RUNS = 3  # at most: in any one of them, a race may not show
_RUNS_TO_REACH = 12
_MOST_CHECKED = 8
_DRAWS = r"(?i)rand|normal|bernoulli|uniform|multinomial|dropout|generator"


def replay(lab: Lab, conditions: Conditions) -> list[VaryingOp]:
    observed = lab.run(locate.filled(conditions).using(replay=True)).observed
    return observed.varying if observed else []


def freezing(lab: Lab, ops: Sequence[VaryingOp]) -> Conditions:
    return lab.base().using(frozen_ops=frozenset(each.place.key for each in ops))


@once
def _varying(lab: Lab) -> tuple[list[VaryingOp], Sample | None]:
    """Return the ops that vary on replay, and the runs in which those were frozen."""
    ops: dict[object, VaryingOp] = {}
    sample = None
    if lab.subject.has_ops and lab.varies and lab.control().changes:
        for _ in range(_REPLAYED_RUNS):
            known = {each.place.key for each in ops.values()}
            for each in replay(lab, lab.base()):
                ops.setdefault((each.place.key, each.place.module), each)
            if any(each.place.key not in known for each in ops.values()):
                sample = lab.sample(freezing(lab, [*ops.values()]), lab.afford(lab.runs_to_trust()))
            # An op that makes every run differ shows in any one of them.
            if (sample and not sample.changes) or (not ops and lab.control().always_varies):
                break
    return list(ops.values()), sample


def plain_ops(lab: Lab) -> Conclusion | None:
    """Conclude as `any_ops` does, if no other cause could be behind those ops."""

    def is_plain(op: VaryingOp) -> bool:
        name = op.place.op or ""
        is_python = not name.startswith(("aten.", "triton."))  # and so may read entropy, or count
        return (op.rounding or not is_python) and not remedies.advice(op.place).needs_workspace

    if lab.subject.has_ops and lab.varies and lab.control().always_varies:
        survey = lab.survey()
        if survey is not None and not survey.changes:  # so no op varies in every run
            return None
    return any_ops(lab) if all(map(is_plain, _varying(lab)[0])) else None


def any_ops(lab: Lab) -> Conclusion | None:
    """Blame the ops that vary on replay, if the test repeats with those frozen."""
    ops, sample = _varying(lab)
    if sample is None or sample.changes:
        return None
    ops = _reaching(lab, ops)
    return Conclusion(
        cause_of(ops),
        [Fact.HELD(runs=sample.runs, **lab.control().counts)],
        lambda: sources(lab, ops, lab.base(), _varying(lab)[0]),
        probe=probes.Replay(),
    )


def cause_of(ops: Sequence[VaryingOp]) -> Cause:
    return Cause.UNORDERED_SUM if ops[0].rounding else Cause.RACE


def _reaching(lab: Lab, ops: list[VaryingOp]) -> list[VaryingOp]:
    """Drop the ops whose variation does not affect the result."""
    keys = list(dict.fromkeys(each.place.key for each in ops))
    if not 1 < len(keys) <= _MOST_CHECKED:
        return ops
    every, runs = _varying(lab)[0], lab.afford(max(_RUNS_TO_REACH, lab.runs_to_trust()))

    def reaches(key: object) -> bool:
        others = [each for each in every if each.place.key != key]
        return bool(lab.sample(freezing(lab, others), runs).changes)

    keys = list(filter(reaches, keys))
    return [each for each in ops if each.place.key in keys] or ops


def sources(
    lab: Lab, ops: Sequence[VaryingOp], base: Conditions, varying: Sequence[VaryingOp]
) -> list[Source]:
    """Return `ops` with their remedies. `varying` also has the ops that reach no value."""

    def source(op: VaryingOp) -> Source:
        evidence = [Fact.REPLAYED(replays=op.replays, results=op.results)] if op.replays else []
        if op.emulated:
            evidence.append(Fact.EMULATED(basis=op.emulated))
        return Source(op.place, evidence=tuple(evidence))

    found = extraction.with_scripts(lab, locate.merged(map(source, ops)), base)
    if any(each.emulated for each in ops):
        claim = Fact.CURES_ON_CUDA
    else:
        claim = Fact.CURES if base == lab.base() else Fact.CURES_WITH_OTHER
    return cures.with_cures(lab, found, base, [each.place for each in varying], claim)


@dataclass(frozen=True)
class OpsAndMore:
    """Looks for a second cause, if the test still varies with its varying ops frozen."""

    rows: Sequence[Experiment]  # to look for that one with

    def __call__(self, lab: Lab) -> Conclusion | None:
        ops, sample = _varying(lab)
        if sample is None or not sample.changes:
            return None
        rest = lab.freezing(freezing(lab, ops).instruments.frozen_ops)
        second = next(filter(None, (row(rest) for row in self.rows)), None) or _by_trace(rest)
        if second is None:
            return None
        # With the ops frozen, since whether they differ in one pair of runs is a matter of chance.
        traced = locate.filled(rest.base()).using(trace=True)
        pair = rest.sample(traced, rest.afford(_RUNS_TO_REACH))
        comparison = locate.compared(pair.first, pair.other or pair.first)
        ops_first = comparison is None or comparison.comes_first({each.place.key for each in ops})
        causes = [cause_of(ops), second.cause][:: 1 if ops_first else -1]

        def both() -> list[Source]:
            others = [remedies.with_cause(each, second.cause) for each in second.locate()]
            steady = second.steady and second.steady.using(frozen_ops=frozenset())
            own = sources(lab, ops, steady or freezing(lab, ops), ops)
            return own + others if ops_first else others + own

        evidence = [Fact.TWO_CAUSES(one=causes[0], other=causes[1]), *second.evidence]
        return Conclusion(causes[0], evidence, both)


def _by_trace(lab: Lab) -> Conclusion | None:
    """Conclude from a trace, since frozen ops do not carry over to a fresh process."""
    if not (found := locate.by_chance(lab)):
        return None
    cause = Cause.HIDDEN_STATE if re.search(_DRAWS, found[0].place.op or "") else None
    return Conclusion(cause or Cause.NONDETERMINISTIC, [], lambda: found)
