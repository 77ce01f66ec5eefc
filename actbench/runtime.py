"""JAX's settings for the whole process."""

import warnings

import jax
from jax.experimental.compilation_cache import compilation_cache

from actbench.store import cache_folder


def keep_compiled_programs() -> None:
    """Keep compiled programs between processes, unless the user has given JAX a cache of their own."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        # By default only programs that take over a second are kept, which is few of ours.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()
        # JAX does not write entries atomically. One that is half written is compiled again, which is all it takes.
        warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry")
