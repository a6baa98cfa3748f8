"""`fit`, which makes one pass over the rows, and `Fit`, whose intervals allow for the nuisance.

These are the two ends of the flow: source → pilot → one pass → estimate → Fit. `fit` checks its
options and opens the source, and `estimate.compute_outcome` runs the stages between. `Fit` turns
that outcome into standard errors, intervals and a table.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats
from threadpoolctl import ThreadpoolController

from ..core import inputs
from ..core.arrays import FLOAT64, Array, Data, PyTree, VectorLike, on_host, use_precision
from ..core.jax_internals import is_call_traced
from ..model.gains import GainProcess, check_tracking_gain
from ..model.plug_in import PlugInModel
from ..model.problem import StepSize, check_step_size
from ..statistics import baselines
from .estimate import (
    Options,
    Outcome,
    check_bias,
    compute_outcome,
    covariance_of_average,
    estimate_bias,
)
from .one_pass import Descent
from .rows import FitError, iterate_chunks
from .source import make_source
from .whitening import symmetrise

METHODS = "corrected", "finite_horizon", "sandwich", "random_scaling", "batch_means"
# Below these effective rows, a coefficient's interval is Student's, and then NaN.
_FEW_ROWS = 16
_TOO_FEW_ROWS = 1.9

_get_thread_pools = cache(ThreadpoolController)  # Finding them takes time.


def fit(
    model: PlugInModel,
    data: Data,
    theta1: VectorLike | Mapping[str, float] | pd.Series | None = None,
    *,
    step_size: StepSize | None = None,
    error: GainProcess | None = None,
    burn_in: int = 0,
    shuffle: bool = True,
    seed: int = 0,
    progress: bool | None = None,
) -> "Fit":
    """Estimates and intervals from one pass over the rows, with averaged SGD and its nuisance.

    Args:
        model: a `PlugInModel`.
        data: an array, a table (pandas, polars or Arrow) or a dict of columns, a tuple such as (X,
            y), or an iterator of such chunks.
        theta1: where the pilot's search starts. A dict or a Series also names the coefficients.
        step_size: for coordinates in which the Hessian is I. By default the pilot chooses.
        error: the gain that tracks the nuisance. By default the pilot chooses.
        burn_in: how many rows to leave out of the average, if more than the pilot's.
        shuffle: whether to shuffle data in memory. An iterator is read in its own order.
        seed: the seed of the shuffle.
        progress: show a bar. By default it shows after a second, on a terminal or in a notebook.

    Returns:
        A `Fit`. The step, the gain and the burn-in change its `average`, but not its `estimate`.

    Raises:
        FitError: if no interval would be valid, as with collinear columns or a sorted stream.
        ValueError: if the input is malformed.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(2000, 2))
        >>> y = X @ [1.0, -2.0] + rng.normal(size=2000)
        >>> result = vce.fit(vce.LeastSquares(), (X, y))
        >>> result.estimate.round(1).tolist()
        [1.0, -2.0]
        >>> result.conf_int(0.95).shape
        (2, 2)
    """
    if step_size is not None:
        check_step_size(step_size)
    if error is not None:
        check_tracking_gain(error)
    burn_in = inputs.as_whole_number("burn_in", burn_in, 0, inputs.MAX_STEPS)
    seed = inputs.as_whole_number("seed", seed, 0, 2**64 - 1)
    if progress is not None:
        progress = inputs.as_flag("progress", progress)
    order_seed = seed if inputs.as_flag("shuffle", shuffle) else None
    options = Options(step_size, error, burn_in, order_seed, progress)
    with on_cpu_in_float64():
        source, chunks = make_source(model, data, theta1)
        return Fit(options, compute_outcome(source, options, data, chunks))


class Fit:
    """The result of `fit`. Its arrays are NumPy float64.

    Attributes:
        names: the names of the p coefficients.
        estimate: the estimate of θ*, of shape (p,).
        covariance: its covariance, of shape (p, p), which allows for the nuisance.
        standard_error: of shape (p,). It is NaN for a coefficient that too few rows inform.
        rows: how many rows were read.
        few_rows: the coefficients that few rows inform, and the effective number of those rows.
        offline: whether the pilot took all the rows. Then no SGD ran, `average` is `estimate`, and
            `step_size` and `error` are None.
        average: the plain averaged iterate, of shape (p,).
        bias: the bias of `average` that comes from the gradient's curvature, of shape (p,).
        average_covariance: the covariance of `average − bias` at this horizon, of shape (p, p). It
            takes O(rows) time to compute.
        nuisance: the mean of the model's statistic over all the rows.
        nuisance_share: the share of each variance that is due to estimating ν*, of shape (p,).
        step_size: the step size that SGD used.
        error: the gain that tracked the nuisance.
        burn_in: how many rows `average` leaves out.
    """

    def __init__(self, options: Options, outcome: Outcome) -> None:
        self._options = options
        self._outcome = outcome
        run, estimate = outcome.run, outcome.estimate
        self._has_nuisance = run.source.model.statistic is not None
        self.names = list(run.source.names)
        self.rows = run.t
        self.offline = run.descent is None
        self.estimate = self.average = estimate.point.theta
        self.step_size = self.error = None
        self.burn_in = run.t
        if run.descent is not None:
            settings = run.descent.settings
            self.step_size = settings.step_size
            self.error = settings.error
            self.burn_in = settings.burn_in
            self.average = run.pilot.point.theta + run.descent.position.scaling.mean.value

        self.covariance = _as_covariance(estimate.sandwich(estimate.noise.total) / run.t)
        variances = self.covariance.diagonal()
        self.nuisance_share = np.zeros(len(variances))
        if self._has_nuisance:
            with_known_nu = estimate.deviations(estimate.noise.S) ** 2 / run.t
            self.nuisance_share = (variances - with_known_nu) / np.where(
                variances > 0, variances, 1
            )

        counts = estimate.counts
        effective = counts.effective
        few = effective < _FEW_ROWS
        self.few_rows = {self.names[j]: float(effective[j]) for j in np.flatnonzero(few)}
        self.standard_error = np.where(effective < _TOO_FEW_ROWS, np.nan, np.sqrt(variances))
        # The default interval is Student's with this freedom and this scale. Where few rows inform
        # a coefficient, it is widened for the part of their noise that the fit has absorbed.
        self._scale = self.standard_error / np.sqrt(1 - few * counts.leverage)
        self._freedom = np.where(few, counts.freedom, np.inf)
        if run.pilot.sample.tau is not None:
            # A quantile's standard error rests on a density, which is noisy even with many rows.
            self._freedom = 1 + counts.freedom / 2

    @property
    def nuisance(self) -> PyTree:
        """The mean of the statistic over all the rows."""
        source = self._outcome.run.source
        with on_cpu_in_float64():
            nu = jax.device_put(self._outcome.estimate.point.nu)
            return jax.device_get(source.model.nuisance(nu, source.row))

    @property
    def bias(self) -> np.ndarray:
        """The bias of `average`, from the bend of the gradient."""
        return self._bias_and_covariance[0]

    @cached_property
    def average_covariance(self) -> np.ndarray:
        """The covariance of `average − bias`, at this horizon and this gain. It costs O(rows)."""
        if self.offline:
            return self.covariance
        estimate = self._outcome.estimate
        settings = self._get_stable_descent().settings
        pilot_rows = self._outcome.run.pilot.n
        with on_cpu_in_float64():
            whitened = covariance_of_average(
                symmetrise(estimate.H), estimate.noise.joint, settings, pilot_rows, self.rows
            )
        basis = estimate.point.basis
        _, bias_covariance = self._bias_and_covariance
        return _as_covariance(basis @ whitened @ basis.T + bias_covariance)

    def conf_int(self, level: float = 0.95, method: str = "corrected") -> Float[np.ndarray, "p 2"]:
        """Confidence intervals for the coefficients.

        Args:
            level: between 0 and 1.
            method: "corrected" lies around `estimate`, and "finite_horizon" around
                `average − bias`. "sandwich", "random_scaling" and "batch_means" ignore the
                nuisance, and lie around `average`.

        Returns:
            The lower and upper ends, of shape (p, 2). With the default method they are NaN where
            `standard_error` is.

        Raises:
            FitError: if the method needs the path of SGD, and SGD did not run or was unstable.
            ValueError: if `level` or `method` is not valid.
        """
        if method not in METHODS:
            raise ValueError(
                f"method is {inputs.abridge(method)}; give one of {', '.join(METHODS)}"
            )
        return np.asarray(self._compute_interval(level, method))

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """Tabulate the estimates, with their standard errors and intervals.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            A DataFrame with a row for each coefficient.
        """
        p_values = 2 * stats.t.sf(abs(_standardise(self.estimate, self._scale)), self._freedom)
        lower, upper = self.conf_int(level).T
        columns = {
            "estimate": self.estimate,
            "std err": self.standard_error,
            "z": _standardise(self.estimate, self.standard_error),
            "P>|z|": p_values,
            f"[{(1 - level) / 2:g}": lower,
            f"{(1 + level) / 2:g}]": upper,
            "nuisance share": self.nuisance_share,
        }
        return pd.DataFrame(columns, self.names)

    def summary(self, level: float = 0.95) -> str:
        """Describe the fit in words and numbers.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            A table of the estimates and their intervals, with notes on their limits.
        """
        frame = self.to_frame(level)
        if not self._has_nuisance:
            frame = frame.drop(columns="nuisance share")
        # Enough digits to show a tenth of a standard error.
        digits = np.clip(np.nan_to_num(np.log10(abs(frame["z"]).max() + 1)) + 3, 4, 15)
        precise = f".{int(digits)}g"
        forms = precise, ".3g", ".2f", ".3f", precise, precise, "z.0%"
        formatters = [f"{{:{form}}}".format for form in forms[: frame.shape[1]]]
        header, *body = frame.to_string(formatters=formatters, col_space=9).splitlines()
        rule = "─" * len(header)
        lines = self._write_title(), rule, header, rule, *body, rule, *self._write_notes()
        return _Text("\n".join(lines))

    def update(self, data: Data) -> "Fit":
        """Continue the fit with more rows.

        Args:
            data: the new rows, in the form that `fit` was given.

        Returns:
            A new `Fit` of all the rows so far. This one is unchanged.

        Raises:
            FitError: as `fit` does, and if a chunk repeats an earlier one.
        """
        source = self._outcome.run.source
        with on_cpu_in_float64():
            source.check_unchanged()
            chunks = iterate_chunks(data)
            outcome = compute_outcome(source, self._options, data, chunks, self._outcome)
            return Fit(self._options, outcome)

    def __repr__(self) -> str:
        return str(self.summary())

    def _compute_interval(self, level: float, method: str) -> Array:
        run, estimate = self._outcome.run, self._outcome.estimate
        if method == "corrected" or (method == "finite_horizon" and self.offline):
            quantile = stats.t.ppf((1 + baselines.check_level(level)) / 2, self._freedom)
            return baselines.interval(self.estimate, quantile * self._scale)
        if method == "sandwich":
            n = self.rows if self.offline else self._get_stable_descent().batches.n
            sandwich = _as_covariance(estimate.sandwich(estimate.noise.S) / n)
            return baselines.normal_interval(self.average, sandwich, level)
        descent = self._get_stable_descent()
        if method == "finite_horizon":
            check_bias(run, descent, estimate, self.bias)
            centre = self.average - self.bias
            return baselines.normal_interval(centre, self.average_covariance, level)
        if method == "random_scaling":
            return run.pilot.point.theta[:, None] + descent.position.scaling.conf_int(level)
        means = descent.batches.means
        squares = len(means) * means.var(axis=0)
        return baselines.student_interval(self.average, squares, len(means), level)

    def _get_stable_descent(self) -> Descent:
        """Return the path of SGD, and raise if there is none or it diverged."""
        run = self._outcome.run
        if run.descent is None:
            raise FitError(
                "the pilot took all the rows, so there is no path of SGD; use the default interval"
            )
        with on_cpu_in_float64():
            run.descent.check_stable(run.pilot, run.t)
        return run.descent

    @cached_property
    def _bias_and_covariance(self) -> tuple[np.ndarray, np.ndarray]:
        if self.offline:
            return 0 * self.estimate, 0 * self.covariance
        descent = self._get_stable_descent()
        with on_cpu_in_float64():
            return estimate_bias(self._outcome.run, descent, self._outcome.estimate)

    def _write_title(self) -> str:
        if self.step_size is None or self.error is None:
            return (
                f"Offline estimate on {self.rows:,} rows: the pilot needed them all, so no SGD ran"
            )
        offset = float(self.step_size.offset)
        step = _describe_schedule(self.step_size, f"(t{offset:+g})" if offset else "t")
        gain = f", gain {_describe_schedule(self.error, 't')}" if self._has_nuisance else ""
        return (
            f"One pass over {self.rows:,} rows, with averaged SGD: burn-in {self.burn_in:,}, "
            f"step {step}{gain}"
        )

    def _write_notes(self) -> Iterator[str]:
        if self._has_nuisance:
            yield "The nuisance share is the part of the variance due to estimating the nuisance."
        if (self.nuisance_share < -0.005).any():  # A share nearer to 0 prints as 0%.
            yield "Where it is negative, the nuisance's noise cancels some of the gradient's."
        if self.few_rows:
            listed = ", ".join(f"{name} (about {n:.0f})" for name, n in self.few_rows.items())
            yield f"Few rows inform {listed}."
            yield "Those intervals and p-values are Student's, and fewer than 2 rows give none."


@contextmanager
def on_cpu_in_float64() -> Iterator[None]:
    """Set up JAX, BLAS and NumPy for fitting. One path is sequential, so no accelerator helps."""
    if is_call_traced():
        raise ValueError("this reads data on the host; call it outside jit, vmap and grad")
    # More BLAS threads would fight XLA's, and take ten times as long on a busy machine.
    one_thread = _get_thread_pools().limit(limits=1, user_api="blas")
    # Nothing rounds a float64 product, and asking for the highest precision slows it eightfold.
    plain_products = jax.default_matmul_precision("default")
    # NumPy's warnings are off, as an overflow is reported by its cause.
    with one_thread, on_host(), use_precision(FLOAT64), plain_products, np.errstate(all="ignore"):
        yield


class _Text(str):
    """Text that shows as it is at a prompt or in a notebook, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _as_covariance(matrix: np.ndarray) -> np.ndarray:
    """Return the matrix made symmetric, and with no variance that rounding has left below 0."""
    return symmetrise(matrix) - np.diag(np.minimum(matrix.diagonal(), 0))


def _standardise(estimate: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the estimate over its scale, or NaN where that is 0."""
    return estimate / np.where(scale > 0, scale, np.nan)


def _describe_schedule(schedule: StepSize | GainProcess, time: str) -> str:
    """Return a power law as a formula in `time`, and any other schedule by its class's name."""
    law = schedule.power_law()
    if law is None:
        return type(schedule).__name__
    scale, exponent = law
    return f"{scale:.3g}·{time}^−{exponent:.3g}"
