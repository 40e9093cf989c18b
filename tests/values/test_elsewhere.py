"""`record` outside the test's own thread: in wider fixtures, threads and child processes."""

import pytest

WORKERS = """
    import itertools, multiprocessing, os, threading, pytest
    from pytest_gpudet import record
    runs = itertools.count()

    def work(value, wait, done):
        wait.wait()
        record("y", value)
        done.set()

    def in_turn(kind, values):
        if kind == "thread":
            Worker, Event = threading.Thread, threading.Event
        else:
            context = multiprocessing.get_context(kind)
            Worker, Event = context.Process, context.Event
        events = [Event() for _ in range(3)]
        workers = [Worker(target=work, args=(x, *events[i : i + 2])) for i, x in enumerate(values)]
        for each in workers: each.start()
        events[0].set()
        for each in workers: each.join()

    def test_other_order(): in_turn(os.environ["KIND"], [1.0, 2.0][:: (-1) ** next(runs)])
    def test_other_value(): in_turn(os.environ["KIND"], [1.0, 2.0 + next(runs)])
"""


@pytest.mark.parametrize("kind", ["thread", "fork", "spawn"])
def test_what_workers_record_counts_in_any_order(project, kind):
    project.write(WORKERS)
    result = project.run("--gpudet-repeat=2", env={"KIND": kind}).expect(1)
    assert result.outcomes == {"test_other_order": "passed", "test_other_value": "failed"}


def test_ranks_that_swap_their_results_differ(project):
    pytest.importorskip("torch")
    project.write("""
        import itertools, torch, torch.distributed as dist
        from pytest_gpudet import record
        runs = itertools.count()
        def rank(number, store, run):
            dist.init_process_group("gloo", f"file://{store}", rank=number, world_size=2)
            record("mine", torch.tensor((number + run) % 2))
            dist.barrier()
            dist.destroy_process_group()
        def test_it(tmp_path):
            arguments = tmp_path / "store", next(runs)
            torch.multiprocessing.start_processes(rank, arguments, 2, start_method="fork")
    """)
    project.run("--gpudet-repeat=2").expect(1, "mine  int64  0 vs 1")


def test_a_wider_fixtures_values_are_those_of_each_test_that_uses_it(project):
    project.write("""
        import os, pytest
        from pytest_gpudet import record
        @pytest.fixture(scope="module")
        def weights(): record("weights", os.getpid())
        def test_first(weights): pass
        def test_second(weights): pass
        def test_other(): record("x", 1)
    """)
    result = project.run("--gpudet-repeat=2", "--gpudet-processes=1").expect(1)
    assert list(result.outcomes.values()) == ["failed", "failed", "passed"]


def test_a_value_that_cannot_be_collected_is_told(project):
    project.write("""
        import multiprocessing, pytest
        from pytest_gpudet import record
        @pytest.fixture(scope="module")
        def late():
            yield
            record("late", 1)
        def test_it(late):
            child = multiprocessing.get_context("fork").Process(target=record, args=("y", object()))
            child.start(), child.join()
    """)
    project.run("--gpudet-repeat=2").expect(
        0, "lost a value from a child process", "cannot compare y", "cannot compare late"
    )
