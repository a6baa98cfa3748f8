"""The admissible hyperparameters, as the image of a unit cube."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import Array
from ..model.gains import PowerGain
from ..model.minimum import hessian
from ..model.problem import Problem
from ..model.schedules import StepSize

# α comes before ρ, whose range depends on it.
NAMES = ("step_size.D", "step_size.alpha", "error.c", "error.a", "error.rho")
_MARGIN = 1e-3  # from a strict inequality
_MOST_OVERSHOOT = 1e5


def value_of(problem: Problem, name: str) -> Array:
    part, field = name.split(".")
    return getattr(getattr(problem, part), field, None)


def tunable(problem: Problem, over: Any) -> tuple[str, ...]:
    """The full names of those asked for. By default, all that the problem has."""
    present = [name for name in NAMES if value_of(problem, name) is not None]
    spellings = {spelling: name for name in present for spelling in (name, name.split(".")[1])}
    asked = present if over is None else [over] if isinstance(over, str) else list(over)
    if not asked or any(name not in spellings for name in asked):
        raise ValueError(f"over is {inputs.brief(over)}; choose from {', '.join(present)}")
    return tuple(name for name in present if name in map(spellings.get, asked))


@dataclass(frozen=True)
class Region:
    problem: Problem
    names: tuple[str, ...]
    flattest: float  # curvature at θ*
    steepest: float
    step_range: tuple[float, float]

    @classmethod
    def of(cls, problem: Problem, names: tuple[str, ...]) -> "Region":
        """D ranges from far too timid for the steepest direction to far too bold for any."""
        moves_steps = not set(NAMES[:2]).isdisjoint(names)
        curvatures = np.linalg.eigvalsh(hessian(problem)) if moves_steps else np.zeros(1)
        D, steepest = float(value_of(problem, "step_size.D")), float(abs(curvatures).max()) or 1.0
        flattest = max(float(curvatures[0]), 1e-6 * steepest)
        steps = min(1e-4 / steepest, D), max(1e3 / flattest, D)
        region = cls(problem, names, flattest, steepest, steps)
        for name in names:
            low, high = region._range(name, region.problem_at(np.zeros(len(names))))
            if low > high:
                raise ValueError(
                    f"no {name} meets 1/2 < alpha < 1 and max(1/2, 2 alpha - 1) < rho < 1; "
                    "tune step_size.alpha and error.rho together"
                )
        return region

    def problem_at(self, point: Array) -> Problem:
        problem = self.problem
        for name, share in zip(self.names, point, strict=True):
            (low, high), origin = self._range(name, problem), _origin(name)
            value = origin + (low - origin) ** (1 - share) * (high - origin) ** share
            problem = eqx.tree_at(partial(value_of, name=name), problem, value)
        return problem

    def guesses(self) -> list[np.ndarray]:
        """The start, and narrow basins that a scan would miss."""
        alpha = float(value_of(self.problem, "step_size.alpha"))
        curvatures = self.flattest, self.steepest
        # Such a D wipes out a far start at step t. Near 4/μ, Theorem 1 applies early for any α.
        steps = [(t**alpha / curvature, alpha) for t in (1, 2, 3) for curvature in curvatures]
        steps += [(4 / self.flattest / 100 ** (1 - a), a) for a in (0.6, 0.8, 0.9, 0.98)]
        others = [replace(self.problem, step_size=StepSize(*pair)) for pair in steps]
        return [self._nearest(problem) for problem in (self.problem, *others)]

    def overshoots(self, problem: Problem, steps: int) -> Array:
        """Whether the first steps swing θ so far that its average would be lost to rounding."""
        if set(NAMES[:2]).isdisjoint(self.names):
            return False
        factors = abs(1 - self.steepest * problem.step_size(jnp.arange(1.0, min(steps, 4096))))
        return jnp.maximum(factors, 1).prod() > _MOST_OVERSHOOT

    def stands_still(self, point: np.ndarray, steps: int) -> bool:
        """Whether D is tuned to its least value, or to steps that halve no error in all."""
        if "step_size.D" not in self.names:
            return False
        times = np.unique(np.geomspace(1, steps, 1024).round())
        total = self.problem_at(point).step_size(times[:-1]) @ np.diff(times)
        return bool(point[0] < _MARGIN or self.steepest * total < np.log(2))

    def _nearest(self, problem: Problem) -> np.ndarray:
        point = np.zeros(len(self.names))
        for i, name in enumerate(self.names):
            low, high = np.array(self._range(name, self.problem_at(point))) - _origin(name)
            value = np.clip(value_of(problem, name) - _origin(name), low, high)
            point[i] = np.log(value / low) / (np.log(high / low) or 1)
        return point

    def _range(self, name: str, current: Problem) -> tuple[Array, Array]:
        own, low, high = float(value_of(self.problem, name)), 0.5 + _MARGIN, 1 - _MARGIN
        if name == "step_size.D":
            return self.step_range
        if name == "error.c":
            return low, max(50.0, own)
        if name == "error.a":
            return min(1e-3, own or 1), 1.0
        if name == "error.rho":
            return jnp.maximum(low, 2 * value_of(current, "step_size.alpha") - 1 + _MARGIN), high
        if isinstance(current.error, PowerGain):
            rho = high if "error.rho" in self.names else float(current.error.rho)
            return low, min(high, (1 + rho - _MARGIN) / 2 - 1e-12)
        return low, high


def _origin(name: str) -> float:
    """Each hyperparameter is spread evenly in the logarithm of its distance from here."""
    return 0.5 if name == "error.c" else 0.0
