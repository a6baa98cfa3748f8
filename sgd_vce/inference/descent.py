"""Preconditioned SGD from the pilot's solution, and tallies of its path.

Row t takes θ_{t−1} to θ_t with ν_{t−1}, and then takes ν_{t−1} to ν_t. The pilot's n rows count as
the first n times, so the large early steps never happen.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, PyTree, matvec
from ..model.gains import GainProcess
from ..model.methods import Method
from ..model.plug_in import PlugInModel
from ..model.problem import StepSize
from ..statistics.baselines import RandomScaling
from .data import rows
from .data.failure import FitError
from .pilot.pilot import Pilot
from .pilot.terms import compiled
from .tallies import Batches, Spread

_THINNING = 8  # Neighbouring iterates are so alike that few are needed for their covariance.


class Schedule(NamedTuple):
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


class Leg(NamedTuple):
    """A block of rows that lies wholly within the burn-in, or wholly after it."""

    t: int  # the number of rows before it
    block: PyTree
    n: int
    longest: np.ndarray  # the longest step that each row may take


class Carry(NamedTuple):
    deviation: Array  # θ_t − pilot's θ
    z: Array  # ν_t − pilot's ν
    scaling: RandomScaling  # of the deviation


class Descent(NamedTuple):
    """The iterate, and tallies of the path after the burn-in."""

    schedule: Schedule
    method: Preconditioned
    carry: Carry
    batches: Batches  # of θ_t − pilot's θ
    spread: Spread  # of (u, z), in the pilot's coordinates

    @classmethod
    def start(cls, pilot: Pilot, schedule: Schedule) -> "Descent":
        p, q = pilot.means.M.shape
        carry = Carry(np.zeros(p), np.zeros(q), jax.tree.map(np.asarray, RandomScaling.empty(p)))
        return cls(
            schedule,
            Preconditioned.of(pilot.point.basis),
            carry,
            Batches.empty(p),
            Spread.empty(p + q),
        )

    def launch(self, pilot: Pilot, leg: Leg) -> tuple:
        """Start on some rows, without waiting."""
        t, block, count, longest = leg
        model, (step_size, error, _) = pilot.sample.model, self.schedule
        return _advance(
            model,
            *pilot.point[:2],
            self.method,
            step_size,
            error,
            self.carry,
            t,
            block,
            count,
            longest,
        )

    def after(self, leg: Leg, launched: tuple, to_pilot: np.ndarray) -> "Descent":
        (t, _, count, _), (carry, deviations, zs) = leg, launched
        if t < self.schedule.burn_in:
            return self._replace(carry=carry._replace(scaling=self.carry.scaling))
        deviations, zs = np.asarray(deviations)[:count], np.asarray(zs)[:count]
        few = slice(-t % _THINNING, None, _THINNING)
        spread = self.spread.add(np.hstack([deviations[few] @ to_pilot.T, zs[few]]))
        return self._replace(carry=carry, batches=self.batches.add(deviations), spread=spread)

    def check_stable(self, pilot: Pilot, t: int) -> None:
        """That it neither overflowed, nor strayed beyond one row's noise with an unstable step."""
        (step_size, error, _), p = self.schedule, len(pilot.means.H)
        mean, variances = self.spread.mean[:p], self.spread.covariance.diagonal()[:p]
        distance = (mean**2 + variances).sum() + 0 * self.carry.deviation.sum()
        if distance <= pilot.noise.apart.trace():
            return
        ends = np.array([pilot.n, t], float)
        unstable = (step_size(t) * pilot.kurtosis > 2 or error.gain_at(t) > 2 for t in ends)
        if not np.isfinite(distance) or any(unstable):
            raise FitError("SGD diverged; use a smaller step_size or gain, or look for outliers")


@compiled
def _advance(
    model: PlugInModel,
    origin: Array,
    nu: Array,
    method: Method,
    step_size: StepSize,
    error: GainProcess,
    carry: Carry,
    before: Array,
    block: PyTree,
    count: Array,
    longest: Array,
) -> tuple[Carry, Array, Array]:
    t = (before + 1 + jnp.arange(rows.length(block))).astype(float)
    etas = jnp.minimum(jax.vmap(step_size.__call__)(t - 1), longest)
    gains = jnp.zeros_like(t) if model.statistic is None else jax.vmap(error.gain_at)(t)

    def step(i: Array, state: tuple) -> tuple:
        (deviation, z, scaling), deviations, zs = state
        row = rows.chosen(block, i)
        gradient = model.g(origin + deviation, nu + z, row)
        deviation -= etas[i] * method.direction(gradient, None, origin + deviation)[0]
        z += gains[i] * (model.phi(row, float) - nu - z)
        carry = Carry(deviation, z, scaling.add(deviation))
        return carry, deviations.at[i].set(deviation), zs.at[i].set(z)

    paths = (jnp.zeros((len(t), len(x))) for x in carry[:2])
    return lax.fori_loop(0, count, step, (carry, *paths))
