"""Run one experiment, and gather its estimates and its theory."""

import time
import warnings
from dataclasses import dataclass

import jax
import numpy as np

from ..engine.divergence import DivergenceWarning, explain_divergence
from ..engine.driver import Progress
from ..engine.results import History
from ..simulation import simulate
from .experiment import Experiment
from .predictions import Predictions, predict


@dataclass(frozen=True)
class Cell:
    """The outcome of one experiment."""

    steps: int
    paths: int
    burn_in: int
    seed: int
    dtype: str
    control_variate: bool
    history: History
    divergence_note: str | None
    theory: Predictions
    device: str
    compile_seconds: float
    run_seconds: float

    @property
    def path_steps_per_second(self) -> float:
        return self.paths * (self.steps - 1) / (self.run_seconds or np.inf)

    def exact(self, name: str) -> np.ndarray:
        """The exact value at T of one of the four main estimates, or NaN."""
        if self.theory.exact is None:
            return np.full_like(getattr(self.history, name)[-1], np.nan)
        return getattr(self.theory.exact, name)[-1]

    def z_score(self, name: str) -> np.ndarray:
        estimate, se = (getattr(self.history, name + suffix)[-1] for suffix in ("", "_se"))
        return (estimate - self.exact(name)) / np.where(se > 0, se, np.nan)


def run_cell(experiment: Experiment, progress: Progress) -> Cell:
    began = latest = time.perf_counter()
    running, counted = 0.0, 0

    def report(done: int, total: int) -> None:
        """Time in which no step is taken goes to compiling."""
        nonlocal latest, running, counted
        now = time.perf_counter()
        latest, running, counted = now, running + (now - latest) * (done > counted), done
        progress(done, total)

    with warnings.catch_warnings(action="ignore", category=DivergenceWarning):
        run = simulate(
            experiment.problem,
            experiment.key,
            experiment.steps,
            experiment.paths,
            experiment.burn_in,
            dtype=experiment.dtype,
            save_at=experiment.save_at,
            control_variate=experiment.control_variate,
            progress=report,
        )
    return Cell(
        steps=experiment.steps,
        paths=len(run.last),
        burn_in=experiment.burn_in,
        seed=experiment.seed,
        dtype=experiment.dtype,
        control_variate=experiment.control_variate,
        history=jax.device_get(run.history),
        divergence_note=explain_divergence(run),
        theory=predict(experiment, run.history.t),
        device=_device(),
        compile_seconds=latest - began - running,
        run_seconds=running,
    )


def _device() -> str:
    device = jax.local_devices()[0]
    return f"CPU × {2}" if device.platform == "cpu" else device.device_kind
