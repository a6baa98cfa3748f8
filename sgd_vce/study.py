"""A coverage study: the intervals that were asked for, as a statistic of one problem."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .core import inputs
from .core.arrays import FLOAT64, Array, cast, default_dtype, is_traced, namespace, precision
from .core.jax_internals import under_transformation
from .model.data_problem import AnyProblem, DataProblem
from .model.errors import NoError
from .model.gains import GainProcess, check_tracking_gain
from .model.methods import SGD
from .model.parts import named
from .model.schedules import StepSize
from .statistics.baselines import checked_level, normal_quantile, random_scaling_quantile
from .statistics.intervals import Batching, Coverage, Estimator, Known, Scaling
from .statistics.plug_in import Corrected, Sandwich, WeightFactors
from .statistics.statistic import Statistic
from .theory.hypotheses import Conclusion, HypothesisError
from .theory.limits import limit_covariance
from .theory.linear import linearised

INTERVALS = "sandwich", "random_scaling", "batch_means", "effective", "corrected", "oracle"
# An interval may be tried with any step. Σ_eff does not depend on which admissible one it is.
_ADMISSIBLE_ALPHA = 0.51
_LATE, _LARGEST_RATE = 1e30, 1e9


class Study(NamedTuple):
    intervals: tuple[str, ...] = ()
    level: float = 0.95
    batch_size: int | None = None

    @classmethod
    def of(cls, intervals: Any, level: Any, batch_size: Any) -> "Study":
        listed = np.iterable(intervals) and not isinstance(intervals, str)
        names = list(intervals) if listed else [] if intervals is None else [intervals]
        for name in names:
            if not isinstance(name, str) or name not in INTERVALS:
                known = ", ".join(INTERVALS)
                raise ValueError(f"intervals has {inputs.brief(name)}; choose from {known}")
        if batch_size is not None:
            batch_size = inputs.whole_number("batch_size", batch_size, 1, 2**30)
            if "batch_means" not in names:
                raise ValueError(
                    'batch_size is for the interval "batch_means"; ask for that, or for '
                    "minibatches, give the DataProblem a batch"
                )
        if is_traced(level):
            raise ValueError("level is traced, but its quantiles are not; pass it as a static one")
        return cls(tuple(dict.fromkeys(map(str, names))), checked_level(level), batch_size)

    def statistics(self, problem: AnyProblem) -> tuple[Statistic, ...]:
        """One statistic, or none if no interval was asked for."""
        if not self.intervals or not isinstance(problem, AnyProblem):
            return ()
        asked, z = set(self.intervals), normal_quantile(self.level)
        estimators: list[Estimator] = []
        if "random_scaling" in asked:
            estimators.append(Scaling(random_scaling_quantile(self.level)))
        if "batch_means" in asked:
            estimators.append(Batching.of(self.level, self.batch_size))
        estimators += _choose_plug_ins(problem, asked, z)
        if "oracle" in asked:
            estimators.append(Known(*_limit_variances(problem), _find_rate(problem), z))
        return (Coverage(tuple(estimators), self.level, z, self.intervals),)


def _choose_plug_ins(problem: AnyProblem, asked: set[str], z: float) -> list[Estimator]:
    """The estimators of "sandwich", "effective" and "corrected". A later one's result counts."""
    independent = not isinstance(problem, DataProblem) or problem.rows.independent
    q, factors = _size_of_nuisance(problem), None
    if "effective" in asked:
        factors = (
            WeightFactors(*_weight_limits(problem), _find_rate(problem)) if q else WeightFactors()
        )
    chosen: list[Estimator] = []
    if factors is not None and independent:
        chosen.append(Sandwich(z, q, factors))
        factors = None
    elif "sandwich" in asked:
        chosen.append(Sandwich(z, 0))
    if "corrected" in asked or factors is not None:
        sizes = problem.p, _size_of_tracked(problem)
        chosen.append(Corrected(z, *sizes, _reads_theta(problem), independent, factors))
    return chosen


def _size_of_nuisance(problem: AnyProblem) -> int:
    if isinstance(problem, DataProblem):
        return problem.q * problem.has_nuisance
    return 0 if type(problem.error) is NoError else problem.q


def _reads_theta(problem: AnyProblem) -> bool:
    return isinstance(problem, DataProblem) and problem.model.statistic_reads_theta


def _size_of_tracked(problem: AnyProblem) -> int:
    """The correcting step puts the mean of ε in the place of a signal that tracks it."""
    try:
        if size := _size_of_nuisance(problem):
            check_tracking_gain(problem.error)
    except ValueError as error:
        raise ValueError(f'the interval "corrected" does not apply: {error}') from None
    return size


def _weight_limits(problem: AnyProblem) -> tuple[Array, Array]:
    subject = 'the interval "effective"'
    if _reads_theta(problem):
        raise HypothesisError(f"{subject} needs a statistic that does not read theta")
    with precision(default_dtype() if under_transformation() else FLOAT64):
        if (limits := problem.error.weight_limits(_ADMISSIBLE_ALPHA)) is None:
            raise HypothesisError(
                f"{subject} needs the weight limits of {named(problem.error)}, which are not "
                'known; use "corrected", or a built-in gain'
            )
        both = Conclusion.of(subject, (limits.square, limits.mean), *limits.hypotheses).concluded()
    return both if is_traced(both) else cast(both, FLOAT64)


def _find_rate(problem: AnyProblem) -> Array:
    """The limit of t · γ_t, up to `_LARGEST_RATE`. It is NaN if the error is not a plain gain."""
    error, dtype = problem.error, default_dtype() if under_transformation() else FLOAT64
    if not _size_of_nuisance(problem):
        return 1.0
    if not isinstance(error, GainProcess) or not error.is_linear():
        return np.nan
    with precision(dtype):
        law = error.power_law()
        if law is not None:
            rate = namespace(law).where(law[1] < 1, _LARGEST_RATE, law[0])
        else:
            late = jnp.asarray(_LATE, dtype)
            is_plain = error.scale_at(late) == error.scale_at(late / 2)
            rate = jnp.where(
                is_plain, jnp.minimum(late * error.gain_at(late), _LARGEST_RATE), np.nan
            )
    return rate if is_traced(rate) else cast(np.asarray(rate), FLOAT64)


def _limit_variances(problem: AnyProblem) -> tuple[Array, Array]:
    """The variances of √n · θ̄ in the limit with no error, and what the error adds to them."""
    step = StepSize(1.0, _ADMISSIBLE_ALPHA)
    plain = replace(linearised(problem), step_size=step, method=SGD(), project=None)
    with precision(default_dtype() if under_transformation() else FLOAT64):
        limits = limit_covariance(plain), limit_covariance(plain, 0.0, np.zeros(plain.dimensions))
    whole, without = (jnp.diag(x) if is_traced(x) else np.diag(np.asarray(x)) for x in limits)
    return without, whole - without
