"""Start another pytest with the user's configuration. It never outlives this process."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from pytest_gpudet._files import overwrites
from pytest_gpudet._harness.config import child
from pytest_gpudet._libraries import problems
from pytest_gpudet._processes.imports import Import, Recorder
from pytest_gpudet._processes.parents import Interpreter, Parent, Supervisor
from pytest_gpudet._processes.protocol import Word
from pytest_gpudet._runs.serialize import Request
from pytest_gpudet._runs.trials import Halt, Process
from pytest_gpudet._seeding.seeds import hash_seed

_HANDED_DOWN = ("GPUDET_LEASES", "XLA_PYTHON_CLIENT_PREALLOCATE")
# A library that is imported ahead may import one that is also a plugin of pytest's.
_ALREADY_IMPORTED = "-Wignore::pytest.PytestAssertRewriteWarning"


def handed_down() -> dict[str, str]:
    """Return the variables that we have set since the start, and that a child needs too."""
    return {name: os.environ[name] for name in _HANDED_DOWN if name in os.environ}


def put_back_files(folder: Path) -> None:
    """Restore what a pytest that reports through this folder has overwritten or deleted."""
    if problem := overwrites.put_back(folder):
        problems.listener(problem)


class Launcher:
    """Has the parents of this pytest's fresh processes, and knows what they can import ahead."""

    def __init__(self, config: pytest.Config, environ: Mapping[str, str], path: list[str]) -> None:
        """`environ` and `path` are this process's, before any conftest changed them."""
        self._config, self._environ, self._path = config, environ, path
        self.supervisor = Supervisor()
        self.imports: list[Import] = []
        self._imports_before: dict[object, int] = {}  # by a module's path, or a test's node id
        self._recording = ExitStack()
        self._early: tuple[int, Parent] | None = None  # with its hash seed
        self._is_for_one_module = False
        config.add_cleanup(self.supervisor.close_all)
        config.add_cleanup(self._recording.close)

    def record_imports(self) -> None:
        """Note the libraries that this process imports, until its first test has ended."""
        self._recorder = Recorder(self._recording)
        self.imports = self._recorder.imports
        self._config.pluginmanager.register(self)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            self._imports_before.setdefault(collector.path, len(self.imports))
        if self._is_for_one_module and len(self._imports_before) > 1:
            self._drop_early()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._is_for_one_module and len(session.items) > 1:
            self._recorder.listener = None  # the first test's imports may pollute a later test

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._imports_before.setdefault(nodeid, len(self.imports))

    def pytest_runtest_logfinish(self) -> None:
        self._recording.close()
        self._config.pluginmanager.unregister(self)

    def imports_of(self, item: pytest.Item) -> list[Import]:
        """Return the imports that came before any other module or test, which may be polluters."""
        own = item.path, item.nodeid
        others = (count for key, count in self._imports_before.items() if key not in own)
        return self.imports[: next(others, None)]

    def control_process(self, base_seed: int) -> Process:
        """Describe a process with this one's hash seed if that is known, to serve as a control."""
        given = self._environ.get("PYTHONHASHSEED", "")
        return Process(int(given) if given.isdecimal() else hash_seed(base_seed, -1), parent=0)

    def second_process(self, base_seed: int) -> Process:
        """Describe the audit's second interpreter."""
        given = self._environ.get("PYTHONHASHSEED")
        seeds = (hash_seed(base_seed, n) for n in (-2, -3))
        return Process(next(each for each in seeds if str(each) != given))

    def start_early(self, process: Process, *, for_one_module: bool) -> None:
        """Start a parent that imports each library just after we do, while a core is spare."""
        self._early = process.hash_seed, (parent := self.start(process))
        self._recorder.listener, self._is_for_one_module = parent.import_ahead, for_one_module

    def take_early(self, process: Process) -> Parent | None:
        """Return that parent, if it was started with this hash seed and is still unused."""
        if self._early is None or self._early[0] != process.hash_seed:
            return None
        (_, parent), self._early = self._early, None
        return parent

    def _drop_early(self) -> None:
        if self._early is not None:
            self.supervisor.close(self._early[1])
        self._early = self._recorder.listener = None

    def start(self, process: Process | None) -> Parent:
        """Start a parent. With no `process`, its environment is the one that the user gave us."""
        env, under = dict(self._environ), process.under if process else ()
        env |= {"PYTHONHASHSEED": str(process.hash_seed), **process.env} if process else {}
        cwd = self._config.invocation_params.dir
        interpreter = Interpreter([*under, sys.executable], child.__name__, self._path, env, cwd)
        if under:  # compute-sanitizer is to see the very process that it starts
            interpreter = interpreter._replace(forks=False)
        with _starting():
            folder = Path(tempfile.mkdtemp(prefix="gpudet-"))
            return self.supervisor.adopt(Parent(folder, interpreter))

    @contextmanager
    def launch(
        self,
        parent: Parent,
        request: Request,
        env: Mapping[str, str],
        typed: Sequence[str] | None = None,
    ) -> Iterator[Path]:
        """Fork a pytest with this one's path and arguments, or else as `pytest *typed`.

        The parent must be ready. This yields the folder through which the pytest talks to us. It
        is killed as the block ends, along with whatever its tests started.
        """
        with ExitStack() as stack:
            with _starting():
                scratch = tempfile.TemporaryDirectory(dir=parent.folder, ignore_cleanup_errors=True)
                folder = Path(stack.enter_context(scratch))
                variables: dict[str, str | None] = {**handed_down(), **env}
                if typed:
                    variables.setdefault("PYTHONHASHSEED", self._environ.get("PYTHONHASHSEED"))
                arguments = self._arguments(folder, typed)
                order = child.Order(request, folder, arguments, variables, is_typed=bool(typed))
                stack.callback(put_back_files, folder)
                stack.callback(self.supervisor.end_run, parent)
                parent.begin_run(order, request.descriptors)
            yield folder

    def _arguments(self, folder: Path, typed: Sequence[str] | None) -> list[str]:
        config = self._config
        ours = ["-o", f"cache_dir={folder / 'cache'}"] if hasattr(config, "cache") else []
        if hasattr(config.option, "no_cov"):
            ours.append("--no-cov")
        given = [*(typed or map(str, config.invocation_params.args))]
        given.insert(given.index("--") if "--" in given else len(given), _ALREADY_IMPORTED)
        return [*ours, *given]

    def wait_for_exit(self, parent: Parent, seconds: float) -> bool:
        return self.supervisor.wait(lambda: Word.EXITED in parent.heard, seconds)


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Halt(f"Cannot start a fresh process: {error}") from None
