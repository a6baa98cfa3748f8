"""A coverage study: the intervals that were asked for, as a statistic of one problem."""

from dataclasses import replace
from typing import Any, NamedTuple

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
from .engine.options import find_widest_dtype
from .model.data_problem import AnyProblem, DataProblem
from .model.errors import NoError
from .model.gains import GainProcess, check_tracking_gain
from .model.methods import SGD
from .model.parts import name_part
from .model.schedules import StepSize
from .statistics.baselines import check_level, normal_quantile, random_scaling_quantile
from .statistics.intervals import Batching, Coverage, Estimator, Known, Scaling
from .statistics.plug_in import Corrected, Sandwich, WeightFactors
from .statistics.statistic import Statistic
from .theory.hypotheses import Conclusion, HypothesisError
from .theory.limits import limit_covariance
from .theory.linear import as_linear_problem

INTERVALS = "sandwich", "random_scaling", "batch_means", "effective", "corrected", "oracle"
# An interval may be tried with any step. Σ_eff does not depend on which admissible one it is.
_ADMISSIBLE_ALPHA = 0.51
_LATE = 1e30  # a time at which a gain has settled to its limit
_LARGEST_RATE = 1e9  # stands for infinity


class Study(NamedTuple):
    """The user's options for intervals."""

    intervals: tuple[str, ...] = ()
    level: float = 0.95
    batch_size: int | None = None

    @classmethod
    def from_options(cls, intervals: Any, level: Any, batch_size: Any) -> "Study":
        """Check the options, as `simulate` takes them."""
        if intervals is None:
            intervals = ()
        is_listed = np.iterable(intervals) and not isinstance(intervals, str)
        names = list(intervals) if is_listed else [intervals]
        for name in names:
            if not isinstance(name, str) or name not in INTERVALS:
                known = ", ".join(INTERVALS)
                raise ValueError(f"intervals has {inputs.abridge(name)}; choose from {known}")
        if batch_size is not None:
            batch_size = inputs.as_whole_number("batch_size", batch_size, 1, 2**30)
            if "batch_means" not in names:
                raise ValueError(
                    'batch_size is for the interval "batch_means"; ask for that, or for '
                    "minibatches, give the DataProblem a batch"
                )
        if is_traced(level):
            raise ValueError("level is traced, but its quantiles are not; pass it as a static one")
        return cls(tuple(dict.fromkeys(map(str, names))), check_level(level), batch_size)

    def statistics(self, problem: AnyProblem) -> tuple[Statistic, ...]:
        """Return one statistic, or none if no interval was asked for."""
        if not self.intervals or not isinstance(problem, AnyProblem):
            return ()
        asked = self.intervals
        z = normal_quantile(self.level)
        estimators: list[Estimator] = []
        if "random_scaling" in asked:
            estimators.append(Scaling(random_scaling_quantile(self.level)))
        if "batch_means" in asked:
            estimators.append(Batching.from_level(self.level, self.batch_size))
        estimators += _choose_plug_ins(problem, asked, z)
        if "oracle" in asked:
            estimators.append(Known(*_limit_variances(problem), _find_rate(problem), z))
        return (Coverage(tuple(estimators), self.level, z, self.intervals),)


def _choose_plug_ins(problem: AnyProblem, asked: tuple, z: float) -> list[Estimator]:
    """Return the estimators of "sandwich", "effective" and "corrected".

    Where two of them give the same interval, the later one's counts.
    """
    independent = not isinstance(problem, DataProblem) or problem.rows.independent
    q = _count_nuisances(problem)
    factors = None
    if "effective" in asked:
        factors = _find_weight_factors(problem) if q else WeightFactors()

    # On independent rows `Sandwich` gives "effective". On others it takes `Corrected`'s anchor.
    chosen: list[Estimator] = []
    if factors is not None and independent:
        chosen.append(Sandwich(z, q, factors))
        factors = None
    elif "sandwich" in asked:
        chosen.append(Sandwich(z, 0))
    if "corrected" in asked or factors is not None:
        if q:
            _check_tracking(problem)
        chosen.append(Corrected(z, problem.p, q, _reads_theta(problem), independent, factors))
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


def _find_weight_factors(problem: AnyProblem) -> WeightFactors:
    """Return what "effective" needs to know of the gain."""
    subject = 'the interval "effective"'
    if _reads_theta(problem):
        raise HypothesisError(f"{subject} needs a statistic that does not read theta")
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
    """Return the limit of t · γ_t, up to `_LARGEST_RATE`, or NaN if the error is no plain gain."""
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
            rate = get_namespace(law).where(exponent < 1, _LARGEST_RATE, factor)
        else:
            late = jnp.asarray(_LATE, dtype)
            is_plain = error.scale_at(late) == error.scale_at(late / 2)
            rate = jnp.minimum(late * error.gain_at(late), _LARGEST_RATE)
            rate = jnp.where(is_plain, rate, np.nan)
    return rate if is_traced(rate) else cast(np.asarray(rate), FLOAT64)


def _limit_variances(problem: AnyProblem) -> tuple[Array, Array]:
    """Return the limit variances of √n · θ̄ with no error, and what the error adds to them."""
    step = StepSize(1.0, _ADMISSIBLE_ALPHA)
    plain = replace(as_linear_problem(problem), step_size=step, method=SGD(), project=None)
    with use_precision(find_widest_dtype()):
        limits = limit_covariance(plain), limit_covariance(plain, 0.0, np.zeros(plain.dimensions))
    whole, without = (jnp.diag(x) if is_traced(x) else np.diag(np.asarray(x)) for x in limits)
    return without, whole - without
