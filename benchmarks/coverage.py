"""How often `fit`'s 95% intervals cover with its defaults."""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

import sgd_vce as vce

from .populations import POPULATIONS, Population
from .timing import print_header, print_row

ROWS = 20_000


class Coverage(NamedTuple):
    """For each coefficient. Refused fits are counted apart."""

    share: np.ndarray
    width: np.ndarray  # over the offline interval's
    refused: int


def measure(
    population: Population, replications: int, methods: tuple = ("corrected",), **options: Any
) -> dict[str, Coverage]:
    rng, intervals = np.random.default_rng(0), []
    for _ in range(replications):
        try:
            result = vce.fit(population.model, population.draw(rng, ROWS), **options)
        except vce.FitError:
            continue
        intervals.append([result.conf_int(0.95, method) for method in methods])
    lower, upper = np.moveaxis(intervals, -1, 0)
    shares = ((lower <= population.theta) & (population.theta <= upper)).mean(axis=0)
    offline = 2 * NormalDist().inv_cdf(0.975) * population.offline / np.sqrt(ROWS)
    widths, refused = (upper - lower).mean(axis=0) / offline, replications - len(intervals)
    return {method: Coverage(shares[i], widths[i], refused) for i, method in enumerate(methods)}


def standard_error(share: float, replications: int) -> float:
    return np.sqrt(share * (1 - share) / replications)


def report(replications: int) -> None:
    slack, missed = 3 * standard_error(0.95, replications), []
    print_header("population", "coverage, %", "width over offline", "refused")
    for name, make in POPULATIONS.items():
        share, width, refused = measure(make(), replications)["corrected"]
        spans = (
            f"{100 * share.min():.1f}–{100 * share.max():.1f}",
            f"{width.min():.2f}–{width.max():.2f}",
        )
        print_row([name, *spans, refused])
        too_wide = name.startswith(("randhie", "fair")) and width.max() > 1.2
        if too_wide or share.min() < 0.94 - slack or share.max() > 0.96 + slack:
            missed.append(name)
    if missed:
        raise SystemExit(f"coverage or width is off its target for: {'; '.join(missed)}")
