"""What the `gpudet` command adds to a training script, by taking its parameters at each step."""

import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from tests.benchmarks.row import Row

_TRAIN = """
import sys, time, torch
def main(width, depth, rows, steps):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, depth)
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(1, rows, width)
    started = time.process_time()
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    print("seconds", (time.process_time() - started) / steps)
    del started  # telling it from a result would take further runs
main(*map(int, sys.argv[1:]))
"""
_OURS = "-m", "pytest_gpudet", "--devices=cpu", "--processes=0"
_ROUNDS = 5


def rows(root: Path) -> Iterator[Row]:
    if not find_spec("torch"):
        yield Row("a script's steps", "", None, 1, "needs PyTorch")
        return
    (root / "train.py").write_text(_TRAIN)
    once = *_OURS, "--repeat=1", "--report=report.json"
    pairs = [[_run(root, how, 512, 1, 256, 40)[0] for how in (once, ())] for _ in range(_ROUNDS)]
    ratio = median(ours / plain for ours, plain in pairs)
    detail = ", ".join(f"{1000 * median(each):.0f} ms" for each in zip(*pairs, strict=True))
    yield Row("a script's step, with its digests", "under python", ratio, 1.15, detail)
    many, few = (_run(root, (*_OURS, "--repeat=2"), 8, 5, 2, steps)[1] for steps in (2000, 200))
    detail = f"{many:.0f} MB, {few:.0f} MB"
    yield Row("memory, 2,000 steps of 60 parameters", "200 steps", many / few, 1.1, detail)


def _run(root: Path, how: tuple[str, ...], *sizes: int) -> tuple[float, float]:
    """The CPU time of a step in seconds, and the process's peak memory in MB."""
    command = [sys.executable, *how, "train.py", *map(str, sizes)]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{command} said:\n{output}")
    return float(output.split()[1]), usage.ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )
