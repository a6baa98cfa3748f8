"""All that reads formats 1 and 2. They are converted in memory, as a folder opens.

Format 2 differs from today's only in that some of its work is outdated, which `outdated` judges.

Releases 0.1 and 0.2 drew the rows of `linearise(...).problem(linear=False)` with keys, and today's
`Resampled` draws others. So in a folder that they began, such a problem is *amended* to have the
old rows again, and the two kinds of draws never mix.

The blocks of format 1, which release 0.1 wrote, are never rewritten. A block was the file
blocks/paths-B-K, for range K of the paths of batch B. It began with a SHA-256 of the folder's
spec.json, of its cells, paths and shapes, and of the rest. So we cut the cells and the paths as
that release did, and the checksum proves that we have cut them the same way.

That release stored `linearise(...).problem(linear=False)` as a quadratic, with the rest of its
gradient as noise. Its paths were the model's own, measured from the θ* and ν* that it stored. So a
`DataProblem` goes on from them if it takes that solution, and it is described in the folder's
terms for the comparison.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from hashlib import sha256
from itertools import count, product
from math import ceil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ..control_variate import make_linear_twin
from ..core.arrays import FLOAT64, Array, cast, on_host, use_precision
from ..core.cache import describe_structure
from ..core.functions import list_origins
from ..core.stack import Stack, group_equal
from ..engine.oracles import DataOracle
from ..engine.plan import measure_footprint
from ..engine.random import QuadStream
from ..engine.state import Dynamics
from ..inference.linearisation import Resampled
from ..model.closed_forms import Solution
from ..model.data_problem import DataProblem
from ..model.rng import Counts, Rng
from ..model.rows import HeldRows
from ..sweeps.batches import stack_dynamics
from ..sweeps.dataset import Sheet
from ..sweeps.estimates import mask_cells
from ..sweeps.spec import Spec
from . import fingerprint
from .blocks import Arrays, Block, Blocks, name_arrays, unpack
from .description import Description, Entries, describe, describe_parts
from .folder import FORMAT_VERSION, Folder, warn_of_damage
from .results import OLD_ESTIMATES, OLD_THEORY

# What release 0.1 did. These stay as they are if today's change.
_CHECKSUM_BYTES = 32
_FEWEST_PATHS = 64
_PROBE = "the noise's sampler" + fingerprint.FEW_POINTS
_SOLUTION_ENTRIES = "objective", "noise.S", "noise.Q", "noise.C0", "noise.linear", "noise.nu"
_RENAMED = "model", "rows", "truth", "error"
_POINTS = 16


def upgrade_manifest(manifest: dict[str, Any], folder: Folder) -> tuple[dict, "Migration"]:
    """Return a spec.json in today's format, and what converts the rest of its folder."""
    is_old = manifest.get("format_version") == 1
    if is_old:
        manifest = {"spec": _upgrade_spec(manifest["spec"]), "format_1": manifest}
    if "format_1" not in manifest:
        return manifest, Migration()
    return manifest, _FromFormat1(manifest, folder, is_under_way=not is_old)


def upgrade_results(results: xr.Dataset) -> xr.Dataset:
    """Return the results in today's format."""
    if results.attrs["format_version"] == FORMAT_VERSION:
        return results
    every_cell = json.dumps(list(range(results.p.size)))
    results = results.assign_attrs({OLD_ESTIMATES: every_cell, OLD_THEORY: every_cell})
    if results.attrs["format_version"] == 2:
        return results
    # Format 1 had no `path_count`: each cell had every path up to its horizon.
    counts = results.attrs["paths"] * (results.t <= results.steps).broadcast_like(results.diverged)
    spec = json.dumps(_upgrade_spec(json.loads(results.attrs["spec"])))
    counts = counts.transpose(*results.diverged.dims)
    return results.assign(path_count=counts).assign_attrs(spec=spec)


