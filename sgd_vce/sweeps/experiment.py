"""The experiment file. A table's keys are the arguments of the class that it builds."""

import inspect
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..model import errors, gains, inputs, noise, objectives
from ..model.problem import Problem, StepSize
from ..model.starts import GaussianStart
from . import spelling
from .functions import FunctionLoader


def _python_objective(
    target: Callable, gradient: Callable | None = None, minimizer: Any = None
) -> objectives.Objective:
    return objectives.Objective(target, gradient, minimizer)


_KINDS: dict[str, dict[str, Callable]] = {
    "objective": {
        "quadratic": objectives.Quadratic,
        "logcosh": objectives.LogCosh,
        "logistic": objectives.RidgeLogistic,
        "python": _python_objective,
    },
    "noise": {
        "gaussian": noise.GaussianNoise,
        "rademacher": noise.RademacherNoise,
        "student_t": noise.StudentTNoise,
        "sampled": noise.SampledNoise,
    },
    "error": {
        "none": errors.NoError,
        "running_mean": gains.RunningMean,
        "harmonic": gains.HarmonicGain,
        "power": gains.PowerGain,
        "custom": gains.CustomGain,
        "weights": errors.Weights,
    },
}
_DEFAULT_KINDS = {"noise": "gaussian"}
_FUNCTION_KEYS = {"target", "gradient", "sampler", "gain", "scale", "W", "remainder"}
_REQUIRED = ("steps", "paths", "theta1", "objective", "noise", "error", "step_size")
_DEFAULTS = {"seed": 0, "burn_in": 0, "save_at": None, "dtype": "float32", "control_variate": False}
_TOP_KEYS = (*_REQUIRED, *_DEFAULTS)


@dataclass(frozen=True)
class Experiment:
    """A problem and the arguments of `simulate`, which checks those that are not typed here."""

    problem: Problem
    seed: int
    dtype: str
    steps: int
    burn_in: int
    paths: Any
    save_at: Any
    control_variate: Any

    @property
    def key(self) -> np.ndarray:
        """The data of `jax.random.key(seed)`, which would compile before the checks have run."""
        return np.array([0, self.seed], np.uint32)


def read_experiment(path: Path) -> Experiment:
    """Raises ValueError, with one line that names the key and the remedy."""
    top = _DEFAULTS | spelling.entries("", _parse(path), _TOP_KEYS)
    tables = {name: _table(name, top[name]) for name in (*_KINDS, "step_size") if name in top}
    dtype = spelling.choice("dtype", top["dtype"], ("float32", "float64"))
    load = FunctionLoader(path.parent)
    # The constants in a user's file take the precision that is in force when it runs.
    with jax.enable_x64(dtype == "float64"):
        parts = {name: _component(name, table, load) for name, table in tables.items()}
        # Only now, as a key that seems to be missing may have strayed into a table.
        spelling.require("", top, _REQUIRED)
        theta1 = top["theta1"]
        if isinstance(theta1, dict):
            theta1 = _build("theta1", GaussianStart, theta1, load)
        problem = Problem(**parts, theta1=theta1)
    seed = inputs.whole_number("seed", top["seed"], 0, 2**32 - 1)
    steps = inputs.whole_number("steps", top["steps"], 1, inputs.MAX_STEPS)
    burn_in = inputs.whole_number("burn_in", top["burn_in"], 0, steps - 1)
    options = (top[name] for name in ("paths", "save_at", "control_variate"))
    return Experiment(problem, seed, dtype, steps, burn_in, *options)


def _parse(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise ValueError(f"{error.strerror}; give the path of an experiment file") from None
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.strip().split("\n")[-1]
        raise ValueError(
            f"{line.strip()[:60]!r} is not valid TOML: {error}; "
            "give each key once, quote words, close brackets, and write numbers as 0.5 or 1e6"
        ) from None


def _table(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} is {inputs.brief(value)}; write it as the table [{name}]")
    return value


def _component(name: str, table: dict[str, Any], load: FunctionLoader) -> Any:
    if name == "step_size":
        return _build(name, StepSize, table, load)
    kind = spelling.entry(table, "kind", _DEFAULT_KINDS.get(name))
    return _build(
        name, _KINDS[name][spelling.choice(f"{name}.kind", kind, _KINDS[name])], table, load
    )


def _build(name: str, make: Callable, table: dict[str, Any], load: FunctionLoader) -> Any:
    prefix, parameters = f"{name}.", inspect.signature(make).parameters
    known = [*parameters, "kind"] if name in _KINDS else [*parameters]
    arguments = spelling.entries(prefix, table, known, outer=_TOP_KEYS)
    arguments.pop("kind", None)
    spelling.require(
        prefix, arguments, [p.name for p in parameters.values() if p.default is p.empty]
    )
    for key in sorted(_FUNCTION_KEYS & arguments.keys()):
        arguments[key] = load(prefix + key, arguments[key])
    try:
        return make(**arguments)
    except ValueError as error:
        # A model's message begins with the argument's name.
        raise ValueError(prefix + str(error).removeprefix(prefix)) from None
