"""A difference is followed down through calls to the deepest line of the user's code."""

import importlib.util

import pytest

from tests.tracing.marks import found, marked_lines

FLAGS = "--gpudet-repeat=8", "--gpudet-diagnose"
HELPER = """
    import functools, itertools, os, time
    import numpy as np
    SHARED, counter = np.random.default_rng(0), itertools.count()

    def decorated(test):
        @functools.wraps(test)
        def call():
            for size in (2, 3): np.testing.assert_array_less(test(), 99)
        return call

    class Plain:
        calls = 0
        def __init__(self):
            self.started = time.time()
            self.weights = SHARED.normal(size=4)  # attribute
        def scaled(self, x):
            Plain.calls += 1
            return x * 2

    def returned():
        return np.tanh(
            SHARED.standard_normal(4)  # returned
        )

    def argument(x):
        return Plain.scaled(None, SHARED.random(4))  # argument

    def number():
        step = next(counter)  # number
        x = np.ones(4)
        return x * step

    def two_entropies():
        name = os.urandom(4)
        a = np.random.default_rng().random()  # first
        b = np.random.default_rng().random()  # second
        return a + b

    def padded():
        scratch, kept = np.empty(9), np.ones(9)
        scratch[:] = 1
        out = np.ones(8)[:4] + np.empty(4, "int8")  # empty
        return out + scratch.sum()
"""
CASES = {
    "attribute": (
        "Plain().weights",
        "hidden-state",
        {"attribute": "numpy.random.Generator.normal"},
    ),
    "returned": (
        "returned()",
        "hidden-state",
        {"returned": "numpy.random.Generator.standard_normal"},
    ),
    "argument": ("argument(1)", "hidden-state", {"argument": "numpy.random.Generator.random"}),
    "number": ("number()", "hidden-state", {"number": None}),
    "two": (
        "two_entropies()",
        "unseeded-entropy",
        dict.fromkeys(["first", "second"], "numpy.random.default_rng"),
    ),
    "empty": ("padded()", "uninitialized-memory", {"empty": "numpy.empty"}),
}


@pytest.mark.parametrize("case", CASES)
def test_numpy(project, case):
    call, cause, ops = CASES[case]
    project.write(HELPER, "helper.py")
    project.write(f"""
        from helper import *
        def outer(): return {{"result": [{call}]}}["result"][0]
        @decorated
        def test_it(): return np.abs(outer()) % 9
    """)
    result, lines = project.run(*FLAGS, "--gpudet-shake=memory").expect(1), marked_lines(project)
    assert found(result.test) == (cause, [(lines[name], op) for name, op in ops.items()]), result
    assert result.test["sources"][0]["stack"][-3:-1] == ["test_it.py:4", "test_it.py:2"]
    assert result.test["evidence"][-1] in result.output


def test_where_no_line_shows_it_there_is_no_culprit(project):
    project.write("""
        import numpy as np
        state = np.zeros(2)
        def test_it():
            return state
    """)
    project.write(
        "import pytest\n@pytest.fixture(autouse=True)\ndef f(request): request.module.state += 1",
        "../site-packages/mover.py",
    )
    result = project.run(*FLAGS, "-pmover", env={"PYTHONPATH": "../site-packages"}).expect(1)
    assert found(result.test) == ("hidden-state", [])


def test_the_package_that_holds_the_test_is_the_users_own(project):
    for name, text in {
        "pkg/__init__.py": "import other\ndef draw():\n    return other.draw()",
        "pkg/tests/__init__.py": "",
        "pkg/tests/test_it.py": "import pkg\ndef test_it(): return pkg.draw()",
        "other.py": "import os\ndef draw(): return os.urandom(8)",
    }.items():
        project.write(text, f".venv/site-packages/{name}")
    env = {"PYTHONPATH": str(project.path / ".venv/site-packages")}
    [source] = project.run("--pyargs", "pkg", *FLAGS, env=env).expect(1).test["sources"]
    assert (source["where"], source["op"]) == ("pkg/__init__.py:3", "other.draw")
    assert source["stack"] == ["pkg/tests/test_it.py:2", "pkg/__init__.py:3", "other.py:2"]


def test_a_package_that_was_installed_into_any_folder_is_a_library(project):
    project.write("import os\ndef draw(): return os.urandom(8)", "deps/other/__init__.py")
    project.write("other/__init__.py,,", "deps/other-1.0.dist-info/RECORD")
    project.write("import other\ndef draw():\n    return other.draw()", "deps/mine.py")
    project.write("import mine\ndef test_it(): return mine.draw()")
    [source] = project.run(*FLAGS, env={"PYTHONPATH": "deps"}).expect(1).test["sources"]
    assert source["where"] == "deps/mine.py:3"
    assert source["stack"][-1] == "other/__init__.py:2"


