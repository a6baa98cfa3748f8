"""The rules for primitives that reduce, contract or index an array that is dealt to the lanes.

Sums and gathers are written here. The rest are defined by those and by elementwise work, in JAX.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.jax_internals import ClosedJaxpr, jaxpr_as_fun
from . import arrays
from .arrays import Mode, Output, list_other_axes, merge_axes
from .lanes import WARP, Lanes, count_registers
from .primitives import apply, convert, map_axes, multiply_add, select
from .values import (
    BOOL,
    I32,
    I64,
    MOST_OPERATIONS,
    Memory,
    Scalar,
    Value,
    arrange,
    compute_strides,
    make_literal,
    require_at_most,
)

_CHAINS = 4  # A lane splits a long sum into this many, whose additions overlap.
_MOVED_TERM_COST = 3  # instructions for a term that may have to change lanes


# Sums, and other reductions


def reduce_axes(
    name: str, code: Lanes, result: Output, x: Value, *, axes: Sequence[int], **_: Any
) -> np.ndarray:
    places = code.place(x)
    table = merge_axes(places, list_other_axes(places, *axes), *([axis] for axis in sorted(axes)))
    return _reduce_rows(name, code, result, [table])


def _dot(
    code: Lanes, result: Output, a: Value, b: Value, *, dimension_numbers: Any, **_: Any
) -> np.ndarray:
    def lay_out(x: Value, summed: Sequence[int], batch: Sequence[int]) -> np.ndarray:
        places = code.place(x)
        free = list_other_axes(places, *summed, *batch)
        return merge_axes(places, batch, free, *([axis] for axis in summed))

    rows, columns = map(lay_out, (a, b), *dimension_numbers)
    products = prod(result.shape) * prod(rows.shape[2:])
    require_at_most(MOST_OPERATIONS * code.lanes, products, "a matrix product has {} terms")
    pairs = np.broadcast_arrays(rows[:, :, None], columns[:, None])
    tables = [x.reshape(-1, *rows.shape[2:]) for x in pairs]
    # A matrix in memory is read last, so that it need not wait in registers during an exchange.
    return _reduce_rows("add", code, result, tables[::-1] if isinstance(a, Memory) else tables)


def _reduce_rows(name: str, code: Lanes, result: Output, tables: list[np.ndarray]) -> np.ndarray:
    """Reduce a table of places, or the product of two, over all but the first axis."""
    count, terms = len(tables[0]), tables[0][0].size

    def take_in(total: Scalar | None, factors: Sequence[Scalar]) -> Scalar:
        first, *second = (convert(code, x, result.dtype) for x in factors)
        if total is None:
            return apply(code, "mul", first, *second) if second else first
        if second:
            return multiply_add(code, total, first, *second)
        return apply(code, name, total, first)

    def fetch_terms(list_columns: Callable, length: int) -> list[list[tuple[Scalar, ...]]]:
        """Return the factors of the terms, in lists of this length."""
        factors = list(zip(*(code.fetch(list_columns(x)) for x in tables), strict=True))
        return [factors[k : k + length] for k in range(0, len(factors), length)]

    # Either each lane computes whole results, or the lanes share the terms of each result.
    whole_cost = _MOVED_TERM_COST * count_registers(result.shape, code.lanes) * terms
    shared_cost = count * (terms / code.lanes + 2 * code.lanes.bit_length())
    if code.is_dealt(result.shape) and whole_cost <= shared_cost:
        results = code.deal(np.arange(count).reshape(result.shape))
        chains = _CHAINS if terms >= _CHAINS**2 else 1
        totals = []
        for row in fetch_terms(lambda x: [y for k in results for y in _list_terms(x[k])], terms):
            parts: list = [reduce(take_in, row[k::chains], None) for k in range(chains)]
            totals.append(reduce(partial(apply, code, name), parts))
        return code.join(totals, result.shape)

    lengths = list(map(len, code.deal(tables[0][0])))
    totals = []
    for row in fetch_terms(lambda x: [y for part in x for y in code.deal(part)], len(lengths)):
        total: Any = None
        for length, factors in zip(lengths, row, strict=True):
            before, total = total, take_in(total, factors)
            if length < code.lanes:  # The lanes beyond a column's end take no part.
                before = before or arrays.make_neutral(name, result.dtype)
                total = select(code, code.define(BOOL, f"lane < {length}"), before, total)
        totals.append(total)
    return arrange(_reduce_lanes(name, code, totals), result.shape)


def _list_terms(rows: np.ndarray) -> np.ndarray:
    """Return a column for each term, with that term of each row."""
    return rows.reshape(len(rows), -1).T


def _reduce_lanes(name: str, code: Lanes, registers: list[Scalar]) -> list[Scalar]:
    """Reduce each register over the lanes. They all get the same bits, and so branch alike."""
    is_float = registers[0].dtype.kind == "f"

    def combine_with(bit: int, x: Scalar) -> Scalar:
        other = code.define(x.dtype, f"SWAP({x}, {bit})")
        if is_float and name == "add":
            return code.define(x.dtype, f"add_unfused({x}, {other})")
        return apply(code, name, x, other)

    for power in range(min(code.lanes, WARP).bit_length() - 1):
        registers = [combine_with(2**power, x) for x in registers]
    # The larger of 0 and −0 depends on their order, so there too the first lane speaks for all.
    if code.lanes <= WARP and not (is_float and name in ("max", "min")):
        return registers
    warps = code.load(np.stack([code.place_column(x)[::WARP] for x in registers]))
    return [reduce(partial(apply, code, name), row) for row in warps]


# Gathers


def _gather(
    code: Lanes,
    result: Output,
    x: Value,
    indices: Value,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> np.ndarray:
    """Return a window of x for each index vector. Each lane reads its own entries from memory."""
    arrays.require_gather_mode(mode)
    axes = dimension_numbers
    strides = x.strides if isinstance(x, Memory) else compute_strides(x.shape)
    dtype = I32 if np.dot(x.shape, np.abs(strides)) < 2**30 else I64
    vectors = code.place(indices)
    starts = [vectors[..., k] for k in range(len(axes.start_index_map))]
    lengths, sizes = ([n[axis] for axis in axes.start_index_map] for n in (x.shape, slice_sizes))

    def find_corner(*given: Scalar) -> Scalar:
        # Clamping also keeps the lanes beyond a column's end inside the array.
        inside = arrays.clamp_window(code, lengths, given, sizes)
        corner = make_literal(0, dtype)
        for axis, start in zip(axes.start_index_map, inside, strict=True):
            stride = make_literal(strides[axis], dtype)
            corner = multiply_add(code, corner, convert(code, start, dtype), stride)
        return corner

    def fits(*given: Scalar) -> Scalar:
        return arrays.compare_all(code, given, arrays.clamp_window(code, lengths, given, sizes))

    def map_starts(function: Callable[..., Scalar]) -> np.ndarray:
        """Return a function of each index vector, for each entry of its window."""
        values = code.map(function, *starts) if starts else np.full(vectors.shape[:-1], function())
        return np.broadcast_to(np.expand_dims(code.place(values), axes.offset_dims), result.shape)

    corners = code.split(map_starts(find_corner))
    memory = x if isinstance(x, Memory) else code.stage(x)
    offsets = memory.offset + _find_offsets(result.shape, strides, axes)
    columns = code.deal(offsets) if code.is_dealt(result.shape) else offsets.reshape(-1, 1)
    reads = [
        code.define(result.dtype, f"{memory.pointer}[{corner} + {code.write_index(column)}]")
        for corner, column in zip(corners, columns, strict=True)
    ]
    gathered = code.join(reads, result.shape)
    if mode != Mode.FILL_OR_DROP:
        return gathered
    filler = np.asarray(arrays.make_filler(fill_value, result.dtype))
    return code.map(partial(select, code), map_starts(fits), filler, gathered)


def _find_offsets(
    shape: Sequence[int], strides: Sequence[int], axes: lax.GatherDimensionNumbers
) -> np.ndarray:
    """Return where each entry of a gather's result would be read, if all the indices were 0."""
    dropped = (*axes.collapsed_slice_dims, *axes.operand_batching_dims)
    kept = [axis for axis in range(len(strides)) if axis not in dropped]
    by_index = [axis for axis in range(len(shape)) if axis not in axes.offset_dims]
    batching = [by_index[axis] for axis in axes.start_indices_batching_dims]
    grids = np.indices(shape, sparse=True)
    offsets = np.zeros(shape, I64)
    pairs = zip((*kept, *axes.operand_batching_dims), (*axes.offset_dims, *batching), strict=True)
    for in_operand, in_result in pairs:
        offsets += strides[in_operand] * grids[in_result]
    return offsets


