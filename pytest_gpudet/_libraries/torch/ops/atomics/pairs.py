"""Ops that take indices and values. The CPU processes those in order, so we shuffle the pairs."""

from collections.abc import Callable
from typing import Any

import torch

from pytest_gpudet._libraries.torch.ops.atomics.order import Op, Order, Way, widened

ROWS_IN_A_PART = 10  # of one id's gradients, which the backward of `embedding` adds in order
_PARTS_IN_HALF_PRECISION = 4
_LARGE = 2**20  # terms, whose shuffled copy would cost as much as their sum


def _shuffled(tensor: Any, dim: int, permutation: Any) -> Any:
    """Return a tensor in that order along `dim`. What was expanded stays so, to save memory."""
    if isinstance(permutation, range):
        return tensor.narrow(dim, permutation.start, len(permutation))
    core = tensor
    for other, stride in enumerate(tensor.stride()):
        if stride == 0 and other != dim % tensor.dim():
            core = core.narrow(other, 0, 1)
    shape = list(tensor.shape)
    shape[dim] = len(permutation)
    return core.index_select(dim, permutation).expand(shape)


def _in_parts(op: Op, order: Order, terms: Any, arguments: Callable[[Any], dict[str, Any]]) -> Any:
    """Run the op on the pairs in a random order. `arguments` selects some of the pairs."""
    adds = op.kind.name.startswith(("aten.index_add", "aten.scatter_add"))
    adds |= op.get("reduce") in ("add", "sum") and op.get("include_self") is not False
    count = terms.shape[op["dim"]]
    if adds and op.first.dtype in (torch.float16, torch.bfloat16):
        # CUDA rounds after each term, and the CPU only at the end, which would hide the order.
        first, *rest = order.permutation(count).chunk(_PARTS_IN_HALF_PRECISION)
    elif adds and count > 1 and terms.numel() >= max(_LARGE, op.first.numel()):
        # One half goes first as it is, with no copy. The next run shuffles that one.
        halves = range(count // 2), range(count // 2, count)
        first, second = (halves[each] for each in order.permutation(2).tolist())
        rest = [second.start + order.permutation(len(second))]
    else:
        first, rest = order.permutation(count), []
    result = op.run(**arguments(first))
    for part in rest:
        result = op.run(self=result, **arguments(part))
    return result


def _has_dim(tensor: Any, dim: int) -> bool:
    return bool(tensor.numel() and -tensor.dim() <= dim < tensor.dim())


def slices(op: Op, order: Order) -> Any:
    """Shuffle the slices that are passed to `index_add` and similar ops."""
    index, source, dim = op["index"], op["source"], op["dim"]
    if index.dim() != 1 or not _has_dim(source, dim) or source.shape[dim] != len(index):
        return op.plain()
    changes = {}
    if op.get("alpha") not in (None, 1):
        if len(index.unique()) == len(index):
            return op.plain()
        # CUDA rounds each product before it adds, where the CPU may fuse the two.
        source, changes = source * op["alpha"], {"alpha": 1}

    def arguments(turns: Any) -> dict[str, Any]:
        pair = {"index": _shuffled(index, 0, turns), "source": _shuffled(source, dim, turns)}
        return pair | changes

    return _in_parts(op, order, source, arguments)


def scattered(op: Op, order: Order) -> Any:
    """Shuffle the inputs of `scatter` and similar ops, along the dimension that may collide."""
    index, source, dim = op["index"], op["src"], op["dim"]
    if index.dim() != source.dim() or not _has_dim(index, dim):
        return op.plain()
    source = source[tuple(map(slice, index.shape))]  # it may be larger than the index
    if source.shape != index.shape:
        return op.plain()

    def arguments(turns: Any) -> dict[str, Any]:
        return {"index": _shuffled(index, dim, turns), "src": _shuffled(source, dim, turns)}

    return _in_parts(op, order, source, arguments)


def flat(indices: str, values: str, dims: int | None = None) -> Way:
    """Return a reordering for two arguments that pair up in their last `dims` dimensions."""

    def way(op: Op, order: Order) -> Any:
        pair = {name: op[name] for name in (indices, values)}
        rows = {name: each.flatten(-min(dims or 99, each.dim())) for name, each in pair.items()}
        if rows[indices].shape != rows[values].shape:
            return op.plain()
        turns = order.permutation(rows[indices].shape[-1])
        return op.run(**{x: rows[x][..., turns].reshape(pair[x].shape) for x in pair})

    return way


def assigned(op: Op, order: Order) -> Any:
    """Shuffle the writes of `x[indices] = values`."""
    target, values, indices = op["self"], op["values"], list[Any]()
    for each in op["indices"]:
        if each is None or each.dtype not in (torch.bool, torch.uint8):
            indices.append(each)
        elif each.dim() and each.shape == target.shape[len(indices) :][: each.dim()]:
            indices += each.nonzero().unbind(1)
        else:
            return op.plain()
    dims = [dim for dim, each in enumerate(indices) if each is not None]
    others = [size for dim, size in enumerate(target.shape) if dim not in dims]
    # As in NumPy, the indices' dimensions stay in place if they are adjacent, and else come first.
    at = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    try:
        spread = torch.broadcast_tensors(*(indices[dim] for dim in dims))
        shape = (*others[:at], *spread[0].shape, *others[at:])
        values = values.expand(shape)
    except RuntimeError:
        return op.plain()
    if (count := spread[0].numel()) < 2:
        return op.plain()
    turns = order.permutation(count)
    for dim, each in zip(dims, spread, strict=True):
        indices[dim] = each.flatten()[turns]
    values = values.flatten(at, at + spread[0].dim() - 1)
    return op.run(indices=indices, values=_shuffled(values, at, turns))


def embedding(op: Op, order: Order) -> Any:
    """Shuffle the gradients of each id that has three parts or more. Two parts commute."""
    ids, gradient = op["indices"].flatten(), op["grad_output"]
    frequent = (ids.bincount()[ids] > 2 * ROWS_IN_A_PART).nonzero().flatten()
    if not len(frequent) or op.kind.writes:
        return op.plain()
    turns = torch.arange(len(ids), device="cpu")
    turns[frequent] = frequent[order.permutation(len(frequent))]
    rows = widened(gradient).reshape(len(ids), -1).index_select(0, turns)
    return op.run(grad_output=rows, indices=ids[turns]).to(gradient.dtype)


def tie(op: Op, order: Order) -> Any:
    """Give the index of any element that equals the chosen one."""
    elements, dim = op["self"], op["dim"]
    result = values, indices = op.plain()
    if _has_dim(elements, dim):
        rows = elements.movedim(dim, -1)
        chosen = values.reshape(*rows.shape[:-1], 1)
        ranks = order.permutation(rows.shape[-1]) + 1
        winners = ranks.where(rows == chosen, 0).max(-1)
        # A NaN equals nothing, and keeps its index.
        is_found = (winners.values > 0).reshape(indices.shape)
        indices.copy_(winners.indices.reshape(indices.shape).where(is_found, indices))
    return result
