"""Compiles a kernel's text with NVRTC, and has XLA launch it on an NVIDIA card."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Literal

import jax
import numpy as np

from .limits import Unsupported
from .program import Program

# XLA's own name, not a promise of JAX's. `jax.export` must be told to allow it.
TARGET = "__gpu$xla.gpu.ptx"

# PTX for one of these runs on that card and on later ones. With each, the version that it needs.
_ARCHITECTURES = {60: 8.0, 70: 8.0, 75: 8.0, 80: 8.0, 90: 8.0, 100: 8.7, 120: 8.7}
_WITHOUT_A_CARD = 75  # the oldest that CUDA 13 takes


def launcher(program: Program, results: Sequence[jax.ShapeDtypeStruct]) -> Callable[..., Any]:
    ptx = portable_ptx(program.source.text, _architecture())
    sizes = {"grid_x": -(-program.threads // program.block), "block_x": program.block}
    sizes |= {"grid_y": 1, "grid_z": 1, "block_y": 1, "block_z": 1, "shared_mem_bytes": 0}
    return partial(
        jax.ffi.ffi_call(TARGET, results),
        name="run",
        kernel_type="ptx",
        kernel_data=ptx,
        **{name: np.int32(size) for name, size in sizes.items()},
    )


def portable_ptx(text: str, architecture: int) -> str:
    """PTX that every driver of NVRTC's major version takes.

    A driver refuses PTX that declares a later version than its own, and pip installs the latest
    NVRTC whatever the driver. A kernel uses nothing recent, so it declares the first version of
    its CUDA: 8.0 for CUDA 12, and 9.0 for CUDA 13. The driver checks that this is true.
    """
    ptx = compile_cuda(text, f"sm_{architecture}", "ptx").decode()

    def earliest(declared: re.Match[str]) -> str:
        return f".version {max(float(declared[1]), _ARCHITECTURES[architecture])}"

    return re.sub(r"^\.version (\d+)\.\d+", earliest, ptx, count=1, flags=re.MULTILINE)


@lru_cache(maxsize=64)
def compile_cuda(text: str, architecture: str, kind: Literal["ptx", "cubin"]) -> bytes:
    """Compile a kernel. No card is needed.

    Args:
        text: The kernel, as `sources_of` gives it.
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

    def fetched(what: str) -> bytes:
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
            log = fetched("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise Unsupported(f"NVRTC failed with {status.name}: {log[:1000]}")
        return fetched("PTX").rstrip(b"\0") if kind == "ptx" else fetched("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _architecture() -> int:
    """The latest that all this machine's cards run."""
    try:
        cards = jax.local_devices(backend="cuda")
    except RuntimeError:
        return _WITHOUT_A_CARD
    oldest = min(round(10 * float(card.compute_capability)) for card in cards)
    return max((x for x in _ARCHITECTURES if x <= oldest), default=_WITHOUT_A_CARD)
