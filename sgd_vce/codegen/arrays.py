"""The rules for primitives that move, reduce, contract or index an array's entries.

A rule takes the kernel's `Lanes`, the result's shape and dtype, the operands, and the primitive's
parameters. It returns a value, or a list of them if the primitive has several results. Where an
array is dealt to several lanes, `wide` has the rules that reduce, contract, gather or update it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from .lanes import Lanes, find_dealt_axis
from .primitives import apply, convert, join_words, multiply_add, reinterpret, select, take_word
from .values import (
    BOOL,
    I32,
    U32,
    U64,
    Memory,
    Scalar,
    Unsupported,
    Value,
    arrange,
    get_unsigned,
    make_literal,
    make_literals,
    map_entries,
)

Rule = Callable[..., Any]
Combine = Callable[[Scalar, Scalar], Scalar]  # an entry's new value, from its old one and an update
Mode = lax.GatherScatterMode

_THREEFRY_COST = 60  # operations
_STEPS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
REDUCTIONS = {f"reduce_{name}": step for name, step in _STEPS.items()}
REDUCTIONS |= {f"reduce_{name}": name for name in ("and", "or", "xor")}


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


# Views


def reshape(code: Lanes, x: Value, shape: Sequence[int]) -> Value:
    """Return x in a new shape. It stays in memory if a view can have that shape."""
    view = x.try_reshape(shape) if isinstance(x, Memory) else None
    return view or code.place(x).reshape(shape)


def slice_axes(x: Value, slices: dict[int, slice]) -> Value:
    """Return x, sliced along some axes."""
    # With no slices, NumPy would turn an array of no axes into its one entry.
    return x[tuple(slices.get(axis, slice(None)) for axis in range(len(x.shape)))] if slices else x


def _reshape(code: Lanes, result: Output, x: Value, *, dimensions: Any, **_: Any) -> Value:
    return reshape(code, x if dimensions is None else x.transpose(dimensions), result.shape)


def _broadcast(
    code: Lanes, result: Output, x: Value, *, broadcast_dimensions: Sequence[int], **_: Any
) -> Value:
    if isinstance(x, Memory):
        return x.broadcast(result.shape, broadcast_dimensions)
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    in_order = x.transpose(np.argsort(broadcast_dimensions).tolist())
    spread = in_order.reshape([lengths.get(axis, 1) for axis in range(len(result.shape))])
    return np.broadcast_to(spread, result.shape)


def _slice(
    code: Lanes, result: Output, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any
) -> Value:
    steps = strides or [1] * len(x.shape)
    return slice_axes(x, dict(enumerate(map(slice, start_indices, limit_indices, steps))))


def _reverse(code: Lanes, result: Output, x: Value, *, dimensions: Any) -> Value:
    return slice_axes(x, dict.fromkeys(dimensions, slice(None, None, -1)))


def _split(
    code: Lanes, result: Output, x: Value, *, sizes: Sequence[int], axis: int
) -> list[Value]:
    ends = np.cumsum(sizes).tolist()
    return [slice_axes(x, {axis: slice(end - n, end)}) for n, end in zip(sizes, ends, strict=True)]


def _unstack(code: Lanes, result: Output, x: Value, *, axis: int) -> list[Value]:
    layers = _split(code, result, x, sizes=[1] * x.shape[axis], axis=axis)
    return [reshape(code, layer, result.shape) for layer in layers]


# These leave an array in memory where it is.
VIEWS: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": lambda code, result, x, **_: reshape(code, x, result.shape),
    "transpose": lambda code, _, x, permutation: x.transpose(permutation),
    "unstack": _unstack,
}


# Rules that move entries, or work on each alone


def _pad(
    code: Lanes, result: Output, x: np.ndarray, filler: np.ndarray, *, padding_config: Any
) -> np.ndarray:
    padded = np.broadcast_to(filler, result.shape).copy()
    for at in np.ndindex(x.shape):
        to = tuple(low + k * (gap + 1) for k, (low, _, gap) in zip(at, padding_config, strict=True))
        if all(0 <= k < n for k, n in zip(to, result.shape, strict=True)):  # Padding may be < 0.
            padded[to] = x[at]
    return padded


def _iota(code: Lanes, result: Output, *, dimension: int, **_: Any) -> np.ndarray:
    positions = make_literals(np.indices(result.shape, sparse=True)[dimension], result.dtype)
    return np.broadcast_to(code.place(positions), result.shape)


def _bitcast(code: Lanes, result: Output, x: np.ndarray, **_: Any) -> np.ndarray:
    """Return the same bits in a new dtype. A 64-bit entry's two words lie along a last axis."""
    bits = code.map(lambda entry: reinterpret(code, entry, get_unsigned(entry.dtype)), x)
    if x.ndim > len(result.shape):
        bits = code.map(partial(join_words, code), bits[..., 0], bits[..., 1])
    elif x.ndim < len(result.shape):
        bits = np.stack(_split_words(code, bits), -1)
    return code.map(lambda entry: reinterpret(code, entry, result.dtype), bits)


