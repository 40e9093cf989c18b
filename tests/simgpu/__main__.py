"""python -m tests.simgpu [--gpus N] [--order ORDER] -- COMMAND..."""

import argparse
import contextlib
import hashlib
import os
import sys
from pathlib import Path

from . import unavailable
from .build import build_driver, cache
from .schedule import ORDERS

_MAX_GPUS = 16  # as in libcuda.cpp


def _installed() -> Path:
    """A site-packages with a link to the simulator, which so passes for a library, as CUDA does."""
    source = Path(__file__).absolute().parent
    folder = cache() / hashlib.sha256(bytes(source)).hexdigest()[:16] / "site-packages"
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / "simgpu").symlink_to(source)
    return folder


def environment(gpus: int, order: str) -> dict[str, str]:
    def before(name: str, folder: Path) -> str:
        others = os.environ.get(name, "").split(os.pathsep)
        return os.pathsep.join(dict.fromkeys(filter(None, [str(folder), *others])))

    return {
        **os.environ,
        "SIMGPU_GPUS": str(gpus),
        "SIMGPU_ORDER": order,
        "SIMGPU_CACHE": str(cache()),
        "SIMGPU_PACKAGES": str(_installed()),
        "PYTHONPATH": before("PYTHONPATH", Path(__file__).absolute().with_name("site")),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", build_driver().parent),
        "CUPY_COMPILE_WITH_PTX": "1",
        "CUPY_CACHE_DIR": str(cache() / "cupy"),
        "CUPY_ACCELERATORS": "",  # CUB's kernels come as machine code
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tests.simgpu", description="Run a command on simulated GPUs."
    )
    parser.add_argument("--gpus", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument(
        "--order", choices=ORDERS, default="forward", help="of blocks, threads and streams"
    )
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="put -- before it")
    options = parser.parse_args()
    if not 0 <= options.gpus <= _MAX_GPUS:
        parser.error(f"--gpus takes 0 to {_MAX_GPUS}, got {options.gpus}")
    if reason := unavailable():
        parser.error(reason)
    variables = environment(options.gpus, options.order)
    try:
        os.execvpe(options.command[0], options.command, variables)
    except OSError as error:
        print(f"{parser.prog}: {options.command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    main()
