"""Keep JAX from preallocating 75% of a GPU that gpudet's other processes will need."""

import importlib.util
import os
import sys

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._patching.attributes import Undo, replace_variable

VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"


class Preallocation:
    """Turns preallocation off as late as possible, so that a conftest can make its own choice."""

    def __init__(self) -> None:
        self._undo: Undo | None = None
        self._at_import = registry.overlay("turn off preallocation in", self._on_load)

    @property
    def turned_off(self) -> bool:
        """Whether we have turned JAX's preallocation off, and it is still off."""
        return self._undo is not None and os.environ.get(VARIABLE) == "false"

    def _on_load(self, library: Library) -> None:
        if library.preallocates:
            self._set()

    def turn_off(self) -> None:
        """Turn JAX's preallocation off, if JAX is installed."""
        self._at_import.close()
        if "jax" in sys.modules or importlib.util.find_spec("jax"):
            self._set()

    def _set(self) -> None:
        if VARIABLE not in os.environ:
            self._undo = replace_variable(VARIABLE, "false")

    def close(self) -> None:
        self._at_import.close()
        if self._undo is not None:
            self._undo()
