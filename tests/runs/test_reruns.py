"""Sweeps, reruns and the causes that they alone can tell."""

import pytest

from pytest_gpudet._seeding.seeds import nth_seed

SUITE = """
    import itertools, pytest
    from pytest_gpudet import deterministic
    calls = itertools.count()
    @deterministic(repeats=1, seed=400)
    def test_one_seed_in_200(gpudet): assert gpudet.seed % 200
    def test_one_run_in_200(calls=itertools.count()): assert next(calls) % 200
    def test_always(): assert False
    @deterministic
    def test_differs(): return next(calls)
    def test_passes(): pass
"""


@pytest.mark.parametrize("workers", [[], ["-n2"]])
def test_reruns_tell_the_causes_apart_and_a_failure_stays_one(project, workers):
    project.write(SUITE)
    result = project.run("--gpudet-rerun=1000", *workers).expect(1, "4 failed, 1 passed")
    tests = result.tests
    assert {name: each["cause"] for name, each in tests.items()} == {
        "test_one_seed_in_200": "seed-dependent",
        "test_one_run_in_200": "nondeterministic",
        "test_always": "always-fails",
        "test_differs": "nondeterministic",
        "test_passes": None,
    }
    by_seed, by_run = tests["test_one_seed_in_200"], tests["test_one_run_in_200"]
    assert by_seed["same_seed"] == {"runs": 500, "failures": 500}
    assert {seed % 200 for seed in by_seed["other_seeds"]["failing_seeds"]} == {0}
    assert by_run["same_seed"]["failures"] + by_run["other_seeds"]["failures"] == 5
    pairs = tests["test_differs"]["other_seeds"]
    assert (pairs["runs"], pairs["failures"], pairs["seeds"]) == (500, 250, 250)
    assert "500 of 500 reruns failed (100%; 95% interval 99.2% to 100%)" in result.output
    for name, each in tests.items():
        if each["reproduce"] and not workers:
            assert project.shell(each["reproduce"]).outcomes == {name: "failed"}


def test_a_sweep_tries_every_seed_and_names_the_first_to_fail(project):
    project.write("""
        import pytest
        def test_it(gpudet):
            print(gpudet.seed, file=open("seeds", "a"), flush=True)
            assert gpudet.seed % 8 != 3
        @pytest.mark.deterministic(seed=1)
        def test_pinned(): pass
    """)
    own = project.run().expect(0).tests["test_it"]["seed"]
    result = project.run("--gpudet-sweep=40").expect(1)
    seeds, test = [nth_seed(own, n) for n in range(40)], result.tests["test_it"]
    tried = [int(each) for each in project.read("seeds").split()[1:]]
    assert [*dict.fromkeys(tried)] == seeds
    assert (len(tried), tried.count(own)) == (41, 2)  # once more, after the first failure
    assert test["other_seeds"]["failing_seeds"] == [seed for seed in seeds if seed % 8 == 3]
    assert (test["runs"], test["other_seeds"]["runs"]) == (1, 39)
    assert result.tests["test_pinned"]["other_seeds"] is None
    again = project.shell(test["reproduce"]).expect(1).test
    assert again["seed"] == test["seed"] == test["other_seeds"]["failing_seeds"][0]


def test_the_budget_ends_reruns_and_the_report_says_so(project):
    project.write("def test_it(): assert False")
    result = project.run("--gpudet-rerun=9", "--gpudet-budget=0").expect(1, "budget ran out")
    assert (result.test["cause"], result.test["same_seed"]) == ("inconclusive", None)
    assert "budget" in result.test["halted"]


def test_a_cached_fixture_failure_is_not_counted_as_reruns(project):
    project.write("""
        import pytest
        @pytest.fixture(scope="module")
        def wide(): raise OSError
        @pytest.fixture
        def narrow(): raise OSError
        def test_wide(wide): pass
        def test_narrow(narrow): pass
    """)
    wide, narrow = project.run("--gpudet-rerun=10").expect(1).tests.values()
    assert (wide["outcome"], wide["same_seed"], wide["cause"]) == ("error", None, None)
    assert (narrow["same_seed"]["runs"], narrow["cause"]) == (5, "always-fails")


