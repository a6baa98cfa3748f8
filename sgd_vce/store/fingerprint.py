"""A user's code cannot be stored, so its traces, and its values at fixed points, stand for it."""

import operator
from collections.abc import Callable
from functools import cache, partial
from hashlib import sha256
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from scipy import ndimage

from ..core.arrays import FLOAT64, Array, PyTree, cast
from ..core.functions import find_codes, list_traces
from ..core.inputs import Component
from ..core.tracing import DIGEST_SCHEME, Trace, make_cache
from ..engine.oracles import DataOracle
from ..engine.random import QuadStream
from ..model import ready_made
from ..model.data_problem import AnyProblem, DataProblem
from ..model.errors import Weights
from ..model.gains import GainProcess
from ..model.methods import StandIn, count_draws
from ..model.minimum import minimizer
from ..model.plug_in import PlugInModel
from ..model.starts import RandomStart
from ..statistics.statistic import Move, Observation, Segment, Statistic, Step
from ..version import VERSION

# The endings of the entries' names.
FEW_POINTS = " at fixed points"  # the first round of points, which is all that release 0.1 stored
MANY_POINTS = " at many fixed points"
ARRAYS = "'s arrays"  # the large constants, which are the user's own under any version of JAX
CONSTANTS = "'s constants"
OPERATIONS = "'s operations"
RESULTS = "'s results"  # their names
TRACER = "traced_with"  # a whole name

_POINTS, _ROUNDS = 16, 64
_LARGEST_LISTED = 64
# They let another machine round otherwise.
_TOLERANCE = 1e-6
_FLOAT64_TOLERANCE = 1e-12


@cache
def tracer() -> str:
    """Return what makes the traces and their digests. Only one tracer's can be compared."""
    libraries = ", ".join(f"{name} {version(name)}" for name in ("jax", "equinox", "optax"))
    return f"sgd_vce {VERSION} (digest scheme {DIGEST_SCHEME}), {libraries}"


def describe_problem(problem: AnyProblem, steps: int | None) -> dict[str, Any]:
    """Return JSON entries for each part that is more than its own numbers. x64 must be on.

    The parts are probed at times up to `steps`, or with None, not at all.
    """
    entries = {}
    if steps and _find_parts_with_code(problem):
        probed = _probe(cast(problem, FLOAT64), minimizer(problem), _choose_times(steps))
        entries = _as_lists(probed)
    if entries or any(find_codes(problem)):
        for name, part in _list_parts(problem).items():
            entries |= _describe_traces(name, part)
    if entries:
        entries[TRACER] = tracer()
    return entries


def describe_statistic(
    name: str, statistic: Statistic, p: int, q: int, steps: int | None
) -> dict[str, Any]:
    """Return the entries for a user's code in a statistic. x64 must be on."""
    entries = _describe_traces(name, statistic)
    if entries:
        entries[name + RESULTS] = sorted(statistic.results)
    if not entries or steps is None:
        return entries
    times = _choose_times(steps)
    values = _probe_statistic(statistic, times, _make_waves(*times.shape, 5 * p + q), p)
    return entries | _as_lists({name + MANY_POINTS: values})


def _describe_traces(name: str, part: PyTree) -> dict[str, Any]:
    """Return the digest and the constants of the traces of a user's code in one part."""
    traces = list_traces(part)
    if not traces:
        return {}
    digests = "".join(trace.operations for trace in traces)
    constants = [constant for trace in traces for constant in _summarise_constants(trace)]
    large = {repr(x): x for x in constants if x["size"] > _LARGEST_LISTED}
    return {
        name + OPERATIONS: sha256(digests.encode()).hexdigest(),
        name + CONSTANTS: constants,
        name + ARRAYS: list(large.values()),
        TRACER: tracer(),
    }


@cache
def is_code(name: str) -> bool:
    """Whether the entry is one of those that this module makes."""
    return name == TRACER or name.endswith(tuple(COMPARISONS))


def is_probe(name: str) -> bool:
    return name.endswith((FEW_POINTS, MANY_POINTS))


def find_traced_part(name: str) -> str | None:
    """Return the part whose traces an entry stands for."""
    return name.rpartition("'s ")[0] if name.endswith((OPERATIONS, CONSTANTS, ARRAYS)) else None


