"""The audit runs each test once more, in one further process with another hash seed."""

from collections import Counter

SUITE = """
    import os, pathlib, shutil, numpy as np, pytest
    IS_FIRST = os.environ["PYTHONHASHSEED"] == "7"
    def log(text): print(os.getpid(), text, file=open("log", "a"), flush=True)

    @pytest.fixture(scope="module")
    def shared():
        os.makedirs("shared", exist_ok=True)
        yield np.random.rand(3)
        shutil.rmtree("shared")
    @pytest.fixture(scope="module")
    def exclusive():
        os.mkdir("exclusive")
        yield
        os.rmdir("exclusive")

    @pytest.mark.parametrize("n", range(3))
    def test_sound(shared, n):
        log(n)
        return shared + np.random.rand(3)
    def test_cannot_be_set_up(exclusive): return 1.0
    def test_raises_in_any_other_process(): assert IS_FIRST
    def test_skips_there(): IS_FIRST or pytest.skip("not here")
    @pytest.mark.parametrize("pid", [os.getpid()])
    def test_has_another_name(pid): pass
    def test_dies_there(): IS_FIRST or os._exit(3)
    def test_after_its_death(shared): return shared
"""


def test_one_process_serves_all_and_a_test_that_cannot_run_there_is_counted(project):
    project.write(SUITE)
    result = project.run("--gpudet-audit", "-v", env={"PYTHONHASHSEED": "7"})
    result.expect(0, "9 passed", "5 tests could not run in the audit's second process:")
    result.expect(0, "setup failed there: FileExistsError", "It was skipped there: not here")
    result.expect(0, "whatever the hash seed: assert False", "no test of this name", "It died")
    pids = Counter(line.split()[0] for line in project.read("log").splitlines())
    assert list(pids.values()) == [15, 3]
    assert result.tests["test_after_its_death"]["runs"] == 6
    assert not {"shared", "exclusive"} & {each.name for each in project.path.iterdir()}


HASHED = """
    import numpy as np
    def test_it():
        names = list(set("abcdefghijklmnopqrst"))
        codes = np.array([ord(name) for name in names])
"""


def test_it_finds_hash_order_and_quotes_the_line(project):
    project.write(HASHED)
    result = project.run("--gpudet-audit", "--gpudet-html=page.html")
    result.expect(1, "Cause: hash-order, from test_it.py:3", '| names = list(set("abcdefghij')
    assert "names = list(set(&quot;abc" in project.read("page.html")
    assert result.test["verified"]["failures"] == 1
    assert project.run("--gpudet-audit", "--gpudet-processes=0").expect(0).test["runs"] == 5


def test_a_difference_that_only_it_saw_is_reported(project):
    project.write("""
        import os
        def test_it():
            print(os.getpid(), file=open("pids", "a"), flush=True)
            processes = list(dict.fromkeys(open("pids")))
            return float(processes.index(f"{os.getpid()}\\n") == 1)
    """)
    result = project.run("--gpudet-audit", "--gpudet-budget=0")
    result.expect(1, "Run 6 of 6, in a fresh process", "differs from run 1")


def test_with_no_time_to_diagnose_it_says_what_is_known(project):
    project.write(HASHED)
    result = project.run("--gpudet-audit", "--gpudet-budget=0")
    result.expect(1, "Cause: inconclusive", "5 runs agree. Only a fresh process", "budget ran out")
    project.shell(result.test["reproduce"]).expect(1, "in a fresh process")


def test_it_draws_as_its_worker_does(project):
    project.write("""
        import numpy as np, pytest
        @pytest.fixture(scope="session")
        def data(): return np.random.rand(3)
        def test_it(data): return data
    """)
    result = project.run("--gpudet-audit", "-n2", "--dist=each").expect(0, "2 passed")
    assert [each["runs"] for each in result.report["tests"]] == [6, 6]
    assert len({each["values"][0]["digest"] for each in result.report["tests"]}) == 2
