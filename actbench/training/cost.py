"""The time and memory of one run alone."""

import time
from collections.abc import Callable, Sequence

import jax
import numpy as np

from actbench.config import ExecutionSettings
from actbench.records import Cost
from actbench.training import device
from actbench.training.batches import BatchOrder
from actbench.training.compiling import without_compilation_cache
from actbench.training.program import Program
from actbench.training.workload import Job, Workload

ROUNDS = 25
_SECONDS_PER_ROUND = 0.02


class _Subject:
    """One workload, compiled and warmed up."""

    def __init__(self, workload: Workload, job: Job, execution: ExecutionSettings) -> None:
        self._job = job
        self._program = program = Program(workload, execution=execution)
        data, train = workload.data, workload.train
        self._indices = BatchOrder(data.n_train, train.batch_size, job.seed, train.shuffle).indices(
            0, program.chunk_steps
        )
        state, arguments = program.init([job]), program.chunk_arguments(self._indices[None], 0)
        with without_compilation_cache():
            self.compile_seconds = _timed(lambda: program.chunk.compile(state, *arguments))
        self._buffers = program.chunk.compile().memory_analysis()
        self._data_bytes = sum(argument.nbytes for argument in arguments)
        self._weights = jax.tree.map(lambda array: array[0], state.weights)
        self._batch = data.gather(arguments[2], arguments[3], jax.device_put(self._indices[0]))[0]
        forward = jax.jit(program.backend.forward(lambda weights, x: program.network.apply(weights, data.inputs(x))[0]))
        with workload.precision():
            self._forward = forward.lower(self._weights, self._batch).compile()
        self._steps = self._calls = 1
        self.inference_seconds(), self.step_seconds()
        self._steps = max(1, round(_SECONDS_PER_ROUND / self.step_seconds()))
        self._steps = max(1, round(_SECONDS_PER_ROUND / self.step_seconds()))
        self._calls = max(1, round(_SECONDS_PER_ROUND / 4 / self.inference_seconds()))

    def step_seconds(self) -> float:
        """From fresh weights, in chunks that are as long for every arm as they are in training."""
        program = self._program
        length = program.chunk_steps if program.static_length else min(self._steps, program.chunk_steps)
        chunks = max(1, self._steps // length)
        arguments = jax.device_put(program.chunk_arguments(self._indices[None, :length], 0))
        fresh = jax.block_until_ready((program.init([self._job]), arguments))[0]

        def run() -> object:
            state = fresh
            for _ in range(chunks):
                state = program.chunk(state, *arguments)
            return state

        return _timed(run) / (chunks * length)

    def inference_seconds(self) -> float:
        return _timed(lambda: [self._forward(self._weights, self._batch) for _ in range(self._calls)]) / self._calls

    def buffer_bytes(self) -> int | None:
        """What the compiler reserves for the training program, less the data set, which all arms share."""
        if (sizes := self._buffers) is None:
            return None
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        return held - sizes.alias_size_in_bytes - self._data_bytes


def measure(runs: Sequence[tuple[Workload, Job]], execution: ExecutionSettings) -> list[Cost]:
    """Time the runs in turn, round after round, so that a change in the machine's speed touches them all.

    Peak memory is filled in on a CPU only. An accelerator's needs a fresh process: see `allocator_peak`.
    """
    subjects = [_Subject(*run, execution) for run in runs]
    seconds = np.empty((len(subjects), ROUNDS, 2))
    for round_ in range(ROUNDS):
        for index in np.roll(range(len(subjects)), round_):
            seconds[index, round_] = subjects[index].step_seconds(), subjects[index].inference_seconds()
    low, median, high = np.quantile(seconds, [0.25, 0.5, 0.75], axis=1)
    return [
        Cost(
            step_seconds=median[index, 0],
            step_seconds_low=low[index, 0],
            step_seconds_high=high[index, 0],
            inference_seconds=median[index, 1],
            compile_seconds=subject.compile_seconds,
            peak_bytes=subject.buffer_bytes() if device.on_cpu() else None,
        )
        for index, subject in enumerate(subjects)
    ]


def allocator_peak(workload: Workload, job: Job) -> int | None:
    """The allocator's peak over a few steps, less the data set. A peak is never reset, so call it once per process."""
    program = Program(workload)
    order = BatchOrder(workload.data.n_train, workload.train.batch_size, job.seed, workload.train.shuffle)
    arguments = jax.block_until_ready(jax.device_put(program.chunk_arguments(order.indices(0, 1)[None], 0)))
    before = jax.local_devices()[0].memory_stats()
    jax.block_until_ready(program.chunk(program.init([job]), *arguments))
    after = jax.local_devices()[0].memory_stats()
    return after["peak_bytes_in_use"] - before["bytes_in_use"] if before and after else None


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start
