"""--gpudet-shake=streams. On the simulator, work runs at once unless its stream is stalled."""

import re

import pytest

from pytest_gpudet._libraries.cuda.stalls import Stalls
from tests.gpu import races

FLAGS = "--gpudet-repeat=4", "--gpudet-shake=streams"
FORWARD = {"SIMGPU_ORDER": "forward"}


@pytest.fixture(params=["CUPY", "PYTORCH"])
def racy(request):
    project = request.getfixturevalue("project" if request.param == "CUPY" else "torch_project")
    project.write(getattr(races, request.param))
    return project


def test_each_race_shows_within_four_runs_and_gets_its_line(racy):
    result = racy.run(*FLAGS, "--gpudet-diagnose", env=FORWARD).expect(1, "Verified")
    lines = enumerate(racy.read("test_it.py").splitlines(), 1)
    marks = {found[1]: number for number, text in lines if (found := re.search(r"# (\w+)", text))}
    assert len(result.tests) == 2 * len(marks)
    for name, number in marks.items():
        faulty, fixed = (result.tests[f"test_{name}[{each}]"] for each in ("faulty", "fixed"))
        assert (faulty["cause"], faulty["culprit"]) == ("race", f"test_it.py:{number}"), result
        assert fixed["outcome"] == "passed", result
    for name, side in ("before", "the default stream"), ("after", "the other streams"):
        evidence = result.tests[f"test_no_wait_{name}[faulty]"]["evidence"]
        assert any(f"With {side} delayed" in each for each in evidence)
    assert "could not" not in result.output


@pytest.mark.usefixtures("on_simulator")
def test_repeats_alone_see_none_of_them(racy):
    racy.run("--gpudet-repeat=4", env=FORWARD).expect(0)


@pytest.mark.parametrize(("stream", "lines", "most"), [(0, 200, 4), (7, 200, 100), (7, 1, 2)])
def test_a_run_has_a_bounded_number_of_stalls(stream, lines, most):
    stalls = Stalls("others" if stream else "default", {})
    line = "for _ in range(9): stalls.before_work(0, stream, lambda cycles: lambda: True)\n"
    exec(compile(line * lines, __file__, "exec"), {"stalls": stalls, "stream": stream})
    assert stalls.count == most


def test_stalls_leave_sound_code_and_captures_alone(project):
    project.write("""
        import cupy
        def test_an_idle_stream_is_done():
            with cupy.cuda.Stream() as stream:
                assert stream.done
        def test_after_a_wait_all_is_done():
            stream, null = cupy.cuda.Stream(), cupy.cuda.Stream.null
            for wait in (stream.synchronize, cupy.cuda.Device().synchronize):
                wait()
                assert null.done and stream.done
        def test_a_device_is_a_device():
            made, own = cupy.cuda.Device(), cupy.ones(1).device
            assert made == own and type(made) is type(own) is cupy.cuda.Device
        def test_a_capture():
            x = cupy.ones(4)
            y = x + 1
            cupy.cuda.Device().synchronize()
            with cupy.cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture()
                cupy.cuda.Stream(non_blocking=True)
                with stream:
                    cupy.add(x, 1, out=y)
                stream.end_capture().launch()
            stream.synchronize()
            return y
    """)
    assert "could not" not in project.run(*FLAGS).expect(0, "4 passed").output


def test_a_passed_stream_is_stalled_after_each_kind_of_wait_and_the_patches_end(project):
    project.write("""
        import cupy, cupyx, pytest
        REAL = cupy.cuda.Device.synchronize
        def teardown_module(): assert cupy.cuda.Device.synchronize is REAL
        @pytest.mark.parametrize("kind", range(5))
        def test_staging(kind):
            side = cupy.cuda.Stream(non_blocking=True)
            host, x, event = cupyx.zeros_pinned(64), cupy.zeros(64), side.record()
            cupy.cuda.Stream.null.synchronize()
            waits = side, event, cupy.cuda.Device(), x.device
            waits[kind].synchronize() if kind < 4 else cupy.cuda.runtime.deviceSynchronize()
            x.set(host, stream=side)
            host[:] = 1
            side.synchronize()
            return x
    """)
    project.run(*FLAGS, env=FORWARD).expect(1, "5 failed in")


def test_an_op_that_acts_otherwise_when_it_is_seen_is_not_the_tests_fault(torch_project):
    torch_project.write("""
        import torch
        def test_it():
            x = torch.ones(2, device="cuda") + torch._C._len_torch_dispatch_stack()
            return x
    """)
    torch_project.run(*FLAGS).expect(0)


def test_a_test_without_a_gpu_starts_none(project):
    project.write("""
        import cupy, pytest
        from pytest_gpudet._libraries.cuda import driver
        @pytest.mark.deterministic(devices=0)
        def test_it(): assert not driver.has_started()
    """)
    project.run(*FLAGS).expect(0)


def test_pytorchs_gpu_and_pinned_memory_is_filled_and_its_statistics_stay(torch_project):
    torch_project.write("""
        import pytest, torch
        @pytest.mark.parametrize("where", [{"device": "cuda"}, {"pin_memory": True}], ids=str)
        @pytest.mark.parametrize("written", [990, 1000])
        def test_tail(where, written):
            out = torch.empty(1000, **where)
            out[:written] = 1
            return out
        def test_statistics():
            torch.ones(10, device="cuda")
            return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        @pytest.fixture(scope="module")
        def graph():
            x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
            x + 1
            with torch.cuda.graph(graph):
                y = x + 1
            graph.replay()
            return graph, y, x
        def test_graph(graph): assert graph[1].tolist() == [2] * 4
    """)
    result = torch_project.run("--gpudet-repeat=3").expect(1)
    failed = [name for name, outcome in result.outcomes.items() if outcome != "passed"]
    assert [name[:13] for name in failed] == ["test_tail[990"] * 2, result
    assert all(result.tests[name]["difference"]["first_index"] == [990] for name in failed), result


def test_cupys_pinned_memory_is_filled(project):
    project.write("import cupyx\ndef test_it(): return cupyx.empty_pinned(8)")
    project.run("--gpudet-repeat=2").expect(1, "8 of 8 elements differ")
