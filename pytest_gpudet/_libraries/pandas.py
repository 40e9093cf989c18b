"""pandas' frames, series, indexes and arrays."""

from collections.abc import Iterator
from typing import Any

from pytest_gpudet._libraries.adapter import Library, Parts


class Pandas(Library):
    needs = ("DataFrame", "Series", "api")

    def unpack(self, value: Any) -> Parts | None:
        pandas = self.module
        kinds = pandas.DataFrame, pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray
        return Parts(self._parts(value), is_new_kind=True) if isinstance(value, kinds) else None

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
            if not isinstance(dtype, np.dtype) or dtype.kind in "OUT":  # text, categories, zones
                yield "", np.array([f"{type(each).__name__} {each}" for each in value], str)
            elif getattr(value.dtype, "na_value", None) is pandas.NA:
                yield from ((".isna", missing), ("", value.to_numpy(dtype, na_value=0)))
            else:
                yield "", np.asarray(value)
