"""Each kind of interval across gains: the coverage of the coefficient furthest from 95%."""

import sgd_vce as vce
from sgd_vce.inference.fit import METHODS

from .coverage import measure, standard_error
from .populations import POPULATIONS
from .timing import print_header, print_row

GAINS = {
    "default": None,
    "running mean": vce.RunningMean(),
    "4/t": vce.HarmonicGain(4),
    "t^−0.8": vce.PowerGain(1, 0.8),
}


def report(replications: int) -> None:
    print_header(
        "population",
        "gain",
        *METHODS,
        "width, corrected",
        "width, finite_horizon",
        "refused, finite_horizon",
    )
    for name in "control variate", "randhie, logistic":
        for gain, error in GAINS.items():
            found = measure(POPULATIONS[name](), replications, METHODS, error=error)
            worst = (each.share[abs(each.share - 0.95).argmax()] for each in found.values())
            cells = (f"{100 * x:.1f} ± {100 * standard_error(x, replications):.1f}" for x in worst)
            widths = (f"{found[method].width.max():.2f}" for method in METHODS[:2])
            print_row([name, gain, *cells, *widths, found["finite_horizon"].refused])
