"""The parts of a problem, from an experiment file. A table's keys are its class's arguments."""

import inspect
from collections.abc import Callable
from typing import Any

from ..core import inputs
from ..inference.resampled import Resampled
from ..model import errors, gains, methods, noise, objectives
from ..model.data import ready_made, rows
from ..model.data.plug_in import PlugInModel
from ..model.data.problem import DataProblem
from ..model.problem import Problem
from ..model.schedules import StepSize
from ..model.starts import GaussianStart
from . import spelling
from .functions import FunctionLoader


def _python_objective(
    target: Callable, gradient: Callable | None = None, minimizer: Any = None
) -> objectives.Objective:
    return objectives.Objective(target, gradient, minimizer)


def _adam(b1: Any = 0.9, b2: Any = 0.999, eps: Any = 1e-8) -> methods.Method:
    import optax

    rates = (float(methods.decay_rate(*pair)) for pair in (("b1", b1), ("b2", b2)))
    return methods.as_method(optax.scale_by_adam(*rates, float(inputs.scalar("eps", eps, above=0))))


def _python_method(target: Callable) -> Any:
    return target()


def _resampled(data: Callable) -> Resampled:
    return Resampled(data())


_KINDS: dict[str, dict[str, Callable]] = {
    "model": {
        "least_squares": ready_made.LeastSquares,
        "logistic": ready_made.Logistic,
        "poisson": ready_made.Poisson,
        "quantile": ready_made.Quantile,
        "td": ready_made.TD,
        "aggregated_linear": ready_made.AggregatedLinear,
        "aggregated_logistic": ready_made.AggregatedLogistic,
        "centred_regression": ready_made.CentredRegression,
        "control_variate_mean": ready_made.ControlVariateMean,
        "python": PlugInModel,
    },
    "rows": {
        "linear": rows.LinearRows,
        "logistic": rows.LogisticRows,
        "resampled": _resampled,
        "sampled": rows.SampledRows,
        "markov": rows.MarkovRows,
    },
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
    "method": {
        "sgd": methods.SGD,
        "momentum": methods.Momentum,
        "adam": _adam,
        "python": _python_method,
    },
}
_UNIFORM: dict[str, Callable] = {"theta1": GaussianStart, "step_size": StepSize}
_DEFAULT_KINDS = {"noise": "gaussian", "method": "sgd"}
_FUNCTION_KEYS = {"target", "gradient", "sampler", "gain", "scale", "W", "remainder"}
_FUNCTION_KEYS |= {"statistic", "loss", "hessian", "data", "step"}
PARTS = ("theta1", *_KINDS, "step_size", "project", "batch", "truth")
_PLAIN = ("project", "batch", "truth")  # They are never tables.
# For each kind of problem, the parts that it must have, and those that it may.
PROBLEMS: dict[Callable, tuple[tuple[str, ...], tuple[str, ...]]] = {
    Problem: (("theta1", "objective", "noise", "error", "step_size"), ("method", "project")),
    DataProblem: (("model", "rows", "step_size"), ("theta1", "error", "method", *_PLAIN)),
}
OPTIONS: dict[str, Any] = {"seed": 0, "burn_in": 0, "save_at": None, "dtype": "auto"}
OPTIONS |= {"control_variate": False, "theory": True, "baseline": None}
OPTIONS |= {"intervals": [], "level": 0.95, "batch_size": None}
TOP_KEYS = ("steps", "paths", *PARTS, *OPTIONS, "sweep")


def keys_of(part: str) -> list[str]:
    """Those of any kind of the part."""
    if part in _PLAIN:
        return []
    makers = _KINDS[part].values() if part in _KINDS else [_UNIFORM[part]]
    keys = (key for make in makers for key in inspect.signature(make).parameters)
    return [*dict.fromkeys(keys), *["kind"] * (part in _KINDS)]


def table(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} is {inputs.brief(value)}; write it as the table [{name}]")
    return value


def component(name: str, value: Any, load: FunctionLoader) -> Any:
    if name in ("batch", "truth") or (name == "theta1" and not isinstance(value, dict)):
        return value
    if name == "project" or (name == "step_size" and isinstance(value, str)):
        return load(name, value)
    if name in _UNIFORM:
        return _build(name, _UNIFORM[name], table(name, value), load)
    return _build(name, _maker(name, value), value, load)


def takes(name: str, value: Any, key: str) -> bool:
    """Whether the table's kind has that key."""
    return key in inspect.signature(_maker(name, value)).parameters


def _maker(name: str, value: Any) -> Callable:
    kind = spelling.entry(table(name, value), "kind", _DEFAULT_KINDS.get(name))
    return _KINDS[name][spelling.choice(f"{name}.kind", kind, _KINDS[name])]


def _build(name: str, make: Callable, table: dict[str, Any], load: FunctionLoader) -> Any:
    prefix, parameters = f"{name}.", inspect.signature(make).parameters
    known = [*parameters, "kind"] if name in _KINDS else [*parameters]
    arguments = spelling.entries(prefix, table, known, outer=TOP_KEYS)
    arguments.pop("kind", None)
    spelling.require(
        prefix, arguments, [p.name for p in parameters.values() if p.default is p.empty]
    )
    named = {"start"} if isinstance(arguments.get("start"), str) else set()
    for key in sorted((_FUNCTION_KEYS | named) & arguments.keys()):
        arguments[key] = load(prefix + key, arguments[key])
    try:
        return make(**arguments)
    except ValueError as error:
        # A model's message begins with the argument's name.
        raise ValueError(prefix + str(error).removeprefix(prefix)) from None
