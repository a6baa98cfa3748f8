"""A coverage study: the intervals that were asked for, as a statistic of one problem."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .core import inputs
from .core.arrays import (
    FLOAT64,
    Array,
    Number,
    cast,
    get_namespace,
    is_traced,
    use_precision,
)
from .core.functions import find_codes
from .engine.options import find_widest_dtype
from .model.coupling import LARGEST_RATE, Limit
from .model.data_problem import AnyProblem, DataProblem
from .model.errors import NoError
from .model.gains import GainProcess, check_tracking_gain
from .model.methods import SGD
from .model.parts import name_part
from .model.problem import Problem
from .model.schedules import StepSize
from .model.solution import find_solution
from .statistics.baselines import check_level
from .statistics.copies import Bootstrap, HulC, TStatistic
from .statistics.from_iterates import Batching, Known, Scaling
from .statistics.intervals import BuiltInInterval, Coverage, Interval, UsersInterval
from .statistics.joint import Joint
from .statistics.plug_in import Corrected, Factors, JointFactors, Sandwich, WeightFactors
from .statistics.statistic import Statistic
from .theory.float64 import in_float64
from .theory.hypotheses import Conclusion, HypothesisError
from .theory.limits import limit_covariance
from .theory.linear import as_linear_problem, get_coupling, is_coupled, linearise_at
from .theory.time_scales import derive_coupled_limit

_FROM_COPIES = {"bootstrap": Bootstrap, "t_statistic": TStatistic, "hulc": HulC}
_FROM_THE_PATH = "sandwich", "random_scaling", "batch_means", "effective", "corrected", "oracle"
INTERVALS = *_FROM_THE_PATH, *_FROM_COPIES
# An interval may be tried with any step. Σ_eff does not depend on which admissible one it is.
_ADMISSIBLE_ALPHA = 0.51
_LATE = 1e30  # a time at which a gain has settled to its limit


class Study(NamedTuple):
    """The user's options for intervals."""

    intervals: tuple[str, ...] = ()  # the names of all of them
    level: float = 0.95
    batch_size: int | None = None
    contrast: Array | None = None
    objects: tuple[Interval, ...] = ()  # those that a name alone does not give

    @classmethod
    def from_options(
        cls, intervals: Any, level: Any, batch_size: Any, contrast: Any = None
    ) -> "Study":
        """Check the options, as `simulate` takes them."""
        names, objects = _read_intervals(intervals)
        if batch_size is not None:
            batch_size = inputs.as_whole_number("batch_size", batch_size, 1, 2**30)
            if "batch_means" not in names:
                raise ValueError(
                    'batch_size is for the interval "batch_means"; ask for that, or for '
                    "minibatches, give the DataProblem a batch"
                )
        if is_traced(level):
            raise ValueError("level is traced, but its quantiles are not; pass it as a static one")
        if contrast is not None:
            if not names:
                raise ValueError("contrast is for intervals; ask for some, or leave it out")
            contrast = inputs.as_numbers("contrast", contrast, 1, 2)
            contrast = contrast.reshape(-1, contrast.shape[-1])  # A vector is one contrast.
        return cls(names, check_level(level), batch_size, contrast, objects)

    def statistics(self, problem: AnyProblem) -> tuple[Statistic, ...]:
        """Return one statistic, or none if no interval was asked for."""
        if not self.intervals or not isinstance(problem, AnyProblem):
            return ()
        if self.contrast is not None and self.contrast.shape[1] != problem.p:
            raise ValueError(
                f"contrast has shape {self.contrast.shape}, but θ has {problem.p} entries; "
                f"give it the shape (k, {problem.p})"
            )
        asked = self.intervals
        # A stored sweep lists the intervals' states in this order.
        chosen: list[BuiltInInterval] = []
        if "random_scaling" in asked:
            chosen.append(Scaling())
        if "batch_means" in asked:
            chosen.append(Batching(self.batch_size))
        chosen += _choose_plug_ins(problem, asked)
        if "oracle" in asked:
            chosen.append(_make_known(problem, self.contrast))
        objects = {x.name: x for x in self.objects}
        for name in sorted(set(asked).difference(_FROM_THE_PATH)):
            given = objects[name] if name in objects else _FROM_COPIES[name]()
            chosen.append(given if isinstance(given, BuiltInInterval) else UsersInterval(given))
        prepared = tuple(x._prepare(problem, self.level) for x in chosen)
        return (Coverage(prepared, asked, self.level, self.contrast),)


