"""The ops that vary on CUDA: when they do, what the deterministic mode does, and how we know.

`python -m tests.hardware` checks each row against a GPU. The first row that covers a call counts.
"""

import enum
import functools
import math
import re
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch

from pytest_gpudet._libraries.torch.ops.atomics import pairs, sums, unfused
from pytest_gpudet._libraries.torch.ops.atomics.order import Op, Way
from pytest_gpudet._libraries.torch.support import version_of

Test: TypeAlias = Callable[[Op], object]

_VERSION = version_of(torch)
RETURNED_INDICES: weakref.WeakSet[object] = weakref.WeakSet()  # storages; see `_returned_indices`
_MULTIPROCESSORS = 132  # an H100's or an H200's
_MEASURED = "measured on an H200 with PyTorch 2.11"
_SEEN = "measured on an H100 with PyTorch 2.11"
_READ = "read from PyTorch 2.4"


class Switch(enum.Enum):
    """What `torch.use_deterministic_algorithms(True)` does to an op on CUDA."""

    CURES = enum.auto()
    CURES_IF_STRICT = enum.auto()  # and not with `warn_only`
    REFUSES = enum.auto()  # each call that the row covers, even if its order is not open
    MISSES = enum.auto()


def _always(op: Op) -> bool:
    return True


def _never(op: Op) -> bool:
    return False


def _rounds(op: Op) -> bool:
    return bool(op.first.is_floating_point() or op.first.is_complex())


class Row(NamedTuple):
    ops: str  # a pattern for their names, without "aten." or the "_" of an in-place form
    way: Way | None  # None: a library chooses the order, and we only list the call
    switch: Switch
    basis: str
    covers: Test = _always
    is_open: Test = _rounds  # whether the order can vary, as far as sizes tell


def _reduces(*how: str) -> Test:
    return lambda op: op.get("src") is not None and op.get("reduce") in how


def _many_slices(op: Op) -> bool:
    """Return True for more than the 16 indices that one thread handles in order."""
    return _rounds(op) and op["index"].numel() > 16 and op.get("reduce") not in ("amax", "amin")


def _assigns_several(op: Op) -> bool:
    """With `accumulate`, CUDA sorts the indices. A mask names no element twice."""
    indices = (each for each in op["indices"] if each is not None and each.numel() > 1)
    may_repeat = any(each.dtype not in (torch.bool, torch.uint8) for each in indices)
    return may_repeat and not op["accumulate"] and op["values"].numel() > 1


def _few_rows_for_many_ids(op: Op) -> bool:
    """Return True if CUDA picks the kernel with atomics, to keep the GPU occupied."""
    ids, width = op["indices"].numel(), 32 * math.ceil(op.first.shape[-1] / 32)
    if _VERSION < (2, 11) or not width or not (ids > 3072 or op["scale_grad_by_freq"]):
        return False
    rows = min(ids, op["num_weights"])
    blocks = math.ceil(rows * width / min(width, 1024))
    parts = ids // pairs.ROWS_IN_A_PART + rows
    return bool(blocks < 4 * _MULTIPROCESSORS and parts > 4 * blocks)


def _is_long_row(op: Op) -> bool:
    """Return True for one row of four tiles or more. Two totals can be summed in only one way."""
    row, dtype = op.first, op.get("dtype") or op.first.dtype
    if not (dtype.is_floating_point or dtype.is_complex) or row.numel() <= 3 * sums.TILE:
        return False
    dim = -1 if op.get("dim") is None else op["dim"]
    return bool(-row.dim() <= dim < row.dim() and row.shape[dim] == row.numel())


def _draws_from_long_row(op: Op) -> bool:
    return bool(op["replacement"] and op["num_samples"] > 1 and _is_long_row(op))


def _windows_overlap(dims: int) -> Test:
    def test(op: Op) -> bool:
        sizes = zip(op["self"].shape[-dims:], op.first.shape[-dims:], strict=True)
        return any(before % after for before, after in sizes if after)

    return test


def _overlap_in_planes(op: Op) -> bool:
    """The kernel for `channels_last` has no atomics."""
    x = op["self"]
    is_last = x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return bool((x.is_contiguous() or not is_last) and _windows_overlap(2)(op))


def _overlap_in_many_blocks(op: Op) -> bool:
    """An H200 kept one order when all blocks ran at once. We infer that it varies with more."""
    kernel, stride = op["kernel_size"], op["stride"] or op["kernel_size"]
    if set(stride) == {1} and not any(op["padding"]):
        return False
    *planes, height, width = op.first.shape
    blocks = math.prod(planes) * math.ceil(height / 8) * math.ceil(width / 32)
    overlap = any(step < size for step, size in zip(stride, kernel, strict=False))
    return overlap and blocks > 8 * _MULTIPROCESSORS


def _feeds_three(taps: int) -> Test:
    """Return a test that an input feeds three outputs, each of which reads `taps` along an axis."""

    def test(op: Op) -> bool:
        sizes = zip(op["input_size"][2:], op["output_size"], strict=True)
        least = 1 if op.kind.name.endswith("_aa_backward") else 0  # its window widens instead
        fed = (math.ceil(taps * max(least, new / old)) for old, new in sizes if old != new)
        return math.prod(fed) > 2

    return test


def _input_needs_gradient(op: Op) -> bool:
    return bool(op["output_mask"][0])


def _goes_to_cudnn(op: Op) -> bool:
    is_bilinear_with_zeros = op["interpolation_mode"] == op["padding_mode"] == 0
    fits = op["align_corners"] and op["input"].shape[1] <= 1024 and op.first.dtype != torch.bfloat16
    return bool(is_bilinear_with_zeros and fits and torch.backends.cudnn.enabled)


def _is_large_ctc(op: Op) -> bool:
    steps, batch, labels = op["log_probs"].shape
    return bool(2 * steps + 24 * batch // 10 + 2 * labels // 10 > 450)


def _three_blocks_of_keys(op: Op) -> bool:
    """CUDA fuses no attention in float64. In float32, it took no grouped heads before 2.14."""
    query, key = op["query"], op["key"]
    is_regular = (query.shape[1] == key.shape[1] or _VERSION >= (2, 14)) and not query.shape[3] % 4
    is_fused = query.element_size() == 2 or (query.dtype == torch.float32 and is_regular)
    return bool(is_fused and key.shape[2] > 2 * sums.keys_in_a_block(query))


def _has_dim(op: Op) -> bool:
    return op.get("dim") is not None


def _returned_indices(op: Op) -> bool:
    """torch.nn.functional has its own deterministic `max_pool3d(return_indices=True)`."""
    return op["indices"].untyped_storage() in RETURNED_INDICES


def _has_sparse_factor(op: Op) -> bool:
    factors = (op.get(name) for name in ("self", "mat1", "mat2"))
    return any(each is not None and "sparse" in str(each.layout) for each in factors)


CURES, CURES_IF_STRICT, REFUSES, MISSES = Switch
_HALVES_1D, _HALVES_2D, _HALVES_3D = map(sums.halves, (1, 2, 3))
_PUT = pairs.flat("index", "source")


def _cures_from(*version: int, or_else: Switch = REFUSES) -> Switch:
    return CURES if version <= _VERSION else or_else


# fmt: off
ROWS = (
    # Sums over indices
    Row("index_add", pairs.slices, CURES, _MEASURED, is_open=_many_slices),
    Row("index_reduce", pairs.slices, REFUSES, _MEASURED, is_open=_many_slices),
    Row("put", _PUT, REFUSES, _MEASURED, lambda op: op["accumulate"]),
    Row("scatter_add", pairs.scattered, CURES, _MEASURED),
    Row("scatter_reduce", pairs.scattered, CURES, _MEASURED, _reduces("sum")),
    Row("scatter(_reduce)?", pairs.scattered, CURES, _READ, _reduces("add", "mean")),
    Row("scatter(_reduce)?", pairs.scattered, REFUSES, _READ, _reduces("multiply", "prod")),
    Row("bincount", pairs.flat("self", "weights"), REFUSES, _MEASURED,
        lambda op: op["weights"] is not None, _always),
    Row("histc", None, REFUSES, _MEASURED, _rounds, _never),  # it adds ones, which is exact
    Row("embedding_dense_backward", pairs.embedding, CURES, _MEASURED,
        is_open=_few_rows_for_many_ids),
    Row("_embedding_bag(_dense)?_backward", _HALVES_2D, REFUSES, _MEASURED,
        lambda op: op["mode"] == 2),

    # Writes to one element
    Row("index_copy", pairs.slices, CURES, _MEASURED, is_open=_always),
    Row("index_put|_index_put_impl|_unsafe_index_put", pairs.assigned, CURES, _MEASURED,
        is_open=_assigns_several),
    Row("put", _PUT, REFUSES, _SEEN, is_open=_always),
    Row("scatter", pairs.scattered, CURES, _MEASURED, lambda op: op.get("src") is not None,
        _always),
    Row("max_unpool2d", pairs.flat("indices", "self", 2), REFUSES, _SEEN),
    Row("max_unpool3d", pairs.flat("indices", "self", 3), REFUSES, _SEEN),

    # Scans
    Row("cumsum", sums.scan(torch.cumsum, torch.add), CURES, _MEASURED, is_open=_is_long_row),
    Row("cumprod", sums.scan(torch.cumprod, torch.mul), MISSES, _SEEN, is_open=_is_long_row),
    Row("_?logcumsumexp", sums.scan(torch.logcumsumexp, torch.logaddexp), MISSES, _SEEN,
        is_open=_is_long_row),
    Row("multinomial", sums.multinomial, CURES, _MEASURED, is_open=_draws_from_long_row),

    # Ties
    Row("median", pairs.tie, _cures_from(2, 16), _MEASURED, _has_dim, _always),
    Row("nanmedian", pairs.tie, _cures_from(2, 16), _SEEN, _has_dim, _always),
    Row("kthvalue", pairs.tie, REFUSES, _READ, lambda op: _VERSION < (2, 10), _always),

    # The backward of pooling
    Row("_adaptive_avg_pool2d_backward", _HALVES_2D, REFUSES, _MEASURED,
        is_open=_overlap_in_planes),
    Row("_adaptive_avg_pool3d_backward", _HALVES_3D, REFUSES, _SEEN, is_open=_windows_overlap(3)),
    Row("adaptive_max_pool2d_backward", _HALVES_2D, REFUSES, _MEASURED,
        is_open=_windows_overlap(2)),
    Row("adaptive_max_pool3d_backward", _HALVES_3D, MISSES, _SEEN, is_open=_windows_overlap(3)),
    Row("avg_pool3d_backward", _HALVES_3D, REFUSES, _SEEN, is_open=_overlap_in_many_blocks),
    Row("max_pool3d_with_indices_backward", _HALVES_3D, _cures_from(2, 13), _MEASURED,
        _returned_indices),
    Row("max_pool3d_with_indices_backward", _HALVES_3D, REFUSES, _MEASURED),
    Row("fractional_max_pool2d_backward", _HALVES_2D, REFUSES, _SEEN),
    Row("fractional_max_pool3d_backward", _HALVES_3D, REFUSES, _SEEN),

    # The backward of resampling and padding
    Row("upsample_linear1d_backward", _HALVES_1D, REFUSES, _SEEN, is_open=_feeds_three(2)),
    Row("upsample_bilinear2d_backward", _HALVES_2D, CURES, _MEASURED, is_open=_feeds_three(2)),
    Row("upsample_trilinear3d_backward", _HALVES_3D, _cures_from(2, 9), _SEEN,
        is_open=_feeds_three(2)),
    Row("upsample_bicubic2d_backward", _HALVES_2D, REFUSES, _MEASURED, is_open=_feeds_three(4)),
    Row("_upsample_bilinear2d_aa_backward", _HALVES_2D, REFUSES, _SEEN, is_open=_feeds_three(2)),
    Row("_upsample_bicubic2d_aa_backward", _HALVES_2D, REFUSES, _SEEN, is_open=_feeds_three(4)),
    Row("grid_sampler_2d_backward", _HALVES_2D, MISSES, _SEEN,
        _goes_to_cudnn, _input_needs_gradient),
    Row("grid_sampler_2d_backward", _HALVES_2D, REFUSES, _MEASURED, is_open=_input_needs_gradient),
    Row("grid_sampler_3d_backward", _HALVES_3D, REFUSES, _SEEN, is_open=_input_needs_gradient),
    Row("reflection_pad1d_backward", _HALVES_1D, REFUSES, _SEEN),
    Row("reflection_pad2d_backward", _HALVES_2D, _cures_from(2, 7), _MEASURED),
    Row("reflection_pad3d_backward", _HALVES_3D, REFUSES, _SEEN),
    Row("replication_pad1d_backward", _HALVES_1D, CURES, _SEEN),
    Row("replication_pad2d_backward", _HALVES_2D, CURES, _MEASURED),
    Row("replication_pad3d_backward", _HALVES_3D, CURES, _SEEN),

    # Losses and attention
    Row("nll_loss2d_forward", sums.image_loss, REFUSES, _MEASURED, lambda op: op["reduction"],
        lambda op: op["target"].dim() == 3 and sums.loss_blocks(op["target"]) > 2),
    Row("_ctc_loss_backward", sums.ctc, _cures_from(2, 16), _SEEN, is_open=_is_large_ctc),
    Row("_scaled_dot_product_flash_attention_for_cpu_backward", sums.attention, CURES_IF_STRICT,
        _MEASURED, is_open=_three_blocks_of_keys),
    Row("bmm", unfused.query_gradient, CURES_IF_STRICT, _SEEN, unfused.gives_query_gradient),

    # Kernels that cuDNN or cuSPARSE chooses
    Row("_?convolution", None, CURES, _MEASURED, lambda op: op["transposed"]),
    Row("convolution_backward", None, CURES, _SEEN),
    Row("bmm", None, CURES, _READ, _has_sparse_factor),
    Row("mm|addmm|_sparse_addmm", None, _cures_from(2, 16, or_else=MISSES), _MEASURED,
        _has_sparse_factor),
)
# fmt: on


@functools.cache
def rows_of(name: str) -> list[Row]:
    """Return the rows that may cover the calls of an op, such as "aten.index_add_"."""
    return [row for row in ROWS if re.fullmatch(rf"aten\.({row.ops})_?", name)]
