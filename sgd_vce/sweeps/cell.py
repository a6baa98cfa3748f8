"""Run one experiment, and gather its estimates and its theory."""

import time
import warnings
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..engine.divergence import DivergenceWarning, explain_divergence
from ..engine.driver import Progress, default_threads
from ..engine.results import History
from ..engine.simulation import simulate
from ..model.problem import Problem
from ..theory.limits import limit_covariance
from .experiment import Experiment

ESTIMATES = ("mse_last", "mse_average", "bias_average", "scaled_cov", "mse_error", "error_sum_cov")


@dataclass(frozen=True)
class Cell:
    """The outcome of one experiment. A note says why something is missing."""

    steps: int
    paths: int
    burn_in: int
    seed: int
    dtype: str
    history: History
    divergence_note: str | None
    limit_covariance: np.ndarray | None
    limit_note: str | None
    device: str
    compile_seconds: float
    run_seconds: float

    @property
    def path_steps_per_second(self) -> float:
        return self.paths * (self.steps - 1) / self.run_seconds

    def to_json(self) -> dict[str, Any]:
        """Plain values for strict JSON, in which NaN is null."""
        names = [name + suffix for name in ESTIMATES for suffix in ("", "_se")]
        history = {name: _plain(getattr(self.history, name)) for name in ("t", "diverged", *names)}
        return {
            "params": {},
            **{name: history[name][-1] for name in ("diverged", *names)},
            **vars(self),
            "limit_covariance": _plain(self.limit_covariance),
            "path_steps_per_second": self.path_steps_per_second,
            "history": history,
        }


def run_cell(experiment: Experiment, progress: Progress) -> Cell:
    began, compiled = time.perf_counter(), None

    def report(done: int, total: int) -> None:
        nonlocal compiled
        compiled = compiled or time.perf_counter()
        progress(done, total)

    with warnings.catch_warnings(action="ignore", category=DivergenceWarning):
        run = simulate(
            experiment.problem,
            _key(experiment.seed),
            experiment.steps,
            experiment.paths,
            experiment.burn_in,
            dtype=experiment.dtype,
            save_at=experiment.save_at,
            progress=report,
        )
    ended = time.perf_counter()
    assert compiled is not None
    limit, limit_note = _limit(experiment.problem, run.state.burn_in)
    return Cell(
        steps=run.state.t,
        paths=len(run.last),
        burn_in=run.state.burn_in,
        seed=experiment.seed,
        dtype=experiment.dtype,
        history=jax.device_get(run.history),
        divergence_note=explain_divergence(run),
        limit_covariance=limit,
        limit_note=limit_note,
        device=_device(),
        compile_seconds=compiled - began,
        run_seconds=ended - compiled,
    )


def _key(seed: int) -> np.ndarray:
    """The data of `jax.random.key(seed)`, which would compile before the options are checked."""
    return np.array([0, seed], np.uint32)


def _limit(problem: Problem, burn_in: int) -> tuple[np.ndarray | None, str | None]:
    if burn_in:
        return None, "Theorem 2's limit is for no burn-in, and a burn-in changes it"
    try:
        with jax.enable_x64(True):
            return np.asarray(limit_covariance(problem)), None
    except ValueError as error:
        return None, str(error)


def _device() -> str:
    device = jax.local_devices()[0]
    return f"CPU × {default_threads()}" if device.platform == "cpu" else device.device_kind


def _plain(array: np.ndarray | None) -> Any:
    return None if array is None else np.where(np.isfinite(array), array, np.array(None)).tolist()