def _read_intervals(intervals: Any) -> tuple[tuple[str, ...], tuple[Interval, ...]]:
    """Return the names of the intervals, and the objects among them that differ from a default."""
    if intervals is None:
        return (), ()
    is_listed = np.iterable(intervals) and not isinstance(intervals, str)
    by_name: dict[str, Interval | None] = {}
    for given in intervals if is_listed else [intervals]:
        name, interval = _read_interval(given)
        if by_name.setdefault(name, interval) is not interval:
            raise ValueError(f"two intervals are named {name!r}; give one of them another name")
    return tuple(by_name), tuple(x for x in by_name.values() if x is not None)


def _read_interval(given: Any) -> tuple[str, Interval | None]:
    """Return an interval's name, and the object unless that name alone gives it."""
    if isinstance(given, str) and given in INTERVALS:
        return str(given), None
    if isinstance(given, type) and issubclass(given, Interval):
        raise ValueError(f"intervals has a class; give an instance, as {given.__name__}()")
    if not isinstance(given, Interval):
        known = ", ".join(INTERVALS)
        raise ValueError(
            f"intervals has {inputs.abridge(given)}; choose from {known}, or give an Interval"
        )
    name, kind = given.name, type(given).__name__
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"{kind} has the name {inputs.abridge(name)}; give it some text")
    if isinstance(given, BuiltInInterval) and any(find_codes(given)):
        raise ValueError(f"{kind} overrides a built-in interval; subclass Interval instead")
    if name in INTERVALS and type(given) is not _FROM_COPIES.get(name):
        raise ValueError(f"{kind} has the name of the built-in {name!r}; give it another")
    is_default = name in _FROM_COPIES and given == _FROM_COPIES[name]()
    return name, None if is_default else given


def _choose_plug_ins(problem: AnyProblem, asked: tuple) -> list[BuiltInInterval]:
    """Return the objects that give "sandwich", "effective" and "corrected".

    Where two of them give the same interval, the later one's counts.
    """
    independent = not isinstance(problem, DataProblem) or problem.rows.independent
    p, q = problem.p, _count_nuisances(problem)
    factors = None
    if "effective" in asked:
        factors = _find_weight_factors(problem) if q else WeightFactors()
    corrects = "corrected" in asked

    if q and (corrects or (factors is not None and not independent)):
        _check_tracking(problem)

    chosen: list[BuiltInInterval] = []
    # Otherwise the object that gives "effective" has the sums for "sandwich" too.
    if "sandwich" in asked and (factors is None or not independent or is_coupled(problem)):
        chosen.append(Sandwich(0))
    if is_coupled(problem):
        # θ and ν count as one parameter. Only a statistic's "corrected" can do without that.
        is_learned = isinstance(problem, DataProblem) and problem.model.learns_nuisance
        joint = _combine_plug_ins(p + q, 0, False, independent, factors, corrects and is_learned)
        chosen += [Joint(interval, q) for interval in joint]
        factors, corrects = None, corrects and not is_learned
    return chosen + _combine_plug_ins(p, q, _reads_theta(problem), independent, factors, corrects)


def _combine_plug_ins(
    p: int, q: int, reads_theta: bool, independent: bool, factors: Factors | None, corrects: bool
) -> list[BuiltInInterval]:
    """Return the objects that give "effective" if there are `factors`, and "corrected" if asked."""
    # On independent rows `Sandwich` gives "effective". On others it takes `Corrected`'s anchor.
    chosen: list[BuiltInInterval] = []
    if factors is not None and independent:
        chosen.append(Sandwich(q, factors))
        factors = None
    if corrects or factors is not None:
        chosen.append(Corrected(p, q, reads_theta, independent, factors))
    return chosen


def _count_nuisances(problem: AnyProblem) -> int:
    """Return q, or 0 if there is no nuisance or error."""
    if isinstance(problem, DataProblem):
        return problem.q if problem.has_nuisance else 0
    return 0 if type(problem.error) is NoError else problem.q


