"""The engine's iteration as optax transformations, over pytrees of parameters.

They are for a training loop that the user writes, and `fit` does not use them.
"""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from ..core import inputs
from ..core.arrays import Array, PyTree, cast
from ..core.sums import Sum
from ..model.gains import GainProcess, check_gain
from ..model.problem import StepSize, check_step_size

_State = TypeVar("_State")


class StepState(NamedTuple):
    t: Array


class RoundingState(NamedTuple):
    lost: PyTree  # the part of the updates so far that rounding has kept out of the parameters


class AverageState(NamedTuple):
    t: Array
    # The two parts of a `Sum`, each shaped like the parameters, as optax and Flax expect.
    mean: PyTree
    lost: PyTree


class NuisanceState(NamedTuple):
    t: Array
    tracked: list[Sum]  # the gain's state, for each leaf of the statistic
    nuisance: PyTree


def scale_by_step_size(step_size: StepSize) -> optax.GradientTransformation:
    """An optax transformation that multiplies update t by −η_t, counting from t = 1.

    Args:
        step_size: a `StepSize`.

    Returns:
        The transformation.

    Raises:
        ValueError: if `step_size` is not a `StepSize`.
    """
    check_step_size(step_size)

    def update(updates: PyTree, state: StepState, params: PyTree = None) -> tuple:
        def scale(gradient: Array) -> Array:
            gradient = jnp.asarray(gradient)
            dtype = _widen(gradient).dtype
            eta = cast(step_size, dtype)(state.t.astype(dtype))
            return (-eta * gradient.astype(dtype)).astype(gradient.dtype)

        return jax.tree.map(scale, updates), StepState(optax.safe_increment(state.t))

    return optax.GradientTransformation(lambda params: StepState(_make_clock()), update)


def carry_rounding() -> optax.GradientTransformation:
    """An optax transformation that carries each update's rounding error into the next update.

    Without it, a float32 parameter stops moving once its steps fall below half of its last digit.

    Returns:
        The transformation. Its `update` needs the parameters.
    """

    def init(params: PyTree) -> RoundingState:
        return RoundingState(jax.tree.map(lambda x: jnp.zeros_like(_widen(x)), params))

    def update(updates: PyTree, state: RoundingState, params: PyTree = None) -> tuple:
        wanted = jax.tree.map(lambda u, lost: u.astype(lost.dtype) + lost, updates, state.lost)
        taken = jax.tree.map(_round_update, _require_params(params, "carry_rounding"), wanted)
        taken = jax.tree.map(lambda new, old: new.astype(old.dtype), taken, updates)
        lost = jax.tree.map(lambda want, took: want - took.astype(want.dtype), wanted, taken)
        return taken, RoundingState(lost)

    return optax.GradientTransformation(init, update)


def polyak_average(burn_in: int = 0) -> optax.GradientTransformation:
    """An optax transformation that averages the parameters. Put it last in a chain.

    Args:
        burn_in: the average is over t > burn_in, where θ_1 is what `init` was given.

    Returns:
        The transformation. Its `update` needs the parameters, and leaves the updates unchanged.
        Read the average with `averaged_params`.

    Raises:
        ValueError: if `burn_in` is not a whole number of at least 0.
    """
    burn_in = inputs.as_whole_number("burn_in", burn_in, 0, inputs.MAX_STEPS - 1)

    def init(params: PyTree) -> AverageState:
        # A copy, as a step may donate both the parameters and the state.
        means = jax.tree.map(lambda x: _widen(x).copy(), params)
        return AverageState(_make_clock(), means, jax.tree.map(jnp.zeros_like, means))

    def update(updates: PyTree, state: AverageState, params: PyTree = None) -> tuple:
        t = optax.safe_increment(state.t)
        skipped = jnp.uint32(burn_in)
        # It stays at 1 through the burn-in, where the mean starts afresh from each θ_t.
        count = jnp.maximum(t, skipped + 1) - skipped

        def add_to_mean(x: Array, value: Array, lost: Array) -> tuple:
            x = _widen(x)
            mean = Sum(value, lost)
            mean = mean.add(mean.distance_to(x) / count.astype(x.dtype))
            return jnp.where(count == 1, x, mean.value), jnp.where(count == 1, 0, mean.lost)

        new_params = optax.apply_updates(_require_params(params, "polyak_average"), updates)
        pairs = jax.tree.map(add_to_mean, new_params, state.mean, state.lost)
        pair = jax.tree.structure((0, 0))
        mean, lost = jax.tree.transpose(jax.tree.structure(new_params), pair, pairs)
        return updates, AverageState(t, mean, lost)

    return optax.GradientTransformation(init, update)


