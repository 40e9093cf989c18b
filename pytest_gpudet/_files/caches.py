"""The folders in which libraries keep downloads and compiled code.

What the first run adds to one stays for the later runs, which would otherwise download or compile
it again. Every other change to a cache is undone, as it is anywhere.
"""

import os
import sys
import tempfile
from collections.abc import Iterable, Mapping

_VARIABLES = (
    *("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TRANSFORMERS_CACHE"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"),
    *("CUPY_CACHE_DIR", "NUMBA_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "MPLCONFIGDIR"),
    *("PYTHONPYCACHEPREFIX", "TIKTOKEN_CACHE_DIR", "WANDB_CACHE_DIR"),
)
_HOMES = {
    "HF_HOME": ("hub", "datasets", "modules", "xet"),
    "TORCH_HOME": ("hub",),
    "KERAS_HOME": ("datasets", "models"),
}
_NAMES = ("huggingface", "torch_extensions", "nv", "triton", "fontconfig", "pip", "uv", "ccache")


def folders(variables: Mapping[str, str], libraries: Iterable[str]) -> tuple[str, ...]:
    """Return the prefixes of the paths in caches, given a program's variables and imports."""
    cache = variables.get("XDG_CACHE_HOME") or "~/.cache"
    names = {*_NAMES, *(name.partition(".")[0] for name in libraries)}
    found = [variables[name] for name in _VARIABLES if variables.get(name)]
    found += [f"{variables[x]}/{part}" for x in _HOMES if variables.get(x) for part in _HOMES[x]]
    found += [f"{stem}{name}" for stem in (f"{cache}/", "~/.config/", "~/.") for name in names]
    found += [each for each in sys.path if each.endswith(("site-packages", "dist-packages"))]
    prefixes = (os.path.join(os.path.realpath(os.path.expanduser(each)), "") for each in found)
    inductor = os.path.join(os.path.realpath(tempfile.gettempdir()), "torchinductor_")
    # A project that lies within a cache is no part of it.
    return inductor, *(each for each in prefixes if not f"{os.getcwd()}/".startswith(each))
