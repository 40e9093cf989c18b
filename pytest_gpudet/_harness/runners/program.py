"""What the harness needs from the runner of a program, which the `gpudet` command supplies."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from pytest_gpudet._diagnosis.diagnosis import Diagnosis
from pytest_gpudet._harness.session.reproduce import Command
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.noise import NoiseFilter
from pytest_gpudet._runs.rates import Tally
from pytest_gpudet._runs.trials import FreshRunner, Process, Runner


class SessionRunner(Runner, Protocol):
    """Makes the runs of one test or program."""

    halted: str | None

    def session(self) -> AbstractContextManager[None]:
        """Apply what lasts for all of the runs."""

    def wider_fixtures(self) -> dict[str, object]:
        """Return the values that the runs share, by name."""


class FreshProcesses(FreshRunner, Protocol):
    """Makes runs in fresh processes."""

    @property
    def hash_seed(self) -> int:
        """The hash seed of a control run."""

    def expect(self, processes: Sequence[Process]) -> None:
        """Prepare for the processes that will come next."""

    def verify(self, command: Command, diagnosis: Diagnosis, seed: int) -> Tally:
        """Run a reproduce command, and count how often it fails."""

    def close(self) -> None:
        """End the processes that were kept for further runs."""


class Program(SessionRunner, Protocol):
    diagnosis: Diagnosis | None  # if the planned runs have already shown the cause

    @property
    def fresh(self) -> FreshProcesses: ...

    @property
    def has_ops(self) -> bool:
        """True if it loads a library that shows us its ops."""

    def audit(self, noise: NoiseFilter, make_runs: Callable[[], Findings]) -> Findings:
        """Make the planned runs, and the further ones that only a program needs."""
