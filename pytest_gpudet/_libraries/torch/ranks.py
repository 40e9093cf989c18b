"""Exchange objects with the other ranks through a store, apart from the program's own collectives.

Unlike a collective, an exchange can be called off when a rank does not come.
"""

import os
import pickle
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

BRIEFLY = 10.0  # seconds to wait for ranks that may not be coming
AT_MOST = 1800.0  # seconds to wait for ranks that are on their way, as PyTorch's collectives do
_LARGEST_VALUE = 2**22  # bytes. A `TCPStore` refuses twice that


def launchers_store() -> Any:
    """Connects to the store that torchrun keeps for as long as its ranks live."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    attempt = f"gpudet/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    session = store.add(f"{attempt}/sessions of {os.environ['RANK']}", 1)  # there may be several
    return dist.PrefixStore(f"{attempt}/{session}", store)


def meet(store: Any, key: str, count: int, patience: Callable[[], float]) -> bool:
    """Returns whether all ranks have come. The first rank to know the answer gives it for all."""
    start, arrived = time.monotonic(), store.add(key, 1)
    while arrived < count and not store.check([f"{key}/answer"]):
        if (waited := time.monotonic() - start) >= patience():
            break
        time.sleep(min(0.001 + waited / 10, 0.1))
        arrived = store.add(key, 0)
    return bool(store.compare_set(f"{key}/answer", "", str(arrived == count)) == b"True")


def call_off(store: Any, key: str) -> None:
    """Tells the ranks that wait in `meet`, or will, that this one is not coming."""
    store.compare_set(f"{key}/answer", "", "False")


def gather(
    store: Any, key: str, rank: int, count: int, value: object, *, to_all: bool = True
) -> list[Any]:
    """Returns the value of each of the ranks, which have met. Without `to_all`, only on rank 0."""
    data = pickle.dumps(value)
    starts = range(0, len(data), _LARGEST_VALUE)
    for start in starts:
        store.set(f"{key}/{rank}/{start}", data[start : start + _LARGEST_VALUE])
    store.set(f"{key}/{rank}", str(len(data)))
    values = []
    for other in range(count) if to_all or rank == 0 else ():
        offsets = range(0, int(store.get(f"{key}/{other}")), _LARGEST_VALUE)
        values.append(pickle.loads(b"".join(store.get(f"{key}/{other}/{x}") for x in offsets)))
    meet(store, f"{key}/read", count, lambda: AT_MOST)
    for start in starts:
        store.delete_key(f"{key}/{rank}/{start}")
    return values
