"""Trials as files, from a fresh process to its parent: JSON, and raw bytes beside it."""

import json
from pathlib import Path
from typing import Any

from pytest_gpudet._runs.trials import Conditions, Process, Trial
from pytest_gpudet._values.recorder import Key, Leaf, Values

REQUEST, TRIALS, FAILED = "request.json", "trials.jsonl", "failed"


def append_trial(folder: Path, trial: Trial, with_data: set[Key]) -> None:
    for index, (key, leaf) in enumerate(trial.values.items()):
        if key in with_data and leaf.data is not None:
            (folder / f"{index}.{leaf.digest}").write_bytes(leaf.data)
    line = {
        **{
            name: getattr(trial, name)
            for name in ("error", "skipped", "seconds", "sites", "settings", "operands")
        },
        "conditions": trial.conditions,
        "values": _encode(trial.values),
        "trace": _encode(trial.trace),
    }
    with (folder / TRIALS).open("a", encoding="ascii") as file:
        file.write(json.dumps(line) + "\n")


def read_trials(folder: Path, process: Process) -> list[Trial]:
    """As many as were written whole."""
    path, trials = folder / TRIALS, []
    for text in path.read_text("ascii").split("\n")[:-1] if path.exists() else ():
        line = json.loads(text)
        line["conditions"] = Conditions(*line["conditions"])
        line["values"], line["trace"] = (_decode(folder, line[key]) for key in ("values", "trace"))
        trials.append(Trial(**line, process=process))
    return trials


def _encode(values: Values) -> list[Any]:
    return [[key, leaf._replace(data=None)] for key, leaf in values.items()]


def _decode(folder: Path, entries: list[Any]) -> Values:
    values = {}
    for index, (key, fields) in enumerate(entries):
        leaf = Leaf(*fields)
        file = folder / f"{index}.{leaf.digest}"
        data = file.read_bytes() if file.exists() else None
        values[Key(*key)] = leaf._replace(shape=tuple(leaf.shape), data=data)
    return values