RULES: dict[str, arrays.Rule] = {
    **{name: partial(reduce_axes, step) for name, step in arrays.REDUCTIONS.items()},
    "dot_general": _dot,
    "gather": _gather,
}


# Primitives that are defined by others, where their first operand is dealt


def _find_extreme(
    extreme: Callable, x: jax.Array, *, axes: Sequence[int], index_dtype: Any
) -> jax.Array:
    """Return where the first extreme is, or the first NaN."""
    (axis,) = axes
    is_extreme = (x == extreme(x, axis, keepdims=True)) | jnp.isnan(x)
    positions = lax.broadcasted_iota(index_dtype, x.shape, axis)
    return jnp.where(is_extreme, positions, x.shape[axis]).min(axis)


def _accumulate(combine: Callable, x: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    """Return the running totals, in rounds that each double the entries behind a total."""
    length = x.shape[axis]
    positions = lax.broadcasted_iota(I32, x.shape, axis)
    behind = length - 1 - positions if reverse else positions
    for power in range((length - 1).bit_length()):
        shift = 2**power
        earlier = jnp.roll(x, -shift if reverse else shift, axis)
        x = lax.select(behind >= shift, combine(earlier, x), x)
    return x


def _update(
    x: jax.Array, starts: Sequence[Any], update: jax.Array, combine: Callable, clip: bool
) -> jax.Array:
    """Combine a window of x with the update. One that sticks out is moved in, or else dropped."""
    is_inside = jnp.ones(x.shape, bool)
    for axis, (given, length, size) in enumerate(zip(starts, x.shape, update.shape, strict=True)):
        start = jnp.clip(given, 0, length - size)
        if not clip:
            is_inside &= start == given
        if size == length:
            continue
        start = start.astype(I32)
        positions = lax.broadcasted_iota(I32, x.shape, axis)
        if size == 1:
            is_inside &= positions == start
        else:
            is_inside &= (start <= positions) & (positions < start + size)
            update = jnp.take(update, lax.iota(I32, length) - start, axis, mode="clip")
    return lax.select(is_inside, combine(x, jnp.broadcast_to(update, x.shape)), x)


def _dynamic_update_slice(x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    return _update(x, starts, update, lambda old, new: new, clip=True)


def _scatter(
    x: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: Any,
    update_consts: Sequence,
    **_: Any,
) -> jax.Array:
    """Return x with each window combined with its update, in their order."""
    axes = dimension_numbers
    batching = axes.operand_batching_dims
    others = [axis for axis in range(x.ndim) if axis not in batching]
    sizes = iter(updates.shape[axis] for axis in axes.update_window_dims)
    window = [1 if axis in axes.inserted_window_dims else next(sizes) for axis in others]

    def combine(old: jax.Array, new: jax.Array) -> jax.Array:
        if update_jaxpr is None:
            return new
        jaxpr = getattr(update_jaxpr, "jaxpr", update_jaxpr)
        return map_axes(old.ndim, jaxpr_as_fun(ClosedJaxpr(jaxpr, update_consts)))(old, new)[0]

    def take_window(x: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        vector, update = pair
        given = dict(zip(axes.scatter_dims_to_operand_dims, jnp.unstack(vector), strict=True))
        starts = [given.get(axis, 0) for axis in others]
        return _update(x, starts, update, combine, clip=mode == Mode.CLIP), None

    def scatter_one(x: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        pairs = indices.reshape(-1, indices.shape[-1]), updates.reshape(-1, *window)
        return lax.scan(take_window, x, pairs)[0]

    front = tuple(range(len(batching)))
    last = tuple(range(-len(axes.update_window_dims), 0))
    by_index = jnp.moveaxis(updates, axes.update_window_dims, last)
    paired = [
        jnp.moveaxis(y, axes.scatter_indices_batching_dims, front) for y in (indices, by_index)
    ]
    updated = map_axes(len(front), scatter_one)(jnp.moveaxis(x, batching, front), *paired)
    return jnp.moveaxis(updated, front, batching)


_SCATTERS = "scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"
DEFINITIONS: dict[str, Callable] = {
    **dict.fromkeys(_SCATTERS, _scatter),
    "argmax": partial(_find_extreme, jnp.max),
    "argmin": partial(_find_extreme, jnp.min),
    "cummax": partial(_accumulate, lax.max),
    "cummin": partial(_accumulate, lax.min),
    "cumprod": partial(_accumulate, lax.mul),
    "cumsum": partial(_accumulate, lax.add),
    "dynamic_update_slice": _dynamic_update_slice,
}
