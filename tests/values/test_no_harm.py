"""An audit gives no false date, reads no memory that is gone, and leaves out nothing in silence."""

import pytest

AUDIT = ["--gpudet-audit", "--gpudet-processes=0"]


@pytest.mark.parametrize("shake", [[], ["--gpudet-shake=all"]])
def test_nothing_expires(project, shake):
    project.write("", "cache/today")
    project.write("""
        import pathlib, time
        def test_it():
            start = time.perf_counter()
            for file in pathlib.Path("cache").iterdir():
                if time.time() - file.stat().st_mtime > 600: file.unlink()
            print(time.time(), file=open("dates", "a"), flush=True)
            elapsed, now = time.perf_counter() - start, time.time()
    """)
    result = project.run(*AUDIT, *shake).expect(0, "left out 3 values of 1 test")
    assert (project.path / "cache/today").exists()
    assert {x["name"] for x in result.test["left_out"]} == {"start", "elapsed", "now"}
    dates = list(map(float, project.read("dates").split()))
    assert max(dates) - dates[0] < 600
    assert (dates[0] - min(dates) > 600) == bool(shake)


def test_what_varies_fails_whatever_its_name(project):
    project.write("""
        import time, numpy as np
        RNG = np.random.default_rng(0)
        def test_named_as_a_time():
            waiting_time = RNG.exponential(np.ones(9)).mean()
        def test_ends_by_the_clock():
            loss, deadline = 1.0, time.monotonic() + 0.02
            while time.monotonic() < deadline: loss *= 0.99999
        def test_seeded_by_the_clock():
            x = np.random.default_rng(time.time_ns()).random(100)
        def test_late_in_a_long_list():
            history = [{"loss": 1 / (n + 1)} for n in range(2500)] + [{"loss": RNG.random()}]
        def test_indices():
            picks = [int(each) for each in RNG.permutation(50)]
        def test_ids_in_a_tuple():
            assert len(set(ids := tuple(map(int, RNG.permutation(50))))) == 50
    """)
    result = project.run("--gpudet-repeat=5", "--gpudet-values=all").expect(1)
    assert set(result.outcomes.values()) == {"failed"}


def test_memory_that_its_owner_gave_up_is_not_read(project):
    project.write("""
        import mmap, tracemalloc, numpy as np
        from multiprocessing import shared_memory
        def test_shared():
            block = shared_memory.SharedMemory(create=True, size=8 * 4096)
            x = np.ndarray(4096, "float64", buffer=block.buf)
            view = x[::2]
            block.close(); block.unlink()
        def test_mapped():
            memory = mmap.mmap(-1, 8 * 4096)
            x = np.ndarray(4096, "float64", buffer=memory)
            memory.close()
        def test_broadcast():
            tracemalloc.start()
            np.testing.assert_equal(np.broadcast_to(1.0, (2**13, 2**14)).shape, (2**13, 2**14))
            return np.broadcast_to(np.arange(2.0**13)[:, None], (2**13, 2**14))
        def test_it_cost_its_own_bytes():
            assert tracemalloc.get_traced_memory()[1] < 2**26
    """)
    result = project.run(*AUDIT, "-v").expect(0, "4 passed")
    assert [each["name"] for each in result.tests["test_shared"]["left_out"]] == ["x", "view"]
    assert result.tests["test_broadcast"]["values"]


def test_an_array_over_ctypes_memory_is_read_only_if_it_keeps_that_alive(project):
    project.write("""
        import ctypes, numpy as np
        BLOCK = (ctypes.c_double * 4)(1, 2, 3, 4)
        def test_it():
            owned = np.ctypeslib.as_array((ctypes.c_double * 4)(1, 2, 3, 4))
            lent = np.ctypeslib.as_array((ctypes.c_double * 4).from_buffer(bytearray(32)))
            raw = np.ctypeslib.as_array((ctypes.c_double * 4).from_address(ctypes.addressof(BLOCK)))
    """)
    test = project.run(*AUDIT).expect(0).test
    assert [each["name"] for each in test["values"]] == ["owned", "lent"]
    assert [(x["name"], "raw pointer" in x["why"]) for x in test["left_out"]] == [("raw", True)]


def test_each_of_pandas_checks_is_seen_and_numpy_subclasses_are_read(project):
    pytest.importorskip("pandas")
    project.write("""
        import numpy as np, pandas as pd
        def test_it():
            pd.testing.assert_index_equal(pd.Index([1.5]), pd.Index([1.5]))
            iterator, records = np.ones(3).flat, np.rec.fromarrays([np.ones(2)])[0]
    """)
    result = project.run(*AUDIT).expect(0)
    assert "pd.Index([1.5])" in [each["name"] for each in result.test["values"]]


def test_checks_keep_their_identity_and_their_warnings_their_place(project):
    pytest.importorskip("torch")
    project.write("""
        import warnings, numpy as np, torch
        class Boxed:
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                return True if func in (torch.equal, torch.allclose) else NotImplemented
        def test_identity(x=Boxed()): assert torch.equal(x, x) and torch.allclose(x, x)
        class Warns:
            def __array__(self, *args, **kwargs):
                warnings.warn("old", stacklevel=3)
                return np.ones(1)
        def test_level(recwarn):
            np.array_equal(Warns(), [1])
            assert recwarn[0].filename == __file__
    """)
    project.run(*AUDIT).expect(0, "2 passed")


def test_an_audit_runs_torchscript_and_looks_into_jagged_tensors(project):
    pytest.importorskip("torch")
    project.write("""
        import torch
        def layer(x): return (x + 1) * x + 1
        def test_traced():
            x = torch.randn(30)
            traced = torch.jit.trace(layer, x)
            for _ in range(3): torch.testing.assert_close(traced(x), layer(x))
        def test_jagged():
            samples = [torch.randn(3, 8), torch.randn(5, 8)]
            batch = torch.nested.nested_tensor(samples, layout=torch.jagged).sigmoid()
            assert batch.is_nested
    """)
    assert "could not" not in project.run(*AUDIT).expect(0, "2 passed").output
