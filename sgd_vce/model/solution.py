"""TODO"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import optimize

from ..core import inputs
from ..core.arrays import (
    FLOAT64,
    Array,
    PyTree,
    cast,
    copy_with,
    default_dtype,
    is_traced,
    namespace,
    on_host,
    precision,
)
from ..core.cache import cached
from ..core.functions import traces_of
from ..core.jax_internals import eval_context
from .closed_forms import Solution, closed_form
from .data_problem import AnyProblem, DataProblem
from .plug_in import PlugInModel, kernel_bandwidth
from .ready_made import Quantile
from .rng import Variates
from .rows import GaussianRows, HeldRows, Rows
from .starts import first_guess_of

# SECTION: Means of a model over rows: all of those that are held, or many that are drawn.

CHAINS = 1024  # independent sequences of rows, which are drawn side by side
_WARM_UP = 4096  # steps that a Markov chain takes before its rows count


def started(rows: Rows, dtype: Any) -> PyTree:
    """The state of each chain, once it has had time to forget its start."""
    keys = jax.random.split(_key(0), CHAINS)
    states = jax.vmap(partial(rows.begin, dtype=dtype))(keys)
    if rows.independent:
        return states
    return along_chains(rows, states, range(_WARM_UP), dtype, lambda total, _: (total, None), 0)[0]


def along_chains(
    rows: Rows, states: PyTree, steps: range, dtype: Any, visit: Callable, total: PyTree
) -> tuple[PyTree, PyTree, PyTree]:
    """Scan `total, kept = visit(total, a row of each chain)`. Returns the states, and those two."""
    draw = jax.vmap(partial(rows.draw, rows.prepare()))

    def step(carry: tuple, k: Array) -> tuple[tuple, PyTree]:
        variates = Variates.from_key(jax.random.fold_in(_key(1), k), rows.counts, dtype, CHAINS)
        states, drawn = draw(variates, carry[0])
        total, kept = visit(carry[1], drawn)
        return (states, total), kept

    (states, total), kept = lax.scan(step, (states, total), jnp.arange(steps.start, steps.stop))
    return states, total, kept


def first_rows(rows: Rows, steps: int, dtype: Any) -> tuple[PyTree, PyTree, int]:
    """All held rows, or `steps` of each chain. Then the chains' states, and the steps taken."""
    if isinstance(rows, HeldRows):
        return jax.tree.map(jnp.asarray, rows.data), None, 0
    span = range(_WARM_UP, _WARM_UP + steps)
    states, _, kept = along_chains(rows, started(rows, dtype), span, dtype, lambda _, x: (0, x), 0)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), kept), states, span.stop


