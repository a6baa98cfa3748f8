"""What the theory says about some cells. Where it says nothing, a note gives the reason."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..core.dtypes import FLOAT64, on_host, precision
from ..model.problem import Problem
from ..theory.bounds.constants import unproved
from ..theory.bounds.error_size import known_power_law
from ..theory.bounds.recursive import recursive_claim
from ..theory.bounds.theorem1 import theorem1_claim
from ..theory.hypotheses import Conclusion
from ..theory.linear import linear_error
from ..theory.linearised import linearised
from ..theory.moments.exact import exact_moments, is_smooth
from ..theory.moments.limits import limit_claim
from .grid import Cell
from .results.dataset import EXACT, THEOREM1_CONSTANTS, THEOREM1_TERMS
from .spec import Spec

# With few paths over very many steps, the recursions would take far longer than the simulation.
_ALWAYS_AFFORDABLE, _PATHS_PER_COORDINATE = 10**9, 16
_STEPS_LIKE_LEAPS = 50_000  # Leaps to any horizon cost about as much.
# Fewer like cells are taken in turn, by programs that are often compiled already.
_FEWEST_TOGETHER, _MOST_TOGETHER, _MOST_ENTRIES = 16, 256, 2**12

Values = dict[str, Any]


class _Question(NamedTuple):
    times: tuple[int, ...]
    burn_in: int
    paths: float  # of the simulation that the theory should not outlast


class _Refusal(eqx.Module):
    note: str = eqx.field(static=True)


def predict(cells: Sequence[Cell], spec: Spec) -> Iterator[tuple[int, Values]]:
    """Each cell's index, with its values and notes under their names in the results.

    Cells that differ only in their numbers are computed together, on the host, and come together.
    """
    groups = defaultdict[tuple, dict](dict)
    problems: dict[int, Problem] = {}
    for index, cell in enumerate(cells):
        try:
            problems[index] = linearised(cell.problem)
        except ValueError as error:
            yield index, {f"{name}_note": str(error) for name in _READERS}
            continue
        numbers, structure = jax.tree.flatten(problems[index])
        groups[structure, cell.steps, cell.burn_in, *map(np.shape, numbers)][index] = numbers
    paths = spec.paths if spec.paths and not spec.control_variate else np.inf
    for group in groups.values():
        first = cells[leader := next(iter(group))]
        question = _Question(tuple(spec.times_of(first).tolist()), first.burn_in, paths)
        together = _together(problems[leader], list(group.values()), question)
        for index in group:
            values = next(together) if len(group) >= _FEWEST_TOGETHER else None
            # A traced call has only NaN to say that θ* or H was not found.
            if values is None or np.isnan(values.get("exact_mse_last", [0])[0]):
                values = _alone(problems[index], question)
            yield index, values


def _alone(problem: Problem, question: _Question) -> Values:
    with on_host(), precision(FLOAT64):
        answers = jax.device_get(_answers(problem, question))
    return _by_cell(jax.tree.map(lambda x: np.asarray(x)[None], answers), question, 1)[0]


def _together(first: Problem, cells: list[list], question: _Question) -> Iterator[Values]:
    """What the cells share is not mapped, so a shared gain's recursion runs once."""
    structure, columns = jax.tree.structure(first), list(zip(*cells, strict=True))
    axes = tuple(0 if any(x is not column[0] for x in column) else None for column in columns)
    most = min(max(_MOST_ENTRIES // first.p**2, 1), _MOST_TOGETHER)
    size = min(most, 2 ** (len(cells) - 1).bit_length())
    for begin in range(0, len(cells), size):
        picks = np.arange(begin, begin + size).clip(max=len(cells) - 1)
        numbers = [
            column[0] if axis is None else np.array([column[k] for k in picks])
            for column, axis in zip(columns, axes, strict=True)
        ]
        with on_host(), precision(FLOAT64):
            answers = _mapped(jax.tree.unflatten(structure, numbers), axes, size, question)
        yield from _by_cell(jax.device_get(answers), question, min(size, len(cells) - begin))


@partial(jax.jit, static_argnums=(1, 2, 3))
def _mapped(problems: Problem, axes: tuple, size: int, question: _Question) -> dict:
    numbers, structure = jax.tree.flatten(problems)

    def answers(*numbers: Any) -> dict:
        return _answers(jax.tree.unflatten(structure, numbers), question)

    return jax.vmap(answers, axes, axis_size=size)(*numbers)


def _answers(problem: Problem, question: _Question) -> dict[str, Conclusion | _Refusal]:
    times, burn_in = np.array(question.times), question.burn_in

    def check_cost(leaps: object) -> None:
        steps, p = min(times[-1], _STEPS_LIKE_LEAPS if leaps else np.inf), problem.p
        if steps * (64 + p**3) > _ALWAYS_AFFORDABLE and question.paths < _PATHS_PER_COORDINATE * p:
            raise ValueError("it would take longer than the simulation; compute it from Python")

    def limit() -> Conclusion:
        if burn_in:
            raise ValueError("Theorem 2's limit is for no burn-in")
        return limit_claim(problem)

    def exact() -> Conclusion:
        check_cost(is_smooth(problem))
        return Conclusion.of("exact_moments", exact_moments(problem, times, burn_in))

    def recursive() -> Conclusion:
        check_cost(problem.step_size.power_law() and known_power_law(linear_error(problem.error)))
        return recursive_claim(problem, times)

    def theorem1() -> Conclusion:
        return theorem1_claim(problem, times)

    asked = {"limit": limit, "exact": exact, "theorem1": theorem1, "recursive_bound": recursive}
    return {name: _attempt(compute) for name, compute in asked.items()}


def _attempt(compute: Callable[[], Conclusion]) -> Conclusion | _Refusal:
    try:
        return compute()
    except ValueError as error:
        return _Refusal(str(error))


def _by_cell(answers: dict, question: _Question, count: int) -> list[Values]:
    cells: list[Values] = [{} for _ in range(count)]
    for name, answer in answers.items():
        if isinstance(answer, _Refusal):
            for cell in cells:
                cell[f"{name}_note"] = answer.note
            continue
        rows, notes = _READERS[name](answer.conclusion, question.times[-1])
        for k, (cell, refusal) in enumerate(zip(cells, answer.refusals(), strict=False)):
            cell |= {} if refusal else {key: x[k] for key, x in rows.items()}
            cell[f"{name}_note"] = refusal or notes[k]
    return cells


def _limit(limits: np.ndarray, steps: int) -> tuple[Values, list[str]]:
    return {"limit_covariance": limits}, [""] * len(limits)


def _exact(moments: Any, steps: int) -> tuple[Values, list[str]]:
    rows = {f"exact_{name}": getattr(moments, name) for name in EXACT}
    lost = np.isnan(moments.mse_average[:, -1]).tolist()
    note = "the first steps overshoot too far for float64; lower step_size.D or the gain"
    return rows | {"linearised": [moments.linearised] * len(lost)}, [note * x for x in lost]


def _theorem1(bound: Any, steps: int) -> tuple[Values, list[str]]:
    fields = vars(bound) | {"bound": bound.value}
    caveats = [f"not proved: {caveat}" for caveat in bound.caveats]
    starts = ([f"it applies from t = {n:,.12g}"] * (steps < n) for n in bound.n.tolist())
    rows = {f"theorem1_{name}": fields[name] for name in THEOREM1_TERMS + THEOREM1_CONSTANTS}
    return rows, ["; ".join(start + caveats) for start in starts]


def _recursive(bound: Any, steps: int) -> tuple[Values, list[str]]:
    return {"recursive_bound": bound.value}, [unproved(bound.caveats)] * len(bound.value)


_READERS: dict[str, Callable] = {
    "limit": _limit,
    "exact": _exact,
    "theorem1": _theorem1,
    "recursive_bound": _recursive,
}
