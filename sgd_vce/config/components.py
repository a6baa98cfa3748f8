"""Build the parts of a problem from the tables of an experiment file.

A table's keys are its class's arguments. Words match whatever their case, spaces and hyphens, and a
user's function or class is named as "file.py:function".
"""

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
from ..inference.linearisation import Resampled
from ..model import errors, gains, methods, noise, objectives, ready_made, rows
from ..model.names import list_numbers
from ..model.plug_in import PlugInModel
from ..model.schedules import StepSize
from ..model.starts import GaussianStart
from ..statistics.copies import Bootstrap, HulC, TStatistic
from ..study import INTERVALS

# These four stand in for classes whose arguments a file spells in another way.


def _make_objective(
    target: Callable, gradient: Callable | None = None, minimizer: Any = None
) -> objectives.Objective:
    return objectives.Objective(target, gradient, minimizer)


def _make_adam(b1: Any = 0.9, b2: Any = 0.999, eps: Any = 1e-8) -> methods.Method:
    import optax

    b1 = float(methods.as_decay_rate("b1", b1))
    b2 = float(methods.as_decay_rate("b2", b2))
    eps = float(inputs.as_scalar("eps", eps, above=0))
    return methods.as_method(optax.scale_by_adam(b1, b2, eps))


def _call_target(target: Callable, **arguments: Any) -> Any:
    return target(**arguments)


def _make_resampled(data: Callable) -> Resampled:
    return Resampled(data())


# For each part that comes in several kinds, what builds each kind.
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
        "resampled": _make_resampled,
        "sampled": rows.SampledRows,
        "markov": rows.MarkovRows,
    },
    "objective": {
        "quadratic": objectives.Quadratic,
        "logcosh": objectives.LogCosh,
        "logistic": objectives.RidgeLogistic,
        "python": _make_objective,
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
        "adam": _make_adam,
        "python": _call_target,
    },
}
_INTERVAL_KINDS: dict[str, Callable] = {
    "bootstrap": Bootstrap,
    "t_statistic": TStatistic,
    "hulc": HulC,
    "python": _call_target,
}
_DEFAULT_KINDS = {"noise": "gaussian", "method": "sgd"}
# A table of one of these parts always builds the same class, so it has no key "kind".
_ONE_KIND: dict[str, Callable] = {"theta1": GaussianStart, "step_size": StepSize}
_NEVER_TABLES = ("project", "batch", "truth")
# The value of one of these keys names a user's function.
_FUNCTION_KEYS = {"target", "gradient", "sampler", "gain", "scale", "W", "remainder"}
_FUNCTION_KEYS |= {"statistic", "loss", "hessian", "data", "step", "nuisance_gradient"}

PARTS = ("theta1", *_KINDS, "step_size", *_NEVER_TABLES)
# The other keys that a file may give above its first table, with their defaults.
OPTIONS: dict[str, Any] = {
    "seed": 0,
    "burn_in": 0,
    "save_at": None,
    "dtype": "auto",
    "control_variate": False,
    "theory": True,
    "baseline": None,
    "intervals": [],
    "level": 0.95,
    "batch_size": None,
    "contrast": None,
    "trajectories": 0,
}
TOP_KEYS = ("steps", "paths", *PARTS, *OPTIONS, "sweep")

_IMPORTING = RLock()  # A sweep's theory may call a user's function while its simulation does.

# Parts


def build_part(name: str, value: Any, load: "FunctionLoader") -> Any:
    """Return the part of a problem that the file gives under `name`."""
    if name in ("batch", "truth") or (name == "theta1" and not isinstance(value, dict)):
        return value
    if name == "project" or (name == "step_size" and isinstance(value, str)):
        return load(name, value)

    table = check_table(name, value)
    if name in _ONE_KIND:
        return _build(f"{name}.", _ONE_KIND[name], table, load)
    return _build_kind(name, _KINDS[name], table, load)


def build_interval(value: Any, load: "FunctionLoader") -> Any:
    """Return the name or the object for an entry of `intervals`."""
    if isinstance(value, str) and ".py" in value:
        value = {"kind": "python", "target": value}
    if isinstance(value, dict):
        return _build_kind("intervals", _INTERVAL_KINDS, value, load)
    return match_choice("an entry of intervals", value, INTERVALS)


def _build_kind(name: str, kinds: dict[str, Callable], table: dict, load: "FunctionLoader") -> Any:
    """Return what the table's key "kind" chooses, built from its other keys."""
    kind = match_choice(f"{name}.kind", get_entry(table, "kind", _DEFAULT_KINDS.get(name)), kinds)
    return _build(f"{name}.", kinds[kind], drop_keys(table, ["kind"]), load, ["kind"])


