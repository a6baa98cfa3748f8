"""All that reads formats 1 and 2. They are converted in memory, as a folder opens.

Format 2 differs from today's only in that some of its work is outdated, which `outdated` judges.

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
from functools import partial
from hashlib import sha256
from itertools import count, product
from math import ceil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ..control_variate import linearised_twin
from ..core.arrays import FLOAT64, Array, cast, on_host, precision
from ..core.cache import structure_of
from ..core.functions import origins_of
from ..core.stack import Stack, group_equal
from ..engine.oracles import DataOracle
from ..engine.plan import measure_footprint
from ..engine.random import BlockStream
from ..engine.state import Dynamics
from ..model.closed_forms import Solution
from ..model.data_problem import DataProblem
from ..sweeps.batches import stack_dynamics
from ..sweeps.dataset import Sheet
from ..sweeps.estimates import mask_cells
from ..sweeps.spec import Spec
from . import fingerprint as code
from .blocks import Arrays, Block, Blocks, name_arrays, unpack
from .description import Description, Entries, describe, described
from .folder import FORMAT_VERSION, Folder, warn_of_damage
from .results import OLD_ESTIMATES, OLD_THEORY

_CHECKSUM_BYTES, _FEWEST_PATHS = 32, 64
_PROBE = "the noise's sampler" + code.FEW_POINTS
_OF_THE_SOLUTION = "objective", "noise.S", "noise.Q", "noise.C0", "noise.linear", "noise.nu"
_RENAMED = "model", "rows", "truth", "error"
_POINTS = 16


def upgrade_manifest(manifest: dict[str, Any], folder: Folder) -> tuple[dict, "Migration"]:
    """A spec.json in today's format, and what converts the rest of its folder."""
    is_old = manifest.get("format_version") == 1
    if is_old:
        manifest = {"spec": _upgrade_spec(manifest["spec"]), "format_1": manifest}
    if "format_1" not in manifest:
        return manifest, Migration()
    return manifest, _FromFormat1(manifest, folder, is_under_way=not is_old)


def upgrade_results(results: xr.Dataset) -> xr.Dataset:
    """The results in today's format."""
    if results.attrs["format_version"] == FORMAT_VERSION:
        return results
    every_cell = json.dumps(list(range(results.p.size)))
    results = results.assign_attrs({OLD_ESTIMATES: every_cell, OLD_THEORY: every_cell})
    if results.attrs["format_version"] == 2:
        return results
    counts = results.attrs["paths"] * (results.t <= results.steps).broadcast_like(results.diverged)
    spec = json.dumps(_upgrade_spec(json.loads(results.attrs["spec"])))
    counts = counts.transpose(*results.diverged.dims)
    return results.assign(path_count=counts).assign_attrs(spec=spec)


def _upgrade_spec(document: dict[str, Any]) -> dict[str, Any]:
    """A spec in which each cell has its own horizon, burn-in and tracer."""
    rest, axes = dict(document), dict(document["axes"])
    tracer = rest.pop(code.TRACER, None)
    first = rest["problem"] | {name: rest[name][0] for name in ("steps", "burn_in")}

    def cell(point: tuple, own: dict[str, Any]) -> dict[str, Any]:
        horizon = {k: x for k, x in zip(axes, point, strict=True) if k in ("steps", "burn_in")}
        has_code = any(code.is_code(k) for k, x in (first | own).items() if x is not None)
        return own | horizon | {code.TRACER: tracer if has_code else None}

    cells = list(map(cell, product(*axes.values()), rest["cells"]))
    return rest | {"problem": first, "cells": cells, "probed_to": rest["save_at"][-1]}


