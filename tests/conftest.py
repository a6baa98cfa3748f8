import gc
import os
from pathlib import Path

import jax
import pytest

pytest_plugins = ["tests.time_limit"]

jax.config.update("jax_numpy_rank_promotion", "raise")

# JAX's caches hold millions of objects, so a full collection is slow and frees little.
gc.set_threshold(20_000, 20, 20)

# Compiling is most of the tests' time. The workers, and the commands that they start, share it.
CACHE = os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".jax_cache")
)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_compilation_cache_dir", CACHE)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

# XLA splits a program to compile it on several threads, but there is a worker on each core already.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

# Most tests are of logic, on a few paths and steps, so they skip LLVM's optimisation. Those that
# test rounding or run for long keep it: they are marked `optimized`, or are in one of these files.
OPTIMIZED_FILES = {
    "test_docs.py",
    "test_examples.py",
    "test_h100.py",
    "test_long_horizons.py",
    "test_processes.py",
    "test_update.py",
    "test_variates.py",
}
# JAX leaves that setting out of the keys of its caches in memory. This puts it in, so that an
# optimized test never gets a program that another test compiled.
optimization_key = jax.make_user_context(default_value=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    optimized = item.path.name in OPTIMIZED_FILES or bool(item.get_closest_marker("optimized"))
    jax.config.update("jax_disable_most_optimizations", not optimized)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not optimized)  # for a test's commands
    with optimization_key(optimized):
        return (yield)


@pytest.fixture
def x64():
    """Switch x64 on as a user does: for the whole process."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles, or loads a program from the cache."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
