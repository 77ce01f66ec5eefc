"""Compiling."""

import collections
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
from jax.sharding import NamedSharding, PartitionSpec

from actbench import activity
from actbench.errors import ActbenchError
from actbench.models.kernels import Kernels
from actbench.runtime import thread_pool
from actbench.store import cache_folder, write_bytes
from actbench.target import Target, local_cores
from actbench.training.step import Learner, TrainState, train_step
from actbench.training.workload import Workload

Step = Callable[[TrainState, jax.Array, jax.Array, jax.Array], TrainState]
"""Takes the state, the number of the step and a batch."""
Loop = Callable[[Step, TrainState], TrainState]
"""Applies a step to each batch of a chunk."""

_DETERMINISTIC_OPTIONS: dict[str, Any] = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}
"""These forbid a GPU's atomic sums, and its choice of kernels by timing them."""


@dataclass(frozen=True)
class Backend:
    """A subclass may change speed and rounding, and nothing else: not the state's tree, a checkpoint or a run ID."""

    target: Target
    deterministic: bool = False

    def compiler_options(
        self, single_threaded: bool = False, minor: bool = False, remat: bool = False
    ) -> dict[str, Any] | None:
        """XLA's options. `single_threaded` says that other runs keep the rest of the CPU's cores busy.

        A `minor` program, such as initialisation, takes far longer to compile than it will ever run. One with
        `remat` must keep its barriers on a CPU, where XLA would otherwise recompute all blocks at once.
        """
        if remat and self.target.is_cpu:
            return {"xla_disable_hlo_passes": "cse_barrier_expander"}
        return _DETERMINISTIC_OPTIONS if self.deterministic and self.target.platform == "gpu" else None

    def kernels(self, workload: Workload) -> Kernels:
        """A user's loss or optimiser may take a second derivative of the model, which cuDNN's attention lacks."""
        capability, is_plain = self.target.compute_capability, not (workload.objective.plugin or workload.own_optimizer)
        cudnn = capability is not None and is_plain and not self.deterministic
        return Kernels(fused_attention=True, compute_capability=capability, cudnn=cudnn, recompute=True)

    def forward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of arrays that calls the model, in the form in which it is to be run or differentiated."""
        return function

    def run_steps(self, learner: Learner, state: TrainState, loop: Loop, solo: bool) -> TrainState:
        """The state after a chunk of steps. `solo` says that the run is neither stacked nor sharded."""
        return loop(functools.partial(train_step, learner), state)


_by_program: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)
"""Arms often have a program in common. With this lock one of them compiles it, and the others find it in the cache."""
_this_thread = threading.local()


def _note_cache_hit(event: str, **_: Any) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _this_thread.was_cached = True


jax.monitoring.register_event_listener(_note_cache_hit)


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
