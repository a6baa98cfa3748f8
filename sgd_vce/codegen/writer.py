"""Walk a trace and write each equation that matters, with its calls, branches and loops."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np

from ..core.jax_internals import Jaxpr, JaxprEqn, Literal
from . import arrays, wide
from .lanes import Lanes, count_registers
from .primitives import apply, expand, find_definition, find_scalar_function, select
from .values import (
    BOOL,
    I32,
    Memory,
    Scalar,
    Unsupported,
    Value,
    compute_strides,
    get_entry_type,
    make_literal,
    make_literals,
)

# A value for each operand or result. One that nothing needs is None.
Values = Sequence[Any]

_CALLS = {"closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}
# For one thread, these return their operands.
IDENTITIES = {"copy", "device_put", "in_one_pass", "name", "optimization_barrier", "pvary"}
IDENTITIES |= {"random_clone", "reshard", "sharding_constraint", "stop_gradient"}
_MOST_UNROLLED = 4  # turns of a scan. The limit on operations does not count these copies.


# Pruning. JAX's stops at a `while`, so this finds what the results depend on inside loops too.


class LiveEquation(NamedTuple):
    """An equation that matters, the operands that it needs, and the traces inside it."""

    equation: Any
    needs: Sequence[bool]
    inner: Sequence["Live"] = ()


class Live(NamedTuple):
    """A trace's equations towards the results that are `wanted`, and the inputs that it `needs`."""

    jaxpr: Jaxpr
    constants: dict
    equations: list[LiveEquation]
    needs: list[bool]
    wanted: Sequence[bool]


def prune(trace: Any, wanted: Sequence[bool] | None = None) -> Live:
    """Return the part of an open or closed jaxpr that gives the `wanted` results, or all."""
    jaxpr = getattr(trace, "jaxpr", trace)
    if wanted is None:
        wanted = [True] * len(jaxpr.outvars)
    needed = _pick_variables(jaxpr.outvars, wanted)
    kept = []
    for equation in reversed(jaxpr.eqns):
        used = [variable in needed for variable in equation.outvars]
        if any(used):
            kept.append(_prune_equation(equation, used))
            needed |= _pick_variables(equation.invars, kept[-1].needs)
    pairs = zip(jaxpr.constvars, getattr(trace, "consts", ()), strict=True)
    constants = {variable: value for variable, value in pairs if variable in needed}
    return Live(jaxpr, constants, kept[::-1], [x in needed for x in jaxpr.invars], wanted)


def _prune_equation(equation: JaxprEqn, used: list[bool]) -> LiveEquation:
    name, params = equation.primitive.name, equation.params
    if name in IDENTITIES:
        return LiveEquation(equation, used)
    if name in _CALLS:
        called = prune(params.get("jaxpr") or params["call_jaxpr"], used)
        return LiveEquation(equation, called.needs, [called])
    if name == "cond":  # Its first operand picks the branch.
        branches = [prune(branch, used) for branch in params["branches"]]
        return LiveEquation(equation, [True, *_unite(*(x.needs for x in branches))], branches)
    if name == "while":  # Its operands are m constants of the test, n of the body, and the state.
        m, n = params["cond_nconsts"], params["body_nconsts"]
        test = prune(params["cond_jaxpr"])
        body = _prune_loop(params["body_jaxpr"], n, _unite(used, test.needs[m:]), [])
        needs = [*test.needs[:m], *body.needs[:n], *body.wanted]
        return LiveEquation(equation, needs, [test, body])
    if name == "scan":  # Its operands are n constants, the state, and the scanned arrays.
        n, carried = count_scan_operands(equation)
        body = _prune_loop(params["jaxpr"], n, used[:carried], used[carried:])
        needs = [*body.needs[:n], *body.wanted[:carried], *body.needs[n + carried :]]
        return LiveEquation(equation, needs, [body])
    return LiveEquation(equation, [True] * len(equation.invars))


def _prune_loop(trace: Any, first: int, carried: list[bool], stacked: list[bool]) -> Live:
    """Return a loop's pruned body, whose state starts at the input `first`."""
    # A carried value matters if it is wanted, or if one that matters is computed from it.
    body = prune(trace, carried + stacked)
    more = _unite(carried, body.needs[first : first + len(carried)])
    return body if more == carried else _prune_loop(trace, first, more, stacked)


