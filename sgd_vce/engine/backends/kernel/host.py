"""Runs a kernel's text on a CPU, through the host's C++ compiler, so that it can be tested."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jax

from .limits import Unsupported
from .program import Program

_HANDLER = (files(__package__) / "handler.h").read_text()
_FLAGS = ("-std=c++17", "-O1", "-w", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC")
_compiling = threading.Lock()  # XLA refuses a second handler of one name.


def launcher(program: Program, results: Sequence[jax.ShapeDtypeStruct]) -> Callable[..., Any]:
    with _compiling:
        return jax.ffi.ffi_call(_target(program.source.text), results)


@cache
def _target(text: str) -> str:
    """Compile and register a handler. Its name is its text's hash, as JAX's disk cache needs."""
    whole = text + _HANDLER
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    with tempfile.TemporaryDirectory() as folder:  # Only this user can write there.
        library = str(Path(folder, "kernel.so"))
        command = [*compiler, *_FLAGS, "-I", jax.ffi.include_dir(), "-xc++", "-", "-o", library]
        try:
            subprocess.run(command, input=whole, capture_output=True, text=True, check=True)
            handler = ctypes.CDLL(library).handler
        except subprocess.CalledProcessError as error:
            raise Unsupported(f"the C++ compiler failed: {error.stderr[:1000]}") from error
        except OSError as error:
            raise Unsupported(f"the kernel could not be built on this host: {error}") from error
    name = f"sgd_vce_kernel_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name
