"""A model meets its data: the shape of a row, and the start and the names of θ."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ..model import inputs
from ..model.arrays import PyTree
from . import rows
from .plug_in import PlugInModel
from .rows import Layout


class FitError(ValueError):
    """The data or the run does not support an estimate."""


class Source(NamedTuple):
    model: PlugInModel
    layout: Layout
    theta1: np.ndarray
    names: list[str]

    def pieces(self, chunks: Iterator[Any], seed: int | None) -> Iterator[PyTree]:
        for piece in rows.pieces(chunks, self.layout, seed):
            self.model.check(piece)
            yield piece


def opened(
    model: PlugInModel, data: Any, theta1: Any, seed: int | None
) -> tuple[Source, Iterator[PyTree]]:
    """The checked source, and its rows. Float64 must be on."""
    if not isinstance(model, PlugInModel):
        raise ValueError(f"model is {inputs.brief(model)}; give a PlugInModel")
    given, names = _start(theta1)
    chunks = rows.chunks_of(data)
    first = next((chunk for chunk in chunks if not rows.is_empty(chunk)), None)
    if first is None:
        raise FitError("too few rows: data has none; an iterator can be read only once")
    keys = None
    if rows.has_named_columns(first):
        model.check(first)
        keys = _columns_read(model, first, _sized(given, None))
    layout = Layout.of(first, keys)
    stream = Source(model, layout, given, []).pieces(chain([first], chunks), seed)
    piece = next(stream)

    decided = model.coefficients(layout.columns())
    start = _sized(given, decided)
    _check_size(model, start, jax.tree.map(lambda part: part[0], piece))
    table = layout.parts[0].columns is not None and len(layout.parts[0].shape) == 1
    if table and len(layout.columns()) == len(start):
        decided = decided or layout.columns()
    if names and table and set(names) == set(decided or ()) and names != decided:
        raise ValueError(f"theta1 has the order {names}, but the data has {decided}; reorder it")
    names = names or decided or [f"theta[{j}]" for j in range(len(start))]
    return Source(model, layout, start, names), chain([piece], stream)


def _start(theta1: Any) -> tuple[Any, list[str] | None]:
    if isinstance(theta1, Mapping | pd.Series):
        names, values = [str(name) for name, _ in theta1.items()], [x for _, x in theta1.items()]
        return inputs.numbers("theta1", values, 1), names
    return inputs.optional_vector("theta1", theta1), None


def _sized(theta1: np.ndarray | None, names: list[str] | None) -> np.ndarray:
    if names is None:
        if theta1 is None:
            raise ValueError("theta1 is missing; give a start, such as np.zeros(p), to size θ")
        return np.atleast_1d(theta1)
    if theta1 is not None and theta1.shape not in ((), (len(names),)):
        raise ValueError(
            f"theta1 has {theta1.size} entries, but the model has {len(names)}: "
            f"{inputs.brief(names)}; correct it or leave it out"
        )
    return np.zeros(len(names)) + (0 if theta1 is None else theta1)


def _evaluate(model: PlugInModel, theta: Any, row: PyTree) -> Any:
    return model.g(jnp.asarray(theta), model.phi(row, float), row)


def _check_size(model: PlugInModel, theta: np.ndarray, row: PyTree) -> None:
    """JAX would clamp an index past the end of θ or of a row. NumPy refuses it."""

    def with_numpy() -> None:
        function = model.gradient or model.loss
        assert function is not None
        function(theta, model.nuisance(model.phi(row, float), row), row)

    failure = inputs.failure(with_numpy)
    if isinstance(failure, IndexError) and "out of bounds" in str(failure):
        raise ValueError(
            f"the model reads past the end of θ, which has {len(theta)} entries, or of a row: "
            f"{failure}"
        ) from failure


class _NotedRow(Mapping):
    """A row of zeros that notes which columns are read."""

    def __init__(self, table: Any) -> None:
        self.table, self.read = table, set[Any]()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice | list) or key not in self.table:
            raise ValueError(
                f"the model reads row[{key!r}], but a row of this data is a dict with the keys "
                f"{inputs.brief(list(self))}; read one of them, or give the data as (X, y)"
            )
        self.read.add(key)
        return jnp.zeros(np.shape(self.table[key])[1:])

    def __contains__(self, key: object) -> bool:
        return key in self.table

    def __iter__(self) -> Iterator[Any]:
        return iter(self.table)

    def __len__(self) -> int:
        return len(self.table.keys())


def _columns_read(model: PlugInModel, table: Any, theta: np.ndarray) -> tuple[Any, ...]:
    """The others may hold text, gaps or a row number, and do no harm."""
    row = _NotedRow(table)
    jax.eval_shape(lambda: _evaluate(model, theta, row))
    return tuple(key for key in row if key in row.read)
