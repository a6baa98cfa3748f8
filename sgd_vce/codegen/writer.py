"""TODO"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from ..core.jax_internals import Jaxpr, JaxprEqn, Literal
from . import arrays
from . import arrays as indexing
from .primitives import apply, expansion, scalar_function, select
from .values import (
    I32,
    Body,
    Memory,
    Scalar,
    Unsupported,
    Value,
    all_known,
    arranged,
    each,
    held_as,
    known,
    require_few_entries,
    strides_of,
)

# SECTION: The part of a trace that its results depend on. JAX's own pruning stops at a `while`.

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


# SECTION: Walks a trace and writes each equation, with its calls, branches and loops.

# A value for each operand or result. One that nothing needs is None.
Values = Sequence[Any]

_MOST_UNROLLED = 4  # The limit on operations does not count these copies.


class Writer:
    """Writes traces into `code`.

    Attributes:
        destinations: Where in the kernel's results some variables of the outermost trace belong.
            A scan stores its stacked outputs there as it goes, so they take no registers.
        constants: The arrays that inner calls close over. They too are passed in memory.
    """

    def __init__(self, code: Body, destinations: dict[Any, Memory]) -> None:
        self.code = code
        self.destinations = destinations
        self.constants: dict[int, tuple[Any, Memory]] = {}

    def trace(self, part: Live, operands: Values) -> Values:
        values = dict(zip(part.jaxpr.invars, operands, strict=True))
        values |= {x: self._constant(value, x.aval) for x, value in part.constants.items()}

        def read(atoms: Sequence[Any], chosen: Sequence[bool]) -> Iterator[Any]:
            for atom, needed in zip(atoms, chosen, strict=True):
                if not needed:
                    yield None
                elif not isinstance(atom, Literal):
                    yield values[atom]
                else:
                    yield self._literal(atom.val, atom.aval)

        for step in part.steps:
            results = self._step(step, list(read(step.equation.invars, step.needs)))
            values.update(zip(step.equation.outvars, results, strict=True))
        return list(read(part.jaxpr.outvars, part.wanted))

    def _literal(self, value: Any, aval: Any) -> Value:
        return self._constant(value, aval) if aval.shape else all_known(value, held_as(aval.dtype))

    def _constant(self, value: Any, aval: Any) -> Memory:
        pointer = f"constant{len(self.constants)}"
        memory = Memory(pointer, held_as(aval.dtype), aval.shape, strides_of(aval.shape))
        return self.constants.setdefault(id(value), (value, memory))[1]

    def _step(self, step: LiveEquation, operands: Values) -> Values:
        equation, name = step.equation, step.equation.primitive.name
        if name in IDENTITIES:
            return operands
        if name in CALLS:
            return self.trace(step.inner[0], operands)
        if name in ("cond", "scan", "while"):
            return getattr(self, f"_{name}")(equation, operands, *step.inner)
        aval = equation.outvars[0].aval
        result = arrays.Output(aval.shape, held_as(aval.dtype))
        if definition := expansion(equation):
            for operand in equation.invars:
                held_as(operand.aval.dtype)  # JAX has other kinds of key.
            return self.trace(live(definition), operands)
        found = self._primitive(equation, result, operands)
        return found if isinstance(found, list) else [found]

    def _primitive(self, equation: Any, result: arrays.Output, operands: Values) -> Any:
        code, name, params = self.code, equation.primitive.name, equation.params
        if name == "convert_element_type" and equation.invars[0].aval.dtype == result.dtype:
            return operands[0]
        if not any(x.aval.size for x in equation.outvars):
            return [np.empty(x.aval.shape, object) for x in equation.outvars]
        stays_in_memory = name in arrays.VIEWS or name == "dynamic_slice"
        if not (stays_in_memory and isinstance(operands[0], Memory)):
            require_few_entries(equation.outvars[0].aval.size)
        if rule := arrays.VIEWS.get(name) or indexing.RULES_INDEXING.get(name):
            return rule(code, result, *operands, **params)
        entries = map(code.entries, operands)
        if rule := arrays.RULES.get(name):
            return rule(code, result, *entries, **params)
        if function := scalar_function(code, name, params, result.dtype):
            return each(function, *entries)
        if name.startswith("scatter"):
            return indexing.scatter(code, self._combination(params), *entries, **params)
        if name == "platform_index":  # The host stands in for a card, so it takes the same branch.
            fits = [names is None or "cuda" in names for names in params["platforms"]]
            if any(fits):
                return all_known(fits.index(True), result.dtype)
        raise Unsupported(f"it uses the primitive {name}, which the kernel cannot write")

    def _combination(self, params: dict[str, Any]) -> indexing.Combine:
        """How a scatter makes an entry from the old one and the update."""
        if params["update_jaxpr"] is None:
            return lambda old, new: new
        if params["update_consts"]:
            raise Unsupported("it scatters a closure, which the kernel cannot write")
        part = live(params["update_jaxpr"])
        return lambda *pair: self._flat(self.trace(part, [np.asarray(x) for x in pair]))[0]

    def _flat(self, values: Values) -> list[Scalar]:
        return [x for value in values if value is not None for x in self.code.entries(value).flat]

    def _carry(self, starts: Values) -> Values:
        variables = iter(self.code.carried(self._flat(starts)))
        return [
            None if x is None else arranged((next(variables) for _ in range(x.size)), x.shape)
            for x in starts
        ]

    def _assign(self, variables: Values, values: Values) -> None:
        self.code.assign(self._flat(variables), self._flat(values))

    def _cond(self, equation: Any, operands: Values, *branches: Live) -> Values:
        code, (which,), last = self.code, self._flat(operands[:1]), len(branches) - 1
        if which.value is not None:
            number = int(which.value) if 0 <= which.value < last else last
            return self.trace(branches[number], operands[1:])

        def declared(aval: Any) -> np.ndarray:
            require_few_entries(aval.size)
            dtype = held_as(aval.dtype)
            return arranged((code.variable(dtype) for _ in range(aval.size)), aval.shape)

        wanted = zip(equation.outvars, branches[0].wanted, strict=True)
        results = [declared(x.aval) if keep else None for x, keep in wanted]
        with code.block(f"switch ({which})"):
            for number, branch in enumerate(branches):
                with code.block(f"case {number}:" if number < last else "default:"):
                    self._assign(results, self.trace(branch, operands[1:]))
                    code.line("break;")
        return results

    def _while(self, equation: Any, operands: Values, test: Live, body: Live) -> Values:
        code, m = self.code, equation.params["cond_nconsts"]
        n = m + equation.params["body_nconsts"]
        state = self._carry(operands[n:])
        with code.block("#pragma unroll 1\nwhile (true)"):
            going = code.entries(self.trace(test, [*operands[:m], *state])[0])
            any_going = reduce(partial(apply, code, "or"), going.flat) if going.size else "false"
            code.line(f"if (!{any_going}) break;")
            new = self.trace(body, [*operands[m:n], *state])
            if going.ndim:  # Under `vmap`, those that have finished wait for the others.
                new = [self._where(going, *pair) for pair in zip(state, new, strict=True)]
            self._assign(state, new)
        return state

    def _where(self, going: np.ndarray, old: Any, new: Any) -> Any:
        if old is None:
            return None
        going = going.reshape(going.shape + (1,) * (old.ndim - going.ndim))
        return each(partial(select, self.code), going, old, self.code.entries(new))

    def _scan(self, equation: Any, operands: Values, body: Live) -> Values:
        code, params = self.code, equation.params
        n, carried = scan_layout(equation)
        fixed, state, scanned = operands[:n], operands[n : n + carried], operands[n + carried :]
        length, order = params["length"], -1 if params["reverse"] else 1

        def turn(index: Scalar, state: Values) -> Values:
            rows = [None if x is None else self._row(x, index) for x in scanned]
            return self.trace(body, [*fixed, *state, *rows])

        stacked = list(zip(equation.outvars[carried:], body.wanted[carried:], strict=True))
        stored = [self.destinations.get(x) for x, _ in stacked]
        writes_registers = any(keep and x not in self.destinations for x, keep in stacked)
        reads_registers = any(isinstance(x, np.ndarray) for x in scanned)
        if length > 1 and not (writes_registers or reads_registers):
            state = self._carry(state)
            count = code.variable(I32)
            pragma = f"#pragma unroll {min(params['unroll'] or length, _MOST_UNROLLED)}"
            with code.block(f"{pragma}\nfor ({count} = 0; {count} < {length}; {count}++)"):
                index = count if order == 1 else apply(code, "sub", known(length - 1, I32), count)
                results = turn(index, state)
                for memory, row in zip(stored, results[carried:], strict=True):
                    if memory is not None:
                        code.store_row(memory, index, row)
                self._assign(state, results[:carried])
            return [*state, *stored]

        # Registers cannot be indexed, so each turn is written out.
        require_few_entries(max((x.aval.size for x, keep in stacked if keep), default=0))
        stacks: Values = [np.empty(x.aval.shape, object) if keep else None for x, keep in stacked]
        for k in range(length)[::order]:
            code.spend(1)
            results = turn(known(k, I32), state)
            state = results[:carried]
            for stack, row in zip(stacks, results[carried:], strict=True):
                if stack is not None:
                    stack[k, ...] = code.entries(row)
        return [*state, *stacks]

    def _row(self, x: Any, index: Scalar) -> Any:
        starts = [index, *[known(0, I32)] * (len(x.shape) - 1)]
        row = indexing.window(self.code, x, starts, (1, *x.shape[1:]))
        return arrays.reshaped(self.code, row, x.shape[1:])
