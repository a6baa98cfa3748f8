"""Map a function of one path over many, with the paths on the last axis of every array in it.

`vmap` moves them to the front at each broadcast, reshape, or sum with a shared vector. A CPU then
works along θ's few coordinates, and transposes back and forth. So the function's trace is run here
one operation at a time, and only the uncommon operations go through `vmap`.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..codegen.primitives import ELEMENTWISE
from ..core.arrays import Array, PyTree
from ..core.jax_internals import JaxprEqn, Literal, evaluate, walk_equations

_MOST_UNROLLED_TERMS = 32
_MOST_UNROLLED_PRODUCTS = 64
_MOST_SELECTED = 12  # rows of a table. Up to here, selecting among them all beats a gather.
_LAYERS = 8  # into which a long sum is cut


def map_over_paths(function: Callable, shared: tuple, per_path: tuple, on_cpu: bool) -> Callable:
    """Return `function(*shared, *per_path)` for many paths, and for arguments shaped like these.

    The arrays in `per_path` have the paths on their last axis. A result that is one of those
    arrays comes back as that very array.
    """
    mapping = _Mapping(jax.tree.leaves(per_path)[0].shape[-1], on_cpu)
    one_path = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), per_path)
    trace, result = jax.make_jaxpr(function, return_shape=True)(*shared, *one_path)
    has_paths = [False] * len(jax.tree.leaves(shared)) + [True] * len(jax.tree.leaves(per_path))
    # For each result, the position of the argument that it is, or None.
    positions = {id(x): k for k, x in enumerate(trace.jaxpr.invars) if has_paths[k]}
    sources = [positions.get(id(x)) for x in trace.jaxpr.outvars]

    @jax.jit
    def compute_new(*leaves: Array) -> list[Array | None]:
        values = mapping.run(trace, list(map(_Value, leaves, has_paths)))
        return [
            mapping.spread(value, out.shape) if source is None else None
            for value, out, source in zip(values, trace.out_avals, sources, strict=True)
        ]

    def call(*arguments: PyTree) -> PyTree:
        leaves = jax.tree.leaves(arguments)
        pairs = zip(compute_new(*leaves), sources, strict=True)
        results = [new if source is None else leaves[source] for new, source in pairs]
        return jax.tree.unflatten(jax.tree.structure(result), results)

    return call


def list_arrays(jaxpr: Any) -> list[Any]:
    """Return the shape and type of each array that the trace computes, in inner calls too."""
    made = (x.aval for equation in walk_equations(jaxpr) for x in equation.outvars)
    return [aval for aval in made if hasattr(aval, "size")]


class _Value(NamedTuple):
    array: Array
    has_paths: bool  # on its last axis
    factors: tuple[Array, ...] = ()  # if it is their product, so that its sum can be multiply-adds


class _Mapping(NamedTuple):
    """Runs the trace of one path on so many."""

    paths: int
    on_cpu: bool

    def run(self, trace: Any, arguments: list[_Value]) -> list[_Value]:
        jaxpr = trace.jaxpr
        given = [_Value(constant, False) for constant in trace.consts] + arguments
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atom: Any) -> _Value:
            return _Value(atom.val, False) if isinstance(atom, Literal) else known[atom]

        reads = [x for equation in jaxpr.eqns for x in equation.invars] + list(jaxpr.outvars)
        readers = Counter(map(id, reads))
        for equation in jaxpr.eqns:
            results = self._run_equation(equation, list(map(read, equation.invars)))
            for atom, value in zip(equation.outvars, results, strict=True):
                known[atom] = self._share(value) if readers[id(atom)] > 1 else value
        return list(map(read, jaxpr.outvars))

    def spread(self, value: _Value, shape: tuple[int, ...]) -> Array:
        """Return the value in that shape for each path. It is a scalar, or has the same rank."""
        axes = range(_count_axes(value))
        if value.has_paths:
            return self._broadcast(value.array, (*shape, self.paths), axes)
        return lax.broadcast_in_dim(value.array, (*shape, self.paths), axes)

    def _share(self, value: _Value) -> _Value:
        """Return a value that several operations read. An index is computed only once."""
        # XLA:CPU takes comparisons and sums to be cheap, and would repeat a whole `rng.choice`.
        if self.on_cpu and value.has_paths and value.array.dtype == jnp.int32:
            return _Value(lax.optimization_barrier(value.array), True)
        return value

    def _run_equation(self, equation: Any, operands: list[_Value]) -> list[_Value]:
        arrays = [x.array for x in operands]
        if not any(x.has_paths for x in operands):
            return [_Value(x, False) for x in _apply(equation, *arrays)]
        if equation.primitive.name in ("jit", "pjit"):
            return self.run(equation.params["jaxpr"], operands)
        has_keys = any(jnp.issubdtype(x.aval.dtype, jax.dtypes.extended) for x in equation.invars)
        if not has_keys and len(equation.outvars) == 1:
            result = self._apply_rule(equation, operands)
            if result is not None:
                return [result]
        return _map_equation(equation, operands)

    def _apply_rule(self, equation: Any, operands: list[_Value]) -> _Value | None:
        """Return the result of a common operation, or None if there is no rule for it."""
        name, settings = equation.primitive.name, equation.params
        first = operands[0].array
        result = equation.outvars[0].aval
        shape = *result.shape, self.paths
        if name in ELEMENTWISE:
            parts = tuple(self.spread(x, result.shape) for x in operands)
            is_product = name == "mul" and all(x.dtype == result.dtype for x in parts)
            with equation.ctx.manager:
                array = equation.primitive.bind(*parts, **settings)
            return _Value(array, True, parts if is_product else ())
        match name:
            case "broadcast_in_dim":
                array = self._broadcast(first, shape, settings["broadcast_dimensions"])
            case "squeeze" | "reshape" if name == "squeeze" or settings["dimensions"] is None:
                array = first.reshape(shape)
            case "transpose":
                array = lax.transpose(first, (*settings["permutation"], result.ndim))
            case "concatenate":
                pieces = map(self.spread, operands, [x.aval.shape for x in equation.invars])
                array = lax.concatenate(list(pieces), settings["dimension"])
            case "pad" if not operands[1].has_paths:
                array = lax.pad(first, operands[1].array, (*settings["padding_config"], (0, 0, 0)))
            case "dynamic_slice" if self.on_cpu and not operands[0].has_paths:
                array = self._look_up(equation, operands)
            case "reduce_sum":
                array = self._sum(operands[0].factors or (first,), settings["axes"])
            case "dot_general" if not settings["dimension_numbers"][1][0]:  # with no batch axes
                a, b = (x._replace(array=x.array.astype(result.dtype)) for x in operands)
                summed_a, summed_b = settings["dimension_numbers"][0]
                array = self._dot(a, b, summed_a, summed_b, settings["precision"])
            case _:
                return None
        return _Value(array, True)

    def _broadcast(self, x: Array, shape: tuple[int, ...], axes: Any) -> Array:
        if self.on_cpu and prod(shape) > x.size:
            # Otherwise XLA:CPU would compute x again for each copy of it.
            x = lax.optimization_barrier(x)
        return lax.broadcast_in_dim(x, shape, (*axes, len(shape) - 1))

    def _look_up(self, equation: Any, operands: list[_Value]) -> Array:
        """Return each path's slice of a table that all paths share."""
        table, *starts = (x.array for x in operands)
        sizes = equation.params["slice_sizes"]
        axis, *other_axes = (k for k, x in enumerate(operands[1:]) if x.has_paths)
        choices = table.shape[axis] - sizes[axis] + 1
        if other_axes or choices > _MOST_SELECTED:
            # A gather takes one path at a time, and so would any loop that XLA fused it into.
            return lax.optimization_barrier(_map_equation(equation, operands)[0].array)

        index = lax.broadcast(starts[axis], sizes)

        def take_slice(k: int) -> Array:
            fixed = [*starts[:axis], jnp.asarray(k, index.dtype), *starts[axis + 1 :]]
            return self.spread(_Value(lax.dynamic_slice(table, fixed, sizes), False), sizes)

        # Like `dynamic_slice`, this takes an index that is out of range to the nearest end.
        chosen = take_slice(0)
        for k in range(1, choices):
            chosen = lax.select(index >= k, take_slice(k), chosen)
        return chosen

    def _dot(self, a: _Value, b: _Value, summed_a: Any, summed_b: Any, precision: Any) -> Array:
        """Return the product of a and b, contracted over these axes of each."""
        free_a = [k for k in range(_count_axes(a)) if k not in summed_a]
        free_b = [k for k in range(_count_axes(b)) if k not in summed_b]
        summed = [a.array.shape[k] for k in summed_a]
        left = [a.array.shape[k] for k in free_a]
        right = [b.array.shape[k] for k in free_b]
        shape = *summed, *left, *right

        # A library would take the paths in turn, unless they share a large matrix.
        if not (a.has_paths and b.has_paths) and prod(shape) > _MOST_UNROLLED_PRODUCTS:
            product = lax.dot_general(a.array, b.array, ((summed_a, summed_b), ((), ())), precision)
            return jnp.moveaxis(product, len(left), -1) if a.has_paths else product

        def align(x: _Value, order: list[int], absent: range) -> Array:
            """Return x in `shape`, with its axes in this order, and copied along the absent."""
            array = lax.transpose(x.array, [*order, len(order)] if x.has_paths else order)
            return self.spread(_Value(jnp.expand_dims(array, absent), x.has_paths), shape)

        left_start, right_start = len(summed), len(summed + left)
        factors = (
            align(a, [*summed_a, *free_a], range(right_start, len(shape))),
            align(b, [*summed_b, *free_b], range(left_start, right_start)),
        )
        return self._sum(factors, tuple(range(left_start)))

    def _sum(self, factors: tuple[Array, ...], axes: tuple[int, ...]) -> Array:
        """Return the product of the factors, summed over these axes."""
        if len(axes) == 1 and self.on_cpu and factors[0].shape[axes[0]] > _MOST_UNROLLED_TERMS:
            return _sum_in_layers(factors, axes[0])
        return _sum_product(factors, axes)


