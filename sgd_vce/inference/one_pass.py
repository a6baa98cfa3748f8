"""The third stage of `fit`: the one pass over the rows after the pilot, and all that it keeps.

Each slab serves three ends. `Descent` runs SGD on it, for the averaged iterate. `_Tangent` sums its
gradients and their slopes, from which `estimate` takes the correcting step. `Order` tests that the
rows come in random order. Offsets (u, z) and matrices are in the pilot's coordinates.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core import inputs
from ..core.arrays import Array, PyTree, Vector, matvec
from ..core.sums import Sum
from ..engine.oracles import Draw, GivenRowOracle, OracleState
from ..engine.state import Iterate, Rule
from ..engine.step import update_iterate
from ..model.errors import NoError
from ..model.gains import GainProcess
from ..model.methods import Method
from ..model.plug_in import PlugInModel
from ..model.problem import StepSize
from ..statistics.baselines import RandomScaling
from ..statistics.from_iterates import Scaling
from ..statistics.statistic import Segment
from . import rows
from .pilot import Pilot, stack_noise
from .rows import FitError, Slab
from .sample import (
    Means,
    Point,
    Sample,
    Terms,
    choose_slab_size,
    compute_terms,
    jit_for_cpu,
    launch_terms,
)
from .source import Source
from .tallies import Batches, Order, Spread, sum_rows

# Of shuffled rows, so many are enough to compare the order of an update's rows with.
_ENOUGH_FOR_ORDER = 4096
_THINNING = 8  # Neighbouring iterates are so alike that few are needed for their covariance.


class PassSettings(NamedTuple):
    step_size: StepSize
    error: GainProcess
    burn_in: int


class Pass(NamedTuple):
    """All that is kept after t rows. Where the pilot took them all, there is no descent."""

    source: Source
    pilot: Pilot
    t: int
    order: Order
    tangent: "_Tangent"
    descent: "Descent | None"

    @classmethod
    def start(cls, source: Source, pilot: Pilot, settings: PassSettings | None = None) -> "Pass":
        order = Order.from_rows(rows.join(*pilot.sample.pieces))
        descent = None if settings is None else Descent.start(pilot, settings)
        return cls(source, pilot, pilot.n, order, _Tangent.empty(pilot), descent)

    def extend(self, pieces: Iterable[PyTree], shuffled: bool) -> "Pass":
        """Return the pass after more rows. `shuffled` says that `fit` shuffled all the rows."""
        source, pilot, t = self.source, self.pilot, self.t
        order, tangent, descent = self.order, self.tangent, self.descent
        assert descent is not None
        size = choose_slab_size(pilot.sample.p, 8192)
        to_pilot = np.linalg.inv(pilot.point.basis)
        behind = None  # SGD is a slab behind, so that XLA runs it while the host takes the sums.
        for piece in rows.regroup(pieces, _iterate_lengths(t, size, descent.settings.burn_in)):
            if t.bit_count() == 1:  # The rows have doubled.
                if not shuffled:
                    order.check(source.layout)
                tangent = tangent.start_stage(pilot, t)
            slab = rows.pad(piece, size)
            point = tangent.stages[-1].point
            pending_terms = launch_terms(source.model, point, slab)
            if behind:
                pending_steps = descent.launch(pilot, behind)

            if not shuffled or t < _ENOUGH_FOR_ORDER:
                order = order.add(piece)
            terms = compute_terms(source.model, point, slab, pending_terms)
            leverages = terms.leverages
            outlying = tangent.is_outlying(leverages)
            tangent = tangent.add(pilot, slab, terms, outlying)
            if behind:
                descent = descent.finish(behind, pending_steps, to_pilot)

            # A step that is longer than 1 / leverage overshoots.
            longest_steps = np.full(size, np.inf)
            longest_steps[: slab.n][outlying] = np.nan_to_num(1 / leverages[outlying])
            behind = _Stretch(t, slab, longest_steps)
            t = inputs.as_whole_number("the number of rows", t + slab.n, 1, inputs.MAX_STEPS)
        if behind:
            descent = descent.finish(behind, descent.launch(pilot, behind), to_pilot)
        descent = descent._replace(position=jax.device_get(descent.position))
        return Pass(source, pilot, t, order, tangent, descent)


def _iterate_lengths(t: int, size: int, burn_in: int) -> Iterator[int]:
    """Yield the slabs' lengths after t rows. One also ends at the burn-in and each power of two."""
    while True:
        next_multiple = t - t % size + size
        next_power = 1 << t.bit_length()
        stop = min(next_multiple, next_power)
        if t < burn_in < stop:
            stop = burn_in
        yield stop - t
        t = stop


# SGD


