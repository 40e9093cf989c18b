"""Check a test against the baseline, and write the baseline."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pytest_gpudet._devices import environment
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.session.state import Session
from pytest_gpudet._report.result import BaselineCheck
from pytest_gpudet._runs.trials import Trial
from pytest_gpudet._values.baselines.baseline import Baseline, entry_for, with_numbers
from pytest_gpudet._values.files import updating
from pytest_gpudet._values.phrases import some


def check(case: Case, trial: Trial) -> BaselineCheck:
    session, name = case.session, case.name.stable
    baseline, options = session.baseline, session.options
    entry = entry_for(trial.conditions.seed, trial.values, everything=options.values != "auto")
    unordered = {key.name for key, leaf in trial.values.items() if leaf.unordered}
    to_store = (name, with_numbers(entry, trial.values)) if options.baseline_update else None
    leaves = {str(key): leaf for key, leaf in trial.values.items()}
    dropped = [*map(str, case.dropped), *trial.left_out]
    lines = baseline and baseline.mismatches(name, entry, unordered, dropped, leaves)
    if baseline and baseline.tests and lines is None and case.is_program and not to_store:
        lines = [_no_entry(baseline, name)]
    if baseline is None or lines is None:
        return BaselineCheck("new" if trial.values else "empty", entry=to_store)
    needs_all = not trial.values and "all" in baseline.tests.get(name, {}).keys() - entry.keys()
    if not (lines or trial.values) or (needs_all and to_store):
        return BaselineCheck("empty", entry=to_store)
    if not lines or options.baseline_update:
        return BaselineCheck("changed" if lines else "same", entry=to_store)
    assert options.baseline is not None
    file = session.names.path_argument(options.baseline)
    now = environment.machine(session.devices.discovery)
    now["settings"] = session.program_settings or environment.settings()
    changes = _changes(baseline.environment_of(name), now) if name in baseline.tests else ()
    return BaselineCheck("changed", file, tuple(lines), changes, needs_all_values=needs_all)


def why_unused(session: Session, states: Collection[str], passed: Collection[str]) -> str | None:
    """Say why no test was compared, if the baseline was meant for the tests that passed."""
    if session.baseline is None or "same" in states or "changed" in states:
        return None
    if session.options.test_seed is not None:  # as in a reproduce command
        return None
    stored, root = session.baseline.tests, session.config.rootpath
    if skipped := [each for each in passed if each in stored]:
        return f"it has {some(skipped, 1)}, which ran unseeded or at another test seed"
    files = {each.partition("::")[0] for each in stored}
    if (
        "new" in states
        and files
        and all(x.endswith(".py") and not (root / x).exists() for x in files)
    ):
        return f"the rootdir has none of its files, such as {min(files)}"
    return None


def _no_entry(baseline: Baseline, name: str) -> str:
    if name in baseline.tests:
        seed = baseline.tests[name]["seed"]
        return f"The baseline was stored at the test seed {seed}, so nothing was compared."
    program, *others = (each.removesuffix("::__main__") for each in (name, *baseline.tests))
    return f"The baseline has no entry for {program}, only for {some(others, 5)}."


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> tuple[str, ...]:
    (old_machine, old_settings), (machine, settings) = map(_flattened, (before, after))
    # A setting that only one side has belongs to a library that only one side had loaded.
    return (
        *environment.changes(old_machine, machine, old_machine.keys() | machine.keys()),
        *environment.changes(old_settings, settings, old_settings.keys() & settings.keys()),
    )


def _flattened(described: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    machine = dict(described)
    settings = environment.flat({"settings": machine.pop("settings", {})})
    return environment.flat(machine), settings


def update(path: Path, seed: int, entries: Mapping[str, Any], described: dict[str, Any]) -> None:
    """Reread the file before writing, to keep what another invocation has stored meanwhile."""
    with updating(path):
        baseline = Baseline.read(path) if path.exists() else Baseline(seed)
        if baseline.seed != seed:
            raise OSError(f"it was replaced meanwhile by one with seed {baseline.seed}")
        if _changes(baseline.environment, described):
            baseline.keep_environment()
        baseline.update(entries, described)
        baseline.write(path)
