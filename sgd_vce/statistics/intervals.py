"""The protocol of a confidence interval, and the statistic that measures coverage and length.

The built-in intervals are in `from_iterates`, `plug_in` and `copies`.
"""

import dataclasses
import inspect
from abc import abstractmethod
from functools import partial
from statistics import NormalDist
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import Array, PyTree, Scalar, Vector, cast, get_namespace, matvec
from ..core.derivatives import mask_where, spoil_slope
from ..core.functions import FixedFloat, Overridable
from ..model.data_problem import AnyProblem
from .baselines import normal_quantile
from .moments import Estimate
from .statistic import (
    Ensemble,
    Move,
    Observation,
    Online,
    Result,
    Segment,
    Statistic,
    Step,
    Time,
    find_next_end,
    updates_plainly,
)


class Interval(Overridable):
    """The base class of online confidence intervals, whose coverage and length a run measures.

    Subclass it, give it a `name`, and write `bounds`. Add `init` and `update` if it carries a value
    along the path. Each method is for one path. Pass an instance in `intervals=`.

    With `contrast=C`, it gets Cθ wherever it would get θ, so that p below becomes C's row count.

    Examples:
        >>> class Fixed(vce.Interval):
        ...     name = "fixed"
        ...
        ...     def bounds(self, state, path, level):
        ...         radius = 2 / jnp.sqrt(path.averaged)
        ...         return path.average - radius, path.average + radius
        >>> parts = vce.Quadratic(1.0), vce.GaussianNoise(), vce.RunningMean()
        >>> problem = vce.Problem(*parts, vce.StepSize(1.0, 0.6), theta1=0.0)
        >>> run = vce.simulate(problem, jax.random.key(0), 100, 256, intervals=Fixed())
        >>> print(f"{run.length['fixed'][0]:.1f}")
        0.4
    """

    name = ""

    _pinned_methods: ClassVar = "init", "update", "bounds"

    def __init_subclass__(cls, **options: Any) -> None:
        # `name: str = "mine"` would make the text a leaf, which JAX cannot trace.
        default = vars(cls).get("name", dataclasses.MISSING)
        is_field = inspect.get_annotations(cls).get("name") in (str, "str")
        if is_field and not isinstance(default, dataclasses.Field):
            cls.name = eqx.field(default=default, static=True)
        super().__init_subclass__(**options)

    def init(self, theta: Vector) -> PyTree:
        """Make the value that is carried along a path. It is made again when the burn-in ends.

        Args:
            theta: θ_1, of shape (p,).

        Returns:
            Any pytree of numbers. By default None.
        """
        return None

    def update(self, state: PyTree, step: Step) -> PyTree:
        """Take in one iterate. So at a save time, the state has seen just the averaged ones.

        Args:
            state: from `init`, or from the previous step.
            step: the path at time t.

        Returns:
            The new state, with the same structure and shapes.
        """
        return state

    @abstractmethod
    def bounds(self, state: PyTree, path: Observation, level: float) -> tuple[Vector, Vector]:
        """Compute this path's interval at a save time.

        Args:
            state: what the interval carries along this path.
            path: the path at that time. Its `average` is θ̄.
            level: the confidence level, as a Python float.

        Returns:
            The lower and the upper ends for θ*, each of shape (p,). Both are finite, or else the
            results are NaN at that time.
        """


class Span(NamedTuple):
    """An interval for each coordinate of θ − θ*. It is finite even where it is not `defined`."""

    centre: Array
    radius: Array
    defined: Array

    @classmethod
    def from_ends(cls, lower: Array, upper: Array, defined: Array) -> "Span":
        return cls((lower + upper) / 2, (upper - lower) / 2, defined)


