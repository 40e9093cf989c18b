"""Prevent a JSON or HTML report from overwriting a file of the user's."""

import re
from pathlib import Path

import pytest

# How each kind of file begins, in every release. A formatter may have changed the white space.
_BEGINNINGS = {
    "report": (r'\s*\{\s*"format":\s*\d+,\s*"seed":\s*\d+,\s*"environment":', "JSON report"),
    "html": (r"(?si)\s*<!doctype html>.*<title>pytest-gpudet report</title>", "report page"),
}


def check_output(option: str, path: Path) -> None:
    """Raise a usage error unless the path is unused, an empty file or an earlier report."""
    flag, (beginning, kind) = f"--gpudet-{option}", _BEGINNINGS[option]
    if path.is_dir():
        raise pytest.UsageError(f"{flag} takes a file's path; {path} is a folder")
    if not path.is_file():
        return
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(1024)
    except OSError as error:
        raise pytest.UsageError(f"{flag} cannot read {path}: {error.strerror}") from None
    if text and not re.match(beginning, text):
        raise pytest.UsageError(
            f"{flag} takes the path to write to, and {path} is not a {kind} of gpudet's, so it "
            "was left as it is. Name another file, or delete that one"
        )