def _threefry(code: Lanes, result: Output, *words: np.ndarray) -> list[np.ndarray]:
    call = "threefry({}, {}, {}, {})".format
    pairs = code.map(lambda *four: code.define(U64, call(*four), _THREEFRY_COST), *words)
    return _split_words(code, pairs)


def _split_words(code: Lanes, pairs: np.ndarray) -> list[np.ndarray]:
    return [code.map(partial(take_word, code, number=number), pairs) for number in range(2)]


def _make_counters(code: Lanes, result: Output, **_: Any) -> list[np.ndarray]:
    """Return the high and low words of each entry's number."""
    numbers = np.arange(prod(result.shape)).reshape(result.shape)
    return [make_literals(numbers >> 32, U32), make_literals(numbers, U32)]


# These take what `Lanes.place` gives.
MOVES: dict[str, Rule] = {
    "bitcast_convert_type": _bitcast,
    "concatenate": lambda code, _, *parts, dimension: np.concatenate(parts, dimension),
    "empty": lambda code, result, **_: make_literals(np.zeros(result.shape), result.dtype),
    "iota": _iota,
    "iota_2x32_shape": _make_counters,
    "pad": _pad,
    "random_unwrap": _bitcast,
    "random_wrap": _bitcast,
    "stack": lambda code, _, *parts, axis: np.stack(parts, axis),
    "threefry2x32": _threefry,
    "tile": lambda code, _, x, reps: np.tile(x, reps),
}


# Rules on arrays of scalars


