"""A model's gradient and its derivatives on one block of rows.

A `basis` L gives the coordinates u in θ + L u, in which the gradient is Lᵀg.

In a regression of any kind, a row's Hessian J has rank one. Then J = (Jv)(Jv)ᵀ / vᵀJv for almost
any v, so one derivative a row and a matrix product give the block's H. A second derivative checks
that. Where it fails, H is taken a column at a time.
"""

from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.arrays import Array, PyTree
from ...engine.programs import CPU_COMPILER_OPTIONS
from ...model.data.plug_in import PlugInModel
from ..data import rows
from .bandwidth import Bandwidth

_POINTS_A_CALL = 32
compiled = partial(jax.jit, compiler_options=CPU_COMPILER_OPTIONS)


class Point(NamedTuple):
    theta: Array
    nu: Array
    basis: Array
    bandwidth: Array | Bandwidth = np.ones(())  # of a model whose H is a kernel estimate

    def moved(self, offsets: np.ndarray) -> "Point":
        """By (u, z), where z is added to ν. A matrix of offsets gives θ and ν a row for each."""
        u, z = offsets[..., : len(self.basis)], offsets[..., len(self.basis) :]
        return self._replace(theta=self.theta + u @ self.basis.T, nu=self.nu + z)


class Terms(NamedTuple):
    """In a point's coordinates. The first three have a row for each row, and H and M are sums."""

    g: np.ndarray
    eps: np.ndarray  # the statistic, less ν
    roots: np.ndarray  # whose squares are the sizes of the diagonal of the row's Hessian
    H: np.ndarray
    M: np.ndarray
    rank_one: bool  # whether each row's Hessian is

    def leverages(self) -> np.ndarray:
        """Where the coordinates whiten H, n times the share of the information that a row has."""
        return np.einsum("ni,ni->n", self.roots, self.roots)


def terms_of(
    model: PlugInModel, point: Point, block: PyTree, count: int, launched: tuple | None = None
) -> Terms:
    """`launched` is the result of `launch`, if that has been called already."""
    basis, (first, second) = point.basis, _probes(len(point.basis))
    *by_row, check, loading = map(np.asarray, launched or launch(model, point, block, count))
    g, eps, along = (each[:count] for each in by_row)
    roots = along @ basis
    curvatures = roots @ first
    roots *= 1 / np.sqrt(np.where(curvatures == 0, np.inf, abs(curvatures)))[:, None]
    H = roots.T @ roots
    scale = np.sqrt(H.diagonal())
    if (concave := curvatures < 0).any():
        H -= 2 * roots[concave].T @ roots[concave]
    mismatch = abs(H @ second - check @ basis)
    if not (rank_one := (mismatch <= 1e-7 * scale * (scale @ abs(second))).all()):
        columns, diagonals = map(np.asarray, _by_column(model, point, block, count))
        H, roots = basis.T @ columns.T, np.sqrt(abs(diagonals.T[:count]))
    if isinstance(point.bandwidth, Bandwidth):
        roots = point.bandwidth.expected_roots(block[0][:count].reshape(count, -1), basis)
    return Terms(g @ basis, eps, roots, H, basis.T @ loading.T, rank_one)


def launch(model: PlugInModel, point: Point, block: PyTree, count: int) -> tuple:
    """Start XLA's share of `terms_of`, without waiting for it."""
    directions = _probes(len(point.basis)) @ point.basis.T
    return _by_row(model, point.theta, point.nu, point.bandwidth, directions, block, count)


def summed_gradients(
    model: PlugInModel, points: Point, block: PyTree, count: int, smoothed: bool
) -> np.ndarray:
    """At each of several points. `smoothed` asks for the function that H is the slope of."""
    bandwidth, found = points.bandwidth if smoothed else None, []
    for at, n in rows.blocks([(points.theta, points.nu)], _POINTS_A_CALL):
        found.append(np.asarray(_summed(model, *at, bandwidth, n, block, count))[:n])
    return np.vstack(found) @ points.basis


