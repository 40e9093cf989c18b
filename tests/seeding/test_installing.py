"""Suites that pass without the plugin, and that seeding could make fail."""


def test_each_worker_builds_its_own_and_the_command_draws_as_that_worker_did(project):
    project.write("""
        import os, random, numpy as np, pytest
        @pytest.fixture(scope="session")
        def names(): return random.getrandbits(64), np.random.randint(2**62)
        def test_it(names): raise KeyError(names)
    """)
    result = project.run("-n2", "--dist=each").expect(1, "2 failed")
    commands = sorted(each["reproduce"] for each in result.report["tests"])
    assert [each.split()[0] for each in commands] == ["GPUDET_WORKER=gw1", "pytest"]

    def errors(output):
        return {line for line in output.splitlines() if line.startswith("E   ")}

    again = [errors(project.shell(each).expect(1).output) for each in commands]
    assert len(errors(result.output)) == 2
    assert set.union(*again) == errors(result.output)


def test_with_a_baseline_all_workers_build_alike(project):
    project.write("""
        import numpy as np, pytest
        @pytest.fixture(scope="session")
        def data(): return np.random.rand(2)
        def test_it(data): return data
    """)
    project.run("--gpudet-baseline=b.json", "--gpudet-baseline-update").expect(0)
    project.run("--gpudet-baseline=b.json", "-n2", "--dist=each").expect(0, "2 same")


def test_imports_repeat_neither_each_other_nor_the_test(project):
    for name in "abcd":
        project.write(
            "import random, numpy as np; X = random.random(), np.random.rand()", f"{name}.py"
        )
    project.write("""
        import random, numpy as np
        def distinct(*draws): return all(len(set(each)) == len(draws) for each in zip(*draws))
        def test_unseeded():
            import a, b
            assert distinct(a.X, b.X, (random.random(), np.random.rand()))
        def test_seeded():
            random.seed(0); np.random.seed(0)
            import c, d
            assert c.X == (random.Random(0).random(), np.random.RandomState(0).rand())
            assert distinct(c.X, d.X)
    """)
    project.run().expect(0, "2 passed")


def test_a_state_that_the_suite_sets_stands_and_one_that_it_puts_back_does_not(project):
    sets = "import numpy as np; np.random.set_state(np.random.RandomState(0).get_state())"
    first = "def test_it(): assert np.random.rand() == np.random.RandomState(0).rand()"
    project.write(sets, "one/conftest.py")
    project.write(f"import numpy as np\n{first}", "one/test_conftest.py")
    project.write(f"{sets}\n{first}", "test_module.py")
    project.write("""
        import numpy as np
        np.random.rand(3_000_000)
        state = np.random.get_state(); np.random.rand(); np.random.set_state(state)
        def test_it(): raise KeyError
    """)
    assert "gpudet did not seed" not in project.run("test_it.py").expect(1).output
    project.run("one").expect(0)
    project.run("test_module.py").expect(0)
