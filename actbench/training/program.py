"""A workload's compiled functions."""

import functools
import importlib.metadata
import math
import platform
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from actbench.config import ExecutionSettings, TrainSettings
from actbench.models import Network, Weights
from actbench.models.sharding import divided
from actbench.records import Environment
from actbench.target import Target
from actbench.training import packing
from actbench.training.batches import index_dtype
from actbench.training.compiling import Backend, LaneFunction, Placement, Step, abstract, resident
from actbench.training.evaluation import Evaluator, Validator, measured_state, statistics_rows, streamed_batches
from actbench.training.gpu import GpuBackend
from actbench.training.step import Learner, TrainingStatistics, TrainState, init_state
from actbench.training.workload import Job, Workload
from actbench.version import VERSION

_MOST_STEPS = 1000
_MOST_INDICES = 2**23
_MOST_STREAMED_BYTES = 2**26
_CHUNK_FLOPS = {True: 1e11, False: 2e12}
"""The most FLOPs in one chunk, by whether the device is a CPU.

Longer chunks would delay a request to stop, and shorter ones would allocate their working memory more often.
"""

Held = tuple[Weights, TrainingStatistics]
"""The parts of a state that a run's results are taken from."""


class Program:
    """A workload's compiled functions. Every array of a state or of weights has a first axis with a lane for each run.

    Seeds, learning rates, gains and knobs are arguments, so all of an arm's runs share one program. Nothing is compiled
    until it is needed.

    Args:
        workload: What is trained, and on which target.
        stack_size: The number of runs that train together under `vmap`, or None for one at a time.
        devices: The number of the target's devices that a stack's lanes, or a single run's batch, are divided over.
        execution: The study's `execution` settings.
        single_threaded: Whether other runs keep the rest of the CPU's cores busy.
    """

    def __init__(
        self,
        workload: Workload,
        stack_size: int | None = None,
        devices: int = 1,
        execution: ExecutionSettings = ExecutionSettings.model_validate({}),  # noqa: B008
        single_threaded: bool = False,
    ) -> None:
        self.workload = workload
        self.target = workload.target
        self.stack_size = stack_size
        self.devices = devices
        self.lanes = stack_size or 1
        self.environment = _environment(self.target, workload.train, stack_size, devices, execution.deterministic)
        self.backend = backend_for(self.target, execution)
        shards_state = stack_size is None and devices > 1 and packing.shards_state(workload, execution)
        self.placement = placement = Placement(self.backend, stack_size is not None, devices, shards_state)
        kernels, float32_inputs = self.backend.kernels(workload), "coordinates" in workload.treatments
        self.network = network = Network(workload.model_config, kernels, float32_inputs)
        self.learner = Learner.of(workload, network)
        self._measures = "batch statistics" in workload.treatments
        self.has_batch_statistics = self._measures or any(leaf.in_batch_stats for leaf in network.leaves)
        self.chunk_steps, self.static_length = _chunk_steps(workload, self.lanes)
        self.chunks_ahead = 0 if self.target.is_cpu else 1
        """The number of chunks that are queued behind the one whose results the host waits for."""

        self.evaluate = Evaluator(workload, network, placement)
        self.validate = Validator(workload, network, self.evaluate, placement)
        self._pretrained = workload.model_config.model.pretrained
        initial = functools.partial(init_state, network, self.learner.optimizer)
        self._init = LaneFunction(placement, initial, per_run=4, minor=True)
        measure = functools.partial(measured_state, workload, network)
        self._measure = LaneFunction(placement, self.backend.forward(measure))
        self._rewound = LaneFunction(placement, _rewound, per_run=3, donate=True, minor=True)
        kind = {"single_threaded": single_threaded, "remat": workload.train.remat}
        self._any_chunk, static_chunk = (
            LaneFunction(placement, functools.partial(self._chunk, static), per_run=2, donate=True, **kind)
            for static in (False, True)
        )
        self.full_chunk = static_chunk if self.static_length else self._any_chunk
        """The program for `chunk_steps` steps."""

    def init(self, jobs: Sequence[Job]) -> TrainState:
        """Return the state before the first step, for one job in each lane."""
        return self._init(*_per_run(jobs), self._pretrained and self._pretrained.read())

    def chunk(self, state: TrainState, batches: Any, start: int, steps: int) -> tuple[TrainState, TrainingStatistics]:
        """Train on `steps` of the `padded` batches, from step `start` on.

        It donates the buffers of `state`, and returns without blocking on the device. The statistics are returned a
        second time, so that the host can read them after the next chunk has begun.
        """
        function = self.full_chunk if steps == self.chunk_steps else self._any_chunk
        return function(state, batches, np.array([start, steps], np.int32), *self._training_split())

    def held(self, state: TrainState) -> Held:
        """Return a copy of the weights and the statistics, for `rewound`."""
        return jax.device_put((state.weights, state.statistics), self.placement.lanes, may_alias=False)

    def rewound(self, state: TrainState, held: Held, lanes: np.ndarray) -> tuple[TrainState, TrainingStatistics]:
        """Put what is held back into the lanes of a stack that the mask selects. It donates and returns as `chunk`."""
        return self._rewound(state, held, lanes)

    def to_score(self, weights: Weights) -> Weights:
        """Return the weights as they are validated and kept, with batch statistics that were measured under them."""
        return weights._replace(state=self._measure(weights, *self._measured_on())) if self._measures else weights

    def padded(self, indices: np.ndarray) -> Any:
        """Convert rows of shape (lanes, steps, batch size) into batches for `chunk`, padded to a full chunk's steps.

        They stay indices where the device holds the data. Streamed examples are read here and sent to the device.
        """
        data, missing = self.workload.data, self.chunk_steps - indices.shape[1]

        def pad(array: np.ndarray) -> np.ndarray:
            return np.pad(array, [(0, 0), (0, missing), *[(0, 0)] * (array.ndim - 2)]) if missing else array

        if data.streamed:
            return jax.device_put(tuple(map(pad, data.read(indices))), self.batch_sharding)
        return pad(indices).astype(index_dtype(data.n_train), copy=False)

    @property
    def batch_sharding(self) -> NamedSharding | None:
        """The sharding of `padded` batches. Of a single run's streamed batch, each device gets only its share."""
        first = self.placement.divided
        if first is None or self.stack_size:
            return first
        is_divided = self.workload.data.streamed and self.workload.train.batch_size % self.devices == 0
        return NamedSharding(first.mesh, PartitionSpec(None, None, *first.spec) if is_divided else PartitionSpec())

    def loaded(self, runs: Sequence[Mapping[str, np.ndarray]]) -> Weights:
        """Put these runs' stored weights on the device, with the last run's repeated to fill the lanes."""
        lanes = [*runs, *[runs[-1]] * (self.lanes - len(runs))]
        weights = self.network.from_named({name: np.stack([run[name] for run in lanes]) for name in runs[0]})
        return jax.device_put(weights, self.placement.of(weights))

    def abstract_state(self, job: Job) -> TrainState:
        """Return the shapes, dtypes and shardings of the state."""
        return self._init.results(*self._init_arguments(job))

    def chunk_arguments(self, job: Job) -> tuple[Any, ...]:
        """Return the abstract arguments of `full_chunk`: the state, batches, span of steps and resident data."""
        data, shape = self.workload.data, (self.lanes, self.chunk_steps, self.workload.train.batch_size)
        example = (data.sample.x[0], data.sample.y[0]) if data.streamed else np.zeros((), index_dtype(data.n_train))
        shared = abstract((np.zeros(2, np.int32), *self._resident_arrays()), self.placement.shared)
        return self.abstract_state(job), abstract(example, self.batch_sharding, shape), *shared

    def lowered_chunk(self, job: Job) -> jax.stages.Lowered:
        """Lower the training program for the target. Nothing is allocated, and the devices need not be there."""
        return self.full_chunk.lower(*self.chunk_arguments(job))

    def compiled_chunk(self, job: Job) -> jax.stages.Compiled:
        return self.full_chunk.compile(*self.chunk_arguments(job))

    def compilations(self, job: Job) -> list[Callable[[], object]]:
        """Return the compilations that training needs, slowest first. None of them allocates the model."""

        def weights() -> Weights:
            return self.abstract_state(job).weights

        return [
            lambda: self.compiled_chunk(job),
            lambda: self._init.compile(*self._init_arguments(job)),
            lambda: self.evaluate.compile(weights()),
            lambda: self.validate.compile(weights()),
            *[lambda: self._measure.compile(weights(), *self._measure_arguments())] * self._measures,
        ]

    def _init_arguments(self, job: Job) -> tuple[Any, ...]:
        """Pretrained weights are an argument that all lanes share, so they are no constant of the program."""
        per_run = abstract(_per_run([job] * self.lanes), self.placement.lanes)
        return *per_run, self._pretrained and self._pretrained.abstract

    def _measure_arguments(self) -> Sequence[Any]:
        if not (data := self.workload.data).streamed:
            return abstract(self._resident_arrays(), self.placement.shared)
        rows = statistics_rows(data.n_train, self.workload.train.micro_batch)
        return abstract((data.sample.x[0], data.sample.y[0]), self.placement.shared, rows.shape)

    def _training_split(self) -> list[jax.Array]:
        return [resident(array, self.placement.shared) for array in self._resident_arrays()]

    def _resident_arrays(self) -> tuple[np.ndarray, ...]:
        data = self.workload.data
        return () if data.streamed else (data.train.x, data.train.y)

    def _measured_on(self) -> Sequence[jax.Array]:
        if self.workload.data.streamed:
            return jax.device_put(streamed_batches(self.workload), self.placement.shared)
        return self._training_split()

    def _chunk(
        self, static: bool, state: TrainState, batches: Any, span: jax.Array, *split: jax.Array
    ) -> tuple[TrainState, TrainingStatistics]:
        start, steps = span

        def loop(step: Step, state: TrainState) -> TrainState:
            def body(offset: jax.Array, state: TrainState) -> TrainState:
                batch = jax.tree.map(lambda array: array[offset], batches)
                if split:
                    batch = self.workload.data.gather(split[0], split[1], batch.astype(jnp.int32))
                return step(state, start + offset, *divided(batch))

            return jax.lax.fori_loop(np.int32(0), np.int32(self.chunk_steps) if static else steps, body, state)

        after_evaluation = start % self.workload.train.eval_interval == 0
        statistics = state.statistics._replace(loss_sum=jnp.where(after_evaluation, 0, state.statistics.loss_sum))
        solo = self.stack_size is None and self.devices == 1
        state = self.backend.run_steps(self.learner, state._replace(statistics=statistics), loop, solo)
        return state, state.statistics


