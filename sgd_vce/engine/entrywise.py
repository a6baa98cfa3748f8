"""Run a function of small arrays one entry at a time.

XLA:GPU gives each entry of an array a thread, so an operation that mixes coordinates tends to end a
kernel. Written in scalars, each of which `vmap` turns into a vector of paths, several steps fit in
one kernel that has a thread for each path.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from math import inf, prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from ..core.arrays import Array, PyTree

_MOST_ENTRIES = 256


@jax.tree_util.register_dataclass
@dataclass
class Entries:
    """An array as a list of scalars."""

    values: list[Array]
    shape: tuple[int, ...] = field(metadata={"static": True})


_map_arrays = partial(jax.tree.map, is_leaf=lambda node: isinstance(node, Entries))


def split(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: Entries(list(_scalars(x).flat), x.shape), tree)


def joined(tree: PyTree) -> PyTree:
    def join(x: Any) -> Array:
        return jnp.stack(x.values).reshape(x.shape) if isinstance(x, Entries) else x

    return _map_arrays(join, tree)


def call(function: Callable, *arguments: PyTree) -> PyTree:
    """The function's result, split. Its arguments may be split or whole."""
    program, result = jax.make_jaxpr(function, return_shape=True)(
        *jax.eval_shape(joined, arguments)
    )
    outputs = _evaluate(program, *jax.tree.leaves(_map_arrays(_scalars, arguments)))
    entries = [Entries(list(x.flat), x.shape) for x in outputs]
    return jax.tree.unflatten(jax.tree.structure(result), entries)


def count_operations(program: ClosedJaxpr) -> float:
    """The scalar operations in a program, or infinity if it cannot run entry by entry."""
    return sum(map(_count, program.eqns))


def _count(equation: JaxprEqn) -> float:
    name, settings = equation.primitive.name, equation.params
    arrays: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    if name not in {"jit", *_ELEMENTWISE, *_RULES}:
        return inf
    if not all(0 < array.size <= _MOST_ENTRIES for array in arrays):
        return inf
    if name == "jit":
        return count_operations(settings["jaxpr"])
    if name == "dot_general":
        (summed, _), (batch, _) = settings["dimension_numbers"]
        if batch or len({array.dtype for array in arrays}) > 1:
            return inf
        return 2 * arrays[-1].size * prod(arrays[0].shape[axis] for axis in summed)
    return max(array.size for array in arrays) if name in {"reduce_sum", *_ELEMENTWISE} else 0


def _scalars(array: Any) -> np.ndarray:
    """The entries as NumPy objects, which can be moved about with no trace in the program."""
    if not isinstance(array, Entries):
        shape = np.shape(array)
        array = Entries([array[i] for i in np.ndindex(shape)] if shape else [array], shape)
    return np.fromiter(array.values, object).reshape(array.shape)


def _evaluate(program: ClosedJaxpr, *arguments: np.ndarray) -> list[np.ndarray]:
    inputs = [*program.jaxpr.constvars, *program.jaxpr.invars]
    known = dict(zip(inputs, [*map(_scalars, program.consts), *arguments], strict=True))

    def read(variable: Any) -> np.ndarray:
        return _scalars(variable.val) if isinstance(variable, Literal) else known[variable]

    for equation in program.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if name == "jit":
            results = _evaluate(equation.params["jaxpr"], *operands)
        elif name in _ELEMENTWISE:
            results = [_each(partial(equation.primitive.bind, **equation.params), *operands)]
        else:
            results = [_RULES[name](*operands, **equation.params)]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, program.jaxpr.outvars))


def _each(function: Callable, *operands: np.ndarray) -> np.ndarray:
    spread = np.broadcast_arrays(*operands)
    return _scalars(Entries(list(map(function, *(x.flat for x in spread))), spread[0].shape))


def _broadcast(x: np.ndarray, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> np.ndarray:
    added = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(x, added), shape)


def _reshape(x: np.ndarray, new_sizes: tuple, dimensions: Any, **_: Any) -> np.ndarray:
    return (x.transpose(dimensions) if dimensions else x).reshape(new_sizes)


def _slice(x: np.ndarray, start_indices: tuple, limit_indices: tuple, strides: Any) -> np.ndarray:
    ranges = map(slice, start_indices, limit_indices, strides or [1] * x.ndim)
    return x[tuple(ranges)] if x.ndim else x


def _parts(x: np.ndarray, axes: tuple) -> list[np.ndarray]:
    """The parts of x at each position along these axes."""
    moved = np.moveaxis(x, axes, range(len(axes)))
    return [moved[*position, ...] for position in np.ndindex(moved.shape[: len(axes)])]


def _sum(x: np.ndarray, axes: tuple, **_: Any) -> np.ndarray:
    return reduce(partial(_each, lax.add), _parts(x, axes))


def _dot(a: np.ndarray, b: np.ndarray, dimension_numbers: tuple, **_: Any) -> np.ndarray:
    pairs = zip(*map(_parts, (a, b), dimension_numbers[0]), strict=True)
    products = (_each(lax.mul, x.reshape(x.shape + (1,) * y.ndim), y) for x, y in pairs)
    return reduce(partial(_each, lax.add), products)


_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p"),
    *("sin", "cos", "tanh", "logistic", "erf", "convert_element_type", "copy", "stop_gradient"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n"),
}
_RULES: dict[str, Callable] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "dot_general": _dot,
    "reduce_sum": _sum,
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
}
