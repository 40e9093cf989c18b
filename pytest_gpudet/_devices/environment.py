"""The versions and settings that affect determinism, for reporting."""

import contextlib
import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from pytest_gpudet._devices.discovery import Discovery
from pytest_gpudet._libraries import problems, registry

_PACKAGES = re.compile(
    r"numpy|scipy|torch|triton|jax|jaxlib|pytest|pytest-gpudet|cupy(-.*)?"
    r"|nvidia-(cublas|cudnn|curand|cuda-nvrtc|cuda-runtime)(-cu\d+)?"
)
_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_LAUNCH_BLOCKING",
    "CUPY_ACCELERATORS",
    "CUPY_SEED",
    "CUPY_TF32",
    "MKL_CBWR",
    "MKL_NUM_THREADS",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "OPENBLAS_CORETYPE",
    "OPENBLAS_NUM_THREADS",
    "PYTHONHASHSEED",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "XLA_FLAGS",
)
UNSET = "unset"


def settings() -> dict[str, str]:
    """Return the present settings of the libraries that are loaded."""
    from threadpoolctl import threadpool_info

    found = {name: os.environ.get(name, UNSET) for name in _VARIABLES}
    with problems.contained("list the thread pools"):
        for pool in threadpool_info():
            found[f"{pool['internal_api']} threads"] = str(pool["num_threads"])
    registry.each("read the settings of", lambda library: found.update(library.settings()))
    return found


def machine(discovery: Discovery) -> dict[str, Any]:
    return {
        "gpus": [gpu.name for gpu in discovery.gpus],
        "driver": _driver_version() if discovery.gpus else None,
        "cuda": discovery.cuda,
        "platform": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu_name(),
        "python": platform.python_version(),
        "packages": _packages(),
    }


def flat(environment: Mapping[str, Any]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in environment.items():
        if isinstance(value, dict):
            found |= flat(value)
        elif value is not None and value != []:
            found[name] = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return found


def changes(before: Mapping[str, str], after: Mapping[str, str], names: Iterable[str]) -> list[str]:
    return [
        f"{name}: {old} -> {new}"
        for name in sorted(names)
        if (old := before.get(name, UNSET)) != (new := after.get(name, UNSET))
    ]


def _packages() -> dict[str, str]:
    """Read versions from the names of installed folders, since importing each would be slow."""
    names = set()
    for folder in sys.path:
        for info in Path(folder).glob("*.dist-info"):
            names.add(info.name.partition("-")[0].replace("_", "-").lower())
    return {name: metadata.version(name) for name in sorted(names) if _PACKAGES.fullmatch(name)}


def _driver_version() -> str | None:
    return _search("/proc/driver/nvidia/version", r"\s(\d+\.\d+(?:\.\d+)?)\s")


def _cpu_name() -> str:
    return _search("/proc/cpuinfo", r"model name\s*: (.*)") or platform.processor()


def _search(file: str, pattern: str) -> str | None:
    with contextlib.suppress(OSError):
        if match := re.search(pattern, Path(file).read_text(errors="replace")):
            return match[1]
    return None
