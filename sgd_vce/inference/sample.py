"""A model's gradient and its derivatives, on one slab and as means over rows in memory.

`fit`'s pilot solves a `Sample`, and its one pass takes the `Terms` of each later slab. XLA does the
work on single rows, and NumPy the matrix products.

A `basis` L gives the coordinates u in θ + L u, in which the gradient is Lᵀg. An offset (u, z) also
adds z to ν. H and M are the gradient's slopes in θ and in ν.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, PyTree
from ..engine.runner import CPU_COMPILER_OPTIONS
from ..model.plug_in import PlugInModel, smoothing_bandwidth
from ..model.ready_made import Quantile
from . import rows
from .rows import FitError, Slab
from .tallies import Spread, sum_rows

NORMAL_PEAK = (2 * np.pi) ** -0.5  # the standard normal density at 0
_POINTS_A_CALL = 32

jit_for_cpu = partial(jax.jit, compiler_options=CPU_COMPILER_OPTIONS)


class Bandwidth(NamedTuple):
    """A bandwidth for each row, for the smoothed estimate of a quantile regression's H.

    No one bandwidth suits groups of other scales or sizes, or both the median and a tail. So a
    row's is set in probability, from the number of rows like it, and divided by the density of
    their noise. The methods take features x, in NumPy or JAX, with the columns last.
    """

    design_basis: np.ndarray  # whitens the mean of x xᵀ
    hessian_basis: np.ndarray  # whitens H
    tau: np.ndarray
    n: np.ndarray  # the number of rows that H is estimated from

    def leverage(self, x: np.ndarray) -> np.ndarray:
        """Return one over the number of rows like x, which for a group is its size."""
        return squared_length(x @ self.design_basis) / self.n

    def density(self, x: np.ndarray) -> np.ndarray:
        """Return the noise's density at the quantile, in rows like x."""
        return squared_length(x @ self.design_basis) / squared_length(x @ self.hessian_basis)

    def expected_roots(self, x: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """Return the roots of each row's expected Hessian, whether or not it is in its window."""
        return x @ basis * np.sqrt(self.density(x))[:, None]

    def probability(self, x: np.ndarray) -> np.ndarray:
        """Return the bandwidth times the density."""
        # The rate is Hall and Sheather's. The constants keep a window in Cauchy's tail off the
        # bulk, whose density is far higher. Near the median, the density changes less.
        variance = self.tau * (1 - self.tau)
        share = (0.48 * (self.leverage(x) / variance) ** (1 / 3)).clip(max=0.2)
        return variance * share / abs(1 - 2 * self.tau).clip(min=0.4)

    def width(self, x: np.ndarray, residual: jax.Array) -> Array:
        """Return the bandwidth itself, in JAX."""
        density = self.density(x)
        usual = self.probability(x) / density
        # The fit passes through p rows, whatever the density. They count as average rows.
        return jnp.where(abs(residual) < 0.01 * usual, NORMAL_PEAK / density, usual)


class Point(NamedTuple):
    """A value of θ and ν, with the coordinates in which to take the gradient there."""

    theta: np.ndarray
    nu: np.ndarray
    basis: np.ndarray
    bandwidth: Array | Bandwidth = np.ones(())  # of a model whose H is estimated by smoothing

    def move(self, offsets: np.ndarray) -> "Point":
        """Return the point at an offset (u, z). A matrix of offsets gives a row for each."""
        p = len(self.basis)
        theta = self.theta + offsets[..., :p] @ self.basis.T
        return self._replace(theta=theta, nu=self.nu + offsets[..., p:])


class Terms(NamedTuple):
    """One slab's gradients and slopes, in a point's coordinates and without the padding."""

    g: np.ndarray  # for each row
    eps: np.ndarray  # each row's statistic, less ν
    roots: np.ndarray  # whose squares are the sizes of the diagonal of each row's Hessian
    H: np.ndarray  # summed over the rows
    M: np.ndarray  # summed over the rows
    is_rank_one: bool  # whether every row's Hessian has rank one

    @property
    def leverages(self) -> np.ndarray:
        """Each row's share of the information, times n, if the coordinates whiten H."""
        return np.einsum("ni,ni->n", self.roots, self.roots)


class Means(NamedTuple):
    """Means over rows, in a point's coordinates."""

    g: np.ndarray
    square: float  # of the length of a row's gradient
    H: np.ndarray
    M: np.ndarray

    @classmethod
    def from_terms(cls, terms: Iterable[Terms], n: int) -> "Means":
        sums = (cls(sum_rows(x.g), np.vdot(x.g, x.g), x.H, x.M) for x in terms)
        totals = reduce(partial(jax.tree.map, np.add), sums)
        return jax.tree.map(lambda total: total / n, totals)


class Sample:
    """A model with n rows that are held in memory, as slabs."""

    def __init__(self, model: PlugInModel, pieces: Iterable[PyTree], p: int) -> None:
        self.model = model
        self.p = p
        self.slabs = list(rows.cut_slabs(pieces, choose_slab_size(p, 1024)))
        self.n = sum(slab.n for slab in self.slabs)

    @property
    def pieces(self) -> list[PyTree]:
        """The rows, without their padding."""
        return [rows.cut(slab.rows, 0, slab.n) for slab in self.slabs]

    @property
    def has_smoothing(self) -> bool:
        """Whether H is estimated by smoothing, which needs a bandwidth."""
        return type(self.model).residual is not PlugInModel.residual

    @property
    def may_jump(self) -> bool:
        """Whether the model supplies its own H, so that its gradient need not be continuous."""
        return self.model.hessian is not None or self.has_smoothing

    @property
    def tau(self) -> float | None:
        return get_quantile_level(self.model)

    def jitter(self) -> "Sample":
        """Return the rows with each column that was rounded to float32 moved by as much again."""
        return Sample(self.model, [jax.tree.map(_jitter, rows.join(*self.pieces))], self.p)

    def mean_statistic(self) -> np.ndarray:
        if self.model.statistic is None:
            return np.zeros(1)
        return reduce(np.add, map(sum_rows, self._run_on_slabs(_statistics))) / self.n

    def choose_bandwidth(self, point: Point, n: int) -> Point:
        """Return the point with a bandwidth for estimating H from n rows like these."""
        if not self.has_smoothing:
            return point
        if isinstance(point.bandwidth, Bandwidth):
            return point._replace(bandwidth=point.bandwidth._replace(n=np.array(n, float)))
        sizes = abs(np.concatenate(list(self._run_on_slabs(_residuals, point))))
        # Ties at the start, such as many zeros, would leave no width.
        spread = np.median(sizes[sizes >= 1e-9 * sizes.mean()])
        return point._replace(bandwidth=np.array(smoothing_bandwidth(spread, n)))

    def iterate_terms(self, point: Point) -> Iterator[Terms]:
        return (compute_terms(self.model, point, slab) for slab in self.slabs)

    def means(self, point: Point) -> Means:
        return Means.from_terms(self.iterate_terms(point), self.n)

    def finite_means(self, point: Point) -> Means:
        """Return the means, and raise if they are not finite."""
        means = self.means(point)
        if not all(np.isfinite(x).all() for x in (means.g, means.H, means.M, point.nu)):
            raise FitError(
                "the gradient, its slope or the statistic is not finite at θ = "
                f"{point.theta.round(12)}; check the model's logarithms, roots and divisions, or "
                "change theta1"
            )
        return means

    def sum_tangents(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """Return the summed g and H of the rows that count but are not held. Here none are."""
        return np.zeros(self.p), np.zeros((self.p, self.p))

    def jacobians(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        means = self.means(point)
        return means.H, means.M

    def noise(self, point: Point) -> Spread:
        """Return the spread of a row's gradient and ε, side by side."""
        return Spread.from_pieces(np.hstack([x.g, x.eps]) for x in self.iterate_terms(point))

    def mean_gradients(self, point: Point, offsets: np.ndarray, smooth: bool = True) -> np.ndarray:
        """Return the mean gradient at each of the offsets (u, z).

        `smooth` asks for the function that H is the slope of.
        """
        points = point.move(offsets)
        bandwidth = point.bandwidth if smooth and self.has_smoothing else None

        def sum_slab(slab: Slab) -> np.ndarray:
            # The points are padded too, so that no number of them compiles anything again.
            sums = [
                np.asarray(_sum_gradients(self.model, some, bandwidth, slab))[: some.n]
                for some in rows.cut_slabs([(points.theta, points.nu)], _POINTS_A_CALL)
            ]
            return np.vstack(sums) @ point.basis

        return reduce(np.add, map(sum_slab, self.slabs)) / self.n

    def remainder(self, point: Point, factor: Array) -> Spread:
        """Return the spread of a row's ½ ∇²g : C, for the covariance C = factor · factorᵀ."""
        return Spread.from_pieces(self._run_on_slabs(_remainders, point, factor))

    def skew(self, point: Point, i: int, j: int) -> Spread:
        """Return the spread of J_ij − J_ji, for the Hessian J of one row."""
        axis_i, axis_j = point.basis.T[[i, j]]
        along_i = self._run_on_slabs(_slopes_along, point, axis_i)
        along_j = self._run_on_slabs(_slopes_along, point, axis_j)
        pairs = zip(along_j, along_i, strict=True)
        return Spread.from_pieces((a @ axis_i - b @ axis_j)[:, None] for a, b in pairs)

    def _run_on_slabs(self, program: Callable, *arguments: PyTree) -> Iterator[np.ndarray]:
        """Yield a compiled program's result for each slab, without the padding."""
        for slab in self.slabs:
            yield np.asarray(program(self.model, *arguments, slab))[: slab.n]


def choose_slab_size(p: int, most: int) -> int:
    """Return a power of two, for which a slab's gradients stay in the cache."""
    return int(np.clip(2**19 >> p.bit_length(), 256, most))


def get_quantile_level(model: PlugInModel) -> float | None:
    """Return τ if the model's gradient is that of a quantile regression, and else None."""
    # A subclass that overrides either method is some other model.
    methods = type(model).g, type(model).residual
    if isinstance(model, Quantile) and methods == (Quantile.g, Quantile.residual):
        return float(model.tau)
    return None


def squared_length(x: np.ndarray) -> np.ndarray:
    return (x**2).sum(axis=-1) + 1e-100  # so that even a row of zeros can be divided by


def _jitter(part: np.ndarray) -> np.ndarray:
    single = part.astype(np.float32)
    # Whole numbers and short fractions are exact in float32, but do not need its last bit.
    needs_last_bit = (single.view(np.int32) % 2 == 1) & (part % 1 != 0)
    was_rounded = (single == part).all(axis=0) & needs_last_bit.any(axis=0)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, part.shape)
    return np.where(was_rounded, part + noise * np.spacing(single), part)


# The terms of one slab


def compute_terms(model: PlugInModel, point: Point, slab: Slab, pending: tuple = ()) -> Terms:
    """Return a slab's terms. `pending` is the result of `launch_terms`, if that has been called.

    In a regression of any kind, a row's Hessian J has rank one. Then J = (Jv)(Jv)ᵀ / vᵀJv for
    almost any v, so one derivative a row and a matrix product give the slab's H. A derivative
    along a second vector w checks that. Where it fails, H is taken a column at a time.
    """
    basis, n = point.basis, slab.n
    v, w = _make_probes(len(basis))
    g, eps, Jv, Hw, loading = map(np.asarray, pending or launch_terms(model, point, slab))
    roots = Jv[:n] @ basis
    curvatures = roots @ v
    roots *= 1 / np.sqrt(np.where(curvatures == 0, np.inf, abs(curvatures)))[:, None]
    H = roots.T @ roots
    scale = np.sqrt(H.diagonal())
    concave = curvatures < 0
    if concave.any():  # Those rows were added, and should have been subtracted.
        H -= 2 * roots[concave].T @ roots[concave]

    mismatch = abs(H @ w - Hw @ basis)
    is_rank_one = (mismatch <= 1e-7 * scale * (scale @ abs(w))).all()
    if not is_rank_one:
        columns, diagonals = map(np.asarray, _differentiate_by_column(model, point, slab))
        H = basis.T @ columns.T
        roots = np.sqrt(abs(diagonals.T[:n]))
    if isinstance(point.bandwidth, Bandwidth):
        roots = point.bandwidth.expected_roots(slab.rows[0][:n].reshape(n, -1), basis)
    return Terms(g[:n] @ basis, eps[:n], roots, H, basis.T @ loading.T, is_rank_one)


def launch_terms(model: PlugInModel, point: Point, slab: Slab) -> tuple:
    """Start XLA's share of `compute_terms`, without waiting for it."""
    probes = _make_probes(len(point.basis)) @ point.basis.T
    return _differentiate_by_row(model, point.theta, point.nu, point.bandwidth, probes, slab)


@cache
def _make_probes(p: int) -> np.ndarray:
    """Return the fixed random vectors v and w."""
    return np.random.default_rng(0).normal(size=(2, p))


# The compiled programs, which work in θ's own coordinates


@jit_for_cpu
def _differentiate_by_row(
    model: PlugInModel,
    theta: Array,
    nu: Array,
    bandwidth: Array | Bandwidth,
    probes: Array,
    slab: Slab,
) -> tuple:
    """Return each row's g, ε and Jv, and the sums over the rows of Jw and of Mᵀ."""
    g, phi = jax.vmap(lambda row: (model.g(theta, nu, row), model.phi(row, float)))(slab.rows)
    gradients = partial(_smooth_gradients, model, bandwidth, slab)
    _, slopes_along = jax.linearize(partial(gradients, nu=nu), theta)

    def sum_slopes_in_nu(z: Array) -> Array:
        _, slopes = jax.jvp(partial(gradients, theta), (nu,), (z,))
        return _sum_real_rows(slopes, slab)

    if model.statistic is None:
        loading = jnp.zeros((1, len(theta)))
    else:
        loading = lax.map(sum_slopes_in_nu, jnp.eye(len(nu)))
    Jv, Jw = map(slopes_along, probes)
    return g, phi - nu[None], Jv, _sum_real_rows(Jw, slab), loading


@jit_for_cpu
def _differentiate_by_column(model: PlugInModel, point: Point, slab: Slab) -> tuple:
    """Return, for each axis a of the basis, the sum of Ja over the rows and each row's aᵀJa."""

    def differentiate(axis: Array) -> tuple:
        slopes = _hessian_products(model, point, axis, slab)
        return _sum_real_rows(slopes, slab), slopes @ axis

    return lax.map(differentiate, point.basis.T)


def _hessian_products(model: PlugInModel, point: Point, axis: Array, slab: Slab) -> Array:
    """Return each row's Hessian times an axis."""
    gradients = partial(_smooth_gradients, model, point.bandwidth, slab, nu=point.nu)
    return jax.jvp(gradients, (point.theta,), (axis,))[1]


_slopes_along = jit_for_cpu(_hessian_products)


@jit_for_cpu
def _sum_gradients(
    model: PlugInModel, points: Slab, bandwidth: Array | Bandwidth | None, slab: Slab
) -> Array:
    """Return the slab's summed gradient at each point (θ, ν), smoothed if there is a bandwidth."""
    thetas, nus = points.rows

    def fill(k: Array, sums: jax.Array) -> Array:
        if bandwidth is None:
            gradients = jax.vmap(partial(model.g, thetas[k], nus[k]))(slab.rows)
        else:
            gradients = _smooth_gradients(model, bandwidth, slab, thetas[k], nus[k])
        return sums.at[k].set(_sum_real_rows(gradients, slab))

    return lax.fori_loop(0, points.n, fill, jnp.zeros_like(thetas))


@jit_for_cpu
def _statistics(model: PlugInModel, slab: Slab) -> Array:
    return jax.vmap(lambda row: model.phi(row, float))(slab.rows)


@jit_for_cpu
def _residuals(model: PlugInModel, point: Point, slab: Slab) -> Array | None:
    return jax.vmap(partial(model.residual, point.theta, point.nu))(slab.rows)


@jit_for_cpu
def _remainders(model: PlugInModel, point: Point, factor: np.ndarray, slab: Slab) -> Array:
    """Return each row's ½ ∇²g : factor · factorᵀ, in the point's coordinates."""

    def gradients(at: Point) -> Array:
        return _smooth_gradients(model, point.bandwidth, slab, at.theta, at.nu)

    centre = gradients(point)

    # Second differences also see a kink, which a third derivative of the loss would miss.
    def add(total: jax.Array, offset: np.ndarray) -> tuple:
        up, down = point.move(offset), point.move(-offset)
        return total + ((gradients(up) + gradients(down)) / 2 - centre), None

    return lax.scan(add, jnp.zeros_like(centre), factor.T)[0] @ point.basis


def _smooth_gradients(
    model: PlugInModel, bandwidth: Array | Bandwidth, slab: Slab, theta: Array, nu: Array
) -> Array:
    """Return, for each row, the function whose slope is H. For most models it is g itself."""

    def smooth(row: PyTree) -> Array:
        width = bandwidth
        if isinstance(width, Bandwidth):
            width = width.width(row[0].ravel(), jnp.asarray(model.residual(theta, nu, row)))
        return model.smoothed(theta, nu, row, width)

    return jax.vmap(smooth)(slab.rows)


def _sum_real_rows(values: Array, slab: Slab) -> Array:
    """Return the sum of a value over the rows that are not padding."""
    return (jnp.arange(len(values)) < slab.n).astype(values.dtype) @ values
