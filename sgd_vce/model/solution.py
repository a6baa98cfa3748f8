"""θ* and ν* of a problem on rows, and its matrices there.

Together they make the means of g and h zero. They come from a closed form, or else from Newton's
method on a sample. Rows that are held are their own population. For drawn rows, one more step on
far more of them leaves an error that is small, and whose variance is known.

An estimate from N rows adds about T · batch / N to the mean square error that a run reports. N
comes in fixed tiers, so that runs with nearby horizons are measured about the very same point.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from math import ceil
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
    get_default_dtype,
    get_namespace,
    is_traced,
    on_host,
    use_precision,
)
from ..core.cache import cache_by_value
from ..core.derivatives import reads_argument
from ..core.functions import list_traces
from ..core.jax_internals import eval_context
from .closed_forms import Solution, find_closed_form
from .coupling import Slopes
from .data_problem import AnyProblem, DataProblem
from .newton import find_root, jacobian
from .plug_in import PlugInModel, smoothing_bandwidth
from .problem import guess_minimizer
from .ready_made import Quantile
from .rng import Variates, make_fixed_key
from .rows import GaussianRows, HeldRows, Rows, count_rows

_CHAINS = 1024  # independent sequences of rows, which are drawn side by side
_WARM_UP = 4096  # steps that a Markov chain takes before its rows count
_SAMPLE_STEPS, _SHORT_SAMPLE_STEPS = 2**8, 2**4  # of each chain, for the sample that is held
_ROUGH_ROWS = 2**11  # for a rough H
_DRIFT_LIMIT = 7  # standard errors

USUAL_TIER = 0  # It serves `minimizer`, the theory and `init`.
SHORT_TIER = -3  # only for ν*, where θ* is given
_TOP_TIER = 5
_USUAL_STEPS, _GROWTH = 2**13, 4  # of each chain, and the factor from one tier to the next
_ROWS_PER_RUN_ROW = 50  # This keeps the added error under 2%.
_NARROW_ROW, _MOST_THINNING = 16, 16  # Rows with more entries are drawn in smaller numbers.


class NoTruthError(ValueError):
    """No θ* was found."""


class Tier(NamedTuple):
    """A number of drawn rows, from which θ* and ν* are estimated."""

    number: int
    longest: float  # the horizon up to which it serves


class _Candidate(NamedTuple):
    """Where a search stopped."""

    solution: Solution
    is_root: Array
    is_steady: Array | bool  # whether the first half of the drawn rows agrees with the second


def find_solution(problem: DataProblem, tier: int = USUAL_TIER) -> Solution:
    """Return the solution, in NumPy's float64 unless the model or the rows are traced.

    Raises:
        NoTruthError: if no θ* is found. Under tracing, all is NaN.
    """
    return _solve(problem, tier, only_nuisance=False)


def find_truth(problem: DataProblem) -> Array:
    """Return θ*, with no solving if it was given."""
    if isinstance(problem.truth, Solution | None):
        return find_solution(problem).theta
    return get_namespace(problem.truth).broadcast_to(problem.truth, problem.p)


def solve_for_run(problem: DataProblem, tier: int) -> DataProblem:
    """Return the problem, with as much of its solution in `truth` as a simulation needs."""
    if problem.truth is None:
        return copy_with(problem, truth=find_solution(problem, tier))
    if problem.has_nuisance:
        return copy_with(problem, truth=_solve(problem, tier, only_nuisance=True))
    _check_rows(problem)
    return problem


def has_root_at_truth(problem: DataProblem) -> bool:
    """Whether the mean gradient at the given θ* is 0, within its error. It needs no H."""
    solution = _solve(problem, USUAL_TIER, only_nuisance=True)
    with on_host(), use_precision(FLOAT64):
        model, rows = cast((problem.model, problem.rows), FLOAT64)
        M = solution.M if solution.A is None else solution.M @ np.linalg.pinv(solution.A)
        return bool(_has_root(model, rows, solution.theta, solution.nu, M))


@cache_by_value
@jax.jit
def _has_root(model: PlugInModel, rows: Rows, theta: Array, nu: Array, M: Array) -> Array:
    def gradient(row: PyTree) -> Array:
        # ν is an estimate, and the second term takes out its error to first order.
        return model.g(theta, nu, row) + M @ model.eps(theta, nu, 0, row)

    steps = _count_steps(USUAL_TIER, _find_thinning(rows))
    sample, states, taken = _draw_sample(rows, 1, FLOAT64)
    if isinstance(rows, HeldRows):
        # Their mean is exact. It is allowed the error that drawn rows would have.
        values = jax.vmap(gradient)(sample)
        se = values.std(axis=0) / (_CHAINS * steps) ** 0.5
    else:
        span = range(taken, taken + steps)
        values = _average_halves(rows, states, span, gradient, len(theta), FLOAT64).mean(axis=0)
        se = values.std(axis=0) / _CHAINS**0.5
    return (abs(values.mean(axis=0)) <= 5 * se).all()


# How many drawn rows an estimate takes


def choose_tier(problem: AnyProblem, steps: int | None) -> Tier | None:
    """Return the lowest tier that serves the horizon, or with no horizon the usual tier.

    It is None if a run estimates nothing from drawn rows.

    Raises:
        ValueError: if θ* is not given, and no tier serves the horizon.
    """
    if not isinstance(problem, DataProblem) or not _is_estimated(problem):
        return None
    is_given = problem.truth is not None
    thinning = _find_thinning(problem.rows)
    numbers = list(range(USUAL_TIER, _TOP_TIER + 1))
    if is_given and steps is not None:
        numbers.insert(0, SHORT_TIER)
    for number in numbers:
        longest = _CHAINS * _count_steps(number, thinning) // (_ROWS_PER_RUN_ROW * problem.batch)
        if steps is None or steps <= longest:
            return Tier(number, longest)
    if is_given:  # Only b is measured from an estimate.
        return Tier(_TOP_TIER, float("inf"))
    raise ValueError(
        f"steps is {steps}, but an estimate of θ* is precise enough for at most {longest:,} steps "
        "on these rows; give truth"
    )


def _is_estimated(problem: DataProblem) -> bool:
    """Whether a run takes θ* or ν* from drawn rows."""
    if isinstance(problem.truth, Solution) or isinstance(problem.rows, HeldRows):
        return False
    if problem.truth is not None and not problem.has_nuisance:
        return False
    return find_closed_form(problem.model, problem.rows) is None


def _find_thinning(rows: Rows) -> int:
    """Return the factor by which wide rows are drawn in smaller numbers."""
    width = sum(part.size for part in jax.tree.leaves(rows.trace_row()))
    return min(ceil(width / _NARROW_ROW), _MOST_THINNING)


def _count_sample_steps(tier: int, thinning: int) -> int:
    """Return how many rows of each chain are held as the sample."""
    return _SHORT_SAMPLE_STEPS if tier == SHORT_TIER else _SAMPLE_STEPS // thinning


def _count_steps(tier: int, thinning: int) -> int:
    """Return how many rows a tier draws from each chain."""
    return int(_USUAL_STEPS * _GROWTH**tier) // thinning


# The choice of a route to the solution


def _solve(problem: DataProblem, tier: int, only_nuisance: bool) -> Solution:
    """Return the solution that the problem holds, or a closed form, or the result of a search."""
    if isinstance(problem.truth, Solution):
        return problem.truth
    _check_rows(problem)
    is_given = problem.truth is not None
    guess = find_truth(problem) if is_given else guess_minimizer(problem) + np.zeros(problem.p)
    has_tracers = _has_tracers(problem.model, problem.rows, guess)
    dtype = get_default_dtype() if has_tracers else FLOAT64
    # With no tracers it is solved at once, even inside a caller's `jit`.
    with nullcontext() if has_tracers else eval_context(), on_host(), use_precision(dtype):
        model, rows, guess = cast((problem.model, problem.rows, guess), dtype)
        known = find_closed_form(model, rows)
        if known is not None:
            return known._replace(theta=guess) if is_given else known
        if not has_tracers:
            return _search_or_refuse(model, rows, guess, is_given, only_nuisance, tier)
        candidate = _choose_search(model, is_given, only_nuisance)(model, rows, guess, tier=tier)
        factor = jnp.where(candidate.is_root & candidate.is_steady, 1, jnp.nan)
        return jax.tree.map(lambda x: x * factor, candidate.solution)


def _has_tracers(*parts: PyTree) -> bool:
    """Whether the parts hold a traced number, or a function that reads one."""
    return is_traced((parts, [trace.held for trace in list_traces(parts)]))


def _check_rows(problem: DataProblem) -> None:
    """Let the model check some drawn rows. Any others were checked when the problem was built."""
    model, rows = problem.model, problem.rows
    if isinstance(rows, HeldRows | GaussianRows) or _has_tracers(model, rows):
        return
    with eval_context(), on_host(), use_precision(FLOAT64):
        _check_drawn_rows(*cast((model, rows), FLOAT64))


@cache_by_value
def _check_drawn_rows(model: PlugInModel, rows: Rows) -> None:
    # A check that reads only shapes works on traced rows, and needs none to be drawn.
    if inputs.catch_error(lambda: model.check(_draw_examples(rows))):
        model.check(jax.device_get(_draw_examples(rows)))


@jax.jit
def _draw_examples(rows: Rows) -> PyTree:
    return _draw_sample(rows, 1, FLOAT64)[0]


@cache_by_value
def _search_or_refuse(
    model: PlugInModel, rows: Rows, guess: Array, is_given: bool, only_nuisance: bool, tier: int
) -> Solution:
    """Return the solution on the host, or raise `NoTruthError`."""
    if not is_given and type(model) is Quantile and isinstance(rows, HeldRows):
        guess = _solve_quantile(rows.data[0], rows.data[1], model.tau)
        is_given = True
    search = _choose_search(model, is_given, only_nuisance)
    candidate = jax.device_get(search(model, rows, guess, tier=tier))
    # A far start may have no slope to follow, so try again from 0.
    if not (is_given or candidate.is_root) and guess.any():
        candidate = jax.device_get(search(model, rows, 0 * guess, tier=tier))
    if model.learns_nuisance and is_given and not candidate.is_root:
        # h alone may not fix ν*, as for a Lagrange multiplier.
        candidate = jax.device_get(_search(model, rows, guess, is_given=False, tier=tier))
        solution = candidate.solution._replace(theta=np.asarray(guess), variance=None)
        candidate = candidate._replace(solution=solution)
    if model.learns_nuisance and not candidate.is_root:
        raise NoTruthError(
            "the means of gradient and nuisance_gradient have no single root that Newton's method "
            "can find; start theta1 and initial_nuisance nearer to it, and smooth any jump"
        )
    if not candidate.is_root:
        raise NoTruthError(
            "the model's mean gradient has no single root that Newton's method can find: it "
            f"stopped at {inputs.abridge(candidate.solution.theta)}; give truth, or start theta1 "
            "nearer to it"
        )
    if not candidate.is_steady:
        raise NoTruthError(
            "the rows still drift after thousands of steps, so they do not show the model's means; "
            "draw start from the chain's stationary law"
        )
    return candidate.solution


def _solve_quantile(X: np.ndarray, y: np.ndarray, tau: Array) -> np.ndarray:
    """Return the exact coefficients of a quantile regression."""
    # They are the multipliers of the dual linear programme (Koenker, 2005, section 6.2).
    X = X.reshape(len(X), -1)
    dual = optimize.linprog(
        -y.ravel(), A_eq=X.T, b_eq=(1 - tau) * X.sum(axis=0), bounds=(0, 1), method="highs-ipm"
    )
    return -dual.eqlin.marginals


def _choose_search(
    model: PlugInModel, is_given: bool, only_nuisance: bool
) -> Callable[..., _Candidate]:
    if only_nuisance and not model.learns_nuisance:
        return _average_nuisance
    return partial(_search, is_given=is_given)


# The searches


@partial(jax.jit, static_argnames=("is_given", "tier"))
def _search(
    model: PlugInModel, rows: Rows, theta: jax.Array, is_given: bool, tier: int
) -> _Candidate:
    """Return the whole solution. `theta` is θ* if that is given, and otherwise a guess."""
    p, dtype = len(theta), theta.dtype
    thinning = _find_thinning(rows)
    sample, states, taken = _draw_sample(rows, _count_sample_steps(tier, thinning), dtype)
    # The root's derivative comes from the last step alone, by the implicit function theorem.
    fixed = lax.stop_gradient((model, sample, theta))
    root, nu = lax.stop_gradient(_find_sample_root(*fixed, is_given))  # A closure may be traced.
    theta = theta if is_given else root
    slopes = lax.stop_gradient(_compute_slopes(model, sample, theta, nu))

    def innovations(theta: Array, nu: Array, row: PyTree) -> jax.Array:
        """Return one row's gradient and its ε = −h, as one vector."""
        return jnp.concatenate([model.g(theta, nu, row), model.eps(theta, nu, 0, row)])

    def newton_step(means: jax.Array) -> jax.Array:
        """Return the move of (θ, ν) that means of `innovations` call for, along the last axis."""
        gradient, eps = means[..., :p], means[..., p:]
        if is_given:
            return jnp.concatenate([jnp.zeros_like(gradient), slopes.solve_nuisance(eps)], -1)
        return jnp.concatenate(slopes.solve(gradient, eps), -1)

    # It is a root if the step that remains is small beside the step that one row would cause.
    by_row = jax.vmap(partial(innovations, theta, nu))(sample)
    remaining = newton_step(by_row.mean(axis=0))
    # The two noises are taken apart, since together they may cancel to rounding.
    is_theta = np.arange(p + len(nu)) < p
    spread = newton_step(by_row * is_theta[None]).std(axis=0)
    spread += newton_step(by_row * ~is_theta[None]).std(axis=0)
    rounding = 100 * jnp.finfo(dtype).eps * (spread + abs(jnp.concatenate([theta, nu])))
    slack = 0.02 * spread + jnp.where(is_theta, rounding[:p].max(), rounding.max())
    is_root = (abs(remaining) <= slack).all() & jnp.isfinite(slack).all()

    # The last step is taken on the whole population, or on as many rows as the tier draws.
    is_steady: Array | bool = True
    if isinstance(rows, HeldRows):
        theta, nu = theta + remaining[:p], nu + remaining[p:]
        # Only a jump in g leaves any variance.
        variance = newton_step(average_over(sample, partial(innovations, theta, nu)))[:p] ** 2
    else:
        # A step leaves a share of the error that it found, so each tier starts from the one below.
        for number in range(min(USUAL_TIER, tier), tier + 1):
            span = range(taken, taken + _count_steps(number, thinning))
            function = partial(innovations, theta, nu)
            halves = _average_halves(rows, states, span, function, p + len(nu), dtype)
            early, late = map(newton_step, halves)
            is_steady = _is_steady(early, late, rounding)
            by_chain = (early + late) / 2
            step = by_chain.mean(axis=0)
            theta, nu = theta + step[:p], nu + step[p:]
        variance = by_chain[:, :p].var(axis=0) / _CHAINS

    joint = jnp.cov(jax.vmap(partial(innovations, theta, nu))(sample), rowvar=False, bias=True)
    at_nu = nu if model.learns_nuisance else _average_statistic(model, sample, theta)
    H, M, B, A = _compute_slopes(model, sample, theta, at_nu)
    solution = Solution(
        theta,
        nu,
        H,
        M,
        S=joint[:p, :p],
        Q=joint[p:, p:],
        C0=joint[:p, p:],
        variance=None if is_given else lax.stop_gradient(variance),
        A=A,
        B=B,
    )
    return _Candidate(solution, is_root, is_steady)