class _Stretch(NamedTuple):
    """A slab for SGD, which lies wholly within the burn-in, or wholly after it."""

    t: int  # the number of rows before it
    slab: Slab
    longest_steps: np.ndarray  # one for each row


class _Position(NamedTuple):
    """What SGD carries from one slab to the next."""

    deviation: Sum  # θ_t − the pilot's θ
    z: Sum  # ν_t − the pilot's ν
    scaling: RandomScaling  # of the deviation


class Descent(NamedTuple):
    """Preconditioned SGD from the pilot's solution, and tallies of its path after the burn-in.

    Row t takes θ_{t−1} to θ_t with ν_{t−1}, and then takes ν_{t−1} to ν_t. The pilot's n rows count
    as the first n times, so the large early steps never happen. The step is the engine's, with the
    pilot's θ and ν where the engine has θ* and ν*.
    """

    settings: PassSettings
    method: Method
    position: _Position
    batches: Batches  # of θ_t − the pilot's θ
    spread: Spread  # of (u, z)

    @classmethod
    def start(cls, pilot: Pilot, settings: PassSettings) -> "Descent":
        p, q = pilot.means.M.shape
        count, zeros, z = (Sum(np.zeros(shape), np.zeros(shape)) for shape in ((), p, q))
        position = _Position(zeros, z, RandomScaling(count, zeros, zeros, zeros))
        method = _Preconditioned.from_basis(pilot.point.basis)
        return cls(settings, method, position, Batches.empty(p), Spread.empty(p + q))

    def launch(self, pilot: Pilot, stretch: _Stretch) -> tuple:
        """Start the steps on some rows, without waiting for them."""
        model, point = pilot.sample.model, pilot.point
        return _take_steps(
            model, point.theta, point.nu, self.method, self.settings, self.position, stretch
        )

    def finish(self, stretch: _Stretch, pending: tuple, to_pilot: np.ndarray) -> "Descent":
        """Return the descent after the steps that `launch` started. `to_pilot` takes θ to u."""
        position, deviations, zs = pending
        if stretch.t < self.settings.burn_in:
            return self._replace(position=position)
        deviations = np.asarray(deviations)[: stretch.slab.n]
        few = slice(-stretch.t % _THINNING, stretch.slab.n, _THINNING)
        spread = self.spread.add(np.hstack([deviations[few] @ to_pilot.T, np.asarray(zs)[few]]))
        return self._replace(position=position, batches=self.batches.add(deviations), spread=spread)

    def check_stable(self, pilot: Pilot, t: int) -> None:
        """Raise if SGD overflowed, or strayed beyond one row's noise with an unstable step."""
        mean_squares = self.spread.mean**2 + self.spread.covariance.diagonal()
        distance = mean_squares[: pilot.sample.p].sum()
        # The thinned spread may have missed an overflow in the last steps.
        is_finite = np.isfinite(distance) and np.isfinite(self.position.deviation.value).all()
        if is_finite and distance <= pilot.noise.apart.trace():
            return
        if not is_finite or any(
            self.settings.step_size(end) * pilot.kurtosis > 2
            or self.settings.error.gain_at(end) > 2
            for end in np.array([pilot.n, t], float)
        ):
            raise FitError("SGD diverged; use a smaller step_size or gain, or look for outliers")


class _Preconditioned(Method):
    """SGD whose direction is H⁻¹ times the gradient."""

    factors: tuple[Array, ...]  # of H⁻¹, in the order in which they are applied

    @classmethod
    def from_basis(cls, basis: np.ndarray) -> "_Preconditioned":
        # H⁻¹ as one matrix takes half the time, but loses digits where columns nearly agree.
        inflation = np.linalg.norm(basis, axis=1) * np.linalg.norm(np.linalg.inv(basis), axis=0)
        return cls((basis @ basis.T,) if inflation.max() < 1e4 else (basis.T, basis))

    def direction(self, gradient: Vector, state: None, theta: Vector) -> tuple:
        direction: Array = gradient
        for factor in self.factors:
            direction = matvec(factor, direction)
        return direction, state


