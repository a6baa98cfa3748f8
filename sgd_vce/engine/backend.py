"""Which back end takes a run, and why."""

from typing import NamedTuple

import jax
import numpy as np

from ..codegen.launch import Unsupported
from ..core import inputs
from ..core.arrays import precision
from ..core.cache import cached_by_structure
from .kernel import Kernel
from .options import Placement
from .plan import one_path
from .scan import Scan
from .state import Backend, Dynamics


class Choice(NamedTuple):
    backend: Backend
    reason: str


def choose(dynamics: Dynamics, room: int, placement: Placement) -> Choice:
    """The kernel wherever it can run, unless the user has chosen. It compiles nothing."""
    device, forced = placement.devices[0], placement.backend
    on_card = "cuda" in device.client.platform_version.lower()
    if forced == "scan":
        return Choice(Scan(placement.accelerated), "backend is 'scan'")
    if not (forced or placement.accelerated):
        return Choice(Scan(False), "the loop is tuned for a CPU")
    if not (on_card or placement.on_cpu):
        return without_kernel(placement, f"the device is a {device.device_kind}, with no CUDA")
    if obstacle := _obstacle(dynamics, room=room):
        return without_kernel(placement, obstacle)
    where = "the device is an NVIDIA card" if on_card else "it is compiled for the CPU, as a test"
    return Choice(Kernel(), where)


def without_kernel(placement: Placement, reason: str) -> Choice:
    if placement.backend == "kernel":
        raise ValueError(f"backend is 'kernel', but {reason}; leave it out to use the scan")
    return Choice(Scan(placement.accelerated), reason)


@cached_by_structure
def _obstacle(dynamics: Dynamics, *, room: int) -> str | None:
    try:
        with precision(dynamics.dtype):
            path, t = one_path(dynamics, room), np.uint32(1)
            stops = np.full(Kernel.most_stops, t)
            jax.eval_shape(Kernel().advance, dynamics, path, t, stops, t)
    except Unsupported as error:
        return str(error)
    except Exception as error:  # If the fault is the user's, the scan will meet it too.
        return f"the kernel could not be written ({inputs.brief(error)})"
    return None
