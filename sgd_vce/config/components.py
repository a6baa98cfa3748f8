"""TODO"""

import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Any

from ..core import inputs
from ..core.inputs import brief
from ..inference.linearisation import Resampled
from ..model import errors, gains, methods, noise, objectives, ready_made, rows
from ..model.data_problem import DataProblem
from ..model.plug_in import PlugInModel
from ..model.problem import Problem
from ..model.schedules import StepSize
from ..model.starts import GaussianStart

# SECTION: Match the words of an experiment file to the known ones, whatever their case and hyphens.


def _bare(word: str) -> str:
    return re.sub(r"[\s_-]", "", word).casefold()


def _match(word: str, known: Collection[str]) -> str | None:
    return next((name for name in known if _bare(name) == _bare(word)), None)


def _remedy(word: str, known: Collection[str]) -> str:
    names = {_bare(name): name for name in known}
    close = get_close_matches(_bare(word), names, n=1)
    return f"did you mean {names[close[0]]}?" if close else f"use one of {', '.join(known)}"


def choice(key: str, value: Any, known: Collection[str]) -> str:
    """The known word that `value` spells."""
    if value is None:
        raise ValueError(f"{key} is missing; use one of {', '.join(known)}")
    if name := _match(str(value), known):
        return name
    raise ValueError(f"{key} is {brief(value)}; {_remedy(str(value), known)}")


def entry(table: Mapping[str, Any], name: str, default: Any) -> Any:
    return next((value for key, value in table.items() if _match(key, [name])), default)


def without(table: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if not _match(key, names)}


def entries(
    prefix: str, table: Mapping[str, Any], known: Collection[str], outer: Collection[str] = ()
) -> dict[str, Any]:
    """The table under its keys' known names. The `outer` keys belong at the top of the file."""
    found: dict[str, Any] = {}
    for key, value in table.items():
        name = _match(key, known)
        if name is None:
            remedy = "move it above the first table" if _match(key, outer) else _remedy(key, known)
            raise ValueError(f"{prefix}{key} is not a known key; {remedy}")
        if name in found:
            raise ValueError(f"{prefix}{name} is given twice; remove one")
        found[name] = value
    return found


def require(prefix: str, table: Mapping[str, Any], required: Collection[str]) -> None:
    if missing := [prefix + name for name in required if name not in table]:
        verb, pronoun = ("is", "it") if len(missing) == 1 else ("are", "them")
        raise ValueError(f"{', '.join(missing)} {verb} missing; add {pronoun}")


# SECTION: Load the user's functions that an experiment file names as "file.py:function".

_IMPORTING = RLock()  # A sweep's theory may call a user's function while its simulation does.


class FunctionLoader:
    """Finds files relative to `folder`, and runs each of them once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.neighbours: dict[Path, _Neighbours] = {}
        self.modules: dict[Path, dict[str, Any]] = {}
        self.functions: dict[tuple[str, str], Callable] = {}

    def __call__(self, key: str, target: Any) -> Callable:
        """The same object each time, so that cells which name one function run together."""
        if (key, str(target)) not in self.functions:
            self.functions[key, str(target)] = self._load(key, target)
        return self.functions[key, str(target)]

    def _load(self, key: str, target: Any) -> Callable:
        file, _, name = (part.strip() for part in str(target).rpartition(":"))
        if not file.endswith(".py"):
            raise ValueError(f'{key} is {brief(target)}; give "file.py:function"')
        path = (self.folder / Path(file).expanduser()).resolve()
        if not path.is_file():
            raise ValueError(f"{key} names {path}, which is not a file; correct the path")
        neighbours = self.neighbours.setdefault(path.parent, _Neighbours(path.parent))
        if path not in self.modules:
            with _blamed_on(key, path), neighbours.importable():
                self.modules[path] = runpy.run_path(str(path))
        if not callable(function := self.modules[path].get(name)):
            raise ValueError(f"{key} names {name}, but {file} has no such function; define it")

        def blamed(*arguments: Any) -> Any:
            with _blamed_on(key, path), neighbours.importable():  # It may import when it is called.
                return function(*arguments)

        return blamed


class _Neighbours:
    """The modules in one folder. Like a script's, they come first, but only for its own files."""

    def __init__(self, folder: Path) -> None:
        self.search = [str(folder)]  # and whatever its files add to `sys.path`
        self.modules: dict[str, ModuleType] = {}

    @contextmanager
    def importable(self) -> Iterator[None]:
        with _IMPORTING:
            yield from self._on_the_path()

    def _on_the_path(self) -> Iterator[None]:
        path, before = list(sys.path), set(sys.modules)
        sys.path[:0] = self.search
        sys.modules.update({k: x for k, x in self.modules.items() if k not in before})
        try:
            yield
        finally:
            self.search += [entry for entry in sys.path if entry not in path + self.search]
            new = sys.modules.keys() - before
            own = {name for name in new if "." not in name and self._holds(name)}
            for name in filter(lambda name: name.partition(".")[0] in own, new):
                self.modules[name] = sys.modules.pop(name)
            sys.path[:] = path

    def _holds(self, name: str) -> bool:
        spec = getattr(sys.modules[name], "__spec__", None)
        places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
        return any(Path(x).parent == Path(folder) for x in places for folder in self.search)


@contextmanager
def _blamed_on(key: str, path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        where = f"line {lines[-1]} of {path.name}" if lines else path.name
        summary = str(error).partition("\n")[0]
        raise ValueError(
            f"{key} raised {type(error).__name__}: {summary}; correct {where}"
        ) from error


# SECTION: The parts of a problem, from an experiment file. A table's keys are its class's arguments.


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
    kind = entry(table(name, value), "kind", _DEFAULT_KINDS.get(name))
    return _KINDS[name][choice(f"{name}.kind", kind, _KINDS[name])]


def _build(name: str, make: Callable, table: dict[str, Any], load: FunctionLoader) -> Any:
    prefix, parameters = f"{name}.", inspect.signature(make).parameters
    known = [*parameters, "kind"] if name in _KINDS else [*parameters]
    arguments = entries(prefix, table, known, outer=TOP_KEYS)
    arguments.pop("kind", None)
    require(prefix, arguments, [p.name for p in parameters.values() if p.default is p.empty])
    named = {"start"} if isinstance(arguments.get("start"), str) else set()
    for key in sorted((_FUNCTION_KEYS | named) & arguments.keys()):
        arguments[key] = load(prefix + key, arguments[key])
    try:
        return make(**arguments)
    except ValueError as error:
        # A model's message begins with the argument's name.
        raise ValueError(prefix + str(error).removeprefix(prefix)) from None
