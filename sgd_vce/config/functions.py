"""Load the user's functions that an experiment file names as "file.py:function"."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..core.closures import Pinned
from ..core.inputs import brief


class FunctionLoader:
    """Finds files relative to `folder`, and runs each of them once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.modules: dict[Path, dict[str, Any]] = {}
        self.functions: dict[tuple[str, str], Callable] = {}

    def __call__(self, key: str, target: Any) -> Callable:
        """The same object each time, so that cells which name one function compile once."""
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
        if path not in self.modules:
            sys.path.append(str(path.parent))  # Like a script, it may import its neighbours.
            with _blamed_on(key, path):
                self.modules[path] = runpy.run_path(str(path))
        if not callable(function := self.modules[path].get(name)):
            raise ValueError(f"{key} names {name}, but {file} has no such function; define it")
        pinned = Pinned.of(function)

        def blamed(*arguments: Any) -> Any:
            with _blamed_on(key, path):
                return pinned(*arguments)

        return blamed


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
