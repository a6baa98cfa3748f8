"""Intervals from copies of the whole iteration, each with its own nuisance and method state.

The copies take the engine's own step, on the path's own rows, so they need no derivative and leave
the path as it is. The bootstrap steps them all on every row. The other two deal the rows out.
"""

from functools import partial
from math import ceil, log2
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from scipy import special

from ..core import inputs
from ..core.arrays import Array, PyTree, Scalar, copy_with
from ..core.sums import Sum
from ..model.data_problem import AnyProblem, DataProblem
from ..model.errors import NoError
from ..model.gains import GainProcess
from ..model.methods import adds_noise, reads_row
from ..model.parts import name_part
from .baselines import normal_quantile
from .intervals import BuiltInInterval, Span
from .moments import root
from .statistic import Move, Observation, Segment

_WORD_BITS = 32
_MOST_COPIES = 2**16


class Copy(NamedTuple):
    """One copy of the iteration, or several along a leading axis."""

    iterate: PyTree  # the engine's
    total: Sum  # of θ − θ*, since the burn-in. It is compensated at the end of each segment.
    averaged: Array  # how many iterates that holds

    @classmethod
    def from_iterate(cls, iterate: PyTree) -> "Copy":
        """Return a copy that has averaged nothing yet."""
        zeros = jnp.zeros_like(iterate.deviation.value)
        return cls(iterate, Sum.from_value(zeros), jnp.zeros((), jnp.uint32))

    def add(self, iterate: PyTree) -> "Copy":
        """Move on to this iterate, and add it to the average."""
        return Copy(iterate, self.total.defer(iterate.deviation.value), self.averaged + 1)


class _FromCopies(BuiltInInterval):
    """An interval that is made from the copies' averages. It carries a stack of `Copy`."""

    _applies_contrast: ClassVar = True

    def _prepare(self, problem: AnyProblem, level: float) -> "_FromCopies":
        if isinstance(problem, DataProblem) and not problem.rows.independent:
            raise ValueError(
                f'the interval "{self.name}" needs independent rows, and MarkovRows are not; '
                'use "corrected" or "random_scaling"'
            )
        return self

    def fold(self, state: Copy, segment: Segment) -> Copy:
        sums = state.total.add(jnp.zeros_like(state.total.value)), state.averaged
        total, averaged = jax.tree.map(lambda x: jnp.where(segment.averaged > 0, x, 0), sums)
        return Copy(state.iterate, total, averaged)

    def _average(self, copies: Copy, contrast: Array | None) -> tuple[jax.Array, Array]:
        """Return each copy's average of θ − θ*, or its contrasts, and whether all have one."""
        totals = copies.total.value
        averages = totals / jnp.maximum(copies.averaged, 1).astype(totals.dtype)[:, None]
        if contrast is not None:
            averages = averages @ contrast.T
        return jnp.asarray(averages), jnp.all(copies.averaged > 0)


class Bootstrap(_FromCopies):
    """The online multiplier bootstrap (Fang, Xu and Yang, 2018), with a nuisance for each copy.

    Each copy gives each step's row the weight 0 or 2, with equal chances. The weight multiplies the
    gradient and the nuisance's increment, from the second row on. The interval is the path's own
    average ± the normal quantile times the standard deviation of the copies' averages.

    It refuses `MarkovRows`, `Weights`, your own `ErrorProcess`, and a method that reads `now.row`
    or adds noise of its own to the direction.

    Args:
        copies: how many copies, from 2 to 65,536.
        name: what the results call it.

    Raises:
        ValueError: if `copies` is outside that range.
    """

    copies: int = eqx.field(
        default=100,
        converter=partial(inputs.as_whole_number, "copies", least=2, most=_MOST_COPIES),
        static=True,
    )
    name: str = eqx.field(default="bootstrap", static=True, kw_only=True)

    def _prepare(self, problem: AnyProblem, level: float) -> _FromCopies:
        subject, remedy = f'the interval "{self.name}"', 'use "t_statistic"'
        error = problem.error
        is_ignored = isinstance(problem, DataProblem) and not problem.has_nuisance
        if not (is_ignored or (isinstance(error, GainProcess | NoError) and error.is_linear())):
            raise ValueError(
                f"{subject} reweights a gain, and {name_part(error)} is none; {remedy}"
            )
        if reads_row(problem.method, problem.p, problem.trace_rows()):
            raise ValueError(f"{subject} cannot reweight a method that reads now.row; {remedy}")
        # The copies share the path's `now.rng`, so their spread would miss such noise.
        if adds_noise(problem.method, problem.p, problem.trace_rows()):
            raise ValueError(f"{subject} cannot reweight the noise that a method adds; {remedy}")
        return super()._prepare(problem, level)

    def count_words(self) -> int:
        return ceil(self.copies / _WORD_BITS)

    def track(self, state: Copy, move: Move) -> Copy:
        copier = move.copier
        if move.departure is None:
            iterates = jax.vmap(copier.begin)(copier.make(self.copies))
            state = jax.vmap(Copy.from_iterate)(iterates)
        else:
            bits = (copier.words[:, None] >> jnp.arange(_WORD_BITS, dtype=jnp.uint32)[None]) & 1
            weights = 2 * bits.ravel()[: self.copies].astype(jnp.int32).astype(move.step.t.dtype)
            iterates = jax.vmap(partial(copier.advance, move.departure.t))(state.iterate, weights)
        return jax.vmap(Copy.add)(state, iterates)

    def spans(
        self, state: Copy, path: Observation, level: float, contrast: Array | None
    ) -> dict[str, Span]:
        averages, defined = self._average(state, contrast)
        centre = path.mean_deviation if contrast is None else contrast @ path.mean_deviation
        radius = normal_quantile(level) * root(averages.var(axis=0, ddof=1))
        return {self.name: Span(centre, radius, defined)}


