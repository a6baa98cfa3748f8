"""How many drawn rows an estimate of θ* and ν* takes.

An estimate from N rows adds about T · batch / N to the mean square error that a run reports. N
comes in fixed tiers, so that runs with nearby horizons are measured about the very same point.
"""

from typing import NamedTuple

import jax

from ...core.dtypes import default_dtype
from .closed_forms import Solution, closed_form
from .population import CHAINS
from .problem import AnyProblem, DataProblem
from .rows import HeldRows, Rows

USUAL_TIER = 0  # It serves `minimizer`, the theory and `init`.
SHORT_TIER = -3  # only for ν*, where θ* is given
_TOP_TIER = 5
_USUAL_STEPS, _GROWTH = 2**13, 4  # of each chain
_ROWS_FOR_EACH = 50  # of a run's rows, which keeps the added error under 2%
_NARROW, _MOST_THINNING = 16, 16


class Tier(NamedTuple):
    number: int
    longest: float  # the horizon up to which it serves


def find_thinning(rows: Rows) -> int:
    """The factor by which wide rows are drawn in smaller numbers."""
    row = jax.eval_shape(lambda: rows.rehearsed(default_dtype()))
    width = sum(part.size for part in jax.tree.leaves(row))
    return min(-(-width // _NARROW), _MOST_THINNING)


def count_steps(tier: int, thinning: int) -> int:
    """The rows that a tier draws from each chain."""
    return int(_USUAL_STEPS * _GROWTH**tier) // thinning


def choose_tier(problem: AnyProblem, steps: int | None) -> Tier | None:
    """The lowest tier that serves the horizon, or None if a run estimates nothing from drawn rows.

    With no horizon, it is the usual one.

    Raises:
        ValueError: if θ* is not given, and no tier serves the horizon.
    """
    if not isinstance(problem, DataProblem) or not _is_estimated(problem):
        return None
    is_given, thinning = problem.truth is not None, find_thinning(problem.rows)
    numbers = list(range(USUAL_TIER, _TOP_TIER + 1))
    if is_given and steps is not None:
        numbers.insert(0, SHORT_TIER)
    for number in numbers:
        longest = CHAINS * count_steps(number, thinning) // (_ROWS_FOR_EACH * problem.batch)
        if steps is None or steps <= longest:
            return Tier(number, longest)
    if is_given:  # Only b is measured from an estimate.
        return Tier(_TOP_TIER, float("inf"))
    raise ValueError(
        f"steps is {steps}, but an estimate of θ* is precise enough for at most {longest:,} steps "
        "on these rows; give truth"
    )


def _is_estimated(problem: DataProblem) -> bool:
    if isinstance(problem.truth, Solution) or isinstance(problem.rows, HeldRows):
        return False
    if problem.truth is not None and not problem.has_nuisance:
        return False
    return closed_form(problem.model, problem.rows) is None
