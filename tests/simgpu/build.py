"""Compile C++ to shared libraries, once for all the processes that share the cache."""

import fcntl
import functools
import hashlib
import os
import subprocess
from pathlib import Path

COMPILER = "g++"
_NATIVE = Path(__file__).with_name("native")
_FLAGS = ["-std=c++17", "-O1", "-w", "-pipe", "-shared", "-fPIC"]
# Integers wrap, and each float operation is rounded by itself in the mode then in force.
_FLAGS += ["-fwrapv", "-ffp-contract=off", "-frounding-math"]


def cache() -> Path:
    if given := os.environ.get("SIMGPU_CACHE"):
        return Path(given).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpudet-simgpu"


def build(source: str, name: str, *flags: str) -> Path:
    """The library, alone in its folder beside its source."""
    key = hashlib.sha256(repr((source, name, _FLAGS, flags, _headers())).encode()).hexdigest()
    library = cache() / "native" / key[:32] / name
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(source, library, flags)
    return library


def build_native(file: str, name: str, *flags: str) -> Path:
    return build((_NATIVE / file).read_text(), name, *flags)


def build_driver() -> Path:
    return build_native("libcuda.cpp", "libcuda.so.1", "-Wl,-soname,libcuda.so.1")


def _compile(source: str, library: Path, flags: tuple[str, ...]) -> None:
    file = library.with_name("source.cpp")
    file.write_text(source)
    # Named for this process: the compiler of a killed one may still be writing.
    partial = library.with_name(f"partial-{os.getpid()}")
    command = [COMPILER, *_FLAGS, f"-I{_NATIVE}", str(file), "-o", str(partial), *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"{COMPILER} failed on {file}:\n{done.stderr}")
    partial.replace(library)


@functools.cache
def _headers() -> tuple[str, ...]:
    return tuple((_NATIVE / name).read_text() for name in ("launch.h", "instructions.h"))
