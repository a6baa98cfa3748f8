"""θ* and ν* of a problem on rows, and its matrices there.

They come from a closed form, or else from Newton's method on a sample. Rows that are held are their
own population. For drawn rows, one more step on far more of them leaves an error that is small, and
whose variance is known.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import optimize

from ...core.arrays import Array, PyTree, is_traced, namespace
from ...core.cache import cached
from ...core.dtypes import FLOAT64, cast, default_dtype, on_host, precision
from ...core.identity import traces_of
from ...core.inputs import brief
from ...core.unstable import eval_context
from ..starts import first_guess_of
from .closed_forms import Solution, closed_form
from .plug_in import PlugInModel
from .population import CHAINS, along_chains, bandwidth_at, first_rows, jacobian, mean_over
from .problem import DataProblem
from .ready_made import Quantile
from .rows import HeldRows, Rows

_MOST_NEWTON_STEPS, _MOST_HALVINGS = 100, 40
# Steps of each chain, for the sample and for the last step. Wide rows get fewer.
_SAMPLE_STEPS, _REFINING_STEPS, _NARROW = 2**8, 2**13, 16
_Z_LIMIT = 7


class NoTruthError(ValueError):
    """No θ* was found."""


class _Finding(NamedTuple):
    solution: Solution
    is_root: Array
    is_steady: Array  # whether the first half of the drawn rows agrees with the second
    examples: PyTree


def truth_of(problem: DataProblem) -> Array:
    """θ*, with no solving if it was given."""
    if isinstance(problem.truth, Solution | None):
        return solution_of(problem).theta
    return namespace(problem.truth).broadcast_to(problem.truth, problem.p)


def solution_of(problem: DataProblem) -> Solution:
    """In NumPy's float64, unless the model or the rows are traced.

    Raises:
        NoTruthError: if no θ* is found. Under tracing, all is NaN.
    """
    if isinstance(problem.truth, Solution):
        return problem.truth
    given = None if problem.truth is None else truth_of(problem)
    guess = first_guess_of(problem.theta1) + np.zeros(problem.p) if given is None else given
    parts = problem.model, problem.rows
    traced = is_traced((parts, guess, [trace.held for trace in traces_of(parts)]))
    dtype = default_dtype() if traced else FLOAT64
    with nullcontext() if traced else eval_context(), on_host(), precision(dtype):
        model, rows, guess = cast((*parts, guess), dtype)
        if (known := closed_form(model, rows)) is not None:
            return known if given is None else known._replace(theta=guess)
        if not traced:
            return _checked(model, rows, guess, given is not None)
        found = _find(model, rows, guess, solves=given is None)
        factor = jnp.where(found.is_root & found.is_steady, 1, jnp.nan)
        return jax.tree.map(lambda x: x * factor, found.solution)


@cached
def _checked(model: PlugInModel, rows: Rows, guess: Array, given: bool) -> Solution:
    if not given and type(model) is Quantile and isinstance(rows, HeldRows):
        guess, given = _best_quantile(rows.data[0], rows.data[1], model.tau), True
    found = jax.device_get(_find(model, rows, guess, solves=not given))
    if not (given or found.is_root) and guess.any():  # A far start may have no slope to follow.
        found = jax.device_get(_find(model, rows, 0 * guess, solves=True))
    model.check(found.examples)
    if not found.is_root:
        raise NoTruthError(
            "the model's mean gradient has no single root that Newton's method can find: it "
            f"stopped at {brief(found.solution.theta)}; give truth, or start theta1 nearer to it"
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


@partial(jax.jit, static_argnames="solves")
def _find(model: PlugInModel, rows: Rows, guess: Array, solves: bool) -> _Finding:
    p, dtype = len(guess), guess.dtype
    width = sum(
        part.size for part in jax.tree.leaves(jax.eval_shape(lambda: rows.rehearsed(dtype)))
    )
    fewer = min(-(-width // _NARROW), 16)
    sample, states, taken = first_rows(rows, _SAMPLE_STEPS // fewer, dtype)
    # θ*'s derivative comes from the last step alone, by the implicit function theorem.
    theta = _newton(*lax.stop_gradient((model, sample, guess))) if solves else guess
    nu = _nuisance(model, sample, theta)
    slope, M = lax.stop_gradient(_slopes(model, sample, theta, total=True))

    def shifts(row: PyTree) -> Array:
        """What one row would move θ and ν by."""
        eps = model.phi(row, dtype, theta) - nu
        return jnp.concatenate([model.g(theta, nu, row), eps])

    def moves(means: Array) -> Array:
        """Of θ and of ν, from means of `shifts` along the last axis."""
        step = -jnp.linalg.solve(slope, (means[..., :p] + means[..., p:] @ M.T).T).T
        return jnp.concatenate([step if solves else jnp.zeros_like(step), means[..., p:]], -1)

    each, of_gradient = jax.vmap(shifts)(sample), np.arange(p + len(nu))[None] < p
    # The two noises are taken apart, since together they may cancel to rounding.
    spread = moves(each * of_gradient).std(axis=0) + moves(each * ~of_gradient).std(axis=0)
    rounding = 100 * jnp.finfo(dtype).eps * (spread + abs(jnp.concatenate([theta, nu])))
    remaining, slack = moves(each.mean(axis=0))[:p], 0.02 * spread[:p] + rounding[:p].max()
    is_root, is_steady = (abs(remaining) <= slack).all() & jnp.isfinite(slack).all(), True
    if isinstance(rows, HeldRows):
        theta = theta + remaining
        nu = _nuisance(model, sample, theta)
        variance = moves(mean_over(sample, shifts))[:p] ** 2  # Only a jump in g leaves any.
    else:
        span = range(taken, taken + _REFINING_STEPS // fewer)
        early, late = map(moves, _halves(rows, states, span, shifts, p + len(nu), dtype))
        by_chain, drift = (early + late) / 2, lax.stop_gradient(late - early)
        is_steady = (abs(drift.mean(0)) <= _Z_LIMIT * drift.std(0) / CHAINS**0.5 + rounding).all()
        theta, nu = theta + by_chain.mean(axis=0)[:p], nu + by_chain.mean(axis=0)[p:]
        variance = by_chain[:, :p].var(axis=0) / CHAINS

    joint = jnp.cov(jax.vmap(shifts)(sample), rowvar=False, bias=True)
    (H, M), noise = _slopes(model, sample, theta), (joint[:p, :p], joint[p:, p:], joint[:p, p:])
    solution = Solution(theta, nu, H, M, *noise, lax.stop_gradient(variance) if solves else None)
    return _Finding(solution, is_root, is_steady, jax.tree.map(lambda x: x[:CHAINS], sample))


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