class _FromRuns(_FromCopies):
    """An interval from runs that take the rows in turn, each with its own clock.

    They wait in a queue, so the one whose turn it is needs no index. Their order never matters.
    """

    runs: eqx.AbstractVar[int]

    def track(self, state: Copy, move: Move) -> Copy:
        copier = move.copier
        if move.departure is None:
            state = jax.vmap(Copy.from_iterate)(copier.make(self.runs))
        run = jax.tree.map(lambda x: x[0], state)
        iterate = copier.begin(run.iterate)
        if move.departure is not None:
            t = self._find_clock(move.departure.t)
            # A step that is thrown away still needs a valid time: its NaN would reach a gradient.
            stepped = copier.advance(jnp.maximum(t, 1), run.iterate)
            iterate = jax.tree.map(partial(jnp.where, t == 0), iterate, stepped)
        return jax.tree.map(_move_to_back, state, run.add(iterate))

    def _find_clock(self, rows: Scalar) -> Scalar:
        """Return how many of the first `rows` the next run has taken."""
        # The half keeps a rounded quotient from falling just under a whole number.
        return jnp.floor((rows + 0.5) / self.runs)


def _move_to_back(queue: Array, new: Array) -> Array:
    """Return the queue without its first entry, and with `new` as its last."""
    return jnp.concatenate([queue[1:], new[None]])


class TStatistic(_FromRuns):
    """Student's interval from runs that share out the rows (Zhu, Lou, Wei and Wu, 2024).

    Row t goes to run t mod `runs`. Each run starts at θ_1, and has its own clock, nuisance and
    average. It leaves out its share of the burn-in. `MarkovRows` are refused.

    Args:
        runs: how many runs, from 2 to 65,536.
        name: what the results call it.

    Raises:
        ValueError: if `runs` is outside that range.
    """

    runs: int = eqx.field(
        default=6,
        converter=partial(inputs.as_whole_number, "runs", least=2, most=_MOST_COPIES),
        static=True,
    )
    name: str = eqx.field(default="t_statistic", static=True, kw_only=True)

    def spans(
        self, state: Copy, path: Observation, level: float, contrast: Array | None
    ) -> dict[str, Span]:
        averages, defined = self._average(state, contrast)
        quantile = float(special.stdtrit(self.runs - 1, (1 + level) / 2))
        radius = quantile * root(averages.var(axis=0, ddof=1) / self.runs)
        return {self.name: Span(averages.mean(axis=0), radius, defined)}


class HulC(_FromRuns):
    """The range of runs that share out the rows (Kuchibhotla, Balakrishnan and Wasserman, 2024).

    The runs are those of `TStatistic`. Their number K is the least with 2^(1 − K) ≤ 1 − level. At
    95% that is 6, and the interval covers 96.9% if each run's average has θ* as its median.

    Args:
        name: what the results call it.
    """

    runs: int = eqx.field(default=0, static=True, init=False, repr=False)  # from the level
    name: str = eqx.field(default="hulc", static=True, kw_only=True)

    def _prepare(self, problem: AnyProblem, level: float) -> _FromCopies:
        runs = max(ceil(1 - log2(1 - level)), 2)
        return copy_with(super()._prepare(problem, level), runs=runs)

    def spans(
        self, state: Copy, path: Observation, level: float, contrast: Array | None
    ) -> dict[str, Span]:
        averages, defined = self._average(state, contrast)
        return {self.name: Span.from_ends(averages.min(axis=0), averages.max(axis=0), defined)}
