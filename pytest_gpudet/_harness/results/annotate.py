"""What we add to pytest's reports: text under a failure, JUnit properties, and our record."""

from collections.abc import Mapping
from typing import Any

import pytest

from pytest_gpudet._harness.session.isolation import Pin

SECTION = "gpudet"
RECORD = "gpudet"  # the attribute of a test's last report; JSON builtins only, for xdist's sake


def new_record(nodeid: str, seed: int | None) -> dict[str, Any]:
    """A test's entry in the JSON report. Keys that begin with "_" are only for the summary."""
    return {
        "nodeid": nodeid,
        "outcome": None,
        "seed": seed,
        "devices": [],
        "runs": 1,
        "values": [],
        **dict.fromkeys(
            ("difference", "same_seed", "other_seeds", "cause", "culprit", "reproduce")
        ),
    }


def add_text(report: pytest.TestReport, text: str) -> None:
    if add_section := getattr(report.longrepr, "addsection", None):
        add_section(SECTION, text)
    elif isinstance(report.longrepr, str):
        report.longrepr += f"\n\n{text}"
    else:
        report.sections.append((SECTION, text))


def add_properties(report: pytest.TestReport, record: Mapping[str, Any]) -> None:
    if record["reproduce"] is not None:
        ours = {"gpudet_seed": record["seed"], "gpudet_reproduce": record["reproduce"]}
        others = [each for each in report.user_properties if each[0] not in ours]
        report.user_properties = [*others, *ours.items()]


def footer(seed: object, base_seed: object, command: object) -> str:
    return f"Seed {seed}, base seed {base_seed}.\nReproduce: {command}"


def pin_notes(left_alone: Mapping[str, tuple[Pin, bool]]) -> list[str]:
    return [
        f"{name} was left to the suite, which seeded it in {pin.by}."
        + " What this test drew from it depends on the tests before." * drew
        for name, (pin, drew) in left_alone.items()
    ]


def reproducing_scope(item: pytest.Item, left_alone: Mapping[str, tuple[Pin, bool]]) -> Any:
    """What must run for the test to draw the same numbers. None: all that was selected."""
    scopes = [pin.scope for pin, drew in left_alone.values() if drew]
    return None if None in scopes else min([item, *scopes], key=lambda node: len(node.listchain()))
