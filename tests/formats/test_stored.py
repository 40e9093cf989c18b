"""What users have stored keeps its meaning. Never rewrite a file here: add one for a new format."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import gpuops

HERE = Path(__file__).parent
SUITE = """
    import dataclasses, random, numpy as np, pytest, gpuops
    @dataclasses.dataclass
    class Step:
        loss: float
        tags: tuple
    @pytest.fixture(scope="module")
    def weights(): return gpuops.GRU(2, 3).params
    @pytest.mark.deterministic
    def test_values(gpudet, weights):
        gpudet.record("weights", weights)
        for _ in range(2):
            gpudet.record("step", Step(random.random(), ("é", b"b", None, True, 2**70, 1j)))
        return {3: gpuops.dropout(np.ones((2, 5), "float16")), "list": [1, 2], "empty": {}}
    def test_assertions(): np.testing.assert_array_less(np.random.randint(9, size=4, dtype="i4"), 9)
"""
OPERANDS = """
    import threading, numpy as np, pytest, pytest_gpudet
    @pytest.fixture(scope="module")
    def shared(): pytest_gpudet.record("shared", np.ones(2))
    def test_kinds(shared):
        np.testing.assert_equal([{1, 2}, np.arange(SIZE)], [{1, 2}, np.arange(SIZE)])
        for n in range(3):
            np.testing.assert_equal([{n}, np.ones(n + STEP)], [{n}, np.ones(n + STEP)])
            np.testing.assert_equal([np.ones(n), np.ones(FIRST)], [np.ones(n), [1] * FIRST])
    def test_threads():
        for n in (2, 1, 3):
            thread = threading.Thread(target=pytest_gpudet.record, args=("n", n + FIRST))
            thread.start(), thread.join()
    SIZE, STEP, FIRST = """


@pytest.mark.parametrize("file", sorted(HERE.glob("baseline-*.json")), ids=lambda path: path.name)
def test_a_baseline_still_holds(project, file):
    project.write(SUITE)
    shutil.copy(file, project.path)
    project.run(f"--gpudet-baseline={file.name}", seed=None).expect(0, "2 same, 0 changed, 0 new")


@pytest.mark.parametrize(
    ("is_oldest", "sizes", "counts"),
    [
        (False, "3, 1, 1", "2 same, 0 changed"),
        (False, "4, 1, 1", "1 same, 1 changed"),
        (False, "3, 2, 1", "1 same, 1 changed"),
        (False, "3, 1, 2", "0 same, 2 changed"),
        (True, "3, 1, 1", "2 same, 0 changed"),
        (True, "3, 1, 2", "0 same, 2 changed"),
    ],
)
def test_values_that_an_older_release_named_otherwise(project, is_oldest, sizes, counts):
    stored = json.loads((HERE / "operands-1.json").read_text())
    for entry in stored["tests"].values() if is_oldest else ():
        del entry["more"], entry["numbers"]
        if "n" in (values := entry["values"]):  # in the order of their arrival
            values["n"], values["n #3"] = values["n #3"], values["n"]
    project.write(OPERANDS + sizes)
    project.write(json.dumps(stored), "baseline.json")
    result = project.run("--gpudet-baseline=baseline.json", seed=None)
    result.expect(int("0 changed" not in counts), counts)


def test_a_report_keeps_its_keys_and_digests(project):
    project.write(SUITE)
    stored, report = json.loads((HERE / "report-1.json").read_text()), project.run().report
    assert (report["format"], report["seed"]) == (stored["format"], stored["seed"])
    assert report["environment"].keys() >= stored["environment"].keys()
    for old, new in zip(stored["tests"], report["tests"], strict=True):
        assert {key: new[key] for key in old} == old


def test_a_pickled_generator_opens():
    generator = pickle.loads((HERE / "generator-1.pickle").read_bytes())
    assert isinstance(generator, gpuops.Generator)
    assert generator.state == (2**63 + 7, 3)


def test_a_trace_opens_and_its_sketches_keep_their_meaning():
    import numpy as np

    from pytest_gpudet._libraries import digests, sketches
    from pytest_gpudet._libraries.adapter import Raw
    from pytest_gpudet._recording import store

    [file] = (HERE / "traces-1").glob("*.trace")
    header, graph = store.read(file)
    assert (header.name, len(graph.updates), graph.is_cut_short) == ("__main__", 4, False)
    assert header.on_host  # so a run that is compared with it digests a GPU's arrays as it did
    assert list(graph.updates[3].after) == ["0.weight", "0.bias"]
    scale = Raw("float32", (4,), (np.linspace(1, 2, 4, dtype=np.float32) / 2).tobytes())
    stored = graph.sketch[graph.latest[digests.digest_of(scale)]]
    assert stored == pytest.approx(sketches.sketch(scale), rel=1e-6)
    row = sketches.sketch(Raw("int64", (10**6,), np.arange(10**6).tobytes()))
    assert row[-1] == pytest.approx(-844843462.1706717, rel=1e-9)
