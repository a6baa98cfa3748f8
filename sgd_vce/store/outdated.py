"""Which stored work today's release would not give, because of a fault or of a changed estimator.

A cell's paths have a *revision*, which ends the key of its blocks. So blocks of another revision
are never found. Results have no keys: they list the cells that came from format 1 or 2 instead.
"""

from typing import NamedTuple

import numpy as np

from ..engine.precision import LONGEST_PLAIN_SUM, explain_long_horizon
from ..model.data.problem import AnyProblem, DataProblem, starts_from_origin
from ..model.data.tiers import USUAL_TIER
from ..model.errors import NoError
from ..model.gains import PowerGain
from ..sweeps.dataset import Sheet
from ..sweeps.spec import Spec

_OWN_GAIN = "your gain started the nuisance at its true value"
_REASONS = {
    "own-gain": _OWN_GAIN,
    "corrected": 'the interval "corrected" has a new anchor',
    "long-run": 'the interval "effective" took Markov rows for independent',
    "burn-in": 'the intervals "oracle" and "effective" ignored the burn-in',
}
TIER_REASON = "this horizon needs θ* or ν* from another number of rows"


class Revision(NamedTuple):
    ending: str  # of the key
    reason: str  # why results of format 2 are outdated, or "" if they are not


def find_revisions(spec: Spec, cells: np.ndarray) -> list[Revision]:
    """The revision of each of these cells."""
    grid = spec.grid
    kinds = list(
        zip(grid.templates[cells].tolist(), (grid.burn_in[cells] > 0).tolist(), strict=True)
    )
    revisions = {kind: _find_revision(spec, *kind) for kind in set(kinds)}
    return [revisions[kind] for kind in kinds]


def _find_revision(spec: Spec, template: int, has_burn_in: bool) -> Revision:
    problem, intervals = spec.grid.problem(template), set(spec.study.intervals)
    is_markov = isinstance(problem, DataProblem) and not problem.rows.independent
    applies = {
        "own-gain": _has_own_gain(problem),
        "corrected": "corrected" in intervals,
        "long-run": "effective" in intervals and is_markov,
        "burn-in": has_burn_in
        and bool({"oracle", "effective"} & intervals)
        and _has_memory(problem),
    }
    names = [name for name in _REASONS if applies[name]]
    reasons, tier = [_REASONS[name] for name in names], spec.grid.tier(template)
    if tier is not None and tier.number != USUAL_TIER:
        names.append(f"tier{tier.number}")
        if tier.number > USUAL_TIER:
            reasons.append(TIER_REASON)
    return Revision("".join(f"+{name}" for name in names), ", and ".join(reasons))


def _has_own_gain(problem: AnyProblem) -> bool:
    is_tracking = isinstance(problem, DataProblem) and problem.has_nuisance
    return is_tracking and starts_from_origin(problem.error)


def _has_memory(problem: AnyProblem) -> bool:
    """Whether a burn-in may change the limit. A power gain forgets too fast for that."""
    if isinstance(problem, DataProblem) and not problem.has_nuisance:
        return False
    return type(problem.error) not in (NoError, PowerGain)


def explain_old_paths(spec: Spec, cells: np.ndarray, in_float32: bool) -> list[str]:
    """Why each cell's estimates of format 2 are outdated, or "" if they are not."""
    reasons = [revision.reason for revision in find_revisions(spec, cells)]
    grid, narrow = spec.grid, spec._replace(dtype=np.dtype(np.float32))
    kinds = list(zip(grid.templates[cells].tolist(), grid.steps[cells].tolist(), strict=True))
    too_long = {
        (template, steps): explain_long_horizon(narrow.blank(grid.problem(template)), steps)
        for template, steps in set(kinds)
        if in_float32 and steps > LONGEST_PLAIN_SUM
    }
    return [reason or too_long.get(kind) or "" for reason, kind in zip(reasons, kinds, strict=True)]


def explain_old_theory(stored: Sheet, cells: np.ndarray) -> list[str]:
    """Why each cell's theory of format 2 is outdated, or "" if it is not."""
    grid = stored.spec.grid
    return [
        _OWN_GAIN if _has_own_gain(grid.problem(grid.templates[cell])) else "" for cell in cells
    ]
