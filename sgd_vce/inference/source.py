"""The first stage of `fit`, where a model meets its data.

The model is tried on a row, to learn what it reads and how it pairs that with θ. That gives a
`Source`, which holds the start and the names of θ, and yields checked pieces of rows to the pilot
and the pass. It also refuses a chunk that comes again, as in a second epoch, which would shrink an
interval for nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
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
from ..core.functions import list_traces, renew, run_python
from ..model.parts import find_index_error
from ..model.plug_in import PlugInModel, pin_model
from . import rows
from .rows import FitError, Layout

_LOG_CHANCE = np.log(1e-10)  # Repeats that are less likely than this are refused.
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Source(NamedTuple):
    """A model that has been checked against the first chunk of its data."""

    model: PlugInModel
    layout: Layout
    theta1: np.ndarray
    names: list[str]
    takes_indexes: bool  # whether the model takes an index from a row
    row: PyTree  # an example

    def check_unchanged(self) -> None:
        """Raise if the model no longer computes what it did at first. Float64 must be on."""
        model = pin_model(renew(self.model), self.theta1, self.row)
        if [x.digest for x in list_traces(model)] != [x.digest for x in list_traces(self.model)]:
            raise ValueError("a variable that the model reads has changed; restore it, or fit anew")

    def read(self, chunks: Iterable, seed: int | None, seen: "SeenChunks") -> Iterator[PyTree]:
        """Yield checked pieces. A seed shuffles each chunk, and `seen` takes note of it."""
        for chunk in chunks:
            if rows.count_rows(chunk) == 0:
                continue
            for piece in seen.note(partial(rows.read_pieces, chunk, self.layout, seed, seen.rows)):
                self.model.check(piece)
                if self.takes_indexes:
                    _check_indexes(self.model, self.theta1, piece)
                yield piece


def open_source(
    model: PlugInModel, data: Any, theta1: Any, seed: int | None
) -> tuple[Source, Iterator[PyTree]]:
    """Return the checked source, and its pieces. Float64 must be on."""
    source, chunks = make_source(model, data, theta1)
    return source, source.read(chunks, seed, SeenChunks())


def make_source(model: PlugInModel, data: Any, theta1: Any) -> tuple[Source, Iterator]:
    """Return the checked source, and all of the data's chunks. Float64 must be on."""
    if not isinstance(model, PlugInModel):
        raise ValueError(f"model is {inputs.abridge(model)}; give a PlugInModel")
    if model.learns_nuisance:
        raise ValueError(
            "the model has a nuisance_gradient, which fit and linearise do not take; give it a "
            "statistic, or simulate it as a DataProblem"
        )
    model = renew(model)
    theta1, given_names = _split_start(theta1)
    chunks = rows.iterate_chunks(data)
    first = next((chunk for chunk in chunks if rows.count_rows(chunk) != 0), None)
    if first is None:
        raise FitError("too few rows: data has none; an iterator can be read only once")

    keys = None
    columns = rows.get_columns(first)
    if columns is not None:
        model.check(first)
        keys = _find_columns_read(model, columns, _size_start(theta1, None))
    layout = Layout.from_chunk(first, keys)
    piece = next(rows.read_pieces(first, layout, None))
    model.check(piece)

    names = model.coefficients(layout.first_columns)
    theta1 = _size_start(theta1, names)
    # A copy, so that the source does not keep the whole piece alive.
    row = jax.tree.map(lambda part: part[0].copy(), piece)
    model = pin_model(model, theta1, row)
    takes_indexes = _takes_indexes(model, theta1, piece)
    is_like_theta = len(theta1) > 1 and getattr(first, "shape", None) == theta1.shape
    if is_like_theta and not rows.is_in_memory(data):
        raise ValueError("data yields single rows; make it yield chunks, such as row[None]")

    # The names come from θ_1, or else the model, or else a table whose columns pair with θ.
    table = layout.parts[0]
    could_pair = table.is_table and table.shape == theta1.shape
    if not names and could_pair and _pairs_with_columns(model, row):
        names = layout.first_columns
    if given_names and names and given_names != names and set(given_names) == set(names):
        raise ValueError(
            f"theta1 has the order {given_names}, but the data has {names}; reorder it"
        )
    names = given_names or names or [f"theta[{j}]" for j in range(len(theta1))]
    return Source(model, layout, theta1, names, takes_indexes, row), chain([first], chunks)


