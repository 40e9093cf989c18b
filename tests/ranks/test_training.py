"""Parallel training against one process and against other ranks, by stored traces."""

import pytest

from pytest_gpudet._comparing.stored import compare_files
from pytest_gpudet._libraries.nodes import deepest_line
from pytest_gpudet._patching.callers import source_line
from pytest_gpudet._recording.folders import files_of_ranks
from pytest_gpudet._report.parting import describe
from tests.ranks.launching import ROOT, cases_of, file_of

MODULES = "data_parallel", "tensor_parallel", "by_hand", "mixed"
ON_THREE = "uneven", "fsdp", "megatron_uneven", "divided twice", "one rank", "forward not reduced"
ON_FOUR = "hybrid", "fsdp_and_dtensor", "fsdp_in_bfloat16", "megatron", "reduced twice", "epsilon"
# The line of these faults runs no op, or what is wrong is that a line is absent.
WITHOUT_LINE = {
    "never synced",
    "one not reduced",
    "backward not reduced",
    "same data",
    "local count",
}
WITHOUT_LINE |= {"labels", "off by one"}  # these are named a line or two from the fault
REASONS = {
    "a reduction is missing": [
        *("never synced", "one not reduced", "backward not reduced", "local count"),
        *("forward not reduced", "result not reduced", "placement"),
    ],
    "a reduction is doubled": [
        *("divided twice", "reduced twice", "forward reduced twice", "backward reduced"),
    ],
    "sums over": ["summed"],
    "averages over": ["averaged", "partial mean"],
    "the same part": ["same data"],
}


@pytest.fixture(scope="module")
def traces(launch):
    orders = "2:all", f"3:{','.join(ON_THREE)}", f"4:{','.join(ON_FOUR)}"
    return launch("launching", ",".join(MODULES), *orders)


@pytest.fixture(scope="module")
def sound_twins(traces):
    cases = (cases_of(pytest.importorskip(f"tests.ranks.{each}")) for each in MODULES)
    return {name: sound for each in cases for name, (_, sound) in each.items()}


def compare(traces, *runs):
    return compare_files(*(files_of_ranks(file_of(traces, *each)) for each in runs))


def check(name, sound, found):
    text = f"{name}: {describe(found)}"
    if name == sound:
        assert found.verdict in ("same", "rounding"), text
        assert (found.exact_distance or 0) < 1e-12, text
        return
    assert found.verdict == "differs", text
    line = source_line(f"{ROOT}/{deepest_line(found.place)}")
    if name in WITHOUT_LINE:
        assert "c10d" not in found.op, text
    else:
        assert line.endswith(f"# {name}"), text
    for reason, names in REASONS.items():
        assert (reason in found.why) == (name in names), text
    assert found.rank == ("one rank" in name) or not found.is_confirmed, text


def test_two_ranks_against_one_process(traces, sound_twins):
    for name, sound in sound_twins.items():
        check(name, sound, compare(traces, (name, 2), (sound, 1)))


def test_more_ranks_against_one_process_and_against_two(traces, sound_twins):
    for world, names in (3, ON_THREE), (4, ON_FOUR):
        for name in names:
            for other in 1, 2:
                sound = sound_twins[name]
                check(name, sound, compare(traces, (name, world), (sound, other)))


def test_the_parallel_run_may_be_the_stored_one(traces):
    found = compare(traces, ("ddp", 1), ("reduced twice", 2))
    assert found.why.startswith("in the other run, a reduction is doubled")
    assert source_line(f"{ROOT}/{found.other.where}").endswith("# reduced twice")


def test_pieces_that_were_split_by_hand_are_said_to_be_compared_in_part(traces):
    [remark] = compare(traces, ("megatron", 2), ("megatron", 1)).remarks
    assert "compared by norm and sum: 1.query.weight" in remark
    assert not compare(traces, ("dtensor", 2), ("dtensor", 1)).remarks
