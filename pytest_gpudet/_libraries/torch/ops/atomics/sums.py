"""Ops whose terms cannot be passed in another order, and so are summed in parts."""

import math
from collections.abc import Callable
from typing import Any

import torch

from pytest_gpudet._libraries.torch.ops.atomics.order import Op, Order, Way, widened

TILE = 2048  # elements that one block scans in a fixed order; CUB's own number varies with the card
_aten = torch.ops.aten


def halves(dims: int) -> Way:
    """Return a reordering for a backward op, which is linear in its first argument.

    The op runs on a random half of the positions in the last `dims` dimensions, then on the rest.
    An element with one or two terms keeps its bits, as it does under atomics.
    """

    def way(op: Op, order: Order) -> Any:
        name, gradient = op.kind.parameters[0][0], op.first
        half = order.numbers(2, gradient.shape[-dims:]).bool()
        if gradient.sum().isfinite():  # then a product does the same, several times as fast
            first = gradient * half.to(gradient.dtype)
            second = gradient - first
        else:
            first, second = gradient.where(half, 0), gradient.where(~half, 0)
        one = _outputs(op.run(**{name: first}))
        one = [each.clone() for each in one] if op.kind.writes else one
        result = op.run(**{name: second})
        for total, part in zip(_outputs(result), one, strict=True):
            total.add_(part)
        return result

    return way


def _outputs(result: Any) -> list[Any]:
    return [x for x in (result if isinstance(result, tuple) else [result]) if x is not None]


def scan(along: Callable[..., Any], combine: Callable[..., Any]) -> Way:
    """Return a reordering for a flat scan. `along(x, dim)` scans; `combine(a, b)` is one step."""

    def way(op: Op, order: Order) -> Any:
        elements = op["self"].flatten().clone()  # the op may be in place
        result = op.plain()
        scanned = _scanned(elements.to(result.dtype), along, combine, order)
        return result.copy_(scanned.reshape(result.shape))

    return way


def _scanned(elements: Any, along: Any, combine: Any, order: Order) -> Any:
    """Scan each tile in order, and then the tiles' totals in random groups."""

    def in_groups(row: Any, first: int, size: int, scan_totals: Callable[[Any], Any]) -> Any:
        head, rest = along(row[:first], 0), row[first:]
        if not len(rest):
            return head
        groups = along(torch.cat([rest, rest.new_zeros(-len(rest) % size)]).view(-1, size), 1)
        carried = scan_totals(torch.cat([head[-1:], groups[:-1, -1]]))
        return torch.cat([head, combine(carried[:, None], groups).flatten()[: len(rest)]])

    def scan_totals(totals: Any) -> Any:
        first, size = (order.numbers(min(len(totals) - 1, 32) or 1, [2]) + 1).tolist()
        return in_groups(totals, first, size + 1, lambda each: along(each, 0))

    return in_groups(elements, TILE, TILE, scan_totals)


def multinomial(op: Op, order: Order) -> Any:
    """Look the op's own random numbers up in a cumulative sum that has another order."""
    twin = torch.Generator().set_state((op["generator"] or torch.default_generator).get_state())
    result = op.plain()
    draws = torch.rand(result.numel(), dtype=torch.float64, generator=twin, device="cpu")
    weights = widened(op["self"]).flatten()
    possible = weights.nonzero().flatten()  # rounding must not give a weight of 0 a chance
    edges = _scanned(weights / weights.sum(), torch.cumsum, torch.add, order)[possible]
    found = torch.searchsorted(edges.cummax(0).values.double(), draws)
    return result.copy_(possible[found.clamp(max=len(possible) - 1)].reshape(result.shape))


