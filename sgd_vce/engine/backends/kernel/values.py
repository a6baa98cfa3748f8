"""The values of one thread: scalars, NumPy arrays of them, and views of arrays in memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import jax
import numpy as np

from .limits import Unsupported

BOOL, I32, U32, I64, U64 = map(np.dtype, ("bool", "int32", "uint32", "int64", "uint64"))
F32, F64 = map(np.dtype, ("float32", "float64"))
C_TYPES = {BOOL: "bool", I32: "i32", U32: "u32", I64: "i64", U64: "u64", F32: "f32", F64: "f64"}
_SUFFIXES = {I32: "", U32: "u", I64: "ll", U64: "ull", F32: "f", F64: ""}


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def held_as(dtype: Any) -> np.dtype:
    """The type that holds one entry. A key is its two words, as they lie in memory."""
    if dtype in C_TYPES:
        return dtype
    if str(dtype) == "key<fry>":
        return U64
    raise Unsupported(f"it uses the type {dtype}, which the kernel cannot write")


@dataclass(slots=True, eq=False)
class Scalar:
    """A name or a literal in the text. `value` is None unless it is known while writing."""

    text: str
    dtype: np.dtype
    value: Any = None

    def __format__(self, _: str) -> str:
        return self.text


def known(number: Any, dtype: np.dtype) -> Scalar:
    value = np.asarray(number).astype(dtype)[()]
    if dtype == BOOL:
        text = "true" if value else "false"
    elif not np.isfinite(value) or (dtype.kind == "i" and value == np.iinfo(dtype).min):
        text = f"bit_cast<{C_TYPES[dtype]}>({known(value.view(unsigned(dtype)), unsigned(dtype))})"
    else:
        text = f"{value.item()!r}{_SUFFIXES[dtype]}"
    return Scalar(f"({text})" if text[0] == "-" else text, dtype, value)


def unsigned(dtype: np.dtype) -> np.dtype:
    return U64 if dtype.itemsize == 8 else U32


def arranged(scalars: Iterable[Scalar], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(scalars, object).reshape(shape)


def all_known(numbers: Any, dtype: np.dtype) -> np.ndarray:
    return arranged((known(x, dtype) for x in np.ravel(numbers)), np.shape(numbers))


def each(function: Callable[..., Scalar], *arrays: Any) -> np.ndarray:
    """A function of scalars, applied entry by entry with broadcasting."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def strides_of(shape: Sequence[int], unit: int = 1) -> tuple[int, ...]:
    return tuple(unit * prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Memory:
    """A view of an input. Only the entries that are read cost anything."""

    pointer: str
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    def offsets(self) -> list[int]:
        grids = np.indices(self.shape, sparse=True)
        offsets = sum((g * s for g, s in zip(grids, self.strides, strict=True)), self.offset)
        return np.ravel(offsets).tolist()

    def __getitem__(self, slices: tuple[slice, ...]) -> "Memory":
        kept = [range(n)[part] for n, part in zip(self.shape, slices, strict=True)]
        pairs = list(zip(kept, self.strides, strict=True))
        return replace(
            self,
            shape=tuple(map(len, kept)),
            strides=tuple(along.step * stride for along, stride in pairs),
            offset=self.offset + sum(along.start * stride for along, stride in pairs),
        )

    def transpose(self, axes: Sequence[int]) -> "Memory":
        shape, strides = (tuple(x[axis] for axis in axes) for x in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Sequence[int], axes: Sequence[int]) -> "Memory":
        strides = [0] * len(shape)
        for axis, length, stride in zip(axes, self.shape, self.strides, strict=True):
            strides[axis] = stride if length > 1 else 0
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def reshaped(self, shape: Sequence[int]) -> "Memory | None":
        """None where the entries are not evenly spaced in the new shape."""
        lengths = [n for n in self.shape if n != 1]
        steps = tuple(s for n, s in zip(self.shape, self.strides, strict=True) if n != 1)
        if lengths == [n for n in shape if n != 1]:
            remaining = iter(steps)
            strides = tuple(0 if n == 1 else next(remaining) for n in shape)
        elif steps and steps == strides_of(lengths, steps[-1]):
            strides = strides_of(shape, steps[-1])
        else:
            return None
        return replace(self, shape=tuple(shape), strides=strides)


Value = np.ndarray | Memory