@partial(jax.jit, static_argnames=("count", "dtype"))
def some_rows(rows: Rows, count: int, dtype: Any) -> PyTree:
    """At most `count` rows that stand for all."""
    sample = first_rows(rows, -(-count // CHAINS), dtype)[0]
    chosen = np.random.default_rng(0).permutation(length(sample))[:count]
    return jax.tree.map(lambda part: part[chosen], sample)


def length(sample: PyTree) -> int:
    return len(jax.tree.leaves(sample)[0])


def mean_over(sample: PyTree, function: Callable) -> PyTree:
    return jax.tree.map(lambda x: x.mean(axis=0), jax.vmap(function)(sample))


def bandwidth_at(model: PlugInModel, theta: Array, nu: Array, sample: PyTree) -> Array | None:
    """For `model.smoothed`."""
    residuals = jax.vmap(partial(model.residual, theta, nu))(sample)
    if residuals is None:
        return None
    # Where most residuals are 0, so is their median.
    spread = jnp.maximum(jnp.median(abs(residuals)), 1e-3 * abs(residuals).mean())
    return lax.stop_gradient(kernel_bandwidth(spread, len(residuals)))


def jacobian(function: Callable[[Array], Array], at: Array) -> Array:
    """A column or a row at a time, as all at once would take the rows' memory once for each."""
    value, linear = jax.linearize(function, at)
    transposed = jax.linear_transpose(linear, at) if len(value) < len(at) else None
    # A `while_loop` has no reverse mode.
    if transposed is not None and not inputs.failure(lambda: transposed(value)):
        return lax.map(transposed, jnp.eye(len(value), dtype=at.dtype))[0]
    return lax.map(linear, jnp.eye(len(at), dtype=at.dtype)).T


def _key(seed: int) -> Array:
    """Fixed, so that θ* belongs to the problem and not to a run."""
    return jax.random.key(seed, impl="threefry2x32")


# SECTION: How many drawn rows an estimate of θ* and ν* takes.
#
# An estimate from N rows adds about T · batch / N to the mean square error that a run reports. N
# comes in fixed tiers, so that runs with nearby horizons are measured about the very same point.

USUAL_TIER = 0  # It serves `minimizer`, the theory and `init`.
SHORT_TIER = -3  # only for ν*, where θ* is given
_TOP_TIER = 5
_USUAL_STEPS, _GROWTH = 2**13, 4  # of each chain
_ROWS_FOR_EACH = 50  # of a run's rows, which keeps the added error under 2%
_NARROW, _MOST_THINNING = 16, 16


class Tier(NamedTuple):
    number: int
    longest: float  # the horizon up to which it serves


def find_thinning(rows: Rows) -> int:
    """The factor by which wide rows are drawn in smaller numbers."""
    row = jax.eval_shape(lambda: rows.rehearsed(default_dtype()))
    width = sum(part.size for part in jax.tree.leaves(row))
    return min(-(-width // _NARROW), _MOST_THINNING)


def count_steps(tier: int, thinning: int) -> int:
    """The rows that a tier draws from each chain."""
    return int(_USUAL_STEPS * _GROWTH**tier) // thinning


def choose_tier(problem: AnyProblem, steps: int | None) -> Tier | None:
    """The lowest tier that serves the horizon, or None if a run estimates nothing from drawn rows.

    With no horizon, it is the usual one.

    Raises:
        ValueError: if θ* is not given, and no tier serves the horizon.
    """
    if not isinstance(problem, DataProblem) or not _is_estimated(problem):
        return None
    is_given, thinning = problem.truth is not None, find_thinning(problem.rows)
    numbers = list(range(USUAL_TIER, _TOP_TIER + 1))
    if is_given and steps is not None:
        numbers.insert(0, SHORT_TIER)
    for number in numbers:
        longest = CHAINS * count_steps(number, thinning) // (_ROWS_FOR_EACH * problem.batch)
        if steps is None or steps <= longest:
            return Tier(number, longest)
    if is_given:  # Only b is measured from an estimate.
        return Tier(_TOP_TIER, float("inf"))
    raise ValueError(
        f"steps is {steps}, but an estimate of θ* is precise enough for at most {longest:,} steps "
        "on these rows; give truth"
    )


def _is_estimated(problem: DataProblem) -> bool:
    if isinstance(problem.truth, Solution) or isinstance(problem.rows, HeldRows):
        return False
    if problem.truth is not None and not problem.has_nuisance:
        return False
    return closed_form(problem.model, problem.rows) is None


# SECTION: θ* and ν* of a problem on rows, and its matrices there.
#
# They come from a closed form, or else from Newton's method on a sample. Rows that are held are their
# own population. For drawn rows, one more step on far more of them leaves an error that is small, and
# whose variance is known.

_MOST_NEWTON_STEPS, _MOST_HALVINGS = 100, 40
_SAMPLE_STEPS, _SHORT_SAMPLE_STEPS = 2**8, 2**4  # of each chain
_ROUGH_ROWS = 2**11
_Z_LIMIT = 7


class NoTruthError(ValueError):
    """No θ* was found."""


class _Finding(NamedTuple):
    solution: Solution
    is_root: Array
    is_steady: Array  # whether the first half of the drawn rows agrees with the second


def truth_of(problem: DataProblem) -> Array:
    """θ*, with no solving if it was given."""
    if isinstance(problem.truth, Solution | None):
        return solution_of(problem).theta
    return namespace(problem.truth).broadcast_to(problem.truth, problem.p)


def solution_of(problem: DataProblem, tier: int = USUAL_TIER) -> Solution:
    """In NumPy's float64, unless the model or the rows are traced.

    Raises:
        NoTruthError: if no θ* is found. Under tracing, all is NaN.
    """
    return _solve(problem, tier, only_nuisance=False)


def solve_for_run(problem: DataProblem, tier: int) -> DataProblem:
    """The problem, with as much of its solution in `truth` as a simulation needs."""
    if problem.truth is None:
        return copy_with(problem, truth=solution_of(problem, tier))
    if problem.has_nuisance:
        return copy_with(problem, truth=_solve(problem, tier, only_nuisance=True))
    _check_rows(problem)
    return problem


def has_root_at_truth(problem: DataProblem) -> bool:
    """Whether the mean gradient at the given θ* is 0, within its error. It needs no H."""
    found = _solve(problem, USUAL_TIER, only_nuisance=True)
    with on_host(), precision(FLOAT64):
        model, rows = cast((problem.model, problem.rows), FLOAT64)
        return bool(_has_root(model, rows, found.theta, found.nu, found.M))


@cached
@jax.jit
def _has_root(model: PlugInModel, rows: Rows, theta: Array, nu: Array, M: Array) -> Array:
    def shift(row: PyTree) -> Array:
        return model.g(theta, nu, row) + M @ (model.phi(row, FLOAT64, theta) - nu)

    steps = count_steps(USUAL_TIER, find_thinning(rows))
    sample, states, taken = first_rows(rows, 1, FLOAT64)
    if isinstance(rows, HeldRows):
        means = jax.vmap(shift)(sample)
        se = means.std(axis=0) / (CHAINS * steps) ** 0.5
    else:
        span = range(taken, taken + steps)
        means = _halves(rows, states, span, shift, len(theta), FLOAT64).mean(axis=0)
        se = means.std(axis=0) / CHAINS**0.5
    return (abs(means.mean(axis=0)) <= 5 * se).all()


def _solve(problem: DataProblem, tier: int, only_nuisance: bool) -> Solution:
    if isinstance(problem.truth, Solution):
        return problem.truth
    _check_rows(problem)
    is_given = problem.truth is not None
    guess = truth_of(problem) if is_given else first_guess_of(problem.theta1) + np.zeros(problem.p)
    traced = _is_traced(problem.model, problem.rows, guess)
    dtype = default_dtype() if traced else FLOAT64
    with nullcontext() if traced else eval_context(), on_host(), precision(dtype):
        model, rows, guess = cast((problem.model, problem.rows, guess), dtype)
        known = closed_form(model, rows)
        if known is not None:
            return known._replace(theta=guess) if is_given else known
        if not traced:
            return _find_or_refuse(model, rows, guess, is_given, only_nuisance, tier)
        found = _choose_search(is_given, only_nuisance)(model, rows, guess, tier=tier)
        factor = jnp.where(found.is_root & found.is_steady, 1, jnp.nan)
        return jax.tree.map(lambda x: x * factor, found.solution)


def _choose_search(is_given: bool, only_nuisance: bool) -> Callable[..., _Finding]:
    return _find_nuisance if only_nuisance else partial(_find, solves=not is_given)


def _is_traced(*parts: PyTree) -> bool:
    """Whether they hold a traced number, or a function that reads one."""
    return is_traced((parts, [trace.held for trace in traces_of(parts)]))


def _check_rows(problem: DataProblem) -> None:
    """Let the model check some drawn rows. Any others were checked when the problem was built."""
    model, rows = problem.model, problem.rows
    if isinstance(rows, HeldRows | GaussianRows) or _is_traced(model, rows):
        return
    with eval_context(), on_host(), precision(FLOAT64):
        _check_drawn_rows(*cast((model, rows), FLOAT64))


@cached
def _check_drawn_rows(model: PlugInModel, rows: Rows) -> None:
    # A check that reads only shapes works on traced rows, and needs none to be drawn.
    if inputs.failure(lambda: model.check(_draw_examples(rows))):
        model.check(jax.device_get(_draw_examples(rows)))


@jax.jit
def _draw_examples(rows: Rows) -> PyTree:
    return first_rows(rows, 1, FLOAT64)[0]


@cached
def _find_or_refuse(
    model: PlugInModel, rows: Rows, guess: Array, is_given: bool, only_nuisance: bool, tier: int
) -> Solution:
    if not is_given and type(model) is Quantile and isinstance(rows, HeldRows):
        guess, is_given = _best_quantile(rows.data[0], rows.data[1], model.tau), True
    find = _choose_search(is_given, only_nuisance)
    found = jax.device_get(find(model, rows, guess, tier=tier))
    # A far start may have no slope to follow.
    if not (is_given or found.is_root) and guess.any():
        found = jax.device_get(find(model, rows, 0 * guess, tier=tier))
    if not found.is_root:
        raise NoTruthError(
            "the model's mean gradient has no single root that Newton's method can find: it "
            f"stopped at {inputs.brief(found.solution.theta)}; give truth, or start theta1 nearer "
            "to it"
        )
    if not found.is_steady:
        raise NoTruthError(
            "the rows still drift after thousands of steps, so they do not show the model's means; "
            "draw start from the chain's stationary law"
        )
    return found.solution


def _best_quantile(X: np.ndarray, y: np.ndarray, tau: float) -> np.ndarray:
    """Exactly: the multipliers of the dual linear programme (Koenker, 2005, section 6.2)."""
    X = X.reshape(len(X), -1)
    limits = {"A_eq": X.T, "b_eq": (1 - tau) * X.sum(axis=0), "bounds": (0, 1)}
    return -optimize.linprog(-y.ravel(), **limits, method="highs-ipm").eqlin.marginals


@partial(jax.jit, static_argnames=("solves", "tier"))
def _find(model: PlugInModel, rows: Rows, guess: Array, solves: bool, tier: int) -> _Finding:
    p, dtype, thinning = len(guess), guess.dtype, find_thinning(rows)
    sample, states, taken = first_rows(rows, _SAMPLE_STEPS // thinning, dtype)
    # θ*'s derivative comes from the last step alone, by the implicit function theorem.
    theta = _newton(*lax.stop_gradient((model, sample, guess))) if solves else guess
    nu = _nuisance(model, sample, theta)
    slope, M = lax.stop_gradient(_slopes(model, sample, theta, total=True))

    def shifts(theta: Array, nu: Array, row: PyTree) -> Array:
        """What one row would move θ and ν by."""
        eps = model.phi(row, dtype, theta) - nu
        return jnp.concatenate([model.g(theta, nu, row), eps])

    def moves(means: Array) -> Array:
        """Of θ and of ν, from means of `shifts` along the last axis."""
        step = -jnp.linalg.solve(slope, (means[..., :p] + means[..., p:] @ M.T).T).T
        return jnp.concatenate([step if solves else jnp.zeros_like(step), means[..., p:]], -1)

    each = jax.vmap(partial(shifts, theta, nu))(sample)
    of_gradient = np.arange(p + len(nu))[None] < p
    # The two noises are taken apart, since together they may cancel to rounding.
    spread = moves(each * of_gradient).std(axis=0) + moves(each * ~of_gradient).std(axis=0)
    rounding = 100 * jnp.finfo(dtype).eps * (spread + abs(jnp.concatenate([theta, nu])))
    remaining, slack = moves(each.mean(axis=0))[:p], 0.02 * spread[:p] + rounding[:p].max()
    is_root, is_steady = (abs(remaining) <= slack).all() & jnp.isfinite(slack).all(), True
    if isinstance(rows, HeldRows):
        theta = theta + remaining
        nu = _nuisance(model, sample, theta)
        # Only a jump in g leaves any variance.
        variance = moves(mean_over(sample, partial(shifts, theta, nu)))[:p] ** 2
    else:
        # A step leaves a share of the error that it found, so each tier starts from the one below.
        for number in range(USUAL_TIER, tier + 1):
            span = range(taken, taken + count_steps(number, thinning))
            halves = _halves(rows, states, span, partial(shifts, theta, nu), p + len(nu), dtype)
            early, late = map(moves, halves)
            by_chain, is_steady = (early + late) / 2, _is_steady(early, late, rounding)
            theta, nu = theta + by_chain.mean(axis=0)[:p], nu + by_chain.mean(axis=0)[p:]
        variance = by_chain[:, :p].var(axis=0) / CHAINS

    joint = jnp.cov(jax.vmap(partial(shifts, theta, nu))(sample), rowvar=False, bias=True)
    (H, M), noise = _slopes(model, sample, theta), (joint[:p, :p], joint[p:, p:], joint[:p, p:])
    solution = Solution(theta, nu, H, M, *noise, lax.stop_gradient(variance) if solves else None)
    return _Finding(solution, is_root, is_steady)


@partial(jax.jit, static_argnames="tier")
def _find_nuisance(model: PlugInModel, rows: Rows, theta: Array, tier: int) -> _Finding:
    """ν* and M at a given θ*, with a rough H and no covariances."""
    dtype, thinning = theta.dtype, find_thinning(rows)
    steps = _SHORT_SAMPLE_STEPS if tier == SHORT_TIER else _SAMPLE_STEPS // thinning
    sample, states, taken = first_rows(rows, steps, dtype)
    nu, is_steady = _nuisance(model, sample, theta), True
    M = jacobian(partial(_field(model, sample, theta), theta), nu)
    # A run reads H only to judge its precision, and to explain a divergence.
    stride = max(length(sample) // _ROUGH_ROWS, 1)
    few = jax.tree.map(lambda part: part[::stride], sample)
    H = jacobian(partial(_field(model, few, theta), nu=nu), theta)
    if not isinstance(rows, HeldRows):
        span = range(taken, taken + count_steps(tier, thinning))
        early, late = _halves(
            rows, states, span, lambda row: model.phi(row, dtype, theta) - nu, len(nu), dtype
        )
        is_steady = _is_steady(early, late, 100 * jnp.finfo(dtype).eps * abs(nu))
        nu = nu + (early + late).mean(axis=0) / 2
    return _Finding(Solution(theta, nu, H, M, None, None, None), jnp.isfinite(nu).all(), is_steady)


def _is_steady(early: Array, late: Array, rounding: Array) -> Array:
    """Whether the chains' means over the first half of the steps agree with those over the rest."""
    drift = lax.stop_gradient(late - early)
    return (abs(drift.mean(axis=0)) <= _Z_LIMIT * drift.std(axis=0) / CHAINS**0.5 + rounding).all()


def _halves(rows: Rows, states: PyTree, span: range, of_row: Any, size: int, dtype: Any) -> Array:
    """Each chain's mean of `of_row` over the first half of the steps, and over the second."""
    half = len(span) // 2

    def visit(carry: tuple[Array, Array], drawn: PyTree) -> tuple[tuple, None]:
        (count, totals), values = carry, jax.vmap(of_row)(drawn)
        return (count + 1, totals.at[count // half].add(values)), None

    nothing = jnp.int32(0), jnp.zeros((2, CHAINS, size), dtype)
    return along_chains(rows, states, span[: 2 * half], dtype, visit, nothing)[1][1] / half


def _nuisance(model: PlugInModel, sample: PyTree, theta: Array) -> Array:
    return mean_over(sample, lambda row: model.phi(row, theta.dtype, theta))


def _field(model: PlugInModel, sample: PyTree, at: Array) -> Any:
    """The smoothed mean gradient as a function of θ and ν, with the bandwidth that suits `at`."""
    bandwidth = bandwidth_at(model, at, _nuisance(model, sample, at), sample)

    def field(theta: Array, nu: Array | None = None) -> Array:
        nu = _nuisance(model, sample, theta) if nu is None else nu
        return mean_over(sample, lambda row: model.smoothed(theta, nu, row, bandwidth))

    return field


def _slopes(model: PlugInModel, sample: PyTree, theta: Array, total: bool = False) -> tuple:
    """H and M. The `total` slope in θ also follows a ν that depends on it."""
    field, nu = _field(model, sample, theta), _nuisance(model, sample, theta)
    H = jacobian(partial(field, nu=None if total else nu), theta)
    return H, jacobian(partial(field, theta), nu)


def _newton(model: PlugInModel, sample: PyTree, start: Array) -> Array:
    """With no loss to lower, a step is halved until the next is shorter (Deuflhard, 2004)."""

    def improve(carry: tuple) -> tuple:
        theta, _, count = carry
        field = _field(model, sample, theta)
        inverse = jnp.linalg.inv(jacobian(field, theta))
        step = -inverse @ field(theta)

        def too_long(share: Array) -> Array:
            after = jnp.linalg.norm(inverse @ field(theta + share * step))
            return ~(after < jnp.linalg.norm(step)) & (share > 0.5**_MOST_HALVINGS)

        share = lax.while_loop(too_long, lambda share: share / 2, jnp.ones((), start.dtype))
        return jnp.where(share > 0.5**_MOST_HALVINGS, theta + share * step, theta), theta, count + 1

    def moving(carry: tuple) -> Array:
        theta, previous, count = carry
        tolerance = jnp.finfo(start.dtype).eps ** 0.6 * abs(theta)
        return (abs(theta - previous) > tolerance).any() & (count < _MOST_NEWTON_STEPS)

    return lax.while_loop(moving, improve, (start, start + jnp.inf, 0))[0]
