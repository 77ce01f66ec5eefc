"""The time and memory of each arm's runs, measured with the programs that train them."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from actbench.data.memory import size
from actbench.data.text import TextData
from actbench.errors import InputError
from actbench.models import Weights
from actbench.records import Cost
from actbench.target import Target, is_out_of_memory
from actbench.training import packing
from actbench.training.compiling import LaneFunction, abstract, compiling_ahead, resident
from actbench.training.evaluation import model_of
from actbench.training.program import Program
from actbench.training.step import predicted
from actbench.training.workload import Job, Workload

_BALLAST_ROW = 2**12


def step_bytes(program: Program, job: Job) -> int | None:
    """Return the bytes that the compiler reserves for training, without the data, or None if it does not say."""
    if (sizes := program.compiled_chunk(job).memory_analysis()) is None:
        return None
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return held - sizes.alias_size_in_bytes - _bytes(program.chunk_arguments(job)[1:])


def require_fit(program: Program, job: Job) -> None:
    """Raise an InputError if a single run cannot fit the device. It compiles only if an estimate leaves doubt."""
    workload, limit = program.workload, program.target.memory_bytes
    data = workload.data.resident_bytes
    if program.lanes > 1 or data + packing.most_bytes(workload) <= limit:
        return
    try:
        selected = _bytes(program.abstract_state(job).weights) * (workload.train.select == "best")
        needed = data + selected + (step_bytes(program, job) or 0)
    except Exception as error:
        if not is_out_of_memory(error):
            return  # Training meets the same error, and records it.
        cause = f"it runs out of memory while it compiles, with {size(limit)} on the device"
    else:
        if needed <= limit:
            return
        cause = f"training it takes {size(needed)}, of which {size(data)} is data, and the device has {size(limit)}"
    halved = "set train.dtype='bfloat16', " * (workload.train.dtype == "float32")
    remat = "set train.remat, " * (not workload.train.remat)
    raise InputError(
        f"{cause}. Lower train.batch_size, raise train.accumulate, {remat}{halved}or give a smaller model in `models`."
    )


def allocator_peak(target: Target, work: Callable[[], object], expected: int) -> int | None:
    """Return the most bytes that the allocator hands out for this work, or None if that cannot be measured.

    The allocator's peak cannot be reset, so an unused array first fills the room between the bytes in use and the peak
    so far. That needs an allocator that keeps a count, and room for the `expected` bytes above its peak.
    """
    stats = target.memory_stats()
    if "peak_bytes_in_use" not in stats or stats["peak_bytes_in_use"] + expected > 0.8 * target.memory_bytes:
        return None
    try:
        rows = math.ceil((stats["peak_bytes_in_use"] - stats["bytes_in_use"]) / _BALLAST_ROW)
        ballast = jax.block_until_ready(jnp.zeros((rows, _BALLAST_ROW), jnp.uint8))
        before = target.memory_stats()["bytes_in_use"]
        jax.block_until_ready(work())
        del ballast
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
    return target.memory_stats()["peak_bytes_in_use"] - before


def _bytes(tree: Any) -> int:
    """Return the bytes that one device holds of these abstract arrays."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape) if array.sharding else array.shape) * array.dtype.itemsize
        for array in jax.tree.leaves(tree)
    )


ROUNDS = 25
MOST_SERIES = 4
"""How many series of up to `ROUNDS` rounds a measurement may take."""
_FEWEST_ROUNDS = 9
_WARM_UP_ROUNDS = 3
_SECONDS_PER_ARM = 2.0
"""Rounds beyond the fewest are taken only while an arm's timings add up to less than this, on average."""
_SECONDS_PER_ROUND = {True: 0.008, False: 0.05}
"""The length of a round, by whether the device is a CPU. An accelerator needs longer to hide its first launch."""


