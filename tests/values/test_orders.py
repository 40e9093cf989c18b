"""Orders that nobody fixed: which of their effects an audit counts as results."""

import sys

import pytest

LOOPS = """
    import os, numpy as np, pytest
    from types import SimpleNamespace

    @pytest.fixture
    def files(tmp_path):
        for n in range(5):
            np.save(tmp_path / f"{n}.npy", np.arange(4) * n)
        return lambda: (tmp_path / name for name in os.listdir(tmp_path))

    def test_sound(files):
        total = np.zeros(4, int)
        for file in files():
            part = np.load(file)
            part[0] = 1
            record = SimpleNamespace(doubled=2 * part)
            total += part

    def test_read_afterwards(files):
        for epoch in range(2):
            with np.errstate():
                for file in files():
                    latest = np.load(file)
            first = str(latest[1])

    def test_kept_elsewhere(files, tmp_path_factory):
        for file in files():
            latest = np.load(file)
            latest.tofile(tmp_path_factory.getbasetemp() / "latest")

    def test_unseeded():
        generator = np.random.default_rng()
        for _ in range(2000):
            mask = generator.random(6) > 0.5
"""


def test_what_a_loop_leaves_counts_only_if_it_is_read_or_is_a_new_value(project):
    project.write(LOOPS)
    tests = project.run("--gpudet-audit").expect(1, "3 failed, 1 passed").tests
    causes = [None, "listing-order", "listing-order", "unseeded-entropy"]
    assert [each["cause"] for each in tests.values()] == causes
    assert "part" in str(tests["test_sound"]["left_out"])


TEXTS = """
    import os, time, numpy as np
    IDS = [f"p{n}" for n in range(30)]
    STARTED = f"{time.time():.6f}"

    def test_split():
        held_out = np.array(list(set(IDS))[:5])
    def test_process():
        names, x = np.array([f"worker-{os.getpid()}", STARTED]), np.ones(2) / 7
    def test_time():
        names, x = np.array([time.strftime("%H:%M")]), np.ones(2) / 7
"""


def test_text_that_the_hash_seed_chooses_is_a_result_and_names_are_not(project):
    project.write(TEXTS)
    tests = project.run("--gpudet-audit").expect(1, "1 failed, 2 passed").tests
    assert tests["test_split"]["cause"] == "hash-order"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a program's files")
def test_a_split_that_a_script_saves_is_a_result_and_any_other_file_is_named(project):
    start = "import numpy as np\nx = np.ones(3) / 7\nids = list({f'p{n}' for n in range(30)})[:5]"
    project.write(f"{start}\nnp.savez('split', ids=ids, x=x)", "split.py")
    project.shell("gpudet --seed=1 split.py").expect(1, "hash-order, from split.py:3", "Verified")
    project.write(f"{start}\nprint(ids, file=open('log', 'w'))", "split.py")
    project.shell("gpudet --seed=1 split.py").expect(0, "left out log (its bytes differ")


SHARED = """
    import os, numpy as np, pytest
    @pytest.fixture(scope="session")
    def labels(tmp_path_factory):
        folder = tmp_path_factory.mktemp("data")
        for n in range(4):
            (folder / str(n)).touch()
        assert sorted(os.listdir(folder))
        return np.array([int(each.name) for each in folder.iterdir()])
    def test_order(labels): return labels[:2]
    def test_sum(labels): return labels.sum()
"""


def test_a_shared_fixtures_listing_is_shaken_in_the_second_process(project):
    project.write(SHARED)
    result = project.run("--gpudet-audit").expect(1, "1 failed, 1 passed", "Verified")
    result.expect(1, "listing-order, from test_it.py:8")
