"""The admissible hyperparameters, as the image of a unit cube.

They are those in the user's ranges, or else those that the theorems allow. On a model the steps
must also be stable, and its rows can curve far more than their mean does.
"""

from itertools import product
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import FLOAT64, Array, PyTree, get_namespace
from ..model.data_problem import AnyProblem, DataProblem
from ..model.gains import PowerGain
from ..model.minimum import hessian
from ..model.names import get_value
from ..model.plug_in import PlugInModel
from ..model.solution import find_solution, pick_rows
from ..theory.hypotheses import step_law
from ..theory.time_scales import find_gain_unit
from .numbers import ALPHA, BETA, OFFSET, RHO, A, C, D, Numbers, replace_leaf

# A usual range is spread evenly in the logarithm of the distance from here, or else from 0.
_ORIGINS = {C: 0.5, OFFSET: -1.0, BETA: 1.0}
_WIDE = 10  # So is a user's range of positive numbers, if its ends are further apart than this.
_MARGIN = 1e-3  # from a strict inequality
_LARGEST_BETA, _MOST_MODEL_OFFSET, _LARGE_C = 0.99, 1000, 18.0

_FIRST_STEPS = 4096  # Only these are examined for boldness.
_MOST_OVERSHOOT = 1e5  # the factor by which they may swing θ, if the target averages
_MOST_GROWTH = 4  # the factor by which they may raise a model's mean square error
_ROWS, _HALVINGS = 4096, 32

UNSTABLE = "every step tried is unstable on the model itself; tune step_size.D too, or lower it"


def _moves_steps(numbers: Numbers) -> bool:
    return numbers.touch("step_size") or BETA in numbers.names


class _Stability(NamedTuple):
    """On a model, a step η multiplies E‖θ − θ*‖² by at most 1 + η (η − limit) · curvature."""

    limit: float | None = None  # None if no such bound is known
    curvature: float = 0.0

    @classmethod
    def from_problem(cls, problem: AnyProblem) -> "_Stability":
        """The bound, which is known for SGD's own step, and for a gradient that does not jump."""
        if not (isinstance(problem, DataProblem) and problem.method.is_plain()):
            return cls()
        solution = find_solution(problem)
        sample = pick_rows(problem.rows, _ROWS, FLOAT64)
        H = solution.H
        of_row = np.asarray(_squared_slopes(problem.model, solution.theta, solution.nu, sample))
        squares = H.T @ H + (of_row - H.T @ H) / problem.batch  # E JᵀJ for a whole batch
        # A step changes E‖e‖² by eᵀ (η² E JᵀJ − η (H + Hᵀ)) e, which is negative up to the limit.
        rates, axes = np.linalg.eigh(H + H.T)
        if rates[0] <= 0 or not of_row.any():
            return cls()
        steepest = np.linalg.eigvalsh(axes.T @ squares @ axes / np.outer(rates, rates) ** 0.5)[-1]
        return cls(1 / steepest, np.linalg.eigvalsh(squares)[-1])

    def fails(self, etas: Array) -> Array | bool:
        """Whether these steps can magnify the mean square error several times over."""
        if self.limit is None:
            return False
        excess = jnp.maximum(etas - self.limit, 0)
        return (1 + etas * excess * self.curvature).prod() > _MOST_GROWTH


@jax.jit
def _squared_slopes(model: PlugInModel, theta: Array, nu: Array, sample: PyTree) -> Array:
    """E JᵀJ, for the Jacobian J of one row's gradient."""

    def add(total: jax.Array, row: PyTree) -> tuple[jax.Array, None]:
        J = jax.jacfwd(model.g)(theta, nu, row)
        return total + J.T @ J / len(jax.tree.leaves(sample)[0]), None

    return jax.lax.scan(add, jnp.zeros((len(theta), len(theta))), sample)[0]


