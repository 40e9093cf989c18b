"""Keep the runs after the first out of experiment trackers, by the trackers' own variables."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}
_ON_THE_SERVER = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID")
_REGISTERING = (
    rb"(POST|PATCH|DELETE) \S*/(registered-models|model-versions)/(?!get|search|generate)"
)


def switched_off(
    environ: Mapping[str, str], scratch: Path, *, registers_models: bool
) -> dict[str, str]:
    """Return the environment for a later run.

    MLflow has no switch, so what it would send to a server goes to `scratch`. A program that only
    reads the model registry keeps the real one, since it may load its model from there.
    """
    found, stand_in = {**environ, **_OFF}, f"file:{scratch}"
    tracking, registry = (_server(environ, f"MLFLOW_{x}_URI") for x in ("TRACKING", "REGISTRY"))
    if tracking:
        found = {name: value for name, value in found.items() if name not in _ON_THE_SERVER}
        found["MLFLOW_TRACKING_URI"] = stand_in
        found.setdefault("MLFLOW_REGISTRY_URI", tracking)
    if registers_models:
        found["MLFLOW_REGISTRY_URI"] = stand_in
    return found | ({"MLFLOW_ALLOW_FILE_STORE": "true"} if tracking or registry else {})


def _server(environ: Mapping[str, str], name: str) -> str | None:
    value = environ.get(name, "")
    return value if value and not value.startswith(("file:", "sqlite:", os.sep, ".")) else None


class ModelRegistry:
    """Finds out whether this process writes to the model registry of an MLflow server."""

    def __init__(self) -> None:
        self.was_written = False
        if any(_server(os.environ, f"MLFLOW_{each}_URI") for each in ("TRACKING", "REGISTRY")):
            sys.addaudithook(self._hear)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "http.client.send" and isinstance(arguments[1], bytes):
            self.was_written |= re.match(_REGISTERING, arguments[1]) is not None
