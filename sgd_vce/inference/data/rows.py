"""A user's data as pieces of float64 rows, from arrays, tables or a stream of chunks."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from ...core import inputs
from ...core.arrays import PyTree
from .shuffle import shuffled

_PIECE = 2**14
_TABLES = pd.DataFrame, pd.Series


class Part(NamedTuple):
    """One array of the data: its name in messages, the shape of a row of it, and its columns."""

    name: str
    shape: tuple[int, ...]
    columns: tuple[Any, ...] | None

    def labels(self) -> list[str]:
        if self.columns is not None:
            return [f"column {column!r}" for column in self.columns]
        if not self.shape:
            return [self.name]
        return [f"column {j} of {self.name}" for j in range(np.prod(self.shape))]


class Layout(NamedTuple):
    """What all chunks share. Of a table whose rows are dicts, only the `keys` are read."""

    keys: tuple[Any, ...] | None
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, chunk: Any, keys: tuple[Any, ...] | None) -> "Layout":
        named = _parts(chunk, keys)
        return cls(keys, tuple(_described(name, part) for name, part in named.items()))

    def labels(self) -> list[str]:
        return [label for part in self.parts for label in part.labels()]

    def columns(self) -> list[str]:
        """Names for the entries of the first part."""
        first = self.parts[0]
        unnamed = (f"x{j}" for j in range(np.prod(first.shape, dtype=int)))
        return [str(column) for column in first.columns or unnamed]


def has_named_columns(chunk: Any) -> bool:
    return isinstance(chunk, Mapping | pd.DataFrame)


def in_memory(data: Any) -> bool:
    return isinstance(data, tuple | Mapping) or hasattr(data, "shape")


def is_empty(chunk: Any) -> bool:
    parts = chunk.values() if isinstance(chunk, Mapping) else chunk
    parts = parts if isinstance(chunk, tuple | Mapping) else [chunk]
    return all(np.shape(part)[:1] == (0,) for part in parts)


def chunks_of(data: Any) -> Iterator[Any]:
    if in_memory(data):
        return iter([data])
    ambiguous = isinstance(data, list) and not all(
        isinstance(chunk, tuple) or has_named_columns(chunk) for chunk in data
    )
    if ambiguous or isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise ValueError(
            f"data is {inputs.brief(data)}; give an array, a DataFrame, a tuple such as (X, y), "
            "or an iterator of chunks"
        )
    return iter(data)


def pieces(chunks: Iterable[Any], layout: Layout, seed: int | None) -> Iterator[PyTree]:
    """The rows in pieces of bounded size. A seed shuffles each chunk."""
    before = 0
    for chunk in chunks:
        if is_empty(chunk):
            continue
        parts = _parts(chunk, layout.keys)
        n = _common_length(parts)
        if (found := Layout.of(chunk, layout.keys)) != layout:
            raise ValueError(
                f"the data from row {before} on has {_spelled(found)}, but earlier rows have "
                f"{_spelled(layout)}; give every chunk the same columns, in the same order"
            )
        for first in range(0, n, _PIECE):
            index = np.arange(first, min(first + _PIECE, n))
            index = index if seed is None else shuffled(index, n, seed)
            taken = [
                _numbers(*pair, index, before)
                for pair in zip(parts.values(), layout.parts, strict=True)
            ]
            yield _as_rows(chunk, layout.keys, taken)
        before += n


def length(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def sliced(rows: PyTree, start: int | None, stop: int | None = None) -> PyTree:
    return jax.tree.map(lambda part: part[start:stop], rows)


def joined(*rows: PyTree) -> PyTree:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *rows)


def as_table(rows: PyTree) -> np.ndarray:
    """All the numbers of a row side by side, in the order of the layout's labels."""
    return np.hstack([part.reshape(len(part), -1) for part in jax.tree.leaves(rows)])


