"""Map a function of one path over many, with the paths on the last axis of every array in it.

`vmap` moves them to the front at each broadcast, reshape, or sum with a shared vector. A CPU then
works along θ's few coordinates, and transposes back and forth. So the function's trace is run here
one operation at a time, and only the uncommon operations go through `vmap`.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..codegen.primitives import ELEMENTWISE
from ..core.arrays import Array, PyTree
from ..core.jax_internals import JaxprEqn, Literal, evaluate

_MOST_UNROLLED_TERMS, _MOST_UNROLLED_PRODUCTS = 32, 64


class _Value(NamedTuple):
    array: Array
    own: bool  # whether it has an axis of paths
    factors: tuple[Array, ...] = ()  # if it is their product


def for_each_path(function: Callable, shared: tuple, own: tuple, on_cpu: bool) -> Callable:
    """`function(*shared, *own)` for arguments like these, where `own` have paths on the last axis.

    A result that is one of its arguments comes back as that very array.
    """
    paths = jax.tree.leaves(own)[0].shape[-1]
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), own)
    trace, result = jax.make_jaxpr(function, return_shape=True)(*shared, *one)
    is_own = [False] * len(jax.tree.leaves(shared)) + [True] * len(jax.tree.leaves(own))
    places = {id(x): k for k, x in enumerate(trace.jaxpr.invars) if is_own[k]}
    sources = [places.get(id(x)) for x in trace.jaxpr.outvars]

    @jax.jit
    def computed(*leaves: Array) -> list[Array | None]:
        mapping = _Mapping(paths, on_cpu)
        values = zip(
            mapping.run(trace, list(map(_Value, leaves, is_own))),
            trace.out_avals,
            sources,
            strict=True,
        )
        return [mapping.spread(x, out.shape) if k is None else None for x, out, k in values]

    def mapped(*arguments: PyTree) -> PyTree:
        leaves = jax.tree.leaves(arguments)
        pairs = zip(computed(*leaves), sources, strict=True)
        results = [x if k is None else leaves[k] for x, k in pairs]
        return jax.tree.unflatten(jax.tree.structure(result), results)

    return mapped


class _Mapping(NamedTuple):
    paths: int
    on_cpu: bool

    def run(self, trace: Any, arguments: list[_Value]) -> list[_Value]:
        jaxpr = trace.jaxpr
        given = [_Value(constant, False) for constant in trace.consts] + arguments
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atom: Any) -> _Value:
            return _Value(atom.val, False) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            results = self._results(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _results(self, equation: Any, operands: list[_Value]) -> list[_Value]:
        if not any(x.own for x in operands):
            return [_Value(x, False) for x in _applied(equation)(*(x.array for x in operands))]
        if equation.primitive.name in ("jit", "pjit"):
            return self.run(equation.params["jaxpr"], operands)
        keyed = any(jnp.issubdtype(x.aval.dtype, jax.dtypes.extended) for x in equation.invars)
        if not keyed and len(equation.outvars) == 1 and (found := self._rule(equation, operands)):
            return [found]
        mapped = jax.vmap(_applied(equation), [-1 if x.own else None for x in operands], -1)
        return [_Value(x, True) for x in mapped(*(x.array for x in operands))]

    def _rule(self, equation: Any, operands: list[_Value]) -> _Value | None:
        name, settings, first = equation.primitive.name, equation.params, operands[0].array
        result, shapes = equation.outvars[0].aval, [x.aval.shape for x in equation.invars]
        shape = *result.shape, self.paths
        if name in ELEMENTWISE:
            parts = tuple(self.spread(x, result.shape) for x in operands)
            is_product = name == "mul" and all(x.dtype == result.dtype for x in parts)
            with equation.ctx.manager:
                return _Value(equation.primitive.bind(*parts, **settings), True, parts * is_product)
        match name:
            case "broadcast_in_dim":
                array = self._broadcast(first, shape, settings["broadcast_dimensions"])
            case "squeeze" | "reshape" if name == "squeeze" or settings["dimensions"] is None:
                array = first.reshape(shape)
            case "transpose":
                array = lax.transpose(first, (*settings["permutation"], result.ndim))
            case "concatenate":
                array = lax.concatenate(
                    list(map(self.spread, operands, shapes)), settings["dimension"]
                )
            case "pad" if not operands[1].own:
                array = lax.pad(first, operands[1].array, (*settings["padding_config"], (0, 0, 0)))
            case "reduce_sum":
                array = _summed(operands[0].factors or (first,), settings["axes"])
            case "dot_general" if not settings["dimension_numbers"][1][0]:
                a, b = (x._replace(array=x.array.astype(result.dtype)) for x in operands)
                (of_a, of_b), _ = settings["dimension_numbers"]
                array = self._dot(a, b, of_a, of_b, settings["precision"])
            case _:
                return None
        return _Value(array, True)

    def spread(self, value: _Value, shape: tuple[int, ...]) -> Array:
        """In that shape for each path, from a scalar or an array of the same rank."""
        axes = range(jnp.ndim(value.array) - value.own)
        if value.own:
            return self._broadcast(value.array, (*shape, self.paths), axes)
        return lax.broadcast_in_dim(value.array, (*shape, self.paths), axes)

    def _broadcast(self, x: Array, shape: tuple[int, ...], axes: Any) -> Array:
        """XLA:CPU would compute x again for each copy of it."""
        x = lax.optimization_barrier(x) if self.on_cpu and prod(shape) > x.size else x
        return lax.broadcast_in_dim(x, shape, (*axes, len(shape) - 1))

    def _dot(self, a: _Value, b: _Value, of_a: Any, of_b: Any, precision: Any) -> Array:
        """A library would take the paths in turn, unless they share a large matrix."""
        pairs = (a, of_a), (b, of_b)
        free = [[k for k in range(x.array.ndim - x.own) if k not in axes] for x, axes in pairs]
        left, right = (
            [x.array.shape[k] for k in axes] for x, axes in zip((a, b), free, strict=True)
        )
        summed = [a.array.shape[k] for k in of_a]
        if not (a.own and b.own) and prod(summed + left + right) > _MOST_UNROLLED_PRODUCTS:
            product = lax.dot_general(a.array, b.array, ((of_a, of_b), ((), ())), precision)
            return jnp.moveaxis(product, len(left), -1) if a.own else product
        shape, ends = (*summed, *left, *right), np.cumsum([len(summed), len(left), len(right)])

        def aligned(x: _Value, order: list[int], absent: range) -> Array:
            array = lax.transpose(x.array, order + [len(order)] * x.own)
            return self.spread(_Value(jnp.expand_dims(array, absent), x.own), shape)

        factors = (
            aligned(a, [*of_a, *free[0]], range(ends[1], ends[2])),
            aligned(b, [*of_b, *free[1]], range(ends[0], ends[1])),
        )
        return _summed(factors, tuple(range(ends[0])))


def _applied(equation: JaxprEqn) -> Callable[..., list[Array]]:
    def apply(*arrays: Array) -> list[Array]:
        pairs = zip(equation.invars, arrays, strict=True)
        known = {atom: x for atom, x in pairs if not isinstance(atom, Literal)}
        return evaluate([equation], known, equation.outvars)

    return apply


def _summed(factors: tuple[Array, ...], axes: tuple[int, ...]) -> Array:
    """The sum of a product. A short one is multiply-adds, which fuse with the code around them."""
    first, *others = factors
    if len(axes) != 1 or not 0 < first.shape[axes[0]] <= _MOST_UNROLLED_TERMS:
        return lax.reduce_sum(prod(others, start=first), axes)
    slices = (
        [lax.index_in_dim(x, k, axes[0], keepdims=False) for x in factors]
        for k in range(first.shape[axes[0]])
    )
    total, *terms = (prod(rest, start=x) for x, *rest in slices)
    return sum(terms, total)
