"""JAX's global settings that change results, fixed for a study's own work and left as they are for its caller."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Iterator

import jax
from jax._src import config

_entered = threading.local()


@contextlib.contextmanager
def fixed_settings() -> Iterator[None]:
    """JAX's defaults, in this thread only. They hold even if a plugin calls `jax.config.update`."""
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
    """A pool whose threads all have these settings."""

    def enter() -> None:
        _entered.settings = fixed_settings()  # It lasts as long as the thread.
        _entered.settings.__enter__()

    return concurrent.futures.ThreadPoolExecutor(threads, initializer=enter)
