"""The part of a trace that its results depend on. JAX's own pruning stops at a `while`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ....core.unstable import Jaxpr, JaxprEqn, Literal

CALLS = {"closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}
IDENTITIES = {
    *("copy", "device_put", "in_one_pass", "name", "optimization_barrier", "pvary"),
    *("random_clone", "reshard", "sharding_constraint", "stop_gradient"),
}


class LiveEquation(NamedTuple):
    """An equation that matters, the operands that it needs, and the traces inside it."""

    equation: Any
    needs: Sequence[bool]
    inner: Sequence["Live"] = ()


class Live(NamedTuple):
    """A trace's steps towards the results that are `wanted`, and the inputs that it `needs`."""

    jaxpr: Jaxpr
    constants: dict[Any, Any]
    steps: list[LiveEquation]
    needs: list[bool]
    wanted: Sequence[bool]


def live(trace: Any, wanted: Sequence[bool] | None = None) -> Live:
    """Prune an open or a closed jaxpr. All its results are wanted by default."""
    jaxpr = getattr(trace, "jaxpr", trace)
    wanted = [True] * len(jaxpr.outvars) if wanted is None else wanted
    needed, steps = _variables(jaxpr.outvars, wanted), []
    for equation in reversed(jaxpr.eqns):
        used = [variable in needed for variable in equation.outvars]
        if any(used):
            steps.append(_step(equation, used))
            needed |= _variables(equation.invars, steps[-1].needs)
    constants = zip(jaxpr.constvars, getattr(trace, "consts", ()), strict=True)
    return Live(
        jaxpr,
        {variable: value for variable, value in constants if variable in needed},
        steps[::-1],
        [variable in needed for variable in jaxpr.invars],
        wanted,
    )


def scan_layout(equation: JaxprEqn) -> tuple[int, int]:
    """How many operands of a scan are constant, and how many carried. The others lose an axis."""
    body = equation.params["jaxpr"]

    def whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

    carried = whole(equation.outvars, body.out_avals)
    return whole(equation.invars, body.in_avals) - carried, carried


def _variables(atoms: Sequence[Any], chosen: Sequence[bool]) -> set[Any]:
    return {x for x, keep in zip(atoms, chosen, strict=True) if keep and not isinstance(x, Literal)}


def _either(*masks: Sequence[bool]) -> list[bool]:
    return [any(column) for column in zip(*masks, strict=True)]


def _loop_body(trace: Any, first: int, carried: list[bool], stacked: list[bool]) -> Live:
    """A carried value matters if it is wanted, or if one that matters is computed from it."""
    body = live(trace, carried + stacked)
    more = _either(carried, body.needs[first : first + len(carried)])
    return body if more == carried else _loop_body(trace, first, more, stacked)


def _step(equation: JaxprEqn, used: list[bool]) -> LiveEquation:
    name, params = equation.primitive.name, equation.params
    if name in IDENTITIES:
        return LiveEquation(equation, used)
    if name in CALLS:
        called = live(params.get("jaxpr") or params["call_jaxpr"], used)
        return LiveEquation(equation, called.needs, [called])
    if name == "cond":
        branches = [live(branch, used) for branch in params["branches"]]
        return LiveEquation(equation, [True, *_either(*(x.needs for x in branches))], branches)
    if name == "while":
        test = live(params["cond_jaxpr"])
        m, n = params["cond_nconsts"], params["body_nconsts"]
        body = _loop_body(params["body_jaxpr"], n, _either(used, test.needs[m:]), [])
        return LiveEquation(
            equation, [*test.needs[:m], *body.needs[:n], *body.wanted], [test, body]
        )
    if name == "scan":
        n, carried = scan_layout(equation)
        body = _loop_body(params["jaxpr"], n, used[:carried], used[carried:])
        needs = [*body.needs[:n], *body.wanted[:carried], *body.needs[n + carried :]]
        return LiveEquation(equation, needs, [body])
    return LiveEquation(equation, [True] * len(equation.invars))