def _upgrade_spec(document: dict[str, Any]) -> dict[str, Any]:
    """Return a spec in which each cell has its own horizon, burn-in and tracer."""
    rest, axes = dict(document), dict(document["axes"])
    tracer = rest.pop(fingerprint.TRACER, None)
    first = rest["problem"] | {name: rest[name][0] for name in ("steps", "burn_in")}

    def upgrade_cell(point: tuple, cell: dict[str, Any]) -> dict[str, Any]:
        horizon = {k: x for k, x in zip(axes, point, strict=True) if k in ("steps", "burn_in")}
        has_code = any(fingerprint.is_code(k) for k, x in (first | cell).items() if x is not None)
        return cell | horizon | {fingerprint.TRACER: tracer if has_code else None}

    cells = list(map(upgrade_cell, product(*axes.values()), rest["cells"]))
    return rest | {"problem": first, "cells": cells, "probed_to": rest["save_at"][-1]}


class KeyedResampling(HeldRows):
    """Rows that are picked with a key each. Old folders know the class by this name."""

    @property
    def counts(self) -> Counts:
        return Counts(keys=1)

    def _index(self, rng: Rng, count: int) -> jax.Array:
        return jax.random.randint(rng.key(), (), 0, count, jnp.int32)


class Amendment(NamedTuple):
    """What makes a template's problems those that an old folder ran. It is plain JSON."""

    template: int
    solution: list[list]  # the arrays of the one that its paths are measured from, or none

    def apply(self, problem: DataProblem) -> DataProblem:
        """Return the problem with the old draws of its rows, and with any stored solution."""
        rows = problem.rows
        if type(rows) is Resampled:
            rows = KeyedResampling(rows.data)
        truth = Solution(*map(np.array, self.solution)) if self.solution else problem.truth
        return replace(problem, rows=rows, truth=truth)


class Migration:
    """What a store asks of its folder's first format. This one is for formats 2 and 3.

    Attributes:
        is_under_way: whether an earlier run has added work to a folder of an old format.
    """

    is_under_way = False

    def find_amendments(self, spec: Spec, stored: Description) -> list[Amendment]:
        """Return what the spec's templates need to go on from the folder's work."""
        in_folder = {cell.get("rows") for cell in stored.cells.values()}
        if KeyedResampling.__name__ not in in_folder:
            return []
        # A folder may have both kinds of rows. Only these axes can choose between them.
        grid = spec.grid
        axes = [
            name
            for name in ("rows", *grid.function_axes)
            if name in grid.axes and name in stored.axes
        ]
        by_point = defaultdict(set)
        for point, cell in zip(stored.list_points(axes), stored.cells.values(), strict=True):
            by_point[point].add(cell.get("rows"))
        amendments = []
        for template in np.unique(grid.templates).tolist():
            # A new cell follows the rest of the folder.
            kinds = by_point.get(tuple(map(grid.point(template).get, axes)), in_folder)
            rows = getattr(grid.problem(template), "rows", None)
            is_keyed = KeyedResampling.__name__ in kinds and Resampled.__name__ not in kinds
            if is_keyed and type(rows) is Resampled:
                amendments.append(Amendment(template, []))
        return amendments

    def describe(self, spec: Spec, stored: Description) -> Description:
        """Return the spec's description, in the folder's terms."""
        return describe(spec, stored.options["probed_to"], stored)

    def add_paths(self, blocks: Blocks, spec: Spec, asked: Description) -> None:
        """Add the old blocks of paths."""

    def add_theory(self, blocks: Blocks, spec: Spec, asked: Description, keys: dict) -> None:
        """Add the old theory of the cells that have these keys."""

    def mask(self, stored: Sheet, cells: np.ndarray) -> None:
        """Set to NaN what today's guards would have, in these cells' stored results."""


class _Simulation(NamedTuple):
    """One problem's paths, as release 0.1 listed them."""

    first: int  # of the old grid's cells that it serves
    is_twin: bool
    dynamics: Dynamics
    burn_in: int
    steps: int
    key: str


