"""Build the command that reproduces a failure, by printing its conditions as flags."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_gpudet._harness.config.options import Options, flag, spell_shakes
from pytest_gpudet._harness.config.startup import Startup
from pytest_gpudet._harness.names import Names
from pytest_gpudet._harness.session.builds import Builds
from pytest_gpudet._harness.session.flags import Flags, kept_flags
from pytest_gpudet._harness.session.ranks import hide_launcher, launcher
from pytest_gpudet._values.secrets import hidden_values

# The flags that affect a run, as opposed to those that only investigate it.
_OURS = (
    *("repeat", "values", "processes", "shake", "pin_entropy", "test_seed", "isolate", "baseline"),
    *("devices", "lock", "lock_dir", "sanitize", "against", "exact", "tolerance", "enforce"),
)
_CONFIG_FILES = (
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
    *("pyproject.toml", "tox.ini", "setup.cfg", "setup.py"),
)


class Command(NamedTuple):
    env: Mapping[str, str]
    arguments: Sequence[str]  # pytest's
    shown: Sequence[str]  # the words that the user would type, with any secrets hidden

    def __str__(self) -> str:
        settings = "".join(f"{name}={shlex.quote(value)} " for name, value in self.env.items())
        return settings + shlex.join(self.shown)


class Commands:
    def __init__(
        self,
        config: pytest.Config,
        options: Options,
        names: Names,
        start: Startup,
        base_seed: int,
        builds: Builds,
    ) -> None:
        self._config, self._options, self._names = config, options, names
        self._start, self._base_seed, self._builds = start, base_seed, builds
        self._templates: dict[object, tuple[str, str]] = {}

    def quick(self, item: pytest.Item, argument: str) -> str:
        """Return the command for an item with this argument, cheaply enough for every test."""
        if (template := self._templates.get(item.parent)) is None:
            # The test has yet to run, so any of its fixtures may draw.
            command = self.for_test(item, env=self._builds.worker_variable(always=True))
            head, rest = command._replace(shown=self._head), command.shown[len(self._head) + 1 :]
            template = self._templates[item.parent] = str(head), shlex.join(rest)
        return f"{template[0]} {shlex.quote(argument)} {template[1]}"

    def refresh(self) -> None:
        """Check again which modules have been imported, after a failure."""
        vars(self).pop("_needs_start_folder", None)

    def hidden_values(self) -> list[str]:
        """Return the values of the user's flags that could be secrets."""
        return hidden_values(*kept_flags(self._config, self._start.flag_groups, selecting=False))

    def revealed(self, text: str) -> str:
        """Return the text with its commands as the user typed them, for a terminal."""
        given, shown = kept_flags(self._config, self._start.flag_groups, selecting=False)
        # A worker has imported more of the user's code, and may have hidden less.
        forms = (map(re.escape, map(shlex.quote, pair)) for pair in zip(given, shown, strict=True))
        pattern = " ".join(f"(?:{'|'.join(each)})" for each in forms)
        return re.sub(pattern, lambda _: shlex.join(given), text) if given != shown else text

    def for_test(
        self,
        node: Any,
        *,
        before: Sequence[pytest.Module | pytest.Item] = (),
        after: Sequence[pytest.Module] = (),
        env: Mapping[str, str] | None = None,
        **overrides: object,
    ) -> Command:
        """Return the command for a test, a collector, or with None, all that was selected."""
        config = self._config
        if node is None:
            given = config.args if config.args_source is config.ArgsSource.ARGS else []
            arguments = list(given)
            kept = kept_flags(config, self._start.flag_groups, selecting=True)
        else:
            names = [self._names.of(each) for each in (*before, node, *after)]
            arguments = [name.argument for name in names]
            if any(name.is_module for name in names):
                arguments.append("--pyargs")
            else:
                arguments += self._root_flags(node.path)
            kept = self._kept_flags
        has_order = before or after or not isinstance(node, pytest.Item)
        last = self._order_flags(is_list=bool(before or after)) if has_order else []
        last += self.our_flags(overrides)
        return Command(
            {**self._env(), **(env or {})},
            [*arguments, *kept.given, *last],
            [*self._head, *arguments, *kept.shown, *last],
        )

    def _order_flags(self, *, is_list: bool) -> list[str]:
        """Return the flags that keep several tests in their order. `is_list`: each is named."""
        config, flags = self._config, []
        if hasattr(config, "workerinput"):
            flags.append("-n0")
        if is_list and getattr(config.option, "randomly_reorganize", False):
            flags.append("--randomly-dont-reorganize")
        if getattr(config.option, "failedfirst", False) or getattr(config.option, "lf", False):
            # The flag may be in addopts. Give it an empty cache, and spare the user's own.
            flags += ["-o", f"cache_dir={config.getini('cache_dir')}/ordered", "--cache-clear"]
        return flags

    def our_flags(self, overrides: Mapping[str, object]) -> list[str]:
        return [f"--gpudet-seed={self._base_seed}", *self._flagged(overrides)]

    def _flagged(self, overrides: Mapping[str, object]) -> Iterator[str]:
        for name in _OURS:
            value = overrides.get(name)
            if value is None and name in self._options.flagged:
                value = getattr(self._options, name)
            if name == "baseline" and self._options.baseline_update:
                continue
            if name == "exact" and not self._options.against:
                continue
            if isinstance(value, Path):
                value = self._names.path_argument(value)
            elif isinstance(value, tuple):
                audit = self._options.audit  # which an ini key, or the command, turns on again
                value = spell_shakes(value, audit=audit) if name == "shake" else ",".join(value)
            if value is not None:
                yield flag(name) if value is True else f"{flag(name)}={value}"

    @cached_property
    def _head(self) -> list[str]:
        """The traces of several ranks can be compared again only under their launcher."""
        first, *rest = (self._options.traces and launcher("pytest")) or ["pytest"]
        return [first, *hide_launcher(rest)]

    @cached_property
    def _kept_flags(self) -> Flags:
        return kept_flags(self._config, self._start.flag_groups, selecting=False)

    def _root_flags(self, path: Path) -> list[str]:
        """Return flags that keep the rootdir, which seeds depend on, and the ini file."""
        config, root = self._config, self._config.rootpath
        usual = config.inipath.parent if config.inipath else config.invocation_params.dir
        if path.is_relative_to(root) and root == usual and not config.option.inifilename:
            between = path.parents[: len(path.relative_to(root).parts) - 1]
            if not any((each / name).is_file() for each in between for name in _CONFIG_FILES):
                return []
        flags = [] if config.option.rootdir else [f"--rootdir={self._names.path_argument(root)}"]
        if config.option.inifilename:
            return flags
        if config.inipath:
            return [*flags, "-c", self._names.path_argument(config.inipath)]
        # There was no ini file, so the command must not pick up one that is closer to this test.
        nearer = any((each / name).is_file() for each in path.parents for name in _CONFIG_FILES)
        cut = f"--confcutdir={self._names.path_argument(root)}"
        return [*flags, "-c", os.devnull, cut] if nearer else flags

    def _env(self) -> dict[str, str]:
        given = self._start.environ
        names = ["PYTHONHASHSEED", "CUBLAS_WORKSPACE_CONFIG"]
        if "PYTEST_XDIST_WORKER" in given:
            from pytest_gpudet._harness.config.home import home_is_first

            if home_is_first():
                names.append("CUDA_VISIBLE_DEVICES")
        env = {name: given[name] for name in names if given.get(name)}
        if self._needs_start_folder:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [".", given.get("PYTHONPATH")]))
        return env | self._builds.worker_variable()

    @cached_property
    def _needs_start_folder(self) -> bool:
        """Whether imports rely on `python -m pytest` putting the current folder on the path."""
        config, folder = self._config, self._config.invocation_params.dir
        is_first = not {"", str(folder)}.isdisjoint(self._start.path[:1])
        if not is_first or folder in config.getini("pythonpath"):
            return False
        prepends = config.option.importmode != "importlib"
        if prepends and (folder / "conftest.py").is_file():
            return False
        here = {os.path.splitext(entry)[0] for entry in os.listdir(folder)}
        for name in here & sys.modules.keys():
            own = getattr(sys.modules[name], "__dict__", {})
            file = own.get("__file__") or next(iter(own.get("__path__") or ()), "")
            # A test module here makes pytest add the folder by itself, for that module's tests.
            if str(file).startswith(str(folder / name)) and not (prepends and "@pytest_ar" in own):
                return True
        return False
