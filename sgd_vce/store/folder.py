"""A sweep's folder: locked while it runs, and changed only by whole files."""

import errno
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

FORMAT_VERSION = 3
RESULTS, SUMMARY, MANIFEST = "results.nc", "summary.csv", "spec.json"
CHECKSUMS = "checksums.json"  # of the first two
BEFORE = " before"  # ends the name under which a file that is being replaced keeps its checksum
# What `flock` gives where it is not supported: on NFS, on some FUSE mounts, and on Cray's DVS.
_NO_FLOCK = errno.ENOLCK, errno.EOPNOTSUPP, 524


class SweepError(RuntimeError):
    """A sweep had to stop, although its input was valid. The work that it stored is intact."""


class DamagedBlockWarning(UserWarning):
    """A file in a sweep's folder has changed since it was written, so it is computed again."""


def warn_of_damage(path: Path) -> None:
    warnings.warn(f"{path} is damaged, so it is computed again", DamagedBlockWarning, stacklevel=1)


def check_version(source: Path, version: Any) -> None:
    """Refuse a format that this release cannot read."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{source} has format version {version}, and this sgd_vce reads up to "
            f"{FORMAT_VERSION}; upgrade sgd_vce, or check that sgd_vce wrote it"
        )


class Folder:
    """The files under one path. If it is read-only, every change is skipped."""

    def __init__(self, path: Path) -> None:
        self.path, self.read_only = path, False
        # The system releases it when a process dies, so a killed run leaves no stale lock.
        self.lock: filelock.BaseFileLock = filelock.FileLock(path / ".lock", blocking=False)

    def acquire(self, *subfolders: str) -> None:
        """Make these subfolders, and take the lock without waiting for it."""
        try:
            for name in subfolders:
                (self.path / name).mkdir(parents=True, exist_ok=True)
            self._take_lock()
        except filelock.Timeout:
            # Without flock, the lock is a marker file, which outlives a killed job.
            raise SweepError(
                f"another run is writing to {self.path}; wait for it, or choose another folder. "
                f"If none is, as after a kill on Lustre, delete {self.lock.lock_file}"
            ) from None
        except OSError as error:
            raise SweepError(f"{self.path} cannot be used as a folder: {error.strerror}") from None

    def _take_lock(self) -> None:
        try:
            self.lock.acquire()
        except (NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_FLOCK:
                raise
            # A marker file serves. It has a name of its own, as the attempt has left .lock behind.
            self.lock = filelock.SoftFileLock(self.path / ".lock-marker", blocking=False)
            self.lock.acquire()

    @contextmanager
    def hold_lock(self, *subfolders: str) -> Iterator[None]:
        self.acquire(*subfolders)
        try:
            yield
        finally:
            self.release()

    def open(self) -> dict[str, Any] | None:
        """Lock the folder, and return its spec.json. A finished, read-only one is only read."""
        writable = all(map(is_writable, (self.path, Path(self.lock.lock_file))))
        self.read_only = not writable and os.path.exists(self.path / RESULTS)
        if not self.read_only:
            self.acquire("blocks")
        for name in self.list_names("blocks/.*.part"):  # what a kill has left
            self.remove(name)
        return self._read_manifest()

    def release(self) -> None:
        self.lock.release()

    def _read_manifest(self) -> dict[str, Any] | None:
        text = self.read(MANIFEST)
        if text is None:
            for name in RESULTS, SUMMARY:  # They may be a user's, and must not be overwritten.
                if (self.path / name).exists():
                    raise ValueError(
                        f"{self.path} has {name} but no {MANIFEST}; choose a new folder"
                    )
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

    def list_names(self, pattern: str) -> list[str]:
        return sorted(path.relative_to(self.path).as_posix() for path in self.path.glob(pattern))

    def read_first_line(self, name: str) -> bytes:
        with _report_failure("read", self.path / name), (self.path / name).open("rb") as file:
            return file.readline()

    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None if it is not there."""
        with _report_failure("read", self.path / name), suppress(FileNotFoundError):
            return (self.path / name).read_bytes()
        return None

    def write(self, name: str, content: bytes) -> None:
        if not self.read_only:
            write_whole(self.path / name, content)

    def remove(self, name: str) -> None:
        if not self.read_only:
            with _report_failure("remove", self.path / name):
                (self.path / name).unlink(missing_ok=True)

    def set_aside(self, name: str) -> None:
        """Make way for a damaged file's replacement. It is kept, as it may hold a user's edits."""
        path = self.path / name
        outcome = "the folder is read-only, so the blocks are read instead"
        if not self.read_only:
            aside = _find_free_name(path, "damaged")
            with _report_failure("rename", path):
                path.rename(aside)
            outcome = f"it is rebuilt, and kept as {aside.name}"
        message = f"{path} is damaged or has been changed; {outcome}"
        warnings.warn(message, DamagedBlockWarning, stacklevel=1)

    def keep_copy(self, name: str) -> None:
        """Keep a copy of a file whose outdated numbers are about to be replaced."""
        self.write(_find_free_name(self.path / name, "outdated").name, self.read(name) or b"")


def _find_free_name(path: Path, label: str) -> Path:
    names = (path.with_name(f"{path.stem}.{label}-{k}{path.suffix}") for k in count(1))
    return next(name for name in names if not name.exists())


def checksum(content: bytes) -> str:
    return sha256(content).hexdigest()


def matches_checksum(path: Path, content: bytes) -> bool | None:
    """Whether the file's recorded checksum is the content's, or None if there is no record."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        record = dict(json.loads(path.with_name(CHECKSUMS).read_bytes()))
        return checksum(content) in (record[path.name], record.get(path.name + BEFORE))
    return None


def is_writable(path: Path) -> bool:
    """Whether this process may write to the path, or it is not there yet."""
    effective = os.access in os.supports_effective_ids
    return not os.path.exists(path) or os.access(path, os.W_OK, effective_ids=effective)


def write_whole(path: Path, content: bytes) -> None:
    """Write a file so that, whatever happens, it has its old content or all of the new."""
    partial = path.with_name(f".{path.name}.part")
    with _report_failure("write", path):
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def _report_failure(verb: str, path: Path) -> Iterator[None]:
    """Turn an error of the file system into a `SweepError` that says what failed."""
    try:
        yield
    except OSError as error:
        raise SweepError(
            f"cannot {verb} {path}: {error.strerror}; put that right and run again, "
            "as nothing stored is lost"
        ) from error
