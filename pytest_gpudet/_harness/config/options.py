"""The flags and ini keys: one row each."""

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
ALL_SHAKES = ("memory", "threads", "listing", "clock", "contention", "streams")
SHAKES = (*ALL_SHAKES, "atomics")  # which fails code that is sound on a CPU, so `all` leaves it out
_AUDIT = {"repeat": 5, "values": "all", "shake": ("memory", "listing", "streams"), "diagnose": True}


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
        """Whether a file is to have every test's result."""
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
    words = _words(text.lower())
    _require(set(words) <= {"all", *SHAKES})
    return tuple(x for x in SHAKES if x in words or ("all" in words and x in ALL_SHAKES))


_SECONDS = _Kind("SECONDS", "a number of seconds, 0 or more", _not_negative)
_SWITCH = _Kind(None, "true or false", _switch)
_FILE = _Kind("FILE", "a file's path", _path)
_FOLDER = _Kind("DIR", "a folder's path", _path)
ROWS: dict[str, tuple[_Kind, str]] = {
    "repeat": (_whole(1, MAX_REPEATS), "run each test N times at one seed, and compare its values"),
    "seed": (
        _Kind("N|last", f"a whole number from 0 to {MAX_SEED}, or last", _seed),
        "the base seed, from which each test's is derived (default: a fresh one)",
    ),
    "test_seed": (_whole(0, MAX_SEED), "give every test exactly this seed"),
    "sweep": (_whole(1, 1_000_000), "try each test under N seeds, its own first"),
    "margins": (
        _SWITCH,
        "try up to 1,000 seeds where a check is near its limit, and advise its tolerance",
    ),
    "rerun": (
        _whole(0, 1000),
        "rerun a failed test up to N times, at its seed and at others; it stays failed",
    ),
    "budget": (_SECONDS, "the time for one test's reruns and diagnosis (default: 300)"),
    "isolate": (_one_of("all", "marked"), "which tests get seeds of their own (default: all)"),
    "devices": (
        _Kind("auto|cuda|cpu|cpu:N", f"auto, cuda, cpu or cpu:N (1 to {MAX_DEVICES})", _devices),
        "the devices to lease (default: auto, the GPUs if there are any)",
    ),
    "lock": (
        _Kind("all|none|MARK[,MARK]", "all, none, or names of marks", _lock),
        "which further tests hold a lease on a device",
    ),
    "lock_dir": (_FOLDER, "where the lock files are (default: one folder for the whole machine)"),
    "lock_timeout": (_SECONDS, "how long to wait for one holder of a device (default: 600)"),
    "report": (_FILE, "write a JSON report"),
    "diagnose": (_SWITCH, "find the cause of each failure by experiment"),
    "processes": (_whole(0, MAX_PROCESSES), "also run each repeated test in N fresh interpreters"),
    "shake": (
        _Kind("all|WHAT[,WHAT]", f"all, or any of {', '.join(SHAKES)}", _shake),
        f"vary between runs what should not matter: {', '.join(ALL_SHAKES)}. atomics, which is "
        "not among all, gives PyTorch's ops on the CPU the orders that they may have on a GPU",
    ),
    "pin_entropy": (_SWITCH, "within tests, derive OS entropy from the seed"),
    "baseline": (_FILE, "compare values with the digests stored in FILE"),
    "baseline_update": (_SWITCH, "store the digests of the tests that pass in the baseline"),
    "values": (
        _one_of("auto", "all", "required"),
        "all: compare what tests check and hold too. required: and fail a test that has nothing",
    ),
    "audit": (_SWITCH, "repeat, shake and diagnose every test of an unedited suite"),
    "sanitize": (_SWITCH, "run each test that holds a GPU once more, under compute-sanitizer"),
    "known": (_FILE, "xfail the tests listed in FILE, if their runs only differ"),
    "known_update": (_SWITCH, "add the tests that differ to that file"),
    "html": (_FILE, "write the report as one web page"),
    "total_budget": (_SECONDS, "the time for all tests' reruns and diagnosis (default: no limit)"),
    "trace": (_FOLDER, "store a trace of each test in DIR"),
    "against": (_FOLDER, "compare each test with its trace in DIR, and say where they part"),
    "exact": (_SWITCH, "in that comparison, fail on rounding too"),
    "tolerance": (
        _Kind("X", "a number, 0 or more", _not_negative),
        "in that comparison, pass if and only if the relative error is at most X",
    ),
    "enforce": (_SWITCH, "run under gpuops.torch.enforce(), which makes PyTorch deterministic"),
    "extract": (_FOLDER, "write a script and its inputs to DIR for each op that varies"),
}


def flag(name: str) -> str:
    return f"--gpudet-{name.replace('_', '-')}"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpudet", "determinism (pytest-gpudet)")
    for name, (kind, text) in ROWS.items():
        group.addoption(flag(name), default=None, help=text, **kind.for_argparse())
        parser.addini(f"gpudet_{name}", f"as {flag(name)}", default=None)


def read_options(config: pytest.Config, flags: object) -> Options:
    """Read the options from the ini file and from `flags`, an argparse namespace."""
    options, given_names = Options(), set()
    for name, (kind, _) in ROWS.items():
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
    if "exact" in options.flagged and not options.traces:
        raise pytest.UsageError(f"{flag('exact')} needs {flag('against')}=DIR")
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
