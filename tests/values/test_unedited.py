"""--gpudet-values and --gpudet-audit, on tests that were written without us in mind."""

import json

import pytest

from tests.project import Project

# Each call of `drift` gives a little more, so that a fault shows in every second run.
HEAD = """
import collections, dataclasses, datetime, functools, itertools, math, os, time, timeit
import unittest, uuid
import numpy as np, pytest, torch

steps = itertools.count()
def drift(): return 1 + next(steps) * 1e-9
def noisy(): return np.ones(3) * drift()
"""

VARYING = """
def test_allclose(): assert np.allclose(noisy(), 1)  # noisy()
def test_second_operand(): assert np.allclose(np.ones(3), noisy())  # noisy()
def test_array_equal(): assert not np.array_equal(noisy(), np.zeros(3))  # noisy()
def test_torch_allclose():
    assert torch.allclose(torch.tensor(noisy()), torch.ones(3).double())  # torch.tensor(noisy())
def test_torch_equal():
    assert not torch.equal(torch.tensor(noisy()), torch.zeros(3).double())  # torch.tensor(noisy())
def test_method():
    assert torch.tensor(noisy()).allclose(torch.ones(3).double())  # torch.tensor(noisy())
def test_approx(): assert drift() == pytest.approx(1)  # drift()
def test_approx_first(): assert pytest.approx(drift()) == 1  # pytest.approx(drift())
def test_isclose(): assert math.isclose(drift(), 1, abs_tol=0.1)  # drift()
def test_bare(): assert abs(noisy() - 1).max() < 0.1  # abs(noisy() - 1).max()
def test_all(): assert (noisy() > 0).all()  # noisy()
def check(x): assert x.sum() > 0  # x.sum()
def test_helper(): check(noisy())
def test_held():
    out = noisy()  # out
    assert out.shape == (3,)
def test_item():
    loss = torch.tensor(noisy()).sum().item()  # loss
def test_losses():
    losses = [drift() for _ in range(3)]  # losses
def test_gradient():
    model = torch.nn.Sequential(torch.nn.Linear(3, 1)).double()  # model.0.weight.grad
    model(torch.tensor(noisy())).sum().backward()
@dataclasses.dataclass
class Output: logits: object
def test_record_object():
    result = Output({"a": [noisy()]})  # result.logits['a'][0]
def test_beside_record(gpudet):
    gpudet.record("same", 1)
    np.testing.assert_allclose(noisy(), 1)  # assert_allclose
@unittest.mock.patch("os.getcwd", os.getcwd)
def test_decorated():
    out = noisy()  # out
def test_other_containers():
    by_key = {(0, 0.5): collections.deque([noisy()])}  # by_key[(0, 0.5)][0]
@pytest.fixture(scope="module")
def shared(): return np.ones(3)
def test_rebound_fixture(shared):
    shared = shared * noisy()  # shared
def test_drawn_beside_a_time():
    time_step, elapsed = np.random.default_rng().random(), time.time()  # time_step
def test_drifts_beside_a_time():
    loss, elapsed = drift(), 0.5  # loss
def test_computed_from_a_duration():
    start, _ = time.perf_counter(), time.sleep(0.001)
    x = np.cos([1e3 * (time.perf_counter() - start)])
    assert np.isfinite(x).all()  # x
def test_text_array():
    names = np.array(["a", "b"])[:: (-1) ** next(steps)]  # names
def test_dates():
    days = np.datetime64("2020-01-01") + np.array([1, 2]) * next(steps)  # days
def test_ragged():
    rows = np.array([noisy(), np.ones(2)], object)  # rows[0]
def test_distribution():
    normal = torch.distributions.Normal(torch.tensor(noisy()), 1)  # normal.loc
def test_subset():
    part = torch.utils.data.Subset(range(9), [0, next(steps)])  # part.indices
class Slotted: __slots__ = ("data",)
class Derived(Slotted): __slots__ = ()
def test_inherited_slot():
    (variable := Derived()).data = noisy()  # variable.data
def test_random_times():
    arrivals = time.time() + np.random.default_rng().exponential(0.01, 9).cumsum()  # arrivals
class TestCase(unittest.TestCase):
    def test_almost(self): self.assertAlmostEqual(drift(), 1, 3)  # drift()
    def test_true(self): self.assertTrue(np.allclose(noisy(), 1))  # noisy()
"""

