"""A model meets its data: the shape of a row, and the start and the names of θ."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from ...core import inputs
from ...core.arrays import PyTree
from ...core.identity import renewed, traces_of
from ...model.data.plug_in import PlugInModel, pinned_for
from . import probes, rows, tables
from .failure import FitError
from .repeats import Seen
from .rows import Layout


class Source(NamedTuple):
    model: PlugInModel
    layout: Layout
    theta1: np.ndarray
    names: list[str]
    indexes: bool  # whether the model takes an index from a row
    row: PyTree  # an example

    def check_unchanged(self) -> None:
        """Float64 must be on."""
        now = pinned_for(renewed(self.model), self.theta1, self.row)
        if [x.digest for x in traces_of(now)] != [x.digest for x in traces_of(self.model)]:
            raise ValueError("a variable that the model reads has changed; restore it, or fit anew")

    def pieces(self, chunks: Iterable[Any], seed: int | None, seen: Seen) -> Iterator[PyTree]:
        """The checked rows. A seed shuffles each chunk, and `seen` takes note of it."""
        for chunk in chunks:
            if rows.size(chunk) == 0:
                continue
            for piece in seen.noting(partial(rows.pieces, chunk, self.layout, seed, seen.rows)):
                self.model.check(piece)
                if self.indexes:
                    probes.check_indexes(self.model, self.theta1, piece)
                yield piece


def opened(
    model: PlugInModel, data: Any, theta1: Any, seed: int | None
) -> tuple[Source, Iterator[PyTree]]:
    """The checked source, and its rows. Float64 must be on."""
    source, chunks = examined(model, data, theta1)
    return source, source.pieces(chunks, seed, Seen())


def examined(model: PlugInModel, data: Any, theta1: Any) -> tuple[Source, Iterator[Any]]:
    """The checked source, and the data's chunks. Float64 must be on."""
    if not isinstance(model, PlugInModel):
        raise ValueError(f"model is {inputs.brief(model)}; give a PlugInModel")
    model, (given, names) = renewed(model), _start(theta1)
    chunks = rows.chunks_of(data)
    first = next((chunk for chunk in chunks if rows.size(chunk) != 0), None)
    if first is None:
        raise FitError("too few rows: data has none; an iterator can be read only once")
    keys = None
    if (columns := tables.named_columns(first)) is not None:
        model.check(first)
        keys = probes.columns_read(model, columns, _sized(given, None))
    layout = Layout.of(first, keys)
    piece = next(rows.pieces(first, layout, None))
    model.check(piece)

    decided = model.coefficients(layout.columns())
    start = _sized(given, decided)
    row = jax.tree.map(lambda part: part[0].copy(), piece)
    model = pinned_for(model, start, row)
    indexes = probes.takes_indexes(model, start, piece)
    like_theta = len(start) > 1 and getattr(first, "shape", None) == start.shape
    if like_theta and not rows.in_memory(data):
        raise ValueError("data yields single rows; make it yield chunks, such as row[None]")
    names = _names(names, decided, model, layout, row, len(start))
    return Source(model, layout, start, names, indexes, row), chain([first], chunks)


def _names(
    given: list[str] | None,
    decided: list[str] | None,
    model: PlugInModel,
    layout: Layout,
    row: PyTree,
    p: int,
) -> list[str]:
    """From θ_1, or else the model, or else a first table whose columns pair with θ's entries."""
    first = layout.parts[0]
    if not decided and first.is_table and first.shape == (p,):
        decided = layout.columns() if probes.pairs_with_columns(model, row) else None
    if given and decided and given != decided and set(given) == set(decided):
        raise ValueError(f"theta1 has the order {given}, but the data has {decided}; reorder it")
    return given or decided or [f"theta[{j}]" for j in range(p)]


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
