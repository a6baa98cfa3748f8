"""Where the numbers were computed, and how long they took."""

import json
import platform
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version
from itertools import chain
from typing import Any

import xarray as xr

from ..engine.placement import Placement
from ..version import VERSION

_PLACES = ("device", "backend", "backend_reason")


@dataclass
class Effort:
    compile_seconds: float = 0.0
    run_seconds: float = 0.0
    path_steps: int = 0
    environments: list[dict[str, str]] = field(default_factory=list)

    @classmethod
    def of(cls, text: Any) -> "Effort":
        return cls(**json.loads(str(text)))

    @classmethod
    def of_results(cls, results: xr.Dataset) -> "Effort":
        run = results.attrs
        names = [name for name in (*_PLACES, *_versions()) if name in run]
        places = [{name: each} for name in names for each in run[name].split("; ")]
        work = round(run["path_steps_per_second"] * run["run_seconds"])
        return cls(float(run["compile_seconds"]), float(run["run_seconds"]), work, places)

    def times(self, share: float) -> "Effort":
        seconds = share * self.compile_seconds, share * self.run_seconds
        return Effort(*seconds, round(share * self.path_steps), list(self.environments))

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    def add(self, other: "Effort") -> None:
        self.compile_seconds += other.compile_seconds
        self.run_seconds += other.run_seconds
        self.path_steps += other.path_steps
        self.environments += [new for new in other.environments if new not in self.environments]

    def attributes(self) -> dict[str, Any]:
        """A sweep that was resumed elsewhere lists each device and version that took part."""
        return {
            name: "; ".join(dict.fromkeys(x[name] for x in self.environments if name in x))
            for name in dict.fromkeys(chain(*self.environments))
        } | {
            "compile_seconds": self.compile_seconds,
            "run_seconds": self.run_seconds,
            "path_steps_per_second": self.path_steps / (self.run_seconds or 1),
        }


def environment(placement: Placement, processes: int) -> dict[str, str]:
    others = f" in each of {processes} processes" if processes > 1 else ""
    return {"device": placement.name + others, **_versions()}


@cache
def _versions() -> dict[str, str]:
    libraries = {f"{name}_version": version(name) for name in ("jax", "jaxlib", "numpy")}
    return {"sgd_vce_version": VERSION, **libraries, "python_version": platform.python_version()}
