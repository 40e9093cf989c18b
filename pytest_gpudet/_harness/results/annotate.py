"""Add a result to pytest's reports: as failure text, as JUnit properties and as an object."""

from typing import Any

import pytest

from pytest_gpudet._report import junit
from pytest_gpudet._report.result import Result
from pytest_gpudet._report.words import printable

_SECTION = "gpudet"


def failure_text(item: pytest.Item, text: str) -> Any:
    """Make a `longrepr` without a traceback."""
    try:
        pytest.fail(printable(text), pytrace=False)
    except pytest.fail.Exception as error:
        error.__suppress_context__ = True
        return pytest.Item.repr_failure(item, pytest.ExceptionInfo.from_current())


def add_text(report: pytest.TestReport, text: str) -> None:
    text = printable(text)
    if add_section := getattr(report.longrepr, "addsection", None):
        add_section(_SECTION, text)
    elif isinstance(report.longrepr, str):
        report.longrepr += f"\n\n{text}"
    else:
        report.sections.append((_SECTION, text))


def begin_short_line(report: pytest.TestReport, text: str) -> None:
    """Put the text first in the test's line of pytest's short summary, which is cut to fit."""
    if crash := getattr(report.longrepr, "reprcrash", None):
        crash.message = f"{printable(text)}: {crash.message.removeprefix('Failed: ')}"


def add_properties(report: pytest.TestReport, result: Result) -> None:
    if ours := junit.properties(result):
        others = [each for each in report.user_properties if each[0] not in ours]
        report.user_properties = [*others, *ours.items()]


def attach(report: pytest.TestReport, result: Result) -> None:
    """Attach a result to a test's last report, on which it travels to the ledger."""
    add_properties(report, result)
    vars(report)["gpudet"] = result.pack()