SOUND = """
def test_stopwatch():
    start = time.perf_counter()
    out = np.random.rand(3)
    taken = time.perf_counter() - start
    assert taken < 100
def test_list_of_times():
    out, laps = np.ones(2), []
    for _ in range(3):
        start = time.monotonic()
        laps.append(time.monotonic() - start)
    mean = np.mean(np.array(laps))
def test_imported_clock():
    out, best = np.ones(2), min(timeit.repeat(lambda: None, number=10))
def test_timestamps():
    out, stamp, day = np.ones(2), time.time(), datetime.datetime.now().timestamp()
    assert stamp > 0
def test_event_loop():
    import asyncio
    async def timed():
        return asyncio.get_running_loop().time()
    out, start = np.ones(2), asyncio.run(timed())
def test_arrays_of_names_and_times(tmp_path):
    out, now = np.ones(2), datetime.datetime.now()
    files, ids = np.array([str(tmp_path / "a")]), np.array([uuid.uuid4().hex[:8]], "S")
    stamps, texts = np.array([now, now], "datetime64[us]"), np.array([now.isoformat()])
    month = np.datetime64("now") + next(steps) - np.arange(30).astype("timedelta64[D]")
    taken = np.array([datetime.datetime.now()], "datetime64[us]") - stamps
def test_cpu_time():
    out, used = np.ones(2), time.process_time()
def test_paths_and_ids(tmp_path):
    file, name, address, pid = tmp_path / "x.npy", uuid.uuid4(), id(object()), os.getpid()
    np.save(file, np.arange(3.0))
    modified = file.stat().st_mtime
    assert name.hex != str(file) and (np.load(file) == np.arange(3)).all()
def test_half_filled():
    scratch, other = np.empty(1000), torch.empty(1000)
    scratch[:500] = other[:500] = 1
    doubled = scratch * 2
    assert np.allclose(scratch[:500], 1)
def test_waits():
    out, end = np.ones(2), time.monotonic() + 0.002
    while time.monotonic() < end:
        assert out.sum() == 2
def test_ratio_of_durations():
    out, a, b = np.ones(2), time.perf_counter(), time.perf_counter()
    assert 0 <= (b - a) / (time.perf_counter() - a) <= 1
def test_numpy_assertions(tmp_path):
    out, start = np.ones(2), time.monotonic()
    np.testing.assert_array_less(time.monotonic() - start, 100)
    np.testing.assert_equal(str(tmp_path / "a"), os.path.join(tmp_path, "a"))
    np.testing.assert_equal(name := str(uuid.uuid4()), name)
def test_measured_by_the_system(tmp_path):
    out = np.ones(2)
    used, before = os.times(), os.path.getmtime(tmp_path)
    assert before > 0 and used.elapsed > 0
def check(x): assert np.isfinite(x).all()
@functools.cache
def table():
    check(np.arange(3.0))
    return np.arange(3.0)
def test_a_check_that_only_the_first_run_makes():
    out = table() * 2
    check(out)
def test_it_counts_ops():
    from torch.utils._python_dispatch import TorchDispatchMode
    seen, x = [], torch.ones(1)
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return seen.append(op) or op(*args)
    class Calls(torch.overrides.TorchFunctionMode): __torch_function__ = Ops.__torch_dispatch__
    for mode in Ops, Calls:
        with mode(): assert torch.equal(x, x)
    assert len(seen) == 2
def test_compiled_assert():
    def double(x):
        assert x.shape[0] == 3
        return 2 * x
    out = torch.compile(double, backend="eager", fullgraph=True)(torch.ones(3))
def test_huge_view():
    view = np.broadcast_to(np.ones(1), (2**20, 2**20))
    out = view[0, :2] + 1
def test_objects_with_cycles():
    out, loop = np.ones(2), []
    loop += [loop, {"a": loop}, np.array([object()])]
def test_variables_die_with_their_names():
    import weakref
    out = np.ones(3)
    assert np.allclose(out, 1) and out.sum() == 3
    alive = weakref.ref(out)
    del out
    assert alive() is None
"""


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    pytest.importorskip("torch")
    project = Project(tmp_path_factory.mktemp("unedited"))
    project.write(f"import unittest.mock{HEAD}{VARYING}", "test_varying.py")
    project.write(HEAD + SOUND, "test_sound.py")
    return project


