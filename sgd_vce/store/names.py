"""The names under which a block stores its arrays. They are part of the format, and never change.

A name is the way from `Paths` or a `Log` to the array, such as ".iterate.deviation.value". The
package's own steps on that way come from the tables here, so a class or a field may be renamed
freely. The steps inside a user's state are the user's own.
"""

from collections.abc import Iterator
from functools import lru_cache
from io import BytesIO
from typing import Any

import jax
import numpy as np

from ..core.arrays import PyTree
from ..core.sums import Sum
from ..engine.oracles.oracle import OracleState
from ..engine.records import Log, Record
from ..engine.state import Iterate, Paths
from ..statistics.baselines import BatchMeans, PartialSums, RandomScaling
from ..statistics.errors import Errors
from ..statistics.intervals.corrected import Anchor, Anchored
from ..statistics.intervals.coverage import Coverage
from ..statistics.intervals.iterates import _Scaling
from ..statistics.intervals.plug_in import Tally
from ..statistics.moments import Moments
from ..statistics.statistic import Statistic
from ..sweeps.custom import Named

Arrays = dict[str, np.ndarray]

INDEX = ".index"  # the one array of `Paths` with no axis of cells
TRAJECTORIES = ".trajectories"

# The stored name of each field, in the order of the fields.
_FIELDS: dict[type, tuple[str, ...]] = {
    Log: ("record", "trajectories"),
    Record: ("moments", "diverged"),
    Moments: ("mean", "scale", "square", "joint"),
    Paths: ("index", "iterate", "deviation_sum", "error_sum", "diverged", "peak"),
    Iterate: ("deviation", "oracle", "method", "online_stats"),
    OracleState: ("error", "b", "chain"),
    Sum: ("value", "lost"),
    _Scaling: ("closed", "open", "origin"),
    Tally: ("closed", "open", "spread"),
    Anchored: ("tally", "anchor", "iterate", "batch"),
    Anchor: ("deviation", "z", "reach", "last_move", "last_noise"),
    RandomScaling: ("n", "mean", "squares", "tilt"),
    PartialSums: ("last", "squares", "tilt"),
    BatchMeans: ("size", "filled", "batch", "batches", "mean", "squares"),
}
_STATISTICS: dict[type, str] = {Errors: "Errors", Coverage: "Coverage", Named: "Named"}
_ONE_FOR_EACH_STATISTIC = ".record.moments", ".iterate.online_stats"


def name_arrays(tree: Paths | Log | None, statistics: tuple[Statistic, ...]) -> dict[str, Any]:
    """The tree's leaves, by their stored names."""
    leaves, structure = jax.tree.flatten(tree)
    names = _list_names(structure, tuple(map(type, statistics)))
    return dict(zip(names, leaves, strict=True))


def build_tree(arrays: Arrays, like: Paths | Log, statistics: tuple[Statistic, ...]) -> Any:
    """A tree with the structure of `like`, whose leaves are the arrays with their names."""
    leaves = [arrays[name] for name in name_arrays(like, statistics)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def pack(arrays: dict[str, Any]) -> bytes:
    """The arrays as bytes, for the disk or for another process. Nothing is pickled."""
    buffer = BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def unpack(packed: bytes) -> Arrays:
    with np.load(BytesIO(packed)) as arrays:
        return dict(arrays)


@lru_cache(maxsize=64)
def _list_names(structure: Any, statistics: tuple[type, ...]) -> tuple[str, ...]:
    tree = structure.unflatten(range(structure.num_leaves))
    labels = tuple(_STATISTICS.get(kind, kind.__name__) for kind in statistics)
    return tuple(_walk("", tree, labels))


def _walk(name: str, node: PyTree, statistics: tuple[str, ...]) -> Iterator[str]:
    """The name of each leaf under the node. The leaves are integers."""
    if isinstance(node, int):
        yield name
        return
    fields = statistics if name in _ONE_FOR_EACH_STATISTIC else _FIELDS.get(type(node))
    if fields is not None:
        children = [(f".{field}", child) for field, child in zip(fields, node, strict=True)]
    elif node is None:
        children = []
    else:
        keyed = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        children = [(jax.tree_util.keystr(key), child) for key, child in keyed]
    for step, child in children:
        yield from _walk(name + step, child, statistics)
