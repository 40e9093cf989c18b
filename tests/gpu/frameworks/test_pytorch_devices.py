"""PyTorch's CUDA side where it meets a second GPU, other threads, or its pool of streams."""

import pytest


def test_contention_never_shares_a_stream_with_the_test(torch_project):
    torch_project.write("""
        import time, torch
        from pytest_gpudet._libraries.torch.streams import busywork
        def test_our_stream_is_none_of_the_pool():
            pool = [torch.cuda.Stream().cuda_stream for _ in range(32)]
            busywork(0)
            assert [torch.cuda.Stream().cuda_stream for _ in range(32)] == pool
            x = torch.ones(8, device="cuda")
            for stream in [torch.cuda.Stream() for _ in pool]:
                work, graph = busywork(0), torch.cuda.CUDAGraph()
                x * 2
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
                    y = x * 2
                    work()
                graph.replay()
                assert y.tolist() == [2] * 8
    """)
    torch_project.run().expect(0)


@pytest.mark.usefixtures("two_gpus")
def test_the_gpu_that_is_held_back_is_the_tensors(torch_project):
    torch_project.write("""
        import pytest, torch
        @pytest.mark.deterministic(devices=2)
        @pytest.mark.parametrize("waits", [False, True])
        def test_it(waits):
            x, side = torch.zeros(64, device="cuda:1"), torch.cuda.Stream(1)
            torch.cuda.synchronize(1)
            x.add_(1)
            if waits: side.wait_stream(torch.cuda.current_stream(1))
            with torch.cuda.stream(side): y = x * 2
            torch.cuda.synchronize(1)
            return y
    """)
    result = torch_project.run("--gpudet-repeat=4", "--gpudet-shake=streams").expect(1)
    assert list(result.outcomes.values()) == ["failed", "passed"], result


def test_a_trace_takes_the_gpus_generator_for_an_input_of_its_draws(torch_project):
    torch_project.write("""
        import torch
        from pytest_gpudet._conditions.conditions import Conditions
        from pytest_gpudet._libraries.torch import Torch
        from pytest_gpudet._runs.scope import trial_scope
        def inputs(on_cpu, on_gpu):
            x = torch.zeros(4, device="cuda")
            with trial_scope(Conditions(0).using(trace=True)) as (trial, _):
                torch.manual_seed(on_cpu)
                torch.cuda.manual_seed(on_gpu)
                x.normal_()
            graph = trial.observed.trace.graph
            [draw] = [x for x in range(len(graph)) if graph.site_of(x).generator]
            return graph.detail_of(draw).arguments
        def test_default(): assert inputs(1, 1) == inputs(2, 1) != inputs(2, 2)
        def test_in_a_variable(monkeypatch):
            generator = torch.cuda.default_generators[0].manual_seed(3).set_offset(8)
            monkeypatch.setattr(torch, "Generator", type(generator))  # the stand-in has its own
            assert Torch(torch).generator_state(generator) == (3, 8)
    """)
    torch_project.run().expect(0)


def test_memory_is_not_filled_beside_a_thread_that_may_allocate(torch_project):
    torch_project.write("def wait(event): event.wait()", "site-packages/loader.py")
    torch_project.write("""
        import concurrent.futures, threading, loader, pytest, torch
        from pytest_gpudet._libraries.torch import Torch
        def is_filled():
            torch.zeros(64, dtype=torch.uint8, device="cuda")
            Torch(torch).fill_gpu_memory(0)
            return torch.empty(64, dtype=torch.uint8, device="cuda").tolist() == [255] * 64
        def test_an_idle_thread():
            (timer := threading.Timer(1000, print)).start()
            try: assert is_filled()
            finally: timer.cancel(); timer.join()
        def test_a_librarys_thread():
            end = threading.Event()
            (thread := threading.Thread(target=loader.wait, args=[end])).start()
            try: assert not is_filled()
            finally: end.set(); thread.join()
    """)
    result = torch_project.run("-o", "pythonpath=site-packages")
    result.expect(0, "does not fill PyTorch's GPU memory while another thread")


@pytest.mark.usefixtures("two_gpus")
def test_the_replicas_of_data_parallel_draw_alike_in_any_order(torch_project):
    torch_project.write("""
        import threading, pytest, torch
        from concurrent.futures import ThreadPoolExecutor
        from torch.utils.checkpoint import checkpoint
        from gpuops.torch._random import draw
        class Layer(torch.nn.Module):
            def forward(self, gpu, before=None, after=None):
                if before: before.wait()
                drawn = draw(f"cuda:{gpu}"), draw(f"cuda:{gpu}")
                if after: after.set()
                return drawn
        def draws(first):
            torch.manual_seed(0)
            done, replica = threading.Event(), Layer()._replicate_for_data_parallel()
            inputs = [(n, None, done) if n == first else (n, done) for n in range(2)]
            with ThreadPoolExecutor(2) as pool:
                return list(pool.map(lambda each: replica(*each), inputs))
        def test_order():
            torch.cuda.init()
            assert draws(0) == draws(1)
            assert len({each for pair in draws(0) for each in pair}) == 4
        def test_on_another_thread_as_when_a_checkpoint_runs_it_again():
            expected = draws(0)[1]
            torch.manual_seed(0)
            assert Layer()._replicate_for_data_parallel()(1) == expected
        def test_elsewhere_all_devices_agree():
            drawn = [(torch.manual_seed(0), draw(each))[1] for each in ("cpu", "cuda:0", "cuda:1")]
            assert len(set(drawn)) == 1
        def test_a_checkpointed_function_that_could_not_be_run_again():
            class Outer(torch.nn.Module):
                def forward(self, x):
                    return checkpoint(lambda x: draw("cuda:0"), x, use_reentrant=False)
            with pytest.raises(RuntimeError, match="call dropout through a module"):
                Outer()._replicate_for_data_parallel()(torch.ones(1))
    """)
    torch_project.run().expect(0)
