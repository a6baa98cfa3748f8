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


@dataclass(frozen=True)
class Equal:
    """Equal within Monte Carlo error, or with no `se`, within float64's rounding."""

    relation: ClassVar[str] = "="
    name: str
    measured: Any
    predicted: Any
    _: KW_ONLY
    se: Any = 0.0
    approximation: tuple[str, float] = ("", 0.0)  # the prediction's own error: its order and size
    rival: Rival | None = None

    def compared(self) -> tuple[np.ndarray, np.ndarray]:
        measured, predicted = np.broadcast_arrays(self.measured, self.predicted)
        return measured.astype(float).ravel(), predicted.astype(float).ravel()

    def gap(self) -> np.ndarray:
        return abs(np.subtract(*self.compared()))

    def tolerance(self, z: float) -> np.ndarray:
        se = np.broadcast_to(self.se, np.broadcast(self.measured, self.predicted).shape).ravel()
        return z * se + self.approximation[1] + ROUNDING * abs(self.compared()[1]).max()

    def basis(self, z: float) -> str:
        sampled = f"{z:.1f} standard errors" if np.any(self.se) else "rounding"
        return " + ".join(filter(None, [sampled, self.approximation[0]]))

    def random_comparisons(self) -> int:
        return self.gap().size if np.any(self.se) else 0

    def passes(self, z: float) -> bool:
        return bool(np.all(self.gap() <= self.tolerance(z)))

    def with_rival(self) -> "Equal":
        assert self.rival is not None
        return replace(self, predicted=self.rival.predicted, rival=None)


Check = Equal


@dataclass(frozen=True)
class AtMost(Equal):
    relation = "≤"

    def gap(self) -> np.ndarray:
        return np.subtract(*self.compared())


@dataclass(frozen=True)
class TendsTo(Equal):
    """The gap to a limit shrinks like T^−rate. The last axis of `measured` is over `horizons`.

    The constant is read at the last horizon that is 100 times shorter, and doubled for the terms
    of lower order. At a slow rate that would excuse a gap that stays, so half the rate must show.
    """

    relation = "→"
    _: KW_ONLY
    horizons: Any
    rate: Any

    def _gaps(self) -> np.ndarray:
        return abs(np.asarray(self.measured, float) - np.asarray(self.predicted)[..., None])

    def compared(self) -> tuple[np.ndarray, np.ndarray]:
        return Equal("", np.asarray(self.measured)[..., -1], self.predicted).compared()

    def tolerance(self, z: float) -> np.ndarray:
        gaps, ratios = self._gaps(), np.asarray(self.horizons) / np.asarray(self.horizons)[-1]
        margins = z * np.broadcast_to(self.se, gaps.shape)
        early = np.flatnonzero(ratios <= 0.01)[-1]
        shrunk = ratios[early] ** np.asarray(self.rate)
        projected = (gaps + margins)[..., early] * np.minimum(2 * shrunk, np.sqrt(shrunk))
        return np.ravel(projected + margins[..., -1] + ROUNDING)

    def basis(self, z: float) -> str:
        rates = " or ".join(dict.fromkeys(f"T^−{rate:.3g}" for rate in np.unique(self.rate)))
        return f"the rate {rates}" + (f" + {z:.1f} standard errors" if np.any(self.se) else "")

    def random_comparisons(self) -> int:
        return 2 * super().random_comparisons()  # the last horizon, and the constant's


def critical_value(checks: list[Check], claims: int) -> float:
    """Bonferroni's, with an equal share for each claim, so that one alone gets the same verdict."""
    comparisons = max(sum(check.random_comparisons() for check in checks), 1)
    return -NormalDist().inv_cdf(FALSE_ALARM_RATE / claims / comparisons / 2)


def judged(check: Check, z: float) -> dict[str, Any]:
    (measured, predicted), tolerance = check.compared(), check.tolerance(z)
    rival = check.rival and {"name": check.rival.name, "rejected": not check.with_rival().passes(z)}
    with np.errstate(all="ignore"):
        closest = int(np.argmax(check.gap() / tolerance))
    return {
        "name": check.name,
        "passed": check.passes(z),
        "relation": check.relation,
        "measured": measured,
        "predicted": predicted,
        "tolerance": tolerance,
        "basis": check.basis(z),
        "closest": closest,
        "rival": rival,
    }
