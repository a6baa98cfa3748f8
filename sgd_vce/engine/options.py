"""Check a simulation's options and its size, before anything compiles."""

from typing import Any

import numpy as np

from ..core import inputs
from ..core.dtypes import default_dtype

MAX_PATHS = 2**31 - 1


def checked_dtype(dtype: Any, traced: bool = False) -> np.dtype:
    if dtype is None:
        return default_dtype()
    chosen = next((known for known in map(np.dtype, "fd") if _names(dtype, known)), None)
    if chosen is None:
        raise ValueError(f"dtype is {inputs.brief(dtype)}; give float32 or float64")
    if chosen.itemsize > default_dtype().itemsize and traced:
        raise ValueError(
            "dtype is float64, which jit, vmap and grad would round while x64 is off; "
            "call jax.config.update('jax_enable_x64', True) first"
        )
    return chosen


def _names(dtype: Any, known: np.dtype) -> bool:
    try:
        return np.dtype(dtype) == known
    except (TypeError, ValueError):
        return False


def save_times(save_at: Any, start: int, steps: int) -> np.ndarray:
    """Sorted times that end with `steps`. The default is 1, 2, 5, 10, 20, 50, …"""
    if save_at is None:
        times = [
            m * 10**k
            for k in range(len(str(steps)))
            for m in (1, 2, 5)
            if start <= m * 10**k < steps
        ]
    else:
        listed = np.ravel(save_at).tolist() if hasattr(save_at, "shape") else save_at
        listed = listed if np.iterable(listed) and not isinstance(listed, str) else [listed]
        times = [inputs.whole_number("a time in save_at", t, start, steps) for t in listed]
    return np.array(sorted({*times, steps}), np.uint32 if steps <= inputs.MAX_STEPS else np.int64)
