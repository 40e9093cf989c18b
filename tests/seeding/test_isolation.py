"""Each test's streams, and suites that seed themselves."""

import json
import random
import re
import shutil

import pytest

from pytest_gpudet._seeding.seeds import derive

DRAWS = """
import json, random
import numpy as np
def draw(label):
    with open("draws", "a") as file:
        print(json.dumps([label, random.random(), np.random.normal()]), file=file)
"""


def draws(project, *arguments, cwd=".", **options):
    file = project.path / cwd / "draws"
    file.unlink(missing_ok=True)
    project.run(*arguments, cwd=cwd, **options).expect(0)
    return {label: numbers for label, *numbers in map(json.loads, file.read_text().splitlines())}


def test_a_test_starts_with_every_generator_at_its_seed(project):
    project.write("""
        import random, sys
        def test_imports_nothing():
            assert not {"numpy", "filelock", "gpuops", "cupy", "torch"} & set(sys.modules)
        def test_first_imported_here():
            import numpy as np, gpuops
            assert np.random.rand() == np.random.RandomState(77).rand()
            assert random.random() == random.Random(77).random()
            assert gpuops.default_generator("cuda:3").state == (77, 0)
        test_imported_before = test_first_imported_here
    """)
    project.run("--gpudet-test-seed=77").expect(0, "3 passed")


def test_a_marked_test_of_plain_values_needs_no_numpy(project):
    project.write("""
        import sys, pytest
        @pytest.mark.deterministic
        def test_it(): return [1.5, "a", "numpy" in sys.modules and object()]
    """)
    project.run().expect(0)


def test_draws_follow_neither_order_selection_worker_nor_place(project):
    project.write(DRAWS, "helper.py")
    project.write("import random; random.random()", "noisy.py")
    project.write("import random; random.random()", "test_before.py")
    project.write("""
        import pytest
        from helper import draw
        draw("module")
        @pytest.fixture(scope="module", params=[1, 2])
        def wide(request):
            draw(f"wide {request.param}"); yield request.param; draw(f"end {request.param}")
        @pytest.mark.xdist_group("g")
        def test_a(wide):
            import noisy
            draw(f"a {wide}")
        def test_b(wide):
            import noisy
            draw(f"b {wide}")
    """)
    usual = draws(project)
    assert len({tuple(numbers) for numbers in usual.values()}) == 9
    assert draws(project, "test_it.py::test_b[2]").items() <= usual.items()
    spread = draws(project, "-n2", "--dist=loadgroup")
    assert all(spread[name] == usual[name] for name in usual if name[0] in "abm")  # but fixtures'
    shutil.copytree(project.path, project.path / "elsewhere", ignore=lambda *_: ["__pycache__"])
    assert draws(project, cwd="elsewhere") == usual
    assert not any(
        numbers in usual.values() for numbers in draws(project, "test_it.py", seed=8).values()
    )


@pytest.mark.parametrize("mode", ["each", "load", "loadscope", "loadfile", "worksteal"])
def test_every_dist_mode_gives_the_same_seeds(project, mode):
    project.write("""
        import pytest
        def test_plain(): pass
        @pytest.mark.deterministic
        def test_marked(): pass
    """)
    result = project.run("-n2", f"--dist={mode}", seed=None).expect(0)
    assert len(result.report["tests"]) == (4 if mode == "each" else 2)
    for each in result.report["tests"]:
        assert each["seed"] == derive(result.report["seed"], each["nodeid"])


def test_a_seed_set_in_a_fixture_or_setup_stands(project):
    project.write("""
        import random, unittest, pytest
        pytestmark = pytest.mark.deterministic
        @pytest.fixture
        def own(): random.seed(5)
        def test_it(own): assert random.random() == random.Random(5).random()
        class TestUnit(unittest.TestCase):
            def setUp(self): random.seed(6)
            def test_it(self): assert random.random() == random.Random(6).random()
    """)
    project.run().expect(0)


SEED = "random.seed(3); np.random.seed(3)"
PINS = {
    "conftest": {"conftest.py": f"from helper import *\n{SEED}"},
    "configure": {"conftest.py": f"from helper import *\ndef pytest_configure(): {SEED}"},
    "inner conftest": {"sub/conftest.py": f"from helper import *\n{SEED}"},
    **{
        hook: {"conftest.py": f"from helper import *\ndef pytest_{hook}(): {SEED}"}
        for hook in ("collection", "collection_modifyitems", "runtestloop")
    },
    "import": {"top": SEED},
    "helper": {"helper.py": f"{DRAWS}\n{SEED}", "sub/test_a.py": "import helper"},
    "setUpClass": {"class": SEED},
    "session fixture": {
        "conftest.py": "from helper import *\nimport pytest\n"
        f"@pytest.fixture(scope='session', autouse=True)\ndef seed(): {SEED}"
    },
}


