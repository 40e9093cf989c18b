"""The hooks by which every run of a program starts from the files that the first one found."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--keep-files", action="store_true")
