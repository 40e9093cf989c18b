"""Keep the runs after the first out of experiment trackers, by the trackers' own variables."""

import os
import sys
from contextlib import ExitStack, suppress

from pytest_gpudet._patching.attributes import replace_variable

_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}


def switch_off(stack: ExitStack) -> None:
    """Switch them off until `stack` closes."""
    variables = dict(_OFF)
    # MLflow has no switch, so what it would send to a server goes to a folder that is then deleted.
    server = os.environ.get("MLFLOW_TRACKING_URI", "")
    if server and not server.startswith(("file:", "sqlite:", os.sep, ".")):
        variables |= _mlflow_stand_in(stack, server)
    for name, value in variables.items():
        stack.callback(replace_variable(name, value))


def _mlflow_stand_in(stack: ExitStack, server: str) -> dict[str, str]:
    import tempfile

    scratch = tempfile.TemporaryDirectory(prefix="gpudet-", ignore_cleanup_errors=True)
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # which only the server knows
        if name in os.environ:
            stack.callback(os.environ.__setitem__, name, os.environ.pop(name))
    return {
        "MLFLOW_TRACKING_URI": f"file:{stack.enter_context(scratch)}/mlruns",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_REGISTRY_URI": os.environ.get("MLFLOW_REGISTRY_URI", server),
    }


def finish() -> None:
    """End a run's session with wandb, which reads its variables once for each session."""
    if teardown := getattr(sys.modules.get("wandb"), "teardown", None):
        with suppress(Exception):
            teardown()
