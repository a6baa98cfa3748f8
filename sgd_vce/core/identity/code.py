"""The traces that stand for a user's code, and the choice between a trace and the Python."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Array, PyTree
from ..dtypes import FLOAT64, default_dtype
from .snapshots import new_to_jax
from .traces import Signature, Skeleton, Trace


class Code:
    """The traces of one function, or of one object's methods. It is static in a pytree."""

    def __init__(self, source: Any, earlier: Sequence[Trace] = ()) -> None:
        self.source = source  # a `Source`, or None for methods
        self.traces: list[Trace] = []
        self.earlier = list(earlier)  # what it computed when it was last pinned
        self.sizes: Hashable = None
        self.recording = False
        self.key: Hashable = source

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __deepcopy__(self, memo: dict) -> "Code":
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._identify()

    def _identify(self) -> None:
        # Two methods may exchange what they compute, so each trace goes with its method's name.
        named = ((getattr(x.signature.function, "__qualname__", ""), x.key) for x in self.traces)
        self.key = tuple(sorted(named)) or self.source

    def reopened(self) -> "Code":
        code = Code(self.source, self.traces)
        code.recording, code.key = True, object()
        return code

    def seal(self, sizes: Hashable) -> None:
        if not _are_current([trace for trace in self.traces if trace not in self.earlier]):
            raise ValueError(
                "your function computes something else each time that it is traced, as it does if "
                "it draws with NumPy, so one draw would serve every step and path; draw from the "
                "key or rng that it is given, or once, outside the function"
            )
        self.sizes = sizes if self.traces else None
        self.traces, self.earlier, self.recording = self.traces or self.earlier, [], False
        self._identify()

    def call(self, function: Callable, owner: PyTree, arguments: tuple, keywords: dict) -> PyTree:
        """`function(owner, *arguments, **keywords)`, as it was when it was pinned."""
        if self.traces or self.recording:
            signature, numbers = _signature(function, owner, arguments, keywords)
            trace = next((x for x in self.traces + self.earlier if x.signature == signature), None)
            if trace is None and self.recording:
                _check_current(self.earlier)
                with suppress(Exception):  # A method may need its object's own numbers.
                    trace = Trace(signature, [_is_weak_integer(x) for x in numbers])
            if trace is not None and self.recording and trace not in self.traces:
                self.traces.append(trace)
            if trace is not None and trace.program is not None:
                _check_current([] if trace.is_frozen or self.recording else [trace])
                return trace(numbers)
            _check_current(self.traces)
        return new_to_jax(function)(owner, *arguments, **keywords)


def _are_current(traces: list[Trace]) -> bool:
    """Whether each function, traced again, gives the first of these that is its own."""
    firsts = {id(trace.signature.function): trace for trace in reversed(traces)}
    return all(trace.is_current() for trace in firsts.values())


def _check_current(traces: list[Trace]) -> None:
    """The Python may run only while it computes what the traces do, or it would poison a cache."""
    if not _are_current(traces):
        raise ValueError(
            "a variable that your function reads has changed since the model was built; "
            "restore it, or build that part of the model again"
        )


def _signature(
    function: Callable, owner: PyTree, arguments: tuple, keywords: dict
) -> tuple[Signature, list[Array]]:
    """The owner's numbers take the precision of the arguments, as they do in a run."""
    given = jax.tree.leaves((arguments, keywords))
    floats = (x.dtype for x in given if eqx.is_array(x) and jnp.issubdtype(x.dtype, jnp.floating))
    dtype = jax.dtypes.canonicalize_dtype(next(floats, FLOAT64))
    owner = jax.tree.map(lambda x: as_jax(x, dtype) if eqx.is_array_like(x) else x, owner)
    skeleton, numbers = Skeleton.split(
        ((owner, *arguments), keywords), lambda x: eqx.is_array(x) or isinstance(x, float)
    )
    numbers = list(map(as_jax, numbers))
    shapes = tuple((x.shape, x.dtype) for x in numbers)
    return Signature(function, dtype, default_dtype() == FLOAT64, shapes, skeleton), numbers


def as_jax(value: Any, dtype: Any = None) -> Array:
    """A traced number cannot index a NumPy array."""
    array = jnp.asarray(value.view() if isinstance(value, np.ndarray) else value)
    convert = dtype is not None and jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(dtype) if convert else array


def _is_weak_integer(x: Array) -> bool:
    return jax.typeof(x).weak_type and not eqx.is_inexact_array(x)
