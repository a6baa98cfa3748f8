"""The hypotheses on F."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

from ...model.objectives import AbstractObjective
from ..bounds.search import Extreme, Slopes, search, widens
from .findings import Finding, Verdict, proved, searched

_minimizer = partial(Finding, "minimizer", (1, 2), "F has a minimizer")
_mu = partial(Finding, "mu", (1, 2), "F is strongly convex, mu > 0")
_L = partial(Finding, "L", (1, 2), "F is smooth, L < inf")
_lipschitz = partial(Finding, "hessian_lipschitz", (2,), "the Hessian is Lipschitz")


def findings(
    objective: AbstractObjective, centre: np.ndarray, has_minimizer: bool, radius: float
) -> Iterator[Finding]:
    known = objective.curvature()
    convex = known is not None and known.mu > 1e-14 * known.L
    if convex:
        yield _minimizer(Verdict.HOLDS)
    elif objective.known_minimizer() is not None:  # Its θ* is stated, not found.
        bounded_below = known is not None and known.mu >= -1e-14 * np.abs(known.L)
        yield _minimizer(proved(bounded_below))
    else:
        yield _minimizer(searched(not has_minimizer), detail="" if has_minimizer else "none found")
    if known is None:
        yield from _searched(objective, centre, radius)
        return
    witness = centre if objective.constant_hessian() is not None and not convex else None
    yield _mu(proved(convex), float(known.mu), witness=witness)
    yield _L(Verdict.HOLDS, float(known.L))
    yield _lipschitz(Verdict.HOLDS, float(known.lipschitz))


def _searched(objective: AbstractObjective, centre: np.ndarray, radius: float) -> Iterator[Finding]:
    found = jax.device_get(search(objective, centre, radius))
    region = f"searched balls up to radius {radius:g}"

    def bounded(finding: partial, extreme: Extreme, factor: float, slopes: Slopes) -> Finding:
        verdict, detail = Verdict.NOT_REFUTED, region
        if widens(extreme, factor):
            verdict, detail = Verdict.SUSPECT, f"still growing at radius {radius:g}"
        elif slopes.steepens():
            verdict, detail, extreme = Verdict.SUSPECT, "grows on shorter segments", slopes.fine
        value, witness = extreme.largest()
        return finding(verdict, float(value), detail, witness)

    value, witness = found.concavity.largest()
    if found.not_convex():
        yield _mu(Verdict.VIOLATED, -float(value), "the Hessian is indefinite", witness)
    else:
        detail = f"vanishing within radius {radius:g}" if found.flattens() else region
        yield _mu(searched(found.flattens()), abs(float(value)), detail, witness)
    yield bounded(_L, found.curvature, 1.2, found.gradient_slopes)
    yield bounded(_lipschitz, found.hessian_slopes.fine, 1.5, found.hessian_slopes)
