"""The time and memory of each arm's runs, measured with the programs that train them.

Arms take turns for 25 rounds, or as few as 9 where steps are slow. In a stack, a run's time and memory are its share of
the stack's. Peak memory is what the compiler reserves for the training program on one device, without the data set.
Inference is the forward pass of one training batch. The share of the matrix rate is a step's FLOPs a second over those
of a large product in the same dtype on the same devices.
"""

import functools
import math
import timeit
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
from actbench.training import packing, timing
from actbench.training.compiling import abstract, compiling_ahead, resident
from actbench.training.evaluation import batch_function, model_of
from actbench.training.program import Program
from actbench.training.step import predicted
from actbench.training.workload import Job, Workload

_BALLAST_ROW = 2**12


def step_bytes(program: Program, job: Job) -> int | None:
    """Return the bytes that the compiler reserves for training, without the data, or None if it does not say."""
    if (sizes := program.compiled_chunk(job).memory_analysis()) is None:
        return None
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return held - sizes.alias_size_in_bytes - device_bytes(program.chunk_arguments(job)[1:])


def require_fit(program: Program, job: Job) -> None:
    """Raise an InputError if a single run cannot fit the device. It compiles only if an estimate leaves doubt."""
    workload, limit = program.workload, program.target.memory_bytes
    data = workload.data.resident_bytes
    if program.lanes > 1 or data + packing.most_bytes(workload) <= limit:
        return
    try:
        selected = device_bytes(program.abstract_state(job).weights) * (workload.train.select == "best")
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
    remat = "set train.remat=True, " * (not workload.train.remat)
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


