"""TODO"""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import FLOAT64, Array, PyTree, Tree, namespace
from ..model.data_problem import AnyProblem, DataProblem
from ..model.gains import PowerGain
from ..model.minimum import hessian
from ..model.plug_in import PlugInModel
from ..model.schedules import StepSize
from ..model.solution import solution_of, some_rows

# SECTION: Steps that are stable on a model itself, whose rows can curve far more than their mean does.

_ROWS, _MOST_GROWTH = 4096, 4
UNSTABLE = "every step tried is unstable on the model itself; tune step_size.D too, or lower it"


class Stability(NamedTuple):
    """A step η multiplies E‖θ − θ*‖² by at most 1 + η (η − limit) · curvature."""

    limit: float | None = None
    curvature: float = 0.0

    @classmethod
    def of(cls, problem: AnyProblem) -> "Stability":
        """The bound is for SGD's own step, and for a gradient that does not jump."""
        if not (isinstance(problem, DataProblem) and problem.method.is_plain()):
            return cls()
        found, sample = solution_of(problem), some_rows(problem.rows, _ROWS, FLOAT64)
        H, of_row = found.H, np.asarray(_squared_slopes(problem.model, *found[:2], sample))
        squares = H.T @ H + (of_row - H.T @ H) / problem.batch
        rates, axes = np.linalg.eigh(H + H.T)
        if rates[0] <= 0 or not of_row.any():
            return cls()
        steepest = np.linalg.eigvalsh(axes.T @ squares @ axes / np.outer(rates, rates) ** 0.5)[-1]
        return cls(1 / steepest, np.linalg.eigvalsh(squares)[-1])

    def fails(self, etas: Array) -> Array:
        """Whether these steps can magnify the mean square error several times over."""
        if self.limit is None:
            return False
        excess = jnp.maximum(etas - self.limit, 0)
        return (1 + etas * excess * self.curvature).prod() > _MOST_GROWTH


@jax.jit
def _squared_slopes(model: PlugInModel, theta: Array, nu: Array, sample: PyTree) -> Array:
    """E JᵀJ, for the Jacobian J of one row's gradient."""

    def add(total: Array, row: PyTree) -> tuple[Array, None]:
        J = jax.jacfwd(model.g)(theta, nu, row)
        return total + J.T @ J / len(jax.tree.leaves(sample)[0]), None

    return jax.lax.scan(add, jnp.zeros((len(theta), len(theta))), sample)[0]


# SECTION: The admissible hyperparameters, as the image of a unit cube.

_OF_STEPS = D, ALPHA, OFFSET, BETA = (
    "step_size.D",
    "step_size.alpha",
    "step_size.offset",
    "method.beta",
)
NAMES = (*_OF_STEPS, "error.c", "error.a", "error.rho")
# Each hyperparameter is spread evenly in the logarithm of its distance from here, or else from 0.
_ORIGINS = {"error.c": 0.5, OFFSET: -1.0, BETA: 1.0}
_MARGIN = 1e-3  # from a strict inequality
_MOST_OVERSHOOT, _LARGEST_BETA, _MOST_MODEL_OFFSET = 1e5, 0.99, 1000
_FIRST_STEPS, _HALVINGS, _LARGE_C = 4096, 32, 18.0


def value_of(problem: AnyProblem, name: str) -> Array:
    part, field = name.split(".")
    return getattr(getattr(problem, part), field, None)


def tunable(problem: AnyProblem, over: Any) -> tuple[str, ...]:
    """The full names of those asked for. By default, all but the offset and momentum's β."""
    in_use = NAMES if getattr(problem, "has_nuisance", True) else _OF_STEPS
    present = [name for name in in_use if value_of(problem, name) is not None]
    spellings = {spelling: name for name in present for spelling in (name, name.split(".")[1])}
    usual = [name for name in present if name not in (OFFSET, BETA)]
    asked = usual if over is None else [over] if isinstance(over, str) else list(over)
    if not asked or any(name not in spellings for name in asked):
        choices = sorted(present, key=lambda name: name not in usual)
        raise ValueError(f"over is {inputs.brief(over)}; choose from {', '.join(choices)}")
    return tuple(name for name in present if name in map(spellings.get, asked))


