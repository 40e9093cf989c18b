"""Each Python that a program starts imports this from PYTHONPATH, so its ranks need no edit.

It loads nothing until PyTorch is imported, and does nothing in a Python that lacks gpudet.
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

# As this Python started: a run that sets these for its children must not obey them itself.
_ORDERS = {"GPUDET_STEPS", "GPUDET_ENFORCE"}.intersection(os.environ)


def _call(module: str, function: str) -> None:
    try:
        ours = import_module(f"pytest_gpudet.{module}")
    except Exception:
        return
    getattr(ours, function)()


class _Finder:
    """Lets the other finders find PyTorch, and joins the run once that has loaded."""

    is_finding = False

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "torch" or self.is_finding or not _ORDERS:
            return None
        self.is_finding = True
        try:
            spec = find_spec(name)
        finally:
            self.is_finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_join(module: ModuleType) -> None:
                execute(module)
                vars(spec)["_initializing"] = False  # as Python is about to say
                if "GPUDET_ENFORCE" in _ORDERS and find_spec("gpuops"):
                    import_module("gpuops.torch").enforce()
                if "GPUDET_STEPS" in _ORDERS.intersection(os.environ):
                    _call("_program.training", "join")

            spec.loader.exec_module = execute_and_join  # type: ignore[method-assign]
        return spec


def _run_the_one_we_hide() -> None:
    here, ours = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    try:
        if find_spec(__name__) is not None:
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    try:
        _run_the_one_we_hide()
    finally:
        sys.meta_path.insert(0, _Finder())
    if "GPUDET_CONDITIONS" in os.environ and "RANK" in os.environ:
        _call("_conditions.children", "begin_in_rank")
