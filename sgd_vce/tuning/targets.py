"""What `tune` minimises: a target that it knows by name, or a user's function.

The linearisation of a model can flatter tuned values, so those are also judged on the model itself.
"""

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
from ..core.arrays import FLOAT64, Array, Scalar, cast, on_host, to_numpy, use_precision
from ..core.host import Meter
from ..engine.guards import DivergenceWarning
from ..engine.random import read_key_words
from ..model.data_problem import DataProblem
from ..model.errors import Weights
from ..model.problem import Problem
from ..simulation import simulate
from ..theory.chains import LONGEST_WALK
from ..theory.constants import find_constants
from ..theory.hypotheses import Conclusion
from ..theory.moments import (
    System,
    build_system,
    compute_system_moments,
    exact_moments,
    is_linearised,
)
from ..theory.recursive import recursive_bound
from ..theory.theorem1 import mse_bound
from .minimise import Minimum, call_compiled, descend
from .region import D, Region, with_values_of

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

_STEPS_PER_PATH, _FEWEST_PATHS = 2**16, 64
_AS_PREDICTED = 1.05  # A model within this factor of its linearisation needs no search.
# Otherwise the search begins from the best of these moves: towards the start, and to a smaller D.
_TOWARDS_START, _SHARES_OF_D = (1 / 3, 2 / 3, 1), (0.8, 0.55, 0.3)
_TRIALS_PER_NAME, _FIRST_STEP, _RESOLUTION = 12, 0.15, 0.02


class ExactTarget(eqx.Module):
    """A mean squared error, for problems that differ from one in their steps and gains alone."""

    system: System
    name: str = eqx.field(static=True)
    steps: int = eqx.field(static=True)
    burn_in: int = eqx.field(static=True)
    walk: int = eqx.field(static=True, default=_LONGEST_WALK)

    def __call__(self, problem: Problem) -> Scalar:
        system = self.system.with_steps_of(problem)
        moments = compute_system_moments(
            system, np.array([self.steps]), self.burn_in, longest_walk=self.walk
        )
        return getattr(moments, self.name)[0]


def make_target(
    start: Any, target: str | Target, steps: int, burn_in: int, key: Array, paths: int
) -> tuple[Target, tuple[str, ...]]:
    """The target as a function that is a pytree, and the caveats about its values."""
    if callable(target):
        function = inputs.as_function("target", target)

        def call(problem: Any) -> Array:
            value = jnp.squeeze(inputs.as_result("target", function(problem), FLOAT64))
            inputs.check_output("target", value, ())
            return value

        return Partial(call), ()
    if target not in TARGETS:
        raise ValueError(f"target is {inputs.abridge(target)}; use one of {', '.join(TARGETS)}")

    if target.startswith("simulated_"):
        name = target.removeprefix("simulated_")
        run = partial(simulate, key=key, steps=steps, paths=paths, burn_in=burn_in, save_at=[])
        caveat = "the values are on the tuning noise"
        return Partial(lambda problem: getattr(run(problem), name)), (caveat,)

    if target.endswith("bound"):
        known = find_constants(start, {})  # once, as it may take a search
        Conclusion.from_hypotheses(
            "the bound", None, *known.hypotheses
        ).conclude()  # It raises if one fails.
        bound = partial(mse_bound if target == "mse_bound" else recursive_bound, t=steps)
        return Partial(bound, mu=known.mu, L=known.L, sigma2=known.sigma2), known.caveats

    caveats = ("the values are those of the linearised problem",) if is_linearised(start) else ()
    if isinstance(start.error, Weights):
        return Partial(lambda x: getattr(exact_moments(x, steps, burn_in), target)), caveats
    exact = ExactTarget(build_system(start).diagonalise(), target, steps, burn_in)
    if steps > _LONGEST_WALK and np.isnan(call_compiled(exact, start)):
        exact = replace(exact, walk=LONGEST_WALK)
    return exact, caveats


# Trials on a model itself


