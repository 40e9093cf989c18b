"""Products of a sparse matrix and a dense one, which cuSPARSE sums in no fixed order."""

from typing import Any

import torch
from torch import Tensor

from gpuops.torch._enforce.tensors import finished, weighted_sums, widened


def is_sparse_by_dense(left: Tensor, right: Tensor) -> bool:
    """Return True for a valid product, of floats, in which exactly one factor is sparse."""
    matrices = [each for each in (left, right) if each.layout != torch.strided]
    if len(matrices) != 1 or matrices[0].dense_dim() or not left.dim() == right.dim() == 2:
        return False
    fits = (left.shape[1], left.dtype, left.device) == (right.shape[0], right.dtype, right.device)
    return fits and (left.is_floating_point() or left.is_complex())


def adds_sparse_by_dense(x: Tensor, left: Tensor, right: Tensor, **scales: Any) -> bool:
    return x.layout == torch.strided and x.dtype == left.dtype and is_sparse_by_dense(left, right)


def adds_sparse_by_vector(x: Tensor, matrix: Tensor, vector: Tensor, **scales: Any) -> bool:
    is_vector = vector.layout == torch.strided and vector.dim() == 1
    return is_vector and adds_sparse_by_dense(x, matrix, vector.unsqueeze(1))


def mm(left: Tensor, right: Tensor) -> Tensor:
    return finished(_product(left, right), left.dtype)


def addmm(x: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _added(x, _product(left, right), beta, alpha)


def addmv(x: Tensor, matrix: Tensor, vector: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _added(x, _product(matrix, vector.unsqueeze(1)).squeeze(1), beta, alpha)


def _added(x: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    x = x.expand(product.shape)
    if alpha != 1:
        product.mul_(alpha)
    if beta != 0:  # or else a NaN in `x` is ignored
        product.add_(x, alpha=beta)
    return finished(product, x.dtype)


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.layout == torch.strided:
        return _product(right.t(), left.t()).t()
    columns, starts, values = _by_rows(left)
    values, dense = widened(values), widened(right).resolve_conj().contiguous()
    if not (values.numel() and dense.numel()):
        return dense.new_zeros(len(left), dense.shape[1])
    if not dense.is_complex():
        return weighted_sums(dense, columns, starts, values)
    pairs = torch.view_as_real(dense).flatten(1)
    real, imaginary = (
        weighted_sums(pairs, columns, starts, part.resolve_neg().contiguous()).view(dense.dtype)
        for part in (values.real, values.imag)
    )
    return real.add_(imaginary, alpha=1j)


def _by_rows(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the columns, row starts and values of a matrix in CSR form. Entries may repeat."""
    if matrix.layout == torch.sparse_csr:
        return matrix.col_indices(), matrix.crow_indices(), matrix.values().contiguous()
    is_sorted = False
    if matrix.layout == torch.sparse_csc:
        pairs = torch._convert_indices_from_csr_to_coo(matrix.ccol_indices(), matrix.row_indices())
        (columns, rows), values = pairs, matrix.values()
    else:
        matrix = matrix.to_sparse_coo()
        (rows, columns), values = matrix._indices(), matrix._values()
        is_sorted = matrix.is_coalesced()
    if not is_sorted:
        rows, order = rows.sort(stable=True)
        columns, values = columns.index_select(0, order), values.index_select(0, order)
    starts = torch._convert_indices_from_coo_to_csr(rows, len(matrix))
    return columns.contiguous(), starts, values.contiguous()
