"""A user's data as pieces of float64 rows, and the ways to cut and join such pieces.

This is the lower half of `fit`'s source, and knows nothing of the model. The data may be NumPy
arrays, tables from pandas, polars or Arrow, or a stream of chunks of those.
"""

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

_MOST_PIECE_ROWS = 2**13


class FitError(ValueError):
    """The data or the run does not support an estimate."""


class _Part(NamedTuple):
    """A description of one array of the data, such as the X of (X, y)."""

    name: str  # for messages
    shape: tuple[int, ...]  # of one row
    columns: tuple | None

    @classmethod
    def from_data(cls, name: str, part: Any) -> "_Part":
        if isinstance(part, nw.DataFrame):
            return cls(name, part.shape[1:], tuple(part.columns))
        if isinstance(part, nw.Series) and part.name not in (None, ""):
            return cls(name, (), (part.name,))
        return cls(name, part.shape[1:], None)

    @property
    def is_table(self) -> bool:
        return self.columns is not None and bool(self.shape)

    @property
    def column_set(self) -> set | None:
        """A table's columns, in no order. The name of a Series does not count."""
        return set(self.columns or ()) if self.is_table else None

    def is_like(self, other: "_Part") -> bool:
        return self.shape == other.shape and self.column_set == other.column_set

    @property
    def labels(self) -> list[str]:
        """What a message calls each number in a row."""
        if self.columns is not None:
            return [f"column {column!r}" for column in self.columns]
        if not self.shape:
            return [self.name]
        return [f"column {j} of {self.name}" for j in range(np.prod(self.shape))]


class Layout(NamedTuple):
    """The form that all the chunks of one data set share."""

    keys: tuple | None  # the columns that are read, where a row is a dict
    parts: tuple[_Part, ...]

    @classmethod
    def from_chunk(cls, chunk: Any, keys: tuple | None) -> "Layout":
        parts: list[_Part] = []
        for name, data in _split_into_parts(chunk, keys).items():
            part = _Part.from_data(name, data)
            # Tables that have the same columns are all read in the order of the first.
            first = next((x for x in parts if x.is_table and x.is_like(part)), part)
            parts.append(part._replace(columns=first.columns))
        return cls(keys, tuple(parts))

    @property
    def labels(self) -> list[str]:
        return [label for part in self.parts for label in part.labels]

    @property
    def first_columns(self) -> list[str]:
        """Names for the entries of the first part."""
        first = self.parts[0]
        unnamed = (f"x{j}" for j in range(np.prod(first.shape, dtype=int)))
        return list(map(str, first.columns or unnamed))


class Slab(NamedTuple):
    """Rows that are padded to a fixed size, so that no number of rows compiles a program again."""

    rows: PyTree
    n: int  # how many of them are not padding


# From a user's data to pieces


def is_in_memory(data: Any) -> bool:
    """Whether the data is one chunk, and not a stream of them."""
    return isinstance(data, tuple | Mapping) or hasattr(wrap_table(data), "shape")


def count_rows(chunk: Any) -> int | None:
    """Return how many rows a chunk has, or None if it is malformed."""
    if isinstance(chunk, Mapping):
        chunk = tuple(chunk.values())
    parts = chunk if isinstance(chunk, tuple) else [chunk]
    shapes = [np.shape(wrap_table(part)) for part in parts]
    if not all(shapes):
        return None
    return max((shape[0] for shape in shapes), default=0)


def iterate_chunks(data: Any) -> Iterator:
    if is_in_memory(data):
        return iter([data])
    # A list of arrays could be rows, columns or chunks.
    is_ambiguous = isinstance(data, list) and not all(
        isinstance(chunk, tuple) or get_columns(chunk) is not None for chunk in data
    )
    if is_ambiguous or isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise ValueError(
            f"data is {inputs.abridge(data)}; give an array, a DataFrame, a tuple such as (X, y), "
            "or an iterator of chunks"
        )
    return iter(data)


