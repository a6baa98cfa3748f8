"""What a kernel cannot take, and how it says so."""

# Arrays are written out entry by entry. Past these sizes a thread's numbers no longer fit its
# registers, and compiling takes more than a few seconds.
MOST_ENTRIES = 512  # of one array, unless it stays in memory
MOST_CARRIED = 512  # 32-bit words that a loop carries
MOST_OPERATIONS = 30_000
MOST_BUFFERS = 500  # CUDA passes 4 KB of arguments.


class Unsupported(Exception):
    """The function cannot be written as a kernel. The message says why, in words for users."""


class KernelWarning(RuntimeWarning):
    """A kernel could not be used, and XLA does its work instead, more slowly."""


def require_at_most(most: int, count: int, what: str) -> None:
    """Refuse a step that is too wide. `what` says what was counted, with {} for the count."""
    if count > most:
        raise Unsupported(
            f"a path's step is too wide: {what.format(count)}, and the kernel takes {most}"
        )