class Migration:
    """What a store asks of its folder's first format. This one is for today's, and does nothing.

    Attributes:
        is_under_way: whether an earlier run has added work to a folder of an old format.
    """

    is_under_way = False

    def find_truths(self, spec: Spec) -> list[tuple[int, list]]:
        """The templates that must take a stored solution, with its arrays as lists."""
        return []

    def describe(self, spec: Spec, stored: Description) -> Description:
        """The spec's description, in the folder's terms."""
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
    def __init__(self, manifest: dict[str, Any], folder: Folder, is_under_way: bool) -> None:
        old = manifest["format_1"]
        self.folder, self.is_under_way = folder, is_under_way
        self.identity = sha256(json.dumps(old).encode()).digest()
        self.block_bytes = old["limits"]["block_bytes"]
        self.old = Description.of(_upgrade_spec(old["spec"]))
        self.stand_ins = _find_stand_ins(Description.of(manifest["spec"]))
        self.names = {name.removeprefix("blocks/") for name in folder.names("blocks/*-*")}

    def find_truths(self, spec: Spec) -> list[tuple[int, list]]:
        truths = []
        for template in np.unique(spec.grid.templates).tolist() if self.stand_ins else ():
            problem = spec.grid.problem(template)
            if not isinstance(problem, DataProblem) or problem.truth is not None:
                continue
            is_drawn_as_then = problem.rows.counts == (0, 0, 1)
            for old in self.stand_ins if is_drawn_as_then else ():
                solution = _read_solution(old)
                fits = solution.M.shape == problem.dimensions
                if fits and _agrees(problem, solution, old[_PROBE]):
                    truths.append((template, [x.tolist() for x in solution if x is not None]))
                    break
        return truths

    def describe(self, spec: Spec, stored: Description) -> Description:
        asked = describe(spec, stored.options["probed_to"])
        olds = {_read_solution(old).theta.tobytes(): old for old in self.stand_ins}
        cells = dict(asked.cells)
        for cell, (point, entries) in enumerate(asked.cells.items()):
            truth = spec.grid.truths.get(int(spec.grid.templates[cell]))
            if truth is not None:
                old = olds[truth.theta.tobytes()]
                cells[point] = _rename(entries, spec.grid.problem(cell), old)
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
                if self._matches(content, str(index)):
                    rows = {k: x[None] for k, x in unpack(content[_CHECKSUM_BYTES:]).items()}
                    blocks.adopt(Block(keys=[keys[cell]]), rows.copy)

    def add_paths(self, blocks: Blocks, spec: Spec, asked: Description) -> None:
        """They can be found only for a sweep that has all of the old cells."""
        places = self._find_places(spec, asked)
        if min(places) < 0 or not spec.paths:
            return
        numbers = count()
        for group in _group(self._list_simulations(spec, asked, places)):
            size = len(group)
            while group:
                number = next(numbers)
                size = self._count_cells(number) or size
                self._add_batch(blocks, number, group[:size], size, spec)
                group = group[size:]

    def _find_places(self, spec: Spec, asked: Description) -> list[int]:
        """Of each old cell's problem in the new grid, or -1."""
        axes = [x for x in asked.axes | self.old.axes if x != "steps" or x in spec.grid.reads]
        places = {point: k for k, point in enumerate(asked.points(axes))}
        return [places.get(point, -1) for point in self.old.points(axes)]

    def _list_simulations(self, spec: Spec, asked: Description, places: list[int]) -> list:
        grid, keys = spec.grid, asked.keys(spec.grid.reads, places)
        simulations: dict[tuple, _Simulation] = {}
        for index, (cell, entries) in enumerate(zip(places, self.old.cells.values(), strict=True)):
            for is_twin in (False, True) if spec.control_variate else (False,):
                which = grid.owners[cell], entries["burn_in"], is_twin
                if which not in simulations:
                    problem = linearised_twin(grid.problem(cell)) if is_twin else grid.problem(cell)
                    key = keys[cell] + ("-twin" if is_twin else "")
                    dynamics = spec.blank(problem)
                    simulations[which] = _Simulation(index, is_twin, dynamics, which[1], 0, key)
                steps = max(simulations[which].steps, entries["steps"])
                simulations[which] = simulations[which]._replace(steps=steps)
        return list(simulations.values())

    def _list_files(self, number: int) -> list[str]:
        names = (f"paths-{number}-{k}" for k in range(len(self.names) + 1))
        return [name for name in names if name in self.names]

    def _count_cells(self, number: int) -> int:
        """A batch's cells with their repeats, or 0 if no file of it can be read."""
        for name in self._list_files(number):
            try:
                return len(unpack(self._read(name)[_CHECKSUM_BYTES:])["log0"])
            except Exception:  # A damaged archive may fail in any way. Its checksum will, too.
                continue
        return 0

    def _add_batch(
        self, blocks: Blocks, number: int, members: list[_Simulation], size: int, spec: Spec
    ) -> None:
        files = self._list_files(number)
        if not files:
            return
        dynamics, steps = members[0].dynamics, members[0].steps
        total, times = self.old.options["paths"], self.old.options["save_at"]
        footprint = measure_footprint(Stack(dynamics), spec.save_at(0), steps)
        of_paths = name_arrays(footprint.path, spec.statistics)
        of_log = name_arrays(footprint.row, spec.statistics)
        # The checksum has each array's shape but for its last axis. The indices have no other.
        shapes = [(size, *x.shape)[:-1] for x in of_paths.values()]
        shapes = [
            (),
            *shapes[1:],
            *((size, len(times), *x.shape[1:])[:-1] for x in of_log.values()),
        ]
        cells = [(member.first, member.is_twin) for member in members]
        path_bytes = size * (footprint.state + footprint.scratch)
        most = max(self.block_bytes // path_bytes, _FEWEST_PATHS)
        for name in files:
            content, k = self._read(name), int(name.rpartition("-")[2])
            cuts = ceil(total / most), len(files)
            ranges = [range(total * k // parts, total * (k + 1) // parts) for parts in cuts]
            ranges = [x for x in ranges if self._matches(content, repr((cells, x, shapes)))]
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
        """The leaves were numbered in the order of `Paths` and `Log`, with every save time."""
        stored = unpack(self._read(name)[_CHECKSUM_BYTES:])
        log = {x: stored[f"log{k}"][:, : stored["saved"]] for k, x in enumerate(of_log)}
        return log | {x: stored[f"paths{k}"] for k, x in enumerate(of_paths) if "paths0" in stored}

    def _read(self, name: str) -> bytes:
        return self.folder.read(f"blocks/{name}") or b""

    def _matches(self, content: bytes, about: str) -> bool:
        checksum, rest = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return checksum == sha256(self.identity + about.encode() + rest).digest()


def _group(simulations: list[_Simulation]) -> Iterator[list[_Simulation]]:
    """By structure, and within that by burn-in and horizon, each in the order of the grid."""
    groups: dict[Any, dict] = defaultdict(lambda: defaultdict(list))
    for simulation in simulations:
        # That release kept two function objects apart, even if they computed the same.
        structure = structure_of(simulation.dynamics), origins_of(simulation.dynamics)
        groups[structure][simulation.burn_in, simulation.steps].append(simulation)
    return (group for alike in groups.values() for group in alike.values())


def _find_stand_ins(stored: Description) -> list[Entries]:
    models = (own for own in stored.cells.values() if own.get("noise") == "PlugInNoise")
    return list({json.dumps(own[_PROBE]): own for own in models}.values())


def _read_solution(old: Entries) -> Solution:
    theta, nu, H = (np.array(old[x]) for x in ("objective.minimizer", "noise.nu", "objective.H"))
    M = np.broadcast_to(
        old["error.loading"] if old["error"] != "NoError" else 0.0, (len(H), len(nu))
    )
    return Solution(theta, nu, H, M, *(np.array(old[f"noise.{x}"]) for x in ("S", "Q", "C0")))


def _rename(own: Entries, problem: Any, old: Entries) -> Entries:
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