class _FromFormat1(Migration):
    """A folder that release 0.1 began.

    Attributes:
        old: the sweep that it was begun with.
        stand_ins: the cells that stand for a model as a quadratic with noise, one for each model.
        names: of the old blocks' files.
    """

    def __init__(self, manifest: dict[str, Any], folder: Folder, is_under_way: bool) -> None:
        old = manifest["format_1"]
        self.folder, self.is_under_way = folder, is_under_way
        self.identity = sha256(json.dumps(old).encode()).digest()
        self.block_bytes = old["limits"]["block_bytes"]
        self.old = Description.from_json(_upgrade_spec(old["spec"]))
        self.stand_ins = _find_stand_ins(Description.from_json(manifest["spec"]))
        self.names = {name.removeprefix("blocks/") for name in folder.list_names("blocks/*-*")}

    def find_amendments(self, spec: Spec, stored: Description) -> list[Amendment]:
        # Release 0.2 may have added cells, in its own terms.
        amendments = {x.template: x for x in super().find_amendments(spec, stored)}
        if self.stand_ins:
            for template in np.unique(spec.grid.templates).tolist():
                solution = self._find_solution(template, spec.grid.problem(template))
                if solution:
                    amendments[template] = Amendment(template, solution)
        return list(amendments.values())

    def _find_solution(self, template: int, problem: Any) -> list[list]:
        """Return the arrays of the solution of the stand-in for this problem, if there is one."""
        if not isinstance(problem, DataProblem) or problem.truth is not None:
            return []
        problem = Amendment(template, []).apply(problem)
        if problem.rows.counts != Counts(keys=1):  # That release drew every row with one key.
            return []
        for old in self.stand_ins:
            solution = _read_solution(old)
            fits = solution.M.shape == problem.dimensions
            if fits and _matches_probe(problem, solution, old[_PROBE]):
                return [x.tolist() for x in solution if x is not None]
        return []

    def describe(self, spec: Spec, stored: Description) -> Description:
        grid, asked = spec.grid, describe(spec, stored.options["probed_to"])
        by_theta = {_read_solution(old).theta.tobytes(): old for old in self.stand_ins}
        cells = dict(asked.cells)
        for cell, (point, entries) in enumerate(asked.cells.items()):
            if grid.templates[cell] not in grid.amendments:
                continue
            problem: Any = grid.problem(cell)
            if isinstance(problem.truth, Solution):
                old = by_theta[problem.truth.theta.tobytes()]
                cells[point] = _describe_as_stand_in(entries, problem, old)
        return asked._replace(cells=cells)

    def mask(self, stored: Sheet, cells: np.ndarray) -> None:
        stacker = stack_dynamics(stored.spec)
        for alike in stacker.group(cells):
            for members in group_equal(stored.spec.grid.burn_in[alike]):
                mask_cells(stored, alike[members], stacker.stack(alike[members]))

    def add_theory(self, blocks: Blocks, spec: Spec, asked: Description, keys: dict) -> None:
        if spec.times.tolist() != self.old.options["save_at"]:
            return
        pairs = zip(self._find_places(spec, asked), self.old.cells.values(), strict=True)
        for index, (cell, entries) in enumerate(pairs):
            if cell in keys and spec.grid.steps[cell] == entries["steps"]:
                content = self._read(f"theory-{index}")
                if self._has_checksum(content, str(index)):
                    rows = {k: x[None] for k, x in unpack(content[_CHECKSUM_BYTES:]).items()}
                    blocks.adopt(Block(keys=[keys[cell]]), rows.copy)

    def add_paths(self, blocks: Blocks, spec: Spec, asked: Description) -> None:
        # The batches can be cut again only by a sweep that has all of the old cells, and that has
        # no intervals, as that release had none.
        places = self._find_places(spec, asked)
        if min(places) < 0 or not spec.paths or asked.intervals:
            return
        numbers = count()
        for group in _group_simulations(self._list_simulations(spec, asked, places)):
            first, size = 0, len(group)
            while first < len(group):
                number = next(numbers)
                size = self._count_cells(number) or size
                self._add_batch(blocks, number, group[first : first + size], size, spec)
                first += size

    def _find_places(self, spec: Spec, asked: Description) -> list[int]:
        """Return where each old cell's problem is in the new grid, or −1 if it is not there."""
        axes = [
            x for x in asked.axes | self.old.axes if x != "steps" or x in spec.grid.function_axes
        ]
        places = {point: k for k, point in enumerate(asked.list_points(axes))}
        return [places.get(point, -1) for point in self.old.list_points(axes)]

    def _list_simulations(self, spec: Spec, asked: Description, places: list[int]) -> list:
        """Return the old grid's simulations, each with the longest horizon of its cells."""
        grid, keys = spec.grid, asked.make_keys(spec.grid.function_axes, places)
        simulations: dict[tuple, _Simulation] = {}
        for index, (cell, entries) in enumerate(zip(places, self.old.cells.values(), strict=True)):
            for is_twin in (False, True) if spec.control_variate else (False,):
                burn_in = entries["burn_in"]
                which = grid.owners[cell], burn_in, is_twin
                if which not in simulations:
                    problem = (
                        make_linear_twin(grid.problem(cell)) if is_twin else grid.problem(cell)
                    )
                    key = keys[cell] + ("-twin" if is_twin else "")
                    dynamics = spec.make_uncentred_dynamics(problem)
                    simulations[which] = _Simulation(index, is_twin, dynamics, burn_in, 0, key)
                steps = max(simulations[which].steps, entries["steps"])
                simulations[which] = simulations[which]._replace(steps=steps)
        return list(simulations.values())

    def _list_files(self, number: int) -> list[str]:
        names = (f"paths-{number}-{k}" for k in range(len(self.names) + 1))
        return [name for name in names if name in self.names]

    def _count_cells(self, number: int) -> int:
        """Return how many cells a batch had, with repeats, or 0 if no file of it can be read."""
        for name in self._list_files(number):
            try:
                return len(unpack(self._read(name)[_CHECKSUM_BYTES:])["log0"])
            except Exception:  # A damaged archive may fail in any way. Its checksum will, too.
                continue
        return 0

    def _add_batch(
        self, blocks: Blocks, number: int, members: list[_Simulation], size: int, spec: Spec
    ) -> None:
        """Adopt the files of one batch whose checksums match."""
        files = self._list_files(number)
        if not files:
            return
        dynamics, steps = members[0].dynamics, members[0].steps
        total, times = self.old.options["paths"], self.old.options["save_at"]
        footprint = measure_footprint(Stack(dynamics), spec.make_save_at(0), steps)
        of_paths = name_arrays(footprint.path, spec.statistics)
        of_log = name_arrays(footprint.row, spec.statistics)
        # The checksum has each array's shape but for its last axis. The indices have no other.
        shapes = [(size, *x.shape)[:-1] for x in of_paths.values()]
        shapes[0] = ()
        shapes += [(size, len(times), *x.shape[1:])[:-1] for x in of_log.values()]
        cells = [(member.first, member.is_twin) for member in members]
        path_bytes = size * (footprint.state + footprint.scratch)
        most = max(self.block_bytes // path_bytes, _FEWEST_PATHS)
        for name in files:
            content = self._read(name)
            k = int(name.rpartition("-")[2])
            # The paths were cut into equal ranges: as many as the memory needed, or as the files.
            cuts = ceil(total / most), len(files)
            ranges = [range(total * k // parts, total * (k + 1) // parts) for parts in cuts]
            ranges = [x for x in ranges if self._has_checksum(content, repr((cells, x, shapes)))]
            if not ranges:
                warn_of_damage(self.folder.path / "blocks" / name)
                continue
            stored = unpack(content[_CHECKSUM_BYTES:])
            block = Block(
                keys=[member.key for member in members],
                paths=[ranges[0].start, ranges[0].stop],
                t=int(stored["t"]),
                times=times[: stored["saved"]],
                state_bytes=len(content) if "paths0" in stored else 0,
                room=dynamics.room_for(steps),
                effort=str(stored["effort"]),
            )
            blocks.adopt(block, partial(self._read_arrays, name, list(of_paths), list(of_log)))

    def _read_arrays(self, name: str, of_paths: list[str], of_log: list[str]) -> Arrays:
        """Return an old block's arrays under today's names."""
        # The leaves were numbered in the order of `Paths` and `Log`, with every save time.
        stored = unpack(self._read(name)[_CHECKSUM_BYTES:])
        arrays = {x: stored[f"log{k}"][:, : stored["saved"]] for k, x in enumerate(of_log)}
        if "paths0" in stored:
            arrays |= {x: stored[f"paths{k}"] for k, x in enumerate(of_paths)}
        return arrays

    def _read(self, name: str) -> bytes:
        return self.folder.read(f"blocks/{name}") or b""

    def _has_checksum(self, content: bytes, about: str) -> bool:
        """Whether the file begins with the checksum of a block that is `about` this."""
        checksum, rest = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return checksum == sha256(self.identity + about.encode() + rest).digest()


def _group_simulations(simulations: list[_Simulation]) -> Iterator[list[_Simulation]]:
    """Group them by structure, and then by burn-in and horizon, in the order of the grid."""
    groups: dict[Any, dict] = defaultdict(lambda: defaultdict(list))
    for simulation in simulations:
        # That release kept two function objects apart, even if they computed the same.
        structure = describe_structure(simulation.dynamics), list_origins(simulation.dynamics)
        groups[structure][simulation.burn_in, simulation.steps].append(simulation)
    return (group for alike in groups.values() for group in alike.values())


def _find_stand_ins(stored: Description) -> list[Entries]:
    models = (cell for cell in stored.cells.values() if cell.get("noise") == "PlugInNoise")
    return list({json.dumps(cell[_PROBE]): cell for cell in models}.values())


def _read_solution(old: Entries) -> Solution:
    """Return the solution that a stand-in's parameters hold."""
    names = "objective.minimizer", "noise.nu", "objective.H", "noise.S", "noise.Q", "noise.C0"
    theta, nu, H, S, Q, C0 = (np.array(old[name]) for name in names)
    loading = 0.0 if old["error"] == "NoError" else old["error.loading"]
    return Solution(theta, nu, H, np.broadcast_to(loading, (len(H), len(nu))), S, Q, C0)


def _describe_as_stand_in(cell: Entries, problem: Any, old: Entries) -> Entries:
    """Return a `DataProblem`'s entries as release 0.1 would have written them."""

    def is_kept(name: str) -> bool:
        if fingerprint.is_code(name):
            return not name.startswith(("the model", "the rows"))
        return name.partition(".")[0].partition("[")[0] not in _RENAMED

    error = problem.centre_error(problem.truth.nu, problem.truth.M)
    arrays = {f"noise.sampler[{k}]": x for k, x in enumerate(jax.tree.leaves(problem.rows))}
    parts = describe_parts({"noise.model": problem.model, "error": error} | arrays)
    entries = Entries((name, x) for name, x in old.items() if name.startswith(_SOLUTION_ENTRIES))
    entries |= {name: old[name] for name in ("noise", "noise.sampler", _PROBE)}
    entries |= parts | {name: x for name, x in cell.items() if is_kept(name)}
    entries.defaults = cell.defaults | parts.defaults
    return entries


def _matches_probe(problem: DataProblem, solution: Solution, probed: list) -> bool:
    """Whether the problem has the noise that a stand-in had at its fixed points."""
    with on_host(), use_precision(FLOAT64):
        oracle = DataOracle.from_problem(cast(problem, FLOAT64))
        return fingerprint.values_agree(probed, jax.device_get(_probe(oracle, solution)).tolist())


@jax.jit
def _probe(oracle: DataOracle, solution: Solution) -> Array:
    """Return that release's noise at its fixed points: g − H (θ − θ*) at ν*, and ε."""
    waves = np.sin(np.arange(1, 1 + _POINTS * (oracle.p + oracle.q)) ** 2).reshape(_POINTS, -1)
    offsets = np.geomspace(1e-2, 1e3, _POINTS)[:, None] * waves[:, : oracle.p]
    index = jnp.arange(_POINTS, dtype=jnp.uint32)

    def compute_noise(offset: Array, draw: Any) -> Array:
        _, row = oracle.next_rows(None, draw.noise, FLOAT64)
        xi = oracle.model.g(solution.theta + offset, solution.nu, row) - solution.H @ offset
        return jnp.concatenate([xi, oracle.model.phi(row, FLOAT64) - solution.nu])

    draws = oracle.draws(QuadStream(index[:2], index[0], index))
    return jax.vmap(compute_noise, (0, -1))(offsets, draws[0])