class _Subject:
    """Times one arm, in the stack or on the devices that its program trains it with."""

    def __init__(self, program: Program, job: Job) -> None:
        self._program, self._job = program, job
        workload, placement = program.workload, program.placement
        self._batch = np.resize(workload.data.sample.x, (workload.train.micro_batch, *workload.data.sample.x.shape[1:]))

        def forward(weights: Weights, x: jax.Array) -> jax.Array:
            return predicted(workload.data.task, model_of(workload, program.network, weights), workload.data.inputs(x))

        self._forward = LaneFunction(placement, placement.backend.forward(forward))
        self._steps = self._calls = 1
        self.rounds: list[tuple[float, float]] = []

    def compile(self) -> None:
        program, job = self._program, self._job
        program.compiled_chunk(job)
        self._forward.compile(program.abstract_state(job).weights, abstract(self._batch, program.placement.shared))

    def warm_up(self) -> None:
        """Run both programs, and choose how much of each to time in a round."""
        program = self._program
        seconds = _SECONDS_PER_ROUND[program.target.is_cpu]
        shape = (program.lanes, program.chunk_steps, program.workload.train.batch_size)
        indices = np.random.default_rng(0).integers(program.workload.data.n_train, size=shape)
        self._indices = jax.device_put(program.padded(indices), program.batch_sharding)
        for _ in range(_WARM_UP_ROUNDS):
            step, inference = self.seconds()
            self._steps, self._calls = max(1, round(seconds / step)), max(1, round(seconds / 4 / inference))

    def seconds(self) -> tuple[float, float]:
        """Return the seconds of a step and of a forward pass, for all lanes together and from fresh weights."""
        program = self._program
        length = program.chunk_steps if program.static_length else min(self._steps, program.chunk_steps)
        chunks = max(1, self._steps // length)
        state = program.init([self._job] * program.lanes)
        state, batch = jax.block_until_ready((state, resident(self._batch, program.placement.shared)))
        inference = _timed(lambda: self._forward(state.weights, batch), self._calls) * program.workload.train.accumulate

        def train() -> object:
            nonlocal state
            state, statistics = program.chunk(state, self._indices, 0, length)
            return statistics

        return _timed(train, chunks) / length, inference

    def times(self) -> Cost:
        """Return the part of the cost that follows from the rounds so far."""
        seconds = np.array(self.rounds) / self._program.lanes
        (low, _), (step, inference), (high, _) = np.quantile(seconds, [0.25, 0.5, 0.75], axis=0)
        rounds = tuple(float(f"{value:.6g}") for value in seconds[:, 0])
        return Cost(
            step_seconds=step, step_seconds_low=low, step_seconds_high=high, inference_seconds=inference, rounds=rounds
        )

    def cost(self) -> Cost:
        program, workload, times = self._program, self._program.workload, self.times()
        step = times.step_seconds
        examples = workload.train.batch_size / step
        lanes_per_device = max(1, program.lanes // program.devices)
        reserved = step_bytes(program, self._job)
        allocated = reserved and allocator_peak(program.target, self._one_chunk, reserved)
        return Cost(
            **times.model_dump(exclude_unset=True),
            compile_seconds=program.full_chunk.compile_seconds,
            peak_bytes=reserved and reserved // lanes_per_device,
            allocator_bytes=allocated and allocated // lanes_per_device,
            timed_stack_size=program.lanes,
            timed_devices=program.devices,
            examples_per_second=examples,
            tokens_per_second=examples * workload.data.context if isinstance(workload.data, TextData) else None,
            matrix_rate_share=workload.counts.flops / step / program.devices / matrix_rate(workload),
        )

    def _one_chunk(self) -> object:
        program = self._program
        steps = program.chunk_steps if program.static_length else 1
        return program.chunk(program.init([self._job] * program.lanes), self._indices, 0, steps)


def measure(
    runs: Sequence[tuple[Program, Job]], goes_on: Callable[[list[Cost]], bool] = lambda times: False
) -> list[Cost]:
    """Measure the cost of each run. They take turns, so that a change in the machine's speed affects them all.

    Args:
        runs: A program and a job for each arm.
        goes_on: Is given the times so far after each series of rounds, and says whether to take another.
    """
    subjects = [_Subject(*run) for run in runs]
    with compiling_ahead(subject.compile for subject in subjects):
        pass
    for subject in subjects:
        subject.warm_up()
    for _ in range(MOST_SERIES):
        deadline = time.perf_counter() + _SECONDS_PER_ARM * len(subjects)
        for rounds in range(1, ROUNDS + 1):
            for index in np.roll(range(len(subjects)), rounds):
                subjects[index].rounds.append(subjects[index].seconds())
            if rounds >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
        if not goes_on([subject.times() for subject in subjects]):
            break
    return [subject.cost() for subject in subjects]


def measuring_seconds(target: Target, start: float, step: float, forward: float, series: int) -> float:
    """Estimate what one arm adds to the time of `measure`, from the seconds of its start, step and forward pass."""
    length = _SECONDS_PER_ROUND[target.is_cpu]
    one = start + max(length, step) + max(length / 4, forward)
    return one * (_WARM_UP_ROUNDS + series * min(max(_SECONDS_PER_ARM / one, _FEWEST_ROUNDS), ROUNDS))


def matrix_rate(workload: Workload) -> float:
    """Return the FLOPs per second of a large matrix product on one device, in the workload's dtype and precision."""
    return _matrix_rate(workload.target, workload.train.dtype, workload.train.precision)


@functools.cache
def _matrix_rate(target: Target, dtype: str, precision: str) -> float:
    side, calls = (1024, 1) if target.is_cpu else (4096, 20)
    matrix = jnp.asarray(np.random.default_rng(0).standard_normal((side, side), np.float32), dtype)
    return 2 * side**3 / min(_timed(lambda: jnp.matmul(matrix, matrix, precision=precision), calls) for _ in range(8))


def _timed(work: Callable[[], object], calls: int) -> float:
    """Return the seconds per call. As in training, only the last call is waited for."""
    start = time.perf_counter()
    for _ in range(calls):
        result = work()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls
