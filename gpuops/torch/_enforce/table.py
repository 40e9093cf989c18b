"""The ops that PyTorch's deterministic mode refuses or misses on CUDA, and what replaces each.

A replacement has the arguments of its ATen op. It is built from ops that have a fixed order on
CUDA, or that the mode gives one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from gpuops.torch._enforce import indexing, losses, padding, sampling, sparse, statistics, windows

_VERSION = torch.__version__  # which compares as a version, and not as text


def _always(*args: object, **kwargs: object) -> bool:
    return True


class Replacement(NamedTuple):
    ops: str  # the names of overloads. Their in-place and `out=` forms are replaced too
    function: Callable[..., Any]
    applies: Callable[..., object] = _always
    # If the function writes to its first argument: the format of the copy for the other forms.
    copy_format: Any = None


# fmt: off
DENSE = (
    # The backward pass of pooling
    Replacement("_adaptive_avg_pool2d_backward", windows.adaptive_avg_pool2d),
    Replacement("_adaptive_avg_pool3d_backward adaptive_avg_pool3d_backward.grad_input",
                windows.adaptive_avg_pool3d),
    Replacement("avg_pool3d_backward", windows.avg_pool3d),
    Replacement("adaptive_max_pool2d_backward", partial(indexing.max_pool, 2, True)),
    Replacement("adaptive_max_pool3d_backward", partial(indexing.max_pool, 3, False)),
    Replacement("fractional_max_pool2d_backward", partial(indexing.max_pool, 2, False)),
    Replacement("fractional_max_pool3d_backward", partial(indexing.max_pool, 3, False)),
    Replacement("max_pool3d_with_indices_backward", partial(indexing.max_pool, 3, True)),

    # The backward pass of resampling and padding. The mode cures some of these, but only through
    # torch.nn.functional, or only in some versions.
    Replacement("upsample_linear1d_backward upsample_bilinear2d_backward "
                "upsample_trilinear3d_backward", windows.linear),
    Replacement("upsample_bicubic2d_backward", windows.bicubic),
    Replacement("_upsample_bilinear2d_aa_backward", partial(windows.antialiased, 1)),
    Replacement("_upsample_bicubic2d_aa_backward", partial(windows.antialiased, 2)),
    Replacement("grid_sampler_2d_backward grid_sampler_3d_backward", sampling.grid_sample),
    Replacement("cudnn_grid_sampler_backward", sampling.cudnn_grid_sample),
    Replacement("reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward",
                padding.reflection),
    Replacement("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
                padding.replication),

    # Sums, products and writes at indices
    Replacement("put", indexing.put_, copy_format=torch.preserve_format),
    Replacement("index_reduce", indexing.index_reduce_, indexing.can_index_reduce,
                torch.contiguous_format),
    Replacement("scatter_reduce.two scatter.reduce", indexing.scatter_product_,
                indexing.is_scatter_product, torch.contiguous_format),
    Replacement("max_unpool2d max_unpool3d", indexing.max_unpool),
    Replacement("_embedding_bag_backward", indexing.embedding_bag, indexing.is_bag_of_maxima),
    Replacement("_embedding_bag_dense_backward", indexing.dense_embedding_bag,
                indexing.is_dense_bag_of_maxima),

    # Histograms, scans and order statistics
    Replacement("bincount", statistics.bincount, statistics.has_weights),
    Replacement("histc", statistics.histc, statistics.can_histc),
    Replacement("cumprod", partial(statistics.scan, torch.cumprod), statistics.is_flat_scan),
    Replacement("logcumsumexp _logcumsumexp", partial(statistics.scan, torch.logcumsumexp),
                statistics.is_flat_scan),
    Replacement("median.dim", statistics.median, statistics.can_take_median),
    Replacement("nanmedian.dim", statistics.nanmedian, statistics.can_take_median),
    # From 2.10, PyTorch's own kernel is deterministic.
    Replacement("kthvalue" if _VERSION < "2.10" else "",
                statistics.kthvalue, statistics.has_kth_value),

    # Losses
    Replacement("nll_loss2d_forward", losses.nll_loss2d, losses.is_reduced),
    Replacement("_ctc_loss_backward _ctc_loss_backward.Tensor", losses.ctc_loss),
)

SPARSE = (
    Replacement("mm", sparse.mm, sparse.is_sparse_by_dense),
    Replacement("addmm _sparse_addmm", sparse.addmm, sparse.adds_sparse_by_dense),
    Replacement("addmv", sparse.addmv, sparse.adds_sparse_by_vector),
)
# fmt: on

REFUSED = {
    "SparseCUDA": ["hspmm", "hspmm.out"] if _VERSION < "2.16" else [],
    "SparseCsrCUDA": ["bmm.out", "baddbmm.out"] if _VERSION < "2.16" else [],
}
"""These reach cuSPARSE's unordered product with no alert from the mode, and have no replacement."""
