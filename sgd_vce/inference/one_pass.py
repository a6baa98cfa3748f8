"""TODO"""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core import inputs
from ..core.arrays import Array, PyTree, matvec
from ..core.sums import Sum
from ..engine.oracles import DataOracle, Draw, OracleState
from ..engine.state import Dynamics, Iterate
from ..engine.step import following
from ..model.errors import ErrorProcess, NoError
from ..model.gains import GainProcess
from ..model.methods import Method
from ..model.plug_in import PlugInModel
from ..model.problem import StepSize
from ..statistics.baselines import RandomScaling
from ..statistics.intervals import Scaling
from ..statistics.statistic import Segment
from . import rows
from .pilot import Pilot, columns
from .rows import FitError
from .sample import Means, Point, Sample, Terms, block_size, compiled, launch, terms_of
from .source import Source
from .tallies import Batches, Order, Spread, column_sums

# SECTION: Preconditioned SGD from the pilot's solution, by the engine's step, and tallies of its path.
#
# Row t takes θ_{t−1} to θ_t with ν_{t−1}, and then takes ν_{t−1} to ν_t. The pilot's n rows count as
# the first n times, so the large early steps never happen. The pilot's θ and ν stand where the engine
# has θ* and ν*.

_THINNING = 8  # Neighbouring iterates are so alike that few are needed for their covariance.


class PassSettings(NamedTuple):
    step_size: StepSize
    error: GainProcess
    burn_in: int


class Preconditioned(Method):
    """The direction is H⁻¹ times the gradient: each of the matrices is applied in turn."""

    matrices: tuple[Array, ...]

    @classmethod
    def of(cls, basis: np.ndarray) -> "Preconditioned":
        """H⁻¹ as one matrix takes half the time, but loses digits where columns nearly agree."""
        inflation = np.linalg.norm(basis, axis=1) * np.linalg.norm(np.linalg.inv(basis), axis=0)
        return cls((basis @ basis.T,) if inflation.max() < 1e4 else (basis.T, basis))

    def direction(self, gradient: Array, state: None, theta: Array) -> tuple[Array, None]:
        return reduce(lambda x, matrix: matvec(matrix, x), self.matrices, gradient), state


class _GivenRows(DataOracle):
    """Its draw is the row itself."""

    def __init__(self, model: PlugInModel, error: ErrorProcess, nu: Array, p: int) -> None:
        # The model reads ν itself, so the loaded error b is never used.
        self.error = eqx.tree_at(lambda error: error.loading, error, np.zeros((p, len(nu))))
        self.model, self.nu, self.p, self.q, self.batch = model, nu, p, len(nu), 1
        self.rows = self.prepared_rows = None  # type: ignore[assignment]

    def next_rows(self, chain: PyTree, variates: PyTree, dtype: np.dtype) -> tuple[PyTree, PyTree]:
        return chain, variates


class Portion(NamedTuple):
    """A block of rows that lies wholly within the burn-in, or wholly after it."""

    t: int  # the number of rows before it
    block: PyTree
    n: int
    longest: np.ndarray  # the longest step that each row may take


class Position(NamedTuple):
    deviation: Sum  # θ_t − pilot's θ
    z: Sum  # ν_t − pilot's ν
    scaling: RandomScaling  # of the deviation