def moves_steps(names: tuple[str, ...]) -> bool:
    return not set(_OF_STEPS).isdisjoint(names)


def with_value(problem: Tree, name: str, value: Array) -> Tree:
    return eqx.tree_at(partial(value_of, name=name), problem, value)


def with_values_of(source: AnyProblem, problem: Tree, names: tuple[str, ...]) -> Tree:
    for name in names:
        problem = with_value(problem, name, value_of(source, name))
    return problem


class Region(eqx.Module):
    """A pytree, so that another problem's search runs the same compiled program.

    D's range ends at the boldest steps that are allowed, so a search can slide along that limit.
    """

    problem: AnyProblem
    names: tuple[str, ...] = eqx.field(static=True)
    ranges: dict[str, tuple[float, float]]
    flattest: float  # curvature at θ*
    steepest: float
    stability: Stability
    steps: int = eqx.field(static=True)
    averages: bool = eqx.field(static=True)  # whether the target does

    @classmethod
    def of(
        cls,
        problem: AnyProblem,
        given: AnyProblem,
        names: tuple[str, ...],
        steps: int,
        averages: bool,
    ) -> "Region":
        """Around `problem`, which is the `given` one or its linearisation."""
        # A longer offset keeps steps large to the end, where a linearisation misses their noise.
        most_offset = min(steps, _MOST_MODEL_OFFSET) if isinstance(given, DataProblem) else steps
        stability = Stability.of(given) if moves_steps(names) else Stability()
        H = hessian(problem) if moves_steps(names) else np.zeros((1, 1))
        curvatures = np.linalg.eigvalsh((H + H.T) / 2)
        steepest = float(abs(curvatures).max()) or 1.0
        flattest = max(float(curvatures[0]), 1e-6 * steepest)
        ranges = {
            name: _range(name, problem, names, flattest, steepest, most_offset) for name in names
        }
        region = cls(problem, names, ranges, flattest, steepest, stability, steps, averages)
        lowest = region.problem_at(np.zeros(len(names)))
        for name in names:
            low, high = region._range(name, lowest)
            if low > high:
                raise ValueError(
                    f"no {name} meets 1/2 < alpha < 1 and max(1/2, 2 alpha - 1) < rho < 1; "
                    "tune step_size.alpha and error.rho together"
                )
        return region

    def problem_at(self, point: Array) -> AnyProblem:
        problem = self.problem
        for i, name in self._in_order():
            (low, high), origin = self._range(name, problem), _ORIGINS.get(name, 0.0)
            distance = abs(low - origin) ** (1 - point[i]) * abs(high - origin) ** point[i]
            value = origin - distance if name == BETA else origin + distance
            problem = with_value(problem, name, value)
        return problem

    def guesses(self) -> list[np.ndarray]:
        """The start, and narrow basins that a scan would miss."""
        alpha, offset = (float(value_of(self.problem, name)) for name in (ALPHA, OFFSET))
        # Such a D wipes out a far start at step t. Near 4/μ, Theorem 1 applies early for any α.
        alphas = (alpha, *self.ranges.get(ALPHA, ()))
        cases = product((1, 2, 3), alphas, (self.flattest, self.steepest))
        steps = [((t + offset) ** a / curvature, a) for t, a, curvature in cases]
        steps += [(4 / self.flattest / 100 ** (1 - a), a) for a in (0.6, 0.8, 0.9, 0.98)]
        others = [replace(self.problem, step_size=StepSize(*pair, offset)) for pair in steps]
        if "error.c" in self.names:  # A large c has a basin of its own, which rounding cuts short.
            others += [with_value(problem, "error.c", _LARGE_C) for problem in others]
        return [self._nearest(problem) for problem in (self.problem, *others)]

    def growth(self, problem: AnyProblem, eta: Array) -> Array:
        """The factor by which a step of this size can amplify an error, if it is above 1."""
        beta = 0.0 if (stated := problem.method.momentum()) is None else stated
        # The larger root of z² − 2hz + β. Two complex roots have the modulus √β, below 1.
        h = abs(1 + beta - (1 - beta) * self.steepest * eta) / 2
        return h + jnp.sqrt(jnp.maximum(h**2 - beta, 0))

    def is_unstable(self, problem: AnyProblem) -> Array:
        """Whether the first steps may make the model itself diverge."""
        return self.stability.fails(self._first_steps(problem))

    def excludes(self, problem: AnyProblem) -> Array:
        """Whether a point of the cube is not allowed. If D is tuned, its range sees to that."""
        if D in self.names or not moves_steps(self.names):
            return False
        return self._is_too_bold(problem, self._first_steps(problem))

    def stands_still(self, point: np.ndarray) -> bool:
        """Whether D is tuned to its least value, or to steps that halve no error in all."""
        if D not in self.names:
            return False
        times = np.unique(np.geomspace(1, self.steps, 1024).round())
        total = self.problem_at(point).step_size(times[:-1]) @ np.diff(times)
        return bool(point[0] < _MARGIN or self.steepest * total < np.log(2))

    def _first_steps(self, problem: AnyProblem) -> Array:
        return jax.vmap(problem.step_size.__call__)(jnp.arange(1.0, min(self.steps, _FIRST_STEPS)))

    def _is_too_bold(self, problem: AnyProblem, etas: Array) -> Array:
        """Whether the steps are unstable, or swing θ so far that rounding takes its average."""
        overshoots = jnp.maximum(self.growth(problem, etas), 1).prod() > _MOST_OVERSHOOT
        return (overshoots & self.averages) | self.stability.fails(etas)

    @jax.jit
    def _boldest(self, problem: AnyProblem) -> Array:
        """The largest D in its range that is not too bold with the problem's other values."""
        per_unit = self._first_steps(with_value(problem, D, jnp.ones(())))

        def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = jnp.sqrt(ends[0] * ends[1])
            is_bold = self._is_too_bold(problem, middle * per_unit)
            return jnp.where(is_bold, ends[0], middle), jnp.where(is_bold, middle, ends[1])

        return jax.lax.fori_loop(0, _HALVINGS, halve, self.ranges[D])[0]

    def _in_order(self) -> list[tuple[int, str]]:
        """The axes with their names. ρ's range depends on α, and D's on the rest, so D is last."""
        return sorted(enumerate(self.names), key=lambda axis: axis[1] == D)

    def _nearest(self, problem: AnyProblem) -> np.ndarray:
        point = np.zeros(len(self.names))
        for i, name in self._in_order():
            ends = self._range(name, self.problem_at(point))
            low, high, value = abs(
                np.array([*ends, np.clip(value_of(problem, name), *ends)]) - _ORIGINS.get(name, 0)
            )
            point[i] = np.log(value / low) / (np.log(high / low) or 1)
        return point.clip(0, 1)

    def _range(self, name: str, current: AnyProblem) -> tuple[Array, Array]:
        low, high = self.ranges[name]
        if name == "error.rho":
            alpha = value_of(current, ALPHA)
            return namespace((low, alpha)).maximum(low, 2 * alpha - 1 + _MARGIN), high
        if name == D and (self.averages or self.stability.limit is not None):
            return low, self._boldest(current)
        return low, high


def _range(
    name: str, problem: AnyProblem, names: tuple, flattest: float, steepest: float, most_offset: int
) -> tuple[float, float]:
    own, low, high = float(value_of(problem, name)), 0.5 + _MARGIN, 1 - _MARGIN
    if name == ALPHA and isinstance(problem.error, PowerGain):
        rho = high if "error.rho" in names else float(problem.error.rho)
        return low, min(high, (1 + rho - _MARGIN) / 2 - 1e-12)
    ranges = {
        # From far too timid for the steepest direction to far too bold for any.
        D: (min(1e-4 / steepest, own), max(1e3 / flattest, own)),
        OFFSET: (min(0.0, own), max(1.0 * most_offset, own)),
        BETA: (0.0, max(_LARGEST_BETA, own)),
        "error.c": (low, max(50.0, own)),
        "error.a": (min(1e-3, own or 1), 1.0),
    }
    return ranges.get(name, (low, high))
