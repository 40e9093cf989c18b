"""What storing a trace costs, and how long two runs take to compare."""

import json
import time
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from operator import truediv
from pathlib import Path
from statistics import median

from tests.benchmarks.locating import MODEL
from tests.benchmarks.row import Row
from tests.benchmarks.suite import Suite

STORES = """
    import os, time
    from pathlib import Path
    from pytest_gpudet._libraries.nodes import Plan
    from pytest_gpudet._recording import store
    from pytest_gpudet._recording.recording import STORED_ROWS, Recording

    def test_it():
        torch.set_num_threads(1)  # or idle threads spin, which counts as CPU time
        model, batch = build({width}, {depth}), torch.randint(99, (8, 64))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        header = store.Header("", 0, 0, None, {{}}, STORED_ROWS * {is_exact})
        writer = store.Writer(Path("trace"), header, os.path.basename)
        def seconds(steps):
            start = time.process_time()
            for _ in range(steps): step(model, optimizer, batch)
            return time.process_time() - start
        recording = Recording(Plan({is_exact}), writer.add)
        with open("times", "w") as file:
            for _ in range({rounds}):
                with recording.watching(lambda: False):
                    seconds(1)  # it reads the weights, and finds the places
                    traced = seconds({steps})
                print(traced, seconds({steps}), file=file)
        writer.close()
        graph = store.read(Path("trace"))[1]
        sites = map(graph.site_of, range(len(graph)))
        ops = sum(each.role == "op" and not each.output for each in sites)
        Path("size").write_text(f"{{os.path.getsize('trace')}} {{ops}}")
"""
JAX = """
    import time, jax, jax.numpy as jnp
    from pytest_gpudet._libraries.nodes import Plan
    from pytest_gpudet._recording.recording import Recording

    def loss(layers, x):
        for up, down in layers:
            normed = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
            x = x + jax.nn.gelu(normed @ up) @ down
        return jnp.square(x).mean()

    @jax.jit
    def step(layers, x):
        return jax.tree.map(lambda a, b: a - 0.1 * b, layers, jax.grad(loss)(layers, x))

    def test_it():
        def normal(n, *shape): return jax.random.normal(jax.random.key(n), shape) / 16
        layers = [(normal(n, 256, 1024), normal(-n, 1024, 256)) for n in range(1, 4)]
        x = normal(0, 512, 256)
        def seconds():
            start = time.process_time()
            jax.block_until_ready(step(layers, x))
            return time.process_time() - start
        recording = Recording(Plan({is_exact}), lambda chunk: None)
        with open("times", "w") as file:
            for _ in range(6):
                with recording.watching(lambda: False):
                    seconds()  # it compiles each primitive
                    traced = seconds()
                print(traced, min(seconds(), seconds()), file=file)
"""
GOES_ON = """
    def test_it():
        model, batch = build(8, 1), torch.randint(99, (2, 8))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range({steps}): step(model, optimizer, batch)
"""
CHECKS = """
    import copy
    def test_it():
        old, batch = build().eval(), torch.randint(99, (4, 16))
        new = copy.deepcopy(old)
        new[2].layer.norm2.eps = 1e-3
        torch.testing.assert_close(new(batch), old(batch))
"""


def rows(root: Path) -> Iterator[Row]:
    if not find_spec("torch"):
        yield Row("comparing two runs", "", None, 1, "needs PyTorch")
        return

    def storing(**sizes: int) -> Suite:
        return Suite(root, MODEL.format(fault=None) + STORES.format(**sizes))

    for is_exact, (width, depth) in product((False, True), [(512, 1), (256, 3)]):
        (suite := storing(width=width, depth=depth, is_exact=is_exact, steps=3, rounds=8)).ours()
        ours, plain = suite.numbers("times")
        work, detail = f"storing a step, {depth} x {width} wide", f"{333 * median(plain):.0f} ms"
        work += ", with exact values" if is_exact else ", with --gpudet-exact"
        ratio = median(map(truediv, ours, plain))
        yield Row(work, "an untraced one", ratio, 5 if is_exact else 2, detail)
    [size], [ops] = suite.numbers("size")
    yield Row("a stored op", "1 KB", size / ops / 1000, 1, f"{size / ops:.0f} bytes")
    for is_exact in (False, True) if find_spec("jax") else ():
        (suite := Suite(root, JAX.format(is_exact=is_exact))).ours()
        ours, plain = suite.numbers("times")
        work = f"recording a jitted JAX step, with{'' if is_exact else 'out'} exact values"
        ratio, detail = median(map(truediv, ours, plain)), f"{1000 * median(plain):.0f} ms"
        yield Row(work, "an untraced one", ratio, 5 if is_exact else 2, detail)
    runs = (Suite(root, MODEL.format(fault=None) + GOES_ON.format(steps=n)) for n in (5000, 500))
    many, few = (each.ours("--gpudet-trace=traces") for each in runs)
    detail = f"{many:.0f} MB, {few:.0f} MB"
    yield Row("memory, storing 5,000 steps", "500 steps", many / few, 1.05, detail)
    short, long = (_compare(root, count) for count in (250_000, 1_000_000))
    yield Row("comparing a million ops", "30 s", long / 30, 1, f"{long:.1f} s")
    yield Row("comparing a million ops", "4 x 250,000", long / short / 4, 1.25, f"{short:.1f} s")
    suite, start = Suite(root, MODEL.format(fault=None) + CHECKS), time.perf_counter()
    suite.ours("--gpudet-diagnose", "--gpudet-report=report.json", status=1)
    seconds = time.perf_counter() - start
    found = json.loads((suite.folder / "report.json").read_text())["tests"][0]["parting"]
    if not found["module"].startswith("2.layer.norm2"):
        raise RuntimeError("the failing check was not placed")
    yield Row("placing a failing check", "15 s", seconds / 15, 1, f"{seconds:.1f} s")