def merge_axes(x: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
    """Return the array with one axis for each group of its axes."""
    lengths = [prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(lengths)


def list_other_axes(x: np.ndarray, *axes: int) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in axes]


def make_neutral(name: str, dtype: np.dtype) -> Scalar:
    """Return what a reduction by the primitive `name` gives for no entries."""
    if name in ("max", "min") and dtype.kind == "f":
        return make_literal(np.inf if name == "min" else -np.inf, dtype)
    if name in ("max", "min") and dtype.kind != "b":
        return make_literal(np.iinfo(dtype).max if name == "min" else np.iinfo(dtype).min, dtype)
    return make_literal({"mul": 1, "min": 1, "and": -1}.get(name, 0), dtype)


def _reduce(
    name: str, code: Lanes, result: Output, x: np.ndarray, *, axes: Sequence[int], **_: Any
) -> np.ndarray:
    rows = merge_axes(x, list_other_axes(x, *axes), axes)
    combine = partial(apply, code, name)
    totals = (
        reduce(combine, row) if len(row) else make_neutral(name, result.dtype) for row in rows
    )
    return arrange(totals, result.shape)


def _accumulate(
    name: str, code: Lanes, result: Output, x: np.ndarray, *, axis: int, reverse: bool
) -> np.ndarray:
    flipped = (axis,) if reverse else ()
    combine = np.frompyfunc(partial(apply, code, name), 2, 1)
    return np.flip(combine.accumulate(np.flip(x, flipped), axis), flipped)


def _find_extreme(
    stays: str, code: Lanes, result: Output, x: np.ndarray, *, axes: Sequence[int], **_: Any
) -> np.ndarray:
    """Return where the extreme is. The first of equals wins, and so does the first NaN."""

    def search(row: np.ndarray) -> Scalar:
        best, place = row[0], make_literal(0, result.dtype)
        for k, entry in enumerate(row[1:], 1):
            # `stays` is the comparison by which the best so far stays. A NaN fails `x == x`.
            better = code.define(BOOL, f"!({best} {stays} {entry}) & {best} == {best}")
            best = select(code, better, best, entry)
            place = select(code, better, place, make_literal(k, result.dtype))
        return place

    return arrange(map(search, merge_axes(x, list_other_axes(x, *axes), axes)), result.shape)


def _dot(
    code: Lanes, result: Output, a: np.ndarray, b: np.ndarray, *, dimension_numbers: Any, **_: Any
) -> np.ndarray:
    def lay_out(x: np.ndarray, summed: Sequence[int], batch: Sequence[int]) -> np.ndarray:
        """Return x in the result's dtype, with the axes (batch, free, summed)."""
        widened = map_entries(lambda entry: convert(code, entry, result.dtype), x)
        return merge_axes(widened, batch, list_other_axes(x, *summed, *batch), summed)

    def sum_products(row: np.ndarray, column: np.ndarray) -> Scalar:
        if not len(row):
            return make_literal(0, result.dtype)
        total = apply(code, "mul", row[0], column[0])
        for x, y in zip(row[1:], column[1:], strict=True):
            total = multiply_add(code, total, x, y)
        return total

    summed, batch = dimension_numbers  # Each has the axes of a, and then those of b.
    pairs = zip(*map(lay_out, (a, b), summed, batch), strict=True)
    products = (sum_products(x, y) for rows, columns in pairs for x in rows for y in columns)
    return arrange(products, result.shape)


RULES: dict[str, Rule] = {
    **{name: partial(_reduce, step) for name, step in REDUCTIONS.items()},
    **{f"cum{name}": partial(_accumulate, step) for name, step in _STEPS.items()},
    "argmax": partial(_find_extreme, ">="),
    "argmin": partial(_find_extreme, "<="),
    "dot_general": _dot,
}


# Reads and updates at indices that may be known only at run time
#
# An array in memory is read where it lies. One in registers is read by comparing the index with
# each position, since indexing it would move it to slow memory.


def _clamp(code: Lanes, start: Scalar, last: int) -> Scalar:
    if last == 0:
        return make_literal(0, start.dtype)
    if start.dtype.kind == "i":
        start = apply(code, "max", start, make_literal(0, start.dtype))
    return apply(code, "min", start, make_literal(last, start.dtype))


def clamp_window(
    code: Lanes, shape: Sequence[int], starts: Sequence[Scalar], sizes: Sequence[int]
) -> list[Scalar]:
    """Return the nearest starts that keep a window inside the array."""
    return [_clamp(code, x, n - size) for x, n, size in zip(starts, shape, sizes, strict=True)]


def compare_all(code: Lanes, these: Sequence[Scalar], those: Sequence[Scalar]) -> Scalar:
    tests = [apply(code, "eq", a, b) for a, b in zip(these, those, strict=True) if a.text != b.text]
    return reduce(partial(apply, code, "and"), tests) if tests else make_literal(True, BOOL)


def read_window(code: Lanes, x: Value, starts: Sequence[Scalar], sizes: Sequence[int]) -> Value:
    """Return a window whose starts keep it inside the array."""

    def cut(x: Value, axis: int, first: int) -> Any:
        return slice_axes(x, {axis: slice(first, first + sizes[axis])})

    # Any lane may have the window, so all of them put their entries in shared memory.
    in_lanes = not isinstance(x, Memory) and code.is_dealt(x.shape)
    if in_lanes and starts[find_dealt_axis(x.shape)].value is None:
        return code.map(lambda entry: entry, read_window(code, code.stage(x), starts, sizes))

    # The known starts go first, which leaves fewer entries to choose among.
    for axis, start in enumerate(starts):
        if start.value is not None:
            x = cut(x, axis, int(start.value))
    for axis, start in enumerate(starts):
        if start.value is not None:
            continue
        if isinstance(x, Memory):
            x = cut(code.advance(x, axis, start), axis, 0)
        else:  # Each entry is selected from those that it would be for each possible start.
            cases = [cut(x, axis, k) for k in range(x.shape[axis] - sizes[axis] + 1)]
            x = code.map(partial(select, code, start), *cases)
    return x


def _view(x: Any, leading: Sequence[int | slice]) -> Any:
    """Return a view of the array, even where it has one entry."""
    return x[(*leading, ...)]


def _update(
    code: Lanes, x: np.ndarray, starts: Sequence[Scalar], update: np.ndarray, combine: Combine
) -> None:
    """Combine a window of `x` with the update, in place. One that sticks out is dropped."""
    # Each place where the window may be is updated on the condition that it is there.
    firsts = [
        [k for k in range(n - size + 1) if start.value is None or start.value == k]
        for start, n, size in zip(starts, x.shape, update.shape, strict=True)
    ]
    for corner in product(*firsts):
        place = [make_literal(k, start.dtype) for k, start in zip(corner, starts, strict=True)]
        is_here = compare_all(code, starts, place)
        part = _view(x, [slice(k, k + n) for k, n in zip(corner, update.shape, strict=True)])
        combined = map_entries(combine, part, update)
        part[...] = map_entries(partial(select, code), is_here, part, combined)


def _load_starts(code: Lanes, starts: Sequence[Value]) -> list[Scalar]:
    return [code.load(start).item() for start in starts]


def _dynamic_slice(code: Lanes, result: Output, x: Value, *starts: Value, **_: Any) -> Value:
    inside = clamp_window(code, x.shape, _load_starts(code, starts), result.shape)
    return read_window(code, x, inside, result.shape)


def _dynamic_update_slice(
    code: Lanes, result: Output, x: Value, update: Value, *starts: Value
) -> np.ndarray:
    updated = code.load(x).copy()
    inside = clamp_window(code, x.shape, _load_starts(code, starts), update.shape)
    _update(code, updated, inside, code.load(update), lambda old, new: new)
    return updated


def _find_windows(
    rank: int, indices: np.ndarray, indexed: Sequence[int], batching: dict[int, int]
) -> Iterator[tuple[tuple[int, ...], list[Scalar]]]:
    """Yield the place of each index vector of a gather or scatter, and its window's starts.

    A vector has the starts along the axes `indexed`. Along an axis in `batching`, the start is the
    vector's place along the matching axis of `indices`. Along any other axis it is 0.
    """
    for at in np.ndindex(indices.shape[:-1]):
        starts = {axis: make_literal(at[source], I32) for axis, source in batching.items()}
        starts |= zip(indexed, indices[at], strict=True)
        yield at, [starts.get(axis) or make_literal(0, I32) for axis in range(rank)]


def _move_axes_last(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    return np.moveaxis(x, axes, range(-len(axes), 0))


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
) -> Value:
    """Return a window of x for each index vector. One that sticks out is moved in, or filled."""
    require_gather_mode(mode)
    axes = dimension_numbers
    batching = dict(zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True))
    kept = [result.shape[axis] for axis in axes.offset_dims]  # a window's shape in the result
    gathered = np.empty(result.shape, object)
    by_index = _move_axes_last(gathered, axes.offset_dims)  # a view, which fills `gathered`
    windows = _find_windows(len(x.shape), code.load(indices), axes.start_index_map, batching)
    for at, starts in windows:
        inside = clamp_window(code, x.shape, starts, slice_sizes)
        entries = code.load(reshape(code, read_window(code, x, inside, slice_sizes), kept))
        if mode == Mode.FILL_OR_DROP:
            fits = compare_all(code, starts, inside)
            filler = make_filler(fill_value, result.dtype)
            entries = map_entries(partial(select, code), fits, filler, entries)
        _view(by_index, at)[...] = entries
    return gathered