class Region(eqx.Module):
    """The map from the cube, which has an axis for each entry of each number, to problems.

    It is a pytree, so that another problem's search runs the same compiled program.
    D's range ends at the boldest steps that are allowed, so a search can slide along that limit.
    """

    problem: AnyProblem
    numbers: Numbers
    ranges: dict[str, tuple]
    flattest: float  # the least curvature at θ*
    steepest: float  # the largest
    gain_unit: float  # The usual ranges of c and a scale with it.
    stability: _Stability
    steps: int = eqx.field(static=True)
    averages: bool = eqx.field(static=True)  # whether the target does

    @classmethod
    def from_problem(
        cls, problem: AnyProblem, numbers: Numbers, steps: int, averages: bool
    ) -> "Region":
        """The region around the start."""
        # A longer offset keeps steps large to the end, where a linearisation misses their noise.
        most_offset = min(steps, _MOST_MODEL_OFFSET) if isinstance(problem, DataProblem) else steps
        if _moves_steps(numbers):
            stability, H = _Stability.from_problem(problem), hessian(problem)
        else:
            stability, H = _Stability(), np.zeros((1, 1))
        curvatures = np.linalg.eigvalsh((H + H.T) / 2)
        steepest = float(abs(curvatures).max()) or 1.0
        flattest = max(float(curvatures[0]), 1e-6 * steepest)
        usual = list(filter(numbers.has_usual_range, numbers.names))
        unit = find_gain_unit(problem) if {C, A} & set(usual) else 1.0
        ranges = numbers.ranges | {
            name: _find_range(name, problem, numbers.names, flattest, steepest, most_offset, unit)
            for name in usual
        }
        region = cls(problem, numbers, ranges, flattest, steepest, unit, stability, steps, averages)
        # A fixed α or ρ may leave no room for the other.
        lowest = region.problem_at(np.zeros(len(numbers.owners)))
        for name in usual:
            low, high = region._range_at(name, lowest)
            if low > high:
                raise ValueError(
                    f"no {name} meets 1/2 < alpha < 1 and max(1/2, 2 alpha - 1) < rho < 1; "
                    "tune step_size.alpha and error.rho together"
                )
        return region

    def problem_at(self, point: Array) -> AnyProblem:
        """The problem with the values that this point of the cube stands for."""
        problem = self.problem
        for axes, name in self._order_axes():
            low, high = self._range_at(name, problem)
            shares = point[axes].reshape(np.shape(low))
            if name in self.numbers.ranges:
                value = _interpolate(low, high, shares)
            else:
                origin = self._get_origin(name)
                distance = abs(low - origin) ** (1 - shares) * abs(high - origin) ** shares
                value = origin - distance if name == BETA else origin + distance
            problem = self.numbers.write(problem, {name: value})
        return problem

    def values_at(self, point: np.ndarray) -> dict[str, Any]:
        """The values that this point stands for, by name."""
        return self.numbers.read(self.problem_at(point))

    def make_guesses(self) -> list[np.ndarray]:
        """The start's point, and then points in narrow basins that a scan would miss."""
        start = self.numbers.read(self.problem)
        changes: list[dict] = []
        if self.problem.step_size.power_law() is not None and {D, ALPHA} & set(start):
            alphas = (float(step_law(self.problem.step_size)[1]), *self.ranges.get(ALPHA, ()))
            offset = float(getattr(self.problem.step_size, "offset", 0))
            # With η_t · curvature = 1, the step t wipes out a far start.
            cases = product((1, 2, 3), alphas, (self.flattest, self.steepest))
            laws = [((t + offset) ** a / curvature, a) for t, a, curvature in cases]
            # With D near 4/μ, Theorem 1 applies early for any α.
            laws += [(4 / self.flattest / 100 ** (1 - a), a) for a in (0.6, 0.8, 0.9, 0.98)]
            changes = [{D: size, ALPHA: a} for size, a in laws]
        if C in start:  # A large c has a basin of its own, which rounding cuts short.
            changes += [change | {C: _LARGE_C * self.gain_unit} for change in changes or [{}]]
        return [self._find_nearest(start | change) for change in ({}, *changes)]

    def growth(self, problem: AnyProblem, eta: Array) -> Array:
        """The factor by which a step of this size can amplify an error, if it is above 1."""
        beta = problem.method.momentum()
        if beta is None:  # Another method may well be stable at any step, as an implicit one is.
            return jnp.zeros_like(eta)
        # The larger root of z² − 2hz + β. Two complex roots have the modulus √β, below 1.
        h = jnp.abs(1 + beta - (1 - beta) * self.steepest * eta) / 2
        return h + jnp.sqrt(jnp.maximum(h**2 - beta, 0))

    def is_unstable(self, problem: AnyProblem) -> Array | bool:
        """Whether the first steps may make the model itself diverge."""
        return self.stability.fails(self._first_steps(problem))

    def excludes(self, problem: AnyProblem) -> Array | bool:
        """Whether a point of the cube is not allowed. D's usual range sees to that."""
        if self.numbers.has_usual_range(D) or not _moves_steps(self.numbers):
            return False
        return self._is_too_bold(problem, self._first_steps(problem))

    def stands_still(self, point: np.ndarray) -> bool:
        """Whether D is tuned to its least value, or to steps that halve no error in all."""
        if not self.numbers.has_usual_range(D):
            return False
        times = np.unique(np.geomspace(1, self.steps, 1024).round())
        total = self.problem_at(point).step_size(times[:-1]) @ np.diff(times)
        # D is the first axis. Steps shrink an error by at most about exp(−curvature · Σ η).
        return bool(point[0] < _MARGIN or self.steepest * total < np.log(2))

    def _get_origin(self, name: str) -> float:
        origin = _ORIGINS.get(name, 0.0)
        return origin * self.gain_unit if name == C else origin

    def _first_steps(self, problem: AnyProblem) -> Array:
        return jax.vmap(problem.step_size.__call__)(jnp.arange(1.0, min(self.steps, _FIRST_STEPS)))

    def _is_too_bold(self, problem: AnyProblem, etas: Array) -> Array:
        """Whether the steps are unstable, or swing θ so far that rounding takes its average."""
        overshoots = jnp.maximum(self.growth(problem, etas), 1).prod() > _MOST_OVERSHOOT
        return (overshoots & self.averages) | self.stability.fails(etas)

    @jax.jit
    def _find_boldest(self, problem: AnyProblem) -> Array:
        """The largest D in its range that is not too bold with the problem's other values."""
        per_unit = self._first_steps(replace_leaf(problem, D, jnp.ones(())))

        def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = ends
            middle = jnp.sqrt(low * high)
            is_bold = self._is_too_bold(problem, middle * per_unit)
            return jnp.where(is_bold, low, middle), jnp.where(is_bold, middle, high)

        return jax.lax.fori_loop(0, _HALVINGS, halve, self.ranges[D])[0]

    def _order_axes(self) -> list[tuple[np.ndarray, str]]:
        """Each name with its axes. ρ's range depends on α, and D's on the rest, so D is last."""
        owners, names = self.numbers.owners, self.numbers.names
        pairs = [(np.flatnonzero(owners == k), name) for k, name in enumerate(names)]
        return sorted(pairs, key=lambda pair: pair[1] == D)

    def _find_nearest(self, values: dict[str, Any]) -> np.ndarray:
        """The point whose values are nearest to these. It inverts `problem_at`."""
        point = np.zeros(len(self.numbers.owners))
        problem = self.problem
        for axes, name in self._order_axes():
            ends = np.array(self._range_at(name, problem))
            inside = np.clip(values[name], *ends)
            problem = self.numbers.write(problem, {name: inside})
            if name in self.numbers.ranges:
                point[axes] = _find_shares(ends[0], ends[1], inside).ravel()
            else:
                low, high, value = abs(np.array([*ends, inside]) - self._get_origin(name))
                point[axes] = np.log(value / low) / (
                    np.log(high / low) or 1
                )  # It may be one value.
        return point.clip(0, 1)

    def _range_at(self, name: str, current: AnyProblem) -> tuple:
        """The least and the largest value of a name, given the problem's other values."""
        low, high = self.ranges[name]
        if name == RHO and self.numbers.has_usual_range(RHO):  # Theorem 2 needs ρ > 2α − 1.
            _, alpha = step_law(current.step_size)
            return get_namespace((low, alpha)).maximum(low, 2 * alpha - 1 + _MARGIN), high
        has_limit = self.averages or self.stability.limit is not None
        if name == D and has_limit and current.step_size.power_law() is not None:
            return low, self._find_boldest(current)
        return low, high