def _split_start(theta1: Any) -> tuple[Any, list[str] | None]:
    """Return the numbers in θ_1, and their names if it has any."""
    if not isinstance(theta1, Mapping | pd.Series):
        return inputs.as_optional_vector("theta1", theta1), None
    values = [value for _, value in theta1.items()]
    return inputs.as_numbers("theta1", values, 1), list(map(str, theta1.keys()))


def _size_start(theta1: np.ndarray | None, names: list[str] | None) -> np.ndarray:
    """Return θ_1 as a vector, with an entry for each name if the model gives names."""
    if names is None:
        if theta1 is None:
            raise ValueError("theta1 is missing; give a start, such as np.zeros(p), to size θ")
        return np.atleast_1d(theta1)
    if theta1 is not None and theta1.shape not in ((), (len(names),)):
        raise ValueError(
            f"theta1 has {theta1.size} entries, but the model has {len(names)}: "
            f"{inputs.abridge(names)}; correct it or leave it out"
        )
    return np.zeros(len(names)) + (0 if theta1 is None else theta1)


# Trials of the model on a row


class _TrialRow(Mapping):
    """A row of zeros that notes which columns are read."""

    def __init__(self, table: Mapping) -> None:
        self.table = table
        self.keys_read: set = set()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice | list) or key not in self.table:
            raise ValueError(
                f"the model reads row[{key!r}], but a row of this data is a dict with the keys "
                f"{inputs.abridge(list(self))}; read one of them, or give the data as (X, y)"
            )
        self.keys_read.add(key)
        return jnp.zeros(np.shape(rows.wrap_table(self.table[key]))[1:])

    def __contains__(self, key: object) -> bool:
        return key in self.table

    def __iter__(self) -> Iterator:
        return iter(self.table)

    def __len__(self) -> int:
        return len(self.table)


def _find_columns_read(model: PlugInModel, table: Mapping, theta: np.ndarray) -> tuple:
    """Return the keys that the model reads. Other columns may hold text or gaps, and do no harm."""
    row = _TrialRow(table)
    with _explain_failure(theta, "a dict of numbers, by column"):
        jax.eval_shape(lambda: _gradient(model, theta, row))
    return tuple(key for key in row if key in row.keys_read)


def _takes_indexes(model: PlugInModel, theta: np.ndarray, piece: PyTree) -> bool:
    """Whether the model has indices to check on each row. JAX would clamp one that is too large."""
    row = rows.select(piece, 0)

    # NumPy refuses a fixed index that is out of range, where JAX would say nothing.
    def run_with_numpy() -> None:
        function = model.gradient or model.loss
        run_python(function, theta, model.nuisance(model.phi(row, float), row), row)

    failure = find_index_error(run_with_numpy)
    if failure is not None:
        raise _make_index_error(theta, failure) from failure
    with _explain_failure(theta, f"of shape {jax.tree.map(np.shape, row)}"):
        checks = _index_errors.eval_shape(model, theta, rows.cut(piece, 0, 1))
    return bool(jax.tree.leaves(checks))


def _check_indexes(model: PlugInModel, theta: np.ndarray, piece: PyTree) -> None:
    for slab in rows.cut_slabs([piece], 1024):
        message = jax.device_get(_index_errors(model, theta, slab.rows)).get()
        if message:
            raise _make_index_error(theta, message.splitlines()[0].partition(": ")[2])


def _make_index_error(theta: np.ndarray, detail: object) -> ValueError:
    return ValueError(
        f"the model reads past the end of θ, of {len(theta)} entries, or of an array: {detail}"
    )


def _pairs_with_columns(model: PlugInModel, row: PyTree) -> bool:
    """Whether column j of the first part, with the others at 0, moves entry j of g and no other."""
    gradients = np.asarray(_try_each_column(model, row))
    moved = ~np.isclose(gradients[:-1], gradients[-1], rtol=1e-12, atol=0)
    return np.array_equal(moved, np.eye(len(moved)))


