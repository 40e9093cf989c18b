"""What one run does to its parameters, the next does not see."""


def test_parameters_of_many_kinds_are_put_back(project):
    project.write("""
        import collections, dataclasses, random, numpy as np, pytest
        Box = dataclasses.make_dataclass("Box", ["x"])
        def reshape(x): x.shape = (2, x.shape[0] // 2); return x
        def mask(x): x.data[:] += 1; x[x.count() - 1] = np.ma.masked; return x
        def rebind(box): box.x += 1; box.x = box.x * 2; return box
        @pytest.mark.deterministic
        @pytest.mark.parametrize("value, use", [
            (collections.OrderedDict(a=1), lambda x: x.pop("a")),
            (collections.defaultdict(list), lambda x: x[0].append(1) or x),
            (collections.Counter("aab"), lambda x: x.update("a") or x),
            (collections.deque([1]), lambda x: x.pop()),
            (bytearray(2), lambda x: x.pop() + len(x)),
            (np.arange(4), reshape),
            (np.ma.array([1.0, 2, 3]), mask),
            (np.ones(4)[:, None], lambda x: x.__imul__(2)),
            (np.lib.stride_tricks.as_strided(np.ones(1), (9,), (0,)), lambda x: x[:1].__imul__(2)),
            (Box(np.ones(2)), rebind),
            (np.random.default_rng(0), lambda x: x.random()),
            (np.random.RandomState(0), lambda x: x.normal()),
            (random.Random(0), lambda x: x.random()),
        ])
        def test_it(value, use): return use(value)
    """)
    project.run().expect(0, "13 passed")


def test_an_iterator_cannot_be_put_back_so_each_run_gets_a_process(project):
    project.write("""
        import os, pytest
        @pytest.mark.deterministic(repeats=2)
        @pytest.mark.parametrize("given", [[(n for n in range(3))]])
        class Test:
            def test_sound(self, given): assert list(given[0]) == [0, 1, 2]
            def test_varies(self, given): return os.urandom(8)
    """)
    result = project.run().expect(1, "a parameter is an iterator")
    assert list(result.outcomes.values()) == ["passed", "failed"]


def test_what_a_wider_fixture_made_of_its_parameter_stands(project):
    project.write("""
        import pytest
        @pytest.fixture(scope="module", params=[{"ready": False}])
        def config(request):
            request.param["ready"] = True; return request.param
        @pytest.mark.deterministic
        def test_it(config): assert config["ready"]
    """)
    project.run().expect(0)


def test_what_cannot_be_put_back_is_no_error(project):
    project.write("""
        import numpy as np, pytest
        class Odd(np.ndarray):
            flags = property(lambda self: 1 / 0)
        @pytest.mark.deterministic
        @pytest.mark.parametrize("odd, x", [(np.ones(2).view(Odd), np.ones(2))])
        def test_it(odd, x): x.dtype = "int64"
    """)
    project.run().expect(0)