def read_pieces(chunk: Any, layout: Layout, seed: int | None, before: int = 0) -> Iterator[PyTree]:
    """Yield a chunk's rows in pieces of bounded size, shuffled if there is a seed.

    `before` rows came in earlier chunks. It serves to number a row in a message.
    """
    data = _split_into_parts(chunk, layout.keys)
    n = _find_common_length(data)
    parts = list(map(_Part.from_data, data, data.values()))
    if len(parts) != len(layout.parts) or not all(map(_Part.is_like, parts, layout.parts)):
        raise ValueError(
            f"the data from row {before} on has {_describe(parts)}, but earlier rows have "
            f"{_describe(layout.parts)}; give every chunk the same columns"
        )
    arrays = list(map(_list_arrays, data.values(), layout.parts))
    order = None if seed is None else np.random.default_rng(seed).permutation(n)
    for first in range(0, n, _MOST_PIECE_ROWS):
        last = min(first + _MOST_PIECE_ROWS, n)
        index = np.arange(first, last) if order is None else order[first:last]
        values = tuple(map(_copy_rows, arrays, layout.parts, repeat(index), repeat(before)))
        if layout.keys is not None:
            # JAX would sort the keys of a plain dict.
            yield OrderedDict(zip(layout.keys, values, strict=True))
        else:
            yield values if isinstance(chunk, tuple) else values[0]


def wrap_table(data: Any) -> Any:
    """Return a table or a column of any library in narwhals' form, and anything else as it is."""
    if isinstance(data, np.ndarray | tuple | Mapping):
        return data
    arrow = get_pyarrow()  # None, unless the user has imported it
    if isinstance(data, pd.Index | pd.api.extensions.ExtensionArray):
        data = pd.Series(data)
    elif arrow and isinstance(data, arrow.Array):
        data = arrow.chunked_array([data])
    elif arrow and isinstance(data, arrow.RecordBatch):
        data = arrow.table(data)
    return nw.from_native(data, eager_only=True, allow_series=True, pass_through=True)


def get_columns(chunk: Any) -> Mapping | None:
    """Return the columns of a table or a dict by name, or None for other data."""
    chunk = wrap_table(chunk)
    if isinstance(chunk, nw.DataFrame):
        return {name: chunk.get_column(name) for name in chunk.columns}
    return chunk if isinstance(chunk, Mapping) else None


def _split_into_parts(chunk: Any, keys: tuple | None) -> dict[str, Any]:
    """Return a chunk's arrays and tables, under the names that messages give them."""
    if keys is not None:
        columns = get_columns(chunk) or {}
        for key in keys:
            if key not in columns:
                raise ValueError(f"data has no column {key!r}; give every chunk the same columns")
        parts = {f"column {key!r}": columns[key] for key in keys}
    elif isinstance(chunk, tuple):
        parts = {f"data[{i}]": part for i, part in enumerate(chunk)}
    else:
        parts = {"data": chunk}
    if not parts:
        raise ValueError("the model has no data to read; give it at least one column")
    return {name: _as_indexable(name, part) for name, part in parts.items()}


def _as_indexable(name: str, part: Any) -> Any:
    part = wrap_table(part)
    if isinstance(part, nw.DataFrame | nw.Series | np.ma.MaskedArray):
        return part
    part = np.asarray(part)
    if part.ndim == 0:
        raise ValueError(f"{name} is {inputs.abridge(part)}; give an array with one entry a row")
    return part


def _find_common_length(parts: dict[str, Any]) -> int:
    """Return the parts' number of rows, and raise unless their rows line up."""
    first = next(iter(parts))
    n = len(parts[first])
    for name, part in parts.items():
        if len(part) != n:
            raise ValueError(f"{name} has {len(part)} rows and {first} has {n}; make them agree")
    tables = (part for part in parts.values() if isinstance(part, nw.DataFrame | nw.Series))
    indexes = [index for index in map(nw.maybe_get_index, tables) if index is not None]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise ValueError("the parts of the data have different pandas indexes; align their rows")
    return n


def _describe(parts: Iterable[_Part]) -> str:
    return " and ".join(
        f"the columns {list(part.columns)}" if part.columns else f"rows of shape {part.shape}"
        for part in parts
    )


def _list_arrays(data: Any, part: _Part) -> list[np.ndarray]:
    """Return a table's columns in the layout's order, or else one array. Most are not copied."""
    if isinstance(data, nw.DataFrame):
        columns = map(data.get_column, part.columns or ())
        return list(map(_read_column, columns, part.labels))
    if isinstance(data, nw.Series):
        return [_read_column(data, part.labels[0])]
    return [_as_numbers(data, part.name)]


