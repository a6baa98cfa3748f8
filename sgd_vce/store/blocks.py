"""The stored work. A block holds some cells' records for one range of paths, up to one time.

The names of a block's arrays are part of the format, and never change. A name is the way from
`Paths` or a `Log` to the array, such as ".iterate.deviation.value". The package's own steps on that
way come from the tables here, so a class or a field may be renamed freely. The steps inside a
user's state are the user's own.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from hashlib import sha256
from io import BytesIO
from typing import Any

import jax
import numpy as np

from ..core.arrays import PyTree
from ..core.sums import Sum
from ..engine.oracles import OracleState
from ..engine.plan import Layout
from ..engine.results import Log, Record
from ..engine.state import Iterate, Paths
from ..statistics.baselines import BatchMeans, PartialSums, RandomScaling
from ..statistics.copies import Copy
from ..statistics.from_iterates import ScalingSums
from ..statistics.intervals import Coverage
from ..statistics.moments import Moments
from ..statistics.plug_in import Anchor, Anchored
from ..statistics.statistic import Errors, Statistic
from ..statistics.tally import Tally
from ..sweeps.spec import Named
from .description import digest
from .folder import Folder, warn_of_damage

Arrays = dict[str, np.ndarray]
# The shapes of the tiles that a folder's sweeps have compiled, by the name of the cells' structure.
# They are hints in spec.json, which let an extension use the same programs, and decide no result.
Layouts = dict[str, Layout]

INDEX = ".index"  # the one array of `Paths` with no axis of cells
TRAJECTORIES = ".trajectories"
_CHECKSUM_BYTES = 32

# The stored name of each field, in the order of the fields.
_FIELDS: dict[type, tuple[str, ...]] = {
    Log: ("record", "trajectories"),
    Record: ("moments", "diverged"),
    Moments: ("mean", "scale", "square", "joint"),
    Paths: ("index", "iterate", "deviation_sum", "error_sum", "diverged", "peak"),
    Iterate: ("deviation", "oracle", "method", "online_stats"),
    OracleState: ("error", "b", "chain"),
    Sum: ("value", "lost"),
    ScalingSums: ("closed", "open", "origin"),
    Tally: ("closed", "open", "spread"),
    Anchored: ("tally", "anchor", "iterate", "batch"),
    Anchor: ("deviation", "z", "reach", "last_move", "last_noise"),
    Copy: ("iterate", "total", "averaged"),
    RandomScaling: ("n", "mean", "squares", "tilt"),
    PartialSums: ("last", "squares", "tilt"),
    BatchMeans: ("size", "filled", "batch", "batches", "mean", "squares"),
}
_STATISTICS: dict[type, str] = {Errors: "Errors", Coverage: "Coverage", Named: "Named"}
_ONE_FOR_EACH_STATISTIC = ".record.moments", ".iterate.online_stats"


class Block:
    """What a block's file says of itself in its first line. Each array has a row for each key.

    Attributes:
        keys: of its cells.
        paths: their indices.
        t: how far they have run.
        times: the save times that it has records of.
        state_bytes: the size of the paths' states at t, or 0 if it lacks them.
        room: how many steps those states have room for.
        deviations: for how many of its paths, from the first on, it has θ − θ* at those times.
        effort: an `Effort`, as text.
    """

    def __init__(self, **header: Any) -> None:
        self.header = header
        self.keys = header["keys"]
        # A block of the theory has only keys.
        self.paths = range(*header.get("paths", [0]))
        self.t = header.get("t", 0)
        self.times = tuple(header.get("times", ()))
        self.state_bytes = header.get("state_bytes", 0)
        self.room = header.get("room", 0)
        # Format 2 kept all of them or none.
        self.deviations = header.get("deviations", len(self.paths) if header.get("paired") else 0)
        self.effort = header.get("effort")

    @property
    def progress(self) -> tuple:
        """What two blocks of the same paths must share to go on in one batch."""
        return self.t, self.times, self.room

    @cached_property
    def rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.keys)}

    def can_serve(self, times: Iterable[int]) -> bool:
        """Whether it has each of these records, or can run on to it."""
        return all(t in self.times if t <= self.t else self.state_bytes for t in times)

    def replaces(self, other: "Block") -> bool:
        """Whether it has all that the other has, and more steps, paths or records."""
        has_all = self.paths == other.paths and set(self.times) >= set(other.times)
        ours, theirs = ((x.t, x.deviations, len(x.times)) for x in (self, other))
        has_more = ours > theirs
        return has_all and has_more and self.deviations >= other.deviations


class Blocks:
    """The blocks of a folder, by key.

    A file's name is a digest of its first line and the folder's identity, and its last 32 bytes
    are the SHA-256 of the rest. So no other folder's block can pass for one of these.
    """

    def __init__(self, folder: Folder, identity: str, write: Callable) -> None:
        self.folder, self.identity, self.write = folder, identity, write
        self.by_key: defaultdict[str, list[Block]] = defaultdict(list)
        self.state_bytes = 0
        self._readers: dict[Block, Callable[[], Arrays]] = {}  # of the adopted blocks
        self._last: dict[Block, Arrays] = {}  # Several batches in a row may need one block.
        for line in self._read_first_lines():
            self._add(Block(**json.loads(line)))

    def adopt(self, block: Block, reader: Callable[[], Arrays]) -> None:
        """Use a block of an earlier format. Its file stays as it is."""
        self._readers[block] = reader
        self._add(block)

    def load(self, block: Block) -> Arrays | None:
        """Return the block's arrays, or None if it is damaged. It is then forgotten."""
        if block not in self._last and block in self.by_key[block.keys[0]]:
            arrays = self._readers[block]() if block in self._readers else self._read(block)
            if arrays is None:
                self._drop(block)
            else:
                self._last = {block: arrays}
        return self._last.get(block)

    def save(self, block: Block, arrays: Arrays) -> None:
        """Write a block, and only then delete those that it makes needless."""
        line = _encode_header(block)
        content = line + pack(arrays)
        self.write(self._name_file(line), content + sha256(content).digest())
        self._add(block)
        for old in self._find_needless(block):
            self._drop(old)

    def measure_other_states(self, block: Block) -> int:
        """Return the bytes of states that the other blocks would keep, once this one was saved."""
        return self.state_bytes - sum(old.state_bytes for old in self._find_needless(block))

    def _find_needless(self, new: Block) -> list[Block]:
        """Return the blocks that the new one replaces, with the help of others for other keys."""

        def is_replaced(old: Block, key: str) -> bool:
            return key in new.rows or any(other.replaces(old) for other in self.by_key[key])

        related = dict.fromkeys(old for key in new.keys for old in self.by_key[key])
        return [x for x in related if new.replaces(x) and all(is_replaced(x, k) for k in x.keys)]

    def _add(self, block: Block) -> None:
        self.state_bytes += block.state_bytes
        for key in block.rows:
            self.by_key[key].append(block)

    def _drop(self, block: Block) -> None:
        self.state_bytes -= block.state_bytes
        for key in block.rows:
            self.by_key[key].remove(block)
        if block not in self._readers:
            self.folder.remove(self._name_file(_encode_header(block)))

    def _name_file(self, line: bytes) -> str:
        return f"blocks/{digest(self.identity.encode() + line)}.block"

    def _read_first_lines(self) -> list[bytes]:
        lines = []
        for name in self.folder.list_names("blocks/*.block"):
            line = self.folder.read_first_line(name)
            if self._name_file(line) == name:
                lines.append(line)
            else:
                warn_of_damage(self.folder.path / name)
                self.folder.remove(name)
        return lines

    def _read(self, block: Block) -> Arrays | None:
        line = _encode_header(block)
        name = self._name_file(line)
        content = self.folder.read(name) or b""
        if sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]:
            return unpack(content[len(line) : -_CHECKSUM_BYTES])
        warn_of_damage(self.folder.path / name)
        return None