def _count_axes(value: _Value) -> int:
    """Return the rank of the value on one path."""
    rank = jnp.ndim(value.array)
    return rank - 1 if value.has_paths else rank


def _apply(equation: JaxprEqn, *arrays: Array) -> list[Array]:
    pairs = zip(equation.invars, arrays, strict=True)
    known = {atom: x for atom, x in pairs if not isinstance(atom, Literal)}
    return evaluate([equation], known, equation.outvars)


def _map_equation(equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
    in_axes = [-1 if x.has_paths else None for x in operands]
    results = jax.vmap(partial(_apply, equation), in_axes, -1)(*(x.array for x in operands))
    return [_Value(x, True) for x in results]


def _sum_product(factors: tuple[Array, ...], axes: tuple[int, ...]) -> Array:
    """Return the product of the factors, summed over these axes."""
    first, *others = factors
    if len(axes) != 1 or not 0 < first.shape[axes[0]] <= _MOST_UNROLLED_TERMS:
        return lax.reduce_sum(prod(others, start=first), axes)
    # A short sum is multiply-adds, which fuse with the code around them.
    (axis,) = axes
    terms = []
    for k in range(first.shape[axis]):
        head, *rest = (lax.index_in_dim(x, k, axis, keepdims=False) for x in factors)
        terms.append(prod(rest, start=head))
    return sum(terms[1:], terms[0])


def _sum_in_layers(factors: tuple[Array, ...], axis: int) -> Array:
    """Return a long sum of products, by cutting the axis into a few layers and adding those."""
    # XLA:CPU would hand it to a library, whose threads cost more than the sum does.
    length = factors[0].shape[axis]
    if length <= _MOST_UNROLLED_TERMS:
        return _sum_product(factors, (axis,))

    def multiply(first: int, end: int) -> Array:
        head, *rest = (lax.slice_in_dim(x, first, end, axis=axis) for x in factors)
        return prod(rest, start=head)

    width = length // _LAYERS
    top, *lower = (multiply(k * width, (k + 1) * width) for k in range(_LAYERS))
    total = _sum_in_layers((lax.optimization_barrier(sum(lower, top)),), axis)
    if length % _LAYERS:
        total += _sum_product((multiply(_LAYERS * width, length),), (axis,))
    return total