def _reads_theta(problem: AnyProblem) -> bool:
    return isinstance(problem, DataProblem) and problem.model.statistic_reads_theta


def _check_tracking(problem: AnyProblem) -> None:
    """Refuse an error whose signal does not track ε."""
    # The correcting step puts the mean of ε in the place of that signal.
    try:
        check_tracking_gain(problem.error)
    except ValueError as error:
        raise ValueError(f'the interval "corrected" does not apply: {error}') from None


def _find_weight_factors(problem: AnyProblem) -> Factors:
    """Return what "effective" needs to know of the gain."""
    subject = 'the interval "effective"'
    if isinstance(problem, DataProblem) and is_coupled(problem):
        # A path estimates the limit itself, but there must be one.
        limit = _find_coupled_limit(linearise_at(problem, find_solution(problem)), subject)
        # Under tracing a refusal is NaN, which the sum passes on.
        return JointFactors(_find_rate(problem) + 0 * limit.rate[0, 0], problem.p)
    with use_precision(find_widest_dtype()):
        limits = problem.error.weight_limits(_ADMISSIBLE_ALPHA)
        if limits is None:
            raise HypothesisError(
                f"{subject} needs the weight limits of {name_part(problem.error)}, which are not "
                'known; use "corrected", or a built-in gain'
            )
        both = Conclusion.from_hypotheses(
            subject, (limits.square, limits.mean), *limits.hypotheses
        ).conclude()
    square, mean = both if is_traced(both) else cast(both, FLOAT64)
    return WeightFactors(square, mean, _find_rate(problem))


def _find_rate(problem: AnyProblem) -> Number:
    """Return the limit of t · γ_t, up to `LARGEST_RATE`, or NaN if the error is no plain gain."""
    error = problem.error
    dtype = find_widest_dtype()
    if not _count_nuisances(problem):
        return 1.0
    if not isinstance(error, GainProcess) or not error.is_linear():
        return np.nan
    with use_precision(dtype):
        law = error.power_law()
        if law is not None:
            factor, exponent = law
            rate = get_namespace(law).where(exponent < 1, LARGEST_RATE, factor)
        else:
            late = jnp.asarray(_LATE, dtype)
            is_plain = error.scale_at(late) == error.scale_at(late / 2)
            rate = jnp.minimum(late * error.gain_at(late), LARGEST_RATE)
            rate = jnp.where(is_plain, rate, np.nan)
    return rate if is_traced(rate) else cast(np.asarray(rate), FLOAT64)


def _make_known(problem: AnyProblem, contrast: Array | None) -> Known:
    """Return "oracle", with the limit variances of √n · θ̄ or of its contrasts."""
    linear = as_linear_problem(problem)
    rows = np.eye(problem.p) if contrast is None else contrast

    def project(limit: Array) -> Array:
        return ((rows @ limit) * rows).sum(axis=1)

    if get_coupling(linear) is not None:
        limit = _find_coupled_limit(linear, 'the interval "oracle"')
        added = 2 * (rows @ limit.left)[:, :, None] * (rows @ limit.right.T)[:, None]
        return Known(project(limit.plain), added, limit.rate)
    step = StepSize(1.0, _ADMISSIBLE_ALPHA)
    plain = replace(linear, step_size=step, method=SGD(), project=None)
    with use_precision(find_widest_dtype()):
        limits = limit_covariance(plain), limit_covariance(plain, 0.0, np.zeros(plain.dimensions))
    whole, without = map(project, limits if is_traced(limits) else jax.device_get(limits))
    return Known(without, whole - without, _find_rate(problem))


def _find_coupled_limit(linear: Problem, subject: str) -> Limit:
    """Return the limit for a nuisance that is learned or reads θ, or refuse if there is none."""

    @in_float64
    def conclude() -> Limit:
        return derive_coupled_limit(cast(linear, FLOAT64), subject, _ADMISSIBLE_ALPHA).conclude()

    with use_precision(find_widest_dtype()):
        limit = conclude()
    return limit if is_traced(limit) else jax.device_get(limit)
