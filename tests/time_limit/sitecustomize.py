"""Make a Python process print the stacks of all its threads at a deadline, and then exit with 1.

Python imports this file as it starts, if its folder is on PYTHONPATH. So the deadline reaches every
process that a test or a step of CI starts, notebooks' kernels included.

    SGD_VCE_DEADLINE    the time, in seconds since the epoch
    SGD_VCE_STACKS      the folder that gets the stacks, as a parent may hide its child's stderr

faulthandler's timer is a native thread that needs no GIL, so it also ends a process that is stuck
inside XLA.
"""

import faulthandler
import os
import time

if "SGD_VCE_DEADLINE" in os.environ:
    # Processes that share a deadline would mix their lines in a shared file.
    path = os.path.join(os.environ["SGD_VCE_STACKS"], str(os.getpid()))
    stacks = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    seconds = float(os.environ["SGD_VCE_DEADLINE"]) - time.time()
    faulthandler.dump_traceback_later(max(seconds, 0.001), file=stacks, exit=True)