@jit_for_cpu
def _take_steps(
    model: PlugInModel,
    theta: Vector,
    nu: Array,
    method: Method,
    settings: PassSettings,
    position: _Position,
    stretch: _Stretch,
) -> tuple:
    """Return the position after the stretch, and the deviation and the z after each of its rows."""
    p, q, size = len(theta), len(nu), len(stretch.longest_steps)
    burn_in = jnp.asarray(settings.burn_in, float)
    times = (stretch.t + jnp.arange(size)).astype(float)
    etas = jnp.minimum(jax.vmap(settings.step_size.__call__)(times), stretch.longest_steps)
    has_nuisance = model.statistic is not None
    error = settings.error if has_nuisance else NoError()
    # The model reads ν itself, so the loaded error b is never used.
    error = eqx.tree_at(lambda error: error.loading, error, np.zeros((p, q)))
    oracle = GivenRowOracle(error, p, q, model, nu=nu)
    scaling = Scaling()

    def step(i: Array, state: tuple) -> tuple:
        iterate, deviations, zs = state
        rule = Rule(oracle, method, lambda t: etas[i], theta, statistics=(scaling,))
        iterate = update_iterate(rule, times[i], iterate, Draw(rows.select(stretch.slab.rows, i)))
        if has_nuisance:
            zs = zs.at[i].set(iterate.oracle.error.value)
        iterate = iterate._replace(oracle=oracle.trim(iterate.oracle))
        return iterate, deviations.at[i].set(iterate.deviation.value), zs

    online = scaling.init(theta)._replace(closed=position.scaling, origin=burn_in)
    oracle_state = OracleState(position.z if has_nuisance else None, None)
    first = Iterate(position.deviation, oracle_state, None, (online,))
    start = first, jnp.zeros((size, p)), jnp.zeros((size, q))
    last, deviations, zs = lax.fori_loop(0, stretch.slab.n, step, start)

    # The stretch is one of the engine's segments.
    end = times[0] + jnp.asarray(stretch.slab.n, float)
    count = jnp.where(end > burn_in, end - times[0], 0)
    segment = Segment(end, count, averaged=end - burn_in, deviation_sum=deviations.sum(axis=0))
    closed = scaling.fold(last.online_stats[0], segment).closed
    z = last.oracle.error if has_nuisance else position.z
    return _Position(last.deviation, z, closed), deviations, zs


# The sums for the correcting step


class _Stage(NamedTuple):
    """Rows whose tangents are taken at one point."""

    start: int  # the number of rows before them
    offset: np.ndarray  # of the point, from the pilot's
    point: Point
    drift: np.ndarray  # H·u, by which the mean gradient there differs from that at the pilot's
    square: float  # the tangent's, at the start
    noise: Spread  # of the noise's columns


class _Tangent(NamedTuple):
    """The summed gradient of the rows after the pilot, as the linear function g + H·u + M·z.

    Each row's gradient and its slopes are taken at the estimate so far, which is renewed whenever
    the rows double. For a linear model the sum of those tangents is exact. A row with great
    leverage or a huge gradient is held whole instead, as it can pull the estimate far from those
    points.
    """

    g: np.ndarray
    H: np.ndarray
    M: np.ndarray
    eps: np.ndarray  # the sum of the statistic, less the pilot's ν
    square: float  # the sum of ‖ξ + Mε‖², from the first row on
    stages: tuple[_Stage, ...]
    batches: Batches  # of ξ + Mε at the pilot's point, from the first row on
    held: tuple[PyTree, ...]

    @classmethod
    def empty(cls, pilot: Pilot) -> "_Tangent":
        p, q = pilot.means.M.shape
        return cls(
            g=np.zeros(p),
            H=np.zeros((p, p)),
            M=np.zeros((p, q)),
            eps=np.zeros(q),
            square=pilot.n * pilot.noise.total.trace(),
            stages=(),
            batches=pilot.batches,
            held=(),
        )

    @property
    def n(self) -> int:
        """The number of rows in the sums, which leave out the pilot's and the held ones."""
        return sum(stage.noise.n for stage in self.stages)

    def find_root(self, pilot: Pilot) -> tuple[np.ndarray, np.ndarray]:
        """Return the (u, z) at which these tangents and the pilot's sum to 0, and their mean H."""
        n = pilot.n + self.n
        z = self.eps / n
        H = (self.H + pilot.n * pilot.means.H) / n
        gradient = self.g + pilot.n * pilot.means.g + (self.M + pilot.n * pilot.means.M) @ z
        return np.concatenate([-np.linalg.solve(H, gradient / n), z]), H

    def start_stage(self, pilot: Pilot, t: int) -> "_Tangent":
        """Return the tangent with a new stage, at the estimate after t rows."""
        offset, H = self.find_root(pilot)
        point = pilot.sample.choose_bandwidth(pilot.point.move(offset), 2 * t)
        noise = Spread.empty(len(pilot.spread.mean))
        stage = _Stage(t, offset, point, H @ offset[: len(H)], self.square, noise)
        return self._replace(stages=(*self.stages, stage))

    def is_outlying(self, leverages: np.ndarray) -> np.ndarray:
        """Whether each leverage is NaN, or so great that its row must be held."""
        # The limit grows with the rows, so that only O(p) are ever held.
        return ~(leverages <= 8 * len(self.H) + self.stages[-1].start / 64)

    def add(self, pilot: Pilot, slab: Slab, terms: Terms, outlying: np.ndarray) -> "_Tangent":
        """Return the sums with one more slab. `outlying` marks its rows of great leverage."""
        *earlier, stage = self.stages
        p = len(self.H)
        columns = stack_noise(terms, pilot.loading)
        squares = np.einsum("ni,ni->n", columns[:, :p], columns[:, :p])
        square = self.square + squares.sum(where=~outlying)

        held = self.held
        ordinary = ~outlying & (squares <= stage.square / 8)
        if not ordinary.all():
            held = (*held, rows.select(slab.rows, np.flatnonzero(~ordinary)))
            if not ordinary.any():
                return self._replace(square=square, held=held)
            # H and M came summed, so they are taken again without the held rows.
            others = rows.select(slab.rows, np.flatnonzero(ordinary))
            slab = rows.pad(others, rows.length(slab.rows))
            terms = compute_terms(pilot.sample.model, stage.point, slab)
            columns = columns[ordinary]

        # The terms are at the stage's point, and the sums at the pilot's.
        u, z = stage.offset[:p], stage.offset[p:]
        return _Tangent(
            g=self.g + sum_rows(terms.g) - terms.H @ u - terms.M @ z,
            H=self.H + terms.H,
            M=self.M + terms.M,
            eps=self.eps + sum_rows(terms.eps) + slab.n * z,
            square=square,
            stages=(*earlier, stage._replace(noise=stage.noise.add(columns))),
            batches=self.batches.add(columns[:, :p], stage.drift),
            held=held,
        )

    def remainder(self, pilot: Pilot, offset: np.ndarray) -> np.ndarray:
        """Return what the tangents miss of their rows' summed gradient at an offset."""
        # It is twice a second difference from each stage's point, measured on the pilot's rows.
        starts = np.array([stage.offset for stage in self.stages])
        offsets = np.vstack([starts, (starts + offset) / 2, offset])
        gradients = pilot.sample.mean_gradients(pilot.point, offsets)
        at_start, halfway = np.split(gradients[:-1], 2)
        counts = np.array([stage.noise.n for stage in self.stages])
        return 2 * counts @ (at_start - 2 * halfway + gradients[-1])


