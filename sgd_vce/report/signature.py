"""A page ends in its own checksum, which tells it from one that somebody wrote or edited."""

from hashlib import sha256
from pathlib import Path


def signed(page: bytes) -> bytes:
    return page + f"\n<!-- sgd-vce {sha256(page).hexdigest()} -->\n".encode()


def may_replace(path: Path) -> bool:
    """Whether nothing is there, or a page just as `signed` left it."""
    try:
        content = path.read_bytes()
    except OSError:
        return not path.exists()
    return content == signed(content[: -len(signed(b""))])
