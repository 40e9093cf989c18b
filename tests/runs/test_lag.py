"""One of an audit's runs has a clock that is set back."""

import datetime
import itertools
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._libraries import registry
from pytest_gpudet._runs import lag
from pytest_gpudet._runs.trials import Trial
from pytest_gpudet._values.recorder import Origin, Recorder

NEW_YEAR = 1_798_761_600  # in UTC, where every field of the date changes
MOMENTS = (*range(NEW_YEAR - 60, NEW_YEAR + 660, 7), NEW_YEAR - 1)
# Runs on the real clock must see one minute, for a value to differ only when it is set back.
EARLY_IN_A_MINUTE = """
    import time
    def pytest_runtest_logstart():
        if (left := -time.time() % 60) < 5: time.sleep(left)
"""


def date(seconds, hours=0):
    return datetime.datetime.fromtimestamp(
        seconds, datetime.timezone(datetime.timedelta(hours=hours))
    )


def verdicts(monkeypatch, make_test, lags=True):
    """Run a function of the time at many moments. Say of each difference whether it is excused."""
    for now in MOMENTS:
        monkeypatch.setattr(lag, "time", SimpleNamespace(time=lambda now=now: now))
        test = make_test()

        def run(conditions, reference=None, now=now, test=test):
            real = now + (1.234567 if reference else 0.012345) * (not lags)
            simulated = conditions.clock_start and conditions.clock_start + conditions.clock_phase
            value = test(simulated or real - conditions.clock_lag * bool(conditions.clock_lags_for))
            recorder = Recorder()
            assert recorder.offer("x", value, registry.loaded(), "", Origin.OPERAND)
            return Trial(conditions, recorder.values, sites={"clock": {"a line": None}})

        true = run(Conditions(0))
        other = run(Conditions(0, clock_lags_for=2 * lags), true)
        if other.fails(true):
            yield lag.find_times(run, true, other, true.values).keys() == true.values.keys()


