"""The flags and ini keys, with their help for tests and for programs."""

import itertools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_gpudet._harness import compat
from pytest_gpudet._harness.config.outputs import check_output
from pytest_gpudet._seeding.seeds import MAX_SEED

_MARGIN_SEEDS = 1000
MAX_REPEATS, MAX_PROCESSES, MAX_DEVICES = 100_000, 1000, 1024
_ALL_SHAKES = ("memory", "threads", "listing", "clock", "contention", "streams")
SHAKES = (*_ALL_SHAKES, "atomics")  # not in `all`, since it fails code that is correct on a CPU
_AUDIT_SHAKES = ("memory", "listing", "streams")
_AUDIT = {"repeat": 5, "values": "all", "diagnose": True}


class Options:
    """Each attribute is the flag's value, else the ini key's, else the default given here."""

    repeat: int | None = None
    seed: int | str | None = None
    test_seed: int | None = None
    sweep: int | None = None
    margins: bool = False
    rerun: int = 0
    budget: float = 300.0
    isolate: str = "all"
    devices: str = "auto"
    lock: tuple[str, ...] = ()
    lock_dir: Path | None = None
    lock_timeout: float = 600.0
    report: Path | None = None
    diagnose: bool = False
    processes: int | None = None
    shake: tuple[str, ...] = ()
    pin_entropy: bool = False
    baseline: Path | None = None
    baseline_update: bool = False
    values: str = "auto"
    audit: bool = False
    sanitize: bool = False
    known: Path | None = None
    known_update: bool = False
    html: Path | None = None
    total_budget: float | None = None
    trace: Path | None = None
    against: Path | None = None
    exact: bool = False
    tolerance: float | None = None
    enforce: bool = False
    extract: Path | None = None

    def __init__(self) -> None:
        self.flagged: set[str] = set()  # given on the command line, and so stronger than a marker

    @property
    def lists_tests(self) -> bool:
        """Whether a report needs every test's result."""
        return bool(self.report or self.html)

    @property
    def traces(self) -> bool:
        """Whether each test's first run is traced."""
        return bool(self.trace or self.against)


class _Kind(NamedTuple):
    metavar: str | None  # None: a switch
    takes: str
    parse: Callable[[str], Any]  # raises ValueError

    def for_argparse(self) -> dict[str, Any]:
        return {"metavar": self.metavar} if self.metavar else {"action": "store_true"}


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _whole(low: int, high: int) -> _Kind:
    def parse(text: str) -> int:
        _require(low <= int(text) <= high)
        return int(text)

    return _Kind("N", f"a whole number from {low} to {high}", parse)


def _not_negative(text: str) -> float:
    _require(math.isfinite(float(text)) and float(text) >= 0)
    return float(text)


def _switch(text: str) -> bool:
    _require(text.lower() in ("true", "yes", "on", "1", "false", "no", "off", "0"))
    return text.lower() in ("true", "yes", "on", "1")


def _path(text: str) -> Path:
    _require(text)
    return Path(text).expanduser()


def _seed(text: str) -> int | str:
    return "last" if text.lower() == "last" else _whole(0, MAX_SEED).parse(text)


def _one_of(*words: str) -> _Kind:
    def parse(text: str) -> str:
        _require(text.lower() in words)
        return text.lower()

    return _Kind("|".join(words), f"{', '.join(words[:-1])} or {words[-1]}", parse)


def _devices(text: str) -> str:
    kind, colon, count = (part.strip() for part in text.lower().partition(":"))
    _require(kind == "cpu" if colon else kind in ("auto", "cuda", "cpu"))
    return f"cpu:{_whole(1, MAX_DEVICES).parse(count)}" if colon else kind


def _words(text: str) -> tuple[str, ...]:
    words = tuple(filter(None, re.split(r"[,\s]+", text)))
    _require(words)
    return words


def _lock(text: str) -> tuple[str, ...]:
    marks = _words(text)
    if {"all", "none"} & {mark.lower() for mark in marks}:
        _require(len(marks) == 1)
        return (marks[0].lower(),)
    _require(all(mark.isidentifier() for mark in marks))
    return marks


def _shake(text: str) -> tuple[str, ...]:
    first, *rest = words = _words(text.lower())
    _require(first in ("none", "all", *SHAKES) and set(rest) <= {"all", *SHAKES})
    return words


def _shakes(words: tuple[str, ...], *, audit: bool) -> tuple[str, ...]:
    """Return the shakes that the words name, with those of an audit unless `none` is given."""
    chosen = {*words, *(_ALL_SHAKES if "all" in words else ())}
    if audit and "none" not in words:
        chosen.update(_AUDIT_SHAKES)
    return tuple(each for each in SHAKES if each in chosen)


def spell_shakes(shakes: tuple[str, ...], *, audit: bool) -> str:
    """Return the value of --gpudet-shake that selects exactly these shakes."""
    if shakes == _ALL_SHAKES:
        return "all"
    needs_none = not shakes or _shakes(shakes, audit=audit) != shakes
    return ",".join(["none", *shakes] if needs_none else shakes)


