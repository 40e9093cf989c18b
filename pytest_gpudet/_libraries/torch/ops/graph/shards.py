"""Place a rank's shard of a DTensor in an array of the whole shape, with zeros elsewhere.

A sketch is linear, so those of all the ranks add up to that of the whole, with no communication.
"""

from typing import Any, NamedTuple

import torch

from pytest_gpudet._libraries.nodes import SHARDS, Argument


class Placement(NamedTuple):
    shape: tuple[int, ...]  # of the whole
    indices: dict[int, Any]  # of the shard's elements, along each axis that is split
    weight: float  # in the whole, which may be the mean of the ranks' partial results
    ranks: tuple[int, ...]  # whose shards make up one copy of the whole

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return (SHARDS, len(self.ranks)), ("first rank", min(self.ranks))

    def embedded(self, local: Any) -> Any:
        """The zeros are negative, since adding those changes no bit of any number."""
        found = local if self.weight == 1 else local * self.weight
        for axis, indices in self.indices.items():
            shape = [*found.shape[:axis], self.shape[axis], *found.shape[axis + 1 :]]
            whole = torch.full(shape, -0.0, dtype=local.dtype, device=local.device)
            found = whole.index_copy_(axis, indices.to(local.device), found)
        return found


def placement_of(tensor: Any) -> Placement | None:
    """Returns None unless it is a DTensor, and one that is split in the usual way."""
    if not hasattr(tensor, "_local_tensor"):
        return None
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    if (coordinates := mesh.get_coordinate()) is None:
        return None
    indices: dict[int, Any] = {}
    weight, peers = 1.0, list[object]()
    for how, coordinate, count in zip(tensor.placements, coordinates, mesh.shape, strict=True):
        peers.append(coordinate if how.is_replicate() else slice(None))
        if how.is_partial():
            weight /= count if how.reduce_op == "avg" else 1
        elif not how.is_replicate():
            axis = how.dim % len(shape)
            held = indices.get(axis, torch.arange(shape[axis], device="cpu"))
            held = held.view([-1 if n == axis else 1 for n in range(len(shape))])
            indices[axis] = how._split_tensor(held, count, with_padding=False)[0][
                coordinate
            ].ravel()
    ranks = tuple(mesh.mesh[tuple(peers)].ravel().tolist())
    is_regular = all(len(x) == tensor._local_tensor.shape[n] for n, x in indices.items())
    return Placement(shape, indices, weight, ranks) if is_regular else None
