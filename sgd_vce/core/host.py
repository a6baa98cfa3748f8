"""The host: the cores and the memory that this process may use, and a progress bar.

A scheduler or a container may allow less than the machine has, through a cgroup or `ulimit`.
"""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import psutil
from rich.console import Console
from rich.progress import Progress

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# The files of the limit and the usage, and the prefix in memory.stat, for cgroup v2 and v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def count_cores() -> int:
    """Return how many threads can run at once: the least of the affinity and every CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *_list_cpu_quotas(_read_text(_MEMBERSHIP))])


def measure_free_memory() -> int:
    """Return the bytes that can still be allocated, within the machine and within every limit."""
    rooms = [psutil.virtual_memory().available, *_find_cgroup_room(), *_find_rlimit_room()]
    return max(min(rooms), 0)


# The quotas take longer to read than a small run does, so they are read once for each `membership`.
@lru_cache(maxsize=1)
def _list_cpu_quotas(membership: str) -> list[int]:
    quotas = []
    for group in _find_cgroups("cpu"):
        version_2 = _read_words(group, "cpu.max")
        match version_2 or _read_words(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # No limit is "max" or "-1".
                quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


def _find_cgroup_room() -> Iterator[int]:
    """Yield the bytes that each cgroup's limit leaves."""
    for group in _find_cgroups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            match _read_words(group, limit_file, usage_file):
                case [limit, used] if limit.isdigit():
                    # The usage includes cached files, which Linux drops before it kills.
                    words = _read_words(group, "memory.stat")
                    stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                    files = sum(stat.get(f"{prefix}{x}_file", 0) for x in ("active", "inactive"))
                    yield int(limit) - int(used) + files


def _find_rlimit_room() -> Iterator[int]:
    """Yield the bytes that `ulimit -v` and `ulimit -d` leave."""
    if hasattr(psutil, "RLIMIT_AS"):  # macOS and Windows enforce neither.
        process = psutil.Process()
        for kind, usage in (psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data"):
            limit, _ = process.rlimit(kind)
            if limit != psutil.RLIM_INFINITY:
                yield limit - getattr(process.memory_info(), usage)


def _find_cgroups(controller: str) -> Iterator[Path]:
    """Yield the process's cgroup and those above it. A container shows its group at the top."""
    for line in _read_text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        # Version 2 names no controllers, and has one tree for them all.
        if not controllers or controller in controllers.split(","):
            top = _CGROUPS / controller if controllers else _CGROUPS
            innermost = Path(path.lstrip("/"))
            yield from (top / group for group in (innermost, *innermost.parents))


def _read_words(group: Path, *names: str) -> list[str]:
    return [word for name in names for word in _read_text(group / name).split()]


def _read_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


class Meter:
    """A progress bar with the time left, on standard error."""

    def __init__(self, bar: Progress, description: str, quiet: bool) -> None:
        self.bar = bar
        self.task = bar.add_task(description, total=None)
        self.quiet = quiet

    def begin(self, description: str, total: float) -> None:
        self.bar.reset(self.task, description=description, total=total)

    def advance(self, work: float) -> None:
        self.bar.advance(self.task, work)

    def reach(self, description: str, work: float, total: float | None) -> None:
        self.bar.update(self.task, description=description, completed=work, total=total)

    def say(self, line: str) -> None:
        if not self.quiet:
            print(line, file=sys.stderr)


@contextmanager
def show_progress(description: str, shown: bool | None = None) -> Iterator[Meter]:
    """Yield a `Meter`. By default it shows on a terminal, and in a notebook that has widgets."""
    console = Console(stderr=True, force_terminal=shown or None)
    quiet = shown is False
    if shown is None:
        shown = sys.stderr.isatty() or (console.is_jupyter and bool(find_spec("ipywidgets")))
    with Progress(console=console, transient=True, redirect_stdout=False, disable=not shown) as bar:
        yield Meter(bar, description, quiet)
