"""TODO"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import special

from ..core import inputs
from ..core.arrays import Array, PyTree
from ..core.functions import in_python, renewed, traces_of
from ..model.plug_in import PlugInModel, pinned_for
from . import rows
from . import rows as tables
from .rows import FitError, Layout

# SECTION: Trials of a user's model on a row: what it reads, and how it pairs that with θ.


class _NotedRow(Mapping):
    """A row of zeros that notes which columns are read."""

    def __init__(self, table: Mapping) -> None:
        self.table, self.read = table, set[Any]()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice | list) or key not in self.table:
            raise ValueError(
                f"the model reads row[{key!r}], but a row of this data is a dict with the keys "
                f"{inputs.brief(list(self))}; read one of them, or give the data as (X, y)"
            )
        self.read.add(key)
        return jnp.zeros(np.shape(tables.wrapped(self.table[key]))[1:])

    def __contains__(self, key: object) -> bool:
        return key in self.table

    def __iter__(self) -> Iterator[Any]:
        return iter(self.table)

    def __len__(self) -> int:
        return len(self.table)


def columns_read(model: PlugInModel, table: Mapping, theta: np.ndarray) -> tuple[Any, ...]:
    """The others may hold text, gaps or a row number, and do no harm."""
    row = _NotedRow(table)
    with _explained(theta, "a dict of numbers, by column"):
        jax.eval_shape(lambda: _gradient(model, theta, row))
    return tuple(key for key in row if key in row.read)


def takes_indexes(model: PlugInModel, theta: np.ndarray, piece: PyTree) -> bool:
    """Whether the model has indices to check on each row. JAX would clamp one that is too large."""
    row = jax.tree.map(lambda part: part[0], piece)

    def with_numpy() -> None:
        function = model.gradient or model.loss
        in_python(function, theta, model.nuisance(model.phi(row, float), row), row)

    failure = inputs.failure(with_numpy)
    if isinstance(failure, IndexError) and "out of bounds" in str(failure):
        raise ValueError(_past_the_end(theta, failure)) from failure
    with _explained(theta, f"of shape {jax.tree.map(np.shape, row)}"):
        return bool(
            jax.tree.leaves(_index_errors.eval_shape(model, theta, rows.sliced(piece, 0, 1)))
        )


def check_indexes(model: PlugInModel, theta: np.ndarray, piece: PyTree) -> None:
    for block, _ in rows.blocks([piece], 1024):
        errors = jax.device_get(_index_errors(model, theta, block))
        if message := errors.get():
            raise ValueError(_past_the_end(theta, message.splitlines()[0].partition(": ")[2]))


def pairs_with_columns(model: PlugInModel, row: PyTree) -> bool:
    """Whether column j of the first part, with the others at 0, moves entry j of g and no other."""
    gradients = np.asarray(_by_lone_column(model, row))
    moved = ~np.isclose(gradients[:-1], gradients[-1], rtol=1e-12, atol=0)
    return np.array_equal(moved, np.eye(len(moved)))


@jax.jit
def _by_lone_column(model: PlugInModel, row: PyTree) -> Array:
    (first, *rest), structure = jax.tree.flatten(row)
    theta, nu = np.linspace(0.137, 0.291, len(first)), model.phi(row, float)
    lone = np.eye(len(first) + 1, len(first))  # The last row is all 0.
    return jax.vmap(
        lambda x: model.g(jnp.asarray(theta), nu, jax.tree.unflatten(structure, [x, *rest]))
    )(lone)


def _past_the_end(theta: np.ndarray, detail: object) -> str:
    return f"the model reads past the end of θ, of {len(theta)} entries, or of an array: {detail}"


def _gradient(model: PlugInModel, theta: Array, row: PyTree) -> Array:
    return model.g(jnp.asarray(theta), model.phi(row, float), row)


@jax.jit
def _index_errors(model: PlugInModel, theta: Array, block: PyTree) -> PyTree:
    from jax.experimental import checkify

    checked = checkify.checkify(lambda row: _gradient(model, theta, row), checkify.index_checks)
    return jax.vmap(checked)(block)[0]


@contextmanager
def _explained(theta: np.ndarray, row: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, IndexError) as error:
        raise ValueError(
            f"the model fails on (theta, nuisance, row): {str(error).splitlines()[0]}; theta has "
            f"{len(theta)} entries, and a row is {row}, all floats, so an index needs .astype(int)"
        ) from error


# SECTION: Chunks that come again, as in a second epoch. They would shrink an interval for nothing.

_LOG_CHANCE = np.log(1e-10)
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Seen:
    """A digest of each chunk so far, which does not depend on the order of its rows."""

    def __init__(self) -> None:
        self.digests: set[int] = set()
        self.rows = 0
        self.log_chance = 0.0  # that independent rows would repeat as the latest chunks have

    def copy(self) -> "Seen":
        duplicate = Seen()
        vars(duplicate).update(vars(self), digests=set(self.digests))
        return duplicate

    def noting(self, read: Callable[[], Iterable[PyTree]]) -> Iterator[PyTree]:
        """The pieces of one chunk. Raises `FitError` after the last, if the chunk is not new."""
        digest, before = 0, self.rows
        for piece in read():
            digest = (digest + int(_hashes(piece).sum())) % 2**64
            self.rows += rows.length(piece)
            yield piece
        if digest not in self.digests:
            self.digests.add(digest)
            self.log_chance = 0.0
            return
        # Small chunks repeat by chance, but not many of them in a row.
        self.log_chance += min(_log_probability(read()) + np.log(len(self.digests)), 0)
        if self.log_chance + np.log(len(self.digests)) < _LOG_CHANCE:
            raise FitError(
                f"rows {before} to {self.rows - 1} repeat an earlier chunk; give each row once, "
                "as a second update or epoch with the same rows adds no information"
            )


def _log_probability(pieces: Iterable[PyTree]) -> float:
    """Of drawing just these rows, in any order, from the population that makes it likeliest."""
    counts = np.unique(np.concatenate(list(map(_hashes, pieces))), return_counts=True)[1]
    n, repeats = counts.sum(), special.gammaln(counts + 1).sum()
    return special.gammaln(n + 1) - repeats + counts @ np.log(counts / n)


def _hashes(piece: PyTree) -> np.ndarray:
    """One for each row. A product carries bits only upwards, so shifts bring them down first."""
    hashes = np.ones(rows.length(piece), np.uint64)
    for part in jax.tree.leaves(piece):
        words = part.reshape(len(part), -1).view(np.uint64)
        hashes += np.einsum("ni,i->n", words ^ words >> 32, _multipliers(words.shape[1]))
        hashes = (hashes ^ hashes >> 32) * _ODD
    return hashes ^ hashes >> 29


@cache
def _multipliers(count: int) -> np.ndarray:
    return np.random.SeedSequence(0).generate_state(count, np.uint64) | 1


# SECTION: A model meets its data: the shape of a row, and the start and the names of θ.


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
                    check_indexes(self.model, self.theta1, piece)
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
        keys = columns_read(model, columns, _sized(given, None))
    layout = Layout.of(first, keys)
    piece = next(rows.pieces(first, layout, None))
    model.check(piece)

    decided = model.coefficients(layout.columns())
    start = _sized(given, decided)
    row = jax.tree.map(lambda part: part[0].copy(), piece)
    model = pinned_for(model, start, row)
    indexes = takes_indexes(model, start, piece)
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
        decided = layout.columns() if pairs_with_columns(model, row) else None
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
