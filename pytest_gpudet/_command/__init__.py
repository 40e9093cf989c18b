"""The `gpudet` command. It runs the program as a single pytest test, to reuse the plugin."""

import argparse
import json
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_gpudet._harness.config import options
from pytest_gpudet._harness.config.outputs import check_output
from pytest_gpudet._report.words import short_flags

SAVED = "GPUDET_SAVED_VARIABLES"  # the user's values of the variables that we set for pytest
_FOR_PYTEST = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
# These built-in plugins have nothing to do, or would leave files beside the program.
_UNWANTED = (
    *("cacheprovider", "faulthandler", "logging", "threadexception", "unraisableexception"),
    "warnings",
)
_FOR_SUITES = ("audit", "isolate")
_FOR_DIFF = ("diff", "exact", "tolerance", "report", "html")
NOT_CHECKED = pytest.ExitCode.NO_TESTS_COLLECTED  # pytest's status for what the command calls 3
_STATUSES = {
    pytest.ExitCode.OK: 0,
    pytest.ExitCode.TESTS_FAILED: 1,
    pytest.ExitCode.USAGE_ERROR: 2,
    NOT_CHECKED: 3,
    pytest.ExitCode.INTERNAL_ERROR: 3,
    pytest.ExitCode.INTERRUPTED: 130,
}
_USAGE = """gpudet [OPTIONS] SCRIPT [ARGS...]
       gpudet [OPTIONS] -m MODULE [ARGS...]
       gpudet [OPTIONS] --diff OLD NEW"""
_DESCRIPTION = """\
Run a Python program several times at one seed. If its results differ, find the
cause, the op and the source line. Put gpudet where you would put python.

examples:
  gpudet --steps=20 train.py            do the first 20 optimizer steps repeat?
  gpudet --shake=atomics train.py       on a CPU: which ops would vary on a GPU?
  gpudet --enforce train.py             make those ops deterministic
  gpudet --trace=before train.py        store a run, then change the code, and
  gpudet --against=before train.py      see whether more than rounding changed"""
_EPILOG = """\
exit status, in every mode:
  0  the runs agreed, or a trace was stored
  1  the runs differed, or the program failed
  2  a usage error, such as a bad option or a trace that cannot be read
  3  no verdict was possible; the output says why"""


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parse(sys.argv[1:] if arguments is None else arguments)
    if given.diff:
        from pytest_gpudet._command import diff

        asked = {
            "report": given.report,
            "html": given.html,
            "tolerance": given.tolerance and float(given.tolerance),
        }
        return diff.main(*given.diff, exact=bool(given.exact), **asked)
    flags = [
        options.flag(name) if value is True else f"{options.flag(name)}={value}"
        for name, value in vars(given).items()
        if name in options.KINDS and value is not None
    ]
    if (given.trace or given.against) and given.repeat is None and given.processes is None:
        flags += ["-o", "gpudet_audit=false"]  # A trace needs only one run.
    if given.keep_files:
        flags.append("--keep-files")
    if given.steps is not None:
        flags.append(f"--steps={given.steps}")
    if not sys.flags.safe_path:
        del sys.path[0]  # Python put gpudet's folder here, where the program's folder belongs.
    os.environ[SAVED] = json.dumps({name: os.environ.get(name) for name in _FOR_PYTEST})
    os.environ.update(_FOR_PYTEST)
    status = pytest.main([*pytest_arguments(given.program), *flags])
    return _STATUSES[pytest.ExitCode(status)]


def pytest_arguments(program: Sequence[str]) -> list[str]:
    """Return arguments with which pytest reads no project settings, and prints nothing."""
    return [
        *("-p", "pytest_gpudet.plugin", "-p", "pytest_gpudet._command.plugin"),
        *(f"-pno:{name}" for name in _UNWANTED),
        *("-c", os.devnull, "--rootdir=.", "--noconftest", "--assert=plain"),
        *("-s", "-qq", "--no-summary", "-o", "console_output_style=classic"),
        *("-o", "gpudet_audit=true", "-o", "gpudet_processes=1"),
        f"--program={json.dumps(list(program))}",
    ]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "gpudet",
        _USAGE,
        _DESCRIPTION,
        _EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    groups = {key: parser.add_argument_group(job.for_programs) for key, job in options.JOBS.items()}
    groups["gpudet"].add_argument(
        "--steps", metavar="N", help="end each run after N optimizer steps, and undo its writes"
    )
    groups["gpudet"].add_argument(
        "--keep-files",
        action="store_true",
        help="do not restore the program's files between runs, or after --steps",
    )
    for key, job in options.JOBS.items():
        for name, row in job.rows.items():
            text = argparse.SUPPRESS if row.for_programs is None else row.for_programs
            if name not in _FOR_SUITES:
                groups[key].add_argument(
                    _flag(name), default=None, help=text or row.for_tests, **row.kind.for_argparse()
                )
    groups["gpudet-compare"].add_argument(
        "--diff", nargs=2, metavar=("OLD", "NEW"), help="compare two trace folders, and run nothing"
    )
    return parser


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    takes_value = {"--steps", *(_flag(name) for name, x in options.KINDS.items() if x.metavar)}
    # argparse would take the program's own flags for ours.
    ours, rest = [], list(arguments)
    while rest and rest[0].startswith("-") and rest[0] not in ("-m", "--"):
        count = 3 if rest[0] == "--diff" else 1 + (rest[0] in takes_value)
        ours += [rest.pop(0) for _ in rest[:count]]
    given = parser.parse_args(ours)
    for name, value in vars(given).items():
        try:
            if name in options.KINDS and value is not None:
                options.parse(_flag(name), options.KINDS[name], value, Path())
            if name in ("report", "html") and value is not None:
                check_output(name, Path(value).expanduser())
        except pytest.UsageError as error:
            parser.error(short_flags(str(error)))
    if given.steps is not None and not (given.steps.isdecimal() and int(given.steps)):
        parser.error(f"--steps takes a whole number, 1 or more, got {given.steps!r}")
    given.program = rest = rest[1:] if rest[:1] == ["--"] else rest
    if given.diff:
        others = [x for x, value in vars(given).items() if value and x not in _FOR_DIFF]
        if others:
            parser.error(
                "--diff runs nothing, and takes only --exact, --tolerance, --report and --html"
            )
        return given
    if rest in ([], ["-m"]):
        parser.error("name a script, or a module after -m")
    if rest[0] != "-m" and not os.path.isfile(rest[0]):
        hint = ". Put gpudet where you would put python" if shutil.which(rest[0]) else ""
        parser.error(f"there is no file {rest[0]!r}{hint}")
    if rest[0].lower().endswith(".ipynb"):
        parser.error(
            f"{rest[0]} is a notebook. Convert it with `jupyter nbconvert --to script "
            f"{shlex.quote(rest[0])}`, and audit the script"
        )
    if given.sanitize and given.lock is None:
        given.lock = "all"
    return given


def _flag(name: str) -> str:
    return options.flag(name).replace("gpudet-", "")
