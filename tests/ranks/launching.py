"""Store the traces of many cases, on ranks that are forked from one process to save on imports."""

import os
import sys
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

from pytest_gpudet._patching.attributes import replace
from pytest_gpudet._patching.callers import call_for_user
from pytest_gpudet._recording import store
from pytest_gpudet._recording.folders import file_of_rank
from pytest_gpudet._recording.recording import STORED_ROWS
from pytest_gpudet._recording.tracer import Tracer
from pytest_gpudet._values import active
from pytest_gpudet._values.run import Run

ROOT = str(Path(__file__).parents[2])


def cases_of(module):
    """Returns each case by its name, with the name of the sound case that it should match."""
    found = {each.__name__: (each, each.__name__) for each in module.SOUND}
    for function, faults in module.FAULTS.items():
        found |= {each: (partial(function, fault=each), function.__name__) for each in faults}
    return found


def file_of(folder, name, world):
    return Path(folder, f"{name} on {world}.trace")


def store_trace(folder, name, function, rank, world):
    path = file_of_rank(file_of(folder, name, world), rank)
    header = store.Header(name, 0, 0, rank if world > 1 else None, {}, STORED_ROWS, world)
    tracer = Tracer(path, path.with_suffix(".draft"), path.with_suffix(".note"), header, ROOT)
    undo = replace(active, "run", run := Run(0))
    with tracer.recording(run):
        if (result := call_for_user(function, (rank, world))) is not None:
            run.record("result", result, "")
    undo()


def on_ranks(folder, world, work):
    """Calls `work(rank)` in each of the ranks of a gloo group on the loopback interface."""
    import torch.distributed as dist

    def main(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        method = Path(folder, f"store of {os.getppid()} {world}").as_uri().replace("%20", "-")
        dist.init_process_group("gloo", init_method=method, rank=rank, world_size=world)
        work(rank)
        dist.barrier()
        os._exit(0)

    ranks = [get_context("fork").Process(target=main, args=[rank]) for rank in range(world)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    assert [each.exitcode for each in ranks] == [0] * world


def main(folder, modules, *orders):
    """Each order is a number of ranks, a colon, and names with commas between, or `all`."""
    import torch._dynamo

    torch.set_num_threads(1)
    cases = {}
    for name in modules.split(","):
        cases |= cases_of(import_module(f"tests.ranks.{name}"))
    references = set()
    for order in orders:
        world, names = int(order.partition(":")[0]), order.partition(":")[2].split(",")
        names = list(cases) if names == ["all"] else names
        references |= {cases[name][1] for name in names}

        def work(rank, world=world, names=names):
            for name in names:
                store_trace(folder, name, cases[name][0], rank, world)

        on_ranks(folder, world, work)
    for name in references:
        store_trace(folder, name, cases[name][0], 0, 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