def _is_wide(low: Array, high: Array) -> Array:
    return (low > 0) & (high > _WIDE * low)


def _interpolate(low: Array, high: Array, shares: Array) -> Array:
    """The values at these shares of a user's range."""
    where = get_namespace((low, high, shares)).where
    is_wide = _is_wide(low, high)
    geometric = where(is_wide, low, 1) ** (1 - shares) * where(is_wide, high, 1) ** shares
    return where(is_wide, geometric, (1 - shares) * low + shares * high)


def _find_shares(low: np.ndarray, high: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The inverse of `_interpolate`. An entry whose range is one value lies in the middle."""
    with np.errstate(all="ignore"):
        geometric = np.log(values / low) / np.log(high / low)
        shares = np.where(_is_wide(low, high), geometric, (values - low) / (high - low))
    return np.where(low < high, shares, 0.5)


def _find_range(
    name: str,
    problem: AnyProblem,
    names: tuple,
    flattest: float,
    steepest: float,
    most_offset: int,
    unit: float,
) -> tuple[float, float]:
    """The usual range of a name. Where no theorem limits it, it takes in the start's value."""
    start = float(get_value(problem, name))
    low, high = 0.5 + _MARGIN, 1 - _MARGIN  # for α and ρ
    if name == ALPHA and isinstance(problem.error, PowerGain):  # α < (1 + ρ) / 2
        rho = high if RHO in names else float(problem.error.rho)
        return low, min(high, (1 + rho - _MARGIN) / 2 - 1e-12)
    ranges = {
        # From far too timid for the steepest direction to far too bold for any.
        D: (min(1e-4 / steepest, start), max(1e3 / flattest, start)),
        OFFSET: (min(0.0, start), max(1.0 * most_offset, start)),
        BETA: (0.0, max(_LARGEST_BETA, start)),
        C: (low * unit, max(50 * unit, start)),
        A: (min(1e-3 * unit, start or 1), unit),
    }
    return ranges.get(name, (low, high))