class _Row(NamedTuple):
    kind: _Kind
    for_tests: str
    for_programs: str | None = ""  # empty: the same help; None: not listed by `gpudet --help`


class _Job(NamedTuple):
    """A group of options in the help."""

    for_tests: str
    for_programs: str
    rows: dict[str, _Row]


_SECONDS = _Kind("SECONDS", "a number of seconds, 0 or more", _not_negative)
_SWITCH = _Kind(None, "true or false", _switch)
_FILE = _Kind("FILE", "a file's path", _path)
_FOLDER = _Kind("DIR", "a folder's path", _path)
_SHAKE_WORDS = (
    f"Choose from {', '.join(_ALL_SHAKES)} (or all, for these six), and atomics, which emulates "
    f"CUDA's unordered ops on the CPU. The list adds to the audit's {','.join(_AUDIT_SHAKES)}, "
    "unless it starts with none"
)

_REPEATING = {
    "audit": _Row(
        _SWITCH,
        "check an unedited suite: run each test 6 times at one seed, compare what it computes, "
        "and diagnose any difference",
        None,
    ),
    "repeat": _Row(
        _whole(1, MAX_REPEATS),
        "run each test N times at one seed, and require the same bits",
        "run the program N times at one seed (default: 5)",
    ),
    "processes": _Row(
        _whole(0, MAX_PROCESSES),
        "also run each repeated test in N new processes, each with another PYTHONHASHSEED",
        "make N more runs, each with another PYTHONHASHSEED (default: 1)",
    ),
    "shake": _Row(
        _Kind("WHAT[,WHAT]", f"all, or any of {', '.join(SHAKES)}; none may lead the list", _shake),
        f"vary between runs what should not affect the results. {_SHAKE_WORDS}",
    ),
    "values": _Row(
        _one_of("auto", "all", "required"),
        "what to compare. auto: what a test returns or records, or else what it passes to "
        "assert_allclose or assert_close. all: also its other checks and its variables. required: "
        "as all, and fail a test that has no values",
        "what to compare. all (default): the parameters at each optimizer step, saved arrays and "
        "variables. auto: only what the program passes to pytest_gpudet.record. required: as all, "
        "and fail if there is nothing",
    ),
    "seed": _Row(
        _Kind("N|last", f"a whole number from 0 to {MAX_SEED}, or last", _seed),
        "the base seed, from which each test's seed is derived (default: a new one each time)",
        "seed the global generators from N. Without it, a program that does not seed them fails",
    ),
    "test_seed": _Row(_whole(0, MAX_SEED), "give every test exactly this seed", None),
    "isolate": _Row(
        _one_of("all", "marked"), "seed all tests (default), or only the marked ones", None
    ),
    "pin_entropy": _Row(
        _SWITCH, "derive OS entropy, which default_rng() and uuid4() read, from the seed"
    ),
}
_EXPLAINING = {
    "diagnose": _Row(_SWITCH, "find the cause, op and source line of each failure", None),
    "rerun": _Row(
        _whole(0, 1000),
        "rerun a failed test up to N times, at its seed and at others, to measure how often it "
        "fails. The test still fails",
        "after a failure, make up to N more runs to measure how often it happens",
    ),
    "sweep": _Row(
        _whole(1, 1_000_000), "run each test with N seeds", "run the program with N seeds"
    ),
    "margins": _Row(
        _SWITCH, "find tolerances that fail at rare seeds, and suggest new ones (up to 1,000 seeds)"
    ),
    "sanitize": _Row(
        _SWITCH,
        "also run each test that locks a GPU under compute-sanitizer",
        "also run the program under compute-sanitizer",
    ),
    "budget": _Row(
        _SECONDS,
        "the time limit for one test's reruns and diagnosis (default: 300)",
        "the time limit for diagnosis (default: 300)",
    ),
    "total_budget": _Row(
        _SECONDS, "the time limit for all reruns and diagnosis (default: no limit)", None
    ),
}
_CURING = {
    "enforce": _Row(
        _SWITCH,
        "turn on PyTorch's deterministic mode, and replace the ops that it refuses or misses",
    ),
    "extract": _Row(
        _FOLDER, "for each nondeterministic op, write a standalone script and its inputs to DIR"
    ),
}
_COMPARING = {
    "trace": _Row(
        _FOLDER, "store a trace of each test in DIR", "run once, and store a trace in DIR"
    ),
    "against": _Row(
        _FOLDER,
        "compare each test with its trace in DIR, and fail on more than rounding",
        "run once, compare with the trace in DIR, and fail on more than rounding",
    ),
    "exact": _Row(_SWITCH, "in that comparison, fail on any differing bit"),
    "tolerance": _Row(
        _Kind("X", "a number, 0 or more", _not_negative),
        "in that comparison, pass if and only if the relative L2 error is at most X",
    ),
    "baseline": _Row(_FILE, "require the same bits as the digests stored in FILE"),
    "baseline_update": _Row(
        _SWITCH,
        "store the digests of the tests that pass in that file",
        "store the program's digests in that file",
    ),
}
_REPORTING = {
    "report": _Row(_FILE, "write a JSON report"),
    "html": _Row(_FILE, "write the report as a self-contained web page"),
    "known": _Row(_FILE, "xfail the tests listed in FILE if their runs differ", None),
    "known_update": _Row(_SWITCH, "add the tests whose runs differ to that file", None),
}
_SHARING = {
    "devices": _Row(
        _Kind("auto|cuda|cpu|cpu:N", f"auto, cuda, cpu or cpu:N (1 to {MAX_DEVICES})", _devices),
        "the devices to use (default: auto, the GPUs if there are any). cuda fails without a GPU",
    ),
    "lock": _Row(
        _Kind("all|none|MARK[,MARK]", "all, none, or names of marks", _lock),
        "also lock a device for all tests, or for those with these marks. none turns locking off",
        "all: lock a GPU, so that no other gpudet or pytest process uses it meanwhile",
    ),
    "lock_dir": _Row(_FOLDER, "the folder for lock files (default: one for the whole machine)"),
    "lock_timeout": _Row(_SECONDS, "how long to wait for one holder of a lock (default: 600)"),
}
JOBS = {  # by the name of pytest's option group
    "gpudet": _Job("check that tests repeat", "check that a program repeats", _REPEATING),
    "gpudet-flaky": _Job("investigate flaky tests", "investigate a failure", _EXPLAINING),
    "gpudet-enforce": _Job("make PyTorch deterministic", "make PyTorch deterministic", _CURING),
    "gpudet-compare": _Job("compare with a stored run", "compare with a stored run", _COMPARING),
    "gpudet-ci": _Job("report and gate in CI", "write reports", _REPORTING),
    "gpudet-gpus": _Job("share GPUs", "share GPUs", _SHARING),
}
KINDS = {name: row.kind for job in JOBS.values() for name, row in job.rows.items()}