def test_every_style_of_check_is_seen_under_its_own_name_and_line(suite):
    result = suite.run("test_varying.py", "--gpudet-repeat=2", "--gpudet-values=all").expect(1)
    lines = enumerate(suite.read("test_varying.py").splitlines(), 1)
    marked = [(text.split("  # ")[1], number) for number, text in lines if "  # " in text]
    assert set(result.outcomes.values()) == {"failed"}
    assert len(marked) == len(result.tests)
    for name, number in marked:
        assert f"  {name} (test_varying.py:{number})" in result.output


def test_under_auto_those_checks_are_left_alone(suite):
    result = suite.run("test_varying.py", "--gpudet-repeat=2", "-v").expect(0)
    assert "test_varying.py::test_allclose\n" in result.output.partition("had no values")[2]


def test_times_names_and_scratch_memory_are_no_values(suite):
    result = suite.run("test_sound.py", "--gpudet-audit").expect(0)
    assert "compared the values of 19 of 19 tests (100%)" in result.output
    suite.run("test_sound.py", "-k", "paths", "--gpudet-audit", "--gpudet-processes=1").expect(0)


def test_a_result_beside_a_stopwatch_and_memory_that_is_looked_at_still_count(project):
    project.write("""
        import itertools, time, numpy as np
        steps = itertools.count()
        def test_timed():
            start = time.perf_counter()
            out = np.ones(2) * next(steps)
            elapsed = time.perf_counter() - start
        def test_looked_at():
            scratch = np.empty(1000)
            assert not np.array_equal(scratch, np.arange(1000))
        def test_computed_from_scratch():
            out = np.ones((2, 64)) @ np.empty((64, 64))
        def test_seeded_by_the_clock():
            x = np.random.default_rng(time.time_ns()).random(3)
            assert (x < 1).all()
    """)
    result = project.run("--gpudet-audit").expect(1)
    causes = [each["cause"] for each in result.tests.values()]
    assert causes == ["hidden-state", "uninitialized-memory", "uninitialized-memory", "clock"]
    assert "  elapsed (" not in result.output


def test_an_assert_may_be_sent_to_a_process_that_lacks_the_plugin(project):
    pytest.importorskip("joblib")
    project.write("""
        import joblib
        def test_it():
            def half(x):
                assert x + 1 > 0
                return x / 2
            halves = joblib.Parallel(2)(joblib.delayed(half)(x) for x in range(2))
    """)
    project.run("--gpudet-repeat=2", "--gpudet-values=all").expect(0, "1 of 1 test")


def test_pandas_checks_and_arrays_in_cells(project):
    pytest.importorskip("pandas")
    project.write("""
        import itertools, numpy as np, pandas as pd
        steps = itertools.count()
        def noisy(): return np.ones(2) + next(steps) * 1e-13
        def test_checked(): pd.testing.assert_series_equal(pd.Series(noisy()), pd.Series([1.0] * 2))
        def test_cells(): frame = pd.DataFrame({"embedding": [noisy()], "label": ["a"]})
    """)
    result = project.run("--gpudet-repeat=2", "--gpudet-values=all").expect(1, "2 failed")
    names = [each["difference"]["name"] for each in result.tests.values()]
    assert names == ["pd.Series(noisy())", "frame['embedding'][0]"]


