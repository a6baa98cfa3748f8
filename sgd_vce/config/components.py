"""The parts of a problem, from an experiment file. A table's keys are its class's arguments."""

import inspect
from collections.abc import Callable
from typing import Any

from ..core import inputs
from ..model import errors, gains, methods, noise, objectives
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
PARTS = ("theta1", *_KINDS, "step_size", "project")
REQUIRED = tuple(name for name in PARTS if name not in ("method", "project"))
OPTIONS = {"seed": 0, "burn_in": 0, "save_at": None, "dtype": "auto"}
OPTIONS |= {"control_variate": False, "theory": True}
TOP_KEYS = ("steps", "paths", *PARTS, *OPTIONS, "sweep")


def keys_of(part: str) -> list[str]:
    """Those of any kind of the part."""
    if part == "project":
        return []
    makers = _KINDS[part].values() if part in _KINDS else [_UNIFORM[part]]
    keys = (key for make in makers for key in inspect.signature(make).parameters)
    return [*dict.fromkeys(keys), *["kind"] * (part in _KINDS)]


def table(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} is {inputs.brief(value)}; write it as the table [{name}]")
    return value


def component(name: str, value: Any, load: FunctionLoader) -> Any:
    if name == "theta1" and not isinstance(value, dict):
        return value
    if name == "project" and value == {}:
        return None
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
    for key in sorted(_FUNCTION_KEYS & arguments.keys()):
        arguments[key] = load(prefix + key, arguments[key])
    try:
        return make(**arguments)
    except ValueError as error:
        # A model's message begins with the argument's name.
        raise ValueError(prefix + str(error).removeprefix(prefix)) from None
