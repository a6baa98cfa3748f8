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
from ..core.arrays import FLOAT64, Array, Number, Scalar, on_host, use_precision
from ..core.host import Meter
from ..engine.guards import DivergenceWarning
from ..model.data_problem import AnyProblem, DataProblem
from ..model.errors import Weights
from ..model.names import get_value
from ..model.problem import Problem
from ..simulation import simulate
from ..theory.chains import LONGEST_WALK
from ..theory.constants import UnprovedConstantWarning, find_constants
from ..theory.hypotheses import Conclusion, HypothesisError, name_uncovered_step
from ..theory.linear import as_linear_problem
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
from .numbers import BUILT_IN, D, Numbers
from .region import Region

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

    def __call__(self, problem: AnyProblem) -> Scalar:
        system = self.system.with_steps_of(as_linear_problem(problem))
        moments = compute_system_moments(
            system, np.array([self.steps]), self.burn_in, longest_walk=self.walk
        )
        return getattr(moments, self.name)[0]


class BoundTarget(eqx.Module):
    """A bound, with what the tuned numbers leave alone worked out once."""

    constants: dict[str, Number]
    linear: Problem | None  # the start's linearisation, if only its steps and gains change
    names: tuple[str, ...] = eqx.field(static=True)
    bound: Callable = eqx.field(static=True)
    steps: int = eqx.field(static=True)

    def __call__(self, problem: AnyProblem) -> Scalar:
        if self.linear is not None:
            values = {name: get_value(problem, name) for name in self.names}
            problem = Numbers(self.names, {}, ()).write(self.linear, values)
        with catch_warnings(action="ignore", category=UnprovedConstantWarning):  # It is a caveat.
            return self.bound(problem, self.steps, **self.constants)


class SimulatedTarget(eqx.Module):
    """A mean squared error, from the same noise for every problem."""

    key: Array
    name: str = eqx.field(static=True)
    steps: int = eqx.field(static=True)
    burn_in: int = eqx.field(static=True)
    paths: int = eqx.field(static=True)

    def __call__(self, problem: AnyProblem) -> Scalar:
        run = simulate(problem, self.key, self.steps, self.paths, self.burn_in, save_at=[])
        return getattr(run, self.name)


def make_new_key(key: Array) -> Array:
    """The words of a key whose noise a search with this one has not seen."""
    typed = jax.random.wrap_key_data(jnp.asarray(key), impl="threefry2x32")
    return jax.random.key_data(jax.random.fold_in(typed, 1))


def make_target(
    start: AnyProblem,
    numbers: Numbers,
    target: str | Target,
    steps: int,
    burn_in: int,
    key: Array,
    paths: int,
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
        caveat = "the values are on the tuning noise"
        return SimulatedTarget(key, name, steps, burn_in, paths), (caveat,)

    linear = as_linear_problem(start)
    uncovered = name_uncovered_step(linear, momentum=not target.endswith("bound"))
    if uncovered:
        raise HypothesisError(
            f"the target {target} does not cover {uncovered}; tune {', '.join(numbers.names)} "
            "with simulated_mse_average or simulated_mse_last"
        )
    if target.endswith("bound"):
        known = find_constants(linear, {})  # once, as it may take a search
        Conclusion.from_hypotheses(
            "the bound", None, *known.hypotheses
        ).conclude()  # It raises if one fails.
        constants = {"mu": known.mu, "L": known.L, "sigma2": known.sigma2}
        if not numbers.are_within("step_size", "error", "theta1"):
            constants = {}
        fixed = linear if _sets_only_steps(numbers, start) else None
        bound = mse_bound if target == "mse_bound" else recursive_bound
        return BoundTarget(constants, fixed, numbers.names, bound, steps), known.caveats

    caveats = ("the values are those of the linearised problem",) if is_linearised(linear) else ()
    if isinstance(linear.error, Weights) or not _sets_only_steps(numbers, start):
        return Partial(lambda x: getattr(exact_moments(x, steps, burn_in), target)), caveats
    return ExactTarget(build_system(linear).diagonalise(), target, steps, burn_in), caveats


def extend_walk(target: Target, evaluate_start: Callable[[Target], Number]) -> Target:
    """The target, which skips no point for its cost if it would skip the start."""
    is_long = isinstance(target, ExactTarget) and target.steps > _LONGEST_WALK
    if is_long and np.isnan(float(evaluate_start(target))):
        return replace(target, walk=LONGEST_WALK)  # type: ignore[type-var]
    return target


def _sets_only_steps(numbers: Numbers, start: AnyProblem) -> bool:
    """Whether the numbers leave the matrices and the start of a linear chain as they are."""
    if numbers.rebuilt or not numbers.are_within("step_size", "method", "error"):
        return False
    of_gain = [name for name in numbers.names if name.startswith("error.") and name not in BUILT_IN]
    # A gain's other numbers may set its z_0.
    has_start = getattr(start.error, "z0", None) is not None
    return "error.loading" not in of_gain and not (of_gain and has_start)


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

    region: Region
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
        return replace(self, key=make_new_key(self.key))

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
        start, numbers = self.region.problem, self.region.numbers
        with on_host(), use_precision(FLOAT64):
            for steps in self.horizon, self.steps:
                burn_in = self.burn_in * steps // self.steps
                target, _ = make_target(start, numbers, self.name, steps, burn_in, self.key, 0)
                targets.append(extend_walk(target, partial(call_compiled, argument=start)))
        return targets


def evaluate(target: Target, region: Region, problem: DataProblem) -> float:
    """The target at the problem's tuned values, with the solution that the region holds."""
    with on_host(), use_precision(FLOAT64):
        solved = region.numbers.write(region.problem, region.numbers.read(problem))
        return float(call_compiled(target, solved))


def model_at(problem: DataProblem, region: Region, point: np.ndarray) -> DataProblem:
    """The model with the values at this point of the region."""
    with on_host(), use_precision(FLOAT64):
        return region.numbers.write(problem, region.values_at(point))


def search_on_model(
    problem: DataProblem, trials: Trials, predicted: Minimum, start: np.ndarray, meter: Meter
) -> Minimum:
    """The linearisation's best point if the model does as well there, or else a better one."""
    region = trials.region
    names, owners = region.numbers.names, region.numbers.owners
    first_trials = 1 + len(_TOWARDS_START) + len(_SHARES_OF_D)
    meter.begin("Simulating", first_trials + _TRIALS_PER_NAME * len(names))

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
    if D in names:
        is_D = owners == names.index(D)
        points += [predicted.point * np.where(is_D, share, 1) for share in _SHARES_OF_D]
    tried = [Minimum(point, score_at(point)) for point in (predicted.point, *points)]
    origin = min(tried, key=lambda result: result.value)

    # The trials are too few for an array's entries, so those move together.
    centre = np.bincount(owners, origin.point) / np.bincount(owners)
    offsets = origin.point - centre[owners]

    def spread(shares: np.ndarray) -> np.ndarray:
        return np.clip(shares[owners] + offsets, 0, 1)

    best = descend(
        lambda shares: score_at(spread(shares)),
        origin._replace(point=centre),
        _FIRST_STEP,
        _RESOLUTION,
        _TRIALS_PER_NAME,
    )
    return Minimum(spread(best.point), best.value, predicted.converged)