@pytest.mark.parametrize("pin", PINS)
def test_a_suite_that_seeds_once_draws_the_same_with_us_as_without(project, pin):
    files = {"pytest.ini": "[pytest]\npythonpath = .", "helper.py": DRAWS, **PINS[pin]}
    project.write(
        f"""
        import unittest
        from helper import *
        {files.pop("top", "")}
        class TestIt(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                {files.pop("class", "pass")}; draw("class")
            def test_a(self): draw("a")
            def test_b(self): draw("b")
    """,
        "sub/test_it.py",
    )
    for name, text in files.items():
        project.write(text, name)
    with_us, watched = draws(project), draws(project, "--gpudet-rerun=5", seed=9)
    project.plugins = []
    assert with_us == watched == draws(project, seed=None, report=False)


def test_a_pin_reaches_only_its_scope_and_tests_that_ask_nothing(project):
    project.write("""
        import random, unittest, pytest
        class TestPinned(unittest.TestCase):
            @classmethod
            def setUpClass(cls): random.seed(0)
            @pytest.mark.deterministic(seed=4)
            def test_a_asks(self): assert random.random() == random.Random(4).random()
            def test_b_draws(self): assert random.random() == random.Random(0).random()
            def test_c_fails(self): assert random.random() > 0.8  # 0.758, after 0.844
        def test_outside(): print("drew", random.random()); assert False
    """)
    result = project.run("--gpudet-rerun=40").expect(1, "gpudet did not seed random")
    failed, outside = result.tests["TestPinned::test_c_fails"], result.tests["test_outside"]
    assert f"drew {random.Random(outside['seed']).random()}" in result.output
    assert (failed["cause"], failed["same_seed"]["failures"]) == ("seed-dependent", 20)
    assert list(project.shell(failed["reproduce"]).outcomes.values()) == ["passed"] * 2 + ["failed"]


def test_isolate_marked_leaves_other_tests_alone(project):
    project.write("""
        import random, pytest
        def test_a(): random.seed(1)
        @pytest.mark.deterministic
        def test_marked(): return random.random()
        def test_b(): assert random.random() == random.Random(1).random()
    """)
    assert project.run("--gpudet-isolate=marked").expect(0).tests["test_b"]["seed"] is None


def test_isolate_marked_raises_no_false_alarm(project):
    project.write("""
        import random, pytest
        @pytest.fixture(scope="module")
        def data(): return random.random()
        def test_builds_the_fixture(data): pass
        @pytest.mark.deterministic(processes=1)
        def test_marked(data): return data
        def test_fails(): pytest.importorskip("numpy").testing.assert_equal(random.random(), 5)
    """)
    result = project.run("--gpudet-isolate=marked", "--gpudet-diagnose")
    result.expect(1, "1 failed, 2 passed", "Cause: always-fails", "left the test unseeded")


def test_the_last_seed_can_be_taken_again(project):
    project.write("def test_it(): assert False")
    project.run("--gpudet-seed=last", seed=None).expect(4, "no earlier run")
    first = project.run("-q", seed=None)
    first.expect(1, f"base seed {first.report['seed']}")
    project.run("--collect-only", seed=None)
    assert project.run("--gpudet-seed=last", seed=None).report["seed"] == first.report["seed"]


def test_a_hook_adds_generators(project):
    project.write(
        """
        import random, pytest_gpudet
        own = random.Random()
        def pytest_gpudet_random_sources():
            return [pytest_gpudet.RandomSource("own", own.seed, own.getstate, own.setstate)]
    """,
        "conftest.py",
    )
    project.write("""
        import random, pytest
        from conftest import own
        from pytest_gpudet import assert_no_draws
        def test_it(gpudet):
            assert own.random() == random.Random(gpudet.seed).random()
            with pytest.raises(AssertionError, match="drew from own"), assert_no_draws():
                own.random()
    """)
    project.run().expect(0)
    project.write("def pytest_gpudet_random_sources(): return [1]", "conftest.py")
    project.run().expect(4, "must return a list of RandomSource")


def test_a_generator_that_cannot_be_seeded_is_a_usage_error(project):
    project.write(
        """
        from pytest_gpudet import RandomSource
        def pytest_gpudet_random_sources():
            return [RandomSource("own", lambda seed: bytes([seed]), list, len)]
    """,
        "conftest.py",
    )
    project.write("def test_it(): pass")
    project.run().expect(4, "RandomSource 'own' cannot be seeded with 4294967295")


def test_an_import_warning_still_points_at_the_importer(project):
    project.write("import warnings; warnings.warn('old', stacklevel=2)", "old.py")
    project.write("""
        import pytest
        def test_it():
            with pytest.warns(UserWarning) as caught:
                import old
            assert caught[0].filename == __file__
    """)
    project.run().expect(0)