def list_incomparable(old: dict[str, Any], new: dict[str, Any]) -> tuple[str, ...]:
    """Return the endings of the entries in which two cells cannot be compared."""
    if TRACER not in old:  # Release 0.1 named none.
        return OPERATIONS, CONSTANTS, ARRAYS, MANY_POINTS
    return () if old[TRACER] == new.get(TRACER) else (OPERATIONS, CONSTANTS)


def _choose_times(steps: int) -> np.ndarray:
    """Return the times to probe at, up to `steps`, with a row for each round."""
    few, many = (np.geomspace(1, max(steps, 2), _POINTS * n).round() for n in (1, _ROUNDS))
    return np.vstack([few, many.reshape(_POINTS, _ROUNDS).T])


def _make_waves(*shape: int) -> np.ndarray:
    """Return fixed numbers in [−1, 1] that look random, and need no generator."""
    return np.sin(np.arange(1, 1 + np.prod(shape)) ** 2).reshape(shape)


def _as_lists(probed: dict[str, Array]) -> dict[str, Any]:
    """Return probed values as JSON, with None for any that is not finite."""
    return {
        name: np.where(np.isfinite(rows), rows, np.array(None)).tolist()
        for name, rows in jax.device_get(probed).items()
    }


def values_agree(old: Any, new: Any, tolerance: float = _TOLERANCE) -> bool:
    """Whether two tables agree, relative to the largest number in each row and its neighbours."""
    if old is None or np.shape(old) != np.shape(new):
        return old is new
    before, after = np.array(old, float), np.array(new, float)
    scale = np.nan_to_num(abs(before)).max(axis=-1, keepdims=True, initial=0)
    if before.ndim > 1:  # A row of few random numbers may be near zero by chance.
        scale = ndimage.maximum_filter1d(scale, size=3, axis=0)
    return bool(np.isclose(before, after, rtol=0, atol=tolerance * scale, equal_nan=True).all())


def constants_agree(old: list | None, new: list | None) -> bool:
    old, new = old or [], new or []
    return len(old) == len(new) and all(map(_constant_agrees, old, new))


def arrays_agree(old: list | None, new: list | None) -> bool:
    """Whether every old array is among the new ones."""
    # Another version of JAX may meet them in another order.
    return all(any(_constant_agrees(before, after) for after in new or []) for before in old or [])


# For each ending: whether two entries agree, and what to say if they do not.
COMPARISONS: dict[str, tuple[Callable[[Any, Any], bool], str]] = {
    FEW_POINTS: (values_agree, "gives other values at fixed points"),
    MANY_POINTS: (values_agree, "gives other values at fixed points"),
    OPERATIONS: (operator.eq, "has a function that computes something else"),
    CONSTANTS: (constants_agree, "has a function that reads other numbers"),
    ARRAYS: (arrays_agree, "has a function that reads other numbers"),
    # Release 0.2 stored no names.
    RESULTS: (lambda old, new: old in (None, new), "gives its results other names"),
}


def _constant_agrees(old: dict[str, Any], new: dict[str, Any]) -> bool:
    tolerance = _TOLERANCE if old["float32"] and new["float32"] else _FLOAT64_TOLERANCE
    # Release 0.2 stored no hash.
    if old["size"] != new["size"] or old.get("sha256") not in (None, new.get("sha256")):
        return False
    if old["size"] <= _LARGEST_LISTED:
        return bool(np.allclose(old["values"], new["values"], rtol=tolerance, atol=0))
    return values_agree(old["values"], new["values"], tolerance)


@partial(make_cache, size=32)
def _summarise_constants(trace: Trace) -> list[dict[str, Any]]:
    return list(map(_summarise, trace.constants))


