"""Times a few steps of a program as a sweep runs it, with other runs beside it, to estimate a study's time."""

import time
from dataclasses import dataclass, replace

import jax
import numpy as np

from actbench.runtime import thread_pool
from actbench.training import cost, packing
from actbench.training.compiling import compiling_ahead
from actbench.training.evaluation import evaluation_batch_size
from actbench.training.program import Program
from actbench.training.workload import Job

_FLOPS_PER_BYTE = 3
"""A byte that a step holds takes about as long as this many FLOPs of a matrix product. The term matters where
activations, norms or the optimiser take most of a step."""
_SHARE_OF_MATRIX_RATE = 0.5
"""The share of a large matrix product's rate at which a large model gets through its `effort`.

On an AMD EPYC these two put the steps of MLPs, CNNs, a ResNet and Llamas at 0.75 to 1.5 times their measured time.
"""
_LONGEST_STEP_SECONDS = 1.0
_ROUND_SECONDS = 0.03
_FEWEST_STEPS = 4
"""A chunk first allocates its working memory, which can take as long as a step. Training pays that once a chunk."""
_ROUNDS = 5
_SLOW_ROUNDS = 3
"""The number of rounds where the fewest steps take longer than a round should."""


@dataclass(frozen=True)
class Pace:
    """The seconds for which each part of a pack's training takes up the whole machine.

    Where two packs train side by side, these are half of the seconds that each pack waits for.

    Attributes:
        step: One training step.
        example: Scoring one example, in a batch of `evaluation_batch_size`.
        start: Making the first weights and the optimiser's state.
        compiling: Tracing and compiling the programs, or loading them where the cache had them.
        compiling_afresh: The same if the cache has none of them.
    """

    step: float
    example: float
    start: float = 0.0
    compiling: float = 0.0
    compiling_afresh: float = 0.0

    def scaled(self, timed: Program, other: Program) -> "Pace":
        """Return the pace of the `other` program, in proportion to its effort, given that this is the `timed` one's."""
        factor = effort(other) / effort(timed)
        batches = timed.workload.train.batch_size / other.workload.train.batch_size
        return replace(
            self, step=self.step * factor, example=self.example * factor * batches, start=self.start * factor
        )


def effort(program: Program) -> float:
    """Return the work of one step on one device, for all its lanes, in FLOPs and their equivalent in memory traffic."""
    workload = program.workload
    held = packing.least_bytes(workload) + workload.counts.work_bytes
    devices = 1 if program.target.is_cpu else program.devices
    return (workload.counts.flops + _FLOPS_PER_BYTE * held) * program.lanes / devices


def by_flops(program: Program) -> Pace:
    """Return the pace that follows from the speed of a matrix product. A forward pass counts as a third of a step."""
    step = effort(program) / (_SHARE_OF_MATRIX_RATE * cost.matrix_rate(program.workload))
    return Pace(step, step / 3 / program.workload.train.batch_size)


def can_time(program: Program) -> bool:
    """Whether the program's step is short, and its pack small, enough to run for the sake of an estimate."""
    workload = program.workload
    needed = workload.data.resident_bytes + packing.most_bytes(workload) * max(1, program.lanes // program.devices)
    return needed <= program.target.memory_bytes and by_flops(program).step <= _LONGEST_STEP_SECONDS


def measure(program: Program, job: Job, side_by_side: int) -> Pace:
    """Compile the program, and time it on `side_by_side` threads at once. Each figure is a median of several rounds.

    Threads share cores, memory bandwidth and the device, so timing them together tells what a sweep gains from them.
    """
    began = time.perf_counter()
    with compiling_ahead(program.compilations(job)):
        pass
    compiling = time.perf_counter() - began
    pool = thread_pool(side_by_side)
    try:
        threads = [pool.submit(_rounds, program, job) for _ in range(side_by_side)]
        step, example, start = np.median([each for thread in threads for each in thread.result()], 0) / side_by_side
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    # A program from the cache keeps the time that it took to compile. The other programs of a run add about a half.
    return Pace(step, example, start, compiling, max(compiling, 1.5 * (program.full_chunk.compile_seconds or 0)))


def _rounds(program: Program, job: Job) -> list[tuple[float, float, float]]:
    """Return the seconds of a step, of scoring an example and of starting a run, in each round after a warm-up."""
    workload, size = program.workload, evaluation_batch_size(program.workload)
    batch = workload.data.sample.take(np.arange(size) % len(workload.data.sample))
    shape = (program.lanes, program.chunk_steps, workload.train.batch_size)
    indices = program.padded(np.random.default_rng(0).integers(workload.data.n_train, size=shape))

    def timed(steps: int) -> tuple[float, float, float]:
        began = time.perf_counter()
        state = jax.block_until_ready(program.init([job] * program.lanes))
        started = time.perf_counter()
        state, _ = jax.block_until_ready(program.chunk(state, indices, 0, steps))
        trained = time.perf_counter()
        program.evaluate(state.weights, batch)
        return (trained - started) / steps, (time.perf_counter() - trained) / size, started - began

    def fitting(steps: int) -> int:
        return program.chunk_steps if program.static_length else min(steps, program.chunk_steps)

    found = [timed(fitting(1))]
    # The fastest step so far sizes a round, because a stall can only make one look slower.
    while len(found) <= (_SLOW_ROUNDS if (step := min(found)[0]) * _FEWEST_STEPS > _ROUND_SECONDS else _ROUNDS):
        found.append(timed(fitting(max(_FEWEST_STEPS, round(_ROUND_SECONDS / step)))))
    return found[1:]