def test_reruns_let_go_of_the_failing_frames(project):
    project.write("""
        import gc, weakref, numpy as np
        gc.disable()
        arrays = []
        def test_fails():
            big = np.ones(9); arrays.append(weakref.ref(big))
            assert not big.any()
        def test_after(): assert len(arrays) == 51 and sum(ref() is not None for ref in arrays) <= 1
    """)
    assert project.run("--gpudet-rerun=50").outcomes["test_after"] == "passed"


def test_a_sweep_goes_on_past_a_seed_that_skips(project):
    project.write("""
        import itertools, pytest
        counter = itertools.count()
        def test_it():
            if (n := next(counter)) == 0: pytest.skip("a degenerate draw")
            assert n != 5
        @pytest.mark.skip
        def test_marked(): pass
    """)
    tests = project.run("--gpudet-sweep=10").expect(1, "1 failed, 1 skipped").tests
    assert (tests["test_it"]["other_seeds"]["seeds"], tests["test_marked"]["other_seeds"]) == (
        9,
        None,
    )


@pytest.mark.parametrize(
    ("data", "drawer"),
    [("wide", "the fixture wide"), ("IMPORTED", "the import of test_it.py")],
    ids=["fixture", "import"],
)
def test_numbers_from_the_base_seed_are_owned_up_to(project, data, drawer):
    project.write(f"""
        import random, pytest
        IMPORTED = {"random.random()" if data == "IMPORTED" else 0}
        @pytest.fixture(scope="module")
        def wide(): return {"random.random()" if data == "wide" else 0}
        def test_it(wide):
            with open("first", "a+") as file:
                print({data}, file=file); file.seek(0)
                assert float(file.readline()) != {data}
    """)
    project.run("--gpudet-rerun=4").expect(1, f"Reruns do not change what {drawer} drew")
    project.run("--gpudet-sweep=4", seed=1).expect(0, "but --gpudet-seed does")
    project.run("--gpudet-diagnose").expect(1, "Cause: seed-dependent", f"what {drawer} drew")


def test_an_xfail_at_one_seed_hides_no_failure_at_another(project):
    project.write(
        """
        import itertools, pytest
        def test_it(calls=itertools.count()):
            if (number := next(calls)) < 3:
                pytest.xfail("singular")
            assert number != 5, "a real bug"
        """
    )
    result = project.run("--gpudet-sweep=10").expect(1, "AssertionError: a real bug")
    assert result.test["other_seeds"]["failures"] == 1


INSERTS = """
    import sqlite3, pytest
    @pytest.fixture(scope="module")
    def table():
        (found := sqlite3.connect(":memory:")).execute("create table runs(name primary key)")
        yield found
        found.close()
    def test_it(table):
        table.execute("insert into runs values('a')")
"""


def test_a_sweep_does_not_blame_seeds_for_what_the_first_run_left(project):
    project.write(INSERTS)
    result = project.run("--gpudet-sweep=10").expect(1, "IntegrityError", "seed is not the cause")
    project.shell(result.test["reproduce"]).expect(1, "IntegrityError")


def test_reruns_that_raise_another_error_do_not_show_that_it_always_fails(project):
    project.write(INSERTS + "        assert False\n")
    assert project.run("--gpudet-rerun=10").expect(1).test["cause"] == "nondeterministic"


def test_a_seed_whose_failure_spoils_a_fixture_is_still_named(project):
    project.write(
        """
        import pytest
        @pytest.fixture(scope="module")
        def spoiled(): return []
        def test_it(gpudet, spoiled):
            spoiled += [1] * (gpudet.seed % 8 == 3)
            assert not spoiled
        """
    )
    result = project.run("--gpudet-sweep=40").expect(1)
    assert result.test["seed"] % 8 == 3