def _build(
    prefix: str,
    make: Callable,
    table: dict,
    load: "FunctionLoader",
    also_known: Collection[str] = (),
) -> Any:
    """Return `make`'s result for the table's keys. `prefix` leads a key in an error."""
    parameters = _list_parameters(make)
    functions = _FUNCTION_KEYS
    target = get_entry(table, "target")
    if make is _call_target and target is not None:  # The other keys are the target's own.
        parameters |= _list_parameters(load.find(prefix + "target", target)[1])
        functions = {"target"}
    arguments = match_keys(prefix, table, [*parameters, *also_known], top_keys=TOP_KEYS)
    require_keys(prefix, arguments, [key for key, x in parameters.items() if x.default is x.empty])
    for key, given in sorted(arguments.items()):
        # A chain's start is either a state, or the name of a function that draws one.
        if key in functions or (key == "start" and isinstance(given, str)):
            arguments[key] = load(prefix + key, given)
        elif type(given) is int and parameters[key].annotation in (float, "float"):
            arguments[key] = float(given)  # A user's class would take 1 and 1.0 for two programs.
    try:
        return make(**arguments)
    except ValueError as error:
        # A model's message begins with the argument's name.
        raise ValueError(prefix + str(error).removeprefix(prefix)) from None


def _list_parameters(make: Callable) -> dict[str, inspect.Parameter]:
    """Return the parameters that have names of their own."""
    parameters = inspect.signature(make).parameters.items()
    return {name: x for name, x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}


def list_keys(part: str) -> list[str]:
    """Return the keys that a table of the part may have, whatever its kind."""
    if part in _NEVER_TABLES:
        return []
    if part in _ONE_KIND:
        return list(inspect.signature(_ONE_KIND[part]).parameters)
    keys: dict[str, Any] = {}
    for make in _KINDS[part].values():
        keys |= _list_parameters(make)
    return [*keys, "kind"]


def check_table(name: str, value: Any) -> dict[str, Any]:
    """Return `value`, which must be a table."""
    if not isinstance(value, dict):
        raise ValueError(f"{name} is {inputs.abridge(value)}; write it as the table [{name}]")
    return value


# Words


def match_choice(key: str, value: Any, known: Collection[str]) -> str:
    """Return the known word that `value` spells. `key` names the value in an error."""
    if value is None:
        raise ValueError(f"{key} is missing; use one of {', '.join(known)}")
    name = find_match(str(value), known)
    if name is None:
        raise ValueError(f"{key} is {inputs.abridge(value)}; {_suggest(str(value), known)}")
    return name


