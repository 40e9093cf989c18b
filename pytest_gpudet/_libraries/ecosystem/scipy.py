"""Sparse arrays, SciPy's and CuPy's."""

from typing import Any

from pytest_gpudet._libraries.adapter import Library, Parts


class Sparse(Library):
    """A value is the matrix, and not the order in which its entries happen to be stored."""

    needs = ("issparse", "csr_matrix")

    def unpack(self, value: Any) -> Parts | None:
        if not self.module.issparse(value) or isinstance(value, dict):  # DOK is a mapping already
            return None
        entries = self._on_host(value).tocoo(copy=True)
        entries.sum_duplicates()  # which sorts them too
        indices = getattr(entries, "coords", None) or (entries.row, entries.col)
        parts = [(".indices", [each.astype("int64") for each in indices]), (".data", entries.data)]
        return Parts([(".shape", value.shape), *parts])

    def _on_host(self, value: Any) -> Any:
        return value


class CuPySparse(Sparse):
    def _on_host(self, value: Any) -> Any:
        """Copy to the host first, since summing duplicates on a GPU is not deterministic."""
        from pytest_gpudet._libraries.cuda.graphs import require_no_capture

        require_no_capture()
        value.data.device.synchronize()
        return value.get()
