"""The caching allocators: a freed block goes at once to the next request on the same stream."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..api import runtime
from ..machine import machine
from ..memory import HOST
from ..streams import Mark
from .streams import current_stream

_ROUND = 512


@dataclass(eq=False)
class Block:
    address: int
    size: int
    device: int
    stream: int
    in_graph: bool  # a graph's private pool keeps it for good
    free: bool = False
    pending: list[Mark] = field(default_factory=list)  # work that must end before it is reused
    recorded: set[int] = field(default_factory=set)  # the streams given to `record_stream`

    def release(self) -> None:
        self.pending += [machine.stream(each).mark() for each in self.recorded]
        self.recorded, self.free = set(), True

    @property
    def reusable(self) -> bool:
        idle = all(mark.stream.started >= mark.count for mark in self.pending)
        return self.free and idle and not self.in_graph


blocks: list[Block] = []
requests: Counter[int] = Counter()


def allocate(size: int, device: int) -> Block:
    """`device` may be HOST, for pinned memory, whose sizes are powers of two."""
    stream, in_graph = current_stream(), runtime.streamIsCapturing(current_stream())
    requests[device] += 1
    if device == HOST:
        size, stream = 1 << max(size - 1, 0).bit_length(), 0
    else:
        size = max(-(-size // _ROUND), 1) * _ROUND
    for block in () if in_graph else blocks:
        if (block.size, block.device, block.stream) == (size, device, stream) and block.reusable:
            block.free, block.pending = False, []
            return block
    blocks.append(Block(machine.memory.allocate(size, device), size, device, stream, in_graph))
    return blocks[-1]


def block_at(address: int) -> Block | None:
    return next((each for each in blocks if 0 <= address - each.address < each.size), None)


def empty_cache(*, pinned: bool) -> None:
    machine.enter()
    for block in [each for each in blocks if (each.device == HOST) == pinned and each.reusable]:
        runtime.free(block.address)
        blocks.remove(block)


def snapshot() -> Iterator[dict[str, Any]]:
    for block in itertools.filterfalse(lambda each: each.device == HOST, blocks):
        state = "inactive" if block.free else "active_allocated"
        yield {
            "device": block.device,
            "address": block.address,
            "segment_pool_id": (int(block.in_graph), 0),
            "blocks": [{"address": block.address, "size": block.size, "state": state}],
        }


def statistics(device: int) -> dict[str, Any]:
    own = [each for each in blocks if each.device == device]
    reserved, used = sum(each.size for each in own), sum(b.size for b in own if not b.free)
    if device == HOST:
        return {
            "allocated_bytes": {"current": reserved},
            "active_requests": {"allocated": requests[HOST]},
        }
    return {
        "allocated_bytes": {"all": {"current": used}},
        "reserved_bytes": {"all": {"current": reserved}},
    }
