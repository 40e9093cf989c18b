"""Decide which of the user's flags belong in a reproduce command."""

import argparse
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_gpudet._harness import compat
from pytest_gpudet._harness.config.options import JOBS
from pytest_gpudet._values.secrets import hide, hide_value, own_files

# Flags in these groups select, spread, retry or report tests. Other plugins' flags are kept.
_DROPPED_GROUPS = {
    *("general", "terminal reporting", "collect", "debugconfig", "logging", "pytest-warnings"),
    *("xdist", "cov", "pytest-randomly", "rerunfailures", "retry", "flaky"),
    *("jsonreport", "Force flaky", "Test Retries"),
    *JOBS,
}
_KEPT = {
    *("plugins", "inifilename", "rootdir", "confcutdir", "noconftest", "override_ini"),
    *("importmode", "assertmode", "pythonwarnings", "runxfail", "disable_plugin_autoload"),
    *("doctestmodules", "doctestglob", "log_level", "logger_disable", "capture"),
}
_SELECTING = {"keyword", "markexpr", "deselect", "ignore", "ignore_glob", "pyargs"}
# The ini keys that are pytest's or ours. `addopts` is not among them, since it may hold any flag.
_PYTESTS_KEYS = (
    r"((gpudet|python|doctest|log|junit|strict|tmp_path|faulthandler|verbosity)_\w+|cache_dir"
    r"|pythonpath|testpaths|norecursedirs|markers|filterwarnings|usefixtures|required_plugins"
    r"|console_output_style|empty_parameter_set_mark)=|addopts=$"
)


class Flags(NamedTuple):
    given: list[str]
    shown: list[str]  # with the values hidden that could be secrets


class _Flag(NamedTuple):
    name: str
    words: list[str]  # the flag and its values
    action: argparse.Action


def kept_flags(config: pytest.Config, groups: Mapping[str, str], *, selecting: bool) -> Flags:
    """Return the user's flags that affect a run. `selecting` also keeps test selection flags."""
    kept = Flags([], [])
    # The -m or -k of addopts could deselect the test, unless the user's own replaces it again.
    defaults = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
    replacing = {each.action.dest for each in _parsed(config, defaults)} & {"keyword", "markexpr"}
    wanted = _KEPT | (_SELECTING if selecting else replacing)
    for name, words, action in _parsed(config, config.invocation_params.args):
        if action.dest in wanted or groups.get(name) not in _DROPPED_GROUPS:
            kept.given.extend(words)
            kept.shown.extend(_shown(name, words, action))
    return kept


def _parsed(config: pytest.Config, arguments: Iterable[object]) -> Iterator[_Flag]:
    known = compat.flag_actions(config)
    positional = config.getoption("file_or_dir", None) or ()  # not set under --help
    words = [word for each in arguments for word in _expand(config, str(each))]
    words.reverse()
    while words and (word := words.pop()) != "--":
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        if name not in known:
            continue
        action, taken = known[name], [word]
        if word != name and action.nargs == 0 and not word.startswith("--"):  # as in -xW
            taken = [name]
            words.append(f"-{word[2:]}")
        elif word == name and action.nargs != 0:
            most = 1 if action.nargs in (None, "?") else action.nargs
            while words and len(taken) - 1 != most:
                optional = action.nargs in ("?", "*", "+")
                if optional and (words[-1].startswith("-") or words[-1] in positional):
                    break
                taken.append(words.pop())
        yield _Flag(name, taken, action)


def _shown(name: str, words: list[str], action: argparse.Action) -> list[str]:
    """Hide the values in `words`, which are the flag called `name` and its values."""
    is_setting = action.dest == "override_ini"
    if action.nargs == 0 or (action.dest in _KEPT | _SELECTING and not is_setting):
        return words
    sources = own_files()
    joined = words[0].removeprefix(name)
    head = name + "=" if joined.startswith("=") else name
    values = [words[0].removeprefix(head)] if joined else words[1:]
    if is_setting:
        values = [x if re.match(_PYTESTS_KEYS, x) else hide([x], sources)[0] for x in values]
    else:
        choices = {str(each) for each in action.choices or ()}
        values = [x if x in choices else hide_value(name, x, sources) for x in values]
    return [head + values[0]] if joined else [name, *values]


def _expand(config: pytest.Config, word: str) -> Iterator[str]:
    """Replace an @file with its lines."""
    file = Path(config.invocation_params.dir, word[1:])
    if word.startswith("@") and file.is_file():
        for line in file.read_text(errors="surrogateescape").splitlines():
            yield from _expand(config, line)
    else:
        yield word
