"""The update rule, for one path. It is written here alone, for every back end and for `fit`.

One step is

    g       = the oracle's noisy gradient at θ_t, from the draw of time t + 1
    d       = the method's direction, from g and whatever else it reads of the step
    θ_{t+1} = project(θ_t − η_t · d)

after which the oracle's error takes in ε_{t+1}, and the statistics take in the new state.

The iterate is held as its deviation θ_t − θ*, in a compensated sum. So a large θ* costs no digits,
and small late steps are not rounded away.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from ..core.arrays import Array, Scalar, Tree, Vector
from ..core.sums import Sum
from ..model.methods import Now, take_step
from ..model.rng import Rng
from ..model.starts import RandomStart
from ..statistics.statistic import Copier, Departure, Move, Step, init_all, track_all
from .oracles import Draw, Innovation, weigh_increment
from .state import Dynamics, Iterate, Rule


def start_iterate(dynamics: Dynamics, draw: Draw, key: Array, normals: Vector) -> Iterate:
    """Return the iterate at t = 1. A random start is made from the key and the normals."""
    rule = dynamics.rule
    t = jnp.ones((), dynamics.dtype)
    theta_key, oracle_key = jax.random.split(key)

    theta = dynamics.theta1
    if isinstance(theta, RandomStart):
        theta = theta.sample(theta_key, normals.astype(t.dtype))
    theta = jnp.broadcast_to(theta, dynamics.p)
    deviation = Sum.from_value(theta - rule.minimizer + dynamics.start_rounding)

    def make_iterate(key: jax.Array) -> Iterate:
        """Return an iterate that has seen no noise yet."""
        return Iterate(deviation, dynamics.oracle.init(theta, key), rule.method.init(theta), ())

    def make_copies(count: int) -> Iterate:
        keys = jax.random.split(jax.random.fold_in(oracle_key, 2), count)
        copies = jax.vmap(make_iterate)(keys)
        # They take the form of an iterate that has begun, so that the two can be stacked.
        state = copies.oracle._replace(b=jnp.zeros_like(copies.deviation.value))
        return _cast_floats(copies._replace(oracle=rule.oracle.trim(state)), t.dtype)

    iterate = make_iterate(oracle_key)._replace(online_stats=init_all(rule.statistics, theta))
    return _begin(rule, iterate, theta, draw, make_copies)


def _begin(
    rule: Rule, iterate: Iterate, theta: Vector, draw: Draw, make_copies: Callable | None = None
) -> Iterate:
    """Return the iterate at t = 1, from one that has seen no noise. No step uses ξ_1."""
    t = jnp.ones((), theta.dtype)
    innovation = rule.oracle.innovation(iterate.oracle, t, rule.minimizer, theta, draw)
    return _arrive(rule, iterate, t, theta, innovation, draw, make_copies=make_copies)


def update_iterate(
    rule: Rule, t: Scalar, iterate: Iterate, draw: Draw, weight: Array | None = None
) -> Iterate:
    """Return the iterate at t + 1, from the one at t. The bootstrap gives the draw a weight."""
    minimizer = rule.minimizer
    deviation = iterate.deviation.value
    theta = minimizer + deviation
    step_size = rule.step_size(t)
    innovation = rule.oracle.innovation(iterate.oracle, t + 1, minimizer, theta, draw)

    def take_gradient(deviation: Array) -> Vector:
        gradient = rule.oracle.gradient(iterate.oracle, minimizer, deviation, innovation)
        return gradient if weight is None else gradient * weight

    gradient = take_gradient(deviation)
    now = Now(
        t=t,
        step_size=step_size,
        theta=theta,
        gradient=gradient,
        gradient_at=lambda point: take_gradient(point - minimizer),
        row=innovation.rows,
        rng=Rng(draw.method.in_precision(t.dtype)),
    )
    direction, method_state = take_step(rule.method, iterate.method, now)
    moved = _project(rule, iterate.deviation.add(-step_size * direction))
    stepped = iterate._replace(deviation=moved, method=method_state)

    # Only the plug-in intervals read this. For other runs the compiler drops it.
    probe = rule.oracle.probe(iterate.oracle, minimizer, innovation)
    departure = Departure(t, deviation, gradient, probe)
    if weight is not None:
        innovation = weigh_increment(iterate.oracle, innovation, weight)
    return _arrive(rule, stepped, t + 1, minimizer + moved.value, innovation, draw, departure)


def _project(rule: Rule, deviation: Sum) -> Sum:
    """Return the deviation of the projected θ."""
    if rule.project is None:
        return deviation
    theta = rule.minimizer + deviation.value
    projected = rule.project(theta)
    moved = Sum.from_value(projected - rule.minimizer)
    # A coordinate that the projection leaves alone keeps its compensated digits.
    return jax.tree.map(partial(jnp.where, projected == theta), deviation, moved)


def _arrive(
    rule: Rule,
    iterate: Iterate,
    t: Scalar,
    theta: Vector,
    innovation: Innovation,
    draw: Draw,
    departure: Departure | None = None,
    make_copies: Callable | None = None,
) -> Iterate:
    """Bring the oracle and the statistics up to time t, which θ has reached already."""
    oracle_state = rule.oracle.update(iterate.oracle, t, theta, innovation, draw)
    step = Step(t, theta, innovation.xi, innovation.eps, oracle_state.b)
    copier = _make_copier(rule, draw, make_copies)
    move = Move(step, iterate.deviation.value, departure, copier, oracle_state.error)
    online_stats = track_all(rule.statistics, iterate.online_stats, move)
    iterate = iterate._replace(oracle=oracle_state, online_stats=online_stats)
    # A user's constants may be float64, or Python floats, in a float32 run.
    return _cast_floats(iterate, t.dtype)


def _make_copier(rule: Rule, draw: Draw, make_copies: Callable | None) -> Copier:
    """Return the means for a statistic to take this step again, on copies with no statistics."""
    rule = rule._replace(statistics=())

    def trim(copy: Iterate) -> Iterate:
        return copy._replace(oracle=rule.oracle.trim(copy.oracle))

    def begin(copy: Iterate) -> Iterate:
        return trim(_begin(rule, copy, rule.minimizer + copy.deviation.value, draw))

    def advance(t: Scalar, copy: Iterate, weight: Array | None = None) -> Iterate:
        return trim(update_iterate(rule, t, copy, draw, weight))

    return Copier(make_copies, begin, advance, draw.copies)


def _cast_floats(tree: Tree, dtype: jnp.dtype) -> Tree:
    """Return the tree with JAX arrays as its leaves, and its floats in this precision."""

    def convert(leaf: Array) -> Array:
        leaf = jnp.asarray(leaf)
        return leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(convert, tree)