@jax.jit
def _try_each_column(model: PlugInModel, row: PyTree) -> Array:
    """Return the gradient with each unit vector as the row's first part, and last with zeros."""
    (first, *rest), structure = jax.tree.flatten(row)
    p = len(first)
    theta = jnp.asarray(np.linspace(0.137, 0.291, p))  # nothing special, so that no term vanishes
    nu = model.phi(row, float)
    trials = np.eye(p + 1, p)
    return jax.vmap(lambda x: model.g(theta, nu, jax.tree.unflatten(structure, [x, *rest])))(trials)


def _gradient(model: PlugInModel, theta: Array, row: PyTree) -> Array:
    return model.g(jnp.asarray(theta), model.phi(row, float), row)


@jax.jit
def _index_errors(model: PlugInModel, theta: Array, piece: PyTree) -> PyTree:
    from jax.experimental import checkify

    checked = checkify.checkify(lambda row: _gradient(model, theta, row), checkify.index_checks)
    return jax.vmap(checked)(piece)[0]


@contextmanager
def _explain_failure(theta: np.ndarray, row: str) -> Iterator[None]:
    """Turn an error in the user's model into one that says what the model was given."""
    try:
        yield
    except (TypeError, AttributeError, IndexError) as error:
        raise ValueError(
            f"the model fails on (theta, nuisance, row): {str(error).splitlines()[0]}; theta has "
            f"{len(theta)} entries, and a row is {row}, all floats, so an index needs .astype(int)"
        ) from error


# Chunks that come again


class SeenChunks:
    """A digest of each chunk so far, which does not depend on the order of its rows."""

    def __init__(self) -> None:
        self.digests: set[int] = set()
        self.rows = 0
        self.log_chance = 0.0  # that independent rows would repeat as the latest chunks have

    def copy(self) -> "SeenChunks":
        duplicate = copy(self)
        duplicate.digests = set(self.digests)
        return duplicate

    def note(self, read: Callable[[], Iterable[PyTree]]) -> Iterator[PyTree]:
        """Yield the pieces of one chunk, and then raise `FitError` if the chunk is not new."""
        digest = 0
        before = self.rows
        for piece in read():
            digest = (digest + int(_hash_rows(piece).sum())) % 2**64
            self.rows += rows.length(piece)
            yield piece
        if digest not in self.digests:
            self.digests.add(digest)
            self.log_chance = 0.0
            return
        # Small chunks repeat by chance, but not many of them in a row. Any earlier chunk could
        # have been the match, which multiplies the chance by their number.
        log_chunks = np.log(len(self.digests))
        self.log_chance += min(_log_probability(read()) + log_chunks, 0)
        if self.log_chance + log_chunks < _LOG_CHANCE:
            raise FitError(
                f"rows {before} to {self.rows - 1} repeat an earlier chunk; give each row once, "
                "as a second update or epoch with the same rows adds no information"
            )


def _log_probability(pieces: Iterable[PyTree]) -> float:
    """Return the log of the greatest chance that any population gives just these rows."""
    hashes = np.concatenate(list(map(_hash_rows, pieces)))
    _, counts = np.unique(hashes, return_counts=True)
    n = counts.sum()
    log_orders = special.gammaln(n + 1) - special.gammaln(counts + 1).sum()
    return log_orders + counts @ np.log(counts / n)


def _hash_rows(piece: PyTree) -> np.ndarray:
    """Return a 64-bit hash of each row."""
    hashes = np.ones(rows.length(piece), np.uint64)
    for part in jax.tree.leaves(piece):
        words = part.reshape(len(part), -1).view(np.uint64)
        # A product carries bits only upwards, so shifts bring them down first.
        hashes += np.einsum("ni,i->n", words ^ (words >> 32), _make_multipliers(words.shape[1]))
        hashes = (hashes ^ (hashes >> 32)) * _ODD_MULTIPLIER
    return hashes ^ (hashes >> 29)


@cache
def _make_multipliers(count: int) -> np.ndarray:
    """Return fixed odd numbers. A product with an odd number loses no bits."""
    return np.random.SeedSequence(0).generate_state(count, np.uint64) | 1