class _Score(NamedTuple):
    """A simulated mean square error."""

    mean: float
    se: float

    @property
    def cautious(self) -> float:
        """The mean plus its standard error."""
        # A few wild paths raise the standard error as much as the mean, so they count twice.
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
        """The number of paths in a trial. A long horizon is reached with fewer."""
        return min(self.paths, max(self.paths * _STEPS_PER_PATH // self.steps, _FEWEST_PATHS))

    @property
    def horizon(self) -> int:
        """The number of steps in a trial, which is less than `steps` if those cost too much."""
        return min(self.steps, self.paths * _STEPS_PER_PATH // self.width)

    def on_new_noise(self) -> "Trials":
        """The same trials, with noise that the search has not seen."""
        key = jax.random.wrap_key_data(jnp.asarray(read_key_words(self.key)), impl="threefry2x32")
        return replace(self, key=jax.random.fold_in(key, 1))

    def score(self, problem: DataProblem) -> _Score:
        """The problem's simulated error at `steps`, which is inf if it diverges."""
        burn_in = self.burn_in * self.horizon // self.steps
        with catch_warnings(action="ignore", category=DivergenceWarning):
            run = simulate(problem, self.key, self.horizon, self.width, burn_in, save_at=[])
        mean = float(getattr(run, self.name))
        se = float(getattr(run, f"{self.name}_se"))
        factor = 1.0
        if self.horizon < self.steps:  # The linearisation says how the error goes on from there.
            tried, whole = (
                evaluate(target, self.region, problem) for target in self._linear_targets
            )
            factor = whole / tried if tried else 1.0
        if not np.isfinite(factor * mean):
            return _Score(np.inf, 0.0)
        return _Score(factor * mean, factor * float(np.nan_to_num(se)))

    @cached_property
    def _linear_targets(self) -> list[Target]:
        """The linearisation's error at a trial's horizon, and at the whole."""
        targets = []
        with on_host(), use_precision(FLOAT64):
            for steps in self.horizon, self.steps:
                burn_in = self.burn_in * steps // self.steps
                target, _ = make_target(self.region.problem, self.name, steps, burn_in, self.key, 0)
                targets.append(target)
        return targets


def evaluate(target: Target, region: Region, problem: DataProblem) -> float:
    """The value of a target of the region's linearisation, at the problem's tuned values."""
    with on_host(), use_precision(FLOAT64):
        linear = cast(with_values_of(problem, region.problem, region.names), FLOAT64)
        return float(call_compiled(target, linear))


def model_at(problem: DataProblem, region: Region, point: np.ndarray) -> DataProblem:
    """The model with the values at this point of the region."""
    with on_host(), use_precision(FLOAT64):
        return with_values_of(to_numpy(region.problem_at(point)), problem, region.names)


def search_on_model(
    problem: DataProblem, trials: Trials, predicted: Minimum, start: np.ndarray, meter: Meter
) -> Minimum:
    """The linearisation's best point if the model does as well there, or else a better one."""
    region = trials.region
    first_trials = 1 + len(_TOWARDS_START) + len(_SHARES_OF_D)
    meter.begin("Simulating", first_trials + _TRIALS_PER_NAME * len(start))

    def score_at(point: np.ndarray) -> float:
        return score_once(tuple(point))

    @cache
    def score_once(point: tuple[float, ...]) -> float:
        meter.advance(1)
        model = model_at(problem, region, np.array(point))
        with on_host(), use_precision(FLOAT64):
            excluded = bool(region.excludes(model))
        return np.inf if excluded else trials.score(model).cautious

    value = score_at(predicted.point)
    if value <= _AS_PREDICTED * predicted.value:
        return predicted._replace(value=value)
    points = [predicted.point + share * (start - predicted.point) for share in _TOWARDS_START]
    if D in region.names:
        is_D = np.isin(region.names, D)
        points += [predicted.point * np.where(is_D, share, 1) for share in _SHARES_OF_D]
    tried = [Minimum(point, score_at(point)) for point in (predicted.point, *points)]
    origin = min(tried, key=lambda result: result.value)
    best = descend(score_at, origin, _FIRST_STEP, _RESOLUTION, _TRIALS_PER_NAME)
    return best._replace(converged=predicted.converged)
