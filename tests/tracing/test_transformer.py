"""Faults planted deep in a real model get their cause and their line."""

import pytest

from tests.tracing.marks import found, marked_lines

pytest.importorskip("transformers")

LAYERS = """
    import numpy as np, torch
    torch.set_num_threads(16)  # two may take turns on a busy machine, and then always agree
    NOISE = torch.Generator().manual_seed(0)

    class Adapter(torch.nn.Module):
        def __init__(self, inner, faults):
            super().__init__()
            self.inner, self.faults = inner, faults
            self.table = torch.nn.Parameter(torch.randn(7))
            self.scratch = torch.empty(64)
            if "empty" in faults:
                self.gain = torch.nn.Parameter(torch.empty(32))  # empty
            else:
                self.gain = torch.nn.Parameter(torch.zeros(32))

        def forward(self, x):
            self.scratch.copy_(x.detach().flatten()[:64])
            x = self.inner(x) + self.gain.nan_to_num().clamp(-1, 1)
            if "generator" in self.faults:
                x = x + torch.randn(x.shape, generator=NOISE)  # generator
            if "atomic" in self.faults:
                bias = self.table[torch.arange(x.numel() * 200) % 7]  # atomic
                x = x + (bias * torch.randn(len(bias))).view(200, *x.shape).mean(0)
            return x

    class Tokens(torch.utils.data.Dataset):
        def __init__(self, faults): self.faults = faults
        def __len__(self): return 4
        def __getitem__(self, index): return self.draw(None if "worker" in self.faults else index)
        def draw(self, seed):
            rng = np.random.default_rng(seed)  # worker
            return rng.integers(50, size=8)
"""
TRAINING = """
    import time, torch, transformers
    from layers import Adapter, Tokens

    def build(faults):
        config = transformers.GPT2Config(
            vocab_size=50, n_positions=8, n_embd=32, n_layer=2, n_head=2, eos_token_id=0
        )
        model = transformers.GPT2LMHeadModel(config)
        for block in model.transformer.h:
            block.mlp = Adapter(block.mlp, faults)
        return model

    def fit(model, faults):
        optimizer, times = torch.optim.AdamW(model.parameters()), []
        for batch in torch.utils.data.DataLoader(Tokens(faults), 4, num_workers="worker" in faults):
            started = time.perf_counter()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            times.append(time.perf_counter() - started)
        return {name: (each, each.grad) for name, each in model.named_parameters()}
"""
TEST = """
    from training import build, fit
    def test_it(faults={faults}):
        return fit(build(faults), faults)
"""
EXPECTED = {
    "atomic": ("unordered-sum", {"atomic": "aten.index_put"}),
    "empty": ("uninitialized-memory", {"empty": "torch.empty"}),
    "worker": ("unseeded-entropy", {"worker": "numpy.random.default_rng"}),
    "atomic generator": ("hidden-state", {"generator": "aten.randn", "atomic": "aten.index_put"}),
}


@pytest.mark.parametrize("faults", EXPECTED)
def test_a_fault_gets_its_cause_and_its_line(project, faults):
    project.write(LAYERS, "layers.py")
    project.write(TRAINING, "training.py")
    project.write(TEST.format(faults=faults.split()))
    result = project.run("--gpudet-repeat=30", "--gpudet-shake=memory", "--gpudet-diagnose")
    (cause, ops), lines = EXPECTED[faults], marked_lines(project)
    assert found(result.expect(1).test) == (cause, [(lines[x], op) for x, op in ops.items()]), (
        result
    )
    assert "could not" not in result.output
    if "atomic" in faults:
        source = result.test["sources"][-1]
        assert (source["phase"], source["module"]) == ("backward", "transformer.h.1.mlp (Adapter)")
        assert [site.partition(":")[0] for site in source["stack"]] == [
            *("test_it.py", "training.py", "layers.py")
        ]
        # With a second cause the test still varies, so the mode alone is no cure.
        verdict = "cures it: with that" if faults == "atomic" else "makes this op deterministic"
        assert f"use_deterministic_algorithms(True) {verdict}" in source["remedy"]
        assert "and 1 more module" in result.output
