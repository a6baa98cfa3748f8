"""Check an accelerator's results against the CPU and the exact moments, and then time it.

It is one process, since JAX claims most of a card's memory for each.
"""

import argparse
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np

from sgd_vce import Problem, Run, StepSize, exact_moments, simulate, sweep
from sgd_vce.codegen.launch import Unsupported, compile_cuda

from . import curand, curand_wide
from .contenders import textbook_program
from .curand_wide import WIDE
from .timing import print_header, print_row
from .workloads import AXES, WORKLOADS, Workload

_PATHS, _SMALL_PATHS, _SMALL_STEPS = (4096, 65_536, 10**6), (256, 2000), 300
_MOST_TEXTBOOK_WORK = 10**10  # paths × steps × p
_MOST_ROUNDS, _SECONDS_TO_REPEAT = 5, 2
_LAST_START = 400  # seconds after which no timing starts, so that all ends within 8 minutes

_TOLERANCE = 1e-4  # of an array's largest entry
_Z_LIMIT = 5.5  # A correct engine fails one of 4000 z-scores with probability 0.02%.
_MOMENTS = ("mse_last", "mse_average", "bias_average", "scaled_cov")

_PEER_TARGETS = {"W1": 0.75, "W2": 0.75, "W3": 0.5}
_TEXTBOOK_TARGETS = {"W1": 20, "W2": 20, "W4": 2}
_SWEEP_TARGET, _GRADIENT_TARGET = 2, 2
_WIDE_TARGETS = {"W4": (10, 0.7), "W5, p = 100": (10, 0.7)}  # times the scan, and times the peer
_SMALL_WIDE = {"steps": 40, "paths": 16}

_TIMED = """
Rates are million path-steps a second, in the best of up to five calls after the first. sgd_vce is a
whole public call, and "stepping" leaves out its checks and its summary on the host. The peers keep
no statistics and leave their results on the device. Textbook JAX takes fewer steps in the largest
runs. The cuRAND peer needs CuPy and nvcc."""


