"""The runner for fresh processes: a new pytest with the user's configuration, run to a deadline."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._devices.device import release_memory
from pytest_gpudet._diagnosis.diagnosis import Diagnosis
from pytest_gpudet._harness.config.startup import REQUEST
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.session.reproduce import Command
from pytest_gpudet._runs import serialize
from pytest_gpudet._runs.rates import Tally
from pytest_gpudet._runs.serialize import Request
from pytest_gpudet._runs.trials import Halt, Process, Trial
from pytest_gpudet._seeding.seeds import hash_seed

_WITH_PATH = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "import pytest; sys.exit(pytest.main())"
)
_LEAST_PATIENCE = 60.0  # seconds for a planned run, however small the budget for reruns
_TRIES = 3  # of a command whose failure comes by chance
_BY_CHANCE = ("nondeterministic", "race", "unordered-sum", "process-dependent")
_TAIL = 2000
_HANDED_DOWN = ("GPUDET_LEASES", "XLA_PYTHON_CLIENT_PREALLOCATE")
_KILLED = -9
_SHORTAGE = (
    "A fresh process ran out of memory or could not get the device, beside this one. That says "
    "nothing about the test."
)


class Fresh:
    """A `FreshRunner` for one test."""

    def __init__(self, case: Case) -> None:
        self._case, self._session = case, case.session

    @property
    def hash_seed(self) -> int:
        """This process's own if it is known, so that a control differs from it in nothing."""
        given = self._session.start.environ.get("PYTHONHASHSEED", "")
        return int(given) if given.isdecimal() else hash_seed(self._case.seed, -1)

    def __call__(
        self, process: Process, runs: Sequence[Conditions], reference: Trial | None = None
    ) -> list[Trial]:
        session, names = self._session, self._session.names
        self._case.announce(runs[0].seed)
        earlier = session.earlier() if process.before else {}
        nodes = [*(earlier[name] for name in process.before), self._case.item]
        files = {names.of(_file_of(each)).argument: None for each in session.as_imported(nodes)}
        request = Request(
            self._case.name.stable,
            process,
            runs,
            files=list(files),
            base_seed=session.base_seed if process.base_seed is None else process.base_seed,
            digests={key: x.digest for key, x in reference.values.items()} if reference else None,
        )
        program = ["-c", _WITH_PATH, json.dumps(session.start.path)]
        arguments = [str(word) for word in session.config.invocation_params.args]
        builds = session.isolation.builds.worker_variable(always=True)
        if not process.before:
            builds |= session.isolation.builds.variables(self._case.item)
        env = {"PYTHONHASHSEED": str(process.hash_seed), **builds, **process.env}
        with self._pytest(program, arguments, env, request) as (folder, status):
            trials = serialize.read_trials(folder, process)
            if shortage := next(filter(None, (trial.shortage for trial in trials)), None):
                raise Halt(f"{_SHORTAGE}\n{shortage}")
            if trials and reference and _fell_back_to_cpu(reference, trials[0]):
                raise Halt(f"{_SHORTAGE}\nIts values came from the CPU, and ours from a GPU.")
            if len(trials) == len(runs):
                return trials
            if (skipped := folder / serialize.SKIPPED).exists() and not trials:
                return [Trial(runs[0], skipped=skipped.read_text("ascii"), process=process)]
            output = (folder / "output").read_text("utf-8", "replace").strip()[-_TAIL:]
            if status == _KILLED:
                raise Halt("A fresh process was killed, as one is that runs out of memory.")
            if status in range(6) and not (folder / serialize.STARTED).exists():
                raise Halt(f"A fresh process did not get to this test. It said:\n{output}")
        crash = f"The process ended abruptly, with status {status}.\n{output}"
        return [*trials, Trial(runs[len(trials)], error=crash, process=process)]

    def verify(self, command: Command, diagnosis: Diagnosis, seed: int) -> Tally:
        """Run a reproduce command, and count how often it makes this test fail."""
        tally = Tally()
        wanted = _TRIES if diagnosis.cause in _BY_CHANCE and not diagnosis.direct else 1
        self._case.allow(1)
        self._case.begin_stage("try of the reproduce command")
        with contextlib.suppress(Halt):
            while tally.runs < wanted or (not tally.failures and tally.runs < _TRIES):
                self._case.announce(seed)
                # -P: the `pytest` command does not put the current folder on the path.
                with self._pytest(
                    ["-P", "-m", "pytest"],
                    command.arguments,
                    command.env,
                    Request(self._case.name.stable),
                ) as done:
                    tally.runs += 1
                    tally.failures += (done[0] / serialize.FAILED).exists()
        return tally

    @contextlib.contextmanager
    def _pytest(
        self,
        program: Sequence[str],
        arguments: Sequence[str],
        env: Mapping[str, str],
        request: Request,
    ) -> Iterator[tuple[Path, int]]:
        session = self._session
        if not session.devices.broken:
            release_memory(self._case.devices)
        with contextlib.ExitStack() as stack:
            try:
                scratch = tempfile.TemporaryDirectory(prefix="gpudet-", ignore_cleanup_errors=True)
                folder = Path(stack.enter_context(scratch))
                serialize.write_request(folder, request)
                # Before the user's arguments, which may end in "--".
                ours = ["-o", f"cache_dir={folder / 'cache'}"] * hasattr(session.config, "cache")
                ours += ["--no-cov"] * hasattr(session.config.option, "no_cov")
                handed_down = {
                    name: os.environ[name] for name in _HANDED_DOWN if name in os.environ
                }
                under = request.process.under if request.process else ()
                status = self._wait(
                    [*under, sys.executable, *program, *ours, *arguments],
                    {**session.start.environ, **handed_down, **env, REQUEST: str(folder)},
                    folder / "output",
                )
            except OSError as error:
                raise Halt(f"Cannot start a fresh process: {error}") from None
            yield folder, status

    def _wait(self, command: list[str], env: dict[str, str], output: Path) -> int:
        case, budget = self._case, self._session.options.budget
        planned = case.stage == "run"
        patience = max(budget, _LEAST_PATIENCE) if planned else case.time_left()
        with output.open("wb") as file:
            child = subprocess.Popen(
                command,
                cwd=self._session.config.invocation_params.dir,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            return child.wait(patience)
        except subprocess.TimeoutExpired:
            if planned:
                raise Halt(
                    f"It did not finish in {patience:g} s. --gpudet-budget sets the limit."
                ) from None
            raise case.out_of_time() from None
        finally:
            _kill_group(child)


def _fell_back_to_cpu(ours: Trial, theirs: Trial) -> bool:
    """As JAX does by itself, and many suites do, when a GPU cannot be had."""
    here, there = (any(x.from_gpu for x in each.values.values()) for each in (ours, theirs))
    return here and not there and bool(theirs.values) and theirs.error is None


def _file_of(item: Any) -> Any:
    return next(node for node in item.listchain() if node.path == item.path)


def _kill_group(child: "subprocess.Popen[bytes]") -> None:
    """The child, and whatever its tests started."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(child.pid)], capture_output=True)
        else:
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.wait()
