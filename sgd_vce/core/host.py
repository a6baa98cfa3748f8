"""TODO"""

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

# SECTION: The cores and the memory that this process may use, which a scheduler or a container limits.

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files of the limit and the usage, and the prefix in memory.stat, for cgroup v2 and v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def cores() -> int:
    """How many threads can run at once: the least of the affinity and every CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *_list_cpu_quotas(_text(_MEMBERSHIP))])


def available_memory() -> int:
    """The bytes that can still be allocated: the least that the machine or any limit leaves."""
    return max(min([psutil.virtual_memory().available, *_cgroup_room(), *_rlimit_room()]), 0)


@lru_cache(maxsize=1)
def _list_cpu_quotas(membership: str) -> list[int]:
    """They take longer to read than a small run does, so they are read once for each cgroup."""
    return list(_cpu_quotas())


def _cpu_quotas() -> Iterator[int]:
    for group in _groups("cpu"):
        match _words(group, "cpu.max") or _words(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # No limit is "max" or "-1".
                yield math.ceil(int(quota) / int(period))


def _cgroup_room() -> Iterator[int]:
    for group in _groups("memory"):
        for *files, prefix in _MEMORY_FILES:
            match _words(group, *files):
                case [limit, used] if limit.isdigit():
                    # The usage includes cached files, which the kernel drops before it kills.
                    words = _words(group, "memory.stat")
                    stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                    cached = sum(stat.get(f"{prefix}{x}_file", 0) for x in ("active", "inactive"))
                    yield int(limit) - int(used) + cached


def _rlimit_room() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave. macOS and Windows enforce neither."""
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        for kind, usage in (psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data"):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - getattr(process.memory_info(), usage)


def _groups(controller: str) -> Iterator[Path]:
    """The process's cgroup and those above it. A container shows its own group at the top."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, own = _CGROUPS / controller if controllers else _CGROUPS, Path(path.lstrip("/"))
            yield from (top / group for group in (own, *own.parents))


def _words(group: Path, *names: str) -> list[str]:
    return [word for name in names for word in _text(group / name).split()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


# SECTION: A progress bar with the time left, on standard error.


class Meter:
    def __init__(self, bar: Progress, description: str, quiet: bool) -> None:
        self.bar, self.task, self.quiet = bar, bar.add_task(description, total=None), quiet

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
def metering(description: str, shown: bool | None = None) -> Iterator[Meter]:
    """By default it shows on a terminal, and in a notebook that has widgets."""
    console = Console(stderr=True, force_terminal=shown or None)
    quiet = shown is False
    if shown is None:
        shown = sys.stderr.isatty() or (console.is_jupyter and bool(find_spec("ipywidgets")))
    with Progress(console=console, transient=True, redirect_stdout=False, disable=not shown) as bar:
        yield Meter(bar, description, quiet)
