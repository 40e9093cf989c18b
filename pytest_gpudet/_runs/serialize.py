"""How a fresh process and its parent talk: pickles in a private temporary folder."""

import pickle
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._runs.trials import Process, Trial
from pytest_gpudet._values.recorder import Key

STARTED, FAILED, SKIPPED = "started", "failed", "skipped"  # files that tell how far it got
IMPORTS = "imports"  # the file with the libraries that it had to import
_TRIALS = "trials"


class Request(NamedTuple):
    """What a fresh process is to do. With no `process`, it just runs its command line."""

    test: str  # its stable name
    process: Process | None = None
    runs: Sequence[Conditions] = ()
    files: Sequence[str] = ()  # to collect
    base_seed: int = 0
    digests: Mapping[Key, str] | None = None  # the first values unlike these are sent whole
    first_run: object = None  # what is known of a program, for a try of its reproduce command
    loans: Sequence[Any] = ()  # and the parents that its runs may be forked from
    descriptors: Sequence[int] = ()
    """Those of the loans. With a `process`, it is a pipe on which further requests will come."""


def append_trial(folder: Path, trial: Trial, with_data: Container[Key]) -> None:
    values = {
        key: leaf._replace(data=leaf.data if key in with_data else None)
        for key, leaf in trial.values.items()
    }
    with (folder / _TRIALS).open("ab") as file:
        pickle.dump(replace(trial, values=values, details=None), file, protocol=5)


def take_trials(folder: Path, process: Process) -> list[Trial]:
    """Read as many as were written whole, and remove them."""
    trials: list[Trial] = []
    try:
        with (folder / _TRIALS).open("rb") as file:
            while True:
                trials.append(replace(pickle.load(file), process=process))
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):
        (folder / _TRIALS).unlink(missing_ok=True)
        return trials
