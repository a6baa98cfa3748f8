"""How often `fit`'s 95% intervals cover with its defaults."""

from collections.abc import Iterable
from contextlib import suppress
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

import sgd_vce as vce

from .populations import POPULATIONS, Population
from .timing import print_header, print_row


class Coverage(NamedTuple):
    """For each coefficient. Refused fits are counted apart, and a missing interval is a miss."""

    share: np.ndarray
    width: np.ndarray  # the median, over the offline interval's
    refused: int
    offline_share: np.ndarray  # NaN where the population has no peer


def measure(
    population: Population, replications: int, methods: tuple = ("corrected",), **options: Any
) -> dict[str, Coverage]:
    rng, intervals, offline = np.random.default_rng(0), {method: [] for method in methods}, []
    for _ in range(replications):
        data = population.draw(rng, population.rows)
        with suppress(vce.FitError):
            result = vce.fit(population.model, data, **options)
            if population.peer:
                offline.append(population.peer(*data))
            for method in methods:
                with suppress(vce.FitError):
                    intervals[method].append(result.conf_int(0.95, method))

    def share(intervals: list) -> np.ndarray:
        lower, upper = np.moveaxis(intervals, -1, 0)
        return ((lower <= population.theta) & (population.theta <= upper)).mean(axis=0)

    unit = 2 * NormalDist().inv_cdf(0.975) * population.offline / np.sqrt(population.rows)
    of_peer = share(offline) if offline else np.nan * unit
    return {
        method: Coverage(
            share(found),
            np.nanmedian(np.diff(found)[..., 0], axis=0) / unit,
            replications - len(found),
            of_peer,
        )
        for method, found in intervals.items()
    }


def standard_error(share: float, replications: int) -> float:
    return np.sqrt(share * (1 - share) / replications)


def report(replications: int, names: Iterable[str] = POPULATIONS) -> None:
    slack, missed = 3 * standard_error(0.95, replications), []
    print_header("population", "rows", "coverage, %", "offline, %", "width over offline", "refused")
    for name in names:
        population = POPULATIONS[name]()
        share, width, refused, offline = measure(population, replications)["corrected"]
        of_peer = _span(100 * offline, 1) if population.peer else ""
        print_row([name, population.rows, _span(100 * share, 1), of_peer, _span(width, 2), refused])
        # Either near 95%, or no further from it than the offline interval.
        allowed = np.fmax(0.01, abs(offline - 0.95)) + slack
        too_wide = population.rows >= 20_000 and width.max() > 1.2
        if too_wide or (abs(share - 0.95) > allowed).any() or refused >= replications / 100:
            missed.append(name)
    if missed:
        raise SystemExit(f"coverage, width or refusals are off target for: {'; '.join(missed)}")


def _span(values: np.ndarray, digits: int) -> str:
    return f"{values.min():.{digits}f}–{values.max():.{digits}f}"
