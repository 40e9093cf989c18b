"""Run under `gpuops.torch.enforce()`, or another setting of PyTorch, once that is imported."""

import os
from pathlib import Path

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._libraries.loading import Overlay
from pytest_gpudet._libraries.torch import ENFORCE, Torch
from pytest_gpudet._patching.attributes import Undo, replace_variable, together

VARIABLE = "GPUDET_ENFORCE"  # which the sitecustomize in `_SITE` reads
_SITE = str(Path(__file__).parents[1] / "_program" / "site")


def applied(setting: str) -> Overlay:
    """Apply a setting, written as the user would write it, until the result is closed."""

    def change(library: Library) -> Undo | None:
        return library.apply_setting(setting) if isinstance(library, Torch) else None

    return registry.overlay(f"apply {setting} to", change)


def begin() -> Undo:
    """Apply --gpudet-enforce in this process and in its Python children, until undone."""
    path = os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")]))
    variables = replace_variable("PYTHONPATH", path), replace_variable(VARIABLE, "1")
    return together(applied(ENFORCE).close, *variables)
