"""What a test does to the generators reaches neither the next test nor anyone's hooks."""

import pytest

STATES = """
    import random, numpy as np, gpuops, pytest
    def states():
        own = gpuops.default_generator("cpu").state
        return random.getstate(), str(np.random.get_state()), own
"""
AROUND = """
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def {hook}():
        np.random.normal()  # its twin is now waiting
        before = states()
        try:
            return (yield)
        finally:
            print("put back:", states() == before)
"""
OWN_LOOP = """
    def pytest_runtestloop(session):
        for item, following in zip(session.items, [*session.items[1:], None]):
            before = states()
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            print("put back:", states() == before)
        return True
"""
TESTS = """
    import random, numpy as np, gpuops, pytest
    def test_draws(): random.seed(1); np.random.normal(); gpuops.dropout(np.ones(3))
    def test_second(): random.random(); {second}
    def test_third(): np.random.seed(2)
    @pytest.mark.deterministic
    def test_marked(): np.random.set_bit_generator(np.random.PCG64(0))
    def test_last(): random.random()
"""


@pytest.mark.parametrize(
    ("second", "status"),
    [("pass", 0), ("assert False", 1), ("pytest.exit('', 7)", 7), ("raise KeyboardInterrupt", 2)],
)
def test_however_the_tests_end(project, second, status):
    project.write(STATES + AROUND.format(hook="pytest_runtestloop"), "conftest.py")
    project.write(TESTS.format(second=second))
    project.run("-x").expect(status, "put back: True")


@pytest.mark.parametrize("hook", [AROUND.format(hook="pytest_runtest_protocol"), OWN_LOOP])
def test_a_hook_that_runs_between_tests_finds_them_put_back(project, hook):
    project.write(STATES + hook, "conftest.py")
    project.write(TESTS.format(second="pass"))
    assert project.run().expect(0).output.count("put back: True") == 5


def test_so_does_one_that_a_test_has_registered(project):
    project.write(STATES + AROUND.format(hook="pytest_runtest_protocol"), "late.py")
    project.write("""
        import late, random
        def test_first(): pass
        def test_registers(pytestconfig): pytestconfig.pluginmanager.register(late)
        def test_third(): random.random()
        def test_last(): random.random()
    """)
    assert project.run().expect(0).output.count("put back: True") == 2


def test_nothing_of_one_test_is_left_for_the_next(project):
    project.write("""
        import random, numpy as np, pytest
        own = np.random.MT19937(5)
        @pytest.mark.parametrize("swap", [None, own, np.random.PCG64(5), None, None])
        def test_it(swap):
            assert random.gauss() == random.Random(77).gauss()
            assert np.random.normal() == np.random.RandomState(77).normal()
            assert str(own.state) == str(np.random.MT19937(5).state)
            if swap:
                np.random.set_bit_generator(swap)
    """)
    project.run("--gpudet-test-seed=77").expect(0, "5 passed")


def test_a_module_that_seeds_itself_has_its_numbers_after_tests_that_we_seeded(project):
    project.write("import random\ndef test_a(): random.random()\ntest_b = test_a", "test_a.py")
    project.write(
        """
        import random
        random.seed(3)
        def test_it(): assert random.random() == random.Random(3).random()
        """,
        "test_b.py",
    )
    project.run().expect(0, "3 passed")


def test_a_hook_for_warnings_finds_them_put_back(project):
    hook = """
    before = []
    def pytest_collection_finish(): before.append(states())
    def pytest_warning_recorded(): print("put back:", [states()] == before)
    """
    project.write(STATES + hook, "conftest.py")
    project.write(TESTS.format(second="import warnings; warnings.warn('it')"))
    project.run().expect(0, "put back: True")


@pytest.mark.parametrize("flags", [[], ["--gpudet-repeat=4"]])
def test_a_source_whose_state_holds_numpys_does_not_undo_its_seeding(project, flags):
    project.write(
        """
        import numpy as np
        from pytest_gpudet import RandomSource
        def pytest_gpudet_random_sources():
            return [RandomSource("all", id, np.random.get_state, np.random.set_state)]
        """,
        "conftest.py",
    )
    project.write("""
        import numpy as np, pytest
        from pytest_gpudet._seeding.seeds import derive
        @pytest.mark.parametrize("n", range(3))
        def test_it(n, request):
            seed = derive(5, request.node.nodeid)
            assert np.random.rand() == np.random.RandomState(seed).rand()
    """)
    project.run(*flags, seed=5).expect(0, "3 passed")