TIMES = {
    "minutes": lambda t: t // 60,
    "periods": lambda t: np.array([t // n for n in (7, 30, 100, 120, 300, 3600)]),
    "rounded hours": lambda t: round(t / 3600, 2),
    "age": lambda t: round((t - NEW_YEAR) / 60, 1),
    "time left": lambda t: int(NEW_YEAR + 900 - t),
    "has expired": lambda t: np.array([t > NEW_YEAR]),
    "minute": lambda t: date(t).minute,
    "hour": lambda t: date(t).hour,
    "fields": lambda t: list(time.gmtime(t)),
    "fields in Nepal": lambda t: list(date(t, 5.75).timetuple()),
    "share of the day": lambda t: np.float32(t % 86400 / 86400),
    "text": lambda t: f"{date(t):%A %d %B %Y, %I:%M:%S %p}",
    "file names": lambda t: np.array([f"run_{date(t):%Y%m%d%H%M}.log"]),
    "datetime64": lambda t: np.datetime64(int(t), "s").astype("M8[m]"),
}
FINE_TIMES = {
    "microseconds": lambda t: np.datetime64(round(t * 1e6), "us"),
    "seconds": lambda t: f"{date(t):%A %H:%M:%S}",
    "ISO": lambda t: date(t).isoformat(),
    "milliseconds, read late": lambda t: date(t + 0.7).isoformat(timespec="milliseconds"),
    "tenths, read late": lambda t: f"{t + 2.6:.1f}",
    "minute": lambda t: date(t).minute,
    "hour": lambda t: date(t).hour,
}
SEEDED = {
    "normal": lambda t: np.random.default_rng(int(t)).normal(),
    "from the minute": lambda t: random.Random(date(t).minute).uniform(0, 100),
    "integer": lambda t: np.int64(random.Random(int(t)).randrange(1000)),
    "large integer": lambda t: random.Random(int(t)).randrange(2**31),
    "text": lambda t: f"{random.Random(int(t)).random():.3f}",
    "letters": lambda t: "".join(random.Random(int(t)).sample("abcdefgh", 4)),
    "beside a time": lambda t: np.array([t // 60, random.Random(int(t)).random()]),
}


@pytest.mark.parametrize("name", TIMES)
def test_a_time_is_excused_whenever_the_audit_runs(monkeypatch, name):
    assert set(verdicts(monkeypatch, lambda: TIMES[name])) == {True}


@pytest.mark.parametrize("name", SEEDED)
def test_a_value_that_is_seeded_from_the_time_is_never_excused(monkeypatch, name):
    assert set(verdicts(monkeypatch, lambda: SEEDED[name])) == {False}


@pytest.mark.parametrize("name", FINE_TIMES)
def test_a_time_that_differs_on_the_real_clock_is_excused(monkeypatch, name):
    assert set(verdicts(monkeypatch, lambda: FINE_TIMES[name], lags=False)) == {True}


FINELY_SEEDED = {
    "a bit": lambda t: random.Random(t).randrange(2),
    "a digit": lambda t: random.Random(t).randrange(10),
    "from the microsecond": lambda t: random.Random(date(t).microsecond).random(),
    "in a line of a log": lambda t: f"{date(t)} loss={random.Random(t).random():.2f}",
}


@pytest.mark.parametrize("name", [*SEEDED, *FINELY_SEEDED])
def test_a_seeded_value_that_differs_on_the_real_clock_is_not_excused(monkeypatch, name):
    test = (SEEDED | FINELY_SEEDED)[name]
    assert set(verdicts(monkeypatch, lambda: test, lags=False)) == {False}


def test_a_time_with_a_little_noise_is_not_excused(monkeypatch):
    noise = random.Random(0).random
    assert set(verdicts(monkeypatch, lambda: lambda t: t + noise() / 100, lags=False)) == {False}


@pytest.mark.parametrize("lags", [True, False])
@pytest.mark.parametrize(
    "of_turn", [lambda n: n, lambda n: n > 0, lambda n: n == 1], ids=["counts", "stays", "once"]
)
def test_a_value_that_changes_without_the_clock_is_not_excused(monkeypatch, of_turn, lags):
    def make_test():
        turns = itertools.count()
        return lambda t: of_turn(next(turns))

    assert set(verdicts(monkeypatch, make_test, lags)) == {False}


def test_one_number_that_is_seeded_from_the_clock_fails(project):
    project.write("""
        import time, numpy as np, pytest
        @pytest.mark.parametrize("n", range(20))
        def test_it(n):
            x = np.random.default_rng([n, int(time.time())]).normal()
            assert abs(x) < 99
    """)
    project.run("--gpudet-audit", "--gpudet-processes=0", "--gpudet-budget=0").expect(
        1, "20 failed"
    )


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
    project.write(EARLY_IN_A_MINUTE, "conftest.py")
    project.write("""
        import datetime, time, numpy as np
        IMPORTED, last = time.time(), [0]
        SERVER = lambda began=time.monotonic(): IMPORTED + time.monotonic() - began
        def test_tells_the_time():
            now = datetime.datetime.now()
            fields, seconds, rounded = (now.hour, now.minute), [int(time.time())], time.time() // 60
            np.testing.assert_equal(f"{now:%H:%M}", now.strftime("%H:%M"))
            assert now.minute < 60
        def test_compares_with_an_earlier_time(): assert time.time() >= IMPORTED
        def test_sleeps_until_its_turn():
            time.sleep(max(last[0] + 0.001 - time.time(), 0))
            last[0] = time.time()
            np.testing.assert_equal(stamp := time.strftime("%H:%M"), stamp)
        def test_allows_a_server_some_skew():
            assert SERVER() - time.time() < 100
            minutes = time.time() // 60
    """)
    result = project.run("--gpudet-audit", "-v").expect(0, "4 passed")
    result.expect(0, "rounded (it tells the time)", "minutes (it may tell the time, but")
    assert result.output.count("the run with the clock set back") == 1


def test_a_time_that_differs_in_every_run_passes_and_a_seed_from_it_fails(project):
    project.write("""
        import datetime, random, time, numpy as np
        IMPORTED = time.time()
        def check(x): np.testing.assert_equal(x, x)
        def test_datetime64(): check(np.datetime64(datetime.datetime.now()))
        def test_text(): check(str(datetime.datetime.now()))
        def test_seeded(): check(str(random.Random(time.time_ns()).random()))
        def test_seeded_and_fails_on_an_earlier_clock():
            assert time.time() >= IMPORTED
            check(str(random.Random(time.time_ns()).random()))
    """)
    result = project.run("--gpudet-audit", "--gpudet-processes=0", "--gpudet-budget=0")
    result.expect(1, "2 failed, 2 passed", "::test_seeded -", "::test_seeded_and_fails")


def test_a_rate_limiter_does_not_wait_for_a_simulated_time(project):
    project.write(
        """
        import time
        sleep = time.sleep
        def brief_sleep(seconds):
            if seconds > 19: open("stalled", "w").close()
            else: sleep(seconds)
        time.sleep = brief_sleep
        """,
        "conftest.py",
    )
    project.write("""
        import datetime, time, numpy as np
        def limiter(clock):
            last = [0]
            def wait():
                time.sleep(max(last[0] + 0.001 - clock(), 0))
                last[0] = clock()
                return last[0]
            return wait
        wall, monotonic = limiter(time.time), limiter(lambda: time.monotonic())
        def test_minutes(): minutes = wall() // 60
        def test_stamp(): stamp = wall()
        def test_monotonic(): stamp = monotonic()
        def test_text():
            wall()
            np.testing.assert_equal(text := str(datetime.datetime.now()), text)
    """)
    project.run("--gpudet-audit", "--gpudet-processes=0").expect(0, "4 passed")
    assert not (project.path / "stalled").exists()


def test_an_error_that_only_falls_in_that_run_is_not_excused(project):
    project.write("""
        import itertools
        turns = itertools.count(1)
        def test_it(): assert next(turns) != 4
    """)
    project.run("--gpudet-audit", "--gpudet-budget=0").expect(1, "This was run 4 of 6")
