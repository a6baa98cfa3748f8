"""The intervals that plug in the path's own estimates of H, M, S, Q and C0. Each is O((p + q)²)."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from ...core.arrays import Array
from ...core.lapack import prevent_lapack_deadlock
from ...core.sums import Sum
from ...model.data.plug_in import kernel_bandwidth
from ..moments import root
from ..statistic import Move, Observation, Probe, Segment
from .estimator import Estimator, Interval

Point = tuple[Array, Array | None]  # θ − θ* and ν − ν*


class _Tally(NamedTuple):
    """Sums over the rows, each of which was evaluated at a point of its own."""

    closed: dict[str, Sum]  # of the segments that have ended
    open: dict[str, Array]
    spread: Array  # follows the median distance to a jump of the gradient
    anchor: Point | None

    def means(self) -> tuple[Array, dict[str, Array]]:
        count = self.closed["count"].value
        return count, {name: x.value / jnp.maximum(count, 1) for name, x in self.closed.items()}


class _PlugIn(Estimator):
    """A `q` of 0 leaves the nuisance out."""

    quantile: Array
    q: int = eqx.field(static=True)

    def _shapes(self, p: int) -> dict[str, tuple[int, ...]]:
        """Of the terms that it sums."""
        q = self.q
        noise = {"M": (p, q), "eps": (q,), "Q": (q, q), "C0": (p, q)} if q else {}
        return {"count": (), "g": (p,), "H": (p, p), "S": (p, p)} | noise

    def init(self, theta: Array) -> _Tally:
        zeros = {name: jnp.zeros(x, theta.dtype) for name, x in self._shapes(len(theta)).items()}
        return _Tally({name: Sum.of(x) for name, x in zeros.items()}, zeros, zeros["count"], None)

    def fold(self, online: _Tally, segment: Segment) -> _Tally:
        closed = {name: online.closed[name].add(segment.kept(x)) for name, x in online.open.items()}
        return online._replace(closed=closed, open=jax.tree.map(jnp.zeros_like, online.open))

    def _added(self, online: _Tally, t: Array, probe: Probe, point: Point, g: Array) -> _Tally:
        """With one more row, whose gradient at the point is g."""
        (e, z), spread = point, online.spread
        if (distance := probe.distance(e, z)) is not None:
            spread = jnp.where(spread > 0, spread, distance)
            spread *= 1 + t**-0.5 * jnp.sign(distance - spread)
        bandwidth = kernel_bandwidth(jnp.where(spread > 0, spread, 1), probe.rows * t)
        H, J = jax.jacfwd(probe.at)(e, z, bandwidth)
        terms = {"count": 1, "e": e, "g": g, "H": H, "S": jnp.outer(g, g)}
        if self.q:
            eps, M = probe.at(e, z)[1], jax.jacfwd(probe.at, 1)(e, z, bandwidth)[0]
            terms |= {"z": z, "eps": eps, "M": M, "J": J}
            terms |= {"Q": jnp.outer(eps, eps), "C0": jnp.outer(g, eps)}
        sums = {name: total + terms[name] for name, total in online.open.items()}
        return online._replace(open=sums, spread=spread)

    def _interval(self, centre: Array, inverse: Array, noise: Array, count: Array) -> Interval:
        variances = ((inverse @ noise) * inverse).sum(axis=1) / jnp.maximum(count, 1)
        return Interval(centre, self.quantile * root(variances), inverse.any())


class Sandwich(_PlugIn):
    """H⁻¹ Σ H⁻ᵀ / n around the average, from means at the iterates (Chen et al., 2020).

    "sandwich" has Σ = S, and "effective" has Theorem 2's S + square · MQMᵀ + mean · (C0Mᵀ + MC0ᵀ).
    """

    square: Array = 0.0
    mean: Array = 0.0

    def track(self, online: _Tally, move: Move) -> _Tally:
        if (probe := move.probe) is None:
            return online
        return self._added(online, move.step.t, probe, (move.before, probe.z), move.gradient)

    def intervals(self, online: _Tally, path: Observation) -> dict[str, Interval]:
        count, means = online.means()
        inverse, effective = _inverse(means["H"], count), means["S"]
        if self.q:
            own, crossed = _loaded_noise(means)
            effective = effective + self.square * own + self.mean * crossed
        return {
            name: self._interval(path.mean_deviation, inverse, noise, path.averaged)
            for name, noise in (("sandwich", means["S"]), ("effective", effective))
        }


class Corrected(_PlugIn):
    """One Newton step, which takes the path's mean gradient to zero and ν to the statistic's mean.

    A gradient that bends is biased by the spread of θ_t and ν_t. So each row is evaluated at an
    anchor instead: the averages so far of the iterates and of the statistic, with weights ∝ t.
    """

    reads_theta: bool = eqx.field(default=False, static=True)

    def _shapes(self, p: int) -> dict[str, tuple[int, ...]]:
        nuisance = {"z": (self.q,)} | ({"J": (self.q, p)} if self.reads_theta else {})
        return super()._shapes(p) | {"e": (p,)} | (nuisance if self.q else {})

    def track(self, online: _Tally, move: Move) -> _Tally:
        t, probe = move.step.t, move.probe
        if probe is None:
            return online._replace(anchor=(move.deviation, move.step.eps if self.q else None))
        assert online.anchor is not None
        (e, z), (g, eps), weight = online.anchor, probe.at(*online.anchor), 2 / (t + 1)
        anchor = e + weight * (move.deviation - e), z + weight * (eps - z) if self.q else None
        return self._added(online, t, probe, online.anchor, g)._replace(anchor=anchor)

    def intervals(self, online: _Tally, path: Observation) -> dict[str, Interval]:
        count, means = online.means()
        H, g = means["H"], means["g"]
        noise = means["S"] - jnp.outer(g, g)
        if self.q:
            H = H + means["M"] @ means["J"] if self.reads_theta else H
            g, noise = (
                g + means["M"] @ (means["eps"] - means["z"]),
                noise + sum(_loaded_noise(means)),
            )
        inverse = _inverse(H, count)
        return {"corrected": self._interval(means["e"] - inverse @ g, inverse, noise, count)}


def _loaded_noise(means: dict[str, Array]) -> tuple[Array, Array]:
    """MQMᵀ and C0Mᵀ + MC0ᵀ. ε is centred at its own mean, since a path does not know ν*."""
    M, eps = means["M"], means["eps"]
    crossed = (means["C0"] - jnp.outer(means["g"], eps)) @ M.T
    return M @ (means["Q"] - jnp.outer(eps, eps)) @ M.T, crossed + crossed.T


def _inverse(H: Array, count: Array) -> Array:
    """Zero where H is singular, with a finite derivative even there."""
    prevent_lapack_deadlock()  # The paths of a tile make a batch of these inverses.
    identity = jnp.eye(len(H), dtype=H.dtype)
    # Rounding hides that too few rows leave H singular.
    regular = (count > len(H)) & jnp.isfinite(jnp.linalg.inv(jax.lax.stop_gradient(H))).all()
    return jnp.where(regular, jnp.linalg.inv(jnp.where(regular, H, identity)), 0)
