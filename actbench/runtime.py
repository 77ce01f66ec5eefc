"""JAX's settings for the whole process."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

from actbench.store import cache_folder


def keep_compiled_programs() -> None:
    """Keep compiled programs between processes, unless the user has given JAX a cache of their own."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = cache_folder("compiled")
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # By default only programs that take over a second are kept, which is few of ours.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()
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
