"""H100s that a program can be compiled for, on a machine that has none. Nothing runs on them."""

import re
import subprocess
import tempfile
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from sgd_vce.codegen import compilers

_NAME = '"NVIDIA H100 80GB HBM3"'
_CARD = {
    "name": _NAME,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


class Launch(NamedTuple):
    """A kernel's launch, as XLA has compiled it.

    Attributes:
        ptx: What the driver is given.
        threads: On one card, with those that fill up the last block.
        buffers: How many operands and results XLA passes.
        layouts: The order in memory of each one's axes, the fastest first.
        aliased: Whether a result shares an operand's memory.
    """

    ptx: str
    threads: int
    buffers: int
    layouts: list[list[int]]
    aliased: bool


def has_plugin() -> bool:
    """Whether XLA's GPU compiler is installed."""
    if find_spec("jax_plugins") is None:
        return False
    return any(find_spec(f"jax_plugins.xla_cuda{version}") for version in (12, 13))


def h100s(count: int) -> tuple[jax.Device, ...]:
    """The cards of one machine, as devices that `jax.jit` can lower for."""
    jax.devices()  # JAX finds its plugins on first use.
    card = " ".join(f"{field}: {value}" for field, value in _CARD.items())
    target = (
        f'platform_name: "CUDA" device_description_str: {_NAME} '
        f"dnn_version_info {{ major: 9 minor: 12 }} gpu_device_info {{ {card} }}"
    )
    # With no platform named, JAX would look for a TPU.
    machine = topologies.get_topology_desc(
        platform="cuda", topology=f"1x1x{count}", target_config=target
    )
    return tuple(machine.devices)


def compile_for_h100(jitted: Any, *arguments: Any, cards: int = 1) -> jax.stages.Compiled:
    """The program for arguments of these shapes. Several cards split each one's first axis."""
    mesh = jax.sharding.Mesh(h100s(cards), "cards")
    sharding = jax.NamedSharding(mesh, jax.P("cards") if cards > 1 else jax.P())

    def describe(argument: Any) -> jax.ShapeDtypeStruct:
        aval = argument if isinstance(argument, jax.core.ShapedArray) else jax.typeof(argument)
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )

    # The engine asks the machine's own cards for their architecture.
    with mock.patch.object(compilers, "_choose_architecture", lambda: 90):
        return jitted.lower(*jax.tree.map(describe, arguments)).compile()


def find_launches(hlo: str) -> list[Launch]:
    """The launches of our kernels in a compiled program's text."""
    target = f'custom_call_target="{compilers.TARGET}"'
    return [_read_launch(line) for line in hlo.splitlines() if target in line]


def _read_launch(line: str) -> Launch:
    instruction, _, settings = line.partition("backend_config")
    results, operands = re.search(r"= (.*?) custom-call\((.*?)\), custom_call", line).groups()
    blocks = int(re.search(r"grid_x = (\d+)", settings)[1])
    block = int(re.search(r"block_x = (\d+)", settings)[1])
    layouts = re.findall(r"\]\{([\d,]+)", instruction)
    escaped = re.search(r'kernel_data = "(.*?)", kernel_type', settings)[1]
    return Launch(
        ptx=re.sub(r"\\([0-9A-F]{2}|\\)", _unescape, escaped),
        threads=blocks * block,
        buffers=operands.count("%") + results.count("["),
        layouts=[[int(axis) for axis in layout.split(",")] for layout in layouts],
        aliased="output_to_operand_aliasing" in instruction,
    )


def _unescape(escape: re.Match[str]) -> str:
    """The character for one of MLIR's escapes: two hexadecimal digits, or a backslash."""
    return "\\" if escape[1] == "\\" else chr(int(escape[1], 16))


def assemble(ptx: str) -> str:
    """The assembler's report on the PTX, which it takes as a driver would. Raises if it refuses."""
    ptxas = _find_ptxas()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        command = [ptxas, "--verbose", "-arch=sm_90", source, "-o", source.with_suffix(".cubin")]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"ptxas refused the kernel: {done.stderr}")
    return done.stderr


@cache
def _find_ptxas() -> Path:
    """The assembler's path. Its wheel has one name for CUDA 12, and another for CUDA 13."""
    packages = (package for package in distributions() if "nvcc" in package.name)
    files = [file for package in packages for file in package.files if file.name == "ptxas"]
    if not files:
        raise RuntimeError("ptxas is missing; install nvidia-cuda-nvcc")
    return Path(files[0].locate())
