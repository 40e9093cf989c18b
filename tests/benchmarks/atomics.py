"""What --gpudet-shake=atomics adds to a training step of about 100 ms, in CPU time."""

from collections.abc import Iterator
from importlib.util import find_spec
from operator import truediv
from pathlib import Path
from statistics import median

from tests.benchmarks.row import Row
from tests.benchmarks.suite import Suite

STEPS = """
    import time, torch
    from torch import nn
    from pytest_gpudet._conditions.conditions import Conditions
    from pytest_gpudet._runs.scope import trial_scope
    torch.set_num_threads(1)

    def transformer():
        layers = [nn.TransformerEncoderLayer(128, 4, 512, 0, batch_first=True) for _ in range(3)]
        return nn.Sequential(nn.Embedding(99, 128), *layers), torch.randint(99, (3, 256))

    class Convolution(nn.Linear):
        def forward(self, x):
            messages = super().forward(x).index_select(0, EDGES[0]) * WEIGHTS
            return torch.zeros_like(x).index_add_(0, EDGES[1], messages).relu()
    EDGES, WEIGHTS = torch.randint(6000, (2, 30_000)), torch.rand(30_000, 1) / 5
    def graph():
        return nn.Sequential(*(Convolution(128, 128) for _ in range(3))), torch.randn(6000, 128)

    def images():
        layers = [nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect") for _ in range(3)]
        layers.insert(1, nn.Upsample(scale_factor=2, mode="bilinear"))
        return nn.Sequential(*layers), torch.randn(8, 16, 40, 40)

    def test_it():
        model, batch = {model}()
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        def seconds(conditions):
            start = time.process_time()
            with trial_scope(conditions):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
            return time.process_time() - start
        seconds(Conditions(0, atomics=0))
        with open("times", "w") as file:
            for n in range(30):
                print(seconds(Conditions(0, atomics=n)), seconds(Conditions(0)), file=file)
"""
_MODELS = {"transformer": "a transformer", "graph": "a GCN", "images": "a CNN that resizes"}


def rows(root: Path) -> Iterator[Row]:
    for model, name in _MODELS.items():
        work = f"a reordered step of {name}"
        if not find_spec("torch"):
            yield Row(work, "", None, 1.5, "needs PyTorch")
            continue
        (suite := Suite(root, STEPS.format(model=model))).ours()
        ours, plain = suite.numbers("times")
        detail = f"{1000 * median(ours):.0f} ms, {1000 * median(plain):.0f} ms of CPU time"
        yield Row(work, "a plain one", median(map(truediv, ours, plain)), 1.5, detail)
