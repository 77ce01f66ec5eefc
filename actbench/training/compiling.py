"""Compiling: once per program, for one run or a stack of them, through a cache on disk."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from actbench.config import ExecutionSettings
from actbench.store import cache_folder
from actbench.training.backend import Backend


def backend_for(execution: ExecutionSettings) -> Backend:
    if execution.cpu_optimizations and jax.default_backend() == "cpu":
        from actbench.training.cpu import CpuBackend

        return CpuBackend()
    return Backend(execution.deterministic)


def configure_jax(execution: ExecutionSettings | None = None) -> None:
    """Keep compiled programs between processes, unless the user has given JAX a cache of their own."""
    if execution and execution.cpu_optimizations:
        from actbench.training.cpu import dispatch_synchronously

        dispatch_synchronously()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        # By default only programs that take over a second are kept, which is few of ours.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()
        # JAX does not write entries atomically. One that is half written is compiled again, which is all it takes.
        warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry")


@contextlib.contextmanager
def without_compilation_cache() -> Iterator[None]:
    """Compile for real, as timing a compilation requires."""

    def switch(enabled: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()

    before = jax.config.values["jax_enable_compilation_cache"]
    switch(False)
    try:
        yield
    finally:
        switch(before)


class LaneFunction:
    """A function of one run, compiled to take several.

    The first `per_run` arguments and all results have a leading axis with one *lane* per run; the other arguments are
    shared. Stacked lanes go through `vmap`. Otherwise there is one lane, and the function runs as it is written.
    Threads that call it at once share one compilation.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        per_run: int,
        stacked: bool,
        *,
        donate: bool = False,
        sharding: jax.sharding.Sharding | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """`sharding` places the results on several devices, and `options` are XLA's."""

        def over_lanes(*args: Any) -> Any:
            own, shared = args[:per_run], args[per_run:]
            if stacked:
                return jax.vmap(lambda own: function(*own, *shared))(own)
            result = function(*jax.tree.map(lambda array: array[0], own), *shared)
            return jax.tree.map(lambda array: array[None], result)

        self.jitted = jax.jit(over_lanes, donate_argnums=(0,) if donate else (), out_shardings=sharding)
        self._options = options
        self._lock = threading.Lock()
        self._compiled: jax.stages.Compiled | None = None

    def compile(self, *args: Any) -> jax.stages.Compiled:
        with self._lock:
            if self._compiled is None:
                self._compiled = self.jitted.lower(*args).compile(self._options)
            return self._compiled

    def __call__(self, *args: Any) -> Any:
        return (self._compiled or self.compile(*args))(*args)