def on_a_gpu() -> Iterator[Row]:
    """Time a transformer's training step, in this process."""
    if not (find_spec("torch") and import_module("torch").cuda.is_available()):
        return
    import torch

    from pytest_gpudet._libraries.nodes import Plan
    from pytest_gpudet._recording.recording import Recording

    def seconds(model, optimizer, x, precision):
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bfloat16"):
            model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    for precision, width, depth in ("float32", 1024, 6), ("bfloat16", 4096, 4):
        sizes = width, width // 64, 4 * width
        layer = torch.nn.TransformerEncoderLayer(*sizes, 0.0, batch_first=True, device="cuda")
        model, x = torch.nn.TransformerEncoder(layer, depth), torch.randn(16, 512, width).cuda()
        step = partial(seconds, model, torch.optim.SGD(model.parameters(), 0.1), x, precision)
        plain = median(step() for _ in range(5))
        for is_exact in False, True:
            with Recording(Plan(is_exact), lambda chunk: None).watching(lambda: False):
                ours = median(step() for _ in range(3))
            work = f"GPU step in {precision}, with{'' if is_exact else 'out'} exact values"
            detail = f"{ours * 1e3:.0f} ms, {plain * 1e3:.0f} ms"
            yield Row(work, "an untraced one", ours / plain, 5 if is_exact else 2, detail)


def _compare(root: Path, count: int) -> float:
    """Times two stored runs in which every array differs by rounding, from reading to verdict."""
    from pytest_gpudet._comparing.stored import compare_files

    files = [_stored(root / f"{count}-{noise}.trace", count, noise) for noise in (0, 1e-7)]
    start = time.process_time()
    found = compare_files(files[:1], files[1:])
    if found is None or found.verdict != "rounding":
        raise RuntimeError("the long runs were misjudged")
    return time.process_time() - start


def _stored(path: Path, count: int, noise: float) -> Path:
    """Writes a made-up run, since a real one of this length takes minutes."""
    import numpy as np

    from pytest_gpudet._libraries.nodes import Site
    from pytest_gpudet._libraries.sketches import COLUMNS, LENGTH, NO_ROWS, ODD
    from pytest_gpudet._patching.callers import Place
    from pytest_gpudet._recording import store
    from pytest_gpudet._recording.graph import MEASURES, Chunk, Detail, Output

    writer, size = store.Writer(path, store.Header("", 0, 0, None, {}, 32), str), 2000
    shared, own = np.random.default_rng(0), np.random.default_rng(int(noise > 0) + 1)
    names = ("aten.mm", "aten.add", "aten.gelu", "aten.mul")
    sites = [Site(Place(f"a.py:{n}", (f"a.py:{n}",), names[n % 4], "forward")) for n in range(size)]
    details = [Detail("float32", (32, 32), ())]
    for start in range(0, count, size):
        values, errors = 32 * shared.normal(size=(size, COLUMNS)), own.normal(size=(size, COLUMNS))
        sketch, exact = values + 32 * noise * errors, values + 32e-9 * noise * errors
        for each in sketch, exact:
            each[:, LENGTH], each[:, ODD] = 32, 0
        sketch.view(np.uint64)[...] &= np.uint64(2**64 - 2**24)  # as those of float32 are stored
        digests, counts = own.integers(1, 2**63, size), np.full(size, 2)
        counts[: 0 if start else 2] = 0
        back = np.tile([1, 2], counts.sum() // 2)
        columns = np.arange(size), np.zeros(size), digests, counts, sketch, back, 0 * back
        measures = np.full((size, MEASURES), [noise, noise, 0])
        added = exact, measures, np.zeros(size), NO_ROWS
        writer.add(Chunk([] if start else sites, details, [], *columns, *added))
    result = Output("loss", "float32", (32, 32), int(digests[-1]), sketch[-1].tolist())
    writer.end([result._replace(node=count - 1)], [], "returned", {})
    writer.close()
    return path
