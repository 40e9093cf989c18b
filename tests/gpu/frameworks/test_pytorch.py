"""PyTorch's CUDA side: its generators, graphs, errors and memory."""

import subprocess

import pytest

from tests.project import wait_for


@pytest.mark.parametrize("mark", ["", "@pytest.mark.deterministic"], ids=["unmarked", "marked"])
def test_a_sticky_error_fails_its_test_and_the_session_goes_on(torch_project, mark):
    torch_project.write(f"""
        import pytest, torch
        {mark}
        def test_bad_index():
            table = torch.zeros(4, 4, device="cuda")
            torch.nn.functional.embedding(torch.tensor([9], device="cuda"), table).sum().item()
        @pytest.fixture(scope="module")
        def wide(): import colorsys
        def test_on_the_cpu(wide): import wave
        @pytest.mark.deterministic(devices=0)
        def test_marked_on_the_cpu(): return torch.rand(2)
    """)
    result = torch_project.run("--gpudet-rerun=5").expect(1, "device-side assert")
    assert list(result.outcomes.values()) == ["failed", "passed", "passed"], result
    assert "could not" not in result.output


def test_an_import_does_not_reseed_the_dropout_of_an_rnn(torch_project):
    torch_project.write("""
        import pytest, torch
        @pytest.mark.deterministic
        def test_it():
            lstm = torch.nn.LSTM(8, 16, num_layers=2, dropout=0.5).cuda()
            x = torch.ones(5, 3, 8, device="cuda")
            first = lstm(x)[0]
            import colorsys
            with torch._subclasses.FakeTensorMode():
                import wave
            return first, lstm(x)[0]
    """)
    result = torch_project.run(env={"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}).expect(0)
    assert "could not" not in result.output


LAZY = """
    import struct, pytest, torch
    def state(seed, offset):
        return torch.tensor(list(struct.pack("<Qq", seed, offset)), dtype=torch.uint8)
    def test_queues_and_never_starts():
        torch.cuda.set_rng_state(state(5, 8))
        torch.cuda.manual_seed_all(6)
    def test_ours(request):
        assert not torch.cuda.is_initialized()
        import colorsys
        assert torch.cuda.get_rng_state().tolist() == state(torch.initial_seed(), 0).tolist()
    def test_restored():
        torch.cuda.set_rng_state(state(1234, 40))
        import colorsys
        assert torch.cuda.get_rng_state().tolist() == state(1234, 40).tolist()
    @pytest.fixture(scope="module")
    def seed(): torch.cuda.manual_seed_all(1234)
    def test_seeded_by_a_fixture(seed): assert torch.cuda.initial_seed() == 1234
"""


@pytest.mark.parametrize("test", ["ours", "restored", "seeded_by_a_fixture"])
def test_what_is_set_before_cuda_starts_stands_for_its_own_test(torch_project, test):
    torch_project.write(LAZY)
    torch_project.run("-k", f"never_starts or test_{test}").expect(0, "2 passed")


GRAPH = """
    import os, time, pytest, torch
    from pytest_gpudet import record
    def captured(within=lambda y: None):
        x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
        y = x * 2
        with torch.cuda.graph(graph):
            y = x * 2
            within(y)
            z = y + 1
        graph.replay()
        return z
"""


def test_diagnosis_leaves_a_graph_capture_whole(torch_project):
    torch_project.write(
        GRAPH
        + """
    @pytest.mark.deterministic(repeats=4)
    def test_graph():
        x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
        y = x * 2
        try:
            with torch.cuda.graph(graph):
                y = x * 2
        except RuntimeError:
            open("broken", "w").close()
            raise
        graph.replay()
        return y, os.listdir(os.path.dirname(os.__file__))[:5]
    def test_later():
        assert torch.rand(2, device="cuda").max() < 1 and not os.path.exists("broken")
    """
    )
    result = torch_project.run("--gpudet-diagnose", "--gpudet-shake=listing")
    assert result.expect(1, "Cause: listing-order").outcomes["test_later"] == "passed", result


def test_contention_imports_and_values_leave_a_graph_capture_whole(torch_project):
    torch_project.write(
        GRAPH
        + """
    pytestmark = pytest.mark.deterministic(repeats=4)
    def test_starts_cuda(): return captured()
    def test_contention(): return captured(lambda y: time.sleep(0.1))
    def test_import(): return captured(lambda y: __import__("colorsys"))
    def test_record():
        def within(y):
            with pytest.raises(Exception, match="cannot compare y: a CUDA graph is being captured"):
                record("y", y)
        return captured(within)
    """
    )
    assert "could not" not in torch_project.run("--gpudet-shake=contention").expect(0).output


POOLS = {
    "cupy": ("cupy.empty(2**20)", "cupy.get_default_memory_pool().total_bytes()"),
    "torch": ("torch.empty(2**20, device='cuda')", "torch.cuda.memory_reserved()"),
}


@pytest.mark.parametrize("library", POOLS)
def test_cached_memory_is_given_back_only_if_another_process_waits(request, library):
    project = request.getfixturevalue("torch_project" if library == "torch" else "project")
    allocate, cached = POOLS[library]
    project.write(f"""
        import pathlib, {library}
        def test_alone(gpudet): {allocate}
        def test_kept(): assert {cached} > 0
        def test_holds(gpudet): pathlib.Path("holding").touch(); input()
        def test_given_back(): assert {cached} == 0
    """)
    project.write("def test_waits(gpudet): pass", "waits.py")
    with project.start("-s", stdin=subprocess.PIPE) as holder:
        wait_for(project.path / "holding")
        with project.start("waits.py") as waiter:
            project.wait_for_note("waiting for cuda:0")
            assert "4 passed" in holder.communicate("\n")[0]
            assert "1 passed" in waiter.communicate()[0]
