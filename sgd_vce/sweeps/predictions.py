"""What the theory says about one experiment. Where it says nothing, a note gives the reason."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np

from ..model.arrays import precision
from ..theory.bounds import recursive_bound
from ..theory.constants import UnprovedConstantWarning
from ..theory.float64 import FLOAT64
from ..theory.limits import limit_covariance
from ..theory.moments import ExactMoments, exact_moments
from ..theory.theorem1 import Theorem1Bound, theorem1_bound
from .experiment import Experiment

Value = TypeVar("Value")

# With few paths over very many steps, the recursions would take far longer than the simulation.
_ALWAYS_AFFORDABLE, _PATHS_PER_COORDINATE = 10**9, 16


@dataclass(frozen=True)
class Predictions:
    limit_covariance: np.ndarray | None
    limit_note: str | None
    exact: ExactMoments | None  # at the save times
    exact_note: str | None
    theorem1: Theorem1Bound | None
    theorem1_note: str | None
    recursive_bound: np.ndarray | None
    recursive_bound_note: str | None


def predict(experiment: Experiment, times: np.ndarray) -> Predictions:
    problem, steps, p = experiment.problem, experiment.steps, experiment.problem.p
    slow = None
    if steps * (64 + p**3) > _ALWAYS_AFFORDABLE and experiment.paths < _PATHS_PER_COORDINATE * p:
        slow = "it would take longer than the simulation; compute it from Python"
    burn_in = "Theorem 2's limit is for no burn-in" if experiment.burn_in else None
    return Predictions(
        *_attempt(lambda: limit_covariance(problem), burn_in),
        *_attempt(lambda: exact_moments(problem, times, experiment.burn_in), slow),
        *_attempt(lambda: theorem1_bound(problem, steps), None),
        *_attempt(lambda: recursive_bound(problem, steps), slow),
    )


def _attempt(
    compute: Callable[[], Value], objection: str | None
) -> tuple[Value | None, str | None]:
    if objection:
        return None, objection
    try:
        with precision(FLOAT64), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UnprovedConstantWarning)
            value = jax.device_get(compute())
    except ValueError as error:
        return None, str(error)
    return value, "; ".join(str(warning.message) for warning in caught) or None
