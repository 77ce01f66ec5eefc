"""A workload's compiled functions, for one run at a time or for a stack."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from actbench.models import Network
from actbench.training import device
from actbench.training.compiling import LaneFunction
from actbench.training.evaluation import Evaluator
from actbench.training.step import State, init_state, train_step
from actbench.training.workload import Job, Workload

_MOST_STEPS = 1000
_MOST_INDICES = 2**22
_CHUNK_FLOPS = {True: 3e10, False: 1e13}
"""About a second of work on a CPU and on an accelerator. A stop request waits for the chunk to end."""


class Program:
    """Seeds, learning rates, gains and knobs are arguments, so all of an arm's runs share one Program."""

    def __init__(self, workload: Workload, stack_size: int | None = None) -> None:
        self.workload = workload
        self.stack_size = stack_size
        self.lanes = stack_size or 1
        self.network = Network(workload.blueprint)
        stacked, train = stack_size is not None, workload.train
        by_flops = int(_CHUNK_FLOPS[device.on_cpu()] / max(workload.counts.flops * self.lanes, 1))
        by_indices = _MOST_INDICES // (train.batch_size * self.lanes)
        self.chunk_steps = max(1, min(train.eval_interval, _MOST_STEPS, by_flops, by_indices))
        self.evaluate = Evaluator(workload, self.network, stacked)
        self.chunk = LaneFunction(self._chunk, per_run=2, stacked=stacked, donate=True)
        self._init = LaneFunction(functools.partial(init_state, workload, self.network), per_run=3, stacked=stacked)

    def init(self, jobs: Sequence[Job]) -> State:
        """The state before the first step, with one lane per job."""
        seeds = np.array([job.seed for job in jobs], np.int32)
        reals = [(job.learning_rate, job.numbers) for job in jobs]
        return self._init(seeds, *jax.tree.map(lambda *values: np.array(values, np.float32), *reals))

    def chunk_arguments(self, indices: np.ndarray, start: int) -> tuple[Any, ...]:
        """What `chunk` takes after the state, for the batches `indices[lane, step]` from step `start` on."""
        train, steps = self.workload.data.train, indices.shape[1]
        padded = (
            np.pad(indices, ((0, 0), (0, self.chunk_steps - steps), (0, 0))) if steps < self.chunk_steps else indices
        )
        return padded, np.array([start, steps], np.int32), device.resident(train.x), device.resident(train.y)

    def _chunk(self, state: State, indices: jax.Array, span: jax.Array, x: jax.Array, y: jax.Array) -> State:
        """The number of steps is an argument, so a shorter last chunk compiles nothing."""
        start, steps = span

        def body(offset: jax.Array, state: State) -> State:
            batch = self.workload.data.gather(x, y, indices[offset])
            return train_step(self.workload, self.network, state, start + offset, *batch)

        after_evaluation = start % self.workload.train.eval_interval == 0
        watch = state.watch._replace(loss_sum=jnp.where(after_evaluation, 0, state.watch.loss_sum))
        return jax.lax.fori_loop(jnp.int32(0), steps, body, state._replace(watch=watch))
