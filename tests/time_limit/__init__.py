"""A pytest plug-in that gives every test a time limit, and every Python process that it starts.

At the limit a process prints the stacks of all its threads, and exits. Under pytest-xdist the test
then fails, and a new worker takes the rest. `@pytest.mark.time_limit(seconds)` sets another limit.
"""

import faulthandler
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import pytest

DEFAULT_SECONDS = 300
# A test's children reach their deadline first, so that the test can fail in the ordinary way.
GRACE_SECONDS = 2
# A step of CI has a deadline of its own, which no test outlasts.
STEP_DEADLINE = float(os.environ.get("SGD_VCE_DEADLINE", math.inf))

STDERR = pytest.StashKey[int]()
CHILDRENS_STACKS = pytest.StashKey[Path]()


def pytest_configure(config):
    config.addinivalue_line("markers", "time_limit(seconds): replaces a test's default time limit")
    config.stash[STDERR] = os.dup(sys.__stderr__.fileno())  # Tests run with stderr captured.
    if hasattr(config, "workerinput"):
        return  # A worker of pytest-xdist inherits the variables below.

    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    config.stash[CHILDRENS_STACKS] = Path(folder.name)
    os.environ["SGD_VCE_STACKS"] = folder.name
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    marker = item.get_closest_marker("time_limit")
    seconds = marker.args[0] if marker else DEFAULT_SECONDS
    deadline = min(time.time() + seconds, STEP_DEADLINE)
    os.environ["SGD_VCE_DEADLINE"] = str(deadline - GRACE_SECONDS)
    exit_at(deadline, item.config)
    try:
        return (yield)
    finally:
        exit_at(STEP_DEADLINE, item.config)


def pytest_terminal_summary(terminalreporter, config):
    if CHILDRENS_STACKS not in config.stash:
        return
    for path in sorted(config.stash[CHILDRENS_STACKS].iterdir()):
        stacks = path.read_text()
        if stacks:
            terminalreporter.section(f"process {path.name} reached a test's time limit")
            terminalreporter.write(stacks)


def exit_at(deadline, config):
    """Replace this process's deadline."""
    if deadline == math.inf:
        faulthandler.cancel_dump_traceback_later()
        return
    seconds = max(deadline - time.time(), 0.001)
    faulthandler.dump_traceback_later(seconds, file=config.stash[STDERR], exit=True)
