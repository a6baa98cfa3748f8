"""Arrays as bytes, for the disk and for other processes. Nothing is pickled."""

import re
from io import BytesIO
from typing import Any

import jax
import numpy as np

from ...core.arrays import PyTree

_OF_A_STATISTIC = re.compile(r"(?<=\.moments)\[(\d+)\]|(?<=\.online_stats)\[(\d+)\]")


def pack(**arrays: Any) -> bytes:
    buffer = BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def unpack(packed: bytes) -> dict[str, np.ndarray]:
    with np.load(BytesIO(packed)) as arrays:
        return dict(arrays)


def by_name(tree: PyTree, statistics: tuple) -> dict[str, Any]:
    """The leaves of `Paths` or a `Log`, under names such as ".iterate.deviation.value"."""

    def statistic(match: re.Match) -> str:
        return f".{type(statistics[int(match[1] or match[2])]).__name__}"

    return {
        _OF_A_STATISTIC.sub(statistic, jax.tree_util.keystr(path), count=1): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def as_tree(arrays: dict[str, Any], like: PyTree, statistics: tuple) -> PyTree:
    structure: Any = jax.tree.structure(like)
    return structure.unflatten([arrays[name] for name in by_name(like, statistics)])
