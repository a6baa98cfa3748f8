"""Comparisons of a measurement with a prediction, and the only sources of their tolerances."""

from dataclasses import KW_ONLY, dataclass, replace
from statistics import NormalDist
from typing import Any, ClassVar, NamedTuple

import numpy as np

# Over a whole run. It is a fifth of the promised 1%, as sample means are not quite normal.
FALSE_ALARM_RATE = 0.002
ROUNDING = 1e-9


class Rival(NamedTuple):
    """A plausible wrong prediction, which the same check must reject."""

    name: str
    predicted: Any


class Approximation(NamedTuple):
    """An error that is known to be there, such as that of linearising."""

    source: str
    size: float


@dataclass(frozen=True)
class Equal:
    """Equal within Monte Carlo error, or with no `se`, within float64's rounding."""

    relation: ClassVar[str] = "="
    name: str
    measured: Any
    predicted: Any
    _: KW_ONLY
    se: Any = 0.0
    approximation: Approximation | None = None
    rival: Rival | None = None

    def pair_values(self) -> tuple[np.ndarray, np.ndarray]:
        """The measured and the predicted values, as two vectors of one length."""
        measured, predicted = np.broadcast_arrays(self.measured, self.predicted)
        return measured.astype(float).ravel(), predicted.astype(float).ravel()

    def measure_gaps(self) -> np.ndarray:
        measured, predicted = self.pair_values()
        return abs(measured - predicted)

    def compute_tolerance(self, z: float) -> np.ndarray:
        """The largest gap that passes, for each value, with z standard errors."""
        shape = np.broadcast(self.measured, self.predicted).shape
        se = np.broadcast_to(self.se, shape).ravel()
        _, predicted = self.pair_values()
        return z * se + self._get_known_error() + ROUNDING * abs(predicted).max()

    def explain_tolerance(self, z: float) -> str:
        return " + ".join(self._list_sources(z)) or "rounding"

    def count_random_comparisons(self) -> int:
        return self.measure_gaps().size if np.any(self.se) else 0

    def passes(self, z: float) -> bool:
        with np.errstate(invalid="ignore"):
            margins = self.compute_tolerance(z) - self.measure_gaps()
        # An infinite bound or standard error would let any measurement pass.
        return bool(np.all(np.isfinite(margins) & (margins >= 0)))

    def rejects(self, rival: Rival, z: float) -> bool:
        return not replace(self, predicted=rival.predicted).passes(z)

    def _get_known_error(self) -> float:
        return self.approximation.size if self.approximation else 0.0

    def _list_sources(self, z: float) -> list[str]:
        sources = [f"{z:.1f} standard errors"] if np.any(self.se) else []
        if self.approximation:
            sources.append(self.approximation.source)
        return sources


Check = Equal


@dataclass(frozen=True)
class AtMost(Equal):
    """No larger than the prediction, with the tolerance of `Equal`."""

    relation = "≤"

    def measure_gaps(self) -> np.ndarray:
        measured, predicted = self.pair_values()
        return measured - predicted


@dataclass(frozen=True)
class TendsTo(Equal):
    """The gap to a limit shrinks like T^−rate. The last axis of `measured` is over `horizons`."""

    relation = "→"
    _: KW_ONLY
    horizons: Any
    rate: Any

    def pair_values(self) -> tuple[np.ndarray, np.ndarray]:
        last = np.asarray(self.measured)[..., -1]
        return Equal(self.name, last, self.predicted).pair_values()

    def compute_tolerance(self, z: float) -> np.ndarray:
        """What the rate leaves of the gap at the last horizon that is 100 times shorter."""
        gaps = abs(np.asarray(self.measured, float) - np.asarray(self.predicted)[..., None])
        margins = z * np.broadcast_to(self.se, gaps.shape)
        horizons = np.asarray(self.horizons)
        early = np.flatnonzero(100 * horizons <= horizons[-1])[-1]
        shrinkage = (horizons[early] / horizons[-1]) ** np.asarray(self.rate)
        # The 2 allows for terms of lower order. At a slow rate it would excuse a gap that stays,
        # so half the rate must show too.
        allowed = np.minimum(2 * shrinkage, np.sqrt(shrinkage))
        projected = (gaps + margins)[..., early] * allowed
        return np.ravel(projected + margins[..., -1] + self._get_known_error() + ROUNDING)

    def count_random_comparisons(self) -> int:
        return 2 * super().count_random_comparisons()  # the last horizon, and the early one

    def _list_sources(self, z: float) -> list[str]:
        rates = dict.fromkeys(f"T^−{rate:.3g}" for rate in np.unique(self.rate))
        return ["the rate " + " or ".join(rates), *super()._list_sources(z)]


def find_critical_value(checks: list[Check], claims: int) -> float:
    """Bonferroni's z for one claim's checks, among so many claims."""
    # With an equal share for each claim, one that runs alone gets the same verdict.
    share = FALSE_ALARM_RATE / claims
    comparisons = max(sum(check.count_random_comparisons() for check in checks), 1)
    return -NormalDist().inv_cdf(share / comparisons / 2)


def judge(check: Check, z: float) -> dict[str, Any]:
    """The check's entry in claims.json."""
    measured, predicted = check.pair_values()
    with np.errstate(all="ignore"):
        tolerance = check.compute_tolerance(z)
        closest = int(np.argmax(check.measure_gaps() / tolerance))
    rival = None
    if check.rival:
        rival = {"name": check.rival.name, "rejected": check.rejects(check.rival, z)}
    return {
        "name": check.name,
        "passed": check.passes(z),
        "relation": check.relation,
        "measured": _list_for_json(measured),
        "predicted": _list_for_json(predicted),
        "tolerance": _list_for_json(tolerance),
        "basis": check.explain_tolerance(z),
        "closest": closest,
        "rival": rival,
    }


def _list_for_json(values: np.ndarray) -> list[float | None]:
    """With None for NaN and inf, which JSON lacks."""
    return [float(value) if np.isfinite(value) else None for value in values]
