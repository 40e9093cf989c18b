"""Name the global generators that a program's results depend on, and that it never seeds."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from pytest_gpudet._command.runner import ProgramRunner
from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis import locate
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Diagnosis, Source
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.lab import Lab, Subject
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._libraries import problems
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.noise import NoiseFilter
from pytest_gpudet._runs.trials import Halt, Trial
from pytest_gpudet._values import phrases
from pytest_gpudet._values.training.steps import first_difference

_SEEDERS = {
    "torch": "torch.manual_seed",
    "gpuops": "gpuops.seed",
    "cupy": "cupy.random.seed",
}
_NO_EFFECT = "The values that were compared do not depend on that, but what it prints may."
_SEEDED_HERE = (
    "gpudet seeded it here, but under `python` the results may differ from run to run. To check "
    "that, run gpudet with no options."
)


def note(generators: Sequence[str], *, tried_seeds: bool) -> str:
    """Return the note for runs that agree, either at several seeds or at the one asked for."""
    names = phrases.generators(generators)
    ending = _NO_EFFECT if tried_seeds else _SEEDED_HERE
    return f"gpudet: the program draws from {names}, which it does not seed. {ending}"


def explain(
    case: Case, program: ProgramRunner, noise: NoiseFilter, reseeded: Findings, agreed: Findings
) -> tuple[Findings, Diagnosis | None]:
    """Explain why the runs differ with other seeds, though at one seed they agree."""
    assert program.first is not None
    first, other, options = reseeded.first, reseeded.last, case.session.options
    step = first_difference(first.values, other.values)
    usual, loaded = first.conditions._replace(last_step=step), program.first.generators

    def run(generators: Sequence[str], conditions: Conditions = usual) -> Trial:
        trial = program(conditions, first, seeds=dict.fromkeys(generators, other.conditions.seed))
        return noise.filtered(trial, None if step else first)

    def matter(generators: Sequence[str]) -> bool:
        trial = run(generators)
        return bool(first_difference(first.values, trial.values) if step else trial.fails(first))

    with case.aside("to find the generator that is not seeded"):
        again = noise.run(other.conditions._replace(last_step=step), None if step else first)
        if first_difference(again.values, other.values) if step else again.result != other.result:
            return reseeded, None  # One seed gave two results, so seeding is not the cause.
        groups = [[name] for name in loaded if matter([name])]
        if not (groups := groups or ([loaded] if loaded[1:] and matter(loaded) else [])):
            return agreed, None  # The program reads gpudet's seed on purpose.
    lab = Lab(noise.run, noise.fresh, Subject(case.schedule, (), 0, case.budget), reseeded)

    def traced(group: list[str], which: int, change: Callable[[Conditions], Conditions]) -> Trial:
        return run(group if which else (), change(usual))

    sources: list[Source] = []
    case.begin_stage("experiment")
    case.allow(1)
    for group in groups if options.diagnose else ():
        with problems.contained("find the line that draws"), suppress(Halt):
            sources += [_source(x, group) for x in locate.between(lab, partial(traced, group))[:1]]
    names = [name for group in groups for name in group]
    case.last_step = step
    evidence = (
        f"The program draws from {phrases.generators(names)} without seeding it first. When gpudet "
        f"seeds it, {agreed.runs} runs agree, and another seed changes the results."
    )
    facts = [Fact.ADVICE(text=text) for text in (evidence, *([] if sources else [_advice(names)]))]
    return reseeded, Diagnosis(Cause.UNSEEDED_ENTROPY, tuple(sources), evidence=tuple(facts))


def _source(found: Source, generators: Sequence[str]) -> Source:
    """Add the remedy to a source. Keep its op only if that belongs to the unseeded library."""
    place = found.place
    if not (place.phase or (place.op or "").startswith(tuple(generators))):
        place = place._replace(op=None)
    evidence = () if found.place.op else found.evidence
    return Source(place, 0, evidence, (Fact.ADVICE(text=_advice(generators)),))


def _advice(generators: Sequence[str]) -> str:
    calls = (f"{_SEEDERS.get(name, f'{name}.seed')}(...)" for name in generators)
    return f"Call {' and '.join(calls)} before the first draw."
