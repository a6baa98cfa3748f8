"""Preconditioned SGD from the pilot's solution, by the engine's step, and tallies of its path.

Row t takes θ_{t−1} to θ_t with ν_{t−1}, and then takes ν_{t−1} to ν_t. The pilot's n rows count as
the first n times, so the large early steps never happen. The pilot's θ and ν stand where the engine
has θ* and ν*.
"""

from functools import reduce
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.arrays import Array, PyTree, matvec
from ...core.sums import Sum
from ...engine.oracles.data_oracle import DataOracle
from ...engine.oracles.oracle import Draw, OracleState
from ...engine.state import Dynamics, Iterate
from ...engine.step import following
from ...model.data.plug_in import PlugInModel
from ...model.errors import ErrorProcess, NoError
from ...model.gains import GainProcess
from ...model.methods import Method
from ...model.problem import StepSize
from ...statistics.baselines import RandomScaling
from ...statistics.intervals.iterates import Scaling
from ...statistics.statistic import Segment
from ..data import rows
from ..data.failure import FitError
from ..pilot.pilot import Pilot
from ..pilot.terms import compiled
from .tallies import Batches, Spread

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
