"""TODO"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from .primitives import apply, convert, joined, multiply_add, reinterpret, select, word
from .values import (
    BOOL,
    I32,
    U32,
    U64,
    Body,
    Memory,
    Scalar,
    Unsupported,
    Value,
    all_known,
    arranged,
    each,
    known,
    unsigned,
)

# SECTION: Primitives that move, reduce or contract an array's entries.
#
# A rule takes the code, the result's shape and dtype, the operands, and the primitive's parameters.

_THREEFRY_COST = 60


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


Rule = Callable[..., Any]


def reshaped(code: Body, x: Value, shape: Sequence[int]) -> Value:
    view = x.reshaped(shape) if isinstance(x, Memory) else None
    return view or code.entries(x).reshape(shape)


def sliced(x: Value, slices: dict[int, slice]) -> Value:
    """A slice along some axes, with the others whole."""
    return x[tuple(slices.get(axis, slice(None)) for axis in range(len(x.shape)))] if slices else x


def _reshape(code: Body, result: Output, x: Value, *, dimensions: Any, **_: Any) -> Value:
    return reshaped(code, x if dimensions is None else x.transpose(dimensions), result.shape)


def _broadcast(
    code: Body, result: Output, x: Value, *, broadcast_dimensions: Sequence[int], **_: Any
) -> Value:
    if isinstance(x, Memory):
        return x.broadcast(result.shape, broadcast_dimensions)
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    in_order = x.transpose(np.argsort(broadcast_dimensions).tolist())
    spread = in_order.reshape([lengths.get(axis, 1) for axis in range(len(result.shape))])
    return np.broadcast_to(spread, result.shape)


def _slice(
    code: Body, result: Output, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any
) -> Value:
    steps = strides or [1] * len(x.shape)
    return sliced(x, dict(enumerate(map(slice, start_indices, limit_indices, steps))))


def _split(code: Body, result: Output, x: Value, *, sizes: Sequence[int], axis: int) -> list[Value]:
    ends = np.cumsum(sizes).tolist()
    return [sliced(x, {axis: slice(end - n, end)}) for n, end in zip(sizes, ends, strict=True)]


def _unstack(code: Body, result: Output, x: Value, *, axis: int) -> list[Value]:
    layers = _split(code, result, x, sizes=[1] * x.shape[axis], axis=axis)
    return [reshaped(code, layer, result.shape) for layer in layers]


# These leave an array in memory where it is.
VIEWS: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "rev": lambda code, _, x, dimensions: sliced(
        x, dict.fromkeys(dimensions, slice(None, None, -1))
    ),
    "slice": _slice,
    "split": _split,
    "squeeze": lambda code, result, x, **_: reshaped(code, x, result.shape),
    "transpose": lambda code, _, x, permutation: x.transpose(permutation),
    "unstack": _unstack,
}


def _pad(
    code: Body, result: Output, x: np.ndarray, filler: np.ndarray, *, padding_config: Any
) -> np.ndarray:
    padded = np.broadcast_to(filler, result.shape).copy()
    for at in np.ndindex(x.shape):
        to = tuple(low + k * (gap + 1) for k, (low, _, gap) in zip(at, padding_config, strict=True))
        if all(0 <= k < n for k, n in zip(to, result.shape, strict=True)):
            padded[to] = x[at]
    return padded


def _iota(code: Body, result: Output, *, dimension: int, **_: Any) -> np.ndarray:
    return all_known(np.indices(result.shape)[dimension], result.dtype)


def _rows(x: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
    """The array with one axis for each group of its axes."""
    lengths = [prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(lengths)


def _others(x: np.ndarray, *axes: int) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in axes]


def _neutral(name: str, dtype: np.dtype) -> Scalar:
    if name in ("max", "min") and dtype.kind != "b":
        ends = (
            (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        return known(ends[name == "min"], dtype)
    return known({"mul": 1, "min": 1, "and": -1}.get(name, 0), dtype)


def _reduce(
    name: str, code: Body, result: Output, x: np.ndarray, *, axes: Sequence[int], **_: Any
) -> np.ndarray:
    rows = _rows(x, _others(x, *axes), axes)
    combine = partial(apply, code, name)
    totals = (reduce(combine, row) if len(row) else _neutral(name, result.dtype) for row in rows)
    return arranged(totals, result.shape)


def _accumulate(
    name: str, code: Body, result: Output, x: np.ndarray, *, axis: int, reverse: bool
) -> np.ndarray:
    flipped = (axis,) if reverse else ()
    combine = np.frompyfunc(partial(apply, code, name), 2, 1)
    return np.flip(combine.accumulate(np.flip(x, flipped), axis), flipped)


def _position(
    beats: str, code: Body, result: Output, x: np.ndarray, *, axes: Sequence[int], **_: Any
) -> np.ndarray:
    """Where the extreme is. The first of equals wins, and so does the first NaN."""

    def along(row: np.ndarray) -> Scalar:
        best, place = row[0], known(0, result.dtype)
        for k, entry in enumerate(row[1:], 1):
            better = code.define(np.dtype(bool), f"!({best} {beats} {entry}) & {best} == {best}")
            best = select(code, better, best, entry)
            place = select(code, better, place, known(k, result.dtype))
        return place

    return arranged(map(along, _rows(x, _others(x, *axes), axes)), result.shape)


def _dot(
    code: Body, result: Output, a: np.ndarray, b: np.ndarray, *, dimension_numbers: Any, **_: Any
) -> np.ndarray:
    def laid_out(x: np.ndarray, summed: Sequence[int], batch: Sequence[int]) -> np.ndarray:
        widened = each(lambda entry: convert(code, entry, result.dtype), x)
        return _rows(widened, batch, _others(x, *summed, *batch), summed)

    def inner(row: np.ndarray, column: np.ndarray) -> Scalar:
        if not len(row):
            return known(0, result.dtype)
        total = apply(code, "mul", row[0], column[0])
        for x, y in zip(row[1:], column[1:], strict=True):
            total = multiply_add(code, total, x, y)
        return total

    pairs = zip(*map(laid_out, (a, b), *dimension_numbers), strict=True)
    products = (inner(x, y) for rows, columns in pairs for x in rows for y in columns)
    return arranged(products, result.shape)


def _bitcast(code: Body, result: Output, x: np.ndarray, **_: Any) -> np.ndarray:
    """Between widths, the two words of a 64-bit entry lie along a last axis."""
    bits = each(lambda entry: reinterpret(code, entry, unsigned(entry.dtype)), x)
    if x.ndim > len(result.shape):
        bits = each(partial(joined, code), bits[..., 0], bits[..., 1])
    elif x.ndim < len(result.shape):
        bits = each(partial(word, code), bits[..., None], np.arange(2))
    return each(lambda entry: reinterpret(code, entry, result.dtype), bits)


def _threefry(code: Body, result: Output, *words: np.ndarray) -> list[np.ndarray]:
    call = "threefry({}, {}, {}, {})".format
    pairs = each(lambda *four: code.define(U64, call(*four), _THREEFRY_COST), *words)
    return [each(partial(word, code), pairs, number) for number in range(2)]


def _counters(code: Body, result: Output, **_: Any) -> list[np.ndarray]:
    """The high and low words of each entry's number."""
    numbers = np.arange(prod(result.shape)).reshape(result.shape)
    return [all_known(numbers >> 32, U32), all_known(numbers, U32)]