def _find_sample_root(
    model: PlugInModel, sample: PyTree, theta: jax.Array, is_given: bool
) -> tuple[jax.Array, jax.Array]:
    """Return the sample's own θ* and ν*, or where the search for them stops."""
    p = len(theta)
    average_statistic = partial(_average_statistic, model, sample)
    average_h = partial(_average_h, model, sample)

    def make_field(at: Array) -> Callable:
        field = _make_field(model, sample, at, average_statistic(at))
        return lambda theta: field(theta, average_statistic(theta))

    def make_joint_field(at: Array) -> Callable:
        field = _make_field(model, sample, at[:p], at[p:])
        return lambda x: jnp.concatenate([field(x[:p], x[p:]), average_h(x[:p], x[p:])])

    if not model.learns_nuisance:  # At each θ, the root in ν is a plain mean.
        theta = theta if is_given else find_root(make_field, theta)
        return theta, average_statistic(theta)
    # ν goes first, since at ν_0 the gradient may have no slope in θ.
    start = jnp.asarray(model.phi(None, theta.dtype))
    nu = find_root(lambda _: partial(average_h, theta), start)
    if is_given:
        return theta, nu
    both = find_root(make_joint_field, jnp.concatenate([theta, nu]))
    return both[:p], both[p:]


@partial(jax.jit, static_argnames="tier")
def _average_nuisance(model: PlugInModel, rows: Rows, theta: Array, tier: int) -> _Candidate:
    """Return a statistic's ν* and M at a given θ*, with a rough H and no covariances."""
    dtype = theta.dtype
    thinning = _find_thinning(rows)
    sample, states, taken = _draw_sample(rows, _count_sample_steps(tier, thinning), dtype)
    nu = _average_statistic(model, sample, theta)
    M = jacobian(partial(_make_field(model, sample, theta, nu), theta), nu)

    # A run reads H only to judge its precision, and to explain a divergence.
    stride = max(count_rows(sample) // _ROUGH_ROWS, 1)
    few_rows = jax.tree.map(lambda part: part[::stride], sample)
    H = jacobian(partial(_make_field(model, few_rows, theta, nu), nu=nu), theta)

    is_steady: Array | bool = True
    if not isinstance(rows, HeldRows):
        span = range(taken, taken + _count_steps(tier, thinning))
        eps = partial(model.eps, theta, nu, 0)
        early, late = _average_halves(rows, states, span, eps, len(nu), dtype)
        is_steady = _is_steady(early, late, 100 * jnp.finfo(dtype).eps * abs(nu))
        nu = nu + (early + late).mean(axis=0) / 2
    # Only a run gets this solution, and it reads no covariance.
    solution = Solution(theta, nu, H, M, S=None, Q=None, C0=None)  # type: ignore[arg-type]
    return _Candidate(solution, jnp.isfinite(nu).all(), is_steady)


def _is_steady(early: jax.Array, late: Array, rounding: Array) -> Array:
    """Whether the chains' means over the first half of the steps agree with those over the rest."""
    drift = lax.stop_gradient(late - early)
    allowed = _DRIFT_LIMIT * drift.std(axis=0) / _CHAINS**0.5 + rounding
    return (abs(drift.mean(axis=0)) <= allowed).all()


# Means of a model over a sample


def average_over(sample: PyTree, function: Callable) -> PyTree:
    """Return the mean of `function(row)` over the sample's rows."""
    return jax.tree.map(lambda x: x.mean(axis=0), jax.vmap(function)(sample))


def choose_bandwidth(model: PlugInModel, theta: Array, nu: Array, sample: PyTree) -> Array | None:
    """Return the bandwidth for `model.smoothed` at θ, or None if the model smooths nothing."""
    residuals = jax.vmap(partial(model.residual, theta, nu))(sample)
    if residuals is None:
        return None
    sizes = jnp.abs(residuals)
    # Where most residuals are 0, so is their median.
    spread = jnp.maximum(jnp.median(sizes), 1e-3 * sizes.mean())
    return lax.stop_gradient(smoothing_bandwidth(spread, len(sizes)))


def _average_statistic(model: PlugInModel, sample: PyTree, theta: Array) -> jax.Array:
    """Return the sample's ν at θ."""
    return average_over(sample, lambda row: model.phi(row, theta.dtype, theta))


def _average_h(model: PlugInModel, sample: PyTree, theta: Array, nu: Array) -> jax.Array:
    return average_over(sample, partial(model.h, theta, nu))


def _make_field(model: PlugInModel, sample: PyTree, theta: Array, nu: Array) -> Callable:
    """Return the smoothed mean gradient as a function of θ and ν, with this point's bandwidth."""
    bandwidth = choose_bandwidth(model, theta, nu, sample)

    def field(theta: Array, nu: Array) -> Array:
        return average_over(sample, lambda row: model.smoothed(theta, nu, row, bandwidth))

    return field


def _compute_slopes(model: PlugInModel, sample: PyTree, theta: Array, nu: Array) -> Slopes:
    field = _make_field(model, sample, theta, nu)
    average_h = partial(_average_h, model, sample)
    H = jacobian(partial(field, nu=nu), theta)
    M = jacobian(partial(field, theta), nu)
    h_of_theta = partial(average_h, nu=nu)
    # The trace says whether B is 0, even where its numbers are traced.
    B = jacobian(h_of_theta, theta) if reads_argument(h_of_theta, theta) else None
    A = jacobian(partial(average_h, theta), nu) if model.learns_nuisance else None
    return Slopes(H, M, B, A)


# Rows that are drawn along many chains. The keys are fixed, so that θ* belongs to the problem.


@partial(jax.jit, static_argnames=("count", "dtype"))
def pick_rows(rows: Rows, count: int, dtype: Any) -> PyTree:
    """Return at most `count` rows that stand for all."""
    sample = _draw_sample(rows, ceil(count / _CHAINS), dtype)[0]
    chosen = np.random.default_rng(0).permutation(count_rows(sample))[:count]
    return jax.tree.map(lambda part: part[chosen], sample)


def _draw_sample(rows: Rows, steps: int, dtype: Any) -> tuple[PyTree, PyTree, int]:
    """Return a sample, the chains' states after it, and the steps that they have taken.

    The sample is all the held rows, or else `steps` rows of each chain.
    """
    if isinstance(rows, HeldRows):
        return jax.tree.map(jnp.asarray, rows.data), None, 0
    keys = jax.random.split(make_fixed_key(), _CHAINS)
    states = jax.vmap(partial(rows.begin, dtype=dtype))(keys)
    draw = _make_draw(rows, dtype)
    if not rows.independent:  # A Markov chain needs time to forget its start.
        states, _ = lax.scan(lambda old, k: (draw(old, k)[0], None), states, jnp.arange(_WARM_UP))
    taken = _WARM_UP + steps
    states, by_step = lax.scan(draw, states, jnp.arange(_WARM_UP, taken))
    return jax.tree.map(lambda part: lax.collapse(part, 0, 2), by_step), states, taken


def _average_halves(
    rows: Rows, states: PyTree, span: range, function: Callable, size: int, dtype: Any
) -> jax.Array:
    """Return each chain's mean of `function(row)` over each half of the steps in `span`.

    The shape is (2, chains, size), where `size` is the length of the function's result.
    """
    half = len(span) // 2
    draw = _make_draw(rows, dtype)

    def add_step(carry: tuple, count: jax.Array) -> tuple:
        states, totals = carry
        states, drawn = draw(states, span.start + count)
        totals = totals.at[count // half].add(jax.vmap(function)(drawn))
        return (states, totals), None

    totals = jnp.zeros((2, _CHAINS, size), dtype)
    (_, totals), _ = lax.scan(add_step, (states, totals), jnp.arange(2 * half))
    return totals / half


def _make_draw(rows: Rows, dtype: Any) -> Callable:
    """Return `draw(states, k)`, which gives the chains' new states and their rows of step k."""
    draw_rows = jax.vmap(partial(rows.draw, rows.prepare()))

    def draw(states: PyTree, k: jax.Array) -> tuple:
        key = jax.random.fold_in(make_fixed_key(1), k)
        return draw_rows(Variates.from_key(key, rows.counts, dtype, _CHAINS), states)

    return draw