class Descent(NamedTuple):
    """The iterate, and tallies of the path after the burn-in."""

    schedule: PassSettings
    method: Preconditioned
    carry: Position
    batches: Batches  # of θ_t − pilot's θ
    spread: Spread  # of (u, z), in the pilot's coordinates

    @classmethod
    def start(cls, pilot: Pilot, schedule: PassSettings) -> "Descent":
        p, q = pilot.means.M.shape
        none, zeros, z = (Sum(np.zeros(shape), np.zeros(shape)) for shape in ((), p, q))
        carry = Position(zeros, z, RandomScaling(none, zeros, zeros, zeros))
        method = Preconditioned.of(pilot.point.basis)
        return cls(schedule, method, carry, Batches.empty(p), Spread.empty(p + q))

    def launch(self, pilot: Pilot, portion: Portion) -> tuple:
        """Start on some rows, without waiting."""
        return _advance(
            pilot.sample.model, *pilot.point[:2], self.method, self.schedule, self.carry, portion
        )

    def after(self, portion: Portion, launched: tuple, to_pilot: np.ndarray) -> "Descent":
        carry, *path = launched
        if portion.t < self.schedule.burn_in:
            return self._replace(carry=carry)
        deviations, zs = (np.asarray(each)[: portion.n] for each in path)
        few = slice(-portion.t % _THINNING, None, _THINNING)
        spread = self.spread.add(np.hstack([deviations[few] @ to_pilot.T, zs[few]]))
        return self._replace(carry=carry, batches=self.batches.add(deviations), spread=spread)

    def check_stable(self, pilot: Pilot, t: int) -> None:
        """That it neither overflowed, nor strayed beyond one row's noise with an unstable step."""
        (step_size, error, _), p = self.schedule, len(pilot.means.H)
        mean, variances = self.spread.mean[:p], self.spread.covariance.diagonal()[:p]
        distance = (mean**2 + variances).sum() + 0 * self.carry.deviation.value.sum()
        if distance <= pilot.noise.apart.trace():
            return
        ends = np.array([pilot.n, t], float)
        unstable = (step_size(t) * pilot.kurtosis > 2 or error.gain_at(t) > 2 for t in ends)
        if not np.isfinite(distance) or any(unstable):
            raise FitError("SGD diverged; use a smaller step_size or gain, or look for outliers")


@compiled
def _advance(
    model: PlugInModel,
    theta: Array,
    nu: Array,
    method: Method,
    schedule: PassSettings,
    carry: Position,
    portion: Portion,
) -> tuple:
    """The portion is one of the engine's segments. This also returns its deviations, and its z."""
    p, q, burn_in = len(theta), len(nu), jnp.asarray(schedule.burn_in, float)
    times = (portion.t + jnp.arange(len(portion.longest))).astype(float)
    etas = jnp.minimum(jax.vmap(schedule.step_size.__call__)(times), portion.longest)
    tracks = model.statistic is not None
    oracle = _GivenRows(model, schedule.error if tracks else NoError(), nu, p)
    scaling = Scaling(quantile=None)

    def step(i: Array, state: tuple) -> tuple:
        now, deviations, zs = state
        parts: dict[str, Any] = {"statistics": (scaling,), "step_size": lambda t: etas[i]}
        parts |= dict.fromkeys(["project", "theta1", "start_rounding", "key"])
        dynamics = Dynamics(oracle, method, minimizer=theta, **parts)
        now = following(dynamics, times[i], now, Draw(rows.chosen(portion.block, i), None))
        zs = zs.at[i].set(now.oracle.error.value) if tracks else zs
        now = now._replace(oracle=OracleState(now.oracle.error, None))
        return now, deviations.at[i].set(now.deviation.value), zs

    online = scaling.init(theta)._replace(closed=carry.scaling, origin=burn_in)
    now = Iterate(carry.deviation, OracleState(carry.z if tracks else None, None), None, (online,))
    path = jnp.zeros((len(times), p)), jnp.zeros((len(times), q))
    now, *path = lax.fori_loop(0, portion.n, step, (now, *path))
    end = times[0] + jnp.asarray(portion.n, float)
    unused: Array = None
    segment = Segment(end, jnp.where(end > burn_in, end - times[0], 0), end - burn_in, unused)
    closed = scaling.fold(now.online_stats[0], segment).closed
    return Position(now.deviation, now.oracle.error if tracks else carry.z, closed), *path


# SECTION: The gradient of the rows after the pilot, as a linear function of θ and ν.
#
# Each row's gradient and its slopes are taken at the estimate so far, which is renewed whenever the
# rows double. For a linear model the sum of those tangents is exact. A row with great leverage or
# a huge gradient is held whole instead, as it can pull the estimate far from those points.


class Stage(NamedTuple):
    """Rows whose tangents are taken at one point."""

    start: int  # the number of rows before them
    offset: np.ndarray  # (u, z), from the pilot's point
    point: Point
    drift: np.ndarray  # H·u
    square: float  # the tangent's, at the start
    noise: Spread  # of the noise's columns


