"""The folders in which libraries keep downloads and compiled code.

What the first run adds to one stays for the later runs, which would otherwise download or compile
it again. Every other change to a cache is undone, as it is anywhere.
"""

import os
import sys
import tempfile
from collections.abc import Iterable, Mapping

# Each variable that relocates a cache, with the prefixes of the cache's entries in that folder.
_HUB = ("models--", "datasets--", ".locks/")
_VARIABLES = {
    **dict.fromkeys(("HF_HUB_CACHE", "TRANSFORMERS_CACHE"), _HUB),
    "HF_HOME": ("hub/", "datasets/", "modules/", "xet/"),
    "TORCH_HOME": ("hub/",),
    "KERAS_HOME": ("datasets/", "models/"),
    "MPLCONFIGDIR": ("fontlist-",),
    **dict.fromkeys(("HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TIKTOKEN_CACHE_DIR"), ("",)),
    **dict.fromkeys(("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), ("",)),
    **dict.fromkeys(("CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "NUMBA_CACHE_DIR"), ("",)),
    **dict.fromkeys(("JAX_COMPILATION_CACHE_DIR", "PYTHONPYCACHEPREFIX", "WANDB_CACHE_DIR"), ("",)),
}
_NAMES = ("huggingface", "torch_extensions", "nv", "triton", "fontconfig", "pip", "uv", "ccache")


def prefixes(variables: Mapping[str, str], libraries: Iterable[str], start: str) -> tuple[str, ...]:
    """Return the path prefixes of caches, given a program's variables and imports.

    `start` is the folder in which it was started.
    """

    def folder(path: str) -> str:
        return os.path.join(os.path.realpath(os.path.join(start, os.path.expanduser(path))), "")

    cache, temporary = variables.get("XDG_CACHE_HOME") or "~/.cache", tempfile.gettempdir()
    names = {*_NAMES, *(name.partition(".")[0] for name in libraries)}
    found = [folder(temporary) + "torchinductor_"]
    for name, entries in _VARIABLES.items():
        found += [folder(variables[name]) + each for each in entries if variables.get(name)]
    found += [folder(stem + name) for stem in (f"{cache}/", "~/.config/", "~/.") for name in names]
    found += [folder(x) for x in sys.path if x.endswith(("site-packages", "dist-packages"))]
    # A folder that has the project in it, or that all programs use, is no cache.
    general = [folder(each) for each in (start, "~", temporary, "/dev/shm")]
    return tuple(each for each in found if not any(x.startswith(each) for x in general))
