"""The baseline's file format."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpudet._values.baselines.baseline import Baseline, BaselineError
from pytest_gpudet._values.files import write_json

seeds = st.integers(0, 2**32 - 1)
entries = st.fixed_dictionaries({"seed": seeds, "values": st.dictionaries(st.text(), st.text())})
baselines = st.builds(
    Baseline, seeds, st.just({"python": "3"}), st.dictionaries(st.text(), entries)
)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["seed", "values"]), inner),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("baseline") / "base.json"


@given(baseline=baselines, encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_it_opens_after_crlf_a_bom_and_reformatting(path, baseline, encoding):
    baseline.write(path)
    written = path.read_bytes()
    document = json.loads(written)
    assert list(document["tests"]) == sorted(document["tests"])
    text = json.dumps(dict(reversed(document.items())), indent="\t", ensure_ascii=False)
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert Baseline.read(path) == baseline
    Baseline.read(path).write(path)
    assert path.read_bytes() == written


@given(key=st.sampled_from(["format", "seed", "environment", "tests"]), value=anything)
def test_any_damage_is_a_message_or_harmless(path, key, value):
    path.write_text(
        json.dumps({"format": 1, "seed": 1, "environment": {}, "tests": {}, key: value})
    )
    try:
        baseline = Baseline.read(path)
    except BaselineError as error:
        assert str(path) in str(error)  # noqa: PT017
    else:
        assert all(baseline.mismatches(name, each) == [] for name, each in baseline.tests.items())


def test_a_write_that_fails_leaves_the_old_file_whole(tmp_path):
    resource = pytest.importorskip("resource")
    write_json(file := tmp_path / "file.json", [1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_json(file, list(range(10**5)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (json.loads(file.read_text()), list(tmp_path.iterdir())) == ([1], [file])