def _summarise(constant: np.ndarray) -> dict[str, Any]:
    """Return a constant as JSON.

    A large one stands as a hash of its leading digits, its norm and two projections. The hash shows
    an edit to any one entry, however large the others are. The three numbers show a change in the
    later digits, and allow for rounding.
    """
    # JSON has no NaN or infinity, so unusual numbers stand for them.
    values = np.nan_to_num(constant.astype(float).ravel(), nan=0.375, posinf=0.625, neginf=-0.875)
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32)
    summary: dict[str, Any] = {"size": constant.size, "float32": bool((values == rounded).all())}
    if len(values) > _LARGEST_LISTED:
        summary["sha256"] = sha256(rounded.tobytes()).hexdigest()
        angles = np.arange(len(values), dtype=float) ** 2
        values = np.array(
            [np.hypot.reduce(values), values @ np.sin(angles), values @ np.cos(angles)]
        )
    return summary | {"values": values.tolist()}


def _find_parts_with_code(problem: AnyProblem) -> set[str]:
    """Return the names of the parts that are a user's class, or that hold a function."""

    def has_code(part: PyTree) -> bool:
        built_in = type(part).__module__.startswith("sgd_vce.")
        return not built_in or any(map(callable, vars(part).values()))

    return {name for name, part in _list_parts(problem).items() if has_code(part)}


def _list_parts(problem: AnyProblem) -> dict[str, Component | PlugInModel]:
    """Return the problem's parts, but for a ready-made model, whose code is this package's."""
    return {
        name: part
        for name, part in vars(problem).items()
        if isinstance(part, Component | PlugInModel)
        and type(part).__module__ != ready_made.__name__
    }


@jax.jit
def _probe(problem: AnyProblem, centre: Array, times: Array) -> dict[str, Array]:
    """Return the first round of points in full, and the means and mean sizes over the others."""
    waves = _make_waves(*times.shape, sum(problem.dimensions))
    index = np.arange(times.size, dtype=np.uint32).reshape(times.shape)
    rounds = lax.map(lambda x: _probe_round(problem, centre, *x), (times, waves, index))
    finite = {name: jnp.where(jnp.isfinite(x[1:]), x[1:], 0) for name, x in rounds.items()}
    probed: dict[str, Array] = {name + FEW_POINTS: x[0] for name, x in rounds.items()}
    for name, x in finite.items():
        probed[name + MANY_POINTS] = jnp.hstack([x.mean(axis=0), abs(x).mean(axis=0)])
    return probed


def _probe_round(
    problem: Any, centre: Array, times: Array, waves: jax.Array, index: Array
) -> dict[str, Array]:
    """Return the values of each part with a user's code, with a row for each of 16 points."""
    p, q = problem.dimensions
    offsets = np.geomspace(1e-2, 1e3, _POINTS)[:, None] * waves[:, :p]
    thetas = centre[None] + offsets
    keys = jax.random.wrap_key_data(jnp.stack([index, index], axis=1), impl="threefry2x32")

    probed, with_code = {}, _find_parts_with_code(problem)
    if "objective" in with_code:
        # Points that move with θ* would not see a shift of the whole objective.
        points = jnp.vstack([thetas, offsets])
        probed["the objective's gradient"] = jax.vmap(problem.objective.grad)(points)
    if "noise" in with_code:
        noise = problem.noise
        draws = noise.draw(QuadStream(index[:2], index[0], index), p, q)[0]
        sample = jax.vmap(noise.innovation, (None, -1, 0, 0))
        probed["the noise's sampler"] = jnp.hstack(
            sample(noise.prepare(p, q), draws, times, thetas)
        )
    if with_code & {"model", "rows"}:
        probed["the rows"], probed["the model"] = _probe_rows(
            problem, thetas, waves[:, p:], keys, index
        )
    if "error" in with_code:
        probed["the error"] = _probe_error(problem, times, waves[:, p:], thetas, keys)
        probed["the error's remainder"] = jax.vmap(lambda t: problem.error.remainder_at(t, p))(
            times
        )
    if "step_size" in with_code:
        probed["the step size"] = jax.vmap(problem.step_size.__call__)(times)
    if "method" in with_code:
        probed["the method"] = _probe_method(problem, times, waves[:, :p], thetas)
    if problem.project is not None:
        probed["the projection"] = jax.vmap(problem.project.__call__)(jnp.vstack([thetas, offsets]))
    if "theta1" in with_code and isinstance(problem.theta1, RandomStart):
        probed["theta1's sampler"] = jax.vmap(problem.theta1.sample)(keys, waves[:, :p])
    return {name: rows.reshape(len(rows), -1) for name, rows in probed.items()}


