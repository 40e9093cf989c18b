"""Exact values pass through collectives, so several ranks can be compared with one process."""

import json
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch", minversion="2.8")  # for FSDP and reduce-scatter on the CPU


def test_two_ranks_against_one_process(project):
    launch = f"'{sys.executable}' -m torch.distributed.run --standalone --local-addr=127.0.0.1"
    program = Path(__file__).with_name("ranks.py")
    project.shell(f"{launch} --nproc-per-node=2 '{program}' .").expect(0)
    for rank in 0, 1:
        found = json.loads(project.read(f"{rank}.json"))
        assert found.pop("bias on each") == ["differs", pytest.approx(0.38, abs=0.01)]
        assert found.pop("send")[0] == "rounding"  # what one rank sends has no exact value
        for name, (verdict, exact_distance) in found.items():
            assert verdict == "rounding", name
            assert exact_distance < 1e-12, name
