"""TODO"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import jax
import platformdirs

from ..config import components as spelling
from ..config.experiment import read_experiment
from ..core.arrays import FLOAT64
from ..core.host import metering
from ..core.inputs import whole_number
from ..engine.options import Placement
from ..report import table as paper
from ..report.signature import may_replace, signed
from ..store.files import open_results
from ..store.folder import is_writable, write_whole
from ..sweeps.dataset import axes_of
from ..sweeps.grid import label_on
from ..sweeps.run import run_sweep
from ..sweeps.spec import Spec
from ..sweeps.team import Team, connect
from ..theory.assumptions import check_assumptions
from ..tuning import tune as tuning
from ..tuning.targets import TARGETS
from . import results
from . import results as documents
from . import results as tables
from .results import Horizon

# SECTION: Keep compiled programs on disk, so that a command's second run need not wait for them.

_MOST_BYTES = 2**29


def keep_compiled_programs() -> None:
    """In the user's cache folder, unless JAX's own settings name another."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    folder = platformdirs.user_cache_path("sgd-vce")
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # A program can hold a user's data.
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A full disk or a damaged entry costs only the time to compile.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


# SECTION: What each command does.


def run(
    file: Path,
    json: bool,
    out: Path | None,
    checkpoint_seconds: float,
    state_megabytes: float,
    **cluster: Any,
) -> None:
    team = _team({name: value for name, value in cluster.items() if value is not None})
    with _tidy_output():
        spec = team.agree(partial(read_experiment, file))
        swept, spent = run_sweep(
            spec, out, Placement.of(team.devices), team, None, checkpoint_seconds, state_megabytes
        )
    if not team.leads:
        return
    alone = spec.theory and spec.grid.count == 1
    with _tidy_output():
        horizon = Horizon.of(spec.grid.problem(0)) if alone else None
    if json:
        print(documents.of_results(swept, spec.grid, horizon))
    else:
        results.show(swept, horizon, spent)
    for line in results.failures(swept):
        print(line, file=sys.stderr if json else sys.stdout)
    if out and not json:
        print(f"The results are in {out}; draw them with: sgd-vce report {out}")


def report(folder: Path, output: Path | None) -> None:
    from ..report.sweep import sweep_page  # The other commands need not wait for Matplotlib.

    swept = open_results(folder)
    output = output or _report_path(folder if folder.is_dir() else folder.parent)
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--output is {output}; give a name that ends in .html")
    if not may_replace(output):
        raise ValueError(f"{output} is not a report as sgd-vce wrote it; give another --output")
    write_whole(output, signed(sweep_page(swept).encode()))
    print(output)


def _report_path(folder: Path) -> Path:
    """report.html, or if that is somebody else's, report-2.html and so on."""
    if not is_writable(folder):
        raise ValueError(f"{folder} is read-only; give --output FILE elsewhere")
    paths = (folder / ("report.html" if k == 1 else f"report-{k}.html") for k in count(1))
    return next(filter(may_replace, paths))


def table(
    folder: Path, where: list[str] | None, power: float, format: str, **lists: list[str] | None
) -> None:
    swept, selection = open_results(folder), dict[str, list]()
    for condition in where or ():
        axis, _, text = map(str.strip, condition.partition("="))
        axis = spelling.choice("--where", axis, list(map(str, swept.dims)))
        selection.setdefault(axis, []).append(label_on(axis, swept[axis].values.tolist(), text))
    given: Any = {name: _words(listed) for name, listed in lists.items() if listed}
    if len(selection.get("t", ())) > 1 and "t" not in given.get("columns", ()):
        given["rows"] = list(dict.fromkeys([*given.get("rows", axes_of(swept)), "t"]))
        given["rows"] = [x for x in given["rows"] if x not in given.get("columns", ())]
    format = spelling.choice("--format", format, paper.FORMATS)
    print(paper.table(swept.sel(selection), **given, power=power, format=format))


def _words(listed: list[str]) -> list[str]:
    return [word for each in listed for word in each.replace(",", " ").split()]


def replicate(out: Path, scale: str, only: list[str] | None, seed: int) -> int:
    from ..replication import run as replication

    known = [*replication.CLAIMS, *replication.EXPLORATIONS]
    ids = list(dict.fromkeys(spelling.choice("--only", name, known) for name in only or known))
    scale = spelling.choice("--scale", scale, replication.SCALES)
    seed = whole_number("--seed", seed, 0, 2**32 - 1)

    def finished(outcome: dict[str, Any]) -> None:
        verdict = {True: "passed", False: "FAILED", None: "explored"}[outcome.get("passed")]
        print(f"{verdict:<9}{outcome['id']:<21}{outcome['title']}", flush=True)

    claims = replication.replicate(out, scale, seed, ids, finished)["claims"]
    passed = sum(claim["passed"] for claim in claims)
    tally = f"{passed} of {len(claims)} claims passed. " if claims else ""
    print(f"{tally}The report is {out / 'report.html'}")
    return int(passed < len(claims))


def check(file: Path, json: bool, radius: float | None) -> None:
    with _tidy_output():
        with metering("Checking"):
            problem = _read_one_cell(file).grid.problem(0)
            verdicts = check_assumptions(problem, **{} if radius is None else {"radius": radius})
        horizon = Horizon.of(problem)
    if json:
        print(documents.of_assumptions(verdicts, horizon))
    else:
        tables.show_assumptions(verdicts)
        tables.new_console().print(str(horizon))


def tune(file: Path, json: bool, over: list[str] | None, target: str) -> None:
    target = spelling.choice("--target", target, TARGETS)
    names = over and _words(over)
    with _tidy_output():
        spec = _read_one_cell(file)
        problem, steps = spec.grid.problem(0), int(spec.grid.steps[0])
        result = tuning.tune(
            problem,
            steps,
            names,
            target,
            burn_in=int(spec.grid.burn_in[0]),
            key=spec.key,
            paths=spec.paths or tuning.PATHS,  # A file has none if its horizon is too long to run.
        )
    if json:
        print(documents.of_tuning(result, target))
    else:
        tables.show_tuning(result, problem, steps, target)


def _team(given: dict[str, Any]) -> Team:
    if not given:
        return Team()
    for name in {"coordinator", "processes", "process_id"} - given.keys():
        option = name.replace("_", "-")
        raise ValueError(f"--{option} is missing; give --coordinator, --processes and --process-id")
    return connect(**given)


def _read_one_cell(file: Path) -> Spec:
    spec = read_experiment(file, FLOAT64)
    if spec.grid.count > 1:
        raise ValueError("this command takes one problem; remove the [sweep] table")
    return spec


@contextmanager
def _tidy_output() -> Iterator[None]:
    """A user's code may print, and the JSON must stay whole. A warning takes one line."""
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"sgd-vce: {message}")
        yield
