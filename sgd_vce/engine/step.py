"""The update rule, for one path. It is written here alone, for every back end."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ..core import inputs
from ..core.arrays import Array, Tree
from ..core.sums import Sum
from ..model.starts import RandomStart
from ..statistics.statistic import Move, Step
from .oracles import Draw, Innovation
from .state import Dynamics, Iterate


def first(dynamics: Dynamics, draw: Draw, start_key: Array, normals: Array) -> Iterate:
    """The iterate at t = 1."""
    theta, t = dynamics.theta1, jnp.ones((), dynamics.dtype)
    theta_key, oracle_key = jax.random.split(start_key)
    if isinstance(theta, RandomStart):
        theta = theta.sample(theta_key, normals.astype(t.dtype))
    theta = jnp.broadcast_to(theta, dynamics.p)
    oracle, innovation = dynamics.oracle.init(t, dynamics.minimizer, theta, draw, oracle_key)
    deviation = Sum.of(theta - dynamics.minimizer + dynamics.start_rounding)
    online_stats = tuple(statistic.init(theta) for statistic in dynamics.statistics)
    before = Iterate(deviation, oracle, dynamics.method.init(theta), online_stats)
    return _updated(dynamics, before, t, theta, innovation, draw)


def following(dynamics: Dynamics, t: Array, now: Iterate, draw: Draw) -> Iterate:
    """The iterate at t + 1: θ_{t+1} = project(θ_t − η_t · the method's direction)."""
    minimizer, deviation = dynamics.minimizer, now.deviation
    gradient, innovation = dynamics.oracle.gradient(now.oracle, t, minimizer, deviation.value, draw)
    direction, method = dynamics.method.direction(gradient, now.method, minimizer + deviation.value)
    direction = inputs.returned("method", direction, t.dtype)
    inputs.check_output("method", direction, gradient.shape)
    probe = dynamics.oracle.probe(now.oracle, minimizer, innovation)
    taken = deviation.value, gradient, probe
    deviation = _projected(dynamics, deviation.add(-dynamics.step_size(t) * direction))
    moved = now._replace(deviation=deviation, method=method)
    return _updated(dynamics, moved, t + 1, minimizer + deviation.value, innovation, draw, *taken)


def _projected(dynamics: Dynamics, deviation: Sum) -> Sum:
    """A coordinate that the projection leaves alone keeps its compensated digits."""
    if dynamics.project is None:
        return deviation
    theta = dynamics.minimizer + deviation.value
    projected = dynamics.project(theta)
    moved = Sum.of(projected - dynamics.minimizer)
    return jax.tree.map(partial(jnp.where, projected == theta), deviation, moved)


def _updated(
    dynamics: Dynamics,
    now: Iterate,
    t: Array,
    theta: Array,
    innovation: Innovation,
    draw: Draw,
    *taken: Any,
) -> Iterate:
    """Bring the oracle and the statistics up to time t, which θ has reached already."""
    oracle = dynamics.oracle.update(now.oracle, t, theta, innovation, draw)
    move = Move(
        Step(t, theta, innovation.xi, innovation.eps, oracle.b), now.deviation.value, *taken
    )
    online_stats = tuple(
        statistic.track(online, move)
        for statistic, online in zip(dynamics.statistics, now.online_stats, strict=True)
    )
    return _in_dtype(now._replace(oracle=oracle, online_stats=online_stats), t.dtype)


def _in_dtype(tree: Tree, dtype: jnp.dtype) -> Tree:
    """A user's constants may be float64, or Python floats, in a float32 run."""

    def convert(leaf: Array) -> Array:
        leaf = jnp.asarray(leaf)
        return leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(convert, tree)