class BuiltInInterval(Online, Interval):
    """An interval in the form that a run calls.

    It sees more of a step, in `track`, and works about θ*, where it keeps all its digits. Two
    intervals that share their sums are one object, whose `spans` has both.
    """

    # If not, it is given Cθ in the place of θ.
    _applies_contrast: ClassVar[bool] = False

    def _prepare(self, problem: AnyProblem, level: float) -> "BuiltInInterval":
        """Return the interval for this problem and level, or refuse them."""
        return self

    @abstractmethod
    def spans(
        self, state: PyTree, path: Observation, level: float, contrast: Array | None
    ) -> dict[str, Span]:
        """Return the intervals at a save time, by name."""

    def bounds(self, state: PyTree, path: Observation, level: float) -> tuple[Vector, Vector]:
        centre, radius, defined = self.spans(state, path, level, None)[self.name]
        centre = jnp.where(defined, path.minimizer + centre, jnp.nan)
        return centre - radius, centre + radius


class UsersInterval(BuiltInInterval):
    """A user's interval in that form. It carries the pair of the user's state and θ_1."""

    given: Interval

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.given.name

    def init(self, theta: Vector) -> tuple:
        state = cast(jax.tree.map(jnp.asarray, self.given.init(theta)), theta.dtype)
        return state, theta

    def track(self, online: tuple, move: Move) -> tuple:
        return self.update(online, move.step)

    def update(self, online: tuple, step: Step) -> tuple:
        state, start = online
        new_state = self.given.update(state, step)
        old, new = (jax.tree.map(jnp.shape, x) for x in (state, new_state))
        if new != old:
            raise ValueError(
                f'the update of "{self.name}" returns the shapes {new}, but its init gives {old}'
            )
        return cast(jax.tree.map(jnp.asarray, new_state), step.t.dtype), start

    def fold(self, online: tuple, segment: Segment) -> tuple:
        _, start = online
        return jax.tree.map(partial(jnp.where, segment.averaged > 0), online, self.init(start))

    def spans(
        self, online: tuple, path: Observation, level: float, contrast: Array | None
    ) -> dict[str, Span]:
        subject = f'the bounds of "{self.name}"'
        output = self.given.bounds(online[0], path, FixedFloat(level))
        ends = inputs.as_result(subject, output, path.t.dtype)
        if ends.shape != (2, len(path.minimizer)):
            raise ValueError(
                f"{subject} have shape {ends.shape}; return the lower ends and the upper ones, "
                f"each of shape {path.minimizer.shape}"
            )
        lower, upper = ends
        defined = (lower <= upper) & (path.averaged > 0)
        lower, upper = jnp.where(defined[None], ends - path.minimizer[None], 0)
        return {self.name: Span.from_ends(lower, upper, defined)}


