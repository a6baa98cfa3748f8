"""A simulation's options, which are checked before anything compiles, and where it executes."""

from typing import Any, NamedTuple

import jax
import numpy as np

from ..core import inputs
from ..core.arrays import FLOAT64, get_default_dtype
from ..core.host import count_cores
from ..core.jax_internals import is_call_traced

MAX_PATHS = 2**31 - 1
_MAX_THREADS = 2**16


def read_dtype(dtype: Any, traced: bool = False) -> np.dtype:
    """Return the user's precision as a NumPy type. None stands for JAX's default."""
    if dtype is None:
        return get_default_dtype()
    chosen = _find_float_type(dtype)
    if chosen is None:
        raise ValueError(f"dtype is {inputs.abridge(dtype)}; give float32 or float64")
    if chosen.itemsize > get_default_dtype().itemsize and traced:
        raise ValueError(
            "dtype is float64, which jit, vmap and grad would round while x64 is off; "
            "call jax.config.update('jax_enable_x64', True) first"
        )
    return chosen


def find_widest_dtype() -> np.dtype:
    """Return float64, unless a caller's `jit`, `vmap` or `grad` would round it."""
    return get_default_dtype() if is_call_traced() else FLOAT64


def _find_float_type(dtype: Any) -> np.dtype | None:
    """Return float32 or float64, or None if `dtype` is anything else."""
    try:
        chosen = np.dtype(dtype)
    except (TypeError, ValueError):
        return None
    return np.dtype(chosen.type) if chosen in (np.float32, np.float64) else None


def list_save_times(save_at: Any, start: int, steps: int) -> np.ndarray:
    """Return sorted times that end with `steps`. The default is 1, 2, 5, 10, 20, 50 and so on."""
    if save_at is None:
        round_times = (m * 10**k for k in range(len(str(steps))) for m in (1, 2, 5))
        times = [t for t in round_times if start <= t < steps]
    else:
        listed = np.ravel(save_at).tolist() if hasattr(save_at, "shape") else save_at
        if isinstance(listed, str) or not np.iterable(listed):
            listed = [listed]
        times = [inputs.as_whole_number("a time in save_at", t, start, steps) for t in listed]
    # Only the theory goes beyond the 32 bits in which the engine counts.
    return np.array(sorted({*times, steps}), np.uint32 if steps <= inputs.MAX_STEPS else np.int64)


class Placement(NamedTuple):
    """Where and how a run executes. None of it changes the random bits."""

    devices: tuple[Any, ...]
    threads: int  # for each device
    accelerated: bool  # whether loops and tiles are shaped for an accelerator
    backend: str | None  # the one that the user asked for

    @classmethod
    def from_options(
        cls, devices: Any = None, threads: Any = None, tuned_for: Any = None, backend: Any = None
    ) -> "Placement":
        """Check the user's options, and fill in the defaults."""
        devices = _list_devices(devices)
        on_cpu = devices[0].platform == "cpu"
        if tuned_for not in (None, "cpu", "accelerator"):
            raise ValueError(f"tuned_for is {inputs.abridge(tuned_for)}; give cpu or accelerator")
        if backend not in (None, "kernel", "scan"):
            raise ValueError(f"backend is {inputs.abridge(backend)}; give kernel or scan")
        accelerated = tuned_for == "accelerator" if tuned_for else not on_cpu
        if threads is None:
            threads = count_cores() if on_cpu and len(devices) == 1 and not accelerated else 1
        threads = inputs.as_whole_number("threads", threads, 1, _MAX_THREADS)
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
    """Return the device on which JAX puts an array that is given none."""
    return _list_devices(None)[0]


def _list_devices(devices: Any) -> tuple[Any, ...]:
    if devices is None:
        devices = jax.config.jax_default_device
    if devices is None or isinstance(devices, str):
        return tuple(jax.local_devices(backend=devices))
    chosen = tuple(devices) if isinstance(devices, list | tuple) else (devices,)
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise ValueError(f"devices is {inputs.abridge(devices)}; give some of jax.local_devices()")
    return tuple(dict.fromkeys(chosen))
