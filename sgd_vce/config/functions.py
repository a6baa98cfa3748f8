"""Load the user's functions that an experiment file names as "file.py:function"."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Any

from ..core.inputs import brief

_IMPORTING = RLock()  # A sweep's theory may call a user's function while its simulation does.


class FunctionLoader:
    """Finds files relative to `folder`, and runs each of them once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.neighbours: dict[Path, _Neighbours] = {}
        self.modules: dict[Path, dict[str, Any]] = {}
        self.functions: dict[tuple[str, str], Callable] = {}

    def __call__(self, key: str, target: Any) -> Callable:
        """The same object each time, so that cells which name one function run together."""
        if (key, str(target)) not in self.functions:
            self.functions[key, str(target)] = self._load(key, target)
        return self.functions[key, str(target)]

    def _load(self, key: str, target: Any) -> Callable:
        file, _, name = (part.strip() for part in str(target).rpartition(":"))
        if not file.endswith(".py"):
            raise ValueError(f'{key} is {brief(target)}; give "file.py:function"')
        path = (self.folder / Path(file).expanduser()).resolve()
        if not path.is_file():
            raise ValueError(f"{key} names {path}, which is not a file; correct the path")
        neighbours = self.neighbours.setdefault(path.parent, _Neighbours(path.parent))
        if path not in self.modules:
            with _blamed_on(key, path), neighbours.importable():
                self.modules[path] = runpy.run_path(str(path))
        if not callable(function := self.modules[path].get(name)):
            raise ValueError(f"{key} names {name}, but {file} has no such function; define it")

        def blamed(*arguments: Any) -> Any:
            with _blamed_on(key, path), neighbours.importable():  # It may import when it is called.
                return function(*arguments)

        return blamed


class _Neighbours:
    """The modules in one folder. Like a script's, they come first, but only for its own files."""

    def __init__(self, folder: Path) -> None:
        self.search = [str(folder)]  # and whatever its files add to `sys.path`
        self.modules: dict[str, ModuleType] = {}

    @contextmanager
    def importable(self) -> Iterator[None]:
        with _IMPORTING:
            yield from self._on_the_path()

    def _on_the_path(self) -> Iterator[None]:
        path, before = list(sys.path), set(sys.modules)
        sys.path[:0] = self.search
        sys.modules.update({k: x for k, x in self.modules.items() if k not in before})
        try:
            yield
        finally:
            self.search += [entry for entry in sys.path if entry not in path + self.search]
            new = sys.modules.keys() - before
            own = {name for name in new if "." not in name and self._holds(name)}
            for name in filter(lambda name: name.partition(".")[0] in own, new):
                self.modules[name] = sys.modules.pop(name)
            sys.path[:] = path

    def _holds(self, name: str) -> bool:
        spec = getattr(sys.modules[name], "__spec__", None)
        places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
        return any(Path(x).parent == Path(folder) for x in places for folder in self.search)


@contextmanager
def _blamed_on(key: str, path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        where = f"line {lines[-1]} of {path.name}" if lines else path.name
        summary = str(error).partition("\n")[0]
        raise ValueError(
            f"{key} raised {type(error).__name__}: {summary}; correct {where}"
        ) from error
