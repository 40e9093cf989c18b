"""Run a script or a module as `python` would, and leave the interpreter ready to do so again."""

import atexit
import importlib.util
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from pytest_gpudet._command import training
from pytest_gpudet._command.streams import flush_streams, own_streams
from pytest_gpudet._command.top_level import TopLevel
from pytest_gpudet._libraries import registry
from pytest_gpudet._patching import ownership
from pytest_gpudet._patching.attributes import replace
from pytest_gpudet._patching.callers import frame_owner
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._values.run import Run
from pytest_gpudet._values.unasked.held import take_variables

_LAST_WAIT = 1.0  # seconds for the threads of a program that was ended early


class ProgramError(Exception):
    """It could not be started, or it chose to exit with an error."""


class Ran(NamedTuple):
    """What is known of a run that has ended, beside its values."""

    sources: list[str]  # the user's files that it ran
    saved: dict[str, str]  # the files that it saved, by the names of their values


def run(program: Sequence[str], values: Run, *, quietly: bool) -> Ran:
    """Runs what would follow `python`, and gives `values` what it steps, saves and holds."""
    __tracebackhide__ = True
    is_module = program[0] == "-m"
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program[0]))
    with ExitStack() as stack:
        stack.enter_context(_as_found())
        stack.enter_context(own_streams(quietly=quietly))
        stack.enter_context(_siblings_first(folder))
        sys.argv = ["-m", *program[2:]] if is_module else list(program)
        main, top = ModuleType("__main__"), TopLevel(values)
        load = _load_module if is_module else _load_script
        code = load(main, program[is_module], top)
        if not _is_a_launcher(program):
            ownership.adopt(code.co_filename)
        sys.modules["__main__"], threads = main, set(threading.enumerate())
        stack.enter_context(_own_ending())
        with training.watching(values) as watched:
            try:
                _execute(code, main)
            except Exception:
                values.hear_children()
                if not values.steps.have_ended:  # else it only misses what it had yet to do
                    raise
            finally:
                top.finish()
            _join(set(threading.enumerate()) - threads, briefly=values.steps.have_ended)
            if values.steps.count:  # compiled code may have further steps to tell of
                registry.each("wait for", lambda library: library.synchronize(()))
        if not values.steps.alone:
            take_variables(vars(main), code, {})
        return Ran([code.co_filename, *_own_modules().values()], watched.files)


def _is_a_launcher(program: Sequence[str]) -> bool:
    """Whether it is a module that runs the user's program, as `torch.distributed.run` is."""
    if program[0] != "-m":
        return False
    scripts = (each for each in program[2:] if each.endswith(".py") and os.path.isfile(each))
    return program[1].startswith("torch.") or any(scripts)


def _join(threads: set[threading.Thread], *, briefly: bool) -> None:
    """`briefly`: it was ended early, so a thread may wait for it for ever."""
    for thread in threads:
        if not (thread.daemon or _is_a_pools(thread)):
            thread.join(_LAST_WAIT if briefly else None)
            if thread.is_alive():  # nor must the interpreter wait for it, as it ends
                replace(threading, "_shutdown", lambda: None)


def _execute(code: CodeType, main: ModuleType) -> None:
    __tracebackhide__ = True
    pid, status = os.getpid(), 1
    try:
        exec(code, vars(main))
        status = 0
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        if status:
            raise ProgramError(f"It ended with sys.exit({exit.code!r}).") from None
    except BaseException:
        if os.getpid() != pid:
            traceback.print_exc()
        raise
    finally:
        if os.getpid() != pid:  # a child that it forked must not go on as us
            flush_streams()
            os._exit(status)


@contextmanager
def _own_ending() -> Iterator[None]:
    """Its `atexit` functions are called as each run ends, and `os._exit` ends only that run."""
    pid, thread = os.getpid(), threading.get_ident()
    functions: list[partial[object]] = []

    def register(frame: FrameType, real: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if frame_owner(frame) is not ownership.Owner.USER:
            return real(function, *args, **kwargs)
        functions.append(partial(function, *args, **kwargs))
        return function

    def unregister(frame: FrameType, real: Any, function: object) -> None:
        functions[:] = [each for each in functions if each.func != function]
        real(function)

    def exit_now(frame: FrameType, real: Any, status: int) -> None:
        if (os.getpid(), threading.get_ident()) != (pid, thread):
            real(status)
        functions.clear()
        raise SystemExit(status)

    with ExitStack() as stack:
        stack.callback(patch(atexit, "register", register))
        stack.callback(patch(atexit, "unregister", unregister))
        stack.callback(patch(os, "_exit", exit_now))
        try:
            yield
        finally:
            while functions:
                functions.pop()()


@contextmanager
def _siblings_first(folder: str) -> Iterator[None]:
    """Even one with the name of a module that pytest has imported, such as `code.py`."""
    sys.path.insert(0, folder)
    hidden = {}
    for file in Path(folder).glob("*.py"):
        origin = getattr(getattr(sys.modules.get(file.stem), "__spec__", None), "origin", None)
        if origin not in (None, "built-in", "frozen", str(file)) and file.stem != "__main__":
            hidden[file.stem] = sys.modules.pop(file.stem)
    try:
        yield
    finally:
        sys.modules.update(hidden)


def _is_a_pools(thread: threading.Thread) -> bool:
    """It waits for work until the interpreter ends."""
    target = getattr(thread, "_target", None) or type(thread)
    return any(name in str(getattr(target, "__module__", "")) for name in ("concurrent", "loky"))


def _load_script(main: ModuleType, name: str, top: TopLevel) -> CodeType:
    __tracebackhide__ = True
    main.__file__ = file = os.path.abspath(name)
    return top.compile(Path(file).read_bytes(), file)


def _load_module(main: ModuleType, name: str, top: TopLevel) -> CodeType:
    __tracebackhide__ = True
    try:
        spec: Any = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(name := f"{name}.__main__")
    except ModuleNotFoundError as error:  # its package, or something that this imports
        spec, name = None, error.name or name
    if spec is None or (code := spec.loader.get_code(spec.name)) is None:
        raise ProgramError(f"There is no module named {name}.")
    main.__spec__, main.__loader__, main.__package__ = spec, spec.loader, spec.parent
    main.__file__ = sys.argv[0] = spec.origin
    assert isinstance(code, CodeType)
    source = spec.loader.get_source(spec.name)
    return code if source is None else top.compile(source, code.co_filename)


def _own_modules() -> dict[str, str]:
    """The files of the user's modules that are loaded, by name."""
    loaded = list(sys.modules.items())
    files = {name: str(getattr(x, "__dict__", {}).get("__file__")) for name, x in loaded}
    return {
        name: file
        for name, file in files.items()
        if file.endswith(".py") and ownership.owner(file) is ownership.Owner.USER
    }


@contextmanager
def _as_found() -> Iterator[None]:
    """The user's own modules are forgotten, so that each run starts them anew. Libraries stay."""
    modules, folder, variables = set(sys.modules), os.getcwd(), dict(os.environ)
    arguments, handlers = sys.argv, {x: signal.getsignal(x) for x in signal.valid_signals()}
    main, undo_path = sys.modules["__main__"], replace(sys, "path", list(sys.path))
    try:
        yield
    finally:
        for name in _own_modules().keys() - modules:
            del sys.modules[name]
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)
        sys.modules["__main__"] = main
        sys.argv = arguments
        undo_path()
        os.chdir(folder)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)