def require_gather_mode(mode: lax.GatherScatterMode) -> None:
    if mode not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        raise Unsupported(f"it gathers in the mode {mode.name}, which the kernel cannot write")


def make_filler(fill_value: Any, dtype: np.dtype) -> Scalar:
    if not isinstance(fill_value, int | float | np.generic | np.ndarray):
        raise Unsupported("it fills a gather with a key, which the kernel cannot write")
    return make_literal(fill_value, dtype)


def scatter(
    code: Lanes,
    combine: Combine,
    x: np.ndarray,
    indices: np.ndarray,
    updates: np.ndarray,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: Any,
) -> np.ndarray:
    """Return a copy of x in which each window is combined with its update, in their order."""
    axes = dimension_numbers
    batching = dict(
        zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True)
    )
    by_index = _move_axes_last(updates, axes.update_window_dims)
    updated = x.copy()
    for at, given in _find_windows(x.ndim, indices, axes.scatter_dims_to_operand_dims, batching):
        update = np.expand_dims(_view(by_index, at), (*axes.inserted_window_dims, *batching))
        starts = clamp_window(code, x.shape, given, update.shape) if mode == Mode.CLIP else given
        _update(code, updated, starts, update, combine)
    return updated


# These take arrays of scalars or arrays in memory.
INDEXING_RULES: dict[str, Rule] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
}
