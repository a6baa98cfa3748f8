"""Judge tuned values on a model itself, which its linearisation can flatter."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple
from warnings import catch_warnings

import jax
import numpy as np

from ..core.arrays import Array, to_numpy
from ..core.dtypes import FLOAT64, cast, on_host, precision
from ..core.meter import Meter
from ..engine.divergence import DivergenceWarning
from ..engine.random.stream import key_words
from ..model.data.problem import DataProblem
from ..simulation import simulate
from .minimise import Minimum, compiled_call, descend
from .region import D, Region, with_values_of
from .targets import Target, target_of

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
