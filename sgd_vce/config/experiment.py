"""Read an experiment file, with its optional [sweep] table, into the spec of a sweep."""

import re
import tomllib
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..core import inputs
from ..core.arrays import FLOAT64
from ..core.stack import Stack
from ..engine.options import read_dtype
from ..engine.plan import measure_footprint
from ..model.data_problem import AnyProblem, DataProblem
from ..model.problem import Problem
from ..study import Study
from ..sweeps.grid import HORIZON_AXES, as_text, build_grid
from ..sweeps.spec import (
    DEFAULTS,
    KEPT,
    Spec,
    check_truth_stays,
    keep_error_settings,
    make_lost_error,
)
from .components import (
    OPTIONS,
    PARTS,
    TOP_KEYS,
    FunctionLoader,
    build_interval,
    build_part,
    check_table,
    drop_keys,
    find_match,
    get_entry,
    list_keys,
    match_choice,
    match_keys,
    require_keys,
)

# For each kind of problem, the parts that it must have, and those that it may.
_REQUIRED = {
    Problem: ("theta1", "objective", "noise", "error", "step_size"),
    DataProblem: ("model", "rows", "step_size"),
}
_OPTIONAL = {
    Problem: ("method", "project"),
    DataProblem: ("theta1", "error", "method", "project", "batch", "truth"),
}


def read_experiment(
    path: Path, default_dtype: np.dtype | None = None, shows_numbers: bool = False
) -> Spec:
    """Return the checked spec of a file. `default_dtype` serves if the file leaves that open.

    `shows_numbers` is as for a `FunctionLoader`.

    Raises:
        ValueError: with one line that names the key and the remedy.
    """
    top = OPTIONS | match_keys("", _parse_toml(path), TOP_KEYS)
    axes = _read_axes(check_table("sweep", top.get("sweep", {})))
    _check_nothing_lost(top, axes)
    dtype_name = match_choice("dtype", top["dtype"], ("auto", "float32", "float64"))
    dtype = default_dtype if dtype_name == "auto" else np.dtype(dtype_name)
    swept, load = set(map(_get_part, axes)), FunctionLoader(path.parent, shows_numbers)
    builder = _ProblemBuilder(top, swept, load)

    # The constants in a user's file take the precision that is in force when it runs.
    with jax.enable_x64(read_dtype(dtype) == FLOAT64):
        study = _read_study(top, load)
        for name in builder.names:
            if name not in swept:
                builder.add_part(name, {})
        # This comes after the parts, as a key that seems to be missing may have strayed into one.
        require_keys("", [*top, *swept], ("steps", "paths", *_REQUIRED[builder.kind]))
        grid = build_grid(axes, builder.build_cell, top.get("steps"), top["burn_in"])

    # This is the data of `jax.random.key(seed)`, which would compile before the checks have run.
    key = np.array([0, inputs.as_whole_number("seed", top["seed"], 0, 2**32 - 1)], np.uint32)
    spec = Spec.from_options(
        grid, key, top["paths"], top["save_at"], dtype, top["control_variate"], top["theory"]
    )
    spec = spec.with_statistics(study).with_baseline(_read_baseline(top["baseline"]))
    if study.objects:  # This traces them, while a mistake can still be put down to its file.
        with load.explain_errors("intervals"):
            blank = spec.make_uncentred_dynamics(grid.problem(0))
            measure_footprint(Stack(blank), spec.make_save_at(0), 1)
    spec = spec.with_trajectories(top["trajectories"])
    return spec._replace(reread=partial(read_experiment, path))


class _ProblemBuilder:
    """Builds the problem of any cell. A part is built once for all the cells that agree on it."""

    def __init__(self, top: dict[str, Any], swept: Collection[str], load: FunctionLoader) -> None:
        self.top = top
        self.load = load
        self.parts: dict[tuple, Any] = {}
        self.names = [name for name in PARTS if name in top or name in swept]
        self.kind = DataProblem if "model" in self.names or "rows" in self.names else Problem
        required = _REQUIRED[self.kind]
        for name in self.names:
            if name not in required + _OPTIONAL[self.kind]:
                # The second required part is "objective" or "rows", which tells the kinds apart.
                raise ValueError(
                    f"{name} does not go with {required[1]}; "
                    "use either [objective] and [noise], or [model] and [rows]"
                )

    def build_cell(self, values: dict[str, Any]) -> AnyProblem:
        """Return the problem with these values of the axes, which must leave its truth in place."""
        problem = self._build_problem(values)
        if "truth" not in values:
            others = {
                axis: values[axis] for axis in values if _get_part(axis) not in ("model", "rows")
            }
            check_truth_stays(problem, values, partial(self._build_problem, others))
        return problem

    def _build_problem(self, values: dict[str, Any]) -> AnyProblem:
        keys = {name: self.add_part(name, values) for name in self.names}
        with self.load.explain_errors("method"):
            problem = self.kind(**{name: self.parts[key] for name, key in keys.items()})
        # The problem has traced the user's functions, so later cells need not.
        for name, key in keys.items():
            self.parts[key] = getattr(problem, name)
        return problem

    def add_part(self, name: str, values: dict[str, Any]) -> tuple:
        """Build a part with these values of the axes if it is new. Return its key in `parts`."""
        changes = {axis: value for axis, value in values.items() if _get_part(axis) == name}
        # Tables cannot be hashed, but the axes keep each value alive.
        key = (name, *map(id, changes.values()))
        if key not in self.parts:
            written = self.top.get(name, {})
            part = build_part(name, _apply_changes(name, written, changes), self.load)
            if "error" in changes:
                part = keep_error_settings(self._build_kept_error(written), part)
            self.parts[key] = part
        return key

    def _build_kept_error(self, written: Any) -> Any:
        """Return an error with what the file's [error] hands on to the swept ones."""
        # That table need not have a kind of its own, and a harmonic gain takes all these keys.
        table = {"kind": "harmonic", "c": 1}
        for key in KEPT:
            value = get_entry(check_table("error", written), key)
            if value is not None:
                table[key] = value
        return build_part("error", table, self.load)