class Tangent(NamedTuple):
    """Sums in the pilot's coordinates: at (u, z), the rows' gradients sum to g + H·u + M·z."""

    g: np.ndarray
    H: np.ndarray
    M: np.ndarray
    eps: np.ndarray  # the statistic, less the pilot's ν
    square: float  # of the length of ξ + Mε, over all the rows from the first
    stages: tuple[Stage, ...]
    batches: Batches  # of ξ + Mε at the pilot's point, from the first row on
    held: tuple[PyTree, ...]

    @classmethod
    def empty(cls, pilot: Pilot) -> "Tangent":
        p, q = pilot.means.M.shape
        sums = np.zeros(p), np.zeros((p, p)), np.zeros((p, q)), np.zeros(q)
        return cls(*sums, pilot.n * pilot.noise.total.trace(), (), pilot.batches, ())

    @property
    def n(self) -> int:
        return sum(stage.noise.n for stage in self.stages)

    def root(self, pilot: Pilot) -> tuple[np.ndarray, np.ndarray]:
        """The (u, z) at which these tangents and the pilot's sum to 0, and their mean H."""
        n, (g, _, H, M) = pilot.n + self.n, pilot.means
        z, H = self.eps / n, (self.H + pilot.n * H) / n
        u = -np.linalg.solve(H, (self.g + pilot.n * g + (self.M + pilot.n * M) @ z) / n)
        return np.concatenate([u, z]), H

    def renewed(self, pilot: Pilot, t: int) -> "Tangent":
        """With a new stage after t rows."""
        offset, H = self.root(pilot)
        point = pilot.sample.with_bandwidth(pilot.point.moved(offset), 2 * t)
        noise = Spread.empty(len(pilot.spread.mean))
        stage = Stage(t, offset, point, H @ offset[: len(H)], self.square, noise)
        return self._replace(stages=(*self.stages, stage))

    def standing_out(self, leverages: np.ndarray) -> np.ndarray:
        """The limit grows with the rows, so that only O(p) are ever held."""
        return ~(leverages <= 8 * len(self.H) + self.stages[-1].start / 64)

    def add(self, pilot: Pilot, block: PyTree, terms: Terms, outlying: np.ndarray) -> "Tangent":
        """`outlying` marks the rows whose leverage stands out."""
        held, (*earlier, stage), p = self.held, self.stages, len(self.H)
        values = columns(terms, pilot.loading)
        squares = np.einsum("ni,ni->n", values[:, :p], values[:, :p])
        square = self.square + squares.sum(where=~outlying)
        if (outlying := outlying | ~(squares <= stage.square / 8)).any():
            held = (*held, rows.chosen(block, np.flatnonzero(outlying)))
            if not len(kept := np.flatnonzero(~outlying)):
                return self._replace(square=square, held=held)
            others = rows.padded(rows.chosen(block, kept), rows.length(block))
            terms = terms_of(pilot.sample.model, stage.point, others, len(kept))
            values = values[kept]
        u, z = stage.offset[:p], stage.offset[p:]
        return Tangent(
            self.g + column_sums(terms.g) - terms.H @ u - terms.M @ z,
            self.H + terms.H,
            self.M + terms.M,
            self.eps + column_sums(terms.eps) + len(values) * z,
            square,
            (*earlier, stage._replace(noise=stage.noise.add(values))),
            self.batches.add(values[:, :p], stage.drift),
            held,
        )

    def remainder(self, pilot: Pilot, offset: np.ndarray) -> np.ndarray:
        """What the tangents miss of their rows' summed gradient at an offset, from the pilot's."""
        starts = np.array([stage.offset for stage in self.stages])
        points = np.vstack([starts, (starts + offset) / 2, offset])
        found = pilot.sample.gradients(pilot.point, points)
        at_start, halfway = np.split(found[:-1], 2)
        return 2 * np.array([x.noise.n for x in self.stages]) @ (at_start - 2 * halfway + found[-1])


