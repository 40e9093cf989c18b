"""The paths that are not the program's results: libraries' caches, bytecode, and our own files."""

import os
import sys
import tempfile

from pytest_gpudet._files.journal import Journal
from pytest_gpudet._files.states import is_within
from pytest_gpudet._files.store import PREFIX, homes
from pytest_gpudet._patching.ownership import Owner, owner

_ANYWHERE = {"__pycache__", "site-packages", "dist-packages"}
_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TRANSFORMERS_CACHE"),
    *("TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
    *("CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "NUMBA_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"),
    *("KERAS_HOME", "MPLCONFIGDIR", "PYTHONPYCACHEPREFIX", "TIKTOKEN_CACHE_DIR", "WANDB_CACHE_DIR"),
)
# The caches that are not named after a module.
_OTHER_NAMES = {"huggingface", "torch_extensions", "nv", "fontconfig", "pip", "uv", "ccache"}
_TEMPORARY = ("gpudet-", "pytest-gpudet-", "torchinductor_", "torchelastic_", "pymp-")


class Exempt:
    """Tells which paths are neither recorded nor put back."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        home = os.path.expanduser("~")
        cache = os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache"
        config = os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
        # A library's folder is one of these, followed by its name.
        self._stems = [os.path.join(os.path.realpath(each), "") for each in (cache, config)]
        self._stems.append(os.path.join(os.path.realpath(home), "."))
        self.temporary = os.path.realpath(tempfile.gettempdir())
        self._prefixes = (
            *(os.path.join(self.temporary, each) for each in _TEMPORARY),
            *(os.path.join(each, "") for each in (*homes(), journal.store.folder, "/proc", "/sys")),
        )
        self._variables: dict[str, str] = {}

    def __contains__(self, path: str) -> bool:
        parts = path.split(os.sep)
        if not _ANYWHERE.isdisjoint(parts) or any(x.startswith(PREFIX) for x in parts):
            return True
        if any(os.sep.join(parts[: n + 1]) in self._journal.ignored for n in range(len(parts))):
            return True
        cache = self._cache_of(path)
        # A project that lies within a cache is no part of it.
        return cache is not None and not self._journal.roots[0].startswith(cache)

    def _cache_of(self, path: str) -> str | None:
        path = os.path.join(path, "")
        for prefix in self._prefixes:
            if path.startswith(prefix):
                return path[: path.index(os.sep, len(prefix) - 1) + 1]
        for stem in self._stems:
            name = path.removeprefix(stem).partition(os.sep)[0]
            if path.startswith(stem) and (name in _OTHER_NAMES or _is_library(name)):
                return stem + name + os.sep
        for value in filter(None, map(os.environ.get, _VARIABLES)):  # a program may set them
            if value not in self._variables:
                self._variables[value] = os.path.realpath(os.path.expanduser(value))
            folder = self._variables[value]
            if is_within(path, folder) and not is_within(self._journal.roots[0], folder):
                return os.path.join(folder, "")
        return None


def _is_library(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return isinstance(file, str) and owner(file) is Owner.LIBRARY
