"""One of an audit's runs has a clock that is set back."""


def test_a_seed_from_a_coarse_clock_fails(project):
    project.write("""
        import datetime, random, time, numpy as np
        def test_second(): x = np.random.default_rng(int(time.time())).random(4)
        def test_minute(): x = np.random.RandomState(datetime.datetime.now().minute).rand(4)
        def test_text():
            random.seed(time.strftime("%H%M%S"))
            picks = random.sample(range(100), 10)
    """)
    tests = (
        project.run("--gpudet-audit", "--gpudet-processes=0").expect(1, "3 failed").tests.values()
    )
    assert {x["cause"] for x in tests} == {"clock"}
    assert [x["culprit"] for x in tests] == ["test_it.py:2", "test_it.py:3", "test_it.py:5"]


def test_a_clock_that_is_set_back_accuses_no_sound_test(project):
    project.write("""
        import datetime, time, numpy as np
        IMPORTED, last = time.time(), [0]
        def test_tells_the_time():
            now = datetime.datetime.now()
            fields, seconds, rounded = (now.hour, now.minute), [int(time.time())], time.time() // 60
            np.testing.assert_equal(f"{now:%H:%M}", now.strftime("%H:%M"))
            assert now.minute < 60
        def test_compares_with_an_earlier_time(): assert time.time() >= IMPORTED
        def test_sleeps_until_its_turn():
            time.sleep(max(last[0] + 0.001 - time.time(), 0))
            last[0] = time.time()
    """)
    result = project.run("--gpudet-audit", "-v").expect(0, "3 passed")
    assert result.output.count("the run with the clock set back") == 1


def test_an_error_that_only_falls_in_that_run_is_not_excused(project):
    project.write("""
        import itertools
        turns = itertools.count(1)
        def test_it(): assert next(turns) != 4
    """)
    project.run("--gpudet-audit", "--gpudet-budget=0").expect(1, "This was run 4 of 6")