class Trial:
    """One workload on the device under test, and what its results should be."""

    def __init__(self, name: str, workload: Workload, device: Any, tuned_for: str | None) -> None:
        self.name, self.workload, self.problem = name, workload, workload.problem()
        self.device, self.tuned_for, self.first_seconds = device, tuned_for, 0.0
        self.missed_kernel: list[str] = []  # a fault that does not stop the timings
        with jax.default_device(_cpu()):
            run = _simulate(self.problem, workload, devices="cpu")
            self.on_cpu = jax.device_get((run.last, run.average, run.history))
            self.exact = None
            if not workload.log_cosh:
                self.exact = jax.device_get(exact_moments(self.problem, workload.steps))

    def check(self) -> list[str]:
        began = time.perf_counter()
        run = jax.device_get(self._run(self.workload))
        self.first_seconds = time.perf_counter() - began
        gap = largest_gap((run.last, run.average, run.history), self.on_cpu)
        faults = _judged(
            self.name, gap, self._z_score(run), show=f"{run.backend}: {run.backend_reason}"
        )
        self.missed_kernel = _list_missed_kernel(self.name, run, self.device)
        return faults

    def time(self, paths: int) -> list[str]:
        """Print a row. More paths are also a sharper check, so return the faults."""
        workload, stamps, stepping = self.workload._replace(paths=paths), [], []

        def engine() -> Run:
            stamps.clear()
            run = self._run(workload, progress=lambda *_: stamps.append(time.perf_counter()))
            stepping.append(stamps[-1] - stamps[0])
            return run

        run, first, best = _timed(engine)
        run = jax.device_get(run)
        shared = self.workload.paths
        first = self.first_seconds if paths == shared else first
        gap = largest_gap((run.last[:shared], run.average[:shared]), self.on_cpu[:2])
        z = self._z_score(run)

        steps = min(workload.steps, max(_MOST_TEXTBOOK_WORK // (paths * workload.p), 2))
        textbook = textbook_program(workload._replace(steps=steps))
        with jax.default_device(self.device):
            *_, textbook_best = _timed(lambda: textbook(jax.random.key(0)))

        work, textbook_rate = paths * (workload.steps - 1), paths * (steps - 1) / textbook_best
        rates = (f"{rate / 1e6:.1f}" for rate in (work / best, work / min(stepping), textbook_rate))
        ratios = (
            _ratio(work / best / textbook_rate, _TEXTBOOK_TARGETS.get(self.name)),
            _ratio(self.peer_seconds(workload, run) / best, _PEER_TARGETS.get(self.name)),
        )
        compiling = f"{max(first - best, 0):.1f}"
        print_row([self.name, paths, *rates, *ratios, f"{workload.steps}, {steps}", compiling])
        return _judged(f"{self.name} at {paths} paths", gap, z)

    def peer_seconds(self, workload: Workload, run: Run) -> float:
        """Of the cuRAND peer, whose errors must agree with the run's. NaN where it cannot run."""
        if not _can_run_peers(self.device) or self.name not in _PEER_TARGETS:
            return np.nan
        out, _, seconds = _timed(curand.program(workload))
        _check_peer(self.name, out.get()[1].T, run)
        return seconds

    def time_sweep_and_gradient(self, paths: int) -> list[str]:
        workload, key = self.workload._replace(paths=paths), jax.random.key(0)
        sizes = {"steps": workload.steps, "paths": paths, "tuned_for": self.tuned_for}

        def loss(step_size: StepSize) -> jax.Array:
            return simulate(replace(self.problem, step_size=step_size), key, **sizes).mse_average

        with jax.default_device(self.device):
            run, _, plain = _timed(lambda: self._run(workload))
            cells, _, swept = _timed(lambda: sweep(self.problem, key, AXES, theory=False, **sizes))
            *_, gradient = _timed(partial(jax.jit(jax.grad(loss)), self.problem.step_size))
        each = swept / cells.p.size
        ratio = _ratio(self.peer_seconds(workload, run) / each, _SWEEP_TARGET)
        verdict = "met" if gradient <= _GRADIENT_TARGET * plain else "MISSED"
        runs = f"{gradient / plain:.2f} ({_GRADIENT_TARGET} at most: {verdict})"
        print_row([paths, f"{paths * (workload.steps - 1) / each / 1e6:.1f}", ratio, runs])
        gap = largest_gap(cells.mse_average.values[0, 0], run.history.mse_average)
        return _judged(f"the sweep of {self.name} at {paths} paths", gap, None)

    def _run(self, workload: Workload, **options: Any) -> Run:
        with jax.default_device(self.device):
            return _simulate(self.problem, workload, threads=1, tuned_for=self.tuned_for, **options)

    def _z_score(self, run: Run) -> float | None:
        if self.exact is None:
            return None
        gaps = (abs(getattr(run, name) - getattr(self.exact, name)) for name in _MOMENTS)
        errors = (getattr(run, f"{name}_se") for name in _MOMENTS)
        return np.max([np.max(gap / se) for gap, se in zip(gaps, errors, strict=True)])


def _time_wide(name: str, workload: Any, device: Any, tuned_for: str | None) -> tuple[list, list]:
    """Print a row for the kernel beside the scan and the peer. Return faults and missed kernels."""
    options = {"intervals": getattr(workload, "intervals", None), "save_at": [], "threads": 1}
    call = partial(_simulate, workload.problem(), workload, tuned_for=tuned_for, **options)
    with jax.default_device(device):
        run, _, seconds = _timed(call)
        by_scan, _, scan_seconds = _timed(partial(call, backend="scan"))
    peer_seconds = np.nan
    if _can_run_peers(device):
        out, _, peer_seconds = _timed(curand_wide.program(workload))
        _check_peer(name, out.get()[..., 0] / workload.steps, run)
    times = scan_seconds / seconds, peer_seconds / seconds
    ratios = map(_ratio, times, _WIDE_TARGETS.get(name, (None, None)))
    print_row([name, workload.paths, workload.steps, f"{seconds:.3f}", *ratios])

    # A rounding can flip a label, after which single paths part. So only their means are compared.
    z = abs(run.mse_average - by_scan.mse_average) / by_scan.mse_average_se
    faults = [] if z <= _Z_LIMIT else [f"{name} is {z:.1f} standard errors from the scan"]
    return faults, _list_missed_kernel(name, run, device)


def _list_missed_kernel(name: str, run: Run, device: Any) -> list[str]:
    if run.backend == "kernel" or device.platform == "tpu":
        return []
    return [f"{name} ran on the scan, as {run.backend_reason}"]


def _can_run_peers(device: Any) -> bool:
    return bool(device.platform == "gpu" and find_spec("cupy") and shutil.which("nvcc"))


def _check_peer(name: str, errors: np.ndarray, run: Run) -> None:
    """Stop unless the peer's errors of the average, of shape (paths, p), agree with the run's."""
    squares = np.square(errors, dtype=float).sum(1)
    se = np.hypot(run.mse_average_se, squares.std() / np.sqrt(len(squares)))
    if not abs(squares.mean() - run.mse_average) < _Z_LIMIT * se:
        raise SystemExit(f"the cuRAND peer and sgd_vce disagree on {name}")


def _time_all_wide(options: Any, device: Any, tuned_for: str | None) -> tuple[list, list]:
    print()
    print_header("wide", "paths", "steps", "seconds", "times the scan", "times cuRAND")
    faults, missed = [], []
    for name in filter(WIDE.__contains__, options.workloads):
        workload = WIDE[name]._replace(**_SMALL_WIDE) if options.small else WIDE[name]
        more_faults, more_missed = _time_wide(name, workload, device, tuned_for)
        faults += more_faults
        missed += more_missed
    return faults, missed


def main(argv: Sequence[str] | None = None) -> None:
    began, options = time.perf_counter(), _parser().parse_args(argv)
    device = _cpu() if options.small else _accelerator()
    tuned_for = "accelerator" if options.small else None
    sizes = sorted(options.paths or (_SMALL_PATHS if options.small else _PATHS))
    note = ", with the accelerator's settings: these times say nothing of a GPU"
    print(f"JAX {jax.__version__} on {device.device_kind}{note if options.small else ''}\n")
    if device.platform == "gpu":
        _say_what_is_missing()

    print_header(
        "", "largest gap to the CPU", "largest z-score against the exact moments", "back end"
    )
    trials, faults = [], []
    for name in filter(WORKLOADS.__contains__, options.workloads):
        workload = WORKLOADS[name]._replace(paths=sizes[0])
        workload = workload._replace(steps=_SMALL_STEPS) if options.small else workload
        trials.append(Trial(name, workload, device, tuned_for))
        faults += trials[-1].check()
    gradients = _gradient(device, tuned_for), _gradient(_cpu(), "cpu")
    faults += _judged("gradient of W1", largest_gap(*gradients), None, show=" ")
    _stop_on(faults)
    faults, missed = _time_all_wide(options, device, tuned_for)

    print()
    rates = "sgd_vce", "stepping", "textbook JAX", "times textbook JAX", "times cuRAND"
    print_header("", "paths", *rates, "steps of each", "compile, s")
    for paths in sizes:
        for trial in trials:
            if time.perf_counter() - began < _LAST_START:
                faults += trial.time(paths)
            else:
                print_row([trial.name, paths, "skipped: out of time"])
    print()
    print_header("W1's paths", "a cell of 64", "times cuRAND", "the gradient, in plain runs")
    for trial in filter(lambda trial: trial.name == "W1", trials):
        for paths in sizes:
            if time.perf_counter() - began < _LAST_START:
                faults += trial.time_sweep_and_gradient(paths)
    print(_TIMED)
    _stop_on(faults)
    missed += [fault for trial in trials for fault in trial.missed_kernel]
    _stop_on(missed, "NO KERNEL: the results agree, but these times are the scan's")
    print(f"\nAll results agree. That took {time.perf_counter() - began:.0f} s.")


def largest_gap(actual: Any, expected: Any) -> float:
    """Relative to the largest entry of each array. A NaN anywhere gives NaN."""

    def gap(a: Any, b: Any) -> float:
        a, b = np.asarray(a, float), np.asarray(b, float)
        return abs(a - b).max() / (abs(b).max() or 1)

    return np.max(jax.tree.leaves(jax.tree.map(gap, actual, expected)))


def _judged(name: str, gap: float, z: float | None, show: str = "") -> list[str]:
    if show:
        print_row([name, f"{gap:.1e}", "" if z is None else f"{z:.1f}", show])
    faults = []
    if not gap <= _TOLERANCE:
        faults.append(f"{name} differs from the CPU by {gap:.1e}")
    if z is not None and not z <= _Z_LIMIT:
        faults.append(f"{name} is {z:.1f} standard errors from the exact moments")
    return faults


def _ratio(ratio: float, target: float | None) -> str:
    if np.isnan(ratio) or target is None:
        return "" if np.isnan(ratio) else f"{ratio:.2f}"
    return f"{ratio:.2f} ({target:g} at least: {'met' if ratio >= target else 'MISSED'})"


def _stop_on(faults: list[str], heading: str = "MISMATCH") -> None:
    if faults:
        raise SystemExit("\n".join([heading, *faults]))


def _say_what_is_missing() -> None:
    """Print what to install, if no kernel can be compiled for a card."""
    try:
        compile_cuda('extern "C" __global__ void run() {}', "sm_75", "ptx")
    except Unsupported as error:
        print(
            f"{error}.\nThe scan is checked and timed in the kernel's place. For the kernel, "
            "install cuda-bindings and nvidia-cuda-nvrtc.\n"
        )


def _simulate(problem: Problem, workload: Workload, **options: Any) -> Run:
    return simulate(problem, jax.random.key(0), workload.steps, workload.paths, **options)


def _gradient(device: Any, tuned_for: str | None) -> StepSize:
    """Through a traced call, which is another program than a plain call's."""
    problem = WORKLOADS["W1"].problem()

    def loss(step_size: StepSize) -> jax.Array:
        changed, key = replace(problem, step_size=step_size), jax.random.key(0)
        return simulate(changed, key, 300, 256, 33, save_at=[], tuned_for=tuned_for).mse_last

    with jax.default_device(device):
        return jax.device_get(jax.jit(jax.grad(loss))(problem.step_size))


def _timed(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, the seconds of the first call, and those of the best later one."""
    seconds: list[float] = []
    while len(seconds) <= _MOST_ROUNDS and sum(seconds[1:]) < _SECONDS_TO_REPEAT:
        began = time.perf_counter()
        result = jax.block_until_ready(call())
        seconds.append(time.perf_counter() - began)
    return result, seconds[0], min(seconds[1:])


def _cpu() -> Any:
    return jax.local_devices(backend="cpu")[0]


def _accelerator() -> Any:
    # JAX_PLATFORMS=cuda would hide the CPU, which gives the reference.
    platforms = jax.config.jax_platforms
    if platforms and "cpu" not in platforms:
        jax.config.update("jax_platforms", f"{platforms},cpu")
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        raise SystemExit(
            f"JAX {jax.__version__} finds no GPU or TPU here, so nothing was checked. "
            "`make gpu-check ARGS=--small` rehearses the check on the CPU."
        )
    return device


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--small", action="store_true", help="rehearse on the CPU, at small sizes")
    names = list(WORKLOADS | WIDE)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--paths", nargs="+", type=int, help="the path counts to time W1 to W4 at")
    return parser


if __name__ == "__main__":
    main()
