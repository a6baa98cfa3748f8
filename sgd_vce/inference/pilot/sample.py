"""Means of a model's gradient and its derivatives over rows that are held in memory.

A `basis` L gives the coordinates u in θ + L u, in which the gradient is Lᵀg.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.arrays import Array, PyTree
from ...model.plug_in import PlugInModel
from ..data import rows
from ..tallies import Spread


class Point(NamedTuple):
    theta: Array
    nu: Array
    basis: Array


def gradient_at(model: PlugInModel, point: Point, u: Array, z: Array, row: PyTree) -> Array:
    """The gradient at the offsets u from θ and z from ν, in the point's coordinates."""
    return model.g(point.theta + point.basis @ u, point.nu + z, row) @ point.basis


def block_size(p: int, most: int) -> int:
    """A block's Hessians take a few tens of megabytes at most."""
    return int(np.clip(2**22 // p**2, 16, most))


def summed_jacobians(
    model: PlugInModel, point: Point, u: Array, z: Array, block: PyTree, counted: Array
) -> tuple[Array, Array]:
    """Σ ∂g/∂u and Σ ∂g/∂ν over the counted rows, each at its own offsets."""
    thetas, nus = point.theta[None] + u @ point.basis.T, point.nu[None] + z

    def total(du: Array, dz: Array) -> Array:
        moved = thetas + (point.basis @ du)[None], nus + dz[None]
        return jnp.where(counted[:, None], jax.vmap(model.g)(*moved, block), 0).sum(0) @ point.basis

    return jax.jacfwd(total, (0, 1))(*_origin(point))


class Sample:
    def __init__(self, model: PlugInModel, pieces: Iterable[PyTree], p: int) -> None:
        self.model, self.blocks = model, list(rows.blocks(pieces, block_size(p, 1024)))
        self.n = sum(count for _, count in self.blocks)

    def mean_statistic(self) -> np.ndarray:
        return self._spread(_statistics).mean

    def noise(self, point: Point) -> Spread:
        """Of the gradient and the statistic, side by side."""
        return self._spread(_values, point)

    def noise_and_leverage(self, point: Point) -> Spread:
        """Then also a row's Hessian times its unit gradient: for a regression, its full size."""
        return self._spread(_values_and_leverages, point)

    def jacobians(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """H and M."""
        return self._mean(_jacobians, point)

    def hessian_squares(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """E JᵀJ, and E (J − Jᵀ)² by entries, for the Hessian J of one row."""
        return self._mean(_hessian_squares, point)

    def gradients(self, point: Point, steps: np.ndarray) -> np.ndarray:
        """The mean gradient at each of the offsets (u, ν)."""
        return self._mean(_gradients, point, steps)

    def remainder(self, point: Point, factor: np.ndarray) -> Spread:
        """½ ∇²g : C for each row, where C = factor · factorᵀ is a covariance of (u, ν)."""
        return self._spread(_remainders, point, factor)

    def _mean(self, total: Callable, *arguments: PyTree) -> PyTree:
        totals = [total(self.model, *arguments, block, count) for block, count in self.blocks]
        return jax.tree.map(lambda *parts: sum(map(np.asarray, parts)) / self.n, *totals)

    def _spread(self, by_row: Callable, *arguments: PyTree) -> Spread:
        spread = None
        for block, count in self.blocks:
            values = by_row(self.model, *arguments, block)
            spread = (spread or Spread.empty(values.shape[1])).add(values, 0, count)
        assert spread is not None
        return spread


def _origin(point: Point) -> tuple[Array, Array]:
    return jnp.zeros_like(point.theta), jnp.zeros_like(point.nu)


def _counted(block: PyTree, count: Array) -> Array:
    return jnp.arange(rows.length(block)) < count


def _by_row(model: PlugInModel, point: Point, u: Array, z: Array, block: PyTree) -> Array:
    return jax.vmap(lambda row: gradient_at(model, point, u, z, row))(block)


@jax.jit
def _statistics(model: PlugInModel, block: PyTree) -> Array:
    return jax.vmap(lambda row: model.phi(row, float))(block)


@jax.jit
def _values(model: PlugInModel, point: Point, block: PyTree) -> Array:
    return jnp.hstack([_by_row(model, point, *_origin(point), block), _statistics(model, block)])


@jax.jit
def _values_and_leverages(model: PlugInModel, point: Point, block: PyTree) -> Array:
    def of(row: PyTree) -> Array:
        u, z = _origin(point)
        gradient, hessian_times = jax.linearize(lambda u: gradient_at(model, point, u, z, row), u)
        along = hessian_times(gradient / (jnp.linalg.norm(gradient) + 1e-300))
        return jnp.concatenate([gradient, model.phi(row, float), along])

    return jax.vmap(of)(block)


@jax.jit
def _jacobians(model: PlugInModel, point: Point, block: PyTree, count: Array) -> tuple:
    u, z = (jnp.zeros((rows.length(block), len(x))) for x in _origin(point))
    return summed_jacobians(model, point, u, z, block, _counted(block, count))


@jax.jit
def _hessian_squares(model: PlugInModel, point: Point, block: PyTree, count: Array) -> tuple:
    J = jax.jacfwd(_by_row, 2)(model, point, *_origin(point), block)
    J = jnp.where(_counted(block, count)[:, None, None], J, 0)
    return jnp.einsum("nij,nik->jk", J, J), ((J - J.mT) ** 2).sum(0)


@jax.jit
def _gradients(
    model: PlugInModel, point: Point, steps: Array, block: PyTree, count: Array
) -> Array:
    def total(offset: Array) -> Array:
        u, z = jnp.split(offset, [len(point.theta)])
        gradients = _by_row(model, point, u, z, block)
        return jnp.where(_counted(block, count)[:, None], gradients, 0).sum(0)

    return lax.map(total, steps)


@jax.jit
def _remainders(model: PlugInModel, point: Point, factor: Array, block: PyTree) -> Array:
    """Second differences, which unlike a third derivative of the loss also see a kink."""

    def at(offset: Array) -> Array:
        u, z = jnp.split(offset, [len(point.theta)])
        return _by_row(model, point, u, z, block)

    centre = at(jnp.zeros(len(factor)))

    def add(total: Array, offset: Array) -> tuple[Array, None]:
        return total + ((at(offset) + at(-offset)) / 2 - centre), None

    return lax.scan(add, jnp.zeros_like(centre), factor.T)[0]