def match_keys(
    prefix: str, table: Mapping[str, Any], known: Collection[str], top_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Return the table with each key spelt as in `known`. `prefix` leads a key in an error."""
    matched: dict[str, Any] = {}
    for key, value in table.items():
        name = find_match(key, known)
        if name is None:
            # TOML puts a key that is added at the end of a file into the last table.
            has_strayed = find_match(key, top_keys)
            remedy = "move it above the first table" if has_strayed else _suggest(key, known)
            raise ValueError(f"{prefix}{key} is not a known key; {remedy}")
        if name in matched:
            raise ValueError(f"{prefix}{name} is given twice; remove one")
        matched[name] = value
    return matched


def require_keys(prefix: str, given: Collection[str], required: Collection[str]) -> None:
    """Raise an error that names all the required keys that are not given."""
    missing = [prefix + name for name in required if name not in given]
    if missing:
        verb, pronoun = ("is", "it") if len(missing) == 1 else ("are", "them")
        raise ValueError(f"{', '.join(missing)} {verb} missing; add {pronoun}")


def get_entry(table: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """Return the value of the first key that spells `name`, or else `default`."""
    return next((value for key, value in table.items() if find_match(key, [name])), default)


def drop_keys(table: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return the table without the keys that spell any of `names`."""
    return {key: value for key, value in table.items() if not find_match(key, names)}


def find_match(word: str, known: Collection[str]) -> str | None:
    return next((name for name in known if _normalise(name) == _normalise(word)), None)


def _suggest(word: str, known: Collection[str]) -> str:
    """Return the remedy for an unknown word: the closest known one, or else all of them."""
    names = {_normalise(name): name for name in known}
    close = get_close_matches(_normalise(word), names, n=1)
    return f"did you mean {names[close[0]]}?" if close else f"use one of {', '.join(known)}"


def _normalise(word: str) -> str:
    return re.sub(r"[\s_-]", "", word).casefold()


# A user's functions


class FunctionLoader:
    """Loads "file.py:function". It finds files relative to `folder`, and runs each of them once.

    With `shows_numbers`, a callable that holds numbers, such as a `Schedule` or a `Partial`, comes
    as it is, so that they can be tuned. A stored sweep knows it only as a plain function.
    """

    def __init__(self, folder: Path, shows_numbers: bool = False) -> None:
        self.folder = folder
        self.shows_numbers = shows_numbers
        self.neighbours: dict[Path, _Neighbours] = {}
        self.modules: dict[Path, dict[str, Any]] = {}
        self.functions: dict[tuple[str, str], Callable] = {}

    def __call__(self, key: str, target: Any) -> Callable:
        """Return the function that `target` names. Its errors name the experiment's `key`."""
        # It is the same object each time, so that cells which name one function run together.
        if (key, str(target)) not in self.functions:
            self.functions[key, str(target)] = self._load(key, target)
        return self.functions[key, str(target)]

    def find(self, key: str, target: Any) -> tuple[Path, Callable]:
        """Return the file that `target` names, and its function or class."""
        file, _, name = map(str.strip, str(target).rpartition(":"))
        if not file.endswith(".py"):
            raise ValueError(f'{key} is {inputs.abridge(target)}; give "file.py:function"')
        path = (self.folder / Path(file).expanduser()).resolve()
        if not path.is_file():
            raise ValueError(f"{key} names {path}, which is not a file; correct the path")
        neighbours = self.neighbours.setdefault(path.parent, _Neighbours(path.parent))
        if path not in self.modules:
            with _explain_errors(key, path), _IMPORTING, neighbours.put_on_path():
                self.modules[path] = runpy.run_path(str(path))
        function = self.modules[path].get(name)
        if not callable(function):
            raise ValueError(f"{key} names {name}, but {file} has no such function; define it")
        return path, function

    @contextmanager
    def explain_errors(self, key: str) -> Iterator[None]:
        """Give one line for an error in a user's class, whose methods are called directly."""
        try:
            yield
        except Exception as error:
            files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
            paths = [path for path in files if path in self.modules]
            if isinstance(error, ValueError) or not paths:  # A ValueError is one line already.
                raise
            with _explain_errors(key, paths[-1]):
                raise

    def _load(self, key: str, target: Any) -> Callable:
        path, function = self.find(key, target)
        if self.shows_numbers and any(list_numbers(function)):
            return function
        neighbours = self.neighbours[path.parent]

        def call(*arguments: Any, **keywords: Any) -> Any:
            # The function may import its neighbours only when it is called.
            with _explain_errors(key, path), _IMPORTING, neighbours.put_on_path():
                return function(*arguments, **keywords)

        return call


class _Neighbours:
    """The modules in one folder. Like a script's, they come first, but only for its own files."""

    def __init__(self, folder: Path) -> None:
        self.folders = [str(folder)]  # and whatever its files add to `sys.path`
        self.modules: dict[str, ModuleType] = {}

    @contextmanager
    def put_on_path(self) -> Iterator[None]:
        """Make the modules importable, and afterwards hide them from every other folder."""
        old_path = list(sys.path)
        old_names = set(sys.modules)
        sys.path[:0] = self.folders
        for name, module in self.modules.items():
            sys.modules.setdefault(name, module)
        try:
            yield
        finally:
            self.folders += [entry for entry in sys.path if entry not in old_path + self.folders]
            new_names = sys.modules.keys() - old_names
            packages = {name for name in new_names if "." not in name and self._has_module(name)}
            # An installed library that was first imported here stays for everybody.
            for name in new_names:
                if name.partition(".")[0] in packages:
                    self.modules[name] = sys.modules.pop(name)
            sys.path[:] = old_path

    def _has_module(self, name: str) -> bool:
        """Return whether an imported module or package came from one of these folders."""
        spec = getattr(sys.modules[name], "__spec__", None)
        if spec is None:
            return False
        places = spec.submodule_search_locations or [spec.origin or ""]
        return any(Path(place).parent in map(Path, self.folders) for place in places)


@contextmanager
def _explain_errors(key: str, path: Path) -> Iterator[None]:
    """Turn any error into a ValueError that names the key, and the line of the user's file."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"line {lines[-1]} of {path.name}" if lines else path.name
        summary = str(error).partition("\n")[0]
        raise ValueError(
            f"{key} raised {type(error).__name__}: {summary}; correct {place}"
        ) from error
