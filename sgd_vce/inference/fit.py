"""TODO"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, Protocol

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats
from threadpoolctl import ThreadpoolController

from ..core import inputs
from ..core.arrays import FLOAT64, Data, PyTree, VectorLike, on_host, precision
from ..core.jax_internals import under_transformation
from ..model.gains import GainProcess, check_tracking_gain
from ..model.plug_in import PlugInModel
from ..model.problem import StepSize, check_step_size
from ..statistics import baselines
from . import rows
from .estimate import (
    Options,
    Outcome,
    bias_of_average,
    check_bias,
    covariance_of_average,
    outcome_of,
)
from .one_pass import Descent
from .rows import FitError
from .source import examined

# SECTION: A fit as a table.


class Fitted(Protocol):
    """A `Fit`, of which a summary reads the public attributes alone."""

    def __getattribute__(self, name: str, /) -> Any: ...


class Text(str):
    """Shown as it is at a prompt or in a notebook, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def ratio(estimate: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return estimate / np.where(scale > 0, scale, np.nan)


def frame(fit: Fitted, level: float, p_values: np.ndarray) -> pd.DataFrame:
    (lower, upper), se = fit.conf_int(level).T, fit.standard_error
    columns = {
        "estimate": fit.estimate,
        "std err": se,
        "z": ratio(fit.estimate, se),
        "P>|z|": p_values,
    }
    columns |= {f"[{(1 - level) / 2:g}": lower, f"{(1 + level) / 2:g}]": upper}
    return pd.DataFrame(columns | {"nuisance share": fit.nuisance_share}, fit.names)


def text(fit: Fitted, level: float, tracks: bool) -> Text:
    numbers = fit.to_frame(level).iloc[:, : None if tracks else -1]
    # Enough digits to show a tenth of a standard error.
    digits = np.clip(np.nan_to_num(np.log10(abs(numbers["z"]).max() + 1)) + 3, 4, 15)
    precise = f".{int(digits)}g"
    forms = precise, ".3g", ".2f", ".3f", precise, precise, "z.0%"
    formatters = [f"{{:{form}}}".format for form in forms[: numbers.shape[1]]]
    header, *body = numbers.to_string(formatters=formatters, col_space=9).splitlines()
    rule = "─" * len(header)
    return Text(
        "\n".join([_title(fit, tracks), rule, header, rule, *body, rule, *_notes(fit, tracks)])
    )


def _title(fit: Fitted, tracks: bool) -> str:
    if fit.step_size is None or fit.error is None:
        return f"Offline estimate on {fit.rows:,} rows: the pilot needed them all, so no SGD ran"
    offset = float(fit.step_size.offset)
    gain, step = (
        f"{law[0]:.3g}·{time}^−{law[1]:.3g}" if (law := part.power_law()) else type(part).__name__
        for part, time in ((fit.error, "t"), (fit.step_size, f"(t{offset:+g})" if offset else "t"))
    )
    title = (
        f"One pass over {fit.rows:,} rows, with averaged SGD: burn-in {fit.burn_in:,}, step {step}"
    )
    return title + f", gain {gain}" * tracks


def _notes(fit: Fitted, tracks: bool) -> Iterator[str]:
    if tracks:
        yield "The nuisance share is the part of the variance due to estimating the nuisance."
    if (fit.nuisance_share < -0.005).any():
        yield "Where it is negative, the nuisance's noise cancels some of the gradient's."
    if fit.few_rows:
        listed = ", ".join(f"{name} (about {count:.0f})" for name, count in fit.few_rows.items())
        yield f"Few rows inform {listed}."
        yield "Those intervals and p-values are Student's, and fewer than 2 rows give none."


# SECTION: `fit`: one pass over the rows, and intervals that allow for the nuisance.

METHODS = "corrected", "finite_horizon", "sandwich", "random_scaling", "batch_means"
_FEW_ROWS, _TOO_FEW_ROWS = 16, 1.9
_thread_pools = cache(ThreadpoolController)


@contextmanager
def on_cpu_in_float64() -> Iterator[None]:
    """One path is sequential, so an accelerator is no help. Overflow is reported by its cause.

    BLAS gets one thread, as more would fight XLA's, and take ten times as long on a busy machine.
    """
    if under_transformation():
        raise ValueError("this reads data on the host; call it outside jit, vmap and grad")
    one_thread = _thread_pools().limit(limits=1, user_api="blas")
    # Nothing rounds a float64 product, and asking for the highest precision slows it eightfold.
    plain_products = jax.default_matmul_precision("default")
    with one_thread, on_host(), precision(FLOAT64), plain_products, np.errstate(all="ignore"):
        yield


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
        self._options, self._outcome = options, outcome
        run, estimate, _ = outcome
        self.names, self.rows, self.offline = list(run.source.names), run.t, run.descent is None
        self.estimate = self.average = estimate.point.theta
        self.step_size = self.error = None
        self.burn_in = run.t
        if run.descent is not None:
            self.step_size, self.error, self.burn_in = run.descent.schedule
            self.average = run.pilot.point.theta + run.descent.carry.scaling.mean.value
        self.covariance = _covariance(estimate.sandwich(estimate.noise.total) / run.t)
        tracked, known = self.covariance.diagonal(), estimate.deviations(estimate.noise.S) ** 2
        tracks = run.source.model.statistic is not None
        self.nuisance_share = tracks * (tracked - known / run.t) / np.where(tracked > 0, tracked, 1)

        effective = estimate.informing.rows()
        few = effective < _FEW_ROWS
        self.few_rows = {self.names[j]: float(effective[j]) for j in np.flatnonzero(few)}
        self.standard_error = np.where(effective < _TOO_FEW_ROWS, np.nan, np.sqrt(tracked))
        self._freedom = np.where(few, estimate.informing.freedom(), np.inf)
        if run.pilot.sample.tau is not None:
            # A quantile's standard error rests on a density, which is noisy even with many rows.
            self._freedom = 1 + estimate.informing.freedom() / 2
        self._scale = self.standard_error / np.sqrt(1 - few * estimate.informing.fitted)

    @property
    def nuisance(self) -> PyTree:
        """The mean of the statistic over all the rows."""
        run, estimate, _ = self._outcome
        with on_cpu_in_float64():
            nu = jax.device_put(estimate.point.nu)
            return jax.device_get(run.source.model.nuisance(nu, run.source.row))

    @property
    def bias(self) -> np.ndarray:
        """Of `average`, from the bend of the gradient."""
        return self._bias[0]

    @cached_property
    def average_covariance(self) -> np.ndarray:
        """Of `average − bias`, at this horizon and with this gain. It costs O(rows)."""
        if self.offline:
            return self.covariance
        (run, estimate, _), schedule = self._outcome, self._descent().schedule
        H, basis = (estimate.H + estimate.H.T) / 2, estimate.point.basis
        with on_cpu_in_float64():
            exact = covariance_of_average(H, estimate.noise.joint, schedule, run.pilot.n, run.t)
        return _covariance(basis @ exact @ basis.T + self._bias[1])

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
            raise ValueError(f"method is {inputs.brief(method)}; give one of {', '.join(METHODS)}")
        run, estimate, _ = self._outcome
        if method == "corrected" or (method == "finite_horizon" and self.offline):
            quantile = stats.t.ppf((1 + baselines.checked_level(level)) / 2, self._freedom)
            return baselines.interval(self.estimate, quantile * self._scale)
        if method == "sandwich":
            n = self.rows if self.offline else self._descent().batches.n
            sandwich = _covariance(estimate.sandwich(estimate.noise.S) / n)
            return baselines.normal_interval(self.average, sandwich, level)
        descent = self._descent()
        if method == "finite_horizon":
            check_bias(run, estimate, self.bias)
            centre = self.average - self.bias
            return baselines.normal_interval(centre, self.average_covariance, level)
        if method == "random_scaling":
            return run.pilot.point.theta[:, None] + descent.carry.scaling.conf_int(level)
        means = descent.batches.means()
        squares = len(means) * means.var(axis=0)
        return baselines.student_interval(self.average, squares, len(means), level)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """Tabulate the estimates, with their standard errors and intervals.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            A DataFrame with a row for each coefficient.
        """
        p_values = 2 * stats.t.sf(abs(ratio(self.estimate, self._scale)), self._freedom)
        return frame(self, level, p_values)

    def summary(self, level: float = 0.95) -> str:
        """Describe the fit in words and numbers.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            A table of the estimates and their intervals, with notes on their limits.
        """
        return text(self, level, self._outcome.run.source.model.statistic is not None)

    def update(self, data: Data) -> "Fit":
        """Continue the fit with more rows.

        Args:
            data: the new rows, in the form that `fit` was given.

        Returns:
            A new `Fit` of all the rows so far. This one is unchanged.

        Raises:
            FitError: as `fit` does, and if a chunk repeats an earlier one.
        """
        source, options = self._outcome.run.source, self._options
        with on_cpu_in_float64():
            source.check_unchanged()
            chunks = rows.chunks_of(data)
            return Fit(options, outcome_of(source, options, data, chunks, self._outcome))

    def __repr__(self) -> str:
        return str(self.summary())

    def _descent(self) -> Descent:
        run = self._outcome.run
        if run.descent is None:
            raise FitError(
                "the pilot took all the rows, so there is no path of SGD; use the default interval"
            )
        with on_cpu_in_float64():
            run.descent.check_stable(run.pilot, run.t)
        return run.descent

    @cached_property
    def _bias(self) -> tuple[np.ndarray, np.ndarray]:
        if self.offline:
            return 0 * self.estimate, 0 * self.covariance
        self._descent()
        with on_cpu_in_float64():
            return bias_of_average(*self._outcome[:2])


def _covariance(matrix: np.ndarray) -> np.ndarray:
    """Rounding can leave a variance of 0 just below it."""
    return (matrix + matrix.T) / 2 - np.diag(np.minimum(matrix.diagonal(), 0))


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
) -> Fit:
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
    burn_in = inputs.whole_number("burn_in", burn_in, 0, inputs.MAX_STEPS)
    seed = inputs.whole_number("seed", seed, 0, 2**64 - 1)
    progress = None if progress is None else inputs.flag("progress", progress)
    order_seed = seed if inputs.flag("shuffle", shuffle) else None
    options = Options(step_size, error, burn_in, order_seed, progress)
    with on_cpu_in_float64():
        source, chunks = examined(model, data, theta1)
        return Fit(options, outcome_of(source, options, data, chunks, None))