def test_a_wider_fixture_that_the_test_changes_is_named(project):
    project.write("""
        import types, numpy as np, pytest
        @pytest.fixture(scope="session")
        def model(): return types.SimpleNamespace(bias=np.zeros(2))
        @pytest.fixture(scope="module")
        def data(): return np.ones(2)
        def test_it(model, data):
            model.bias += data  # changes
            return model.bias * 2
    """)
    result = project.run(*FLAGS).expect(
        1, "modifies the fixture model,", "Copy the fixture's value"
    )
    assert found(result.test) == ("hidden-state", [(marked_lines(project)["changes"], None)])
    assert "fixture data" not in result.output


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


WORKERS = """
    import multiprocessing, random, time
    def spawn(task):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(task, [1])
    def sound(seed):
        random.seed(seed)
        return random.random()
    def draws(task):
        time.sleep(0)
        return random.random()  # draws
    def stamps(task):
        return time.time_ns()  # stamps
"""
SPAWN = "return [spawn({}), spawn(sound)]"
JOBLIB = "import joblib; return joblib.Parallel(2)(joblib.delayed({})(n) for n in range(4))"


@pytest.mark.parametrize(
    ("body", "task", "cause"),
    [
        (SPAWN, "draws", "unseeded-entropy"),
        (SPAWN, "stamps", "clock"),
        pytest.param(JOBLIB, "draws", "unseeded-entropy", marks=needs("joblib")),
    ],
    ids=["spawn", "clock", "joblib"],
)
def test_what_a_child_process_reads_is_found_there(project, body, task, cause):
    project.write(WORKERS, "workers.py")
    project.write(f"from workers import *\ndef test_it():\n    {body.format(task)}")
    result = project.run(*FLAGS).expect(1)
    assert (result.test["cause"], result.test["culprit"]) == (cause, marked_lines(project)[task]), (
        result
    )


@needs("numba")
def test_a_race_among_numbas_threads(project):
    project.write("""
        import numba, numpy as np
        @numba.njit(parallel=True)
        def owners(out):
            for i in numba.prange(out.size):
                out[i] = np.random.randint(2**30) * (numba.get_thread_id() > 0)
        def count():
            out = np.zeros(8, "int64")
            owners(out)  # race
            return out
        def test_it(): return count()
    """)
    result = project.run(*FLAGS, env={"NUMBA_NUM_THREADS": "2"}).expect(1)
    assert found(result.test) == ("race", [(marked_lines(project)["race"], "numba.jit(owners)")])


@needs("jax")
def test_a_gradient_in_jax_and_the_flag_for_xla(project):
    library = """
        import os, random, numpy as np
        hardware = random.Random(os.getpid())
        def arrival():
            free = "deterministic_ops" not in os.environ.get("XLA_FLAGS", "")
            return np.float32([1 + free * hardware.randrange(64) * 2**-23 for _ in range(6)])
    """
    project.write(library, "site-packages/library.py")
    project.write("""
        import jax, jax.numpy as jnp, library
        @jax.jit
        def gradient(params):
            noise = jax.pure_callback(library.arrival, jax.ShapeDtypeStruct((6,), "float32"))
            return jax.grad(lambda p: (p["w"] ** 2 * noise).sum())(params)
        def step(params):
            gradients = gradient(params)  # gradient
            return jax.tree.map(jnp.subtract, params, gradients)
        def test_it(): return step({"w": jnp.full(6, 0.3)})
    """)
    result = project.run(
        *FLAGS, env={"PYTHONPATH": "site-packages", "JAX_PLATFORMS": "cpu"}
    ).expect(1)
    lines = marked_lines(project)
    assert found(result.test) == ("unordered-sum", [(lines["gradient"], "jax.jit(gradient)")]), (
        result
    )
    assert "--xla_gpu_deterministic_ops=true cures it: with that setting" in result.output


def test_state_in_a_worker_thread_is_found_there_or_nowhere(project):
    project.write("""
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        RNG, LASTING = np.random.default_rng(0), ThreadPoolExecutor(1)
        def work(n):
            x = np.arange(3.0) * n
            return x + RNG.random(3)  # worker
        def test_new():
            with ThreadPoolExecutor(1) as pool:
                return np.stack(list(pool.map(work, range(3))))
        def test_lasting():
            return LASTING.submit(work, 1).result()
    """)
    tests = project.run("--gpudet-repeat=4", "--gpudet-diagnose").expect(1).tests
    line = marked_lines(project)["worker"]
    assert found(tests["test_new"]) == ("hidden-state", [(line, "numpy.random.Generator.random")])
    assert found(tests["test_lasting"]) == ("hidden-state", [])
