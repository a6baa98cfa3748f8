"""What a claim is, and what it has to work with."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from inspect import cleandoc
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

import sgd_vce as vce

from .checks import Check, Equal, Rival, TendsTo

Array: TypeAlias = Any  # np.ndarray | jax.Array
Value = TypeVar("Value")

UNIT_ALPHA = 0.6
_LONGEST_EXACT = 10**12
_PATHS_DRAWN = 200


class Scale(NamedTuple):
    paths: int
    steps: int
    exact_steps: int  # for exact values that take each step in turn


SCALES = {"default": Scale(2**14, 10**4, 10**6), "full": Scale(2**20, 10**6, 10**7)}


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
        """100, 1000, … for exact values. Claims share them, and so share compiled programs."""
        return list_decades(100, _LONGEST_EXACT)

    @property
    def near_horizons(self) -> np.ndarray:
        """The first few of those, for exact values that cost O(T)."""
        return list_decades(100, self.scale.exact_steps)

    @property
    def end(self) -> int:
        """The index among the horizons at which the simulations end."""
        return int(np.searchsorted(self.horizons, self.scale.steps))

    def simulate(self, problem: vce.Problem | vce.DataProblem, **options: Any) -> vce.Run:
        options = self._add_sizes(options)
        return jax.device_get(vce.simulate(problem, jax.random.key(self.seed), **options))

    def sweep(self, name: str, problem: Any, axes: dict[str, Any], **options: Any) -> xr.Dataset:
        """A sweep's results. It is stored, so that it resumes, and a larger scale extends it."""
        out = self.folder / name if self.folder else None
        key = jax.random.key(self.seed)
        options = self._add_sizes(options)
        return vce.sweep(problem, key, axes, out=out, theory=False, progress=False, **options)

    def _add_sizes(self, options: dict[str, Any]) -> dict[str, Any]:
        defaults = {"steps": self.scale.steps, "paths": self.scale.paths, "dtype": "float32"}
        options = defaults | options
        self.notes.append("{paths:,} paths of {steps:,} steps in {dtype}".format(**options))
        return options


def share(experiment: Callable[[Lab], Value]) -> Callable[[Lab], Value]:
    """Run an experiment once for all the claims that use it."""

    @wraps(experiment)
    def run_once(lab: Lab) -> Value:
        if experiment not in lab.shared:
            earlier = len(lab.notes)
            value = experiment(lab)
            lab.shared[experiment] = value, lab.notes[earlier:]
        value, notes = lab.shared[experiment]
        lab.notes += notes
        return value

    return run_once


class Claim(NamedTuple):
    """`run(lab, left, right)` draws on two axes and returns the checks. An exploration has none."""

    id: str
    title: str
    statement: str
    setting: str
    formulas: Sequence[str]
    run: Callable[[Lab, Axes, Axes], list[Check]]


def claim(title: str, *formulas: str) -> Callable[[Callable], Claim]:
    """Make a function a claim: `check_one_step` gets the id "one-step".

    Its docstring has two paragraphs, which the report shows: the statement and the setting.
    """

    def make_claim(run: Callable) -> Claim:
        _, *words = run.__name__.split("_")
        paragraphs = cleandoc(run.__doc__ or "").split("\n\n")
        statement, setting = (" ".join(text.split()) for text in paragraphs)
        return Claim("-".join(words), title, statement, setting, formulas, run)

    return make_claim


def build_problem(error: vce.ErrorProcess, **parts: Any) -> vce.Problem:
    """The problem with H = S = Q = D = 1, α = 0.6 and θ_1 = θ*, but for the given parts."""
    defaults: dict[str, Any] = {
        "objective": vce.Quadratic(1.0),
        "noise": vce.GaussianNoise(),
        "step_size": vce.StepSize(1.0, UNIT_ALPHA),
        "theta1": 0.0,
    }
    return vce.Problem(error=error, **defaults | parts)


def compute_variances(
    problems: Iterable[vce.Problem | vce.DataProblem], horizons: Array
) -> np.ndarray:
    """The exact T Var(θ̄) of scalar problems, with a row for each problem."""
    moments = [vce.exact_moments(problem, horizons) for problem in problems]
    return np.array([row.scaled_cov[:, 0, 0] for row in moments])


def summarise_weights(problems: Iterable[vce.Problem], horizons: Array) -> vce.WeightSummary:
    """The summaries of scalar problems. Each field has a row for each problem."""
    summaries = [vce.weight_summary(problem, horizons) for problem in problems]
    columns = zip(*summaries, strict=True)
    return vce.WeightSummary(*(np.array(rows).reshape(len(summaries), -1) for rows in columns))


def compare_variances(
    lab: Lab, final: xr.Dataset, exact: np.ndarray, limits: Array, rate: Array, rival: Rival
) -> list[Check]:
    """Two checks of T Var(θ̄): a sweep's against exact values, and those against their limits."""
    name = "T Var of the average"
    simulated, se = final.scaled_cov, final.scaled_cov_se
    return [
        Equal(f"simulated {name}", simulated, exact[..., lab.end], se=se, rival=rival),
        TendsTo(f"exact {name}", exact, limits, horizons=lab.horizons, rate=rate, rival=rival),
    ]


def plot_identity(ax: Axes, left_side: Array, right_sides: dict[str, Array], xlabel: str) -> None:
    """Plot the sides of an identity, and of a false one, with a dot for each of some paths."""
    style: dict[str, Any] = {"markersize": 3, "alpha": 0.7}
    for order, (name, side) in enumerate(right_sides.items()):
        x, y = left_side[:_PATHS_DRAWN], side[:_PATHS_DRAWN]
        ax.plot(x, y, "o", label=name, zorder=3 - order, **style)
    ax.set(xlabel=xlabel, ylabel="the other side, on the same path")
    ax.legend()


def list_decades(first: int, last: int) -> np.ndarray:
    return 10 ** np.arange(round(np.log10(first)), round(np.log10(last)) + 1)


def estimate_mean(samples: Array) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the paths, which lie on the first axis, and its standard error."""
    samples = np.asarray(samples, float)
    return samples.mean(axis=0), samples.std(axis=0, ddof=1) / np.sqrt(len(samples))


def sum_reciprocals(T: Array) -> np.ndarray:
    """The harmonic numbers h_T = 1 + 1/2 + … + 1/T."""
    return np.cumsum(1 / np.arange(1, np.max(T) + 1))[np.asarray(T) - 1]