_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}

# These take arrays of scalars.
RULES: dict[str, Rule] = {
    **{f"reduce_{name}": partial(_reduce, step) for name, step in _REDUCTIONS.items()},
    **{f"reduce_{name}": partial(_reduce, name) for name in ("and", "or", "xor")},
    **{f"cum{name}": partial(_accumulate, step) for name, step in _REDUCTIONS.items()},
    "argmax": partial(_position, ">="),
    "argmin": partial(_position, "<="),
    "bitcast_convert_type": _bitcast,
    "concatenate": lambda code, _, *parts, dimension: np.concatenate(parts, dimension),
    "dot_general": _dot,
    "empty": lambda code, result, **_: all_known(np.zeros(result.shape), result.dtype),
    "iota": _iota,
    "iota_2x32_shape": _counters,
    "pad": _pad,
    "random_unwrap": _bitcast,
    "random_wrap": _bitcast,
    "stack": lambda code, _, *parts, axis: np.stack(parts, axis),
    "threefry2x32": _threefry,
    "tile": lambda code, _, x, reps: np.tile(x, reps),
}


# SECTION: Reads and updates at indices that may be known only at run time.
#
# An array in memory is read where it lies. One in registers is read by comparing the index with each
# position, since indexing it would move it to slow memory.

Combine = Callable[[Scalar, Scalar], Scalar]
_Mode = lax.GatherScatterMode


def _clamped(code: Body, start: Scalar, last: int) -> Scalar:
    if last == 0:
        return known(0, start.dtype)
    if start.dtype.kind == "i":
        start = apply(code, "max", start, known(0, start.dtype))
    return apply(code, "min", start, known(last, start.dtype))


def _inside(
    code: Body, shape: Sequence[int], starts: Sequence[Scalar], sizes: Sequence[int]
) -> list[Scalar]:
    """The nearest starts that keep a window inside the array."""
    return [_clamped(code, x, n - size) for x, n, size in zip(starts, shape, sizes, strict=True)]


def _all_equal(code: Body, these: Sequence[Scalar], those: Sequence[Scalar]) -> Scalar:
    tests = [apply(code, "eq", a, b) for a, b in zip(these, those, strict=True) if a.text != b.text]
    return reduce(partial(apply, code, "and"), tests) if tests else known(True, BOOL)


