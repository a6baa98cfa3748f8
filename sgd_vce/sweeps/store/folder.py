"""A sweep's folder: locked while it runs, and changed only by whole files."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any

import filelock

from ..team import SweepError
from .description import difference

FORMAT_VERSION = 1
RESULTS, SUMMARY, MANIFEST = "results.nc", "summary.csv", "spec.json"
_CHECKSUM_BYTES = 32


class DamagedBlockWarning(UserWarning):
    """A stored block or result is not as it was written, so it is made again."""


def check_version(source: Path, version: Any) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{source} has format version {version}, and this sgd_vce reads {FORMAT_VERSION}; "
            "upgrade sgd_vce, or check that sgd_vce wrote it"
        )


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.identity, self.read_only = path, b"", False
        # The system releases it when a process dies, so a killed run leaves no stale lock.
        self.lock = filelock.FileLock(path / ".lock", blocking=False)

    def acquire(self, *subfolders: str) -> None:
        try:
            for name in subfolders:
                (self.path / name).mkdir(parents=True, exist_ok=True)
            self.lock.acquire()
        except filelock.Timeout:
            # Without flock, the lock is a marker file, which outlives a killed job.
            raise SweepError(
                f"another run is writing to {self.path}; wait for it, or choose another folder. "
                f"If none is, as after a kill on Lustre, delete {self.lock.lock_file}"
            ) from None
        except NotImplementedError:
            raise SweepError(
                f"the file system of {self.path} has no flock; upgrade filelock, which then does "
                "without, or choose a folder elsewhere"
            ) from None
        except OSError as error:
            raise SweepError(f"{self.path} cannot be used as a folder: {error.strerror}") from None

    @contextmanager
    def locked(self, *subfolders: str) -> Iterator[None]:
        self.acquire(*subfolders)
        try:
            yield
        finally:
            self.release()

    def claim(self, spec: dict[str, Any], limits: dict[str, int]) -> dict[str, int]:
        """Lock the folder for this spec, and return the limits with which its sweep began.

        A finished folder that cannot be changed is only read.
        """
        writable = all(map(is_writable, (self.path, Path(self.lock.lock_file))))
        self.read_only = not writable and os.path.exists(self.path / RESULTS)
        if not self.read_only:
            self.acquire("blocks")
        manifest = self._manifest()
        if manifest is None:
            manifest = {"format_version": FORMAT_VERSION, "limits": limits, "spec": spec}
            self.write(MANIFEST, json.dumps(manifest).encode())
        elif change := difference(manifest["spec"], spec):
            raise ValueError(
                f"{self.path} holds another experiment: {change}; undo that, or choose a new folder"
            )
        self.identity = sha256(json.dumps(manifest).encode()).digest()
        return manifest["limits"]

    def recorded_dtype(self) -> str:
        """The precision of the sweep in it, or "". `claim` says what is wrong with a folder."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            name = json.loads((self.path / MANIFEST).read_bytes())["spec"]["dtype"]
            return name if name in ("float32", "float64") else ""
        return ""

    def release(self) -> None:
        self.lock.release()

    def _manifest(self) -> dict[str, Any] | None:
        if (text := self.read(MANIFEST)) is None:
            for name in filter(lambda name: (self.path / name).exists(), (RESULTS, SUMMARY)):
                raise ValueError(f"{self.path} has {name} but no {MANIFEST}; choose a new folder")
            return None
        try:
            manifest = json.loads(text)
            version = manifest["format_version"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"{self.path / MANIFEST} is damaged or not a sweep's; choose a new folder"
            ) from None
        check_version(self.path / MANIFEST, version)
        return manifest

    def load_block(self, name: str, content: str) -> bytes | None:
        if (stored := self.read(f"blocks/{name}")) is None:
            return None
        checksum, packed = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == self._checksum(content, packed):
            return packed
        message = f"{self.path / 'blocks' / name} is damaged, so it is computed again"
        warnings.warn(message, DamagedBlockWarning, stacklevel=1)
        return None

    def save_block(self, name: str, content: str, packed: bytes) -> None:
        self.write(f"blocks/{name}", self._checksum(content, packed) + packed)

    def _checksum(self, content: str, packed: bytes) -> bytes:
        """It covers the spec and what the block is of, so no other's block can pass for it."""
        return sha256(self.identity + content.encode() + packed).digest()

    def read(self, name: str) -> bytes | None:
        with _reported("read", self.path / name), suppress(FileNotFoundError):
            return (self.path / name).read_bytes()
        return None

    def write(self, name: str, content: bytes) -> None:
        if not self.read_only:
            write_whole(self.path / name, content)

    def set_aside(self, name: str) -> None:
        """Make way for a damaged file's replacement. It is kept, as it may hold a user's edits."""
        path, outcome = self.path / name, "the folder is read-only, so the blocks are read instead"
        if not self.read_only:
            names = (path.with_name(f"{path.stem}.damaged-{k}{path.suffix}") for k in count(1))
            aside = next(each for each in names if not each.exists())
            with _reported("rename", path):
                path.rename(aside)
            outcome = f"it is rebuilt, and kept as {aside.name}"
        message = f"{path} is damaged or has been changed; {outcome}"
        warnings.warn(message, DamagedBlockWarning, stacklevel=1)


def is_writable(path: Path) -> bool:
    """True also for a path that is not there yet."""
    effective = os.access in os.supports_effective_ids
    return not os.path.exists(path) or os.access(path, os.W_OK, effective_ids=effective)


def write_whole(path: Path, content: bytes) -> None:
    """Whatever happens, the path holds either what it held before or all of the content."""
    partial = path.with_name(f".{path.name}.part")
    with _reported("write", path):
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def _reported(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SweepError(
            f"cannot {verb} {path}: {error.strerror}; put that right and run again, "
            "as nothing stored is lost"
        ) from error
