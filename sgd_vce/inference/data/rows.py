"""A user's data as pieces of float64 rows, from arrays, tables or a stream of chunks."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any, NamedTuple

import jax
import numpy as np

from ...core import inputs
from ...core.arrays import PyTree
from . import tables
from .tables import DataPart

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
    return isinstance(data, tuple | Mapping) or hasattr(tables.wrapped(data), "shape")


def size(chunk: Any) -> int | None:
    """How many rows a chunk has, or None if it is malformed."""
    parts = chunk.values() if isinstance(chunk, Mapping) else chunk
    parts = parts if isinstance(chunk, tuple | Mapping) else [chunk]
    shapes = [np.shape(tables.wrapped(part)) for part in parts]
    return max((shape[0] for shape in shapes), default=0) if all(shapes) else None


def chunks_of(data: Any) -> Iterator[Any]:
    if in_memory(data):
        return iter([data])
    ambiguous = isinstance(data, list) and not all(
        isinstance(chunk, tuple) or tables.named_columns(chunk) is not None for chunk in data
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
    n, found = tables.common_length(parts), [DataPart.of(*named) for named in parts.items()]
    if len(found) != len(layout.parts) or not all(map(DataPart.matches, found, layout.parts)):
        raise ValueError(
            f"the data from row {before} on has {_spelled(found)}, but earlier rows have "
            f"{_spelled(layout.parts)}; give every chunk the same columns"
        )
    arrays = list(map(tables.arrays_of, parts.values(), layout.parts))
    order = None if seed is None else np.random.default_rng(seed).permutation(n)
    for first in range(0, n, _PIECE):
        last = min(first + _PIECE, n)
        index = np.arange(first, last) if order is None else order[first:last]
        taken = list(map(tables.taken, arrays, layout.parts, repeat(index), repeat(before)))
        if layout.keys is not None:
            yield OrderedDict(zip(layout.keys, taken, strict=True))  # JAX would sort a dict's keys.
        else:
            yield tuple(taken) if isinstance(chunk, tuple) else taken[0]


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
        columns = tables.named_columns(chunk) or {}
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
    return {name: tables.indexable(name, part) for name, part in named.items()}


def _spelled(parts: Iterable[DataPart]) -> str:
    return " and ".join(
        f"the columns {list(part.columns)}" if part.columns else f"rows of shape {part.shape}"
        for part in parts
    )
