"""What the theory says about some cells. Where it says nothing, a note gives the reason."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..core.arrays import FLOAT64, Array, align_with_rows, on_host, use_precision
from ..core.stack import CellBatch, group_equal
from ..engine.plan import Layout
from ..model.problem import Problem
from ..store.blocks import Layouts, name_structure
from ..theory.constants import describe_caveats
from ..theory.hypotheses import Conclusion
from ..theory.limits import derive_limit
from ..theory.linear import as_linear_error, as_linear_problem, get_coupling, known_power_law
from ..theory.moments import exact_moments, is_smooth
from ..theory.recursive import derive_recursive_bound
from ..theory.theorem1 import derive_theorem1_bound
from .batches import Stacker
from .dataset import EXACT, THEOREM1_CONSTANTS, THEOREM1_TERMS, THEORY, THEORY_NOTES
from .grid import Grid
from .spec import Spec

# With few paths over very many steps, the recursions would take far longer than the simulation.
_ALWAYS_AFFORDABLE = 10**9
_PATHS_PER_COORDINATE = 16
_STEPS_LIKE_LEAPS = 50_000  # Leaps to any horizon cost about as much.
# Fewer like cells are taken in turn, by programs that are often compiled already.
_FEWEST_TOGETHER = 16
_MOST_TOGETHER = 256
_MOST_ENTRIES = 2**12  # of the p×p matrices of the cells that are taken together
_CALLS_LIKE_COMPILING = 256
# Compiling is most of the theory's time. These take a third off it, and the program is no slower.
_QUICK_COMPILING = {
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}

Values = dict[str, Any]  # by their names in the results, with a row for each cell


class Question(NamedTuple):
    """Cells of one structure, horizon and burn-in, and how a program takes them. It is JSON."""

    cells: list[int]
    size: int  # how many cells one call takes
    varied: list[int]  # the leaves that may differ between those


class _Asked(NamedTuple):
    times: tuple[int, ...]
    burn_in: int
    paths: float  # of the simulation that the theory should not outlast


class _Refusal(eqx.Module):
    """Why a theorem was not tried. The text is static, so that a compiled program can return it."""

    note: str = eqx.field(static=True)


def stack_linearised(grid: Grid) -> Stacker[Problem]:
    """Return the stacker of the cells' linearised problems."""
    return Stacker(grid, lambda template: as_linear_problem(grid.problem(template)))


def find_refusals(grid: Grid, cells: np.ndarray) -> Iterator[tuple[np.ndarray, Values]]:
    """Yield those of the cells that have no linearisation, with the notes that say why."""
    for group in group_equal(grid.templates[cells]):
        problem = grid.problem(grid.templates[cells[group[0]]])
        try:
            as_linear_problem(problem)
        except ValueError as error:
            yield cells[group], {name: [str(error)] * len(group) for name in THEORY_NOTES}


def plan_questions(
    stacker: Stacker[Problem], cells: np.ndarray, layouts: Layouts
) -> list[Question]:
    """Return the questions that cover these cells. `layouts` gains the sizes that they compile."""
    grid, questions = stacker.grid, []
    for members in stacker.group_by_horizon(cells):
        stack, first = stacker.stack(members), members[0]
        name = name_structure(stack.example, int(grid.burn_in[first]), int(grid.steps[first]))
        layout, varied = layouts.get(name), set(stack.columns)
        if layout is None or not _is_worth_reusing(layout, stack.count, varied):
            if layout is not None:
                varied.update(layout.varied)
            size = _choose_size(stack.count, _count_coordinates(stack.example))
            layout = layouts[name] = Layout(0, size, tuple(sorted(varied)))
        questions.append(Question(members.tolist(), layout.cells, list(layout.varied)))
    return questions


def _is_worth_reusing(compiled: Layout, count: int, varied: set[int]) -> bool:
    """Whether a compiled program takes these cells sooner than a new one would."""
    fits = compiled.cells == 1 or varied <= set(compiled.varied)
    return fits and count <= _CALLS_LIKE_COMPILING * compiled.cells


def _count_coordinates(problem: Problem) -> int:
    """Return the size of the matrices that the recursions multiply."""
    return problem.p if get_coupling(problem) is None else max(problem.dimensions)