class AllRows(Sample):
    """For the solver: the pilot's rows and the held ones as they are, and the others' tangent."""

    def __init__(self, pilot: Pilot, tangent: Tangent) -> None:
        self.pilot, self.tangent, self.held = pilot, tangent, pilot.sample
        if tangent.held:
            pieces = chain(pilot.sample.pieces(), tangent.held)
            self.held = Sample(pilot.sample.model, pieces, pilot.sample.p)
        self.model, self.p, self.blocks = self.held.model, self.held.p, self.held.blocks
        self.n = self.held.n + tangent.n
        self.to_pilot = np.linalg.inv(pilot.point.basis)

    def mean_statistic(self) -> np.ndarray:
        origin = self.pilot.point.nu
        ahead = self.held.n * (self.held.mean_statistic() - origin) + self.tangent.eps
        return origin + ahead / self.n

    def noise(self, point: Point) -> Spread:
        return self.held.noise(point)

    def means(self, point: Point) -> Means:
        return self.with_tangent(point, self.held.means(point))

    def with_tangent(self, point: Point, of_held: Means) -> Means:
        share, change = self.held.n / self.n, self.to_pilot @ point.basis
        g, H = self.sum_tangents(point)
        return Means(
            share * of_held.g + g / self.n,
            of_held.square,
            share * of_held.H + H / self.n,
            share * of_held.M + change.T @ self.tangent.M / self.n,
        )

    def sum_tangents(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        change = self.to_pilot @ point.basis
        return self._linear(point), change.T @ self.tangent.H @ change

    def jittered(self) -> Sample:
        """The pilot has shown that the columns are not collinear."""
        return self

    def gradients(self, point: Point, offsets: np.ndarray, smoothed: bool = True) -> np.ndarray:
        of_held = self.held.n * self.held.gradients(point, offsets, smoothed)
        return (of_held + self._linear(point.moved(offsets))) / self.n

    def offset_of(self, point: Point) -> np.ndarray:
        """(u, z) from the pilot's point."""
        origin = self.pilot.point
        return np.hstack([(point.theta - origin.theta) @ self.to_pilot.T, point.nu - origin.nu])

    def _linear(self, point: Point) -> np.ndarray:
        slopes = np.hstack([self.tangent.H, self.tangent.M])
        return (self.tangent.g + self.offset_of(point) @ slopes.T) @ (self.to_pilot @ point.basis)


# SECTION: The one pass over the rows, and all that it keeps.

_SAMPLE = 4096


class Pass(NamedTuple):
    """After t rows. Where the pilot took them all, there is no descent."""

    source: Source
    pilot: Pilot
    t: int
    order: Order
    tangent: Tangent
    descent: Descent | None

    @classmethod
    def start(cls, source: Source, pilot: Pilot, schedule: PassSettings | None) -> "Pass":
        order = Order.of(rows.joined(*pilot.sample.pieces()))
        descent = None if schedule is None else Descent.start(pilot, schedule)
        return cls(source, pilot, pilot.n, order, Tangent.empty(pilot), descent)

    def through(self, pieces: Iterable[PyTree], shuffled: bool) -> "Pass":
        """With more rows. `shuffled` says that all the rows, old and new, are in random order."""
        source, pilot, t, order, tangent, descent = self
        assert descent is not None
        size, to_pilot = block_size(len(source.theta1), 8192), np.linalg.inv(pilot.point.basis)
        behind = None  # SGD is a block behind, so that XLA runs it while the host takes the sums.
        for group in rows.regrouped(pieces, _lengths(t, size, descent.schedule.burn_in)):
            if t.bit_count() == 1:
                if not shuffled:
                    order.check(source.layout)
                tangent = tangent.renewed(pilot, t)
            block, count = rows.padded(group, size), rows.length(group)
            arguments = source.model, tangent.stages[-1].point, block, count
            of_terms, of_descent = launch(*arguments), behind and descent.launch(pilot, behind)
            # Of shuffled rows, a sample is enough to compare an update's rows with.
            order = order if shuffled and t >= _SAMPLE else order.add(group)
            terms = terms_of(*arguments, of_terms)
            outlying = tangent.standing_out(leverages := terms.leverages())
            tangent = tangent.add(pilot, block, terms, outlying)
            if behind and of_descent:
                descent = descent.after(behind, of_descent, to_pilot)
            # A step that is longer than 1 / leverage overshoots.
            behind = Portion(t, block, count, np.full(size, np.inf))
            behind.longest[:count][outlying] = np.nan_to_num(1 / leverages[outlying])
            t = inputs.whole_number("the number of rows", t + count, 1, inputs.MAX_STEPS)
        if behind:
            descent = descent.after(behind, descent.launch(pilot, behind), to_pilot)
        descent = descent._replace(carry=jax.device_get(descent.carry))
        return Pass(source, pilot, t, order, tangent, descent)


def _lengths(t: int, size: int, burn_in: int) -> Iterator[int]:
    """Of the blocks after t rows. They also end at the burn-in and at each power of two."""
    while True:
        stop = min(t - t % size + size, 1 << t.bit_length(), burn_in if t < burn_in else 2 * t)
        yield stop - t
        t = stop
