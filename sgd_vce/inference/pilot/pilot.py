"""The first rows, solved exactly. They set the start, preconditioner, step and gain."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from ...core.arrays import PyTree
from ...model.covariance import cholesky
from ...model.gains import PowerGain
from ...model.problem import StepSize
from ..data import rows
from ..data.order import Order
from ..data.source import FitError, Source
from .newton import resolution, solve
from .sample import Point, Sample

_SMALLEST, _LARGEST, _LOOK_AHEAD = 2**8, 2**20, 2**15
_D, _ALPHA, _RHO = 0.3, 0.55, 0.6
# How far the gradient may stray from its tangent within two standard errors.
_BEND, _JUMP = 0.5, 0.25


class Pilot(NamedTuple):
    """Its matrices are whitened, so that H = I. Some look ahead, for rare rows that it lacks."""

    sample: Sample
    point: Point
    M: np.ndarray
    joint: np.ndarray  # Cov(ξ, ε)
    joint_ahead: np.ndarray
    kurtosis: float  # the largest eigenvalue of E JᵀJ, for a row's Hessian J, here or ahead
    skew_squares: np.ndarray

    @property
    def n(self) -> int:
        return self.sample.n

    def step_size(self) -> StepSize:
        """η · kurtosis must stay well below 2, or the second moments would grow."""
        noise = loaded(self.joint_ahead, self.M)
        D = _D / self._bias_excess(slice(len(self.M)), _D * apart(noise), _ALPHA, tolerated=1)
        # A row's Hessian times θ's error is noise too. Keep it to a tenth of the rest.
        D = min(D, (32 * self.n) ** _ALPHA / (5 * self.kurtosis * _cancellation(noise)))
        least, most = 2 * self.n ** (_ALPHA - 1), self.n**_ALPHA / (4 * self.kurtosis)
        return StepSize(min(max(D, least), most), _ALPHA)

    def gain(self) -> PowerGain:
        part = slice(len(self.M), None)
        a = 1 / self._bias_excess(part, self.joint_ahead[part, part], _RHO, tolerated=0.25)
        return PowerGain(max(a, self.n ** (_RHO - 1)), _RHO)

    def _bias_excess(
        self, part: slice, noise: np.ndarray, exponent: float, tolerated: float
    ) -> float:
        """A step or a gain t^−exponent gives its part of (θ, ν) about half that times its noise.

        This is the bias that follows, over the tolerated number of standard errors, or else 1.
        """
        basis, t, factor = self.point.basis, 32 * self.n, 0 * self.joint
        factor[part, part] = cholesky(noise * t**-exponent / 2)
        bias = abs(basis @ self.sample.remainder(self.point, factor).mean)
        variances = np.diag(basis @ total(loaded(self.joint_ahead, self.M)) @ basis.T)
        se = np.sqrt(abs(variances) / t) + abs(basis) @ resolution(self.point)
        return max(np.nan_to_num(bias / se / tolerated, nan=np.inf).max(), 1)


def loaded(joint: np.ndarray, M: np.ndarray) -> np.ndarray:
    """Cov(ξ, Mε), from Cov(ξ, ε)."""
    loading = np.block([[np.eye(len(M)), 0 * M], [np.zeros((len(M), len(M))), M]])
    return loading @ joint @ loading.T


def total(noise: np.ndarray) -> np.ndarray:
    """Cov(ξ + Mε), from Cov(ξ, Mε)."""
    return noise.reshape(2, len(noise) // 2, 2, -1).sum(axis=(0, 2))


def apart(noise: np.ndarray) -> np.ndarray:
    """Cov(ξ) + Cov(Mε): the iterates feel both, even where they cancel in the average."""
    return np.einsum("aiaj->ij", noise.reshape(2, len(noise) // 2, 2, -1))


def _cancellation(noise: np.ndarray) -> float:
    """How much more noise the iterates feel than their average does."""
    return (apart(noise).trace() + 1e-300) / (abs(total(noise).trace()) + 1e-300)


def find_pilot(source: Source, pieces: Iterator[PyTree]) -> tuple[Pilot, Order, Iterator[PyTree]]:
    """The fewest rows that suffice, by doubling; their order's tally; and the other rows."""
    held: list[PyTree] = []
    count, size, failure = 0, _SMALLEST, None
    while size <= _LARGEST:
        wanted = max(2 * size, _LOOK_AHEAD)
        while count < wanted and (piece := next(pieces, None)) is not None:
            held.append(piece)
            count += rows.length(piece)
        held = [rows.joined(*held)]
        if count < 2 * size:
            break
        first, ahead = rows.sliced(held[0], 0, size), rows.sliced(held[0], 0, wanted)
        try:
            pilot = _examined(source, first, ahead)
        except FitError as error:
            size, failure = 2 * size, error
        else:
            return pilot, Order.of(first), chain([rows.sliced(held[0], size)], pieces)
    if failure is None:
        raise FitError(f"too few rows: data has {count}, and an interval needs {2 * _SMALLEST}")
    Order.of(held[0]).check(source.layout)
    raise FitError(
        f"{failure}. That is with a pilot of the first {size // 2} of {count} rows read; "
        "more rows may help, if they come in random order"
    )


