"""Everything that is reported about one test. Every output format is rendered from this."""

import base64
import pickle
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from pytest_gpudet._comparing.parting import Parting
    from pytest_gpudet._diagnosis.diagnosis import Diagnosis
    from pytest_gpudet._margins.margin import Margins
    from pytest_gpudet._patching.callers import Place
    from pytest_gpudet._runs.rates import SeedTally, Tally
    from pytest_gpudet._values.difference import Comparison


class Value(NamedTuple):
    name: str
    occurrence: int
    dtype: str
    shape: tuple[int, ...]
    digest: str


class FailedRun(NamedTuple):
    """The run at which a test failed, by raising or by giving different values."""

    number: int
    total: int
    device: str | None = None
    first_device: str | None = None
    hash_seed: int | None = None  # This is set if the run was in a fresh process.
    error: str | None = None  # what the fresh process raised, or why it could not run
    void: bool = False  # the run could not be made
    comparison: "Comparison | None" = None  # how its values differ from the first run's
    reseeded: bool = False  # its global generators had other seeds, as they would under `python`


class BaselineCheck(NamedTuple):
    state: Literal["same", "changed", "new", "empty"]
    file: str = ""
    mismatches: tuple[str, ...] = ()  # These are listed only if they fail the test.
    changes: tuple[str, ...] = ()  # how the environment has changed since the file was written
    entry: tuple[str, dict[str, Any]] | None = None  # the name and digests, for an update
    needs_all_values: bool = False  # The stored values are ones that this run did not collect.


class TraceCheck(NamedTuple):
    """The outcome of storing a test's trace, and of comparing it with a stored one."""

    is_stored: bool = False
    against: str = ""  # the folder of the stored traces
    parting: "Parting | None" = None
    problem: str | None = None  # why it could not be stored, or not compared
    is_exact: bool = False
    tolerance: float | None = None
    lacks: str = ""  # if nothing was compared: "no values" or "no stored trace"
    has_raised: bool = False  # the test's own check failed, which is then the failure that is shown

    @property
    def status(self) -> int:
        """The command's exit status: 0 agreed, 1 differed, 2 unusable, 3 could not tell."""
        if self.problem:
            return 3 if self.lacks else 2
        if not (self.parting and self.parting.fails(exact=self.is_exact, tolerance=self.tolerance)):
            return 0
        is_bounded = self.is_exact or self.tolerance is not None
        is_open = self.parting.verdict == "undecided" and (
            self.parting.is_incomplete or not is_bounded
        )
        return 3 if is_open else 1

    @property
    def fails(self) -> bool:
        return self.status != 0


class Emulated(NamedTuple):
    """What --gpudet-shake=atomics did in a test."""

    reordered: tuple[str, ...]  # the ops' names
    left_to_libraries: "tuple[Place, ...]"  # ops that may vary on a GPU, and cannot be emulated
    has_compiled: bool  # its process has compiled code, which is not reordered


class SuiteSeeded(NamedTuple):
    """A generator that gpudet did not seed, because the suite does."""

    generator: str
    by: str
    drew: bool  # the test drew from it


@dataclass(frozen=True)
class Result:
    nodeid: str
    base_seed: int
    seed: int | None  # None if gpudet did not seed the test
    outcome: str = "passed"
    name: str = ""  # stable across test selections and checkouts
    known: bool = False  # the file of known offenders lists it

    # How it ran
    devices: tuple[str, ...] = ()
    machine: str | None = None  # a description of those devices
    runs: int | None = 1  # None if its process died
    repeated: bool = False
    swept: bool = False
    sanitized: bool = False
    emulated: Emulated | None = None
    could_emulate: bool = False  # it was audited with PyTorch loaded, and on no GPU
    suite_seeded: tuple[SuiteSeeded, ...] = ()
    # The fixtures and imports that drew from the base seed.
    base_seed_consumers: tuple[str, ...] = ()

    # What it computed
    compared: bool = False  # It had values to compare.
    lacks_values: bool = False  # It fails because values were required, and it had none.
    values: tuple[Value, ...] = ()  # listed only for the JSON report and the command
    skipped_values: int = 0
    left_out: dict[str, str] = field(default_factory=dict)  # what was not compared, and why
    not_run_elsewhere: str | None = None  # why the audit's second interpreter could not run it
    baseline: BaselineCheck | None = None
    margins: "Margins | None" = None
    trace: TraceCheck | None = None
    parting: "Parting | None" = None  # if two different runs were compared

    # How it failed
    failed_run: FailedRun | None = None
    message: str = ""  # the error message, as pytest's short summary shows it
    raised_at: str = ""  # the file and line where that error was raised
    sanitizer_found_fault: bool = False
    same_seed: "Tally | None" = None
    other_seeds: "SeedTally | None" = None
    diagnosis: "Diagnosis | None" = None
    halted: str | None = None  # why reruns or experiments ended early
    remarks: tuple[str, ...] = ()  # notes on a broken GPU, a dead process or an internal error
    reproduce: str | None = None
    forgot_to_seed: bool = False  # a program that fails only when gpudet does not seed it
    verified: "Tally | None" = None  # how often that command failed when gpudet ran it

    @property
    def cause(self) -> str | None:
        return self.diagnosis.cause if self.diagnosis else None

    @property
    def culprit(self) -> str | None:
        found = self.diagnosis.culprit if self.diagnosis else None
        has_failed = self.reproduce is not None or self.outcome == "failed"
        if found or not (self.parting and has_failed and self.cause in (None, "always-fails")):
            return found
        is_exact = (self.trace and self.trace.fails) or (self.diagnosis and self.diagnosis.parting)
        return self.parting.place.where if is_exact or self.parting.verdict == "differs" else None

    @property
    def differed(self) -> bool:
        has_changed = self.trace and self.trace.parting and self.trace.fails
        return bool(has_changed or (self.failed_run and self.failed_run.comparison))

    def pack(self) -> str:
        """Serialize to ASCII, which is safe in a report that xdist sends to its controller."""
        return base64.b64encode(pickle.dumps(self)).decode()

    @staticmethod
    def unpack(packed: str) -> "Result":
        result: Result = pickle.loads(base64.b64decode(packed))
        return result