def blocks(pieces: Iterable[PyTree], size: int) -> Iterator[tuple[PyTree, int]]:
    """Blocks of one size, for one compiled program, and how many of their rows are not padding."""
    held: list[PyTree] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        count += length(piece)
        if count >= size:
            rows, whole = joined(*held), count - count % size
            for first in range(0, whole, size):
                yield sliced(rows, first, first + size), size
            held, count = [sliced(rows, whole)], count - whole
    if count:
        padded = np.minimum(np.arange(size), count - 1)
        yield jax.tree.map(lambda part: part[padded], joined(*held)), count


def _parts(chunk: Any, keys: tuple[Any, ...] | None) -> dict[str, Any]:
    if keys is not None:
        for key in keys:
            if not has_named_columns(chunk) or key not in chunk:
                raise ValueError(f"data has no column {key!r}; give every chunk the same columns")
        named = {f"column {key!r}": chunk[key] for key in keys}
    elif isinstance(chunk, tuple):
        named = {f"data[{i}]": part for i, part in enumerate(chunk)}
    else:
        named = {"data": chunk}
    if not named:
        raise ValueError("the model has no data to read; give it at least one column")
    return {name: _indexable(name, part) for name, part in named.items()}


def _indexable(name: str, part: Any) -> Any:
    part = part if isinstance(part, (*_TABLES, np.ma.MaskedArray)) else np.asarray(part)
    if part.ndim == 0:
        raise ValueError(f"{name} is {inputs.brief(part)}; give an array with one entry a row")
    return part


def _described(name: str, part: Any) -> Part:
    if isinstance(part, pd.DataFrame):
        return Part(name, part.shape[1:], tuple(part.columns))
    named = isinstance(part, pd.Series) and part.name is not None
    return Part(name, part.shape[1:], (part.name,) if named else None)


def _spelled(layout: Layout) -> str:
    return " and ".join(
        f"the columns {list(part.columns)}" if part.columns else f"rows of shape {part.shape}"
        for part in layout.parts
    )


def _common_length(parts: dict[str, Any]) -> int:
    (first, n), *others = ((name, len(part)) for name, part in parts.items())
    for name, other in others:
        if other != n:
            raise ValueError(f"{name} has {other} rows and {first} has {n}; make them agree")
    indexes = [part.index for part in parts.values() if isinstance(part, _TABLES)]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise ValueError("the parts of the data have different pandas indexes; align their rows")
    return n


def _numbers(part: Any, described: Part, index: np.ndarray, before: int) -> np.ndarray:
    if isinstance(part, _TABLES):
        columns = [column for _, column in pd.DataFrame(part.iloc[index]).items()]
        for column, label in zip(columns, described.labels(), strict=True):
            _check_numeric(column.infer_objects(), label)
        values = np.stack([c.to_numpy(float, na_value=np.nan) for c in columns], axis=1)
        values = values.reshape(len(index), *described.shape)
    else:
        values = part.take(index, axis=0) if part.flags.c_contiguous else part[index]
        _check_numeric(pd.Series(values.ravel(), copy=False).infer_objects(), described.name)
        values = np.ma.filled(values.astype(float, copy=False), np.nan)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values.reshape(len(index), -1)))[0]
        raise ValueError(
            f"{described.labels()[column]} has a missing or infinite value in row "
            f"{before + index[row]}, counting from 0; drop such rows, or fill them in"
        )
    return values


def _check_numeric(column: pd.Series, label: str) -> None:
    if column.dtype.kind not in "biuf":
        for value in column.dropna():
            if not isinstance(value, int | float | np.bool | np.integer | np.floating):
                raise ValueError(
                    f"{label} holds {inputs.brief(value)}, which is not a number; "
                    "encode it in numbers, or leave it out"
                )


def _as_rows(chunk: Any, keys: tuple[Any, ...] | None, parts: list[np.ndarray]) -> PyTree:
    if keys is not None:
        return OrderedDict(zip(keys, parts, strict=True))  # JAX would sort a dict's keys.
    return tuple(parts) if isinstance(chunk, tuple) else parts[0]