def _copy_rows(
    arrays: Sequence[np.ndarray], part: _Part, index: np.ndarray, before: int
) -> np.ndarray:
    """Return a float64 copy of some rows of one part, and raise if a value is not finite."""
    # `take` is the faster, but it would first copy all of an array that is not contiguous.
    chosen = [x.take(index, axis=0) if x.flags.c_contiguous else x[index] for x in arrays]
    values = np.stack(chosen, axis=1) if part.is_table else chosen[0]
    values = np.ascontiguousarray(values, float)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values.reshape(len(index), -1)))[0]
        raise ValueError(
            f"{part.labels[column]} has a missing or infinite value in row "
            f"{before + index[row]}, counting from 0; drop such rows, or fill them in"
        )
    return values


def _read_column(column: nw.Series, label: str) -> np.ndarray:
    if column.dtype.is_temporal():
        raise _make_dates_error(label)
    if column.dtype in (nw.Categorical, nw.Enum):
        raise ValueError(
            f"{label} is categorical; encode it in columns of 0 and 1, or cast it to numbers"
        )
    if column.dtype.is_nested():
        raise ValueError(f"{label} holds lists or records; give each number its own column")
    return _as_numbers(column.to_numpy(), label)


def _as_numbers(array: np.ndarray, label: str) -> np.ndarray:
    """Return an array of real numbers, with NaN for a missing value."""
    if array.dtype.kind in "mM":
        raise _make_dates_error(label)
    if array.dtype.kind not in "biuf":  # Python objects, text or complex numbers
        missing = pd.isna(array)
        for value in array[~missing]:
            is_real = not np.iscomplexobj(value) and isinstance(value, Number | np.bool)
            # NumPy counts a duration as an integer.
            if not is_real or isinstance(value, np.timedelta64):
                raise ValueError(
                    f"{label} holds {inputs.abridge(value)}, which is not a number; "
                    "encode it in numbers, or leave it out"
                )
        array = array.copy()
        array[missing] = np.nan
        array = array.astype(float)
    return np.ma.filled(array.astype(float), np.nan) if np.ma.isMaskedArray(array) else array


def _make_dates_error(label: str) -> ValueError:
    return ValueError(f"{label} holds dates or times; convert them to a unit, such as days")


# Cutting and joining pieces


def length(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def cut(rows: PyTree, start: int, stop: int | None = None) -> PyTree:
    return select(rows, slice(start, stop))


def select(rows: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda part: part[index], rows)


def join(first: PyTree, *rest: PyTree) -> PyTree:
    if not rest:
        return first
    return jax.tree.map(lambda *parts: np.concatenate(parts), first, *rest)


def as_columns(rows: PyTree) -> np.ndarray:
    """Return a new matrix, with a row for each of the layout's labels."""
    # The data's rows go last, and lie side by side in memory, as NumPy is slow along a short axis.
    parts = [part.reshape(len(part), -1).T for part in jax.tree.leaves(rows)]
    width = sum(map(len, parts))
    return np.concatenate(parts, out=np.empty((width, length(rows))))


def regroup(pieces: Iterable[PyTree], lengths: Iterator[int]) -> Iterator[PyTree]:
    """Yield the same rows in pieces of these lengths. The last piece may be shorter."""
    waiting: list[PyTree] = []
    lacking = next(lengths)
    for piece in pieces:
        first = 0
        n = length(piece)
        while first + lacking <= n:
            yield join(*waiting, cut(piece, first, first + lacking))
            waiting = []
            first += lacking
            lacking = next(lengths)
        if first < n:
            waiting.append(cut(piece, first))
            lacking -= n - first
    if waiting:
        yield join(*waiting)


def pad(rows: PyTree, size: int) -> Slab:
    """Return the rows as a slab of this size, in which the last row is repeated."""
    n = length(rows)
    if n != size:
        rows = jax.tree.map(lambda part: part.take(np.arange(size), axis=0, mode="clip"), rows)
    return Slab(rows, n)


def cut_slabs(pieces: Iterable[PyTree], size: int) -> Iterator[Slab]:
    return (pad(group, size) for group in regroup(pieces, repeat(size)))
