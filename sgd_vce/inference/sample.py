"""TODO"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, PyTree
from ..engine.runner import CPU_COMPILER_OPTIONS
from ..model.plug_in import PlugInModel, kernel_bandwidth
from ..model.ready_made import Quantile
from . import rows
from .rows import FitError
from .tallies import Spread, column_sums

# SECTION: A bandwidth for each row, for the kernel estimate of a quantile regression's H.
#
# No one bandwidth suits groups of other scales or sizes, or both the median and a tail. So a row's
# is set in probability, from the number of rows like it, and divided by the density of their noise.

_PEAK = (2 * np.pi) ** -0.5  # of the Gaussian kernel
_TINY = 1e-100  # for a row of zeros


class Bandwidth(NamedTuple):
    """Its methods take features x, in NumPy or JAX, with the columns along the last axis."""

    of_design: Array  # whitens the mean of x xᵀ
    of_hessian: Array  # whitens H
    tau: Array
    n: Array  # the number of rows that H is estimated from

    def leverage(self, x: Array) -> Array:
        """One over the number of rows like x, which for a group is its size."""
        return _squared_length(x @ self.of_design) / self.n

    def density(self, x: Array) -> Array:
        """The noise's density at the quantile, in rows like x."""
        return _squared_length(x @ self.of_design) / _squared_length(x @ self.of_hessian)

    def expected_roots(self, x: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The roots of each row's expected Hessian, whether or not the row is in its window."""
        return x @ basis * np.sqrt(self.density(x))[:, None]

    def probability(self, x: Array) -> Array:
        """The bandwidth times that density."""
        # The rate is Hall and Sheather's. The constants keep a window in Cauchy's tail off the
        # bulk, whose density is far higher. Near the median, the density changes less.
        variance = self.tau * (1 - self.tau)
        share = (0.48 * (self.leverage(x) / variance) ** (1 / 3)).clip(max=0.2)
        return variance * share / abs(1 - 2 * self.tau).clip(min=0.4)

    def width(self, x: Array, residual: Array) -> Array:
        """The bandwidth itself, in JAX."""
        density = self.density(x)
        usual = self.probability(x) / density
        # The fit passes through p rows, whatever the density. They count as average rows.
        return jnp.where(abs(residual) < 0.01 * usual, _PEAK / density, usual)


def kernel(z: np.ndarray) -> np.ndarray:
    return _PEAK * np.exp(-(z**2) / 2)


def _squared_length(x: Array) -> Array:
    return (x**2).sum(axis=-1) + _TINY


# SECTION: A model's gradient and its derivatives on one block of rows.
#
# A `basis` L gives the coordinates u in θ + L u, in which the gradient is Lᵀg.
#
# In a regression of any kind, a row's Hessian J has rank one. Then J = (Jv)(Jv)ᵀ / vᵀJv for almost
# any v, so one derivative a row and a matrix product give the block's H. A second derivative checks
# that. Where it fails, H is taken a column at a time.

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


# SECTION: Means of a model's gradient and its derivatives over rows that are held in memory.


class Means(NamedTuple):
    """In a point's coordinates."""

    g: np.ndarray
    square: float  # of the length of a row's gradient
    H: np.ndarray
    M: np.ndarray


def block_size(p: int, most: int) -> int:
    """A power of two, for which a block's gradients stay in the cache."""
    return int(np.clip(2**19 >> p.bit_length(), 256, most))


def quantile_level(model: PlugInModel) -> float | None:
    """τ, if the model's gradient is that of a quantile regression."""
    methods = type(model).g, type(model).residual
    if isinstance(model, Quantile) and methods == (Quantile.g, Quantile.residual):
        return float(model.tau)
    return None


class Sample:
    def __init__(self, model: PlugInModel, pieces: Iterable[PyTree], p: int) -> None:
        self.model, self.p = model, p
        self.blocks = list(rows.blocks(pieces, block_size(p, 1024)))
        self.n = sum(count for _, count in self.blocks)

    def pieces(self) -> Iterator[PyTree]:
        return (rows.sliced(block, 0, count) for block, count in self.blocks)

    @property
    def has_kernel(self) -> bool:
        """Whether H is a kernel estimate, which needs a bandwidth."""
        return type(self.model).residual is not PlugInModel.residual

    @property
    def may_jump(self) -> bool:
        """Whether the model supplies its own H, so that its gradient need not be continuous."""
        return self.model.hessian is not None or self.has_kernel

    @property
    def tau(self) -> float | None:
        return quantile_level(self.model)

    def jittered(self) -> "Sample":
        """The same rows, with each column that was rounded to float32 moved by as much again."""
        return Sample(self.model, [jax.tree.map(_jitter, rows.joined(*self.pieces()))], self.p)

    def mean_statistic(self) -> np.ndarray:
        if self.model.statistic is None:
            return np.zeros(1)
        return reduce(np.add, map(column_sums, self._by_row(statistics))) / self.n

    def with_bandwidth(self, point: Point, n: int | None = None) -> Point:
        """For a kernel estimate of H from n rows like these."""
        if not self.has_kernel:
            return point
        if isinstance(point.bandwidth, Bandwidth):
            return point._replace(
                bandwidth=point.bandwidth._replace(n=np.array(n or self.n, float))
            )
        sizes = abs(np.concatenate(list(self._by_row(residuals, point))))
        # Ties at the start, such as many zeros, would leave no width.
        spread = np.median(sizes[sizes >= 1e-9 * sizes.mean()])
        return point._replace(bandwidth=np.array(kernel_bandwidth(spread, n or self.n)))

    def terms(self, point: Point) -> Iterator[Terms]:
        return (terms_of(self.model, point, *block) for block in self.blocks)

    def means(self, point: Point) -> Means:
        return means_of(self.terms(point), self.n)

    def finite_means(self, point: Point) -> Means:
        means = self.means(point)
        if not all(np.isfinite(each).all() for each in (means.g, means.H, means.M, point.nu)):
            raise FitError(
                "the gradient, its slope or the statistic is not finite at θ = "
                f"{point.theta.round(12)}; check the model's logarithms, roots and divisions, or "
                "change theta1"
            )
        return means

    def sum_tangents(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """The summed g and H of the rows that are counted but not held. Here there are none."""
        return np.zeros(self.p), np.zeros((self.p, self.p))

    def jacobians(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """H and M."""
        return self.means(point)[2:]

    def noise(self, point: Point) -> Spread:
        """Of the gradient and ε, side by side."""
        return spread_of(np.hstack(each[:2]) for each in self.terms(point))

    def gradients(self, point: Point, offsets: np.ndarray, smoothed: bool = True) -> np.ndarray:
        """The mean gradient at each of the offsets (u, z)."""
        points, smoothed = point.moved(offsets), smoothed and self.has_kernel
        sums = (summed_gradients(self.model, points, *x, smoothed) for x in self.blocks)
        return reduce(np.add, sums) / self.n

    def remainder(self, point: Point, factor: np.ndarray) -> Spread:
        """½ ∇²g : C for each row, where C = factor · factorᵀ is a covariance of (u, z)."""
        return spread_of(self._by_row(remainders, point, factor))

    def skew(self, point: Point, i: int, j: int) -> Spread:
        """Of J_ij − J_ji, for the Hessian J of one row."""
        first, second = point.basis.T[[i, j]]
        pairs = zip(*(self._by_row(slopes_along, point, x) for x in (second, first)), strict=True)
        return spread_of((a @ first - b @ second)[:, None] for a, b in pairs)

    def _by_row(self, program: Callable, *arguments: PyTree) -> Iterator[np.ndarray]:
        for block, count in self.blocks:
            yield np.asarray(program(self.model, *arguments, block))[:count]


def _jitter(part: np.ndarray) -> np.ndarray:
    single = part.astype(np.float32)
    # Whole numbers and short fractions are exact in float32, but do not need its last bit.
    needs_last_bit = (single.view(np.int32) % 2 == 1) & (part % 1 != 0)
    rounded = (single == part).all(axis=0) & needs_last_bit.any(axis=0)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, part.shape)
    return np.where(rounded, part + noise * np.spacing(single), part)


def means_of(blocks: Iterable[Terms], n: int) -> Means:
    sums: Iterator[tuple] = ((column_sums(x.g), np.vdot(x.g, x.g), x.H, x.M) for x in blocks)
    total = reduce(lambda a, b: tuple(map(np.add, a, b)), sums)
    return Means(*(each / n for each in total))


def spread_of(blocks: Iterable[np.ndarray]) -> Spread:
    return reduce(Spread.merged, map(Spread.of, blocks))
