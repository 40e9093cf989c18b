"""The warning about DataLoader workers that draw the same numbers."""

import re

import pytest

LOADERS = """
    import random, numpy as np, torch
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info
    SHARED = random.Random(1)
    class Items:
        def __init__(self, draw, rng=None): self.draw, self.rng = draw, rng
        def __len__(self): return 4
        def __getitem__(self, index): return float(self.draw(self.rng, index))
    class Shards(IterableDataset):
        def __init__(self): self.rng = np.random.default_rng(0)
        def __iter__(self): yield from self.rng.permutation(6)[get_worker_info().id :: 2]
    def load(dataset, epochs=2, num_workers=2, **options):
        loader = DataLoader(dataset, num_workers=num_workers, **options)
        return [list(loader) for _ in range(epochs)]
    def draw(rng, index): return rng.random()
    def draw_in_torch(rng, index): return torch.rand((), generator=rng)
    def draw_by_index(rng, index): return rng.seed(index) or rng.random()
    def own_stream(worker): get_worker_info().dataset.rng.seed(get_worker_info().seed)
    def new(): return Items(draw, random.Random(0))

    def test_attribute(): load(Items(draw, np.random.default_rng(0)))
    def test_one_worker(): load(Items(draw_in_torch, torch.Generator()), num_workers=1)
    def test_global(): load(Items(lambda *_: SHARED.random()), 1)
    def test_seeded_by_number():
        load(Items(lambda *_: np.random.rand()), worker_init_fn=np.random.seed)
    def test_spawned(): load(new(), 1, multiprocessing_context="spawn")

    def test_own_stream(): load(new(), worker_init_fn=own_stream)
    def test_seeded_by_pytorch(): load(Items(lambda *_: np.random.rand() + random.random()))
    def test_seeded_by_item(): load(Items(draw_by_index, random.Random(99)))
    def test_unused(): load(Items(lambda *_: 1, random.Random(0)))
    def test_persistent(): load(new(), num_workers=1, persistent_workers=True)
    def test_two_datasets(): load(new(), 1, 1), load(new(), 1, 1)
    def test_shards(): load(Shards(), 1)
    def test_replayed():
        items = new()
        for _ in range(2):
            torch.manual_seed(0), load(items, 1, 1)
"""


def test_only_copies_that_draw_alike_are_named(project):
    pytest.importorskip("torch")
    project.write(LOADERS)
    output = project.run("--gpudet-repeat=1").expect(0, "13 passed").output
    found = re.findall(r"::test_(\w+)\n.*in a DataLoader, (.*)\. Every worker", output)
    assert dict(found) == {
        "attribute": "its workers draw the same numbers from Items.rng, and the same again in each "
        "epoch",
        "one_worker": "each epoch draws the same numbers from Items.rng",
        "global": "its workers draw the same numbers from test_it.SHARED",
        "seeded_by_number": "each epoch draws the same numbers from numpy.random",
        "spawned": "its workers draw the same numbers from Items.rng",
    }
    assert output.count("in a DataLoader, ") == 5
