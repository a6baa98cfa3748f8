"""Compile a kernel's text, and have XLA launch it.

For an NVIDIA card, the run-time compiler NVRTC makes PTX, the card's portable assembly. For a CPU,
the host's C++ compiler makes a library, so that the same text can be tested with no card.
"""

import ctypes
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from .program import Program
from .values import Unsupported

# From a program and the shapes of its results to the function that launches it.
Launcher = Callable[[Program, Sequence[jax.ShapeDtypeStruct]], Callable]

# XLA's own name, not a promise of JAX's. `jax.export` must be told to allow it.
TARGET = "__gpu$xla.gpu.ptx"

# PTX for one of these runs on that card and on later ones. With each, the version that it needs.
_ARCHITECTURES = {60: 8.0, 70: 8.0, 75: 8.0, 80: 8.0, 90: 8.0, 100: 8.7, 120: 8.7}
_WITHOUT_A_CARD = 75  # the oldest that CUDA 13 takes

# A second entry in each kernel's PTX. Launching it makes the driver load the whole text.
_PROBE = "\n.visible .entry probe(.param .u64 unused) { ret; }\n"

_HANDLER = (files(__package__) / "handler.h").read_text()
# With no fused multiply-adds, the results do not depend on the host's processor.
_HOST_FLAGS = (
    "-std=c++17",
    "-O1",
    "-w",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-shared",
    "-fPIC",
)
_compiling = threading.Lock()  # XLA refuses a second handler of one name.


# On a card


def prepare_on_card(program: Program, results: Sequence[jax.ShapeDtypeStruct]) -> Callable:
    """Return the function that launches the program, or raise `Unsupported` if a card cannot."""
    ptx = make_portable_ptx(program.source.text, _choose_architecture()) + _PROBE
    # XLA gives the PTX to the driver only at the first launch, when it is too late to fall back.
    cards = _list_local_cards()
    if cards:
        _check_driver_loads(ptx, cards[0])
    return _bind_entry(ptx, "run", results, program.groups, program.group_size)


def _bind_entry(
    ptx: str, name: str, results: Sequence[jax.ShapeDtypeStruct], groups: int, threads: int
) -> Callable:
    """Return the function that launches one entry of the PTX, in `groups` groups of `threads`."""
    sizes = {"grid_x": groups, "block_x": threads}
    sizes |= {"grid_y": 1, "grid_z": 1, "block_y": 1, "block_z": 1, "shared_mem_bytes": 0}
    return partial(
        jax.ffi.ffi_call(TARGET, results),
        name=name,
        kernel_type="ptx",
        kernel_data=ptx,
        **{key: np.int32(size) for key, size in sizes.items()},
    )


@lru_cache(maxsize=64)
def _check_driver_loads(ptx: str, card: Any) -> None:
    """Raise `Unsupported` if the card's driver refuses the PTX."""

    def launch_probe() -> None:
        probe = _bind_entry(ptx, "probe", [jax.ShapeDtypeStruct((1,), np.int32)], 1, 1)
        with jax.default_device(card):
            jax.block_until_ready(jax.jit(probe)())

    try:
        # A new thread is outside the caller's trace and mesh.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(launch_probe).result()
    except jax.errors.JaxRuntimeError as error:
        first_line = str(error).strip().partition("\n")[0]
        raise Unsupported(f"the card's driver refused it ({first_line})") from error


def make_portable_ptx(text: str, architecture: int) -> str:
    """Return PTX that every driver for this architecture takes, from CUDA 12 on.

    A driver refuses PTX that declares a later version than its own, and pip installs the latest
    NVRTC whatever the driver. A kernel uses nothing recent, so it declares only the version that
    its architecture needs. The driver checks that this is true.
    """
    ptx = compile_cuda(text, f"sm_{architecture}", "ptx").decode()
    version = f".version {_ARCHITECTURES[architecture]}"
    return re.sub(r"^\.version \d+\.\d+", version, ptx, count=1, flags=re.MULTILINE)


@lru_cache(maxsize=64)
def compile_cuda(text: str, architecture: str, kind: Literal["ptx", "cubin"]) -> bytes:
    """Compile a kernel. No card is needed.

    Args:
        text: The kernel, as `list_sources` gives it.
        architecture: Such as "sm_90".
        kind: "ptx" for the portable assembly, or "cubin" for the machine code.

    Raises:
        Unsupported: NVRTC is missing, or it failed.
    """
    try:
        from cuda.bindings import nvrtc

        _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    except (ImportError, RuntimeError) as error:
        raise Unsupported(f"NVRTC is missing, which sgd-vce[cuda] installs ({error})") from error

    def fetch(what: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
        buffer = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    # A virtual architecture spares the assembler, whose work the driver would do again.
    target = architecture.replace("sm_", "compute_") if kind == "ptx" else architecture
    options = [f"--gpu-architecture={target}".encode(), b"--std=c++17", b"-w"]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise Unsupported(f"NVRTC failed with {status.name}: {log[:1000]}")
        return fetch("PTX").rstrip(b"\0") if kind == "ptx" else fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _list_local_cards() -> list[Any]:
    """Return this machine's NVIDIA cards. There may be none, if a program is only compiled."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def _choose_architecture() -> int:
    """Return the latest architecture that all this machine's cards run."""
    oldest = min(
        (round(10 * float(card.compute_capability)) for card in _list_local_cards()), default=0
    )
    return max((x for x in _ARCHITECTURES if x <= oldest), default=_WITHOUT_A_CARD)


# On the host


def prepare_on_host(program: Program, results: Sequence[jax.ShapeDtypeStruct]) -> Callable:
    """Return the function that runs the program's threads in turn on the CPU."""
    with _compiling:
        return jax.ffi.ffi_call(_build_on_host(program.source.text), results)


@cache
def _build_on_host(text: str) -> str:
    """Compile the kernel for the host, register it with XLA, and return its name."""
    whole = text + _HANDLER
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    with tempfile.TemporaryDirectory() as folder:  # Only this user can write there.
        library = str(Path(folder, "kernel.so"))
        command = [
            *compiler,
            *_HOST_FLAGS,
            "-I",
            jax.ffi.include_dir(),
            "-xc++",
            "-",
            "-o",
            library,
        ]
        try:
            subprocess.run(command, input=whole, capture_output=True, text=True, check=True)
            handler = ctypes.CDLL(library).handler
        except subprocess.CalledProcessError as error:
            raise Unsupported(f"the C++ compiler failed: {error.stderr[:1000]}") from error
        except OSError as error:
            raise Unsupported(f"the kernel could not be built on this host: {error}") from error
    # JAX's disk cache sees only the name, so that must tell kernels apart.
    name = f"sgd_vce_kernel_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name
