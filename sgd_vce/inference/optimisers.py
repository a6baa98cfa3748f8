"""The engine's iteration as optax transformations, over pytrees of parameters."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from ..core import inputs
from ..core.arrays import Array, PyTree, cast
from ..core.sums import Sum
from ..model.gains import GainProcess, check_gain
from ..model.problem import StepSize, check_step_size

Kind = TypeVar("Kind")
_PAIR = jax.tree.structure(Sum(0, 0))


class StepState(NamedTuple):
    t: Array


class RoundingState(NamedTuple):
    lost: PyTree


class AverageState(NamedTuple):
    t: Array
    # The two parts of a `Sum`, each shaped like the parameters, as optax and Flax expect.
    mean: PyTree
    lost: PyTree


class NuisanceState(NamedTuple):
    t: Array
    tracked: list[Sum]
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
        def scaled(gradient: Array) -> Array:
            dtype = _widened(gradient).dtype
            eta = cast(step_size, dtype)(state.t.astype(dtype))
            return (-eta * gradient.astype(dtype)).astype(gradient.dtype)

        return jax.tree.map(scaled, jax.tree.map(jnp.asarray, updates)), StepState(_next(state.t))

    return optax.GradientTransformation(lambda params: StepState(_first_time()), update)


def carry_rounding() -> optax.GradientTransformation:
    """An optax transformation that carries each update's rounding error into the next update.

    Without it, a float32 parameter stops moving once its steps fall below half of its last digit.

    Returns:
        The transformation. Its `update` needs the parameters.
    """

    def init(params: PyTree) -> RoundingState:
        return RoundingState(jax.tree.map(lambda x: jnp.zeros_like(_widened(x)), params))

    def update(updates: PyTree, state: RoundingState, params: PyTree = None) -> tuple:
        def representable(x: Array, wanted: Array) -> Array:
            info, x = jnp.finfo(jnp.result_type(x)), _widened(x)
            # XLA may drop a cast there and back, and `reduce_precision` flushes subnormals to 0.
            normal = jax.lax.reduce_precision(x + wanted, info.nexp, info.nmant)
            subnormal = (x + wanted).astype(info.dtype).astype(x.dtype)
            return jnp.where(abs(x + wanted) < float(info.tiny), subnormal, normal) - x

        wanted = jax.tree.map(lambda u, lost: u.astype(lost.dtype) + lost, updates, state.lost)
        taken = jax.tree.map(representable, _required(params, "carry_rounding"), wanted)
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
    burn_in = inputs.whole_number("burn_in", burn_in, 0, inputs.MAX_STEPS - 1)

    def init(params: PyTree) -> AverageState:
        # A copy, as a step may donate both the parameters and the state.
        means = jax.tree.map(lambda x: _widened(x).copy(), params)
        return AverageState(_first_time(), means, jax.tree.map(jnp.zeros_like, means))

    def update(updates: PyTree, state: AverageState, params: PyTree = None) -> tuple:
        t, skipped = _next(state.t), jnp.uint32(burn_in)
        count = jnp.maximum(t, skipped + 1) - skipped

        def averaged(x: Array, value: Array, lost: Array) -> Sum:
            x, mean = _widened(x), Sum(value, lost)
            moved = mean.add(mean.distance_to(x) / count.astype(x.dtype))
            return jax.tree.map(lambda a, b: jnp.where(count == 1, a, b), Sum.of(x), moved)

        following = optax.apply_updates(_required(params, "polyak_average"), updates)
        sums = jax.tree.map(averaged, following, state.mean, state.lost)
        mean, lost = jax.tree.transpose(jax.tree.structure(following), _PAIR, sums)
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
        def step(x: Array, z: Sum) -> tuple[Sum, Array]:
            dtype = z.value.dtype
            if jnp.shape(x) != z.value.shape:
                raise ValueError(
                    f"statistic has shape {jnp.shape(x)}, but first has {z.value.shape}; "
                    "make them agree"
                )
            return cast(error, dtype).step(z, t.astype(dtype), jnp.asarray(x, dtype), None, None)

        given = structure.flatten_up_to(statistic)
        stepped = [step(x, z) for x, z in zip(given, tracked, strict=True)]
        return NuisanceState(
            t, [z for z, _ in stepped], structure.unflatten(nu for _, nu in stepped)
        )

    def init(params: PyTree) -> NuisanceState:
        zeros = (jnp.zeros_like(_widened(x)) for x in jax.tree.leaves(first))
        before = [cast(error, x.dtype).init(x, None, None) for x in zeros]
        return take_in(_first_time(), first, before)

    def update(updates: PyTree, state: NuisanceState, params: PyTree = None, **extra: Any) -> tuple:
        if "statistic" not in extra:
            raise ValueError("track_nuisance needs the row's statistic; pass update statistic=")
        return updates, take_in(_next(state.t), extra["statistic"], state.tracked)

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
    return _only(AverageState, state, "polyak_average").mean


def tracked_nuisance(state: PyTree) -> PyTree:
    """Read the nuisance from an optimiser's state, for the next gradient.

    Args:
        state: of an optimiser that includes `track_nuisance`.

    Returns:
        ν_t, with the structure of the statistic.

    Raises:
        ValueError: unless the state holds exactly one `track_nuisance`.
    """
    return _only(NuisanceState, state, "track_nuisance").nuisance


def _only(kind: type[Kind], state: PyTree, maker: str) -> Kind:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    found = [node for node in nodes if isinstance(node, kind)]
    if len(found) != 1:
        raise ValueError(f"state holds {len(found)} of {maker}; give a state that holds one")
    return found[0]


def _required(params: PyTree, user: str) -> PyTree:
    if params is None:
        raise ValueError(f"{user} needs the parameters; call update(updates, state, params)")
    return params


def _widened(x: Array) -> Array:
    """At least float32, and not weakly typed, so that a state keeps its type through a scan."""
    if jnp.iscomplexobj(x):
        raise ValueError("a leaf is complex; give its real and imaginary parts as two leaves")
    return jnp.asarray(x, jnp.float64 if jnp.result_type(x) == jnp.float64 else jnp.float32)


def _first_time() -> Array:
    """An integer, as float32 stops counting at 2²⁴."""
    return jnp.ones((), jnp.uint32)


_next = optax.safe_increment
