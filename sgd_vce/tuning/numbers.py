"""The numbers that `over` names: their ranges, and how new values get into a problem."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..core import inputs
from ..core.arrays import Number, Tree, get_namespace, make_unrelated
from ..core.functions import as_given
from ..model.data_problem import AnyProblem
from ..model.names import apply_changes, get_value, is_numeric, list_numbers
from ..model.parts import name_part
from ..theory.hypotheses import HypothesisError

# The built-in names, which need no range.
D, ALPHA, OFFSET, BETA = "step_size.D", "step_size.alpha", "step_size.offset", "method.beta"
C, A, RHO = "error.c", "error.a", "error.rho"
BUILT_IN = D, ALPHA, OFFSET, BETA, C, A, RHO

_MOST_ENTRIES = 4096
_INSIDE = 1e-6  # An end that a part refuses, such as D = 0, moves in by this share of the range.


class Numbers(eqx.Module):
    """The numbers that are tuned.

    Attributes:
        names: their dotted names, with the built-in ones first.
        ranges: the ranges that the user gave. Each end has its number's shape.
        rebuilt: the names from which a constructor derives other numbers, so it must run again.
    """

    names: tuple[str, ...] = eqx.field(static=True)
    ranges: dict[str, tuple]
    rebuilt: tuple[str, ...] = eqx.field(static=True)

    @classmethod
    def from_over(cls, problem: AnyProblem, over: Any) -> "Numbers":
        """The numbers that were asked for, with their names and ranges checked."""
        asked = _read_names(problem, over)
        _check_law(problem, [name for name, ends in asked.items() if ends is None], over)
        ranges = {
            name: _read_range(problem, name, ends)
            for name, ends in asked.items()
            if ends is not None
        }
        rebuilt = tuple(name for name in ranges if _is_derived_from(problem, name, *ranges[name]))
        numbers = cls(tuple(asked), ranges, rebuilt)
        if len(numbers.owners) > _MOST_ENTRIES:
            raise ValueError(
                f"over names {len(numbers.owners):,} numbers; tune at most {_MOST_ENTRIES:,}"
            )
        return numbers

    @property
    def owners(self) -> np.ndarray:
        """For each entry of all the numbers in turn, the index of its name."""
        sizes = [self.ranges[name][0].size if name in self.ranges else 1 for name in self.names]
        return np.repeat(np.arange(len(sizes)), sizes)

    def has_usual_range(self, name: str) -> bool:
        """Whether a built-in name is tuned in the range that the theorems give it."""
        return name in self.names and name not in self.ranges

    def are_within(self, *parts: str) -> bool:
        """Whether all the numbers belong to these parts of the problem."""
        return all(name.partition(".")[0] in parts for name in self.names)

    def touch(self, *parts: str) -> bool:
        """Whether any number belongs to one of these parts."""
        return any(name.partition(".")[0] in parts for name in self.names)

    @property
    def may_move_truth(self) -> bool:
        """Whether θ* or ν* of a `DataProblem` may depend on any of them."""
        names = (name for name in self.names if not name.startswith("model.initial_nuisance"))
        return any(name.partition(".")[0] in ("model", "rows", "truth") for name in names)

    def read(self, problem: AnyProblem) -> dict[str, Any]:
        """The problem's values, as floats and NumPy arrays."""
        arrays = {name: np.array(get_value(problem, name), float) for name in self.names}
        return {name: array if array.ndim else float(array) for name, array in arrays.items()}

    def write(self, problem: Tree, values: Mapping[str, Number]) -> Tree:
        """The problem with these values, which may be traced."""
        for name, value in values.items():
            change = _rebuild_with if name in self.rebuilt else replace_leaf
            problem = change(problem, name, value)
        return problem


def replace_leaf(problem: Tree, name: str, value: Number) -> Tree:
    """The problem with one new value. No constructor runs, so a user's need not take tracers."""
    return eqx.tree_at(partial(get_value, name=name), problem, _as_field(problem, name, value))


def _rebuild_with(problem: Tree, name: str, value: Number) -> Tree:
    return apply_changes(problem, {name: _as_field(problem, name, value)})


def _as_field(problem: Any, name: str, value: Any) -> Any:
    """The value as the problem holds it, which for an array may be a list or a tuple."""
    old = get_value(problem, name)
    if isinstance(old, list | tuple):
        return type(old)(get_namespace(x).asarray(x) for x in value)
    return np.asarray(value) if isinstance(value, float) else value


# Names