def test_entropy_is_left_alone_unless_it_is_pinned(project):
    project.write("""
        import os, random, secrets, uuid, numpy as np, pytest
        from os import urandom
        @pytest.mark.deterministic(processes=1)
        def test_it(tmp_path):
            random.seed()
            assert uuid.uuid4() != uuid.uuid4()
            return [np.random.default_rng().random(), uuid.uuid4().hex, urandom(4), random.random(),
                    secrets.token_hex(), random.Random().random()]
    """)
    project.run().expect(1, "and 1 more")
    values = [project.run("--gpudet-pin-entropy", seed=n).expect(0).test["values"] for n in (1, 2)]
    assert all(a != b for a, b in zip(*values, strict=True))


def test_forks_share_no_pinned_entropy(project):
    project.write("""
        import multiprocessing, uuid, pytest
        def draw():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply(child)
        def child(): return uuid.uuid4().hex
        @pytest.mark.deterministic
        def test_it():
            assert (first := draw()) != draw()
            return first
    """)
    project.run("--gpudet-pin-entropy").expect(0)


SEEDS_AT_IMPORT = (
    "import random, numpy as np, gpuops; random.seed(0); np.random.seed(0); gpuops.seed(0)"
)
FIRST_DRAWS = """
    import random, numpy as np, gpuops
    def check():
        assert np.random.rand() == 0.5488135039273248 and random.random() == 0.8444218515250481
        assert gpuops.default_generator("cpu").state == (0, 0)
"""


@pytest.mark.parametrize("folder", ["ml-packages", "my-site-packages.old", "importlib", "pytest_x"])
def test_a_folders_name_does_not_make_its_code_a_librarys(project, folder):
    project.write(SEEDS_AT_IMPORT, f"{folder}/helper.py")
    project.write("import helper\ndef test_a(): pass", f"{folder}/test_a.py")
    project.write(FIRST_DRAWS + "    test_b = check", f"{folder}/test_b.py")
    project.run(cwd=folder).expect(0, "2 passed")


@pytest.mark.parametrize("scope", ["session", "module", "function"])
def test_a_seed_set_by_what_a_fixture_imports_stands_as_it_does_without_us(project, scope):
    project.write(SEEDS_AT_IMPORT, "helper.py")
    project.write(
        FIRST_DRAWS
        + f"""
    import pytest
    @pytest.fixture(scope="{scope}", autouse=True)
    def app(): import helper
    def test_a(): check()
    """
    )
    project.write(
        "import numpy as np\ndef test_b(): assert np.random.rand() == 0.7151893663724195",
        "test_later.py",
    )
    project.run().expect(0, "2 passed")


REBUILT = """
    import random, pytest
    made = set()
    @pytest.fixture(scope="session", params=["a", "b"])
    def backend(request): return request.param
    @pytest.fixture(scope="session")
    def engine(backend): pass
    def unique():
        name = random.getrandbits(60)
        assert name not in made
        made.add(name)
        return name
    @pytest.fixture(scope="session")
    def db(engine): return unique()
    @pytest.fixture(scope="module")
    def table(): return unique()
    @pytest.fixture(scope="class")
    def row(): return random.random()
"""


def test_a_fixture_that_is_built_again_draws_anew_and_the_command_knows(project):
    project.write(REBUILT, "conftest.py")
    project.write("def test_b(backend): pass", "test_other.py")
    project.write("""
        import pytest
        def test_fails(db, table): raise ValueError(f"drew <{db} {table}>")
        @pytest.mark.deterministic(processes=1)
        def test_marked(db, table, row): return db, table, row
    """)
    result = project.run().expect(1, "2 failed, 4 passed")
    first = random.Random(derive(1207, "fixture  db 0") + (0x9E3779B9 << 32)).getrandbits(60)
    assert f"drew <{first} " in result.output  # as in every release
    for name in ("test_fails[a]", "test_fails[b]"):
        again = project.shell(result.tests[name]["reproduce"]).expect(1)
        assert re.search(r"ValueError: drew <\d+ \d+>", again.output)[0] in result.output
    assert result.tests["test_fails[b]"]["reproduce"].startswith("GPUDET_REBUILT=table=1 ")


def test_a_long_chain_of_imports_fits_as_it_does_without_us(project):
    for n in range(125):
        project.write(f"import link{n + 1}" * (n < 124), f"link{n}.py")
    project.write("""
        import sys, pytest
        def test_it():
            before = sys.getrecursionlimit()
            import link0
            assert sys.getrecursionlimit() == before == 1000
            import sets_limit
            assert sys.getrecursionlimit() == 5000
    """)
    project.write("import sys; sys.setrecursionlimit(5000)", "sets_limit.py")
    project.run().expect(0)