def loss_blocks(target: Any) -> int:
    """Return how many blocks of the kernel of `nll_loss2d` add to its result."""
    return len(target) * max(1, math.ceil(math.prod(target.shape[1:]) / 1024) // 128)


def image_loss(op: Op, order: Order) -> Any:
    """Add the sums of the blocks of `nll_loss2d` in a random order."""
    result = loss, total_weight = op.plain()
    target, weight, ignored = op["target"], op["weight"], op["ignore_index"]
    blocks = loss_blocks(target)

    def added(terms: Any) -> Any:
        parts = torch.stack([each.sum() for each in widened(terms).flatten().tensor_split(blocks)])
        into_one = torch.zeros(blocks, dtype=torch.int64, device="cpu")
        return parts.new_zeros(1).index_add_(0, into_one, parts[order.permutation(blocks)])[0]

    counted = target != ignored
    if weight is None:
        divisor = counted.sum()
    else:
        divisor = added(weight[target.where(counted, 0).long()].where(counted, 0))
        total_weight.copy_(divisor)
    total = added(_aten.nll_loss2d_forward(op["self"], target, weight, 0, ignored)[0])
    loss.copy_(total / divisor if op["reduction"] == 1 else total)
    return result


def ctc(op: Op, order: Order) -> Any:
    """Give a random half of a label's places to a copy of that label, and add the two gradients."""
    result, log_probs, targets = op.plain(), op["log_probs"], op["targets"]
    if op.kind.writes:
        return result
    labels, lengths = log_probs.shape[2], [int(each) for each in op["target_lengths"]]
    relabelled = targets.clone()
    rows = relabelled if targets.dim() == 2 else relabelled.split(lengths)
    repeats = torch.zeros(len(lengths), labels, dtype=torch.bool, device="cpu")
    for sample, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        if length:
            repeats[sample] = row[:length].bincount(minlength=labels) > 1
            # Equal neighbours must stay equal, since they need a blank between them.
            stretches = row[:length].unique_consecutive(return_inverse=True)[1]
            row[:length] += labels * order.numbers(2, [length])[stretches]
    both = op.run(log_probs=torch.cat([log_probs, log_probs], 2), targets=relabelled)
    twice_counted = log_probs.exp() * op["grad"].reshape(-1, 1)
    total = both[..., :labels] + both[..., labels:] - twice_counted
    return result.copy_(total.where(repeats & (result != 0) & result.isfinite(), result))


def keys_in_a_block(query: Any) -> int:
    """Return how many keys one block takes: of efficient attention in float32, and else flash."""
    return 64 if query.dtype == torch.float32 else 128


def attention(op: Op, order: Order) -> Any:
    """Add the query's gradient in a random order, from three groups of the blocks of keys.

    Three terms are the fewest whose order matters, and each part costs a pass over the queries.
    """
    given = {name: widened(op[name]) for name in ("grad_out", "query", "out", "key", "value")}
    mask, block, keys = op["attn_mask"], keys_in_a_block(op["query"]), op["key"].shape[2]
    # With the strides that the op itself gives them.
    totals = [
        given[name].new_zeros(given[name].transpose(1, 2).shape).transpose(1, 2)
        for name in ("query", "key", "value")
    ]
    groups: list[Any] = [slice(0, block), slice(block, 2 * block), slice(2 * block, keys)]
    if mask is not None and not op["is_causal"]:  # it may hide the first blocks from every query
        groups = [(torch.arange(keys) // block % 3 == n).nonzero()[:, 0] for n in range(3)]
    for columns in (groups[turn] for turn in order.permutation(3).tolist()):
        rows = slice(columns.start if op["is_causal"] else 0, None)
        changes = {name: given[name][:, :, rows] for name in ("grad_out", "query", "out")}
        if not changes["query"].numel():
            continue
        changes |= {name: given[name][:, :, columns] for name in ("key", "value")}
        if mask is not None:
            whole = mask.expand(*mask.shape[:-2], op["query"].shape[2], keys)
            changes["attn_mask"] = widened(whole[..., rows, columns])
        parts = op.run(logsumexp=op["logsumexp"][:, :, rows], **changes)
        for total, span, part in zip(totals, (rows, columns, columns), parts, strict=True):
            total[:, :, span] += part
    return tuple(each.to(op["query"].dtype) for each in totals)
