"""TODO"""

from typing import Any, NamedTuple

import jax
import numpy as np

from ..core import inputs
from ..core.arrays import default_dtype
from ..core.host import cores

# SECTION: Check a simulation's options and its size, before anything compiles.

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


# SECTION: Where and how a run executes. None of it changes the paths.

_MAX_THREADS = 2**16


class Placement(NamedTuple):
    devices: tuple[Any, ...]
    threads: int  # for each device
    accelerated: bool  # whether loops and tiles are shaped for an accelerator
    backend: str | None  # the one that the user asked for

    @classmethod
    def of(
        cls, devices: Any = None, threads: Any = None, tuned_for: Any = None, backend: Any = None
    ) -> "Placement":
        devices = _checked_devices(devices)
        on_cpu = devices[0].platform == "cpu"
        if tuned_for not in (None, "cpu", "accelerator"):
            raise ValueError(f"tuned_for is {inputs.brief(tuned_for)}; give cpu or accelerator")
        if backend not in (None, "kernel", "scan"):
            raise ValueError(f"backend is {inputs.brief(backend)}; give kernel or scan")
        accelerated = tuned_for == "accelerator" if tuned_for else not on_cpu
        if threads is None:
            threads = cores() if on_cpu and len(devices) == 1 and not accelerated else 1
        threads = inputs.whole_number("threads", threads, 1, _MAX_THREADS)
        return cls(devices, threads, accelerated, backend)

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def workers(self) -> int:
        """How many tiles are in progress at once."""
        return self.threads * len(self.devices)

    @property
    def name(self) -> str:
        if self.on_cpu:
            return f"CPU × {self.workers}"
        return f"{self.devices[0].device_kind} × {len(self.devices)}"

    @property
    def device_bytes(self) -> int:
        """The memory of one device. The host's is checked elsewhere."""
        return (self.devices[0].memory_stats() or {}).get("bytes_limit", 2**62)


def default_device() -> Any:
    """Where JAX puts an array that is given no device."""
    return _checked_devices(None)[0]


def _checked_devices(devices: Any) -> tuple[Any, ...]:
    if devices is None:
        devices = jax.config.jax_default_device
    if devices is None or isinstance(devices, str):
        return tuple(jax.local_devices(backend=devices))
    chosen = tuple(devices) if isinstance(devices, list | tuple) else (devices,)
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise ValueError(f"devices is {inputs.brief(devices)}; give some of jax.local_devices()")
    return tuple(dict.fromkeys(chosen))
