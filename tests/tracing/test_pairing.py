"""Pairing the steps of two traces."""

import itertools
import linecache
import runpy

import pytest

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis.locate import traced
from pytest_gpudet._runs.scope import trial_scope
from pytest_gpudet._tracing.divergence import Divergence

torch = pytest.importorskip("torch")
MODEL = """import torch
def run():
    x = torch.arange(4.0)
    x = x + 1
    x = x + 1
    y = x * 2
    return y.sum()
"""
coin = itertools.cycle([True, False])


def trace_of(function):
    with trial_scope(traced(Conditions(0))) as (trial, _):
        function()
    return trial.observed.trace


def checkouts(tmp_path, *texts):
    traces = []
    for number, text in enumerate(texts):
        (tmp_path / str(number)).mkdir()
        (file := tmp_path / str(number) / "model.py").write_text(text)
        traces.append(trace_of(runpy.run_path(str(file))["run"]))
    return Divergence(*traces)


def lines_of(found):
    sites = (each.place.where.rpartition(":") for each in found.suspects())
    return [linecache.getline(file, int(line)).strip() for file, _, line in sites]


def test_a_file_in_another_folder_is_paired_all_the_same(tmp_path):
    found = checkouts(tmp_path, MODEL, MODEL.replace("* 2", "* 3"))
    assert found.unpaired() == []
    assert lines_of(found) == ["y = x * 2"]


def test_steps_without_a_twin_are_listed(tmp_path):
    found = checkouts(tmp_path, MODEL, "import torch\ndef run():\n    return torch.ones(2)\n")
    assert found.suspects() == []
    assert len(found.unpaired()) == 10


def turned(x):
    return x.T if next(coin) else x


def test_a_transpose_that_varies_is_blamed_at_its_own_line():
    def run():
        x = torch.arange(9.0).view(3, 3)
        y = turned(x)
        return y @ x

    assert lines_of(Divergence(trace_of(run), trace_of(run))) == ["return x.T if next(coin) else x"]


def test_a_digest_is_the_same_in_every_layout():
    from pytest_gpudet._libraries.torch.digests import digest

    x = torch.arange(9.0).view(3, 3)
    assert digest(x.T.contiguous().T) == digest(x) != digest(x.T)
