"""The checksums of a finished sweep's files. Folders from version 0.1.0 have none."""

import json
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

CHECKSUMS = "checksums.json"


def checksum(content: bytes) -> str:
    return sha256(content).hexdigest()


def recorded_in(folder: Path) -> dict[str, str]:
    """By file name. A record that is missing or unreadable vouches for nothing."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / CHECKSUMS).read_bytes()))
    return {}
