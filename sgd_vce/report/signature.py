"""A page ends in its checksum, which tells it from one that somebody wrote or edited.

This is apart from `page`, so that the command line can check a file without loading Matplotlib.
"""

from hashlib import sha256
from pathlib import Path


def sign_page(page: bytes) -> bytes:
    """Return the page with its checksum at the end, in a comment."""
    return page + f"\n<!-- sgd-vce {sha256(page).hexdigest()} -->\n".encode()


def may_replace(path: Path) -> bool:
    """Whether nothing is there, or a page whose checksum matches."""
    try:
        content = path.read_bytes()
    except OSError:
        return not path.exists()
    signature_length = len(sign_page(b""))
    return content == sign_page(content[:-signature_length])
