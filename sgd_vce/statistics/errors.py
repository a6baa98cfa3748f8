"""The errors of the last iterate and of the average, and the size of b. Every run has them."""

import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array, PyTree, by_row, namespace
from ..core.undefined import undefined_where
from .moments import Estimate, Joint
from .statistic import Ensemble, Observation, Result, Statistic

_ROUNDING_SHARE = 0.02  # of the sum of the iterates


class Errors(Statistic):
    @property
    def results(self) -> dict[str, Result]:
        return {
            "mse_last": Result("MSE of the last iterate"),
            "mse_average": Result("MSE of the average"),
            "bias_average": Result("bias of the average", ("i",)),
            "scaled_cov": Result("n × covariance of the average", ("i", "j")),
            "mse_error": Result("mean square of the error"),
            "error_sum_cov": Result("covariance of the error's sum / t", ("i", "j")),
        }

    def measure(self, online: None, path: Observation) -> PyTree:
        """Like quantities are stacked, as each array costs a kernel and a transfer."""
        squares = (jnp.stack([path.deviation, path.mean_deviation, path.b]) ** 2).sum(1)
        sums = jnp.stack([path.mean_deviation, path.error_sum])
        return jnp.append(squares, path.peak), Joint(sums)

    def estimate(self, moments: PyTree, sample: Ensemble) -> dict[str, Estimate]:
        squares, means = (each.estimate_mean(sample.paths) for each in moments)
        covariances = moments[1].estimate_covariance(sample.paths)
        known = (sample.averaged > 0) & ~_swamped(squares.value, sample)

        def part(
            stacked: Estimate, k: int, factor: Array = None, defined: Array = None
        ) -> Estimate:
            def finish(rows: Array) -> Array:
                if factor is not None:
                    rows = rows * by_row(factor.astype(rows.dtype), rows)
                return rows if defined is None else undefined_where(~by_row(defined, rows), rows)

            return Estimate(finish(stacked.value[:, k]), finish(stacked.se[:, k]))

        if sample.truth_variance is not None:
            squares, means = _about_an_estimate(squares, means, sample.truth_variance)
        return {
            "mse_last": part(squares, 0),
            "mse_average": part(squares, 1, defined=known),
            "bias_average": part(means, 0, defined=known),
            "scaled_cov": part(covariances, 0, sample.averaged, known),
            "mse_error": part(squares, 2),
            "error_sum_cov": part(covariances, 1, 1 / sample.t),
        }


def _about_an_estimate(squares: Estimate, means: Estimate, variance: Array) -> tuple:
    """Count an error δ of θ* in the standard errors. A mean square gains ‖δ‖² − 2 δ·bias."""
    xp, spread = namespace((squares, variance)), variance**0.5
    gained = (3**0.5 * variance + 2 * abs(means.value[:, 0]) * spread).sum(axis=1)
    of_squares = xp.hypot(squares.se, xp.outer(gained, np.array([1, 1, 0, 0], gained.dtype)))
    of_means = xp.hypot(means.se, xp.stack([spread, 0 * spread], axis=1))
    return squares._replace(se=of_squares), means._replace(se=of_means)


def _swamped(squares: Array, sample: Ensemble) -> Array:
    """Whether the sum of the iterates has cancelled down to the rounding of their peak."""
    (last, average, _, peak), count = squares.T, np.maximum(sample.averaged, 1)
    total = average + last / count.astype(last.dtype) ** 2
    rounding = peak * (np.finfo(sample.dtype).eps / count).astype(last.dtype) ** 2
    return (rounding > _ROUNDING_SHARE**2 * total) & (average > 0)
