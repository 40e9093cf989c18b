"""--gpudet-shake=atomics as a user meets it."""

import re

import pytest

from tests.tracing.marks import found, marked_lines

pytest.importorskip("torch")

MODELS = """
    import pytest, torch, torch.nn.functional as F
    from torch import nn
    torch.set_num_threads(1)

    class Conv(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 8)
        def forward(self, x, edges):
            messages = self.linear(x).index_select(0, edges[0])  # gathers
            return torch.zeros_like(x).index_add(0, edges[1], messages)  # sums

    def gradients(model, *inputs):
        out = model(*inputs)
        (out[0] if isinstance(out, tuple) else out).square().sum().backward()
        return [each.grad for each in model.parameters()]
    def summed():
        x, index = torch.linspace(0, 1, 900).sin(), torch.arange(900) % 9
        return torch.zeros(9).scatter_add(0, index, x)  # scatters

    def test_gcn():
        summed()  # it reaches nothing
        return gradients(Conv(), torch.randn(9, 8), torch.randint(9, (2, 99)))
    def test_mlp():
        summed()
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
        return gradients(model, torch.randn(9, 8))
    def test_lstm(): return gradients(nn.LSTM(4, 4, 2), torch.randn(5, 2, 4))
    def test_refused():
        x = torch.randn(1, 2, 9, 9, requires_grad=True)
        F.interpolate(x, scale_factor=2, mode="bicubic").square().sum().backward()  # resizes
        return x.grad
    def test_missed(): return (1 + torch.randn(60_000) / 999).cumprod(0)  # multiplies
    def test_raises():
        torch.zeros(9).index_add(0, torch.arange(900) % 9, torch.randn(900))
        assert summed().tolist() == summed().tolist()
    def test_late():  # replay looks only at the first calls from a line
        for slots in [99] * 20 + [2]:
            out = torch.zeros(99).scatter_add(0, torch.arange(99) % slots, torch.randn(99))  # late
        return out
    def test_library():
        return gradients(nn.ConvTranspose2d(2, 2, 3), torch.randn(1, 2, 5, 5))

    @pytest.fixture
    def switch():
        torch._C._set_deterministic_algorithms(True)
        yield
        torch._C._set_deterministic_algorithms(False)
    def test_cured(switch): return summed()
    def test_strict(switch): return torch.bincount(torch.arange(9), torch.rand(9))  # counts
"""


def test_an_audit_names_each_op_that_reaches_a_result_and_what_the_switch_does(project):
    project.write(MODELS)
    lines = marked_lines(project)
    result = project.run("--gpudet-audit", "--gpudet-shake=atomics", "--gpudet-processes=0")
    result.expect(1, "6 failed, 4 passed", "gpudet: emulated CUDA's varying order for aten.cumprod")
    tests = {name: each for name, each in result.tests.items() if each["outcome"] == "failed"}
    assert {name: found(each) for name, each in tests.items()} == {
        name: ("unordered-sum", [(lines[line], f"aten.{op}") for line, op in sources])
        for name, sources in {
            "test_gcn": [("sums", "index_add"), ("gathers", "index_add")],
            "test_refused": [("resizes", "upsample_bicubic2d_backward")],
            "test_missed": [("multiplies", "cumprod")],
            "test_raises": [("scatters", "scatter_add")],
            "test_late": [("late", "scatter_add")],
            "test_strict": [("counts", "bincount")],
        }.items()
    }
    remedies = {name: each["sources"][0]["remedy"] for name, each in tests.items()}
    switch = "torch.use_deterministic_algorithms(True)"
    assert f"On CUDA, {switch} cures it: with that setting, 7 emulated" in remedies["test_gcn"]
    assert "gpuops.torch.index_add" in remedies["test_gcn"]
    assert f"{switch} raises an error (emulated)" in remedies["test_refused"]
    assert f"{switch} raises an error (emulated)" in remedies["test_strict"]
    assert f"On CUDA, {switch} does not cure it: the emulated" in remedies["test_missed"]
    for name in "test_refused", "test_strict", "test_missed":
        assert re.search(r"On CUDA, gpuops.torch.enforce\(\) cures it: .* emulated", remedies[name])
    assert [x["module"] for x in tests["test_gcn"]["sources"]] == ["Conv", "Conv"]
    assert "measured on an H200" in " ".join(tests["test_gcn"]["evidence"])
    assert "measured on an H100" in " ".join(tests["test_missed"]["evidence"])
    for test in tests.values():
        assert "emulated" in " ".join(test["evidence"])
        assert "--gpudet-shake=memory,listing,streams,atomics" in test["reproduce"]
    left = result.tests["test_library"]["atomics"]["left_to_libraries"]
    assert [x["op"] for x in left] == ["aten.convolution", "aten.convolution_backward"]
    result.expect(1, "cuDNN or cuSPARSE selects", f"in the backward pass of {left[0]['where']}")


def test_neither_all_nor_an_audit_has_it_and_the_audit_names_it(project):
    project.write("""
        import torch
        def test_it(): return torch.zeros(9).scatter_add(0, torch.arange(900) % 9, torch.randn(900))
        def test_fails(): assert 0
    """)
    audit = (
        "--gpudet-audit",
        "--gpudet-processes=0",
        "--gpudet-shake=all",
        "-k",
        "test_it and not fails",
    )
    assert project.run(*audit).expect(0).output.count("--gpudet-shake=atomics") == 1
    result = project.run("--gpudet-repeat=2", "--gpudet-shake=all,atomics")
    result.expect(1, "2 failed", "by running aten.scatter_add in varying orders")
    assert "streams,atomics" in result.tests["test_it"]["reproduce"]


def test_the_command_names_the_flag_and_takes_it(project):
    program = """
        import torch
        weights = torch.nn.Parameter(torch.randn(9))
        optimizer = torch.optim.SGD([weights], 1)
        for step in range(2):
            picked = weights.gather(0, torch.randint(9, (900,)))  # gathers
            (picked * torch.randn(900)).sum().backward()
            optimizer.step()
    """
    project.write(program, "train.py")
    project.shell("gpudet --seed=1 --processes=0 train.py").expect(0, "; --shake=atomics shows")
    result = project.shell("gpudet --seed=1 --processes=0 --shake=atomics train.py")
    line = marked_lines(project)["gathers"]
    result.expect(1, f"aten.scatter_add, in the backward pass of {line}", "emulated runs agree")


def test_compiled_code_stays_compiled_is_not_reordered_and_is_said_not_to_be(project):
    project.write("""
        import torch
        def marking(graph, inputs): return lambda *x: [graph(*x)[0] + 1]
        def step(x, index): return torch.zeros(9).scatter_add(0, index, x.gather(0, index))
        def compiled():
            x = torch.randn(9, requires_grad=True)
            out = torch.compile(step, backend=marking)(x, torch.arange(900) % 9)
            (out * torch.randn(9)).sum().backward()
            return out, x.grad
        def test_compiled():
            assert torch.compile(lambda x: x * 2, backend=marking)(torch.zeros(1)) == 1
            return compiled()
        def test_beside_eager_code():
            x = torch.zeros(9).index_add(0, torch.arange(900) % 9, torch.randn(900))  # eager
            return compiled(), x
    """)
    result = project.run("--gpudet-repeat=3", "--gpudet-shake=atomics", "--gpudet-diagnose")
    result.expect(1, "1 failed, 1 passed", "torch.compile code was not checked")
    sources = [(marked_lines(project)["eager"], "aten.index_add")]
    assert found(result.tests["test_beside_eager_code"]) == ("unordered-sum", sources)