def _encode_header(block: Block) -> bytes:
    return json.dumps(block.header).encode() + b"\n"


# Arrays and their names


def name_arrays(tree: Paths | Log | None, statistics: tuple[Statistic, ...]) -> dict[str, Any]:
    """Return the tree's leaves, by their stored names."""
    leaves, structure = jax.tree.flatten(tree)
    names = _list_names(structure, tuple(map(type, statistics)))
    return dict(zip(names, leaves, strict=True))


def build_tree(arrays: Arrays, like: Paths | Log, statistics: tuple[Statistic, ...]) -> Any:
    """Return a tree with the structure of `like`, whose leaves are the arrays with their names."""
    leaves = [arrays[name] for name in name_arrays(like, statistics)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def pack(arrays: dict[str, Any]) -> bytes:
    """Return the arrays as bytes, for the disk or for another process. Nothing is pickled."""
    buffer = BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def as_plain_arrays(arrays: Arrays) -> Arrays:
    """Return the arrays with text in place of Python's objects, which would need pickling."""
    return {name: x.astype(str) if x.dtype == object else x for name, x in arrays.items()}


def unpack(packed: bytes) -> Arrays:
    with np.load(BytesIO(packed)) as arrays:
        return dict(arrays)


@lru_cache(maxsize=64)
def _list_names(structure: Any, statistics: tuple[type, ...]) -> tuple[str, ...]:
    tree = structure.unflatten(range(structure.num_leaves))
    labels = tuple(_STATISTICS.get(kind, kind.__name__) for kind in statistics)
    return tuple(_walk("", tree, labels))


def _walk(name: str, node: PyTree, statistics: tuple[str, ...]) -> Iterator[str]:
    """Yield the name of each leaf under the node. The leaves are integers."""
    if isinstance(node, int):
        yield name
        return
    fields = statistics if name in _ONE_FOR_EACH_STATISTIC else _FIELDS.get(type(node))
    if fields is not None:
        children = [(f".{field}", child) for field, child in zip(fields, node, strict=True)]
    elif node is None:
        children = []
    else:  # One level of a user's pytree, or of a list or a dict.
        keyed = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        children = [(jax.tree_util.keystr(key), child) for key, child in keyed]
    for step, child in children:
        yield from _walk(name + step, child, statistics)


# Layouts


def name_structure(tree: PyTree, *settings: object) -> str:
    """Return a name for a tree's structure and some settings, which is the same in any process."""
    leaves = jax.tree.leaves_with_path(tree)
    shapes = [(jax.tree_util.keystr(path), x.shape, x.dtype.name) for path, x in leaves]
    return digest(repr((shapes, settings)).encode())


def read_layouts(listed: dict[str, Any]) -> Layouts:
    """Return the layouts that spec.json lists."""
    return {name: Layout(paths, cells, tuple(x)) for name, (paths, cells, x) in listed.items()}
