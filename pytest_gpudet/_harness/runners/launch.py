"""Start another pytest with the user's configuration. It never outlives this process."""

import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pytest_gpudet._harness.config.startup import REQUEST
from pytest_gpudet._harness.session.state import Session
from pytest_gpudet._runs import serialize
from pytest_gpudet._runs.serialize import Request
from pytest_gpudet._runs.trials import Halt

_WITH_PATH = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "import pytest; sys.exit(pytest.main())"
)
_HANDED_DOWN = ("GPUDET_LEASES", "XLA_PYTHON_CLIENT_PREALLOCATE")
_TAIL = 2000
# Its input closes when we die, however that happens. It then ends the child's whole group.
_WATCHDOG = 'read nothing; kill -9 "-$1"; rm -rf -- "$2"'


class Launched(NamedTuple):
    process: "subprocess.Popen[bytes]"
    folder: Path  # through which it talks to us

    def last_words(self) -> str:
        return (self.folder / "output").read_text("utf-8", "replace").strip()[-_TAIL:]


def handed_down() -> dict[str, str]:
    """Return the variables that we have set since the start, and that a child needs too."""
    return {name: os.environ[name] for name in _HANDED_DOWN if name in os.environ}


@contextmanager
def launch(
    session: Session, request: Request, env: Mapping[str, str], typed: Sequence[str] | None = None
) -> Iterator[Launched]:
    """Start a pytest with this one's path and arguments, or else as `pytest *typed`.

    It is killed as the block ends, along with whatever its tests started.
    """
    config = session.config
    # -P: the `pytest` command does not put the current folder on the path.
    python = ["-P", "-m", "pytest"] if typed else ["-c", _WITH_PATH, json.dumps(session.start.path)]
    under = request.process.under if request.process else ()
    with ExitStack() as stack:
        try:
            scratch = tempfile.TemporaryDirectory(prefix="gpudet-", ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(scratch))
            serialize.write_request(folder, request)
            ours = ["-o", f"cache_dir={folder / 'cache'}"] if hasattr(config, "cache") else []
            if hasattr(config.option, "no_cov"):
                ours.append("--no-cov")
            # Ours come first, since the user's may end in "--".
            arguments = [*ours, *(typed or map(str, config.invocation_params.args))]
            with (folder / "output").open("wb") as output:
                child = subprocess.Popen(
                    [*under, sys.executable, *python, *arguments],
                    cwd=config.invocation_params.dir,
                    env={**session.start.environ, **handed_down(), **env, REQUEST: str(folder)},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                    pass_fds=request.pipes or (),
                )
            stack.callback(_kill_group, child)
            if sys.platform != "win32":
                stack.enter_context(_watchdog(child.pid, folder))
            if request.first_run:  # it must restore the program's files before it ends
                stack.callback(child.wait)
                stack.callback(child.terminate)
        except OSError as error:
            raise Halt(f"Cannot start a fresh process: {error}") from None
        yield Launched(child, folder)


@contextmanager
def _watchdog(group: int, folder: Path) -> Iterator[None]:
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG, "gpudet-watchdog", str(group), str(folder)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        close_in_forks(watchdog.stdin)
        try:
            yield
        finally:
            watchdog.kill()


def close_in_forks(pipe: Any) -> None:
    """Keep the processes that tests fork from holding our end of a pipe open."""
    _pipes().add(pipe)


@functools.cache
def _pipes() -> "weakref.WeakSet[Any]":
    pipes: weakref.WeakSet[Any] = weakref.WeakSet()
    os.register_at_fork(after_in_child=lambda: [each.close() for each in pipes])
    return pipes


def _kill_group(child: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError):
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(child.pid)], capture_output=True)
        else:
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.wait()