def track_nuisance(error: GainProcess, first: PyTree) -> optax.GradientTransformationExtraArgs:
    """An optax transformation that tracks a nuisance with a gain.

    Args:
        error: the gain. Its loading and remainder are not applied, so put them in your gradient.
        first: the first row's statistic, as any pytree of arrays.

    Returns:
        The transformation. Its `update` needs each row's `statistic=`, and leaves the updates
        unchanged. Read the nuisance with `tracked_nuisance`.

    Raises:
        ValueError: if `error` is not a gain.
    """
    check_gain(error)
    structure: Any = jax.tree.structure(first)

    def take_in(t: Array, statistic: PyTree, tracked: list[Sum]) -> NuisanceState:
        """Return the state once row t's statistic has moved the nuisance."""

        def step(x: Array, z: Sum) -> tuple[Sum, Array]:
            dtype = z.value.dtype
            if jnp.shape(x) != z.value.shape:
                raise ValueError(
                    f"statistic has shape {jnp.shape(x)}, but first has {z.value.shape}; "
                    "make them agree"
                )
            time, eps = jnp.asarray(t, dtype), jnp.asarray(x, dtype)
            return cast(error, dtype).step(z, time, eps, None, None)

        leaves = structure.flatten_up_to(statistic)
        pairs = [step(x, z) for x, z in zip(leaves, tracked, strict=True)]
        nuisance = structure.unflatten(nu for _, nu in pairs)
        return NuisanceState(t, [z for z, _ in pairs], nuisance)

    def init(params: PyTree) -> NuisanceState:
        zeros = (jnp.zeros_like(_widen(x)) for x in jax.tree.leaves(first))
        before = [cast(error, x.dtype).init(x, None, None) for x in zeros]
        return take_in(_make_clock(), first, before)

    def update(updates: PyTree, state: NuisanceState, params: PyTree = None, **extra: Any) -> tuple:
        if "statistic" not in extra:
            raise ValueError("track_nuisance needs the row's statistic; pass update statistic=")
        return updates, take_in(optax.safe_increment(state.t), extra["statistic"], state.tracked)

    return optax.GradientTransformationExtraArgs(init, update)


def averaged_sgd(step_size: StepSize, burn_in: int = 0) -> optax.GradientTransformationExtraArgs:
    """Averaged SGD for optax: `scale_by_step_size`, `carry_rounding` and `polyak_average`.

    Args:
        step_size: a `StepSize`.
        burn_in: the average is over burn_in < t ≤ T.

    Returns:
        The chain of the three. Its `update` needs the parameters.

    Raises:
        ValueError: if `step_size` is not a `StepSize`, or `burn_in` is negative.

    Examples:
        >>> optimiser, theta = vce.averaged_sgd(vce.StepSize(0.5, 0.6)), jnp.ones(1)
        >>> gradient = theta  # of θ² / 2
        >>> updates, state = optimiser.update(gradient, optimiser.init(theta), theta)
        >>> vce.averaged_params(state).tolist()  # the mean of θ_1 = 1 and θ_2 = 0.5
        [0.75]
    """
    return optax.chain(scale_by_step_size(step_size), carry_rounding(), polyak_average(burn_in))


def averaged_params(state: PyTree) -> PyTree:
    """Read the averaged parameters from an optimiser's state.

    Args:
        state: of an optimiser that includes `polyak_average`.

    Returns:
        θ̄_t, with the structure of the parameters. During the burn-in it is θ_t.

    Raises:
        ValueError: unless the state holds exactly one `polyak_average`.
    """
    return _find_state(AverageState, state, "polyak_average").mean


def tracked_nuisance(state: PyTree) -> PyTree:
    """Read the nuisance from an optimiser's state, for the next gradient.

    Args:
        state: of an optimiser that includes `track_nuisance`.

    Returns:
        ν_t, with the structure of the statistic.

    Raises:
        ValueError: unless the state holds exactly one `track_nuisance`.
    """
    return _find_state(NuisanceState, state, "track_nuisance").nuisance


def _find_state(kind: type[_State], state: PyTree, transformation: str) -> _State:
    """Return the one state of this kind within an optimiser's state."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    matches = [node for node in nodes if isinstance(node, kind)]
    if len(matches) != 1:
        raise ValueError(
            f"state holds {len(matches)} of {transformation}; give a state that holds one"
        )
    return matches[0]


def _require_params(params: PyTree, transformation: str) -> PyTree:
    if params is None:
        raise ValueError(
            f"{transformation} needs the parameters; call update(updates, state, params)"
        )
    return params


def _round_update(parameter: Array, update: Array) -> Array:
    """Return the update nearest to this one that the parameter's precision can take."""
    info = jnp.finfo(jnp.result_type(parameter))
    parameter = _widen(parameter)
    target = parameter + update
    # XLA may drop a cast there and back, and `reduce_precision` flushes subnormals to 0.
    normal = jax.lax.reduce_precision(target, info.nexp, info.nmant)
    subnormal = target.astype(info.dtype).astype(parameter.dtype)
    return jnp.where(jnp.abs(target) < float(info.tiny), subnormal, normal) - parameter


def _widen(x: Array) -> Array:
    """Return x in at least float32."""
    if jnp.iscomplexobj(x):
        raise ValueError("a leaf is complex; give its real and imaginary parts as two leaves")
    # Naming the dtype ends a weak type, so that a state keeps its type through a scan.
    return jnp.asarray(x, jnp.float64 if jnp.result_type(x) == jnp.float64 else jnp.float32)


def _make_clock() -> Array:
    """Return t = 1 as an integer, since float32 stops counting at 2²⁴."""
    return jnp.ones((), jnp.uint32)
