"""The stored work. A block holds some cells' records for one range of paths, up to one time."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from hashlib import sha256
from typing import Any

from .description import digest
from .folder import Folder, warn_of_damage
from .names import Arrays, pack, unpack

_CHECKSUM_BYTES = 32


class Block:
    """What a block's file says of itself in its first line. Each array has a row for each key.

    Attributes:
        keys: of its cells.
        paths: their indices.
        t: how far they have run.
        times: the save times that it has records of.
        state_bytes: the size of the paths' states at t, or 0 if it lacks them.
        room: how many steps those states have room for.
        paired: whether it has each path's errors for a baseline.
        effort: an `Effort`, as text.
    """

    def __init__(self, **header: Any) -> None:
        self.header, self.keys = header, header["keys"]
        self.paths, self.t = range(*header.get("paths", [0])), header.get("t", 0)
        self.times, self.effort = tuple(header.get("times", ())), header.get("effort")
        self.state_bytes, self.room = header.get("state_bytes", 0), header.get("room", 0)
        self.paired = header.get("paired", False)

    @cached_property
    def rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.keys)}

    def serves(self, times: Iterable[int]) -> bool:
        """Whether it has each of these records, or can run on to it."""
        return all(t in self.times if t <= self.t else self.state_bytes for t in times)

    def replaces(self, other: "Block") -> bool:
        whole = self.paths == other.paths and set(self.times) >= set(other.times)
        more = (self.t, self.paired) > (other.t, other.paired) and self.paired >= other.paired
        return whole and more


class Blocks:
    """The blocks of a folder, by key.

    A file's name is a digest of its first line and the folder's identity, and its last 32 bytes
    are the SHA-256 of the rest. So no other folder's block can pass for one of these.
    """

    def __init__(self, folder: Folder, identity: str, write: Callable) -> None:
        self.folder, self.identity, self.write = folder, identity, write
        self.of: defaultdict[str, list[Block]] = defaultdict(list)
        self.state_bytes = 0
        self._readers: dict[Block, Callable[[], Arrays]] = {}
        self._last: dict[Block, Arrays] = {}
        for line in self._read_first_lines():
            self._add(Block(**json.loads(line)))

    def adopt(self, block: Block, reader: Callable[[], Arrays]) -> None:
        """Use a block of an earlier format. Its file stays as it is."""
        self._readers[block] = reader
        self._add(block)

    def load(self, block: Block) -> Arrays | None:
        """None if the block is damaged. It is then forgotten."""
        if block not in self._last and block in self.of[block.keys[0]]:
            if block in self._readers:
                self._last = {block: self._readers[block]()}
            elif packed := self._read(block):
                self._last = {block: unpack(packed)}
            else:
                self._drop(block)
        return self._last.get(block)

    def save(self, block: Block, arrays: Arrays) -> None:
        """Only once it is on the disk do the blocks that it makes needless go."""
        line = _line(block)
        content = line + pack(arrays)
        self.write(self._name(line), content + sha256(content).digest())
        self._add(block)
        for old in self._needless(block):
            self._drop(old)

    def state_bytes_beside(self, block: Block) -> int:
        """What the other blocks would keep of their paths' states, once this one was saved."""
        return self.state_bytes - sum(old.state_bytes for old in self._needless(block))

    def _needless(self, new: Block) -> list[Block]:
        def is_replaced(old: Block, key: str) -> bool:
            return key in new.rows or any(other.replaces(old) for other in self.of[key])

        related = dict.fromkeys(old for key in new.keys for old in self.of[key])
        return [x for x in related if new.replaces(x) and all(is_replaced(x, k) for k in x.keys)]

    def _add(self, block: Block) -> None:
        self.state_bytes += block.state_bytes
        for key in block.rows:
            self.of[key].append(block)

    def _drop(self, block: Block) -> None:
        self.state_bytes -= block.state_bytes
        for key in block.rows:
            self.of[key].remove(block)
        if block not in self._readers:
            self.folder.remove(self._name(_line(block)))

    def _name(self, line: bytes) -> str:
        return f"blocks/{digest(self.identity.encode() + line)}.block"

    def _read_first_lines(self) -> list[bytes]:
        lines = []
        for name in self.folder.names("blocks/*.block"):
            if self._name(line := self.folder.first_line(name)) == name:
                lines.append(line)
            else:
                warn_of_damage(self.folder.path / name)
                self.folder.remove(name)
        return lines

    def _read(self, block: Block) -> bytes:
        content = self.folder.read(name := self._name(line := _line(block))) or b""
        if sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]:
            return content[len(line) : -_CHECKSUM_BYTES]
        warn_of_damage(self.folder.path / name)
        return b""


def _line(block: Block) -> bytes:
    return json.dumps(block.header).encode() + b"\n"
