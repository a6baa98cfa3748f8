"""The hypotheses on the innovations."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

from ...model.parts import named
from ...model.problem import Problem
from .findings import Finding, Verdict, searched

_centred = partial(Finding, "centred", (1, 2), "the innovations are centred")
_bounded = partial(Finding, "sigma2", (1, 2), "E|xi|^2 <= sigma2")
_steady = partial(Finding, "eps", (1, 2), "eps is independent, with one Q")
_identical = partial(Finding, "iid", (2,), "(xi, eps) is i.i.d.")
ALL = _centred, _bounded, _steady, _identical

_DRAWS, _DIRECTIONS, _DISTANCES = 4096, 4, (0, 1 / 64, 1 / 16, 1 / 4, 1)
_TIMES = (1.0, 2.0, 1e3, 1e6)
_Z_LIMIT = 6


def points_around(centre: np.ndarray, radius: float) -> np.ndarray:
    """With the axes distance, direction and coordinate."""
    directions = np.random.default_rng(0).normal(size=(_DIRECTIONS, len(centre)))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return centre + radius * np.multiply.outer(_DISTANCES, directions)


def findings(problem: Problem, centre: np.ndarray, radius: float) -> Iterator[Finding]:
    if problem.noise.is_iid():
        sigma2 = problem.noise.covariances(*problem.dimensions)[0].trace()
        yield from (_centred(Verdict.HOLDS), _bounded(Verdict.HOLDS, float(sigma2)))
        yield from (_steady(Verdict.HOLDS), _identical(Verdict.HOLDS))
        return
    if not problem.noise.is_sampled():
        detail = f"{named(problem.noise)} cannot be examined; write it as a SampledNoise"
        for finding in ALL:
            yield finding(Verdict.SUSPECT, detail=detail)
        return

    points, draw = points_around(centre, radius), partial(problem.noise.innovation, None)
    for axes in (0, None, None), (None, 0, None), (None, None, 0), (None, None, 0):
        draw = jax.vmap(draw, axes)
    # Both have the axes distance, direction, time, draw and coordinate, and share their keys.
    keys = jax.random.split(jax.random.key(0), _DRAWS)
    arguments: tuple = keys, np.array(_TIMES), points
    xi, eps = jax.device_get(draw(*arguments))
    both = np.concatenate([xi, eps], axis=-1)

    def largest(values: np.ndarray) -> tuple[float, np.ndarray]:
        index = np.unravel_index(values.argmax(), values.shape)
        return float(values[index]), points[index[:2]]

    # The draws may all have missed a rare event, which a stated variance includes.
    stated = np.zeros(both.shape[-1])
    if problem.noise.S is not None:
        S, Q, _ = problem.noise.covariances(*problem.dimensions)
        stated = np.concatenate([np.diag(S), np.diag(Q)])
    spread, mean = np.maximum(both.std(axis=3), stated**0.5), abs(both.mean(axis=3))
    constant = spread <= 1e-12 * mean
    z, witness = largest(mean * np.sqrt(_DRAWS) / np.where(constant, np.inf, spread))
    if z < _Z_LIMIT and mean[constant].any():
        detail = "an entry took one value, not 0, in every draw"
        yield _centred(Verdict.SUSPECT, None, detail, largest(mean * constant)[1])
    else:
        verdict = Verdict.NOT_REFUTED if z < _Z_LIMIT else Verdict.VIOLATED
        yield _centred(verdict, z, "the largest z-score of a sampled mean", witness)

    squares = (xi**2).sum(axis=-1).mean(axis=-1)
    sigma2, witness = largest(squares)
    grows = sigma2 > 1.5 * squares[:-1, :, :-1].max()
    detail = "still growing with theta or t" if grows else f"sampled up to radius {radius:g}"
    understated = (
        problem.noise.S is not None and squares[0].min() > 1.5 * stated[: len(centre)].sum()
    )
    detail = "above the trace of the stated S, even at the minimizer" if understated else detail
    yield _bounded(searched(grows or understated), sigma2, detail, witness)

    for finding, draws in (_steady, eps), (_identical, both):
        varies = not np.allclose(draws, draws[:1, :1, :1], rtol=1e-9, atol=0)
        yield finding(searched(varies), detail="the draws change with theta or t" if varies else "")
