"""The experiment file, with its optional [sweep] table."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..core import inputs
from ..core.arrays import FLOAT64
from ..engine.options import checked_dtype
from ..model.data_problem import AnyProblem, DataProblem
from ..model.problem import Problem
from ..study import INTERVALS, Study
from ..sweeps import sweep as whole_parts
from ..sweeps.grid import HORIZON_AXES, as_text, build_grid
from ..sweeps.spec import Spec
from . import components
from . import components as spelling
from .components import OPTIONS, PARTS, PROBLEMS, TOP_KEYS, FunctionLoader


def read_experiment(path: Path, chosen: np.dtype | None = None) -> Spec:
    """`chosen` is the precision if the file leaves that open.

    Raises:
        ValueError: with one line that names the key and the remedy.
    """
    top = OPTIONS | spelling.entries("", _parse(path), TOP_KEYS)
    axes = _axes(components.table("sweep", top.get("sweep", {})))
    _check_nothing_lost(top, axes)
    dtype = spelling.choice("dtype", top["dtype"], ("auto", "float32", "float64"))
    given = chosen if dtype == "auto" else np.dtype(dtype)
    swept = {axis.partition(".")[0] for axis in axes}
    parts = [name for name in PARTS if name in top or name in swept]
    kind, study = DataProblem if {"model", "rows"} & {*parts} else Problem, _study(top)
    for name in (name for name in parts if name not in sum(PROBLEMS[kind], ())):
        remedy = "use either [objective] and [noise], or [model] and [rows]"
        raise ValueError(f"{name} does not go with {PROBLEMS[kind][0][1]}; {remedy}")
    load, built = FunctionLoader(path.parent), dict[tuple, Any]()

    def key_of(name: str, values: dict[str, Any]) -> tuple:
        """Of a part in `built`. It is built once for all the cells that agree on it."""
        own = {axis: x for axis, x in values.items() if axis.partition(".")[0] == name}
        if (key := (name, *map(id, own.values()))) not in built:
            built[key] = components.component(name, _changed(name, top.get(name, {}), own), load)
        return key

    def build_problem(values: dict[str, Any]) -> AnyProblem:
        keys = {name: key_of(name, values) for name in parts}
        problem = kind(**{name: built[key] for name, key in keys.items()})
        # The problem has traced the user's functions, so later cells need not.
        built.update({key: getattr(problem, name) for name, key in keys.items()})
        return problem

    def problem_at(values: dict[str, Any]) -> AnyProblem:
        problem = build_problem(values)
        others = {k: x for k, x in values.items() if k.partition(".")[0] not in ("model", "rows")}
        if "truth" not in values:
            whole_parts.check_truth_stays(problem, values, lambda: build_problem(others))
        return problem

    # The constants in a user's file take the precision that is in force when it runs.
    with jax.enable_x64(checked_dtype(given) == FLOAT64):
        for name in filter(lambda name: name in top and name not in swept, PARTS):
            key_of(name, {})
        # Only now, as a key that seems to be missing may have strayed into a table.
        spelling.require("", top | dict.fromkeys(swept), ("steps", "paths", *PROBLEMS[kind][0]))
        grid = build_grid(axes, problem_at, top.get("steps"), top["burn_in"])
    # The data of `jax.random.key(seed)`, which would compile before the checks have run.
    key = np.array([0, inputs.whole_number("seed", top["seed"], 0, 2**32 - 1)], np.uint32)
    options = top["save_at"], given, top["control_variate"], top["theory"]
    spec = Spec.of(grid, key, top["paths"], *options).measuring(study)
    spec = spec.compared_with(_baseline(top["baseline"]))
    return spec._replace(reread=partial(read_experiment, path))


def _study(top: dict[str, Any]) -> Study:
    listed = top["intervals"] if isinstance(top["intervals"], list) else [top["intervals"]]
    names = [spelling.choice("an entry of intervals", name, INTERVALS) for name in listed]
    return Study.of(names, top["level"], top["batch_size"])


def _changed(name: str, value: Any, swept: dict[str, Any]) -> Any:
    """A part's table, with first the whole and then single keys replaced."""
    value, own = swept.get(name, value), value
    if name == "error" and name in swept:
        kept = {
            key: spelling.entry(components.table(name, own), key, None) for key in whole_parts.KEPT
        }
        kept = {k: x for k, x in kept.items() if x is not None and components.takes(name, value, k)}
        value = spelling.without(kept, components.table(name, value)) | value
    keys = {axis.partition(".")[2]: x for axis, x in swept.items() if axis != name}
    if not keys:
        return value
    value = {"mean": value} if name == "theta1" and not isinstance(value, dict) else value
    return spelling.without(components.table(name, value), keys) | keys


def _check_nothing_lost(top: dict[str, Any], axes: dict[str, Any]) -> None:
    for name, default in whole_parts.DEFAULTS.items():
        part, key = name.split(".")
        if isinstance(axes.get(part), dict) and name not in axes:
            own = spelling.entry(components.table(part, top.get(part, {})), key, default)
            given = (spelling.entry(table, key, None) is not None for table in axes[part].values())
            if own != default and not any(given):
                raise whole_parts.lost(name)


def _axes(table: dict[str, Any]) -> dict[str, Any]:
    axes = {}
    for written, values in _flattened(table):
        if (axis := _axis_name("sweep", written)) in axes:
            raise ValueError(f"sweep.{axis} is given twice; remove one")
        axes[axis] = _labelled(axis, values)
    return axes


def _axis_name(table: str, written: str) -> str:
    part, dot, key = written.partition(".")
    (name,) = spelling.entries(f"{table}.", {part: None}, PARTS if dot else PARTS + HORIZON_AXES)
    if dot:
        (key,) = spelling.entries(f"{table}.{name}.", {key: None}, components.keys_of(name))
    return name + dot + key


def _baseline(given: Any) -> dict[str, Any] | None:
    if given is None:
        return None
    entries = _flattened(components.table("baseline", given))
    return {_axis_name("baseline", written): value for written, value in entries}


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads error.c, with no quotes, as a table in a table."""
    for key, value in table.items():
        yield from (
            _flattened(value, f"{prefix}{key}.")
            if isinstance(value, dict)
            else [(prefix + key, value)]
        )


def _labelled(axis: str, values: Any) -> Any:
    """A table in a list may name itself with `label`."""
    if not isinstance(values, list) or set(map(type, values)) != {dict}:
        return values
    tables = [spelling.without(table, ["label"]) for table in values]
    labels = [
        str(spelling.entry(x, "label", as_text(table)))
        for x, table in zip(values, tables, strict=True)
    ]
    for label in Counter(labels) - Counter(set(labels)):
        raise ValueError(f"sweep.{axis} has {label} twice; remove one, or give each a label")
    return dict(zip(labels, tables, strict=True))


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
