"""A plug-in interval for θ and ν together, as one parameter whose gradient is (g, h)."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp

from ..core.arrays import Array, PyTree, Vector
from .intervals import BuiltInInterval, Span
from .statistic import Departure, Move, Observation, Probe, Segment, Time


class Joint(BuiltInInterval):
    """Shows an interval that knows no nuisance the stack (θ − θ*, z), and reports on θ's part."""

    inner: BuiltInInterval
    q: int = eqx.field(static=True)
    name = "joint"
    _applies_contrast: ClassVar = True

    def init(self, theta: Vector) -> PyTree:
        return self.inner.init(self._pad(theta))

    def next_end(self, t: Time, burn_in: Time) -> Array | None:
        return self.inner.next_end(t, burn_in)

    def track(self, online: PyTree, move: Move) -> PyTree:
        deviation = jnp.concatenate([move.deviation, move.error.value])
        departure = None if move.departure is None else _stack(move.departure)
        return self.inner.track(online, move._replace(deviation=deviation, departure=departure))

    def fold(self, online: PyTree, segment: Segment) -> PyTree:
        return self.inner.fold(online, segment)

    def spans(
        self, online: PyTree, path: Observation, level: float, contrast: Array | None
    ) -> dict[str, Span]:
        rows = jnp.eye(len(path.deviation), dtype=path.t.dtype) if contrast is None else contrast
        path = path._replace(mean_deviation=self._pad(path.mean_deviation))
        spans = self.inner.spans(online, path, level, self._pad(rows))
        # "sandwich" ignores the nuisance, so the stack's is not it.
        return {name: span for name, span in spans.items() if name != "sandwich"}

    def _pad(self, x: Array) -> Vector:
        """Return the array with zeros for ν along its last axis."""
        return jnp.concatenate([x, jnp.zeros((*x.shape[:-1], self.q), x.dtype)], axis=-1)


def _stack(departure: Departure) -> Departure:
    """Return the departure of the stack, whose own nuisance is one zero."""
    t, deviation, gradient, probe = departure
    p, zero = len(deviation), jnp.zeros(1, deviation.dtype)

    def evaluate(both: Array, _: Array | None, bandwidth: Array | None = None) -> tuple:
        g, eps = probe.evaluate(both[:p], both[p:], bandwidth)
        return jnp.concatenate([g, both[p:] - eps]), zero

    def distance(both: Array, _: Array | None) -> Array | None:
        return probe.distance(both[:p], both[p:])

    _, eps = probe.evaluate(deviation, probe.z)
    return Departure(
        t,
        jnp.concatenate([deviation, probe.z]),
        jnp.concatenate([gradient, probe.z - eps]),
        Probe(zero, evaluate, distance, probe.rows),
    )
