"""The cores and the memory that this process may use, which a scheduler or a container limits."""

import math
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import psutil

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