def _rewound(state: TrainState, held: Held, is_rewound: jax.Array) -> tuple[TrainState, TrainingStatistics]:
    weights, statistics = jax.tree.map(
        functools.partial(jnp.where, is_rewound), held, (state.weights, state.statistics)
    )
    return state._replace(params=weights.params, model_state=weights.state, statistics=statistics), statistics


def _chunk_steps(workload: Workload, lanes: int) -> tuple[int, bool]:
    """Return the number of steps in one chunk, and whether that number is a constant of the program.

    A GPU asks the host after every trip of a loop whose length it does not know. So an accelerator takes a length that
    divides every stretch between two evaluations, unless that would make its chunks much shorter.
    """
    train = workload.train
    by_flops = int(_CHUNK_FLOPS[workload.target.is_cpu] // max(workload.counts.flops * lanes, 1))
    most = max(1, min(_MOST_STEPS, by_flops, _MOST_INDICES // (train.batch_size * lanes)))
    if (data := workload.data).streamed:
        step_bytes = data.sample.nbytes // len(data.sample) * train.batch_size * lanes
        most = max(1, min(most, _MOST_STREAMED_BYTES // step_bytes))
    even = math.ceil(train.eval_interval / math.ceil(train.eval_interval / most))
    common = math.gcd(train.eval_interval, train.steps)
    dividing = max(steps for steps in range(1, most + 1) if common % steps == 0)
    return (dividing, True) if not workload.target.is_cpu and 4 * dividing >= even else (even, False)


@functools.cache
def _environment(
    target: Target, train: TrainSettings, stack_size: int | None, devices: int, deterministic: bool
) -> Environment:
    libraries = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")}
    return Environment(
        device=target.name,
        backend=target.platform,
        dtype=train.dtype,
        precision=target.matmul_precision(train),
        deterministic=deterministic or target.platform != "gpu",
        packing="stacked" if stack_size else "sharded" if devices > 1 else "solo",
        devices=devices,
        stack_size=stack_size or 1,
        threads=target.cores,
        versions={"actbench": VERSION, "python": platform.python_version(), **libraries},
    )


def backend_for(target: Target, execution: ExecutionSettings) -> Backend:
    if execution.cpu_optimizations and target.is_cpu:
        from actbench.training.cpu import CpuBackend

        return CpuBackend(target)
    return (GpuBackend if target.platform == "gpu" else Backend)(target, execution.deterministic)


def _per_run(jobs: Sequence[Job]) -> tuple[Any, ...]:
    reals = jax.tree.map(
        lambda *values: np.array(values, np.float32),
        *[(job.learning_rate, job.hyperparameters, job.recipe) for job in jobs],
    )
    return np.array([job.seed for job in jobs], np.int32), *reals