def device_bytes(tree: Any) -> int:
    """Return the bytes that one device holds of these abstract arrays."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape) if array.sharding else array.shape) * array.dtype.itemsize
        for array in jax.tree.leaves(tree)
    )


MOST_SERIES = 4
"""How many series of rounds a profile may take."""
_SECONDS_PER_ROUND = {True: 0.008, False: 0.05}
"""The length of a round, by whether the device is a CPU. An accelerator needs longer to hide its first launch."""


class _Subject:
    """Times one arm, in the stack or on the devices that its program trains it with."""

    def __init__(self, program: Program, job: Job) -> None:
        self._program, self._job = program, job
        workload, placement, is_cpu = program.workload, program.placement, program.target.is_cpu
        self._batch = np.resize(workload.data.sample.x, (workload.train.micro_batch, *workload.data.sample.x.shape[1:]))

        def forward(weights: Weights, x: jax.Array) -> jax.Array:
            return predicted(workload.data.task, model_of(workload, program.network, weights), workload.data.inputs(x))

        self._forward = batch_function(placement, forward)
        self._steps, self._passes = (timing.Stopwatch(_SECONDS_PER_ROUND[is_cpu] / part, is_cpu) for part in (1, 4))
        self.arm = timing.Arm(self._turn, (self._steps, self._passes))

    def compile(self) -> None:
        program, job = self._program, self._job
        program.compiled_chunk(job)
        self._forward.compile(program.abstract_state(job).weights, abstract(self._batch, program.placement.shared))

    @functools.cached_property
    def _indices(self) -> Any:
        program = self._program
        shape = (program.lanes, program.chunk_steps, program.workload.train.batch_size)
        indices = np.random.default_rng(0).integers(program.workload.data.n_train, size=shape)
        return jax.device_put(program.padded(indices), program.batch_sharding)

    def _turn(self) -> tuple[timing.Timing, timing.Timing]:
        """Time a step and the forward pass of a micro-batch, for all lanes together and from fresh weights."""
        program, passes = self._program, self._passes.amount
        length = program.chunk_steps if program.static_length else min(self._steps.amount, program.chunk_steps)
        chunks = max(1, self._steps.amount // length)
        state, batch = program.init([self._job] * program.lanes), resident(self._batch, program.placement.shared)
        indices, *_ = jax.block_until_ready((self._indices, state, batch))
        inference = self._passes.time(_repeated(lambda: self._forward(state.weights, batch), passes), passes)

        def train() -> object:
            nonlocal state
            state, statistics = program.chunk(state, indices, 0, length)
            return statistics

        return self._steps.time(_repeated(train, chunks), chunks * length), inference

    def times(self, rounds: np.ndarray) -> Cost:
        """Return the part of the cost that follows from the usable results of `_turn`."""
        if len(rounds) < timing.FEWEST_ROUNDS:
            return Cost(untimed="load")
        seconds = rounds * (1, self._program.workload.train.accumulate) / self._program.lanes
        (low, _), (step, inference), (high, _) = np.quantile(seconds, [0.25, 0.5, 0.75], axis=0)
        steps = tuple(float(f"{value:.6g}") for value in seconds[:, 0])
        return Cost(
            step_seconds=step, step_seconds_low=low, step_seconds_high=high, inference_seconds=inference, rounds=steps
        ).checked()

    def cost(self, times: Cost) -> Cost:
        """Add the memory and the rates to the times."""
        program, workload = self._program, self._program.workload
        lanes_per_device = max(1, program.lanes // program.devices)
        reserved = step_bytes(program, self._job)
        allocated = reserved and allocator_peak(program.target, self._one_chunk, reserved)
        examples = share = None
        if step := times.step_seconds:
            examples = workload.train.batch_size / step
            rate, was_crowded = _matrix_rate(workload.target, workload.train.dtype, workload.train.precision)
            if not (was_crowded or workload.counts.uncounted):
                share = workload.counts.flops / step / program.devices / rate
        return Cost(
            **times.model_dump(exclude_unset=True),
            compile_seconds=program.full_chunk.compile_seconds,
            peak_bytes=reserved and reserved // lanes_per_device,
            allocator_bytes=allocated and allocated // lanes_per_device,
            timed_stack_size=program.lanes,
            timed_devices=program.devices,
            examples_per_second=examples,
            tokens_per_second=examples and examples * workload.data.context
            if isinstance(workload.data, TextData)
            else None,
            matrix_rate_share=share,
        )

    def _one_chunk(self) -> object:
        program = self._program
        steps = program.chunk_steps if program.static_length else 1
        return program.chunk(program.init([self._job] * program.lanes), self._indices, 0, steps)


def measure(
    runs: Sequence[tuple[Program, Job]],
    goes_on: Callable[[list[Cost]], bool] = lambda times: False,
    most_series: int = MOST_SERIES,
) -> list[Cost]:
    """Measure the cost of each run. A cost has no times if the machine was too busy to trust them.

    Args:
        runs: A program and a job for each arm.
        goes_on: Is given the times after each series of rounds, and says whether to take another. While some arm's
            timings disagree, another is taken without asking.
        most_series: The most series to take, apart from those that a busy machine spoils.
    """
    subjects = [_Subject(*run) for run in runs]
    with compiling_ahead(subject.compile for subject in subjects):
        pass

    def times(rounds: np.ndarray) -> list[Cost]:
        return [subject.times(rounds[:, index]) for index, subject in enumerate(subjects)]

    def needs_more(rounds: np.ndarray) -> bool:
        so_far = times(rounds)
        return any(found.untimed for found in so_far) or goes_on(so_far)

    rounds = timing.rounds([subject.arm for subject in subjects], runs[0][0].target.is_cpu, needs_more, most_series)
    _matrix_rate.cache_clear()  # The estimate may have measured it under another load.
    return [subject.cost(found) for subject, found in zip(subjects, times(rounds), strict=True)]


def measuring_seconds(target: Target, start: float, step: float, forward: float, series: int) -> float:
    """Estimate what one arm adds to the time of `measure`, from the seconds of its start, step and forward pass."""
    length = _SECONDS_PER_ROUND[target.is_cpu]
    one = start + max(length, step) + max(length / 4, forward)
    rounds = min(max(timing.SECONDS_PER_ARM / one, timing.FEWEST_ROUNDS), timing.ROUNDS)
    return one * (timing.WARM_UP_ROUNDS + series * rounds)


def matrix_rate(workload: Workload) -> float:
    """Return the FLOPs per second of a large matrix product on one device, in the workload's dtype and precision."""
    return _matrix_rate(workload.target, workload.train.dtype, workload.train.precision)[0]


@functools.cache
def _matrix_rate(target: Target, dtype: str, precision: str) -> tuple[float, bool]:
    """Return the rate of the fastest of several timings, and whether other processes crowded the cores meanwhile."""
    side, calls = (1024, 1) if target.is_cpu else (4096, 20)
    matrix = jnp.asarray(np.random.default_rng(0).standard_normal((side, side), np.float32), dtype)
    products, load = (
        _repeated(lambda: jnp.matmul(matrix, matrix, precision=precision), calls),
        timing.Load(target.is_cpu),
    )
    return 2 * side**3 * calls / min(timeit.repeat(products, number=1, repeat=8)), load.is_crowded()


def _repeated(work: Callable[[], object], calls: int) -> Callable[[], None]:
    """Return a function that calls `work` so many times. As in training, only the last call is waited for."""

    def repeat() -> None:
        for _ in range(calls):
            result = work()
        jax.block_until_ready(result)

    return repeat
