"""Run a script or a module as `python` would, and leave the interpreter ready to do so again."""

import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from pytest_gpudet._patching import ownership
from pytest_gpudet._patching.attributes import replace
from pytest_gpudet._values.unasked.held import take_variables


class ProgramError(Exception):
    """It could not be started, or it chose to exit with an error."""


def run(program: Sequence[str], *, quietly: bool) -> None:
    """`program` is what would follow `python`. Its globals become values of the run in progress."""
    __tracebackhide__ = True
    is_module = program[0] == "-m"
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program[0]))
    with ExitStack() as stack:
        stack.enter_context(_as_found())
        stack.enter_context(_redirected([0, 1, 2] if quietly else [0]))
        sys.path.insert(0, folder)
        sys.argv = ["-m", *program[2:]] if is_module else list(program)
        main = ModuleType("__main__")
        code = _load_module(main, program[1]) if is_module else _load_script(main, program[0])
        ownership.adopt(code.co_filename)
        sys.modules["__main__"], threads = main, set(threading.enumerate())
        try:
            exec(code, vars(main))
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise ProgramError(f"It ended with sys.exit({exit.code!r}).") from None
        for thread in set(threading.enumerate()) - threads:
            if not (thread.daemon or _is_a_pools(thread)):
                thread.join()
        take_variables(vars(main), code, ())


def _is_a_pools(thread: threading.Thread) -> bool:
    """It waits for work until the interpreter ends."""
    target = getattr(thread, "_target", None) or type(thread)
    return any(name in str(getattr(target, "__module__", "")) for name in ("concurrent", "loky"))


def _load_script(main: ModuleType, name: str) -> CodeType:
    __tracebackhide__ = True
    main.__file__ = file = os.path.abspath(name)
    return compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)


def _load_module(main: ModuleType, name: str) -> CodeType:
    __tracebackhide__ = True
    spec: Any = importlib.util.find_spec(name)
    if spec is not None and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(name := f"{name}.__main__")
    if spec is None or (code := spec.loader.get_code(spec.name)) is None:
        raise ProgramError(f"There is no module named {name}.")
    main.__spec__, main.__loader__, main.__package__ = spec, spec.loader, spec.parent
    main.__file__ = sys.argv[0] = spec.origin
    assert isinstance(code, CodeType)
    return code


@contextmanager
def _as_found() -> Iterator[None]:
    """The user's own modules are forgotten, so that each run starts them anew. Libraries stay."""
    modules, folder, variables = set(sys.modules), os.getcwd(), dict(os.environ)
    saved = {name: getattr(sys, name) for name in ("argv", "stdin", "stdout", "stderr")}
    main, undo_path = sys.modules["__main__"], replace(sys, "path", list(sys.path))
    try:
        yield
    finally:
        for name in set(sys.modules) - modules:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if str(file).endswith(".py") and ownership.owner(str(file)) is ownership.Owner.USER:
                del sys.modules[name]
        sys.modules["__main__"] = main
        vars(sys).update(saved)
        undo_path()
        os.chdir(folder)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)


@contextmanager
def _redirected(descriptors: Sequence[int]) -> Iterator[None]:
    """To nowhere. No run gets any input, since only the first could."""

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()

    flush()
    with ExitStack() as stack, open(os.devnull, "r+b") as nowhere:
        for each in descriptors:
            stack.callback(os.close, saved := os.dup(each))
            stack.callback(os.dup2, saved, each)
            os.dup2(nowhere.fileno(), each)
        stack.callback(flush)
        yield