def count_scan_operands(equation: JaxprEqn) -> tuple[int, int]:
    """Return how many operands of a scan are constant, and how many are carried."""
    body = equation.params["jaxpr"]

    # The scanned operands and the stacked results have one axis fewer inside the body.
    def count_whole(outer: Sequence, inner: Sequence) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

    carried = count_whole(equation.outvars, body.out_avals)
    return count_whole(equation.invars, body.in_avals) - carried, carried


def _pick_variables(atoms: Sequence, chosen: Sequence[bool]) -> set:
    return {x for x in compress(atoms, chosen) if not isinstance(x, Literal)}


def _unite(*masks: Sequence[bool]) -> list[bool]:
    return list(map(any, zip(*masks, strict=True)))


# Writing


class Writer:
    """Writes traces into `code`.

    Attributes:
        destinations: Where in the kernel's results some variables of the outermost trace belong.
            A scan stores its stacked outputs there as it goes, so they take no registers.
        constants: By id, each array that an inner call closes over, with its view. These too are
            passed in memory.
    """

    def __init__(self, code: Lanes, destinations: dict[Any, Memory]) -> None:
        self.code = code
        self.destinations = destinations
        self.constants: dict[int, tuple[Any, Memory]] = {}

    def write(self, trace: Live, operands: Values) -> Values:
        """Write a pruned trace on these operands, and return its results."""
        values = dict(zip(trace.jaxpr.invars, operands, strict=True))
        values |= {x: self._add_constant(value, x.aval) for x, value in trace.constants.items()}

        def read(atoms: Sequence, chosen: Sequence[bool]) -> Iterator:
            for atom, needed in zip(atoms, chosen, strict=True):
                if not needed:
                    yield None
                elif not isinstance(atom, Literal):
                    yield values[atom]
                else:
                    yield self._read_literal(atom.val, atom.aval)

        for equation, needs, inner in trace.equations:
            results = self._write_equation(equation, inner, list(read(equation.invars, needs)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(read(trace.jaxpr.outvars, trace.wanted))

    def _read_literal(self, value: Any, aval: Any) -> Value:
        """Return a number as a literal in the text, and an array as an argument of the kernel."""
        if aval.shape:
            return self._add_constant(value, aval)
        return make_literals(value, get_entry_type(aval.dtype))

    def _add_constant(self, value: Any, aval: Any) -> Memory:
        """Return the view of the argument in which the kernel gets this array."""
        name = f"constant{len(self.constants)}"
        memory = Memory(name, get_entry_type(aval.dtype), aval.shape, compute_strides(aval.shape))
        return self.constants.setdefault(id(value), (value, memory))[1]

    def _write_equation(self, equation: Any, inner: Sequence[Live], operands: Values) -> Values:
        name = equation.primitive.name
        if name in IDENTITIES:
            return operands
        if name in _CALLS:
            return self.write(inner[0], operands)
        if name == "cond":
            return self._write_cond(equation, operands, inner)
        if name == "while":
            return self._write_while(equation, operands, *inner)
        if name == "scan":
            return self._write_scan(equation, operands, *inner)
        aval = equation.outvars[0].aval
        result = arrays.Output(aval.shape, get_entry_type(aval.dtype))
        definition = find_definition(equation)
        if name in wide.DEFINITIONS and self._is_wide(equation.invars[:1], equation):
            definition = wide.DEFINITIONS[name]
        if definition:
            for operand in equation.invars:
                get_entry_type(operand.aval.dtype)  # It refuses JAX's other kinds of key.
            return self.write(prune(expand(equation, definition)), operands)
        values = self._write_primitive(equation, result, operands)
        return values if isinstance(values, list) else [values]

    def _is_wide(self, atoms: Sequence, equation: Any) -> bool:
        """Whether any of these atoms is dealt to the lanes, and no operand is empty."""
        is_dealt = any(self.code.is_dealt(x.aval.shape) for x in atoms)
        return is_dealt and all(x.aval.size for x in equation.invars)

    def _write_primitive(self, equation: Any, result: arrays.Output, operands: Values) -> Any:
        """Return the value, or the list of values, from the primitive's rule."""
        code, name, params = self.code, equation.primitive.name, equation.params
        if name == "convert_element_type" and equation.invars[0].aval.dtype == result.dtype:
            return operands[0]
        if not any(x.aval.size for x in equation.outvars):
            return [np.empty(x.aval.shape, object) for x in equation.outvars]
        is_view = name in arrays.VIEWS or name == "dynamic_slice"
        if not (is_view and isinstance(operands[0], Memory)):
            code.require_room(result.shape)
        function = find_scalar_function(code, name, params, result.dtype)
        if function:
            return code.map(function, *operands)
        if name in arrays.MOVES:
            return arrays.MOVES[name](code, result, *map(code.place, operands), **params)
        if name in wide.RULES and self._is_wide([*equation.invars, *equation.outvars], equation):
            return wide.RULES[name](code, result, *operands, **params)
        rule = arrays.VIEWS.get(name) or arrays.INDEXING_RULES.get(name)
        if rule:
            first = operands[0] if isinstance(operands[0], Memory) else code.place(operands[0])
            return rule(code, result, first, *operands[1:], **params)
        return self._write_whole(equation, result, operands)

    def _write_whole(self, equation: Any, result: arrays.Output, operands: Values) -> Any:
        """Return the value from a rule that takes all its operands' entries in each lane."""
        code, name, params = self.code, equation.primitive.name, equation.params
        entries = map(code.load, operands)
        if name in arrays.RULES:
            return arrays.RULES[name](code, result, *entries, **params)
        if name.startswith("scatter"):
            return arrays.scatter(code, self._make_combine(params), *entries, **params)
        if name == "platform_index":  # The host stands in for a card, so it takes the same branch.
            fits = [names is None or "cuda" in names for names in params["platforms"]]
            if any(fits):
                return make_literals(fits.index(True), result.dtype)
        raise Unsupported(f"it uses the primitive {name}, which the kernel cannot write")

    def _make_combine(self, params: dict) -> arrays.Combine:
        """Return the function by which a scatter makes an entry from the old one and the update."""
        if params["update_jaxpr"] is None:
            return lambda old, new: new
        if params["update_consts"]:
            raise Unsupported("it scatters a closure, which the kernel cannot write")
        update = prune(params["update_jaxpr"])
        return lambda *pair: self._flatten(self.write(update, list(map(np.asarray, pair))))[0]

    def _write_cond(self, equation: Any, operands: Values, branches: Sequence[Live]) -> Values:
        code = self.code
        index, *arguments = operands
        which = code.load(index).item()
        last = len(branches) - 1  # XLA takes the last branch for an index that is out of range.
        if which.value is not None:
            number = int(which.value) if 0 <= which.value < last else last
            return self.write(branches[number], arguments)

        def declare(aval: Any) -> np.ndarray:
            code.require_room(aval.shape)
            count = count_registers(aval.shape, code.lanes)
            variables = [code.declare(get_entry_type(aval.dtype)) for _ in range(count)]
            return code.join(variables, aval.shape)

        code.decisions.append(which)
        wanted = zip(equation.outvars, branches[0].wanted, strict=True)
        results = [declare(x.aval) if keep else None for x, keep in wanted]
        with code.open_scope(f"switch ({which})"):
            for number, branch in enumerate(branches):
                with code.open_scope(f"case {number}:" if number < last else "default:"):
                    self._assign(results, self.write(branch, arguments))
                    code.write("break;")
        return results

    def _write_while(self, equation: Any, operands: Values, test: Live, body: Live) -> Values:
        code = self.code
        # The test's constants end at m, and the body's at n.
        m = equation.params["cond_nconsts"]
        n = m + equation.params["body_nconsts"]
        state = self._declare_state(operands[n:])
        with code.open_scope("#pragma unroll 1\nwhile (true)"):
            going = self.write(test, [*operands[:m], *state])[0]
            any_going = self._find_any(going)
            code.decisions.append(any_going)
            code.write(f"if (!{any_going}) break;")
            new = self.write(body, [*operands[m:n], *state])
            if going.shape:  # Under `vmap`, those that have finished wait for the others.
                new = [self._update_where(going, *pair) for pair in zip(state, new, strict=True)]
            self._assign(state, new)
        return state

    def _find_any(self, flags: Value) -> Scalar:
        code = self.code
        if code.is_dealt(flags.shape):
            axes = range(len(flags.shape))
            return wide.reduce_axes("or", code, arrays.Output((), BOOL), flags, axes=axes).item()
        entries = list(code.load(flags).flat) or [make_literal(False, BOOL)]
        return reduce(partial(apply, code, "or"), entries)

    def _update_where(self, going: Value, old: Any, new: Any) -> Any:
        if old is None:
            return None
        shape = going.shape + (1,) * (old.ndim - len(going.shape))
        flags = arrays.reshape(self.code, going, shape)
        return self.code.map(partial(select, self.code), flags, old, new)

    def _write_scan(self, equation: Any, operands: Values, body: Live) -> Values:
        """Write a scan as a loop if all that it indexes is in memory, or else turn by turn."""
        code, params = self.code, equation.params
        n, carried = count_scan_operands(equation)
        fixed, state, scanned = operands[:n], operands[n : n + carried], operands[n + carried :]
        length = params["length"]

        def write_turn(index: Scalar, state: Values) -> tuple[Values, Values]:
            """Return the next state, and a row of each stacked result."""
            rows = [None if x is None else self._read_row(x, index) for x in scanned]
            results = self.write(body, [*fixed, *state, *rows])
            return results[:carried], results[carried:]

        stacked = list(zip(equation.outvars[carried:], body.wanted[carried:], strict=True))
        writes_registers = any(keep and x not in self.destinations for x, keep in stacked)
        reads_registers = any(isinstance(x, np.ndarray) for x in scanned)
        if length > 1 and not (writes_registers or reads_registers):
            stored = [self.destinations.get(x) for x, _ in stacked]
            state = self._declare_state(state)
            count = code.declare(I32)
            pragma = f"#pragma unroll {min(params['unroll'] or length, _MOST_UNROLLED)}"
            with code.open_scope(f"{pragma}\nfor ({count} = 0; {count} < {length}; {count}++)"):
                index = count
                if params["reverse"]:
                    index = apply(code, "sub", make_literal(length - 1, I32), count)
                new, rows = write_turn(index, state)
                for memory, row in zip(stored, rows, strict=True):
                    if memory is not None:
                        code.store_row(memory, index, row)
                self._assign(state, new)
            if any(stored):
                code.sync()
            return [*state, *stored]

        # Registers cannot be indexed, so each turn is written out.
        stacks = [self._make_stack(x.aval.shape) if keep else None for x, keep in stacked]
        for k in reversed(range(length)) if params["reverse"] else range(length):
            code.spend(1)  # A long scan must meet the limit, even if its turns write nothing.
            state, rows = write_turn(make_literal(k, I32), state)
            for stack, row in zip(stacks, rows, strict=True):
                if stack is not None:
                    stack[k, ...] = code.place(row)
        return [*state, *stacks]

    def _make_stack(self, shape: Sequence[int]) -> np.ndarray:
        """Return a blank array for rows such as `Lanes.place` gives."""
        self.code.require_room(shape)
        return np.empty(shape, object if self.code.lanes == 1 else np.int64)

    def _read_row(self, x: Value, index: Scalar) -> Value:
        shape = x.shape[1:]
        starts = [index] + [make_literal(0, I32)] * len(shape)
        row = arrays.read_window(self.code, x, starts, (1, *shape))
        return arrays.reshape(self.code, row, shape)

    def _flatten(self, values: Values) -> list[Scalar]:
        return [x for value in values if value is not None for x in self.code.split(value)]

    def _declare_state(self, starts: Values) -> Values:
        """Return a loop's variables, in the shapes of the values that they start with."""
        code = self.code
        variables = iter(code.declare_carried(self._flatten(starts)))

        def take_variables(shape: Sequence[int]) -> np.ndarray:
            return code.join(list(islice(variables, count_registers(shape, code.lanes))), shape)

        return [None if x is None else take_variables(x.shape) for x in starts]

    def _assign(self, variables: Values, values: Values) -> None:
        self.code.assign(self._flatten(variables), self._flatten(values))
