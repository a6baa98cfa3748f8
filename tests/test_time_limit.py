"""A test that is stuck in native code shows its stacks and fails, and so does a stuck child."""

import os
import subprocess
import sys

import pytest

from .support import ROOT

STUCK_TESTS = '''
import subprocess, sys
import pytest

# Functions of PyDLL keep the GIL, so no other Python thread can step in.
STUCK = """
import ctypes
def hold_the_gil_in_{}(): ctypes.PyDLL(None).sleep(100)
hold_the_gil_in_{}()
"""

@pytest.mark.time_limit(1)
def test_stuck():
    exec(STUCK.replace("{}", "the_test"), {})

@pytest.mark.time_limit(5)
def test_stuck_child():
    program = STUCK.replace("{}", "the_child")
    subprocess.run([sys.executable, "-c", program], stderr=subprocess.DEVNULL, check=True)

def test_sound():
    pass
'''


@pytest.mark.slow
def test_stuck_tests_show_their_stacks_and_the_others_still_run(tmp_path):
    (tmp_path / "test_stuck.py").write_text(STUCK_TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "xdist", "-p", "tests.time_limit", "-n", "1"]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 1
    assert "2 failed, 1 passed" in result.stdout
    assert "in hold_the_gil_in_the_test" in result.stderr
    assert "in hold_the_gil_in_the_child" in result.stdout
