"""The first rows, solved exactly. They set the start, preconditioner, step and gain."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..model.arrays import PyTree
from ..model.covariance import cholesky
from ..model.gains import PowerGain
from ..model.problem import StepSize
from . import rows
from .newton import resolution, solve
from .order import Order
from .sample import Point, Sample
from .source import FitError, Source

SMALLEST, LARGEST = 2**8, 2**20
_D, _ALPHA, _RHO = 0.3, 0.55, 0.6
_ROWS_A_DIRECTION = 16
_BEND = 0.25  # how far the gradient may stray from its tangent within two standard errors
_BIAS = 0.25  # what the gain may cause before the correction, in standard errors


class Pilot(NamedTuple):
    sample: Sample
    point: Point
    M: np.ndarray
    noise: np.ndarray  # Cov(ξ, Mε), whitened
    Q: np.ndarray
    kurtosis: float  # the largest eigenvalue of E JᵀJ, for a row's whitened Hessian J
    skew_squares: np.ndarray

    @property
    def n(self) -> int:
        return self.sample.n

    def step_size(self) -> StepSize:
        """η · kurtosis must stay well below 2, or the second moments would grow."""
        return StepSize(min(_D, self.n**_ALPHA / (4 * self.kurtosis)), _ALPHA)

    def gain(self) -> PowerGain:
        """Cov(ν_t) ≈ γ_t Q / 2 biases a gradient that bends in ν, which then gets less gain."""
        (p, q), basis, t = self.M.shape, self.point.basis, 32 * self.n
        factor = np.zeros((p + q, p + q))
        factor[p:, p:] = cholesky(self.Q * t**-_RHO / 2)
        bias = abs(basis @ self.sample.remainder(self.point, factor).mean)
        se = np.sqrt(np.diag(basis @ total(self.noise) @ basis.T) / t)
        se = se + abs(basis) @ resolution(self.point)
        return PowerGain(max(1 / max((bias / se).max() / _BIAS, 1), self.n ** (_RHO - 1)), _RHO)


def total(noise: np.ndarray) -> np.ndarray:
    """Cov(ξ + Mε), from Cov(ξ, Mε)."""
    return noise.reshape(2, len(noise) // 2, 2, -1).sum(axis=(0, 2))


def find_pilot(source: Source, pieces: Iterator[PyTree]) -> tuple[Pilot, Order, Iterator[PyTree]]:
    """The fewest rows that suffice, by doubling; their order's tally; and the other rows."""
    held: list[PyTree] = []
    count, size, failure = 0, SMALLEST, None
    while size <= LARGEST:
        while count < 2 * size and (piece := next(pieces, None)) is not None:
            held.append(piece)
            count += rows.length(piece)
        held = [rows.joined(*held)]
        if count < 2 * size:
            break
        first = rows.sliced(held[0], 0, size)
        try:
            pilot = _examined(Sample(source.model, [first], len(source.theta1)), source)
        except FitError as error:
            size, failure = 2 * size, error
        else:
            return pilot, Order.of(first), chain([rows.sliced(held[0], size)], pieces)
    if failure is None:
        raise FitError(f"too few rows: data has {count}, and an interval needs {2 * SMALLEST}")
    Order.of(held[0]).check(source.layout)
    raise FitError(
        f"{failure}. That is on the first {size // 2} of {count} rows read; "
        "if they are unlike the rest, give more rows, in random order"
    )


def _examined(sample: Sample, source: Source) -> Pilot:
    point, p = solve(sample, source), len(source.theta1)
    (H, M), covariance = sample.jacobians(point), sample.noise(point).covariance
    squares, skew_squares = sample.hessian_squares(point)
    kurtoses, axes = np.linalg.eigh(squares)
    if sample.n < _ROWS_A_DIRECTION * kurtoses[-1]:
        reach = abs(point.basis @ axes[:, -1]) / np.linalg.norm(point.basis, axis=1)
        raise FitError(
            f"too few rows: about {sample.n / kurtoses[-1]:.0f} carry the information on "
            f"{source.names[reach.argmax()]}, and {_ROWS_A_DIRECTION} are needed; look for a rare "
            "category, outliers, or labels that are separated by a column"
        )
    loading = np.block([[np.eye(p), 0 * M], [0 * H, M]])
    noise = loading @ covariance @ loading.T
    pilot = Pilot(sample, point, M, noise, covariance[p:, p:], kurtoses[-1], skew_squares)
    _check_nearly_linear(pilot, H, source.names)
    return pilot


def _check_nearly_linear(pilot: Pilot, H: np.ndarray, names: list[str]) -> None:
    """The iterates feel ξ and Mε apart, even where the two cancel in the average."""
    p, point = len(H), pilot.point
    covariance = (pilot.noise[:p, :p] + pilot.noise[p:, p:]) / pilot.n
    moves = point.basis @ (covariance + np.diag(resolution(point) ** 2))
    moves = 2 * moves / np.sqrt((moves * point.basis).sum(axis=1, keepdims=True))
    steps = np.vstack([moves, -moves, 0 * moves[:1]])
    *moved, centre = pilot.sample.gradients(point, steps)
    strayed = np.linalg.norm(moved - centre - steps[:-1] @ H.T, axis=1)
    bend = np.nan_to_num(strayed / np.linalg.norm(steps[:-1], axis=1), nan=np.inf)
    if bend.max() > _BEND:
        raise FitError(
            f"too few rows: the gradient is far from linear within two standard errors of "
            f"{names[bend.argmax() % p]}; an outcome may be rare, or the gradient may jump"
        )
