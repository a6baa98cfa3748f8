"""What a claim is, and what it has to work with."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from inspect import cleandoc
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

import sgd_vce as vce

from .checks import Check, Equal, Rival, TendsTo

Value = TypeVar("Value")


class Scale(NamedTuple):
    paths: int
    steps: int
    exact_steps: int  # for exact values that take each step in turn


SCALES = {"default": Scale(2**14, 10**4, 10**6), "full": Scale(2**20, 10**6, 10**7)}
_LONGEST_EXACT = 10**12


@dataclass
class Lab:
    """Runs the simulations at one scale and seed, and notes their sizes for the report."""

    scale: Scale
    seed: int
    folder: Path | None = None
    notes: list[str] = field(default_factory=list)
    shared: dict[Callable, tuple[Any, list[str]]] = field(default_factory=dict)

    @property
    def horizons(self) -> np.ndarray:
        """100, 1000, … for exact values."""
        return decades(100, _LONGEST_EXACT)

    @property
    def near_horizons(self) -> np.ndarray:
        """The same for exact values that cost O(T)."""
        return decades(100, self.scale.exact_steps)

    def simulate(self, problem: vce.Problem | vce.DataProblem, **options: Any) -> vce.Run:
        options = self._sized(options)
        return jax.device_get(vce.simulate(problem, jax.random.key(self.seed), **options))

    def sweep(self, name: str, problem: Any, axes: dict[str, Any], **options: Any) -> xr.Dataset:
        """Stored under its name, so that a long one resumes, and a larger scale extends it."""
        key, out = jax.random.key(self.seed), self.folder and self.folder / name
        options = {"theory": False} | self._sized(options)
        return vce.sweep(problem, key, axes, out=out, progress=False, **options)

    def _sized(self, options: dict[str, Any]) -> dict[str, Any]:
        sized = {"steps": self.scale.steps, "paths": self.scale.paths, "dtype": "float32"} | options
        self.notes.append("{paths:,} paths of {steps:,} steps in {dtype}".format(**sized))
        return sized


def shared(experiment: Callable[[Lab], Value]) -> Callable[[Lab], Value]:
    """Run it once for all the claims that use it."""

    @wraps(experiment)
    def once(lab: Lab) -> Value:
        if experiment not in lab.shared:
            before = len(lab.notes)
            lab.shared[experiment] = experiment(lab), lab.notes[before:]
        value, notes = lab.shared[experiment]
        lab.notes += notes
        return value

    return once


class Claim(NamedTuple):
    """`run(lab, left, right)` draws on two axes and returns the checks. An exploration has none."""

    id: str
    title: str
    statement: str
    setting: str
    formulas: Sequence[str]
    run: Callable[[Lab, Axes, Axes], list[Check]]


def claim(title: str, *formulas: str) -> Callable[[Callable], Claim]:
    """The function's name is the id. Its docstring has the statement, and then the setting."""

    def made(run: Callable) -> Claim:
        statement, setting = (
            " ".join(x.split()) for x in cleandoc(run.__doc__ or "").split("\n\n")
        )
        return Claim(run.__name__.replace("_", "-"), title, statement, setting, formulas, run)

    return made


def variance_checks(
    lab: Lab,
    problems: Iterable[vce.Problem],
    final: xr.Dataset,
    limits: Any,
    rate: Any,
    rival: Rival | None = None,
) -> list[Check]:
    """T Var(θ̄) of scalar problems: their sweep against exact values, and those against limits."""
    T, name = lab.horizons, "T Var of the average"
    exact = np.array([vce.exact_moments(problem, T).scaled_cov[:, 0, 0] for problem in problems])
    at_end = exact[:, np.searchsorted(T, lab.scale.steps)]
    return [
        Equal(f"simulated {name}", final.scaled_cov, at_end, se=final.scaled_cov_se),
        TendsTo(f"exact {name}", exact, limits, horizons=T, rate=rate, rival=rival),
    ]


def decades(first: int, last: int) -> np.ndarray:
    return 10 ** np.arange(round(np.log10(first)), round(np.log10(last)) + 1)


def mean_and_se(samples: Any) -> tuple[np.ndarray, np.ndarray]:
    """Over the paths, which lie on the first axis."""
    samples = np.asarray(samples, float)
    return samples.mean(axis=0), samples.std(axis=0, ddof=1) / np.sqrt(len(samples))


def harmonic_number(T: Any) -> np.ndarray:
    return np.cumsum(1 / np.arange(1, np.max(T) + 1))[np.asarray(T) - 1]


def unit_problem(error: vce.ErrorProcess, **parts: Any) -> vce.Problem:
    """H = S = Q = D = 1, α = 0.6 and θ_1 = θ*, but for the given parts."""
    unit: Any = {"objective": vce.Quadratic(1.0), "noise": vce.GaussianNoise(), "theta1": 0.0}
    return vce.Problem(**unit | {"step_size": vce.StepSize(1.0, 0.6), "error": error} | parts)
