"""A fault on the GPU is followed into a helper module, to its line and its kernel."""

import pytest

from tests import simgpu
from tests.tracing.marks import found, marked_lines

HELPER = """
    import cupy, kernels
    def histogram(rng):
        terms, sums = cupy.asarray(rng.standard_normal(2**14, "float32")), cupy.zeros(4, "float32")
        cupy.add.at(  # add_at
            sums, cupy.arange(terms.size) % 4, terms
        )
        return sums * 2
    def mirrored(rng):
        return kernels.mirror(cupy.arange(SIZE, dtype="int32"), syncthreads=False) + 1
"""


@pytest.mark.parametrize("function", ["histogram", "mirrored"])
def test_cupy(project, function):
    # On a GPU, a block that has a multiprocessor to itself finds the last run's right answer there.
    project.write(HELPER.replace("SIZE", "2**16" if simgpu.simulated() else "2**22"), "helper.py")
    project.write(f"import helper\ndef test_it(gpudet): return helper.{function}(gpudet.rng)")
    result, lines = project.run("--gpudet-repeat=30", "--gpudet-diagnose"), marked_lines(project)
    if function == "histogram":
        assert found(result.test) == ("unordered-sum", [(lines["add_at"], "cupy.add.at")]), result
        assert "gpuops.index_add" in result.test["sources"][0]["remedy"]
    else:
        assert found(result.test) == ("race", [(lines["mirror"], "mirror")]), result


def test_pytorch_digests_wait_for_nothing_and_show_the_op(torch_project):
    torch_project.write("""
        import itertools, os, torch
        coin = itertools.count()
        def layer(x):
            return x * next(coin)  # layer
        def test_it():
            x, stream = torch.ones(3, 4, device="cuda").T, torch.cuda.current_stream()
            torch.cuda._sleep(10**9)  # which outlasts the host even on a busy machine
            y = layer(x + 1)
            assert not stream.query()
            return y.sum(0)
    """)
    result = torch_project.run("--gpudet-repeat=2", "--gpudet-diagnose").expect(1)
    assert found(result.test) == ("hidden-state", [(marked_lines(torch_project)["layer"], None)]), (
        result
    )
    assert "could not" not in result.output


def test_it_says_when_a_graph_hides_the_op(torch_project):
    torch_project.write("""
        import pytest, torch
        @pytest.fixture(scope="module")
        def captured():
            x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                x += 1
            return x, graph
        def test_it(captured):
            captured[1].replay()
            return captured[0] * 2
    """)
    result = torch_project.run("--gpudet-repeat=2", "--gpudet-diagnose")
    assert result.expect(1, "launches a CUDA graph", "fixture captured").test["culprit"] is None
