"""What it costs to trace a transformer's training step for diagnosis."""

from collections.abc import Iterator
from importlib.util import find_spec
from operator import truediv
from pathlib import Path
from statistics import median

from tests.benchmarks.row import Row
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


def rows(root: Path) -> Iterator[Row]:
    if not find_spec("torch"):
        yield Row("tracing a transformer", "", None, 1, "needs PyTorch")
        return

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
