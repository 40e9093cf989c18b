"""pandas' frames, series, indexes and arrays."""

from collections.abc import Callable, Iterator
from typing import Any

from pytest_gpudet._libraries.adapter import Library, Parts
from pytest_gpudet._patching.attributes import Undo


class Pandas(Library):
    needs = ("DataFrame", "Series", "api")

    def unpack(self, value: Any) -> Parts | None:
        pandas = self.module
        kinds = pandas.DataFrame, pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray
        return Parts(self._parts(value)) if isinstance(value, kinds) else None

    def keep(self, value: Any) -> Undo | None:
        if not isinstance(value, self.module.DataFrame | self.module.Series):
            return None
        copy = value.copy()

        def restore() -> None:
            if not value.equals(copy):  # a copy would share no memory with the test's other values
                value.__setstate__(copy.copy().__getstate__())

        return restore

    def checks(self) -> Iterator[Callable[..., object]]:
        for kind in ("frame", "series", "index", "extension_array"):
            yield getattr(self.module.testing, f"assert_{kind}_equal")

    def _parts(self, value: Any) -> Iterator[tuple[str, object]]:
        import numpy as np

        pandas = self.module
        if isinstance(value, pandas.DataFrame):
            yield from ((".columns", value.columns), (".index", value.index))
            for number, name in enumerate(value.columns):
                label = f"[{name!r}]" if isinstance(name, str) else f".iloc[:, {number}]"
                yield label, value.iloc[:, number].array
        elif isinstance(value, pandas.Series):
            yield from ((".index", value.index), ("", value.array))
        elif isinstance(value, pandas.MultiIndex):
            yield "", [value.get_level_values(level) for level in range(value.nlevels)]
        else:
            dtype = getattr(value.dtype, "numpy_dtype", value.dtype)
            missing = np.asarray(value.isna())
            if str(dtype) == "object" and not all(map(_is_told_by_its_text, value)):
                yield "", [str(x) if _is_told_by_its_text(x) else x for x in value]
            elif not isinstance(dtype, np.dtype) or dtype.kind in "OUT":  # text, categories, zones
                yield "", np.array([f"{type(each).__name__} {each}" for each in value], str)
            elif getattr(value.dtype, "na_value", None) is pandas.NA:
                yield from ((".isna", missing), ("", value.to_numpy(dtype, na_value=0)))
            else:
                yield "", np.asarray(value)


def _is_told_by_its_text(cell: object) -> bool:
    """Return True if `str` identifies the value. It rounds arrays, and shows objects' addresses."""
    holds_numbers = isinstance(cell, list | tuple | dict) or hasattr(cell, "__dlpack__")
    return not holds_numbers and type(cell).__repr__ is not object.__repr__
