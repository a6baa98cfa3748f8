"""TODO"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple
from warnings import catch_warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from ..core import inputs
from ..core.arrays import FLOAT64, Array, Scalar, cast, on_host, precision, to_numpy
from ..core.host import Meter
from ..engine.guards import DivergenceWarning
from ..engine.random import key_words
from ..model.data_problem import DataProblem
from ..model.errors import Weights
from ..model.problem import Problem
from ..simulation import simulate
from ..theory.chains import LONGEST_WALK
from ..theory.constants import constants
from ..theory.hypotheses import Conclusion
from ..theory.moments import System, exact_moments, is_linearised, moments_of, system_of
from ..theory.recursive import recursive_bound
from ..theory.theorem1 import mse_bound
from .minimise import Minimum, compiled_call, descend
from .region import D, Region, with_values_of

# SECTION: What `tune` minimises: the targets that it knows by name, or a user's function.

Target = Callable[..., Scalar]  # of one problem
TARGETS = (
    "mse_average",
    "mse_last",
    "mse_bound",
    "recursive_bound",
    "simulated_mse_average",
    "simulated_mse_last",
)
# A point whose steps must be taken in turn for longer is skipped, unless the start is one too.
_LONGEST_WALK = 2**16


class ExactTarget(eqx.Module):
    """A mean squared error, for problems that differ from one in their steps and gains alone."""

    system: System
    name: str = eqx.field(static=True)
    steps: int = eqx.field(static=True)
    burn_in: int = eqx.field(static=True)
    walk: int = eqx.field(static=True, default=_LONGEST_WALK)

    def __call__(self, problem: Problem) -> Array:
        system, times = self.system.with_steps_of(problem), np.array([self.steps])
        last, average, *_ = moments_of(system, times, self.burn_in, longest_walk=self.walk)
        return (last if self.name == "mse_last" else average)[0]


def target_of(
    start: Any, target: str | Target, steps: int, burn_in: int, key: Array, paths: int
) -> tuple[Target, tuple[str, ...]]:
    """The function, which is a pytree, and the caveats about its values."""
    if callable(target):
        own = inputs.function("target", target)

        def checked(problem: Any) -> Array:
            value = jnp.squeeze(inputs.returned("target", own(problem), FLOAT64))
            inputs.check_output("target", value, ())
            return value

        return Partial(checked), ()
    if target not in TARGETS:
        raise ValueError(f"target is {inputs.brief(target)}; use one of {', '.join(TARGETS)}")
    name = target.removeprefix("simulated_")
    if name != target:
        run = partial(simulate, key=key, steps=steps, paths=paths, burn_in=burn_in, save_at=[])
        caveats: tuple[str, ...] = ("the values are on the tuning noise",)
        return Partial(lambda problem: getattr(run(problem), name)), caveats
    if name.endswith("bound"):
        known = constants(start, None, None, None)  # once, as it may take a search
        Conclusion.of("the bound", None, *known.hypotheses).concluded()
        bound = mse_bound if name == "mse_bound" else recursive_bound
        given = {"mu": known.mu, "L": known.L, "sigma2": known.sigma2}
        return Partial(partial(bound, t=steps), **given), known.caveats
    caveats = ("the values are those of the linearised problem",) * is_linearised(start)
    if isinstance(start.error, Weights):
        return Partial(lambda x: getattr(exact_moments(x, steps, burn_in), name)), caveats
    exact = ExactTarget(system_of(start).diagonalised(), name, steps, burn_in)
    needs_longer = steps > _LONGEST_WALK and np.isnan(compiled_call(exact, start))
    return replace(exact, walk=LONGEST_WALK) if needs_longer else exact, caveats


# SECTION: Judge tuned values on a model itself, which its linearisation can flatter.

STEPS_PER_PATH, _FEWEST_PATHS = 2**16, 64
_TRIALS_PER_NAME, _FIRST_STEP, _RESOLUTION = 12, 0.15, 0.02
_TOWARDS_START, _SHARES_OF_D = (1 / 3, 2 / 3, 1), (0.8, 0.55, 0.3)
_AS_PREDICTED = 1.05


class Score(NamedTuple):
    """A simulated mean square error."""

    mean: float
    se: float

    @property
    def cautious(self) -> float:
        """A few wild paths raise the standard error as much as the mean, so they count twice."""
        return self.mean + self.se


@dataclass(frozen=True)
class Trials:
    """Simulations of a model on common noise, each of at most `paths` × 65,536 path-steps."""

    region: Region  # of the linearisation
    name: str
    steps: int
    burn_in: int
    key: Array
    paths: int

    @property
    def width(self) -> int:
        """A long horizon is reached with fewer paths."""
        return min(self.paths, max(self.paths * STEPS_PER_PATH // self.steps, _FEWEST_PATHS))

    @property
    def horizon(self) -> int:
        return min(self.steps, self.paths * STEPS_PER_PATH // self.width)

    def on_new_noise(self) -> "Trials":
        key = jax.random.wrap_key_data(key_words(self.key), impl="threefry2x32")
        return replace(self, key=jax.random.fold_in(key, 1))

    def score(self, problem: DataProblem) -> Score:
        """Past the horizon of a trial, the linearisation says how the error goes on."""
        burn_in = self.burn_in * self.horizon // self.steps
        with catch_warnings(action="ignore", category=DivergenceWarning):
            run = simulate(problem, self.key, self.horizon, self.width, burn_in, save_at=[])
        mean, se = float(getattr(run, self.name)), float(getattr(run, f"{self.name}_se"))
        factor = 1.0
        if self.horizon < self.steps:
            tried, whole = (evaluate(target, self.region, problem) for target in self._linear)
            factor = whole / tried if tried else 1.0
        if not np.isfinite(factor * mean):
            return Score(np.inf, 0.0)
        return Score(factor * mean, factor * float(np.nan_to_num(se)))

    @cached_property
    def _linear(self) -> list[Target]:
        """The linearisation's error at a trial's horizon, and at the whole."""
        start, key = self.region.problem, self.key
        with on_host(), precision(FLOAT64):
            return [
                target_of(start, self.name, steps, self.burn_in * steps // self.steps, key, 0)[0]
                for steps in (self.horizon, self.steps)
            ]


def evaluate(target: Target, region: Region, problem: DataProblem) -> float:
    """A target of the region's linearisation, at the problem's tuned values."""
    with on_host(), precision(FLOAT64):
        linear = cast(with_values_of(problem, region.problem, region.names), FLOAT64)
        return float(compiled_call(target, linear))


def model_at(problem: DataProblem, region: Region, point: np.ndarray) -> DataProblem:
    with on_host(), precision(FLOAT64):
        return with_values_of(to_numpy(region.problem_at(point)), problem, region.names)


def search_on_model(
    problem: DataProblem, trials: Trials, predicted: Minimum, start: np.ndarray, meter: Meter
) -> Minimum:
    """The linearisation's best point if the model does as well there, or else a better one."""
    region, size = trials.region, len(start)
    meter.begin("Simulating", 7 + _TRIALS_PER_NAME * size)

    def score_at(point: np.ndarray) -> float:
        return score_once(tuple(point))

    @cache
    def score_once(point: tuple[float, ...]) -> float:
        meter.advance(1)
        model = model_at(problem, region, np.array(point))
        with on_host(), precision(FLOAT64):
            excluded = bool(region.excludes(model))
        return np.inf if excluded else trials.score(model).cautious

    tried = [Minimum(predicted.point, score_at(predicted.point))]
    if tried[0].value <= _AS_PREDICTED * predicted.value:
        return predicted._replace(value=tried[0].value)
    points = [predicted.point + share * (start - predicted.point) for share in _TOWARDS_START]
    if D in region.names:
        is_D = np.isin(region.names, D)
        points += [predicted.point * np.where(is_D, share, 1) for share in _SHARES_OF_D]
    tried += [Minimum(point, score_at(point)) for point in points]
    origin = min(tried, key=lambda result: result.value)
    best = descend(score_at, origin, _FIRST_STEP, _RESOLUTION, _TRIALS_PER_NAME)
    return best._replace(converged=predicted.converged)
