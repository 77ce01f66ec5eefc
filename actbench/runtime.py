"""JAX's settings for a thread and for the whole process.

This is the only module that imports from `jax._src`, for five things that JAX offers no public way to do: to fix two
settings in one thread, to maintain the entries of the compilation cache, to give LLVM an option for one program, to
use the GPU compiler without a card, and to ask whether any device is open.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import importlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax._src import compilation_cache, compiler, config, xla_bridge
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental.compilation_cache.compilation_cache import reset_cache, set_cache_dir
from jax.extend import backend

from actbench.cards import PLUGIN
from actbench.config import ExecutionSettings
from actbench.environ import configure_gpu_memory, variables
from actbench.store.files import cache_folder, names_in

MOST_CACHED_BYTES = 2**31
COMPILE_SECONDS = "compile-seconds"
"""The cache's folder for the time that each program took to compile."""
_SECONDS_BETWEEN_TRIMS = 60
_BLOCK_BYTES = 4096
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
    configure_gpu_memory()
    if execution.cpu_optimizations:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    keep_compiled_programs()


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    """Within this context JAX opens only the CPU, and afterwards it may open accelerators again.

    Devices that are open already stay in use. JAX_PLATFORMS is left alone, since child processes would inherit it.
    """
    configure_gpu_memory()  # JAX reads those variables as it opens the CPU, and keeps them for a later GPU.
    platforms = jax.config.values["jax_platforms"]
    if platforms == "cpu" or xla_bridge.backends_are_initialized():
        yield
        return
    jax.config.update("jax_platforms", "cpu")
    try:
        yield
    finally:
        if xla_bridge.backends_are_initialized():
            # JAX chooses its platforms once, unless they are cleared. With the same CPU client, arrays stay usable.
            cpu = backend.get_backend("cpu")
            backend.clear_backends()
            backend.register_backend_factory("cpu", lambda: cpu, fail_quietly=False)
        jax.config.update("jax_platforms", platforms)


def keep_compiled_programs() -> None:
    """Keep compiled programs between processes, unless the user has given JAX a cache of their own."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = cache_folder("compiled")
        set_cache_dir(str(folder))
        # By default only programs that take over a second are kept, which is few of ours.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        reset_cache()
        compilation_cache.get_executable_and_time = _maintaining(compilation_cache.get_executable_and_time, folder)


def _maintaining(read: Callable[..., Any], folder: Path) -> Any:
    """Wrap JAX's reader of cache entries, to keep the entries in this folder whole and within `MOST_CACHED_BYTES`.

    JAX neither writes an entry atomically nor ever replaces one, and it has no public hook for this. So after a kill or
    a full disk, every later process would compile that program again. Its own limit on the size reads every entry's
    age for each write, under a lock that all of a cluster's workers would share.
    """
    next_trim = -math.inf

    def read_and_maintain(key: str, *args: Any, **kwargs: Any) -> Any:
        nonlocal next_trim
        if jax.config.values["jax_compilation_cache_dir"] != str(folder):
            return read(key, *args, **kwargs)
        entry = folder / f"{key}-cache"
        try:
            executable, seconds = read(key, *args, **kwargs)
        except Exception:
            executable = seconds = None
            with contextlib.suppress(OSError):
                entry.unlink()
        if executable is not None:
            mark_used(entry)
        elif time.monotonic() >= next_trim:  # The cache grows only after a miss.
            next_trim = time.monotonic() + _SECONDS_BETWEEN_TRIMS
            _trim([folder, folder.with_name(COMPILE_SECONDS)])
        return executable, seconds

    return read_and_maintain


def mark_used(file: Path) -> None:
    """Make a cached file the last to be deleted. Many file systems keep no time of access."""
    with contextlib.suppress(OSError):
        os.utime(file)


def _trim(folders: Sequence[Path]) -> None:
    """Delete the files that have gone unused for longest, until the rest are within the limit."""
    files = []
    for file in (folder / name for folder in folders for name in names_in(folder)):
        with contextlib.suppress(OSError):  # Another process may be deleting files too.
            facts = file.stat()
            files.append((facts.st_mtime, max(facts.st_size, _BLOCK_BYTES), file))
    kept = 0
    for _, size, file in sorted(files, reverse=True):
        if (kept := kept + size) > MOST_CACHED_BYTES:
            with contextlib.suppress(OSError):
                file.unlink()


_LOOPING_ATOMICS = ("0.10.2", "0.11.0")
_LLVM_OPTION = "xla_backend_extra_options"


@functools.cache
def native_atomics() -> dict[str, Any]:
    """Return the compiler options with which an NVIDIA card sums an embedding's gradient by its own atomic addition.

    Two versions of jaxlib otherwise emit a compare-and-swap loop, which is hundreds of times slower for a frequent
    token. The cure is an option of LLVM. JAX takes those only from XLA_FLAGS, for all programs and before it starts, so
    this teaches it to take one among a program's options.
    """
    if jaxlib.__version__ not in _LOOPING_ATOMICS:
        return {}
    make_options = compiler.get_compile_options

    def with_llvm_option(*args: Any, **kwargs: Any) -> Any:
        options = make_options(*args, **kwargs)
        overrides = dict(options.env_option_overrides)
        if (name := overrides.pop(_LLVM_OPTION, None)) is None:
            return options
        options.env_option_overrides = list(overrides.items())
        # Protocol buffers merge when they are joined. This one sets only a key in the map
        # executable_build_options.debug_options.xla_backend_extra_options, whose field numbers are 3, 3 and 500.
        message = name.encode()
        for tag in (b"\x0a", b"\xa2\x1f", b"\x1a", b"\x1a"):
            message = tag + bytes([len(message)]) + message
        return options.ParseFromString(options.SerializeAsString() + message)

    compiler.get_compile_options = with_llvm_option
    return {_LLVM_OPTION: "-nvptx-allow-ftz-atomics"}


_loading_plugin = threading.Lock()


def load_cuda_compiler() -> None:
    """Make JAX ready to compile for cards that are not there."""
    with _loading_plugin:
        xla_bridge.backends()  # JAX looks for plugins once, and must not find this one a second time.
        if "cuda" not in xla_bridge._backend_factories:
            _register_compiler()
        _allow_wide_heads()


def _register_compiler() -> None:
    """Register the CUDA plugin for compiling only, with a JAX that has started without it.

    Either `cards.defer_cuda_plugin` kept it back, or it gave up since it found a card but no libraries to run on it.
    """

    def refuse() -> None:
        raise RuntimeError("the CUDA plugin was loaded only to compile")

    sys.modules.pop(PLUGIN, None)
    with variables({"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}):  # It asks for libraries that only running needs.
        importlib.import_module(PLUGIN).initialize()
    cuda = xla_bridge._backend_factories["cuda"]
    xla_bridge._backend_factories["cuda"] = dataclasses.replace(cuda, factory=refuse, fail_quietly=True)
    # These tell the compiler how to divide calls such as cuDNN's attention over several cards.
    for callback in xla_bridge._plugin_callbacks:
        callback(c_api=cuda.c_api)


@functools.cache
def _allow_wide_heads() -> None:
    """Where no card is open, leave the choice of cuDNN's attention to `Kernels`, which knows the target.

    JAX asks the open card whether it takes heads wider than 128, and refuses them if there is none.
    """
    has_capability = fused_attention_stablehlo.check_compute_capability

    def allows(capability: str) -> bool:
        return backend.get_backend().platform != "gpu" or has_capability(capability)

    fused_attention_stablehlo.check_compute_capability = allows
