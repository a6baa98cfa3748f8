"""A user's code cannot be stored, so its values at fixed points stand for it."""

import jax
import jax.numpy as jnp
import numpy as np

from ...core.arrays import Array, PyTree
from ...core.dtypes import FLOAT64, cast
from ...engine.random.stream import BlockStream
from ...model.errors import Weights
from ...model.gains import GainProcess
from ...model.minimum import minimizer
from ...model.problem import Problem
from ...model.starts import RandomStart

_POINTS = 16


def fingerprint(problem: Problem, steps: int) -> dict[str, np.ndarray]:
    """Rows of numbers for each part that is more than its own numbers. x64 must be on."""
    if not _with_code(problem):
        return {}
    times = np.geomspace(1, max(steps, 2), _POINTS).round()
    return jax.device_get(_probe(cast(problem, FLOAT64), minimizer(problem), times))


def _with_code(problem: Problem) -> set[str]:
    def has_code(part: PyTree) -> bool:
        built_in = type(part).__module__.startswith("sgd_vce.model")
        return not built_in or any(map(callable, vars(part).values()))

    parts = {name: part for name, part in vars(problem).items() if not hasattr(part, "shape")}
    return {name for name, part in parts.items() if has_code(part)}


@jax.jit
def _probe(problem: Problem, centre: Array, times: Array) -> dict[str, Array]:
    (p, q), noise, error = problem.dimensions, problem.noise, problem.error
    waves = np.sin(np.arange(1, 1 + _POINTS * (p + q)) ** 2).reshape(_POINTS, -1)
    offsets = np.geomspace(1e-2, 1e3, _POINTS)[:, None] * waves[:, :p]
    thetas, index = centre[None] + offsets, jnp.arange(_POINTS, dtype=jnp.uint32)
    keys = jax.random.wrap_key_data(jnp.stack([index, index], axis=1), impl="threefry2x32")

    probed, with_code = {}, _with_code(problem)
    if "objective" in with_code:
        # Points that move with θ* would not see a shift of the whole objective.
        points = jnp.vstack([thetas, offsets])
        probed["the objective's gradient"] = jax.vmap(problem.objective.grad)(points)
    if "noise" in with_code:
        draws = noise.draw(BlockStream(index[:2], index[0], index, accelerated=True), p, q)[0]
        sample = jax.vmap(noise.innovation, (None, -1, 0, 0))
        probed["the noise's sampler"] = jnp.hstack(
            sample(noise.prepare(p, q), draws, times, thetas)
        )
    if "error" in with_code:
        probed["the error"] = _error_values(problem, times, waves[:, p:], thetas, keys)
        probed["the error's remainder"] = jax.vmap(lambda t: error.remainder_at(t, p))(times)
    if "step_size" in with_code:
        probed["the step size"] = jax.vmap(problem.step_size.__call__)(times)
    if "theta1" in with_code and isinstance(problem.theta1, RandomStart):
        probed["theta1's sampler"] = jax.vmap(problem.theta1.sample)(keys, waves[:, :p])
    return {name: rows.reshape(len(rows), -1) for name, rows in probed.items()}


def _error_values(problem: Problem, times: Array, eps: Array, thetas: Array, keys: Array) -> Array:
    error = problem.error
    if isinstance(error, GainProcess):
        return jax.vmap(lambda t: jnp.stack([t * error.gain_at(t), error.scale_at(t)]))(times)
    if isinstance(error, Weights):
        row = jax.vmap(lambda t, share: error.weight(t, jnp.ceil(share * t)), (None, 0))
        return jax.vmap(row, (0, None))(times, np.array([1e-10, 0.1, 0.5, 0.9, 0.99, 1]))
    # A plain loop, as the state may change its type in the first step.
    state, signals = (
        error.reserve(error.init(0 * jnp.asarray(eps[0]), thetas[0], keys[0]), _POINTS),
        [],
    )
    for k in range(_POINTS):
        state, signal = error.step(state, times[k], jnp.asarray(eps[k]), thetas[k], keys[k])
        signals.append(jnp.asarray(signal))
    return jnp.stack(signals)