def _choose_size(count: int, p: int) -> int:
    """Return how many of these cells one call should take."""
    if count < _FEWEST_TOGETHER:
        return 1
    return min(max(_MOST_ENTRIES // p**2, 1), _MOST_TOGETHER, 2 ** (count - 1).bit_length())


def predict(
    spec: Spec, stacker: Stacker[Problem], question: Question
) -> Iterator[tuple[np.ndarray, Values]]:
    """Yield a few of the question's cells at a time, with their values and notes."""
    grid, cells = spec.grid, np.array(question.cells)
    times = spec.times[spec.times <= grid.steps[cells[0]]]
    # With no paths, or with a control variate, the theory is needed whatever it costs.
    paths = spec.paths if spec.paths and not spec.control_variate else np.inf
    asked = _Asked(tuple(times.tolist()), int(grid.burn_in[cells[0]]), paths)
    stack = stacker.stack(cells)
    batch = stack.batch(question.size, tuple(question.varied))
    for first in range(0, len(cells), question.size):
        some = cells[first : first + question.size]
        unanswered = np.ones(len(some), bool)
        if question.size > 1:
            with on_host(), use_precision(FLOAT64):
                answers = _answer_together(batch, stack.gather(first, batch), asked)
            values = _read_answers(jax.device_get(answers), asked, len(some))
            # A traced call has only NaN to say that θ* or H was not found. Alone, it says why.
            unanswered = np.isnan(values.get("exact_mse_last", np.zeros((len(some), 1)))[:, 0])
            yield some[~unanswered], {name: x[~unanswered] for name, x in values.items()}
        for k in np.flatnonzero(unanswered).tolist():
            yield some[k : k + 1], _answer_alone(stack.cell(first + k), asked)


def _answer_alone(problem: Problem, asked: _Asked) -> Values:
    with on_host(), use_precision(FLOAT64):
        answers = jax.device_get(_answer(problem, asked))
    return _read_answers(jax.tree.map(lambda x: np.asarray(x)[None], answers), asked, 1)


@partial(jax.jit, static_argnums=(0, 2), compiler_options=_QUICK_COMPILING)
def _answer_together(batch: CellBatch, leaves: list[Array], asked: _Asked) -> dict:
    return batch.map(partial(_answer, asked=asked))(leaves)


def _answer(problem: Problem, asked: _Asked) -> dict[str, Conclusion | _Refusal]:
    """Return each theorem's conclusion about one problem, or why there is none."""
    times, p = np.array(asked.times), _count_coordinates(problem)

    def check_cost(can_leap: object) -> None:
        steps = min(times[-1], _STEPS_LIKE_LEAPS if can_leap else np.inf)
        if steps * (64 + p**3) > _ALWAYS_AFFORDABLE and asked.paths < _PATHS_PER_COORDINATE * p:
            raise ValueError("it would take longer than the simulation; compute it from Python")

    def find_limit() -> Conclusion:
        if asked.burn_in:
            raise ValueError("Theorem 2's limit is for no burn-in")
        return derive_limit(problem)

    def find_moments() -> Conclusion:
        check_cost(is_smooth(problem))
        return Conclusion.from_hypotheses(
            "exact_moments", exact_moments(problem, times, asked.burn_in)
        )

    def find_recursive_bound() -> Conclusion:
        has_laws = problem.step_size.power_law() and known_power_law(as_linear_error(problem.error))
        check_cost(has_laws and get_coupling(problem) is None)
        return derive_recursive_bound(problem, times)

    def find_theorem1_bound() -> Conclusion:
        if get_coupling(problem) is not None:  # Its error's size takes every step in turn.
            check_cost(can_leap=False)
        return derive_theorem1_bound(problem, times)

    return {
        "limit": _attempt(find_limit),
        "exact": _attempt(find_moments),
        "theorem1": _attempt(find_theorem1_bound),
        "recursive_bound": _attempt(find_recursive_bound),
    }


def _attempt(compute: Callable[[], Conclusion]) -> Conclusion | _Refusal:
    try:
        return compute()
    except ValueError as error:
        return _Refusal(str(error))


def _read_answers(answers: dict, asked: _Asked, count: int) -> Values:
    """Return the values and notes of the first `count` cells. Any others only filled the call."""
    values: Values = {}
    for name, answer in answers.items():
        if isinstance(answer, _Refusal):
            values[f"{name}_note"] = np.full(count, answer.note, object)
            continue
        rows, notes = _READERS[name](answer.conclusion, asked.times[-1])
        # A cell that fails a hypothesis gets blanks, and that failure as its note.
        refusals = np.array(answer.list_refusals()[:count], object)
        refused = refusals != ""
        for key, x in rows.items():
            values[key] = np.where(align_with_rows(refused, x), THEORY[key].blank, x[:count])
        values[f"{name}_note"] = np.where(refused, refusals, np.array(notes[:count], object))
    return values


# Each reader returns one theorem's values by their names in the results, and each cell's note.


def _read_limit(limits: np.ndarray, steps: int) -> tuple[Values, list[str]]:
    return {"limit_covariance": limits}, [""] * len(limits)


def _read_moments(moments: Any, steps: int) -> tuple[Values, list[str]]:
    lost = np.isnan(moments.mse_average[:, -1] + moments.scaled_cov[:, -1].sum(axis=(1, 2)))
    rows = {f"exact_{name}": getattr(moments, name) for name in EXACT}
    rows["linearised"] = np.full(len(lost), moments.linearised)
    note = "the first steps overshoot too far for float64; lower step_size.D or the gain"
    return rows, [note if is_lost else "" for is_lost in lost]


def _read_theorem1(bound: Any, steps: int) -> tuple[Values, list[str]]:
    fields = vars(bound) | {"bound": bound.value}
    rows = {f"theorem1_{name}": fields[name] for name in THEOREM1_TERMS + THEOREM1_CONSTANTS}
    caveats = [f"not proved: {caveat}" for caveat in bound.caveats]
    notes = []
    for n in bound.n.tolist():
        late_start = [f"it applies from t = {n:,.12g}"] if steps < n else []
        notes.append("; ".join(late_start + caveats))
    return rows, notes


def _read_recursive_bound(bound: Any, steps: int) -> tuple[Values, list[str]]:
    return {"recursive_bound": bound.value}, [describe_caveats(bound.caveats)] * len(bound.value)


_READERS: dict[str, Callable] = {
    "limit": _read_limit,
    "exact": _read_moments,
    "theorem1": _read_theorem1,
    "recursive_bound": _read_recursive_bound,
}
