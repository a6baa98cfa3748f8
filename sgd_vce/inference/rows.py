"""TODO"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from numbers import Number
from typing import Any, NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from narwhals.dependencies import get_pyarrow

from ..core import inputs
from ..core.arrays import PyTree


class FitError(ValueError):
    """The data or the run does not support an estimate."""


# SECTION: One part of a user's data, from pandas, polars, Arrow or NumPy, as arrays of numbers.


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


# SECTION: A user's data as pieces of float64 rows, from arrays, tables or a stream of chunks.

_PIECE = 2**13


class Layout(NamedTuple):
    """What all chunks share. Of a table whose rows are dicts, only the `keys` are read."""

    keys: tuple[Any, ...] | None
    parts: tuple[DataPart, ...]

    @classmethod
    def of(cls, chunk: Any, keys: tuple[Any, ...] | None) -> "Layout":
        """Tables that have the same columns are all read in the order of the first."""
        parts: list[DataPart] = []
        for name, part in _parts(chunk, keys).items():
            own = DataPart.of(name, part)
            like = next((x for x in parts if x.is_table and x.matches(own)), own)
            parts.append(own._replace(columns=like.columns))
        return cls(keys, tuple(parts))

    def labels(self) -> list[str]:
        return [label for part in self.parts for label in part.labels()]

    def columns(self) -> list[str]:
        """Names for the entries of the first part."""
        first = self.parts[0]
        unnamed = (f"x{j}" for j in range(np.prod(first.shape, dtype=int)))
        return [str(column) for column in first.columns or unnamed]


def in_memory(data: Any) -> bool:
    return isinstance(data, tuple | Mapping) or hasattr(wrapped(data), "shape")


def size(chunk: Any) -> int | None:
    """How many rows a chunk has, or None if it is malformed."""
    parts = chunk.values() if isinstance(chunk, Mapping) else chunk
    parts = parts if isinstance(chunk, tuple | Mapping) else [chunk]
    shapes = [np.shape(wrapped(part)) for part in parts]
    return max((shape[0] for shape in shapes), default=0) if all(shapes) else None


def chunks_of(data: Any) -> Iterator[Any]:
    if in_memory(data):
        return iter([data])
    ambiguous = isinstance(data, list) and not all(
        isinstance(chunk, tuple) or named_columns(chunk) is not None for chunk in data
    )
    if ambiguous or isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise ValueError(
            f"data is {inputs.brief(data)}; give an array, a DataFrame, a tuple such as (X, y), "
            "or an iterator of chunks"
        )
    return iter(data)


def pieces(chunk: Any, layout: Layout, seed: int | None, before: int = 0) -> Iterator[PyTree]:
    """A chunk's rows in pieces of bounded size, shuffled if there is a seed."""
    parts = _parts(chunk, layout.keys)
    n, found = common_length(parts), [DataPart.of(*named) for named in parts.items()]
    if len(found) != len(layout.parts) or not all(map(DataPart.matches, found, layout.parts)):
        raise ValueError(
            f"the data from row {before} on has {_spelled(found)}, but earlier rows have "
            f"{_spelled(layout.parts)}; give every chunk the same columns"
        )
    arrays = list(map(arrays_of, parts.values(), layout.parts))
    order = None if seed is None else np.random.default_rng(seed).permutation(n)
    for first in range(0, n, _PIECE):
        last = min(first + _PIECE, n)
        index = np.arange(first, last) if order is None else order[first:last]
        parts = list(map(taken, arrays, layout.parts, repeat(index), repeat(before)))
        if layout.keys is not None:
            yield OrderedDict(zip(layout.keys, parts, strict=True))  # JAX would sort a dict's keys.
        else:
            yield tuple(parts) if isinstance(chunk, tuple) else parts[0]


def length(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def sliced(rows: PyTree, start: int | None, stop: int | None = None) -> PyTree:
    return chosen(rows, slice(start, stop))


def chosen(rows: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda part: part[index], rows)


def joined(first: PyTree, *rest: PyTree) -> PyTree:
    return jax.tree.map(lambda *parts: np.concatenate(parts), first, *rest) if rest else first


def as_columns(rows: PyTree) -> np.ndarray:
    """A row of this array for each of the layout's labels. NumPy is slow along a short axis."""
    parts = [part.reshape(len(part), -1).T for part in jax.tree.leaves(rows)]
    return np.concatenate(parts, out=np.empty((sum(map(len, parts)), length(rows))))


def regrouped(pieces: Iterable[PyTree], lengths: Iterator[int]) -> Iterator[PyTree]:
    """The same rows in groups of these lengths. The last group may be shorter."""
    held: list[PyTree] = []
    lacking = next(lengths)
    for piece in pieces:
        first, n = 0, length(piece)
        while first + lacking <= n:
            yield joined(*held, sliced(piece, first, first + lacking))
            held, first, lacking = [], first + lacking, next(lengths)
        if first < n:
            held.append(sliced(piece, first))
            lacking -= n - first
    if held:
        yield joined(*held)


def padded(rows: PyTree, size: int) -> PyTree:
    """With the last row repeated, as a compiled program takes blocks of one size."""
    if length(rows) == size:
        return rows
    index = np.arange(size)
    return jax.tree.map(lambda part: part.take(index, axis=0, mode="clip"), rows)


def blocks(pieces: Iterable[PyTree], size: int) -> Iterator[tuple[PyTree, int]]:
    """Blocks of one size, and how many of their rows are not padding."""
    return ((padded(group, size), length(group)) for group in regrouped(pieces, repeat(size)))


def _parts(chunk: Any, keys: tuple[Any, ...] | None) -> dict[str, Any]:
    if keys is not None:
        columns = named_columns(chunk) or {}
        for key in keys:
            if key not in columns:
                raise ValueError(f"data has no column {key!r}; give every chunk the same columns")
        named = {f"column {key!r}": columns[key] for key in keys}
    elif isinstance(chunk, tuple):
        named = {f"data[{i}]": part for i, part in enumerate(chunk)}
    else:
        named = {"data": chunk}
    if not named:
        raise ValueError("the model has no data to read; give it at least one column")
    return {name: indexable(name, part) for name, part in named.items()}


def _spelled(parts: Iterable[DataPart]) -> str:
    return " and ".join(
        f"the columns {list(part.columns)}" if part.columns else f"rows of shape {part.shape}"
        for part in parts
    )
