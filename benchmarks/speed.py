"""The default `simulate` call beside its peers."""

import numpy as np

from .contenders import CONTENDERS
from .timing import Timing, interleaved, print_header, print_row

Z_LIMIT = 4.5


def report(workloads: dict, rounds: int, contenders: dict = CONTENDERS) -> None:
    print_header("", "", "M path-steps/s", "sgd_vce is faster by", "compile, s", "peak, MB", "z")
    for name, workload in workloads.items():
        entries = {peer: (contender, workload) for peer, contender in contenders.items()}
        timings = interleaved(entries, rounds)
        ours = timings["sgd_vce"]
        for peer, timing in timings.items():
            z = disagreement(timing, ours)
            ratio, gap = (
                ("", "") if timing is ours else (f"{ours.rate / timing.rate:.1f}", f"{z:.1f}")
            )
            rate, memory = f"{timing.rate / 1e6:.1f}", f"{timing.peak_bytes / 1e6:.0f}"
            print_row([name, peer, rate, ratio, f"{timing.compile_seconds:.1f}", memory, gap])
            if not z < Z_LIMIT:
                raise SystemExit(f"{peer} and sgd_vce disagree on {name}: z = {z:.1f}")


def disagreement(one: Timing, other: Timing) -> float:
    """The largest z-score of the differences in the mean squares of what they return."""
    a, b = one.squared_errors(), other.squared_errors()
    se = np.sqrt(a.var(1) / a.shape[1] + b.var(1) / b.shape[1])
    return np.max(abs(a.mean(1) - b.mean(1)) / se)
