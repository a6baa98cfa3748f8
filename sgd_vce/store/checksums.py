"""The checksums of a finished sweep's files. Folders from version 0.1.0 have none."""

import json
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

CHECKSUMS = "checksums.json"
BEFORE = " before"  # ends the name under which a file that is being replaced keeps its checksum


def checksum(content: bytes) -> str:
    return sha256(content).hexdigest()


def is_sound(path: Path, content: bytes) -> bool | None:
    """None if there is no record of the file, or the record cannot be read."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        record = dict(json.loads(path.with_name(CHECKSUMS).read_bytes()))
        return checksum(content) in (record[path.name], record.get(path.name + BEFORE))
    return None