class AllRows(Sample):
    """A sample that stands for all the rows of a pass, so that the pilot's solver can solve them.

    It has the pilot's rows and the held ones as they are, and the tangent in place of the others.
    """

    def __init__(self, pilot: Pilot, tangent: _Tangent) -> None:
        self.origin = pilot.point
        self.to_pilot = np.linalg.inv(pilot.point.basis)
        self.tangent = tangent
        self.model = pilot.sample.model
        self.p = pilot.sample.p
        self.held = pilot.sample
        if tangent.held:
            self.held = Sample(self.model, [*pilot.sample.pieces, *tangent.held], self.p)
        self.slabs = self.held.slabs
        self.n = self.held.n + tangent.n

    def jitter(self) -> Sample:
        # The pilot has shown that the columns are not collinear.
        return self

    def mean_statistic(self) -> np.ndarray:
        eps = self.held.n * (self.held.mean_statistic() - self.origin.nu) + self.tangent.eps
        return self.origin.nu + eps / self.n

    def means(self, point: Point) -> Means:
        return self.add_tangent(point, self.held.means(point))

    def add_tangent(self, point: Point, held: Means) -> Means:
        """Return the means over all the rows, given those over the held ones."""
        share = self.held.n / self.n
        change = self.to_pilot @ point.basis
        g, H = self.sum_tangents(point)
        return Means(
            g=share * held.g + g / self.n,
            square=held.square,
            H=share * held.H + H / self.n,
            M=share * held.M + change.T @ self.tangent.M / self.n,
        )

    def sum_tangents(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        change = self.to_pilot @ point.basis
        return self._evaluate_tangent(point), change.T @ self.tangent.H @ change

    def mean_gradients(self, point: Point, offsets: np.ndarray, smooth: bool = True) -> np.ndarray:
        held = self.held.n * self.held.mean_gradients(point, offsets, smooth)
        return (held + self._evaluate_tangent(point.move(offsets))) / self.n

    def find_offset(self, point: Point) -> np.ndarray:
        """Return a point's offset (u, z) from the pilot's."""
        u = (point.theta - self.origin.theta) @ self.to_pilot.T
        return np.hstack([u, point.nu - self.origin.nu])

    def _evaluate_tangent(self, point: Point) -> np.ndarray:
        """Return the tangent's summed gradient at a point, in that point's coordinates."""
        slopes = np.hstack([self.tangent.H, self.tangent.M])
        return (self.tangent.g + self.find_offset(point) @ slopes.T) @ (self.to_pilot @ point.basis)
