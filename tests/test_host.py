"""The host's limits, on mock cgroup files."""

import os
import sys

import psutil
import pytest

import sgd_vce as vce
from sgd_vce.core import host

from .support import KEY, unit_problem

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and rlimits are Linux's")

# A membership, and files that allow 2.5 cores and leave 7000 bytes.
LAYOUTS = {
    "v2, limited above the task": (
        "0::/job/task",
        {
            "job/task/cpu.max": "max 100000",
            "job/task/memory.max": "max",
            "job/task/memory.current": "10",
            "job/cpu.max": "250000 100000",
            "job/memory.max": "10000",
            "job/memory.current": "6000",
            "job/memory.stat": "anon 3000\nactive_file 1000\ninactive_file 2000",
        },
    ),
    "v1, in a container that shows its group at the top": (
        "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n3:cpuset:/other\n0::/",
        {
            "cpu/cpu.cfs_quota_us": "250000",
            "cpu/cpu.cfs_period_us": "100000",
            "cpu/other/cpu.cfs_quota_us": "1",
            "cpu/other/cpu.cfs_period_us": "100000",
            "cpu/docker/cpu.cfs_quota_us": "-1",
            "cpu/docker/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "10000",
            "memory/memory.usage_in_bytes": "6000",
            "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 3000",
        },
    ),
}


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    return tmp_path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_least_cgroup_limit_holds(cgroups, monkeypatch, layout):
    assert host.count_cores() == 64
    membership, files = LAYOUTS[layout]
    for name, text in (files | {"membership": membership}).items():
        (cgroups / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroups / name).write_text(text + "\n")
    assert (host.count_cores(), host.measure_free_memory()) == (3, 7000)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(2))
    assert host.count_cores() == 2
    with pytest.raises(ValueError, match=r"paths is 100000, .* 7e-06 GB is free"):
        vce.simulate(unit_problem(), KEY, 10, 100_000)


@pytest.mark.parametrize(("name", "usage"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
@pytest.mark.compat
def test_a_process_limit_holds(cgroups, name, usage):
    process, kind = psutil.Process(), getattr(psutil, name)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), usage) + 2**28, before[1]))
    try:
        room = host.measure_free_memory()
    finally:
        process.rlimit(kind, before)
    assert room == pytest.approx(2**28, rel=0.1)
