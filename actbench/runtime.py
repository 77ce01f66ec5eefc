"""JAX's settings for a thread and for the whole process.

This is the only module that imports from `jax._src`, for two things that JAX offers no public way to do: to fix two
settings in one thread, and to replace a damaged entry of the compilation cache.
"""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache, config
from jax.experimental.compilation_cache.compilation_cache import reset_cache, set_cache_dir

from actbench.config import ExecutionSettings
from actbench.store import cache_folder

_entered = threading.local()


@contextlib.contextmanager
def fixed_settings() -> Iterator[None]:
    """Within this context, this thread uses JAX's default settings, even if a plugin has called `jax.config.update`.

    All work that traces a program runs under it, so that a run's result depends on its ID alone.
    """
    with (
        jax.enable_x64(False),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        jax.default_matmul_precision(None),
        # These two have no public context.
        config.random_seed_offset(0),
        config.use_high_dynamic_range_gumbel(False),
    ):
        yield


def thread_pool(threads: int) -> concurrent.futures.ThreadPoolExecutor:
    """Return a pool whose threads all run under `fixed_settings`."""

    def enter() -> None:
        _entered.settings = fixed_settings()  # It lasts as long as the thread.
        _entered.settings.__enter__()

    return concurrent.futures.ThreadPoolExecutor(threads, initializer=enter)


def configure_jax(execution: ExecutionSettings) -> None:
    """Apply the settings that hold for the whole process. Call it before JAX first uses a device.

    With the CPU's optimisations each run computes on its own thread, which spares a hand-over between threads for every
    chunk. JAX reads that setting when it first uses the CPU, so in a process that already has, it changes nothing.
    """
    if execution.cpu_optimizations:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    keep_compiled_programs()


def keep_compiled_programs() -> None:
    """Keep compiled programs between processes, unless the user has given JAX a cache of their own."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = cache_folder("compiled")
        set_cache_dir(str(folder))
        # By default only programs that take over a second are kept, which is few of ours.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        reset_cache()
        compilation_cache.get_executable_and_time = _repairing(compilation_cache.get_executable_and_time, folder)


def _repairing(read: Callable[..., Any], folder: Path) -> Any:
    """Wrap JAX's reader of cache entries, so that an entry in this folder that cannot be loaded is written anew.

    JAX neither writes an entry atomically nor ever replaces one, and it has no public hook for this. So after a kill or
    a full disk, every later process would compile that program again.
    """

    def read_or_remove(key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return read(key, *args, **kwargs)
        except Exception:
            if jax.config.values["jax_compilation_cache_dir"] != str(folder):
                raise
            with contextlib.suppress(OSError):
                (folder / f"{key}-cache").unlink()
            return None, None

    return read_or_remove
