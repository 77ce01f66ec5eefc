"""Compiles a function of one run for a run or a stack, under fixed JAX settings and through a cache on disk."""

import collections
import concurrent.futures
import contextlib
import functools
import hashlib
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax._src import config
from jax.sharding import NamedSharding, PartitionSpec

from actbench import activity
from actbench.config import ExecutionSettings
from actbench.errors import ActbenchError
from actbench.runtime import keep_compiled_programs
from actbench.store import cache_folder, write_bytes
from actbench.target import Target, local_cores
from actbench.training.backend import Backend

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


_by_program: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)
"""Arms often have a program in common. With this lock one of them compiles it, and the others find it in the cache."""
_this_thread = threading.local()


def _note_cache_hit(event: str, **_: Any) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _this_thread.was_cached = True


jax.monitoring.register_event_listener(_note_cache_hit)


def backend_for(target: Target, execution: ExecutionSettings) -> Backend:
    if execution.cpu_optimizations and target.is_cpu:
        from actbench.training.cpu import CpuBackend

        return CpuBackend(target)
    return Backend(target, execution.deterministic)


def configure_jax(execution: ExecutionSettings) -> None:
    if execution.cpu_optimizations:
        from actbench.training.cpu import dispatch_synchronously

        dispatch_synchronously()
    keep_compiled_programs()


@contextlib.contextmanager
def compiling_ahead(compilations: Iterable[Callable[[], object]]) -> Iterator[None]:
    """Compile in this order, on every core. A failure is left for the program's first call to meet and report."""
    pool = thread_pool(local_cores())
    try:
        for compilation in compilations:
            pool.submit(compilation)
        yield
    except BaseException as error:
        # A compilation cannot be interrupted, and a user who asks to stop should not have to wait for one.
        pool.shutdown(wait=isinstance(error, Exception), cancel_futures=True)
        raise
    pool.shutdown()


def abstract(tree: Any, sharding: jax.sharding.Sharding | None = None, leading: tuple[int, ...] = ()) -> Any:
    """The shapes and types of a tree, with `leading` axes before its own, for compiling before its arrays exist."""

    def described(array: Any) -> jax.ShapeDtypeStruct:
        dtype = array.dtype if isinstance(array, jax.ShapeDtypeStruct) else jax.typeof(array).dtype
        return jax.ShapeDtypeStruct((*leading, *array.shape), dtype, sharding=sharding)

    return jax.tree.map(described, tree)


_copies: dict[tuple[int, jax.sharding.Sharding | None], jax.Array] = {}
_copying = threading.Lock()


