"""A workload's compiled functions, for one run at a time or for a stack."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from actbench.config import ExecutionSettings
from actbench.models import Network
from actbench.training import device
from actbench.training.backend import Step
from actbench.training.compiling import LaneFunction, backend_for
from actbench.training.evaluation import Evaluator
from actbench.training.step import Learner, TrainState, init_state
from actbench.training.workload import Job, Workload

_MOST_STEPS = 1000
_MOST_INDICES = 2**23
_CHUNK_FLOPS = {True: 1e11, False: 1e13}
"""The most FLOPs in one chunk, by whether the device is a CPU: a second or two of work. Longer chunks would delay a
request to stop, and shorter ones would allocate their working memory more often."""


class Program:
    """Seeds, learning rates, gains and knobs are arguments, so all of an arm's runs share one Program.

    With several devices, a stack divides its lanes among them, and a single run divides its batch.
    """

    def __init__(
        self,
        workload: Workload,
        stack_size: int | None = None,
        devices: int = 1,
        execution: ExecutionSettings = ExecutionSettings(),  # noqa: B008
        single_threaded: bool = False,
    ) -> None:
        self.workload = workload
        self.stack_size = stack_size
        self.devices = devices
        self.lanes = stack_size or 1
        self.environment = device.environment(workload.train, stack_size, devices, execution.deterministic)
        self.backend = backend_for(execution)
        self.network = Network(workload.model_config, self.backend.kernels(workload))
        self.learner = Learner.of(workload, self.network)
        self.chunk_steps = _chunk_steps(workload, self.lanes)
        self.has_batch_statistics = bool(nnx.state(workload.model_config.abstract_model[0], nnx.BatchStat))
        self.static_length = not device.on_cpu()

        stacked = stack_size is not None
        mesh = Mesh(np.array(jax.local_devices()[:devices]), "devices")
        self._divided, self._copied = (
            NamedSharding(mesh, spec) if devices > 1 else None for spec in (PartitionSpec("devices"), PartitionSpec())
        )
        self.sharding = self._divided if stacked else self._copied
        compiled = functools.partial(LaneFunction, stacked=stacked, sharding=self.sharding)
        options = self.backend.compiler_options
        self.evaluate = Evaluator(workload, self.network, stacked, self.backend)
        self.chunk = compiled(self._chunk, per_run=2, donate=True, options=options(single_threaded))
        self._init = compiled(functools.partial(init_state, self.network, self.learner.optimizer), 3, options=options())

    def init(self, jobs: Sequence[Job]) -> TrainState:
        """The state before the first step, with one lane per job."""
        seeds = np.array([job.seed for job in jobs], np.int32)
        reals = [(job.learning_rate, job.hyperparameters) for job in jobs]
        return self._init(seeds, *jax.tree.map(lambda *values: np.array(values, np.float32), *reals))

    def chunk_arguments(self, indices: np.ndarray, start: int) -> tuple[Any, ...]:
        """What `chunk` takes after the state, for the batches `indices[lane, step]` from step `start` on."""
        train, steps = self.workload.data.train, indices.shape[1]
        if steps < self.chunk_steps:
            indices = np.pad(indices, ((0, 0), (0, self.chunk_steps - steps), (0, 0)))
        data = (device.resident(array, self._copied) for array in (train.x, train.y))
        return jax.device_put(indices, self.sharding), np.array([start, steps], np.int32), *data

    def _chunk(self, state: TrainState, indices: jax.Array, span: jax.Array, x: jax.Array, y: jax.Array) -> TrainState:
        """The number of steps is an argument, so a shorter last chunk compiles nothing."""
        start, steps = span

        def loop(step: Step, state: TrainState) -> TrainState:
            def body(offset: jax.Array, state: TrainState) -> TrainState:
                batch = self.workload.data.gather(x, y, indices[offset])
                if self._divided and self.stack_size is None:
                    batch = jax.lax.with_sharding_constraint(batch, self._divided)
                return step(state, start + offset, *batch)

            def body_if_due(offset: jax.Array, state: TrainState) -> TrainState:
                return jax.tree.map(functools.partial(jnp.where, offset < steps), body(offset, state), state)

            if self.static_length:
                # A GPU asks the host after every trip of a loop whose length it does not know. So it scans a whole
                # chunk, and discards the steps past the end of a short one.
                return jax.lax.fori_loop(0, self.chunk_steps, body_if_due, state)
            return jax.lax.fori_loop(jnp.int32(0), steps, body, state)

        after_evaluation = start % self.workload.train.eval_interval == 0
        statistics = state.statistics._replace(loss_sum=jnp.where(after_evaluation, 0, state.statistics.loss_sum))
        solo = self.stack_size is None and self.devices == 1
        return self.backend.run_steps(self.learner, state._replace(statistics=statistics), loop, solo)


def _chunk_steps(workload: Workload, lanes: int) -> int:
    """The steps in one chunk, when the fewest equal chunks fill the steps between two evaluations."""
    train = workload.train
    by_flops = _CHUNK_FLOPS[device.on_cpu()] // max(workload.counts.flops * lanes, 1)
    most = max(1, min(_MOST_STEPS, by_flops, _MOST_INDICES // (train.batch_size * lanes)))
    return math.ceil(train.eval_interval / math.ceil(train.eval_interval / most))
