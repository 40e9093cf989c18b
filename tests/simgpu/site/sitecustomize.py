"""Python imports this at start-up, from PYTHONPATH. It loads nothing until a library is."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


class _Finder:
    """Offers the simulator as `simgpu`, since the command may have its own `tests`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name == "simgpu":
            return PathFinder.find_spec(name, [os.environ["SIMGPU_PACKAGES"]])
        if name.startswith(("cupy.", "cupy_backends.")):
            patch = __import__("simgpu.install").install.PATCHES.get(name)
        elif name in ("torch", "torch._C") and os.environ.get("SIMGPU_TORCH"):
            patch = __import__("simgpu.pytorch").pytorch.PATCHES[name]
        else:
            return None
        spec = PathFinder.find_spec(name, path) if patch else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _run_the_one_we_hide() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = PathFinder.find_spec(__name__, others)
    if spec and isinstance(spec.loader, SourceFileLoader):
        module = ModuleType(__name__)
        module.__file__ = spec.origin
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Finder())
_run_the_one_we_hide()
