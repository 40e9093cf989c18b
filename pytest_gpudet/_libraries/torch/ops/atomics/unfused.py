"""Attention that the CPU computes op by op, as it does with dropout, and that CUDA would fuse."""

from typing import Any

import torch

from pytest_gpudet._libraries.torch.ops.atomics.order import Op, Order

SOFTMAX = "aten._safe_softmax"  # no other function of PyTorch's calls it
_KEY = "pytest_gpudet.attention"


def mark(scores: Any) -> None:
    """Mark the product behind these scores, if CUDA would split its keys among three blocks."""
    cuda = torch.backends.cuda
    may_fuse = cuda.mem_efficient_sdp_enabled() or cuda.flash_sdp_enabled()
    if not may_fuse or scores.dim() != 4 or scores.dtype != torch.float32:
        return
    product = _earlier(scores.grad_fn, "BmmBackward0")
    scaled = product and _earlier(product.next_functions[0][0], "MulBackward1")
    if scaled:
        query = scaled.next_functions[0][0]
        block = 128 if query.name() == "ToCopyBackward0" else 64  # half precision was widened
        if scores.shape[3] > 2 * block:
            product.metadata[_KEY] = scores.shape[2:], block


def _earlier(node: Any, name: str) -> Any:
    """Return the nearest node of a name among the few that a node's first input came through."""
    for _ in range(5):
        if node is None or node.name() == name:
            return node
        node = node.next_functions[0][0] if node.next_functions else None
    return None


def _mark_of_node() -> Any:
    node = torch._C._current_autograd_node()
    return None if node is None else node.metadata.get(_KEY)


def gives_query_gradient(op: Op) -> bool:
    found = _mark_of_node()
    return found is not None and op.first.shape[1:] == found[0] and not op["mat2"].shape[2] % 4


def query_gradient(op: Op, order: Order) -> Any:
    """Add the parts of the blocks of keys in random order."""
    block = _mark_of_node()[1]
    left, right = op.first.split(block, 2), op["mat2"].split(block, 1)
    turns = order.permutation(len(left)).tolist()
    return sum(op.run(self=left[each], mat2=right[each]) for each in turns)