def resident(array: Any, sharding: jax.sharding.Sharding | None = None) -> jax.Array:
    """The device's one copy of a host array, shared by all arms for as long as the array lives."""
    key = id(array), sharding
    with _copying:
        if key not in _copies:
            _copies[key] = jax.device_put(array, sharding, may_alias=False)
            weakref.finalize(array, _copies.pop, key)
        return _copies[key]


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
        target: Target,
        *,
        donate: bool = False,
        sharding: jax.sharding.Sharding | Callable[[Any], Any] | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """`sharding` places the results on several devices, or gives each array's place. `options` are XLA's."""

        def over_lanes(*args: Any) -> Any:
            own, shared = args[:per_run], args[per_run:]
            if stacked:
                return jax.vmap(lambda own: function(*own, *shared))(own)
            result = function(*jax.tree.map(lambda array: array[0], own), *shared)
            result = jax.tree.map(lambda array: array[None], result)
            if callable(sharding):
                return jax.lax.with_sharding_constraint(result, jax.tree.map(sharding, result))
            return result

        for_all = None if callable(sharding) else sharding
        self.jitted = jax.jit(over_lanes, donate_argnums=(0,) if donate else (), out_shardings=for_all)
        self._target = target
        self._options = options
        self._sharding = sharding
        self._tracing, self._compiling = threading.Lock(), threading.Lock()
        self._traced: jax.stages.Traced | None = None
        self._compiled: jax.stages.Compiled | None = None
        self.compile_seconds: float | None = None
        """What compiling took, now or when the program went into the cache. None if that is not known."""

    def results(self, *args: Any) -> Any:
        """The shapes and types of its results. The arguments may be abstract, here and in `compile`."""
        sharding, arrays = self._sharding, self._trace(*args).out_info
        return jax.tree.map(lambda array: abstract(array, sharding(array) if callable(sharding) else sharding), arrays)

    def lower(self, *args: Any) -> jax.stages.Lowered:
        """Lower the function for its target, whose devices need not be there."""
        return self._trace(*args).lower(lowering_platforms=self._target.lowering_platforms)

    def compile(self, *args: Any) -> jax.stages.Compiled:
        if not self._target.devices:
            raise ActbenchError(f"a program for {self._target.name} cannot be compiled, since that device is not here")
        with self._compiling:
            if self._compiled is None:
                lowered = self.lower(*args)
                key = hashlib.sha256(f"{self._target.name}{self._options}{lowered.as_text()}".encode()).hexdigest()
                with activity.doing("compiling"), _by_program[key]:
                    began, _this_thread.was_cached = time.perf_counter(), False
                    self._compiled = lowered.compile(self._options)
                    self.compile_seconds = _noted(key, None if _this_thread.was_cached else time.perf_counter() - began)
            return self._compiled

    def _trace(self, *args: Any) -> jax.stages.Traced:
        with self._tracing:
            self._traced = self._traced or self.jitted.trace(*args)
            return self._traced

    def __call__(self, *args: Any) -> Any:
        return (self._compiled or self.compile(*args))(*args)


def _noted(key: str, seconds: float | None) -> float | None:
    """Keep a compilation's time beside the cache, or look it up for a program that came from there."""
    file = cache_folder("compile-seconds") / key
    with contextlib.suppress(OSError, ValueError):
        if seconds is None:
            return float(file.read_text())
        write_bytes(file, str(seconds).encode())
    return seconds


@dataclass(frozen=True)
class Placement:
    """With several devices, a stack divides its lanes among them, and a single run divides its batch.

    With one device, every sharding is None.
    """

    backend: Backend
    stacked: bool
    devices: int
    shards_state: bool = False
    """Whether a single run also divides each of its matrices, in the parameters and in the optimiser's state."""

    @functools.cached_property
    def divided(self) -> NamedSharding | None:
        """Splits the first axis over the devices."""
        return self._sharding(PartitionSpec("devices"))

    @functools.cached_property
    def shared(self) -> NamedSharding | None:
        """Gives every device a copy."""
        return self._sharding(PartitionSpec())

    @property
    def lanes(self) -> NamedSharding | None:
        """For an array with one row per lane."""
        return self.divided if self.stacked else self.shared

    def of(self, tree: Any) -> Any:
        """The shardings of arrays that have one row per lane, as `jax.device_put` takes them."""
        return jax.tree.map(self._by_shape, tree) if self._divides_matrices else self.lanes

    def function(
        self, function: Callable[..., Any], per_run: int = 1, donate: bool = False, **kind: bool
    ) -> LaneFunction:
        """`kind` is as for the backend's `compiler_options`."""
        options = self.backend.compiler_options(**kind)
        sharding = self._by_shape if self._divides_matrices else self.lanes
        return LaneFunction(
            function, per_run, self.stacked, self.backend.target, donate=donate, sharding=sharding, options=options
        )

    @property
    def _divides_matrices(self) -> bool:
        return self.shards_state and not self.stacked and self.devices > 1

    def _by_shape(self, array: Any) -> NamedSharding | None:
        """Splits the longest axis that divides. The shape alone decides, so a matrix and its moments lie alike."""
        axes = [axis for axis in range(1, array.ndim) if array.shape[axis] % self.devices == 0]
        if array.ndim < 3 or not axes:
            return self.shared
        return self._sharding(PartitionSpec(*[None] * max(axes, key=lambda axis: array.shape[axis]), "devices"))

    def _sharding(self, spec: PartitionSpec) -> NamedSharding | None:
        return NamedSharding(self.backend.target.mesh(self.devices), spec) if self.devices > 1 else None
