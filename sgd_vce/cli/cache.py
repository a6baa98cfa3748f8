"""Keep compiled programs on disk, so that a command's second run need not wait for them."""

import warnings
from contextlib import suppress

import jax
import platformdirs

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