def test_the_order_of_columns_counts_between_runs_and_no_text_is_stored(project):
    pytest.importorskip("pandas")
    project.write("""
        import itertools, os, numpy as np, pandas as pd, pytest
        steps = itertools.count()
        def test_order():
            frame = pd.DataFrame(np.eye(2), columns=["a", "b"]).iloc[:, :: (-1) ** next(steps)]
        def test_text():
            frame = pd.DataFrame({"x": [0.5, 1.5], "host": os.environ.get("HOST_NAME", "")})
        @pytest.mark.parametrize("frame", [pd.DataFrame({"a": [1.0]})])
        @pytest.mark.parametrize("rng", [np.random.default_rng(0)])
        def test_parameters(frame, rng):
            frame["a"] *= rng.spawn(1)[0].random()
    """)
    result = project.run("--gpudet-repeat=2", "--gpudet-values=all").expect(1, "frame.columns")
    assert list(result.outcomes.values()) == ["failed", "passed", "passed"]
    flags = "-k", "text", "--gpudet-values=all", "--gpudet-baseline=b.json"
    project.run(*flags, "--gpudet-baseline-update", "--gpudet-trace=t").expect(0)
    project.run(*flags, "--gpudet-against=t", env={"HOST_NAME": "other"}).expect(0, "1 same")


def test_required_fails_a_test_that_has_nothing(project):
    project.write("def test_none(): tolerance = 0.5\ndef test_some(): x = abs(-0.5)")
    result = project.run("--gpudet-repeat=2", "--gpudet-values=required").expect(1)
    assert result.outcomes == {"test_none": "failed", "test_some": "passed"}
    assert "The test has no values to compare" in result.output


def test_each_part_of_the_audit_can_be_overridden(project):
    project.write("def test_it(): x = abs(-0.5)")
    assert project.run("--gpudet-audit").expect(0).test["runs"] == 6
    assert project.run("--gpudet-audit", "-o", "gpudet_repeat=2").expect(0).test["runs"] == 3
    project.run("--gpudet-audit", "--gpudet-values=auto").expect(0, "0 of 1 test")


def test_it_leaves_coverage_debuggers_and_failure_messages_as_they_are(project):
    project.plugins.append("pytest_cov")
    project.write("""
        import sys, numpy as np
        def test_traced():
            seen, before = [], sys.gettrace()
            sys.settrace(lambda *event: seen.append(event))
            (lambda: None)()
            sys.settrace(before)
            out = np.ones(2)
            assert seen and sys.getprofile() is None
        def test_fails():
            assert abs(np.ones(1)).max() < 0.5
    """)
    flags = "--gpudet-repeat=2", "--gpudet-values=all", "--cov=.", "--cov-report=json"
    result = project.run(*flags).expect(1, "assert np.float64(1.0) < 0.5", "array([1.]) = abs(")
    assert result.outcomes["test_traced"] == "passed"
    assert json.loads(project.read("coverage.json"))["files"]["test_it.py"]["missing_lines"] in (
        [],
        [5, 6],  # which coverage cannot see without us either
    )


def test_a_baseline_serves_under_either_setting(project):
    project.write("""
        import os, time, numpy as np
        def test_it():
            out, now = np.full(2, float(os.environ["X"])), time.time()
            np.testing.assert_allclose(np.ones(2), 1)
    """)
    baseline, everything = "--gpudet-baseline=b.json", "--gpudet-values=all"
    project.run(baseline, "--gpudet-baseline-update", env={"X": "1"}).expect(0)
    project.run(baseline, everything, env={"X": "2"}).expect(0)
    project.run(baseline, "--gpudet-baseline-update", everything, env={"X": "1"}).expect(0)
    project.run(baseline, everything, env={"X": "1"}).expect(0)
    project.run(baseline, env={"X": "2"}).expect(0)
    project.run(baseline, everything, env={"X": "2"}).expect(1, "out  was")


def test_a_model_of_gpuops_layers_passes_the_audit(project):
    pytest.importorskip("torch")
    project.write("""
        import torch, gpuops.torch as ops
        def test_it():
            lstm, drop = ops.LSTM(3, 4, 2, dropout=0.3), ops.Dropout(0.2)
            optimizer = torch.optim.SGD(lstm.parameters(), 0.1)
            for _ in range(2):
                out = drop(lstm(torch.randn(5, 2, 3))[0])
                ops.index_add(out, torch.tensor([0, 0, 1, 4, 4]), out).square().sum().backward()
                optimizer.step()
    """)
    project.run("--gpudet-audit").expect(0, "1 of 1 test")
