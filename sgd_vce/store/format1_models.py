"""Format 1's sweeps of `linearise(...).problem(linear=False)`.

Release 0.1 stored such a model as a quadratic, with the rest of its gradient as noise. Its paths
were the model's own, measured from the θ* and ν* that it stored. So a `DataProblem` goes on from
them if it takes that solution, and it is described in the folder's terms for the comparison.
"""

import json
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array
from ..core.dtypes import FLOAT64, cast, on_host, precision
from ..engine.oracles.data_oracle import DataOracle
from ..engine.random.stream import BlockStream
from ..model.data.closed_forms import Solution
from ..model.data.problem import DataProblem
from ..sweeps.spec import Spec
from . import fingerprint as code
from .description import Description, Entries, described

_PROBE = "the noise's sampler" + code.FEW_POINTS
_OF_THE_SOLUTION = "objective", "noise.S", "noise.Q", "noise.C0", "noise.linear", "noise.nu"
_RENAMED = "model", "rows", "truth", "error"
_POINTS = 16


def adopted(spec: Spec, stored: Description) -> Spec:
    """Each problem that is one of the stored models takes that model's stored solution."""
    if not (stand_ins := _stand_ins(stored)):
        return spec

    def adopt(problem: Any) -> Any:
        drawn_as_then = isinstance(problem, DataProblem) and problem.rows.counts == (0, 0, 1)
        for old in stand_ins if drawn_as_then and problem.truth is None else ():
            found = _solution(old)
            if found.M.shape == problem.dimensions and _agrees(problem, found, old[_PROBE]):
                return replace(problem, truth=found)
        return problem

    builds = {cell.build: cache(partial(adopt, cell.problem)) for cell in spec.grid.cells}
    cells = [cell._replace(build=builds[cell.build]) for cell in spec.grid.cells]
    for cell in cells:
        cell.build()
    return spec._replace(grid=spec.grid._replace(cells=cells))


def in_stored_terms(asked: Description, spec: Spec, stored: Description) -> Description:
    """With the entries that release 0.1 gave each adopted problem."""
    olds = {_solution(old).theta.tobytes(): old for old in _stand_ins(stored)}
    if not olds:
        return asked
    cells = dict(asked.cells)
    for (point, own), cell in zip(asked.cells.items(), spec.grid.cells, strict=True):
        if isinstance(found := getattr(cell.problem, "truth", None), Solution):
            cells[point] = _renamed(own, cell.problem, olds[found.theta.tobytes()])
    return asked._replace(cells=cells)


def _stand_ins(stored: Description) -> list[Entries]:
    models = (own for own in stored.cells.values() if own.get("noise") == "PlugInNoise")
    return list({json.dumps(own[_PROBE]): own for own in models}.values())


def _solution(old: Entries) -> Solution:
    theta, nu, H = (np.array(old[x]) for x in ("objective.minimizer", "noise.nu", "objective.H"))
    M = np.broadcast_to(
        old["error.loading"] if old["error"] != "NoError" else 0.0, (len(H), len(nu))
    )
    return Solution(theta, nu, H, M, *(np.array(old[f"noise.{x}"]) for x in ("S", "Q", "C0")))


def _renamed(own: Entries, problem: Any, old: Entries) -> Entries:
    def is_kept(name: str) -> bool:
        if code.is_code(name):
            return not name.startswith(("the model", "the rows"))
        return name.partition(".")[0].partition("[")[0] not in _RENAMED

    error = problem.centred_error(problem.truth.nu, problem.truth.M)
    arrays = {f"noise.sampler[{k}]": x for k, x in enumerate(jax.tree.leaves(problem.rows))}
    parts = described({"noise.model": problem.model, "error": error} | arrays)
    entries = Entries((name, x) for name, x in old.items() if name.startswith(_OF_THE_SOLUTION))
    entries |= {name: old[name] for name in ("noise", "noise.sampler", _PROBE)}
    entries |= parts | {name: x for name, x in own.items() if is_kept(name)}
    entries.defaults = own.defaults | parts.defaults
    return entries


def _agrees(problem: DataProblem, found: Solution, probed: list) -> bool:
    with on_host(), precision(FLOAT64):
        oracle = DataOracle.of(cast(problem, FLOAT64))
        return code.values_agree(probed, jax.device_get(_probe(oracle, found)).tolist())


@jax.jit
def _probe(oracle: DataOracle, found: Solution) -> Array:
    """That release's noise at its fixed points: g − H (θ − θ*) at ν*, and ε."""
    waves = np.sin(np.arange(1, 1 + _POINTS * (oracle.p + oracle.q)) ** 2).reshape(_POINTS, -1)
    offsets = np.geomspace(1e-2, 1e3, _POINTS)[:, None] * waves[:, : oracle.p]
    index = jnp.arange(_POINTS, dtype=jnp.uint32)

    def at(offset: Array, draw: Any) -> Array:
        theta, row = found.theta + offset, oracle.next_rows(None, draw.noise, FLOAT64)[1]
        xi = oracle.model.g(theta, found.nu, row) - found.H @ offset
        return jnp.concatenate([xi, oracle.model.phi(row, FLOAT64) - found.nu])

    return jax.vmap(at, (0, -1))(offsets, oracle.draws(BlockStream(index[:2], index[0], index))[0])
