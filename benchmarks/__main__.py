import argparse
import platform

import jax

from sgd_vce.engine.backend import cores

from . import scaling, speed, theory
from .workloads import WORKLOADS

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("benchmark", choices=["speed", "scaling", "theory"])
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
parser.add_argument("--rounds", type=int, default=5, help="timed calls; the best one counts")
arguments = parser.parse_args()

device = jax.devices()[0].device_kind
print(f"JAX {jax.__version__}, Python {platform.python_version()}, {device} × {cores()}")
chosen = {name: WORKLOADS[name] for name in arguments.workloads}
if arguments.benchmark == "theory":
    theory.report(arguments.rounds)
else:
    {"speed": speed, "scaling": scaling}[arguments.benchmark].report(chosen, arguments.rounds)
