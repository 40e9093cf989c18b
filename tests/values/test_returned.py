"""An audit tells results that were never written from scratch memory."""


def test_unwritten_memory_is_a_result_if_a_function_returned_it(project):
    project.write("""
        import dataclasses, numpy as np
        @dataclasses.dataclass
        class Solution: x: object
        class Buffer:
            def __init__(self): self.rows = np.empty(400)
        def give_up(): return np.empty(100)
        def off_by_one():
            out = np.empty(100)
            out[:-1] = 1
            return Solution(out), 0
        def fill(out):
            out[:5] = 1
            return out
        def make_buffer(): return Buffer()
        def test_whole(): x = give_up().reshape(10, 10)
        def test_part(): solution, _ = off_by_one()
        def test_scratch():
            workspace, given, buffer = give_up(), fill(np.empty(200)), make_buffer()
            workspace[:10] = 1
    """)
    tests = project.run("--gpudet-audit", "--gpudet-processes=0").expect(1).tests
    assert [x["culprit"] for x in tests.values()] == ["test_it.py:6", "test_it.py:8", None]
    assert tests["test_part"]["cause"] == "uninitialized-memory"
    assert len(tests["test_scratch"]["left_out"]) == 3
