"""Check a test against the baseline, and write the baseline."""

from collections.abc import Mapping
from typing import Any

from pytest_gpudet._devices import environment as audit
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.session.state import Session
from pytest_gpudet._libraries import registry
from pytest_gpudet._runs.trials import Trial
from pytest_gpudet._values.baseline import Baseline, entry_for


def check(case: Case, trial: Trial) -> tuple[str, str | None]:
    """Returns "same", "changed", "new" or "empty", and the text of a failure."""
    session, baseline = case.session, case.session.baseline
    entry = entry_for(trial.conditions.seed, trial.values)
    lines = baseline.mismatches(case.name.stable, entry) if baseline else None
    if baseline is None or lines is None:
        return "new" if trial.values else "empty", None
    if not lines:
        return "same", None
    if session.options.baseline_update:
        return "changed", None
    assert session.options.baseline is not None
    file = session.names.path_argument(session.options.baseline)
    changes = _changes(session, baseline)
    return "changed", "\n".join(
        [
            f"The values differ from the baseline in {file}.\n",
            *(f"  {line}" for line in lines),
            "\nSince it was written, " + ("this changed:" if changes else "no version changed."),
            *(f"  {line}" for line in changes),
            "If the new values are right, store them with --gpudet-baseline-update.",
        ]
    )


def _changes(session: Session, baseline: Baseline) -> list[str]:
    machine = audit.flat(audit.machine(session.devices.discovery))
    stored = dict(baseline.environment)
    old_settings = audit.flat({"settings": stored.pop("settings", {})})
    old_machine, settings = audit.flat(stored), audit.settings(registry.loaded())
    # A setting that only one side has belongs to a library that only one side had loaded.
    return [
        *audit.changes(old_machine, machine, old_machine.keys() | machine.keys()),
        *audit.changes(old_settings, settings, old_settings.keys() & settings.keys()),
    ]


def update(session: Session, entries: Mapping[str, Any], environment: dict[str, Any]) -> None:
    """Read the file anew, so that what another invocation has stored meanwhile is kept."""
    path = session.options.baseline
    assert path is not None
    baseline = Baseline.read(path) if path.exists() else Baseline(session.base_seed)
    if baseline.seed != session.base_seed:
        raise OSError(f"it was replaced meanwhile by one with seed {baseline.seed}")
    for name, entry in entries.items():
        if entry["values"]:
            baseline.tests[name] = entry
        else:
            baseline.tests.pop(name, None)
    baseline.environment = environment
    baseline.write(path)