def _read_names(problem: AnyProblem, over: Any) -> dict[str, Any]:
    """The full names of those asked for, each with its range as it was given, or else None."""
    # A model with no nuisance never uses its gain.
    in_use = BUILT_IN if getattr(problem, "has_nuisance", True) else (D, ALPHA, OFFSET, BETA)
    values = {name: get_value(problem, name) for name in in_use}
    present = [name for name, x in values.items() if is_numeric(x) and np.ndim(x) == 0]
    usual = [name for name in present if name not in (OFFSET, BETA)]
    requested = usual if over is None else over
    if isinstance(requested, str) or not np.iterable(requested):
        requested = [requested]
    if not isinstance(requested, Mapping):
        requested = dict.fromkeys(map(str, requested))

    # A built-in name may leave out its part, as in "D".
    spellings = {name.split(".")[1]: name for name in present}
    asked = {spellings.get(name, str(name)): ends for name, ends in requested.items()}
    unknown = [name for name in asked if not name or get_value(problem, name) is None]
    if unknown or not asked:
        choices = sorted(present, key=lambda name: name not in usual)
        others = [x for x in list_numbers(problem) if x not in present and _is_leaf(problem, x)]
        remedy = f"choose from {', '.join(choices)}, or " if choices else ""
        subject = f"has {unknown[0]}, which the problem lacks" if unknown else "names no number"
        raise ValueError(f"over {subject}; {remedy}give a range for one of {', '.join(others)}")
    for name, ends in asked.items():
        _check_is_number(problem, name)
        if ends is None and name not in present:
            raise ValueError(
                f"{name} has no range; give over={{{name!r}: (low, high)}}, "
                f"or in a command --over {name}=LOW:HIGH"
            )
    return {name: asked[name] for name in BUILT_IN if name in asked} | asked


def _check_is_number(problem: AnyProblem, name: str) -> None:
    """Refuse a name whose value cannot vary in a compiled program."""
    value = get_value(problem, name)
    if not is_numeric(value):
        inside = ", ".join(list_numbers(value, f"{name}."))
        remedy = f"name one of {inside}" if inside else "hold the number in a field or a Partial"
        raise ValueError(f"{name} is not a number or an array; {remedy}")
    if not _is_leaf(problem, name):
        raise ValueError(f"{name} is static, so it cannot be tuned; sweep it instead")
    path, _, word = name.rpartition(".")
    fields = getattr(as_given(get_value(problem, path)), "__dataclass_fields__", {})
    if word in fields and fields[word].type in (int, "int"):
        raise ValueError(f"{name} is declared an int; sweep it, or declare it a float")


def _is_leaf(problem: AnyProblem, name: str) -> bool:
    """Whether the value is among the problem's leaves, and not in its structure."""
    leaves = jax.tree.leaves(get_value(jax.tree.map(lambda _: ..., problem), name))
    return all(leaf is ... for leaf in leaves)


def _check_law(problem: AnyProblem, without_range: list[str], over: Any) -> None:
    """Refuse to take a range from the theorems, for a step size that they do not cover."""
    needs_law = over is None or not {D, ALPHA, OFFSET, RHO}.isdisjoint(without_range)
    if needs_law and problem.step_size.power_law() is None:
        raise HypothesisError(
            f"the usual ranges need the step size D t^-alpha, and {name_part(problem.step_size)} "
            "is not known to be one; give over as a dict from each name to its range"
        )


# Ranges


def _read_range(problem: AnyProblem, name: str, ends: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least and the largest value of each entry."""
    shape = np.shape(get_value(problem, name))
    stated = f"the range of {name} is {inputs.abridge(ends)}"
    try:
        low, high = (np.full(shape, end).astype(float, casting="same_kind") for end in ends)
    except (TypeError, ValueError):
        each = f"a number or of shape {shape}" if shape else "a number"
        raise ValueError(f"{stated}; give (low, high), where each is {each}") from None
    if not (np.isfinite(low) & np.isfinite(high)).all():
        raise ValueError(f"{stated}; give finite ends")
    if (low > high).any() or (low == high).all():
        raise ValueError(f"{stated}; give (low, high) with low below high")

    def admit(*candidates: np.ndarray) -> np.ndarray:
        """The first of the values that the constructors take."""
        errors = []
        for value in candidates:
            try:
                _try_rebuilding(problem, name, value)
                return np.asarray(value)
            except ValueError as error:
                errors.append(error)
        raise ValueError(f"{stated}, but {errors[0]}")

    margin = _INSIDE * (high - low)
    return admit(low, low + margin), admit(high, high - margin)


def _try_rebuilding(problem: AnyProblem, name: str, value: Number) -> AnyProblem | None:
    """The problem as its constructors make it, or None if one does not take its own fields."""
    try:
        return _rebuild_with(problem, name, value)
    except TypeError:
        return None


def _is_derived_from(problem: AnyProblem, name: str, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether a constructor works out other numbers from this one. If so, it must take tracers."""
    value = np.asarray(low + (high - low) * (make_unrelated(low.shape, float) - 1))
    try:
        rebuilt = _try_rebuilding(problem, name, value)
    except ValueError as error:
        raise ValueError(f"{name} cannot take every value in its range: {error}") from None
    replaced = replace_leaf(problem, name, value)
    if rebuilt is None or _agree(rebuilt, replaced):
        return False
    # If the constructor changes the number itself, the field is tuned, and not the argument.
    if not _agree(np.asarray(get_value(rebuilt, name)), value):
        return False
    try:
        jax.eval_shape(lambda x: jax.tree.leaves(_rebuild_with(problem, name, x)), value)
    except TypeError:
        raise ValueError(
            f"a constructor works out other numbers from {name}, and JAX cannot trace it; "
            "write it with jax.numpy, or work those out where they are used"
        ) from None
    return True


def _agree(first: Any, second: Any) -> bool:
    """Whether two trees have the same numbers, up to the rounding of float32."""
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=False)
    return all(
        a is b or (np.shape(a) == np.shape(b) and np.allclose(a, b, inputs.ROUNDING, 0, True))
        for a, b in pairs
    )
