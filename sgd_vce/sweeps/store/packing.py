"""Arrays as bytes, for the disk and for other processes. Nothing is pickled."""

from io import BytesIO
from typing import Any

import jax
import numpy as np

from ...core.arrays import PyTree


def pack(**arrays: Any) -> bytes:
    buffer = BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def unpack(packed: bytes) -> dict[str, np.ndarray]:
    with np.load(BytesIO(packed)) as arrays:
        return dict(arrays)


def flattened(name: str, tree: PyTree) -> dict[str, np.ndarray]:
    return {f"{name}{k}": leaf for k, leaf in enumerate(jax.tree.leaves(tree))}


def unflattened(name: str, arrays: dict[str, np.ndarray], like: PyTree) -> PyTree:
    structure: Any = jax.tree.structure(like)
    return structure.unflatten([arrays[f"{name}{k}"] for k in range(structure.num_leaves)])
