"""The traces of ranks that do not meet: those of another launcher, and those that are not made."""

import pytest

from pytest_gpudet._recording.folders import Folder

PROGRAM = """
    import os, sys, numpy as np
    y = np.arange(8.0) * (float(sys.argv[1]) if os.environ.get("RANK") == "1" else 2.0)
"""


def test_the_ranks_of_another_launcher_are_compared_one_by_one(project):
    def run(rank, flags, scale):
        return project.shell(f"RANK={rank} WORLD_SIZE=2 gpudet {flags} train.py {scale}")

    project.write(PROGRAM, "train.py")
    for rank in 0, 1:
        run(rank, "--trace=a", 3).expect(0)
    run(0, "--against=a --trace=b", 4).expect(0, "the same bits")
    run(1, "--against=a --trace=b", 4).expect(1, "train.py:2")
    [first] = Folder.open(project.path / "a").files()
    first.rename(first.with_suffix(".rank0.trace"))  # as format 1 named it
    project.shell("gpudet --diff a b").expect(1, "on rank 1")
    project.shell("gpudet --trace=one train.py 3").expect(0)
    run(0, "--against=one", 3).expect(2, "another number of ranks")


def test_ranks_that_a_program_starts_itself_give_no_pass(project):
    pytest.importorskip("torch")
    project.write(
        """
        import multiprocessing, torch, torch.distributed as dist

        def train():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            weight = torch.nn.Parameter(data.clone())
            weight.sum().backward()
            torch.optim.SGD([weight], 0.1).step()

        data = torch.arange(8.0) * 3
        (rank := multiprocessing.get_context("fork").Process(target=train)).start()
        rank.join()
        """,
        "train.py",
    )
    project.may_warn = True
    project.shell("gpudet --trace=a train.py").expect(0)
    project.shell("gpudet --diff a a").expect(3, "undecided", "torchrun --nproc-per-node=N")
