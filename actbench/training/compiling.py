"""Compiling a function of one run for a target: its kernels and options, its lanes, and its sharding over devices."""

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
from actbench.runtime import COMPILE_SECONDS, mark_used, native_atomics, thread_pool
from actbench.store import cache_folder, write_bytes
from actbench.target import Target, local_cores
from actbench.training.step import Learner, TrainState, train_step
from actbench.training.workload import Workload

Step = Callable[[TrainState, jax.Array, jax.Array, jax.Array], TrainState]
"""A training step. It takes the state, the number of the step, and a batch's inputs and targets."""
Loop = Callable[[Step, TrainState], TrainState]
"""A function that applies a step to each batch of a chunk."""

_DETERMINISTIC_OPTIONS: dict[str, Any] = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}
"""These options forbid a GPU's atomic sums, and its choice of kernels by timing them."""


@dataclass(frozen=True)
class Backend:
    """Chooses how programs run on a target. These choices suit an accelerator, and `cpu.CpuBackend` has a CPU's.

    A subclass may change speed and rounding, and nothing else: not the state's tree, a checkpoint or a run ID.
    """

    target: Target
    deterministic: bool = False

    def compiler_options(
        self, single_threaded: bool = False, minor: bool = False, remat: bool = False
    ) -> dict[str, Any] | None:
        """Return XLA's options for one program.

        Args:
            single_threaded: Whether other runs keep the rest of the CPU's cores busy.
            minor: Whether the program, like initialisation, takes far longer to compile than it will ever run.
            remat: Whether it recomputes blocks. On a CPU it must then keep its barriers, or XLA would recompute all
                blocks at once.
        """
        if remat and self.target.is_cpu:
            return {"xla_disable_hlo_passes": "cse_barrier_expander"}
        options = _DETERMINISTIC_OPTIONS if self.deterministic and self.target.platform == "gpu" else {}
        return options | (native_atomics() if self.target.compute_capability else {}) or None

    def kernels(self, workload: Workload) -> Kernels:
        """Choose the layers' kernels. A user's loss or optimiser may need a second derivative, which cuDNN lacks."""
        capability, is_plain = self.target.compute_capability, not (workload.objective.plugin or workload.own_optimizer)
        cudnn = capability is not None and is_plain and not self.deterministic
        return Kernels(
            fused_attention=True,
            compute_capability=capability,
            cudnn=cudnn,
            recompute=True,
            rounds_products=True,
            rows_per_copy=256,
        )

    def forward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function of arrays that calls the model, in the form in which it should be run or differentiated."""
        return function

    def run_steps(self, learner: Learner, state: TrainState, loop: Loop, solo: bool) -> TrainState:
        """Return the state after a chunk of steps. `solo` says that the run is neither stacked nor sharded."""
        return loop(functools.partial(train_step, learner), state)


_by_program: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)
"""A lock for each program. Arms often have one in common, so one compiles it and the others find it in the cache."""
_this_thread = threading.local()


def _note_cache_hit(event: str, **_: Any) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _this_thread.was_cached = True


jax.monitoring.register_event_listener(_note_cache_hit)


@contextlib.contextmanager
def compiling_ahead(compilations: Iterable[Callable[[], object]]) -> Iterator[None]:
    """Run these compilations in order, on every core, while the context lasts.

    A failure is left for the program's first call to meet and report.
    """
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
    """Return a tree's shapes and dtypes, with `leading` axes before its own, to compile before its arrays exist."""

    def described(array: Any) -> jax.ShapeDtypeStruct:
        dtype = array.dtype if isinstance(array, jax.ShapeDtypeStruct) else jax.typeof(array).dtype
        return jax.ShapeDtypeStruct((*leading, *array.shape), dtype, sharding=sharding)

    return jax.tree.map(described, tree)


_copies: dict[tuple[int, jax.sharding.Sharding | None], jax.Array] = {}
_copying = threading.Lock()


def resident(array: Any, sharding: jax.sharding.Sharding | None = None) -> jax.Array:
    """Return the device's copy of a host array. All arms share it for as long as the host array lives."""
    key = id(array), sharding
    with _copying:
        if key not in _copies:
            _copies[key] = jax.device_put(array, sharding, may_alias=False)
            weakref.finalize(array, _copies.pop, key)
        return _copies[key]


