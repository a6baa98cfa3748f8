"""Trials of a user's model on a row: what it reads, and how it pairs that with θ."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core import inputs
from ...core.arrays import Array, PyTree
from ...core.identity import in_python
from ...core.unstable import checkify
from ...model.data.plug_in import PlugInModel
from . import rows, tables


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
def _index_errors(model: PlugInModel, theta: Array, block: PyTree) -> checkify.Error:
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
