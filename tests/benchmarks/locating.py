"""Finding the op and line of a fault in a transformer's training step, and what tracing costs."""

import json
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from operator import truediv
from pathlib import Path
from statistics import median

from tests.benchmarks.row import Row, interleaved
from tests.benchmarks.suite import Suite

MODEL = """
    import numpy as np, torch
    from torch import nn
    torch.set_num_threads(2)
    FAULT, NOISE = {fault!r}, torch.Generator().manual_seed(0)

    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
            self.table = nn.Parameter(torch.randn(7))
            self.gain = nn.Parameter((torch.empty if FAULT == "empty" else torch.zeros)(width))

        def forward(self, x):
            x = self.layer(x) + self.gain.nan_to_num().clamp(-1, 1)
            if FAULT == "generator":
                x = x + torch.randn(x.shape, generator=NOISE)
            if FAULT == "atomic":
                bias = self.table[torch.arange(x.numel() * 8) % 7]
                x = x + (bias * torch.randn(len(bias))).view(8, *x.shape).mean(0)
            return x

    class Tokens(torch.utils.data.Dataset):
        def __len__(self): return 4
        def __getitem__(self, index):
            return np.random.default_rng(None if FAULT == "worker" else index).integers(99, size=64)

    def build(width=64, depth=2):
        blocks = [Block(width) for _ in range(depth)]
        return nn.Sequential(nn.Embedding(99, width), *blocks, nn.Linear(width, 99))

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.flatten()).backward()
        optimizer.step()
"""
TRAINS = """
    def test_it():
        model = build()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in torch.utils.data.DataLoader(Tokens(), 4, num_workers=FAULT == "worker"):
            step(model, optimizer, batch)
        return {name: (each, each.grad) for name, each in model.named_parameters()}
"""
TRACES = """
    import time
    from pytest_gpudet._conditions.conditions import Conditions
    from pytest_gpudet._diagnosis.locate import traced
    from pytest_gpudet._runs.scope import trial_scope

    def test_it():
        model, batch = build({width}, {depth}), torch.randint(99, (8, 64))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def seconds(conditions, steps=1):
            start = time.perf_counter()
            with trial_scope(conditions):
                for _ in range(steps): step(model, optimizer, batch)
            return time.perf_counter() - start
        seconds(traced(Conditions(0)), {steps})
        with open("times", "w") as file:
            for _ in range({rounds}):
                print(seconds(traced(Conditions(0))), seconds(Conditions(0)), file=file)
"""
_CHECKS = """
    def test_it():
        model, batch = build().eval(), torch.randint(99, (4, 64))
        whole, rows = model(batch), torch.cat([model(row[None]) for row in batch])
        torch.testing.assert_close(whole, {other}, rtol=0, atol=0)
"""
_ROUNDS = 3
_FAULTS = {  # the model's fault, its test, and the cause
    "an op that varies": ("atomic", TRAINS, "unordered-sum"),
    "a module's own generator": ("generator", TRAINS, "hidden-state"),
    "an unwritten parameter": ("empty", TRAINS, "uninitialized-memory"),
    "entropy in a worker": ("worker", TRAINS, "unseeded-entropy"),
    "a check that fails by a bug": (None, _CHECKS.format(other="rows * 1.1"), "always-fails"),
    "a check that fails by rounding": (None, _CHECKS.format(other="rows / 3 * 3"), "always-fails"),
}


def _diagnosis(root: Path, work: str) -> Row:
    fault, test, cause = _FAULTS[work]
    suite = Suite(root, MODEL.format(fault=fault) + test)
    flags = "--gpudet-repeat=30", "--gpudet-shake=memory", "--gpudet-diagnose"
    ours, plain = interleaved(
        partial(suite.ours, *flags, "--gpudet-report=report.json", status=1),
        partial(suite.run, "-pempty", status=int(fault is None)),
        rounds=_ROUNDS,
        clock=time.perf_counter,
    )
    [found] = json.loads((suite.folder / "report.json").read_text())["tests"]
    if found["cause"] != cause or (fault and not found["culprit"]):
        raise RuntimeError(f"{work} found {found['cause']}, at {found['culprit']}")
    return Row(work, "one plain run", ours / plain, 2, f"{ours:.1f} s, {plain:.1f} s")


def rows(root: Path) -> Iterator[Row]:
    if not find_spec("torch"):
        yield Row("locating in a transformer", "", None, 1, "needs PyTorch")
        return
    yield from (_diagnosis(root, work) for work in _FAULTS)

    def tracing(**sizes: int) -> Suite:
        return Suite(root, MODEL.format(fault=None) + TRACES.format(**sizes))

    for width, depth, limit in (512, 1, 1.5), (256, 3, 1.7):  # large ops, or many small ones
        (suite := tracing(width=width, depth=depth, steps=1, rounds=75)).ours()
        ours, plain = suite.numbers("times")
        work, detail = f"a traced step, {depth} x {width} wide", f"{1000 * median(plain):.0f} ms"
        yield Row(work, "an untraced one", median(map(truediv, ours, plain)), limit, detail)
    many, few = (tracing(width=256, depth=2, steps=steps, rounds=0).ours() for steps in (40, 4))
    yield Row(
        "memory, tracing 40 steps", "4 steps", many / few, 1.15, f"{many:.0f} MB, {few:.0f} MB"
    )