def flag(name: str) -> str:
    return f"--gpudet-{name.replace('_', '-')}"


def add_options(parser: pytest.Parser) -> None:
    for key, job in JOBS.items():
        group = parser.getgroup(key, f"gpudet: {job.for_tests}")
        for name, row in job.rows.items():
            group.addoption(flag(name), default=None, help=row.for_tests, **row.kind.for_argparse())
            parser.addini(f"gpudet_{name}", f"the default for {flag(name)}", default=None)


def read_options(config: pytest.Config, flags: object) -> Options:
    """Read the options from the ini file and from `flags`, an argparse namespace."""
    options, given_names = Options(), set()
    for name, kind in KINDS.items():
        key = f"gpudet_{name}"
        if (given := compat.raw_ini(config, key)) not in (None, "", []):
            folder = config.inipath.parent if config.inipath else config.invocation_params.dir
            setattr(options, name, parse(f"the ini key {key}", kind, given, folder))
            given_names.add(name)
        if (given := getattr(flags, key, None)) is not None:
            setattr(options, name, parse(flag(name), kind, given, config.invocation_params.dir))
            options.flagged.add(name)
    for name, value in _AUDIT.items() if options.audit else ():
        if name not in given_names | options.flagged:
            setattr(options, name, value)
            options.flagged |= {name} if "audit" in options.flagged else set()
    options.shake = _shakes(options.shake, audit=options.audit)
    if "audit" in options.flagged:
        options.flagged.add("shake")  # a reproduce command lists them in place of --gpudet-audit
    if options.traces and "values" not in given_names | options.flagged:
        options.values = "all"
    options.diagnose |= options.extract is not None
    if options.margins and options.sweep is None:
        options.sweep = _MARGIN_SEEDS
    _check_files(options)
    return options


def _check_files(options: Options) -> None:
    for name in ("baseline", "known"):
        if getattr(options, f"{name}_update") and getattr(options, name) is None:
            raise pytest.UsageError(f"{flag(name)}-update needs {flag(name)}=FILE")
    for name in ("exact", "tolerance"):
        if name in options.flagged and not options.traces:
            raise pytest.UsageError(f"{flag(name)} needs {flag('against')}=DIR")
    if options.trace and options.against and options.trace.resolve() == options.against.resolve():
        raise pytest.UsageError("--gpudet-trace would overwrite --gpudet-against; name two folders")
    if options.extract and options.extract.exists() and not options.extract.is_dir():
        raise pytest.UsageError(f"{flag('extract')} takes a folder; {options.extract} is a file")
    names = ("report", "html", "known", "baseline")
    files = {name: path for name in names if (path := getattr(options, name))}
    for one, other in itertools.combinations(files, 2):
        if files[one].resolve() == files[other].resolve():
            raise pytest.UsageError(f"{flag(one)} would overwrite {flag(other)}; name two files")
    for name in ("report", "html"):
        if name in files:
            check_output(name, files[name])


def parse(name: str, kind: _Kind, given: object, folder: Path) -> object:
    text = ",".join(map(str, given)) if isinstance(given, list) else str(given)
    try:
        value = kind.parse(text.strip())
    except (ValueError, RuntimeError):  # RuntimeError: ~ of an unknown user
        raise pytest.UsageError(f"{name} takes {kind.takes}, got {given!r}") from None
    return folder / value if isinstance(value, Path) else value
