"""Find and compile a script or a module as `python` would."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from pytest_gpudet._patching import ownership
from pytest_gpudet._program.top_level import TopLevel


class ProgramError(Exception):
    """The program could not be started, or it chose to exit with an error."""


class MissingModule(ProgramError):
    """The module after `-m` does not exist, which is a usage error."""


def prepare(program: Sequence[str]) -> None:
    """Set the arguments and the path. `program` is the words that would follow `python`."""
    is_module = program[0] == "-m"
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program[0]))
    sys.argv = ["-m", *program[2:]] if is_module else list(program)
    sys.orig_argv = [sys.executable, *program]
    sys.path.insert(0, folder)
    for file in Path(folder).glob("*.py"):  # one may have the name of a module that we imported
        origin = getattr(getattr(sys.modules.get(file.stem), "__spec__", None), "origin", None)
        if origin not in (None, "built-in", "frozen", str(file)) and file.stem != "__main__":
            del sys.modules[file.stem]


def load(program: Sequence[str], main: ModuleType, top: TopLevel) -> CodeType:
    """Return the program's code, and give `main` the attributes that go with it."""
    __tracebackhide__ = True
    if program[0] == "-m":
        code = _load_module(main, program[1], top)
    else:
        main.__file__ = file = os.path.abspath(program[0])
        code = top.compile(Path(file).read_bytes(), file)
    if not _is_a_launcher(program):
        ownership.adopt(code.co_filename)
    return code


def _load_module(main: ModuleType, name: str, top: TopLevel) -> CodeType:
    __tracebackhide__ = True
    try:
        spec: Any = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(name := f"{name}.__main__")
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # its package exists, and failed to import
            raise
        spec, name = None, error.name or name
    if spec is None or (code := spec.loader.get_code(spec.name)) is None:
        raise MissingModule(f"there is no module named {name}")
    main.__spec__, main.__loader__, main.__package__ = spec, spec.loader, spec.parent
    main.__file__ = sys.argv[0] = spec.origin
    assert isinstance(code, CodeType)
    source = spec.loader.get_source(spec.name)
    return code if source is None else top.compile(source, code.co_filename)


def _is_a_launcher(program: Sequence[str]) -> bool:
    """Return True for a module that runs the user's program, as `torch.distributed.run` does."""
    return program[0] == "-m" and (program[1].startswith("torch.") or bool(scripts_among(program)))


def scripts_among(words: Sequence[str]) -> list[str]:
    return [each for each in words if each.endswith(".py") and os.path.isfile(each)]