@dataclass(frozen=True)
class Placement:
    """How a program's arrays are divided among devices: a stack divides its lanes, and a single run its batch.

    With one device, every sharding is None.
    """

    backend: Backend
    stacked: bool
    devices: int
    shards_state: bool
    """Whether a single run on several devices also divides each matrix of its parameters and its optimiser's state."""

    @functools.cached_property
    def divided(self) -> NamedSharding | None:
        """The sharding that splits an array's first axis over the devices."""
        return self._sharding("devices")

    @functools.cached_property
    def shared(self) -> NamedSharding | None:
        """The sharding that gives every device a copy."""
        return self._sharding()

    @property
    def lanes(self) -> NamedSharding | None:
        """The sharding of an array that has one row for each lane."""
        return self.divided if self.stacked else self.shared

    @property
    def batch_shares(self) -> int:
        """The number of devices that one run's batch is divided over."""
        return 1 if self.stacked else self.devices

    def of(self, tree: Any) -> Any:
        """Return the shardings, as `jax.device_put` takes them, of a tree whose arrays have one row for each lane."""
        return jax.tree.map(self._by_shape, tree) if self.shards_state else self.lanes

    def over_stack(self, function: Callable[..., Any], own: Any, shared: Any) -> Any:
        """Apply a function of one run to each lane of `own`. Every device maps over its lanes, and hears of no others.

        XLA's partitioner would not find that division alone, since `vmap` merges the lanes of a convolution.
        """
        mapped = jax.vmap(lambda own, shared: function(*own, *shared), in_axes=(0, None))
        if lanes := self.divided:
            specs = lanes.spec, PartitionSpec()
            mapped = jax.shard_map(mapped, mesh=lanes.mesh, in_specs=specs, out_specs=lanes.spec, check_vma=False)
        return mapped(own, shared)

    def over_run(self, function: Callable[..., Any], own: Any, shared: Any) -> Any:
        """Apply a function of one run to the only lane of `own`, under the mesh that `models.sharding` reads."""
        mesh = self.shared and self.shared.mesh.abstract_mesh
        with jax.sharding.use_abstract_mesh(mesh) if mesh else contextlib.nullcontext():
            result = function(*jax.tree.map(lambda array: array[0], own), *shared)
        result = jax.tree.map(lambda array: array[None], result)
        return jax.lax.with_sharding_constraint(result, self.of(result)) if self.shards_state else result

    def _by_shape(self, array: Any) -> NamedSharding | None:
        """Split a matrix's longest axis that divides. Only the shape decides, so its moments are split as it is."""
        axes = [axis for axis in range(1, array.ndim) if array.shape[axis] % self.devices == 0]
        if array.ndim < 3 or not axes:
            return self.shared
        return self._sharding(*[None] * max(axes, key=lambda axis: array.shape[axis]), "devices")

    def _sharding(self, *axes: str | None) -> NamedSharding | None:
        return NamedSharding(self.backend.target.mesh(self.devices), PartitionSpec(*axes)) if self.devices > 1 else None


class LaneFunction:
    """A function of one run, compiled to take several. Threads that call it at once share one compilation.

    The first `per_run` arguments and all results have a leading axis with one lane for each run. The other arguments
    are shared by all lanes. A stack's lanes go through `vmap`, and a single run's function runs as it is written.

    With `donate`, a call may reuse the buffers of its first argument. `kind` is for `Backend.compiler_options`.
    """

    def __init__(
        self, placement: Placement, function: Callable[..., Any], per_run: int = 1, donate: bool = False, **kind: bool
    ) -> None:

        def over_lanes(*args: Any) -> Any:
            over = placement.over_stack if placement.stacked else placement.over_run
            return over(function, args[:per_run], args[per_run:])

        for_all = None if placement.shards_state else placement.lanes or placement.backend.target.lone_sharding
        self.jitted = jax.jit(over_lanes, donate_argnums=(0,) if donate else (), out_shardings=for_all)
        self._placement, self._target = placement, placement.backend.target
        self.options = self._target.compiler_options(placement.backend.compiler_options(**kind))
        self._tracing, self._compiling = threading.Lock(), threading.Lock()
        self._traced: jax.stages.Traced | None = None
        self._compiled: jax.stages.Compiled | None = None
        self.compile_seconds: float | None = None
        """The time that compiling took, now or when the program went into the cache. None if that is unknown."""

    def results(self, *args: Any) -> Any:
        """Return the results' shapes, dtypes and shardings. Arguments may be abstract, as in `lower` and `compile`."""
        return jax.tree.map(lambda array: abstract(array, self._placement.of(array)), self._trace(*args).out_info)

    def lower(self, *args: Any) -> jax.stages.Lowered:
        """Lower the function for its target, whose devices need not be there."""
        return self._target.lower(self._trace(*args))

    def compile(self, *args: Any) -> jax.stages.Compiled:
        if not self._target.can_compile:
            raise ActbenchError(f"a program for {self._target.name} cannot be compiled, since that device is not here")
        with self._compiling:
            if self._compiled is None:
                lowered = self.lower(*args)
                key = hashlib.sha256(f"{self._target.name}{self.options}{lowered.as_text()}".encode()).hexdigest()
                with activity.doing("compiling"), _by_program[key]:
                    began, _this_thread.was_cached = time.perf_counter(), False
                    self._compiled = lowered.compile(self.options)
                    self.compile_seconds = _noted(key, None if _this_thread.was_cached else time.perf_counter() - began)
            return self._compiled

    def _trace(self, *args: Any) -> jax.stages.Traced:
        with self._tracing:
            self._traced = self._traced or self.jitted.trace(*args)
            return self._traced

    def __call__(self, *args: Any) -> Any:
        return (self._compiled or self.compile(*args))(*args)


def _noted(key: str, seconds: float | None) -> float | None:
    """Store a compilation's time beside the cache. Without a time, look up that of a program that came from there."""
    file = cache_folder(COMPILE_SECONDS) / key
    with contextlib.suppress(OSError, ValueError):
        if seconds is None:
            mark_used(file)
            return float(file.read_text())
        write_bytes(file, str(seconds).encode())
    return seconds
