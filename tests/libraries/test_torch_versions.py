"""What differs between PyTorch's versions. These tests are worth running on each."""

import pytest

torch = pytest.importorskip("torch")


def test_our_modes_leave_compilation_and_higher_order_ops_working(project):
    project.write("""
        import contextlib, pytest, torch
        from pytest_gpudet._conditions.conditions import Conditions
        from pytest_gpudet._runs.scope import trial_scope
        @contextlib.contextmanager
        def stalling():
            with contextlib.ExitStack() as stack:
                with pytest.MonkeyPatch.context() as patch:  # streams are stalled only on a GPU
                    patch.setattr(torch.cuda, "is_initialized", lambda: True)
                    trial, _ = stack.enter_context(trial_scope(Conditions(0, stall="default")))
                yield
            assert trial.ops_were_seen
        def watching(): return trial_scope(Conditions(0).using(replay=True))
        def marking(graph, inputs): return lambda x: [graph(x)[0] + 1]
        def test_a_function_that_is_first_called_when_watched():
            def step(x): return x.sin()
            with watching():
                assert torch.compile(step, backend=marking)(torch.zeros(1)) == 0
            assert torch.compile(step, backend=marking)(torch.zeros(1)) == 1
        def test_a_function_that_is_first_called_when_stalled():
            @torch.compile(backend=marking)
            def step(x):
                y = x.sin()
                torch._dynamo.graph_break()
                return eager(y).relu()
            eager = torch.compiler.disable(lambda y: y * 2)
            with stalling():
                first = step(torch.zeros(1))
            assert first == step(torch.zeros(1)) == 3
        @pytest.mark.parametrize("mode", [stalling, watching])
        def test_higher_order_ops(mode):
            from torch.nn.attention.flex_attention import flex_attention
            x = torch.rand(1, 1, 4, 16)
            def step(): return flex_attention(x, x, x), torch.cond(x.sum() > 0, sin, cos, [x])
            with mode():
                first = step()
            assert all(map(torch.equal, first, step()))
        def sin(x): return x.sin()
        def cos(x): return x.cos()
    """)
    output = project.run().expect(0, "4 passed").output
    assert "could not" not in output
    assert "pytest_gpudet" not in output  # as in Dynamo's warnings, if it has traced our code


VARYING = """
    import itertools, pytest, torch
    turns = itertools.count()
    @pytest.mark.parametrize("n", range(2))
    def test_it(n): return torch.ones(2) * next(turns)
"""


def test_a_version_that_we_do_not_know_and_a_missing_hook_are_each_told_once(project):
    project.write(VARYING)
    project.write(
        "import torch\ntorch.__version__ = '2.99.0a0+git1'\ndel torch._C._current_autograd_node",
        "conftest.py",
    )
    assert "PyTorch" not in project.run().expect(0).output
    output = project.run("--gpudet-repeat=2", "--gpudet-diagnose").expect(1, "2 failed").output
    assert output.count("Warning: gpudet supports PyTorch 2.6 to 2.16. On 2.99.0a0+git1") == 1, (
        output
    )
    assert output.count("Warning: PyTorch 2.99.0a0+git1 has no torch._C._current_autograd") == 1, (
        output
    )


def test_this_version_has_every_hook(monkeypatch):
    from pytest_gpudet._libraries import problems
    from pytest_gpudet._libraries.torch import support

    monkeypatch.setattr(problems, "listener", pytest.fail)
    assert all(map(support.Support(torch).has, [support.OPS, support.COMPILED_OPS, support.STALLS]))
