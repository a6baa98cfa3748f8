"""Which stored work today's release would not give, because of a fault or of a changed estimator.

A cell's paths have a *revision*, which ends the key of its blocks. So blocks of another revision
are never found. Results have no keys: they list the cells that came from format 1 or 2 instead.
"""

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

import numpy as np

from ..engine.precision import LONGEST_PLAIN_SUM, explain_long_horizon
from ..model.data_problem import AnyProblem, DataProblem, starts_from_origin
from ..model.errors import NoError
from ..model.gains import PowerGain
from ..model.methods import Momentum
from ..model.rows import HeldRows
from ..model.solution import USUAL_TIER
from ..sweeps.spec import Spec
from .description import Description, Entries

_OWN_GAIN = "your gain started the nuisance at its true value"
_REASONS = {
    "own-gain": _OWN_GAIN,
    "corrected": 'the interval "corrected" has a new anchor',
    "long-run": 'the interval "effective" took Markov rows for independent',
    "burn-in": 'the intervals "oracle" and "effective" ignored the burn-in',
    "reads-theta": "ν* of a statistic that reads θ came from too few rows",
}
TIER_REASON = "this horizon needs θ* or ν* from another number of rows"
_LARGE_RATE, _LONG_HORIZON = 15, 2**17


class Revision(NamedTuple):
    ending: str  # of the key
    reason: str  # why results of format 2 are outdated, or "" if they are not


def find_revisions(spec: Spec, cells: np.ndarray, intervals: Collection[str]) -> list[Revision]:
    """Return the revision of each of these cells, if they have these intervals."""
    # A revision depends only on the template, and on whether there is a burn-in.
    templates = spec.grid.templates[cells].tolist()
    kinds = list(zip(templates, (spec.grid.burn_in[cells] > 0).tolist(), strict=True))
    revisions = {kind: _find_revision(spec, set(intervals), *kind) for kind in set(kinds)}
    return [revisions[kind] for kind in kinds]


def _find_revision(spec: Spec, intervals: set[str], template: int, has_burn_in: bool) -> Revision:
    problem = spec.grid.problem(template)
    is_markov = isinstance(problem, DataProblem) and not problem.rows.independent
    uses_limit = not intervals.isdisjoint(("oracle", "effective"))
    applies = {
        "own-gain": _has_own_gain(problem),
        "corrected": "corrected" in intervals,
        "long-run": "effective" in intervals and is_markov,
        "burn-in": has_burn_in and uses_limit and _has_memory(problem),
        "reads-theta": _estimates_both_together(problem),
    }
    names = [name for name in _REASONS if applies[name]]
    reasons = [_REASONS[name] for name in names]
    tier = spec.grid.find_tier(template)
    if tier is not None and tier.number != USUAL_TIER:
        names.append(f"tier{tier.number}")
        if tier.number > USUAL_TIER:
            reasons.append(TIER_REASON)
    return Revision("".join(f"+{name}" for name in names), ", and ".join(reasons))


def _has_own_gain(problem: AnyProblem) -> bool:
    is_tracking = isinstance(problem, DataProblem) and problem.has_nuisance
    return is_tracking and starts_from_origin(problem.error)


def _estimates_both_together(problem: AnyProblem) -> bool:
    """Whether θ* is estimated from drawn rows, with a statistic that moves with it."""
    if not isinstance(problem, DataProblem) or isinstance(problem.rows, HeldRows):
        return False
    return problem.truth is None and problem.has_nuisance and problem.model.statistic_reads_theta


def _has_memory(problem: AnyProblem) -> bool:
    """Whether a burn-in may change the limit. A power gain forgets too fast for that."""
    if isinstance(problem, DataProblem) and not problem.has_nuisance:
        return False
    return type(problem.error) not in (NoError, PowerGain)


def explain_old_estimates(
    spec: Spec, asked: Description, cells: list[int], in_float32: bool, intervals: list[str]
) -> list[str]:
    """Return why each cell's estimates of format 2 are outdated, or "" if they are not.

    `intervals` has those that came from that format.
    """
    grid, narrow = spec.grid, spec._replace(dtype=np.dtype(np.float32))

    @cache
    def explain_rounding(template: int, steps: int) -> str:
        if not in_float32 or steps <= LONGEST_PLAIN_SUM:
            return ""
        return (
            explain_long_horizon(narrow.make_uncentred_dynamics(grid.problem(template)), steps)
            or ""
        )

    revisions = find_revisions(spec, np.array(cells, int), set(intervals) & asked.intervals.keys())
    reasons = [
        revision.reason or explain_rounding(grid.templates[cell], int(grid.steps[cell]))
        for cell, revision in zip(cells, revisions, strict=True)
    ]
    if not spec.control_variate:
        return reasons
    # A control variate's estimates rest on the exact moments.
    of_theory = explain_old_theory(spec, asked, cells)
    return [reason or inherited for reason, inherited in zip(reasons, of_theory, strict=True)]


def explain_old_theory(spec: Spec, asked: Description, cells: list[int]) -> list[str]:
    """Return why each cell's theory of format 2 is outdated, or "" if it is not."""
    grid, entries = spec.grid, list(asked.cells.values())
    return [_explain_theory(grid.problem(grid.templates[cell]), entries[cell]) for cell in cells]


def _explain_theory(template: AnyProblem, entries: Entries) -> str:
    """Return why one cell's old theory is outdated. Its swept numbers are in its entries."""
    if _has_own_gain(template):
        return _OWN_GAIN
    is_harmonic = entries.get("error.rho") == 1
    rate = entries.get("error.a" if is_harmonic else "error.c")
    has_large_rate = isinstance(rate, float | int) and rate > _LARGE_RATE
    has_wide_momentum = template.p > 1 and isinstance(template.method, Momentum)
    if has_large_rate or has_wide_momentum or entries["steps"] > _LONG_HORIZON:
        return "the exact moments could be lost to rounding"
    if is_harmonic or rate == 0 or template.error.remainder is not None:
        return "the theorems' verdicts on this error have been corrected"
    return ""
