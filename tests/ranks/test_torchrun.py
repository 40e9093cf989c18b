"""The command and the pytest flags under torchrun."""

import json
import re
import sys

import pytest

pytest.importorskip("torch")

TORCHRUN = (
    f"OMP_NUM_THREADS=1 '{sys.executable}' -m torch.distributed.run --standalone "
    "--local-addr=127.0.0.1 --nproc-per-node=2"
)
PROGRAM = """
    import os, sys, torch, torch.distributed as dist

    def total(scale):
        torch.manual_seed(0)
        x, weight = torch.randn(8, 16), torch.randn(16, 16)
        if "RANK" not in os.environ:
            return (x @ weight).sin().sum(0)
        dist.is_initialized() or dist.init_process_group("gloo")
        hidden = x.chunk(2)[dist.get_rank()] @ weight
        if scale and dist.get_rank() == 1:
            hidden = hidden * float(scale)
        found = hidden.sin().sum(0)
        dist.all_reduce(found)
        return found

    def test_total():
        return total(None)

    def test_scaled():
        return total(1.5)

    if __name__ == "__main__":
        y = total(os.environ.get("SCALE"))
        dist.is_initialized() and dist.destroy_process_group()
        if os.environ.get("CRASH", "none") == os.environ.get("RANK"):
            raise OSError
"""


def test_a_program_on_two_ranks_against_one_process(project):
    project.write(PROGRAM, "train.py")
    project.shell("gpudet --trace=one train.py").expect(0)
    flags = "--against=one --trace=two --report=report.json"
    result = project.shell(f"SCALE=1.5 {TORCHRUN} -m pytest_gpudet {flags} train.py")
    result.expect(1, "at train.py:11, on rank 1", "--nproc-per-node=2 -m pytest_gpudet --seed=0")
    assert result.output.count("Reproduce: ") == 1
    assert re.findall(r"exitcode +: (\S+)", result.output) == ["1", "1"]
    assert json.loads(project.read("report.json"))["tests"][0]["parting"]["rank"] == 1
    project.shell("gpudet --diff one two").expect(1, "at train.py:11, on rank 1")

    stored = {each: each.read_bytes() for each in (project.path / "two").iterdir()}
    project.shell(f"CRASH=1 {TORCHRUN} -m pytest_gpudet --trace=two train.py").expect(1, "OSError")
    assert {each: each.read_bytes() for each in (project.path / "two").iterdir()} == stored

    [second] = (project.path / "two").glob("*.rank1.trace")
    second.rename(aside := project.path / "aside")
    project.shell("gpudet --diff one two").expect(2, "lacks the trace of rank 1")
    aside.rename(second)
    project.shell("gpudet --trace=two train.py").expect(0)  # which leaves rank 1's file behind
    project.shell("gpudet --diff one two").expect(0, "the same bits")


def test_a_suite_on_two_ranks_against_one_process(project):
    project.write(PROGRAM)
    project.run("--gpudet-trace=one").expect(0)
    result = project.shell(f"{TORCHRUN} -m pytest --gpudet-against=one")
    result.expect(1, "-m pytest test_it.py::test_scaled --gpudet-seed=", "1 failed, 1 passed")
    assert "--nproc-per-node=2 -m pytest " in result.output
    assert re.findall(r"exitcode +: (\S+)", result.output) == ["1", "1"]