def window(code: Body, x: Value, starts: Sequence[Scalar], sizes: Sequence[int]) -> Value:
    """A window whose starts keep it inside the array."""

    def part(x: Value, axis: int, first: int) -> Any:
        return sliced(x, {axis: slice(first, first + sizes[axis])})

    for axis, start in enumerate(starts):
        if start.value is not None:
            x = part(x, axis, int(start.value))
    for axis, start in enumerate(starts):
        if start.value is not None:
            continue
        if isinstance(x, Memory):
            x = part(code.advanced(x, axis, start), axis, 0)
        else:
            cases = [part(x, axis, k) for k in range(x.shape[axis] - sizes[axis] + 1)]
            choices = np.stack(cases, -1).reshape(-1, len(cases))
            x = np.array([select(code, start, *row) for row in choices]).reshape(cases[0].shape)
    return x


def _part(x: Any, leading: Sequence[int | slice]) -> Any:
    """A view of the array, even where it has one entry."""
    return x[(*leading, ...)]


def _update(
    code: Body, x: np.ndarray, starts: Sequence[Scalar], update: np.ndarray, combine: Combine
) -> None:
    """Combine a window of `x` with the update, in place. One that sticks out is dropped."""
    firsts = [
        [k for k in range(n - size + 1) if start.value is None or start.value == k]
        for start, n, size in zip(starts, x.shape, update.shape, strict=True)
    ]
    for corner in product(*firsts):
        place = [known(k, start.dtype) for k, start in zip(corner, starts, strict=True)]
        here = _all_equal(code, starts, place)
        part = _part(x, [slice(k, k + n) for k, n in zip(corner, update.shape, strict=True)])
        part[...] = each(partial(select, code), here, part, each(combine, part, update))


def _scalars(code: Body, starts: Sequence[Value]) -> list[Scalar]:
    return [code.entries(start).item() for start in starts]


def _dynamic_slice(code: Body, result: Output, x: Value, *starts: Value, **_: Any) -> Value:
    inside = _inside(code, x.shape, _scalars(code, starts), result.shape)
    return window(code, x, inside, result.shape)


def _dynamic_update_slice(
    code: Body, result: Output, x: Value, update: Value, *starts: Value
) -> np.ndarray:
    updated = code.entries(x).copy()
    inside = _inside(code, x.shape, _scalars(code, starts), update.shape)
    _update(code, updated, inside, code.entries(update), lambda old, new: new)
    return updated


def _windows(
    rank: int, indices: np.ndarray, indexed: Sequence[int], batching: dict[int, int]
) -> Iterator[tuple[tuple[int, ...], list[Scalar]]]:
    """The place of each index vector of a gather or a scatter, and where its window starts."""
    for at in np.ndindex(indices.shape[:-1]):
        starts = {axis: known(at[source], I32) for axis, source in batching.items()}
        starts |= zip(indexed, indices[at], strict=True)
        yield at, [starts.get(axis) or known(0, I32) for axis in range(rank)]


def _windows_last(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    return np.moveaxis(x, axes, range(-len(axes), 0))


def _gather(
    code: Body,
    result: Output,
    x: Value,
    indices: Value,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> Value:
    if mode not in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS):
        raise Unsupported(f"it gathers in the mode {mode.name}, which the kernel cannot write")
    axes = dimension_numbers
    batching = dict(zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True))
    kept = [result.shape[axis] for axis in axes.offset_dims]
    gathered = np.empty(result.shape, object)
    by_index = _windows_last(gathered, axes.offset_dims)
    for at, starts in _windows(len(x.shape), code.entries(indices), axes.start_index_map, batching):
        inside = _inside(code, x.shape, starts, slice_sizes)
        found = code.entries(reshaped(code, window(code, x, inside, slice_sizes), kept))
        if mode == _Mode.FILL_OR_DROP:
            fits = _all_equal(code, starts, inside)
            found = each(partial(select, code), fits, _filler(fill_value, result.dtype), found)
        _part(by_index, at)[...] = found
    return gathered


def _filler(fill_value: Any, dtype: np.dtype) -> Scalar:
    if not isinstance(fill_value, int | float | np.generic | np.ndarray):
        raise Unsupported("it fills a gather with a key, which the kernel cannot write")
    return known(fill_value, dtype)


def scatter(
    code: Body,
    combine: Combine,
    x: np.ndarray,
    indices: np.ndarray,
    updates: np.ndarray,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: Any,
) -> np.ndarray:
    axes = dimension_numbers
    batching = dict(
        zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True)
    )
    by_index = _windows_last(updates, axes.update_window_dims)
    updated = x.copy()
    for at, starts in _windows(x.ndim, indices, axes.scatter_dims_to_operand_dims, batching):
        update = np.expand_dims(_part(by_index, at), (*axes.inserted_window_dims, *batching))
        if mode == _Mode.CLIP:
            starts = _inside(code, x.shape, starts, update.shape)
        _update(code, updated, starts, update, combine)
    return updated


# These take arrays of scalars or arrays in memory.
RULES_INDEXING: dict[str, Rule] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
}