class Coverage(Statistic):
    """How often each interval covers θ*, and how long it is. Each is a dict, by the interval."""

    intervals: tuple[BuiltInInterval, ...]
    names: tuple[str, ...] = eqx.field(static=True)
    level: float = eqx.field(static=True)
    contrast: Array | None = None

    @property
    def results(self) -> dict[str, Result]:
        dims = "interval", "i" if self.contrast is None else "contrast"
        return {
            "coverage": Result("coverage", dims),
            "length": Result("length of the interval", dims),
        }

    @property
    def labels(self) -> dict[str, tuple]:
        if self.contrast is None:
            return {"interval": self.names}
        return {"interval": self.names, "contrast": tuple(range(self.contrast.shape[-2]))}

    def init(self, theta: Vector) -> tuple:
        return tuple(x.init(self._show(x, theta)) for x in self.intervals)

    def track(self, online: tuple, move: Move) -> tuple:
        pairs = zip(self.intervals, online, strict=True)
        return tuple(x.track(state, self._show(x, move)) for x, state in pairs)

    def fold(self, online: tuple, segment: Segment) -> tuple:
        pairs = zip(self.intervals, online, strict=True)
        return tuple(x.fold(state, self._show(x, segment)) for x, state in pairs)

    def next_end(self, t: Time, burn_in: Time) -> Array | None:
        return find_next_end(self.intervals, t, burn_in)

    def count_words(self) -> int:
        return max(x.count_words() for x in self.intervals)

    def measure(self, online: tuple, path: Observation) -> Array:
        """Return whether each interval covers θ*, its length, and whether it is undefined."""
        spans: dict[str, Span] = {}
        for x, state in zip(self.intervals, online, strict=True):
            spans |= x.spans(state, self._show(x, path), self.level, self.contrast)
        return jnp.stack([_measure_span(spans[name]) for name in self.names], axis=1)

    def _show(self, interval: BuiltInInterval, seen: Any) -> Any:
        """Return what the interval is to see of a vector, a move, a segment or an observation."""
        if self.contrast is None or interval._applies_contrast:
            return seen
        return _apply_contrast(self.contrast, seen)

    def _list_users(self) -> list[UsersInterval]:
        return [x for x in self.intervals if isinstance(x, UsersInterval)]

    def sums_plainly(self, p: int, q: int, dtype: np.dtype) -> bool:
        size = p if self.contrast is None else len(self.contrast)
        return any(updates_plainly(x.given, size, q, dtype) for x in self._list_users())

    def rehearse(self, t: Scalar, theta: Vector, eps: Vector) -> None:
        for x in self._list_users():
            state = x.init(self._show(x, theta))
            for _ in range(2):  # The first step may change the state's type.
                state = x.update(state, self._show(x, Step(t, theta, theta, eps, theta)))
            path = Observation(t, t, theta, theta, theta, t, theta, theta)
            x.spans(state, self._show(x, path), self.level, None)

    def estimate(self, moments: PyTree, sample: Ensemble) -> dict[str, Estimate]:
        means, errors = moments.estimate_mean(sample.paths)
        xp = get_namespace(means)
        coverage, length, undefined = means.swapaxes(0, 1)
        coverage_se, length_se, _ = errors.swapaxes(0, 1)
        if sample.truth_variance is not None:
            coverage_se = xp.hypot(coverage_se, self._estimate_loss(sample.truth_variance, length))

        def split_by_name(rows: Array) -> dict[str, Array]:
            # If any path has no interval, the others' mean would be one over the survivors.
            rows = mask_where((undefined > 0) | xp.isnan(length), rows)
            return {name: rows[:, k] for k, name in enumerate(self.names)}

        return {
            "coverage": Estimate(split_by_name(coverage), split_by_name(coverage_se)),
            "length": Estimate(split_by_name(length), split_by_name(length_se)),
        }

    def _estimate_loss(self, variance: Array, length: Array) -> Array:
        """Return about the coverage that an error of θ* with this variance can take away."""
        xp = get_namespace((self.contrast, variance, length))
        if self.contrast is not None:  # At worst, the coordinates' errors add up.
            variance = (variance**0.5 @ xp.abs(self.contrast).T) ** 2
        z = normal_quantile(self.level)
        share = variance[:, None] / xp.maximum((length / (2 * z)) ** 2, 1e-30)
        return xp.minimum(2 * z * NormalDist().pdf(z) * share, 1)


# The fields that hold θ or its deviation, or that lead to them.
_CONTRASTED: dict[type, tuple[str, ...]] = {
    Step: ("theta",),
    Move: ("step", "deviation"),
    Segment: ("deviation_sum",),
    Observation: ("minimizer", "deviation", "mean_deviation"),
}


def _apply_contrast(contrast: Array, seen: Any) -> Any:
    """Return `seen` with Cθ in the place of θ."""
    if type(seen) not in _CONTRASTED:
        return matvec(contrast, seen)
    fields = _CONTRASTED[type(seen)]
    return seen._replace(**{x: _apply_contrast(contrast, getattr(seen, x)) for x in fields})


def _measure_span(span: Span) -> Array:
    centre, radius, defined = span
    distance = jnp.abs(centre)
    # This is 1 or 0. It changes only by a jump, so the paths give no derivative of its mean.
    covers = spoil_slope((distance <= radius).astype(radius.dtype), radius - distance)
    return jnp.stack([covers, 2 * radius, jnp.full(radius.shape, ~defined)])
