import argparse
import platform
from importlib import import_module

import jax

from sgd_vce.core.host import count_cores

from .workloads import WORKLOADS

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument(
    "benchmark",
    choices=[
        "speed",
        "host",
        "rows",
        "learned",
        "bootstrap",
        "wide",
        "scaling",
        "theory",
        "horizons",
        "searches",
        "sweeps",
        "store",
        "instructions",
        "launches",
        "fit",
        "coverage",
        "methods",
    ],
)
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
parser.add_argument("--rounds", type=int, default=5, help="timed calls; the best one counts")
parser.add_argument("--replications", type=int, default=2000, help="of a coverage study")
parser.add_argument(
    "--baseline", help="another checkout, for host, launches and horizons to run beside this one"
)
arguments = parser.parse_args()

device = jax.devices()[0].device_kind
print(f"JAX {jax.__version__}, Python {platform.python_version()}, {device} × {count_cores()}")
chosen = {name: WORKLOADS[name] for name in arguments.workloads}
report = import_module(f"benchmarks.{arguments.benchmark}").report
if arguments.benchmark in (
    "rows",
    "wide",
    "learned",
    "bootstrap",
    "theory",
    "searches",
    "sweeps",
    "fit",
):
    report(arguments.rounds)
elif arguments.benchmark in ("host", "horizons"):
    report(arguments.rounds, arguments.baseline)
elif arguments.benchmark == "launches":
    report(arguments.baseline)
elif arguments.benchmark in ("coverage", "methods"):
    report(arguments.replications)
elif arguments.benchmark in ("instructions", "store"):
    report()
else:
    report(chosen, arguments.rounds)
