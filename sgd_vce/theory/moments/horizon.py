"""How long the limit takes to arrive."""

import numpy as np

from ...core import inputs
from ...core.dtypes import FLOAT64, cast, on_host, precision
from ...core.unstable import under_transformation
from ...model.data.problem import AnyProblem
from ..chains.evolution import MAX_HORIZON
from ..hypotheses import HypothesisError
from ..linearised import linearised
from .exact import is_smooth, moments_of, system_of
from .limits import limit_covariance

_IN_A_DOUBLING, _IN_A_BRACKET, _NARROWINGS = 8, 100, 2
_LONGEST_WALK = 2**18  # A grid's segments are short, and a walk through all of them must be quick.
_GRID = np.union1d(
    np.floor(2 ** np.arange(0, np.log2(MAX_HORIZON), 1 / _IN_A_DOUBLING)), MAX_HORIZON
).astype(np.int64)


def horizon(problem: AnyProblem, within: float = 0.1) -> float:
    """The horizon from which T · E‖θ̄_T − θ*‖² stays near its limit, with no burn-in.

    The curve may come near its limit and leave again, so this is its last crossing. The search
    tries eight times in each doubling of T up to 1e15, and then narrows to one part in 1e5.

    Args:
        problem: one that has exact moments and a limit. Any F but a quadratic is linearised.
        within: the largest relative distance from the limit, above 0.

    Returns:
        A whole number, or inf if the curve is still outside at 1e15.

    Raises:
        HypothesisError: if Theorem 2 does not apply, or a remainder is not declared `Smooth`.
        ValueError: if float64 cannot hold the moments.
    """
    if under_transformation():
        raise ValueError("horizon is a search on the host; call it outside jit, vmap and grad")
    within = float(inputs.scalar("within", within, above=0))
    with on_host(), precision(FLOAT64):
        problem = cast(linearised(problem), FLOAT64)
        limit = np.trace(np.asarray(limit_covariance(problem)))
        if not is_smooth(problem):
            raise HypothesisError("the horizon needs functions of t that are declared Smooth")
        system, times = system_of(problem).diagonalised(), _GRID
        for _ in range(1 + _NARROWINGS):
            scaled = times * np.asarray(moments_of(system, times, 0, longest_walk=_LONGEST_WALK)[1])
            outside = np.flatnonzero(~(abs(scaled - limit) <= within * limit))
            if outside.size and np.isnan(scaled[outside[-1]]):
                raise ValueError(
                    f"float64 cannot hold the moments at T = {times[outside[-1]]:.3g}, as the "
                    "steps or the gain swing θ too far; lower step_size.D or the gain"
                )
            if not outside.size or outside[-1] == len(times) - 1:
                return np.inf if outside.size else 1.0
            before, after = times[outside[-1] :][:2]
            if after - before == 1:
                break
            # With the whole grid, each round runs the same compiled program.
            times = np.union1d(_GRID, np.linspace(before, after, _IN_A_BRACKET + 1, dtype=np.int64))
    return float(after)
