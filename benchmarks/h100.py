"""H100s that a program can be compiled for, on a machine that has none. Nothing runs on them."""

import jax
from jax.experimental import topologies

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


def h100s(count: int) -> tuple[jax.Device, ...]:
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
