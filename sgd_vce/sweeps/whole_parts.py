"""An axis of whole parts must not undo, unseen, what the problem says about the model."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

import equinox as eqx
import numpy as np

from ..core.arrays import copy_with
from ..model.data.problem import AnyProblem, DataProblem
from ..model.data.solution import NoTruthError, has_root_at_truth, solution_of, truth_of
from ..model.errors import NO_LOADING, ErrorProcess

# They say how any error enters the model, so a swept error that gives none keeps the problem's.
KEPT = ("loading", "remainder", "initial")
# A swept part brings its own. But if none does, the problem's was not meant to be lost.
DEFAULTS = {"noise.S": 1, "noise.Q": 1, "noise.C0": 0, "objective.minimizer": 0}
_Z_LIMIT, _ROUNDING = 5, 1e-6


def in_place_of(old: ErrorProcess, new: Any) -> Any:
    """The swept error `new`, with what it leaves out taken from the problem's."""
    if not isinstance(new, ErrorProcess):
        return new
    # A user's own process may mean anything by `initial`. Only a gain's is z_0.
    names = [x for x in KEPT if x != "initial" or (hasattr(old, "z0") and hasattr(new, "z0"))]
    kept = {x: getattr(old, x) for x in names if _is_left_out(new, x) and _is_given(old, x)}
    for name, value in kept.items():  # A user's own constructor may not take them.
        new = eqx.tree_at(attrgetter(name), new, value, is_leaf=lambda node: node is None)
    return new


def _is_left_out(error: ErrorProcess, name: str) -> bool:
    return hasattr(error, name) and not _is_given(error, name)


def _is_given(error: ErrorProcess, name: str) -> bool:
    value = getattr(error, name, None)
    return value is not None and value is not NO_LOADING


def unset_by(axes: Mapping[str, Any]) -> list[str]:
    """The names in `DEFAULTS` that an axis leaves at their defaults in every cell."""
    unset = []
    for name, default in DEFAULTS.items():
        part, field = name.split(".")
        if part in axes and name not in axes:
            values = axes[part].values() if isinstance(axes[part], Mapping) else axes[part]
            if all(np.array_equal(getattr(x, field, np.nan), default) for x in values):
                unset.append(name)
    return unset


def check_nothing_lost(problem: AnyProblem, unset: list[str]) -> None:
    for name in unset:
        part, field = name.split(".")
        value, default = getattr(getattr(problem, part, None), field, None), DEFAULTS[name]
        if value is not None and not np.array_equal(value, default):
            raise lost(name)


def check_truth_stays(
    problem: AnyProblem, axes: Collection[str], build_unswept: Callable[[], AnyProblem]
) -> None:
    """Refuse a cell whose swept model or rows have moved θ* away from a given truth."""
    names = [name for name in axes if name.partition(".")[0] in ("model", "rows")]
    if not names or not isinstance(problem, DataProblem) or problem.truth is None:
        return
    truth = truth_of(problem)

    def solve(problem: Any) -> tuple[np.ndarray, np.ndarray]:
        found = solution_of(copy_with(problem, truth=None, theta1=truth))
        return found.theta, np.zeros(()) if found.variance is None else found.variance

    def agree(a: tuple, b: tuple) -> bool:
        rounding = _ROUNDING * abs(truth) + _ROUNDING**2 * (1 + abs(truth).max())
        return bool((abs(a[0] - b[0]) <= _Z_LIMIT * np.sqrt(a[1] + b[1]) + rounding).all())

    try:
        swept = solve(problem)
    except NoTruthError:
        if has_root_at_truth(problem):
            return
    else:
        # A truth may differ from θ* on purpose, as in a study of a wrong model.
        with suppress(ValueError):
            if agree(swept, (truth, 0)) or agree(swept, solve(build_unswept())):
                return
    raise ValueError(
        f"the axis {' or '.join(names)} moves θ*, but truth is the same in every cell; leave truth "
        "out, or sweep a Python function that builds each problem with its own"
    )


def lost(name: str) -> ValueError:
    part, field = name.split(".")
    return ValueError(
        f"the axis {part} would reset {name} to its default in every cell; "
        f"give {field} in each of the axis's values, or take it out of the problem"
    )
