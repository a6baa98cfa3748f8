"""Reads and updates at indices that may be known only at run time.

An array in memory is read where it lies. One in registers is read by comparing the index with each
position, since indexing it would move it to slow memory.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np
from jax import lax

from .arithmetic import apply, select
from .arrays import Output, Rule, reshaped, sliced
from .code import Body
from .limits import Unsupported
from .values import BOOL, I32, Memory, Scalar, Value, each, known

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
RULES: dict[str, Rule] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
}
