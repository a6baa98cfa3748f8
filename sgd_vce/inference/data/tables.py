"""One part of a user's data, from pandas, polars, Arrow or NumPy, as arrays of numbers."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from narwhals.dependencies import get_pyarrow

from ...core import inputs


class DataPart(NamedTuple):
    """One array of the data: its name in messages, the shape of a row of it, and its columns."""

    name: str
    shape: tuple[int, ...]
    columns: tuple[Any, ...] | None

    @classmethod
    def of(cls, name: str, part: Any) -> "DataPart":
        if isinstance(part, nw.DataFrame):
            return cls(name, part.shape[1:], tuple(part.columns))
        if isinstance(part, nw.Series):
            return cls(name, (), None if part.name in (None, "") else (part.name,))
        return cls(name, part.shape[1:], None)

    @property
    def is_table(self) -> bool:
        return self.columns is not None and bool(self.shape)

    def matches(self, other: "DataPart") -> bool:
        """Tables match by their columns' names, in any order. The name of a Series is free."""
        mine, theirs = (set(x.columns or ()) if x.is_table else None for x in (self, other))
        return (self.shape, mine) == (other.shape, theirs)

    def labels(self) -> list[str]:
        if self.columns is not None:
            return [f"column {column!r}" for column in self.columns]
        if not self.shape:
            return [self.name]
        return [f"column {j} of {self.name}" for j in range(np.prod(self.shape))]


def wrapped(data: Any) -> Any:
    """A table or a column of any library in narwhals' form, and anything else as it is."""
    if isinstance(data, np.ndarray | tuple | Mapping):
        return data
    if isinstance(data, pd.Index | pd.api.extensions.ExtensionArray):
        data = pd.Series(data)
    elif (arrow := get_pyarrow()) and isinstance(data, arrow.RecordBatch | arrow.Array):
        data = arrow.chunked_array([data]) if isinstance(data, arrow.Array) else arrow.table(data)
    return nw.from_native(data, eager_only=True, allow_series=True, pass_through=True)


def named_columns(chunk: Any) -> Mapping | None:
    """The columns of a table or a dict, by name. Other data has none."""
    if isinstance(table := wrapped(chunk), nw.DataFrame):
        return {name: table.get_column(name) for name in table.columns}
    return chunk if isinstance(chunk, Mapping) else None


def indexable(name: str, part: Any) -> Any:
    if isinstance(part := wrapped(part), nw.DataFrame | nw.Series | np.ma.MaskedArray):
        return part
    if (array := np.asarray(part)).ndim == 0:
        raise ValueError(f"{name} is {inputs.brief(array)}; give an array with one entry a row")
    return array


def common_length(parts: dict[str, Any]) -> int:
    (first, n), *others = ((name, len(part)) for name, part in parts.items())
    for name, other in others:
        if other != n:
            raise ValueError(f"{name} has {other} rows and {first} has {n}; make them agree")
    tables = (part for part in parts.values() if isinstance(part, nw.DataFrame | nw.Series))
    indexes = [index for index in map(nw.maybe_get_index, tables) if index is not None]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise ValueError("the parts of the data have different pandas indexes; align their rows")
    return n


def arrays_of(part: Any, described: DataPart) -> list[np.ndarray]:
    """A table's columns in the described order, or else one array. Most are not copied."""
    if isinstance(part, nw.DataFrame):
        columns = map(part.get_column, described.columns or ())
        return list(map(_column, columns, described.labels()))
    if isinstance(part, nw.Series):
        return [_column(part, described.labels()[0])]
    return [_numbers(part, described.name)]


def taken(arrays: Sequence[np.ndarray], described: DataPart, index: np.ndarray, before: int) -> Any:
    """A float64 copy of some rows. `before` rows came in earlier chunks."""
    # `take` is the faster, but it would first copy all of an array that is not contiguous.
    chosen = [x.take(index, axis=0) if x.flags.c_contiguous else x[index] for x in arrays]
    values = np.stack(chosen, axis=1) if described.is_table else chosen[0]
    values = np.ascontiguousarray(values, float)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values.reshape(len(index), -1)))[0]
        raise ValueError(
            f"{described.labels()[column]} has a missing or infinite value in row "
            f"{before + index[row]}, counting from 0; drop such rows, or fill them in"
        )
    return values


def _column(column: nw.Series, label: str) -> np.ndarray:
    if column.dtype.is_temporal():
        raise _dates(label)
    if column.dtype in (nw.Categorical, nw.Enum):
        raise ValueError(
            f"{label} is categorical; encode it in columns of 0 and 1, or cast it to numbers"
        )
    if column.dtype.is_nested():
        raise ValueError(f"{label} holds lists or records; give each number its own column")
    return _numbers(column.to_numpy(), label)


def _numbers(array: np.ndarray, label: str) -> np.ndarray:
    """With NaN for a missing value."""
    if array.dtype.kind in "mM":
        raise _dates(label)
    if array.dtype.kind not in "biuf":
        missing = pd.isna(array)
        for value in array[~missing]:
            real = not np.iscomplexobj(value) and isinstance(value, Number | np.bool)
            if not real or isinstance(value, np.timedelta64):
                raise ValueError(
                    f"{label} holds {inputs.brief(value)}, which is not a number; "
                    "encode it in numbers, or leave it out"
                )
        array = array.copy()
        array[missing] = np.nan
        array = array.astype(float)
    return np.ma.filled(array.astype(float), np.nan) if np.ma.isMaskedArray(array) else array


def _dates(label: str) -> ValueError:
    return ValueError(f"{label} holds dates or times; convert them to a unit, such as days")
