"""Test names that do not depend on the selection, the worker or the checkout's location."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_gpudet._patching import ownership


class Name(NamedTuple):
    stable: str  # for seeds and baselines
    argument: str  # selects it on a command line, from the folder where pytest was started
    is_module: bool = False  # `argument` needs --pyargs


class Names:
    """Makes stable names. Node ids vary outside the rootdir, and xdist edits them."""

    def __init__(self, config: pytest.Config) -> None:
        self._root = config.rootpath
        self._start = config.invocation_params.dir
        given = config.option.file_or_dir or config.args if config.option.pyargs else ()
        self._packages = [argument.partition("::")[0] + "." for argument in given]
        self._collectors: dict[object, Name] = {}

    def of(self, node: Any) -> Name:
        if not hasattr(node, "collect"):
            return self._within_parent(node)
        if (name := self._collectors.get(node)) is None:
            if isinstance(node, pytest.Session):
                name = Name("", "")
            elif isinstance(node, pytest.File | pytest.Directory):
                name = self._of_path(node.path)
            else:
                name = self._within_parent(node)
            self._collectors[node] = name
        return name

    def _within_parent(self, node: Any) -> Name:
        outer, own = self.of(node.parent), f"::{node.name}"
        return Name(outer.stable + own, outer.argument + own, outer.is_module)

    def shorten(self, site: str) -> str:
        """Format a `file:line` for the user."""
        return ownership.shorten(site, str(self._start))

    def _of_path(self, path: Path) -> Name:
        if path.is_relative_to(self._root):
            inside = path.relative_to(self._root)
            # A virtual environment is often inside the checkout, but its packages are not the
            # user's.
            if not ownership.is_installed(str(inside)):
                return Name(inside.as_posix(), self.path_argument(path))
        parts, folder = [path.name.removesuffix(".py")], path.parent
        while (folder / "__init__.py").is_file():
            parts.insert(0, folder.name)
            folder = folder.parent
        dotted = ".".join(parts)
        importable = path.suffix == ".py" or path.is_dir()
        if importable and (dotted + ".").startswith(tuple(self._packages)):
            return Name(dotted, dotted, is_module=True)
        return Name(dotted, self.path_argument(path))

    def path_argument(self, path: Path) -> str:
        if not (path.is_relative_to(self._root) or path.is_relative_to(self._start)):
            return str(path)
        text = Path(os.path.relpath(path, self._start)).as_posix()
        return f"./{text}" if text.startswith(("-", "@")) else text