def _examined(source: Source, first: PyTree, ahead: PyTree) -> Pilot:
    p = len(source.theta1)
    sample = Sample(source.model, [first], p)
    point = solve(sample, source)
    (H, M), (squares, skew_squares) = sample.jacobians(point), sample.hessian_squares(point)
    kurtosis = _checked_kurtosis(squares, sample.n, 16, point, source.names)

    seen = Sample(source.model, [ahead], p).noise_and_leverage(point)
    if not np.isfinite(seen.products).all():
        raise FitError("the gradient or the statistic is not finite on some rows; check the model")
    squares = seen.covariance[-p:, -p:] + np.outer(seen.mean[-p:], seen.mean[-p:])
    joints = sample.noise(point).covariance, seen.covariance[:-p, :-p]
    # Where ξ and Mε mostly cancel, a row's leverage times the iterate's error is the main noise.
    needed = 16 if _cancellation(loaded(joints[1], M)) > 16 else 4
    kurtosis = max(kurtosis, _checked_kurtosis(squares, sample.n, needed, point, source.names))
    pilot = Pilot(sample, point, M, *joints, kurtosis, skew_squares)
    _check_nearly_linear(pilot, H, source.names)
    return pilot


def _checked_kurtosis(
    squares: np.ndarray, n: int, needed: int, point: Point, names: list[str]
) -> float:
    """n / kurtosis rows inform the direction that has the fewest."""
    kurtoses, axes = np.linalg.eigh(squares)
    if n < needed * kurtoses[-1]:
        reach = abs(point.basis @ axes[:, -1]) / np.linalg.norm(point.basis, axis=1)
        raise FitError(
            f"too few rows carry the information on {names[reach.argmax()]}; look for outliers, "
            "a heavy tail, a rare category, or labels that are separated by a column"
        )
    return kurtoses[-1]


def _check_nearly_linear(pilot: Pilot, H: np.ndarray, names: list[str]) -> None:
    """Move each entry of θ and of ν by two standard errors each way, and the rest along with it."""
    (p, q), basis, norm = pilot.M.shape, pilot.point.basis, np.linalg.norm
    of_u = apart(loaded(pilot.joint_ahead, pilot.M)) / pilot.n
    of_u += np.diag(resolution(pilot.point) ** 2)
    of_z, se = pilot.joint_ahead[p:, p:] / pilot.n, np.sqrt(np.diag(basis @ of_u @ basis.T))
    moves = np.zeros((p + q, p + q))
    moves[:p, :p] = 2 * basis @ of_u / se[:, None]
    moves[p:, p:] = 2 * of_z / np.sqrt(of_z.diagonal() + 1e-300)[:, None]
    found = pilot.sample.gradients(pilot.point, np.vstack([moves, -moves, 0 * moves[:1]]))
    linear = moves @ np.hstack([H, pilot.M]).T
    up, down = (found[:-1] - found[-1]).reshape(2, p + q, p) - [linear, -linear]

    sizes = norm(linear, axis=1)
    sizes[p:] = np.maximum(sizes[p:], sizes[:p].max())
    # A smooth bend is mostly even, and a jump is odd. One in ν may touch one coefficient only.
    jumps = norm(up - down, axis=1) / (2 * sizes)
    jumps[p:] = (abs((up - down)[p:] @ basis.T) / (4 * se)).max(axis=1)
    bends = np.maximum(norm(up + down, axis=1) / (2 * sizes) / _BEND, jumps / _JUMP)
    if (bends := np.nan_to_num(bends, nan=np.inf)).max() > 1:
        name = [*names, *["the nuisance"] * q][bends.argmax()]
        raise FitError(
            f"too few rows: the gradient is far from linear within two standard errors of {name}; "
            "an outcome may be rare or nearly certain, or the gradient may jump"
        )
