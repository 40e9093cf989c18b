"""The `gpudet` command. It hands a program to pytest as one test, so the engine is the same."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_gpudet._harness.config import options
from pytest_gpudet._harness.config.outputs import check_output

SAVED = "GPUDET_SAVED_VARIABLES"  # those that we set for pytest, as the program should see them
_FOR_PYTEST = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
# These have nothing to do, or would leave files beside the program.
_UNWANTED = (
    *("cacheprovider", "faulthandler", "logging", "threadexception", "unraisableexception"),
    "warnings",
)
_FOR_SUITES = ("audit", "isolate")
_FOR_DIFF = ("diff", "exact", "report", "html")
NOT_CHECKED = pytest.ExitCode.NO_TESTS_COLLECTED  # pytest's status for what the command calls 3
_STATUSES = {
    pytest.ExitCode.OK: 0,
    pytest.ExitCode.USAGE_ERROR: 2,
    NOT_CHECKED: 3,
    pytest.ExitCode.INTERRUPTED: 130,
}


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parse(sys.argv[1:] if arguments is None else arguments)
    if given.diff:
        from pytest_gpudet._command import diff

        asked = {"report": given.report, "html": given.html, "tolerance": given.tolerance}
        return diff.main(*given.diff, exact=bool(given.exact), **asked)
    flags = [
        options.flag(name) if value is True else f"{options.flag(name)}={value}"
        for name, value in vars(given).items()
        if name in options.ROWS and value is not None
    ]
    if (given.trace or given.against) and given.repeat is None and given.processes is None:
        flags += ["-o", "gpudet_audit=false"]  # one run is enough
    if given.keep_files:
        flags.append("--keep-files")
    if given.steps is not None:
        flags.append(f"--steps={given.steps}")
    if not sys.flags.safe_path:
        del sys.path[0]  # our own folder, or the current one; the program's takes its place
    os.environ[SAVED] = json.dumps({name: os.environ.get(name) for name in _FOR_PYTEST})
    os.environ.update(_FOR_PYTEST)
    status = pytest.main([*pytest_arguments(given.program), *flags])
    return _STATUSES.get(pytest.ExitCode(status), 1)


def pytest_arguments(program: Sequence[str]) -> list[str]:
    """For a pytest that reads none of the project's settings, and prints nothing."""
    return [
        *("-p", "pytest_gpudet.plugin", "-p", "pytest_gpudet._command.plugin"),
        *(f"-pno:{name}" for name in _UNWANTED),
        *("-c", os.devnull, "--rootdir=.", "--noconftest", "--assert=plain"),
        *("-s", "-qq", "--no-summary", "-o", "console_output_style=classic"),
        *("-o", "gpudet_audit=true", "-o", "gpudet_processes=1"),
        f"--program={json.dumps(list(program))}",
    ]


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="gpudet",
        usage="gpudet [OPTIONS] SCRIPT [ARGS...]\n       gpudet [OPTIONS] -m MODULE [ARGS...]\n"
        "       gpudet [--exact] --diff DIR DIR",
        description="Run a program several times at one seed, and say where its results differ. "
        "The exit status is 0 if it repeats, 1 if not, and 3 if nothing was compared.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--keep-files",
        action="store_true",
        help="do not restore the program's files between runs, or after --steps",
    )
    parser.add_argument(
        "--steps", metavar="N", help="end each run after N optimizer steps, and undo its writes"
    )
    parser.add_argument(
        "--diff", nargs=2, metavar="DIR", help="compare two stored traces, the older first"
    )
    takes_value = {"--steps"}
    for name, (kind, text) in options.ROWS.items():
        if name not in _FOR_SUITES:
            parser.add_argument(_flag(name), default=None, help=text, **kind.for_argparse())
            takes_value |= {_flag(name)} if kind.metavar else set()
    # argparse would take the program's own flags for ours.
    ours, rest = [], list(arguments)
    while rest and rest[0].startswith("-") and rest[0] not in ("-m", "--"):
        count = 3 if rest[0] == "--diff" else 1 + (rest[0] in takes_value)
        ours += [rest.pop(0) for _ in rest[:count]]
    given = parser.parse_args(ours)
    for name, value in vars(given).items():
        try:
            if name in options.ROWS and value is not None:
                options.parse(_flag(name), options.ROWS[name][0], value, Path())
            if name in ("report", "html") and value is not None:
                check_output(name, Path(value).expanduser())
        except pytest.UsageError as error:
            parser.error(str(error).replace("--gpudet-", "--"))
    if given.steps is not None and not (given.steps.isdecimal() and int(given.steps)):
        parser.error(f"--steps takes a whole number, 1 or more, got {given.steps!r}")
    given.program = rest = rest[1:] if rest[:1] == ["--"] else rest
    if given.diff:
        others = [x for x, value in vars(given).items() if value and x not in _FOR_DIFF]
        if others:
            parser.error("--diff runs nothing, and takes only --exact, --report and --html")
        return given
    if rest in ([], ["-m"]):
        parser.error("name a script, or a module after -m")
    if rest[0] != "-m" and not os.path.isfile(rest[0]):
        parser.error(f"there is no file {rest[0]!r}")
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