def _probe_rows(
    problem: DataProblem, thetas: Array, nus: Array, keys: Array, index: Array
) -> tuple:
    """Return the fourth row of each of some paths, and the gradient and the statistic on it."""
    oracle, model = DataOracle.from_problem(problem), problem.model

    def probe_path(theta: Array, nu: Array, key: Array, draws: list) -> tuple[Array, Array]:
        chain = problem.rows.begin(key, FLOAT64)
        for draw in draws:
            chain, rows = oracle.next_rows(chain, draw.noise, FLOAT64)
        terms = (
            lambda row: row,
            partial(model.g, theta, nu),
            partial(model.eps, theta, 0 * nu, nu),  # A statistic gives φ itself.
        )
        row, *values = (ravel_pytree(oracle.mean(term, rows))[0] for term in terms)
        return row, jnp.concatenate(values)

    draws = oracle.draws(QuadStream(index[:2], index[0], index))
    return jax.vmap(probe_path, (0, 0, 0, -1))(thetas, nus, keys, draws)


def _probe_method(problem: AnyProblem, times: Array, gradients: Array, thetas: Array) -> Array:
    """Return the method's directions along a made-up path."""
    method, row = problem.method, problem.trace_rows()
    counts = count_draws(method, problem.p, row)
    state, directions = method.init(thetas[0]), []
    for t, gradient, theta in zip(times, gradients, thetas, strict=True):
        direction, state = method.step(state, StandIn.from_numbers(t, theta, gradient, row, counts))
        directions.append(direction)
    return jnp.stack(directions)


def _probe_error(
    problem: AnyProblem, times: Array, eps: Array, thetas: Array, keys: Array
) -> Array:
    """Return a gain's values, some rows of weights, or a process's signal on a made-up path."""
    error = problem.error
    if isinstance(error, GainProcess):
        return jax.vmap(lambda t: jnp.stack([t * error.gain_at(t), error.scale_at(t)]))(times)
    if isinstance(error, Weights):
        row = jax.vmap(lambda t, share: error.weight(t, jnp.ceil(share * t)), (None, 0))
        return jax.vmap(row, (0, None))(times, np.array([1e-10, 0.1, 0.5, 0.9, 0.99, 1]))
    # A plain loop, as the state may change its type in the first step.
    state = error.reserve(error.init(0 * jnp.asarray(eps[0]), thetas[0], keys[0]), _POINTS)
    signals = []
    for k in range(_POINTS):
        state, signal = error.step(state, times[k], jnp.asarray(eps[k]), thetas[k], keys[k])
        signals.append(jnp.asarray(signal))
    return jnp.stack(signals)


@partial(jax.jit, static_argnames="p")
def _probe_statistic(statistic: Statistic, times: Array, waves: Array, p: int) -> Array:
    """Return the mean and mean size, over made-up paths, of each measured number at each step."""

    def follow_path(times: jax.Array, waves: jax.Array) -> Array:
        online, measured = statistic.init(waves[0, :p]), []
        for t, wave, size in zip(times, waves, np.geomspace(1e-2, 1e3, _POINTS), strict=True):
            theta, mean, xi, b, error_sum, eps = jnp.split(size * wave, p * np.arange(1, 6))
            online = cast(jax.tree.map(jnp.asarray, online), FLOAT64)
            move = Move(Step(t, theta, xi, eps, b), theta, None, None)  # type: ignore[arg-type]
            online = statistic.track(online, move)
            online = cast(jax.tree.map(jnp.asarray, online), FLOAT64)
            online = statistic.fold(online, Segment(t, jnp.ones_like(t), t, theta))
            seen = Observation(t, t, 0 * theta, theta, mean, theta @ theta, b, error_sum)
            leaves = jax.tree.leaves(statistic.measure(online, seen))
            measured += [jnp.asarray(leaf, FLOAT64).ravel() for leaf in leaves]
        return jnp.concatenate(measured)

    values = lax.map(lambda path: follow_path(*path), (times, waves))
    finite = jnp.where(jnp.isfinite(values), values, 0)
    return jnp.stack([finite.mean(axis=0), abs(finite).mean(axis=0)], axis=1)
