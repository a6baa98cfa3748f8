"""The one pass: preconditioned SGD from the pilot's solution, and tallies of what it meets.

Row t takes θ_{t−1} to θ_t with ν_{t−1}, and then takes ν_{t−1} to ν_t. The pilot's n rows count as
the first n times, so the large early steps never happen.
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core import inputs
from ..core.arrays import Array, PyTree, matvec
from ..model.gains import GainProcess
from ..model.plug_in import PlugInModel
from ..model.problem import StepSize
from .baselines import RandomScaling
from .data import rows
from .data.order import Order
from .data.source import FitError, Source
from .pilot.pilot import Pilot
from .pilot.sample import Point, block_size, summed_jacobians
from .tallies import Batches, Spread

DIVERGED = "use a smaller step_size, or look for outliers"


class Schedule(NamedTuple):
    step_size: StepSize
    error: GainProcess
    burn_in: int


class Carry(NamedTuple):
    u: Array  # θ_t = pilot's θ + basis @ u
    z: Array  # ν_t − pilot's ν
    scaling: RandomScaling  # of θ_t − pilot's θ
    jacobians: tuple[Array, Array]


class Descent(NamedTuple):
    """All that is kept after t rows."""

    source: Source
    pilot: Pilot
    schedule: Schedule
    t: int
    carry: Carry
    order: Order
    spread: Spread  # of (u, z, whitened gradient, statistic) after the burn-in
    batches: Batches  # of the same

    @classmethod
    def start(cls, source: Source, pilot: Pilot, schedule: Schedule, order: Order) -> "Descent":
        p, q = pilot.M.shape
        carry = Carry(
            np.zeros(p), np.zeros(q), RandomScaling.empty(p), (np.zeros((p, p)), 0 * pilot.M)
        )
        tallies = Spread.empty(2 * (p + q)), Batches.empty(2 * (p + q))
        return cls(source, pilot, schedule, pilot.n, carry, order, *tallies)

    def through(self, pieces: Iterable[PyTree]) -> "Descent":
        t, carry, order, spread, batches = self[3:]
        carry, *fixed = jax.device_put((carry, self.source.model, self.pilot.point, self.schedule))
        for block, count in rows.blocks(pieces, block_size(len(carry.u), 4096)):
            carry, met = _advance(*fixed, carry, t, block, count)
            order = order.add(rows.sliced(block, 0, count))
            if not np.isfinite(values := np.asarray(met)[:count]).all():
                order.check(self.source.layout)
                raise FitError(
                    f"the run diverged, or the model is not finite, within {t + count} rows; "
                    + DIVERGED
                )
            if (skipped := max(self.schedule.burn_in - t, 0)) < count:
                spread, batches = spread.add(met, skipped, count), batches.add(values[skipped:])
            t = inputs.whole_number("the number of rows", t + count, 1, inputs.MAX_STEPS)
        return Descent(*self[:3], t, jax.device_get(carry), order, spread, batches)


@jax.jit
def _advance(
    model: PlugInModel,
    point: Point,
    schedule: Schedule,
    carry: Carry,
    before: Array,
    block: PyTree,
    count: Array,
) -> tuple[Carry, Array]:
    t = (before + 1 + jnp.arange(rows.length(block))).astype(float)
    real = jnp.arange(len(t)) < count
    counted = real & (t > jnp.asarray(schedule.burn_in, float))
    etas = jnp.where(real, jax.vmap(schedule.step_size.__call__)(t - 1), 0)
    gains = jnp.where(real, jax.vmap(schedule.error.gain_at)(t), 0)
    eps = jax.vmap(lambda row: model.phi(row, float) - point.nu)(block)

    def step(state: tuple[Array, Array], given: tuple) -> tuple[tuple, tuple]:
        (u, z), (row, eps, eta, gain) = state, given
        theta = point.theta + matvec(point.basis, u)
        gradient = matvec(point.basis.T, model.g(theta, point.nu + z, row))
        return (u - eta * gradient, z + gain * (eps - z)), (u, z, gradient)

    def scale(scaling: RandomScaling, given: tuple[Array, Array]) -> tuple[RandomScaling, None]:
        theta, counts = given
        return jax.tree.map(lambda a, b: jnp.where(counts, a, b), scaling.add(theta), scaling), None

    (last_u, last_z), (u, z, gradients) = lax.scan(step, carry[:2], (block, eps, etas, gains))
    thetas = jnp.vstack([u[1:], last_u]) @ point.basis.T
    scaling, _ = lax.scan(scale, carry.scaling, (thetas, counted))
    jacobians = summed_jacobians(model, point, u, z, block, counted)
    jacobians = jax.tree.map(jnp.add, carry.jacobians, jacobians)
    return Carry(last_u, last_z, scaling, jacobians), jnp.hstack([u, z, gradients, eps])