@cache
def _probes(p: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(2, p))


def _smoothed(
    model: PlugInModel, bandwidth: Array | Bandwidth, block: PyTree, theta: Array, nu: Array
) -> Array:
    def of_row(row: PyTree) -> Array:
        if not isinstance(bandwidth, Bandwidth):
            return model.smoothed(theta, nu, row, bandwidth)
        width = bandwidth.width(row[0].ravel(), model.residual(theta, nu, row))
        return model.smoothed(theta, nu, row, width)

    return jax.vmap(of_row)(block)


def _sum(values: Array, count: Array) -> Array:
    return (jnp.arange(len(values)) < count).astype(values.dtype) @ values


@compiled
def _by_row(
    model: PlugInModel,
    theta: Array,
    nu: Array,
    bandwidth: Array | Bandwidth,
    directions: Array,
    block: PyTree,
    count: Array,
) -> tuple[Array, ...]:
    """Each row's gradient, ε and Hessian times one direction; sums of H times another, and Mᵀ."""
    g, phi = jax.vmap(lambda row: (model.g(theta, nu, row), model.phi(row, float)))(block)
    slope = jax.linearize(partial(_smoothed, model, bandwidth, block, nu=nu), theta)[1]
    if model.statistic is None:
        loading = jnp.zeros((1, len(theta)))
    else:
        in_nu = partial(_smoothed, model, bandwidth, block, theta)
        loading = lax.map(lambda z: _sum(jax.jvp(in_nu, (nu,), (z,))[1], count), jnp.eye(len(nu)))
    along, check = map(slope, directions)
    return g, phi - nu[None], along, _sum(check, count), loading


@compiled
def _by_column(model: PlugInModel, point: Point, block: PyTree, count: Array) -> tuple:
    def column(direction: Array) -> tuple[Array, Array]:
        slopes = _slopes_along(model, point, direction, block)
        return _sum(slopes, count), slopes @ direction

    return lax.map(column, point.basis.T)


def _slopes_along(model: PlugInModel, point: Point, direction: Array, block: PyTree) -> Array:
    """Each row's Hessian times a direction, both in θ's own coordinates."""
    in_theta = partial(_smoothed, model, point.bandwidth, block, nu=point.nu)
    return jax.jvp(in_theta, (point.theta,), (direction,))[1]


slopes_along = compiled(_slopes_along)


@compiled
def _summed(
    model: PlugInModel,
    thetas: Array,
    nus: Array,
    bandwidth: Array | Bandwidth | None,
    points: Array,
    block: PyTree,
    count: Array,
) -> Array:
    def fill(k: Array, sums: Array) -> Array:
        if bandwidth is None:
            gradients = jax.vmap(partial(model.g, thetas[k], nus[k]))(block)
        else:
            gradients = _smoothed(model, bandwidth, block, thetas[k], nus[k])
        return sums.at[k].set(_sum(gradients, count))

    return lax.fori_loop(0, points, fill, jnp.zeros_like(thetas))


@compiled
def statistics(model: PlugInModel, block: PyTree) -> Array:
    return jax.vmap(lambda row: model.phi(row, float))(block)


@compiled
def residuals(model: PlugInModel, point: Point, block: PyTree) -> Array | None:
    return jax.vmap(lambda row: model.residual(point.theta, point.nu, row))(block)


@compiled
def remainders(model: PlugInModel, point: Point, factor: Array, block: PyTree) -> Array:
    """Second differences, which unlike a third derivative of the loss also see a kink."""
    at = partial(_smoothed, model, point.bandwidth, block)
    centre = at(point.theta, point.nu)

    def add(total: Array, offset: Array) -> tuple[Array, None]:
        up, down = point.moved(offset), point.moved(-offset)
        return total + ((at(up.theta, up.nu) + at(down.theta, down.nu)) / 2 - centre), None

    return lax.scan(add, jnp.zeros_like(centre), factor.T)[0] @ point.basis