def _get_part(axis: str) -> str:
    """Return the part that an axis changes, such as "error" for "error.c"."""
    return axis.partition(".")[0]


def _apply_changes(name: str, written: Any, changes: dict[str, Any]) -> Any:
    """Return a part as the file has it, with first the whole and then single keys replaced."""
    whole = changes.get(name, written)
    entries = {axis.partition(".")[2]: value for axis, value in changes.items() if axis != name}
    if not entries:
        return whole
    if name == "theta1" and not isinstance(whole, dict):
        whole = {"mean": whole}
    return drop_keys(check_table(name, whole), entries) | entries


def _check_nothing_lost(top: dict[str, Any], axes: dict[str, Any]) -> None:
    """Refuse an axis of whole parts that would put a value of the file back to its default."""
    # `sweep` sees only built parts. A file also shows a default that was given on purpose.
    for name, default in DEFAULTS.items():
        part, key = name.split(".")
        if isinstance(axes.get(part), dict) and name not in axes:
            written = get_entry(check_table(part, top.get(part, {})), key, default)
            is_left_out = all(get_entry(table, key) is None for table in axes[part].values())
            if written != default and is_left_out:
                raise make_lost_error(name)


def _read_study(top: dict[str, Any], load: FunctionLoader) -> Study:
    listed = top["intervals"] if isinstance(top["intervals"], list) else [top["intervals"]]
    intervals = [build_interval(entry, load) for entry in listed]
    return Study.from_options(intervals, top["level"], top["batch_size"], top["contrast"])


def _read_axes(table: dict[str, Any]) -> dict[str, Any]:
    """Return the values of each axis in the [sweep] table."""
    axes = {}
    for written, values in _flatten(table):
        axis = _match_axis("sweep", written)
        if axis in axes:
            raise ValueError(f"sweep.{axis} is given twice; remove one")
        is_list_of_tables = isinstance(values, list) and set(map(type, values)) == {dict}
        axes[axis] = _label_tables(axis, values) if is_list_of_tables else values
    return axes


def _label_tables(axis: str, tables: list[dict]) -> dict[str, dict]:
    """Return the tables by their labels. A table may name itself with the key `label`."""
    by_label = {}
    for written in tables:
        table = drop_keys(written, ["label"])
        label = str(get_entry(written, "label", as_text(table)))
        if label in by_label:
            raise ValueError(f"sweep.{axis} has {label} twice; remove one, or give each a label")
        by_label[label] = table
    return by_label


def _read_baseline(table: Any) -> dict[str, Any] | None:
    if table is None:
        return None
    entries = _flatten(check_table("baseline", table))
    return {_match_axis("baseline", written): value for written, value in entries}


def _match_axis(table_name: str, written: str) -> str:
    """Return the axis that a key of [sweep] or [baseline] spells."""
    part, dot, key = written.partition(".")
    (part,) = match_keys(f"{table_name}.", {part: None}, PARTS if dot else PARTS + HORIZON_AXES)
    # A user's method has keys of its own, which are checked when it is built.
    if dot and (part != "method" or find_match(key, list_keys(part))):
        (key,) = match_keys(f"{table_name}.{part}.", {key: None}, list_keys(part))
    return part + dot + key


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted name in a table with its value."""
    for key, value in table.items():
        if isinstance(value, dict):  # TOML reads error.c, with no quotes, as a table in a table.
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _parse_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")  # Some editors begin with a byte order mark.
        return tomllib.loads(text)
    except OSError as error:
        raise ValueError(f"{error.strerror}; give the path of an experiment file") from None
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        # An error at the end of the file has no line number.
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.strip().split("\n")[-1]
        raise ValueError(
            f"{line.strip()[:60]!r} is not valid TOML: {error}; "
            "give each key once, quote words, close brackets, and write numbers as 0.5 or 1e6"
        ) from None
