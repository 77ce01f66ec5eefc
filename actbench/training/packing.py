"""How runs share devices. Each choice follows from the config and the target, so a continued study repeats it.

On a CPU, `vmap` over runs gains nothing, and running them side by side does. On an accelerator one small run leaves
most of the chip idle, so runs are stacked until a step has enough work to fill it. A stack is divided over all devices.
A run that fills a device alone divides its batch over them, and its state too if that is large.
"""

import math
from collections.abc import Sequence

from actbench.config import ExecutionSettings
from actbench.errors import InputError
from actbench.target import Target
from actbench.training.evaluation import evaluation_batch_size
from actbench.training.workload import Workload

Layout = tuple[int | None, int]
"""The lanes of a stack, or None for one run at a time, followed by the number of devices."""

MOST_STACKED = 256
_FILLING_FLOPS = 2e10
"""A step of this much work fills an accelerator. On an H200, stacking 256 MLPs of 8 MFLOP a step made each 60 times
faster, and stacking eight ResNets of 31 GFLOP gained nothing."""
_MOST_AT_ONCE = 4
_COPIES_OF_PARAMS = 6
"""Training holds the parameters, their gradients, two moments, an update and the selected weights."""


def least_bytes(workload: Workload) -> int:
    """Return a lower bound on the memory that one run needs."""
    return 4 * _COPIES_OF_PARAMS * workload.counts.params


def most_bytes(workload: Workload) -> int:
    """Return an estimate of one run's memory that errs on the high side."""
    # Evaluation takes larger batches, but keeps nothing for a backward pass.
    widening = max(1, evaluation_batch_size(workload) / workload.train.micro_batch / 3)
    return int(least_bytes(workload) + workload.counts.work_bytes / workload.train.accumulate * widening)


def require_room(workload: Workload, execution: ExecutionSettings) -> None:
    """Raise an InputError if a run's parameters and optimiser state exceed all the memory that they could use."""
    target = workload.target
    room = target.memory_bytes * (1 if target.is_cpu else layout(workload, 1, execution)[1])
    if (needed := least_bytes(workload)) > room:
        raise InputError(
            f"training it takes {needed / 2**30:,.1f} GiB, of {room / 2**30:,.1f} GiB. Give a smaller model in "
            "`models`, or ask for larger workers with cluster.gpus or cluster.memory_gb."
        )


def shards_state(workload: Workload, execution: ExecutionSettings) -> bool:
    """Whether a run on several devices divides its parameters and its optimiser's state among them, as FSDP does.

    It does if a copy of those would take over half of a device, and so leave a step too little to work in.
    """
    return execution.packing == "fsdp" or 2 * least_bytes(workload) > workload.target.memory_bytes


def layout(workload: Workload, runs: int, execution: ExecutionSettings) -> Layout:
    """Choose the stack size and the number of devices for a workload that has this many runs."""
    packing, devices = execution.packing, workload.target.device_count
    if packing == "solo" or (packing == "auto" and workload.target.is_cpu):
        return None, 1
    most = min(MOST_STACKED, _fitting(workload), filling(workload.counts.flops) if packing == "auto" else MOST_STACKED)
    is_large = packing == "auto" and not execution.stack_size and (most == 1 or runs < max(devices, 2))
    if packing in ("sharded", "fsdp") or is_large:
        return None, devices if shards_state(workload, execution) else math.gcd(devices, workload.train.micro_batch)
    if execution.stack_size:
        return stack_of(execution.stack_size, workload.target)
    stacks = math.ceil(runs / (devices * most))
    return devices * math.ceil(runs / stacks / devices), devices


def stack_of(lanes: int, target: Target) -> Layout:
    """Return the layout of a stack of this size, on as many devices as divide it."""
    return lanes, math.gcd(target.device_count, lanes)


def workers(packed: Sequence[tuple[Workload, Layout]], execution: ExecutionSettings, target: Target) -> int:
    """The number of packs that train at once.

    On a CPU, a second run per core has the core while the first waits for a compilation, and evens out the end of a
    sweep. On an accelerator, stacks that are too small to fill it cover each other's pauses.
    """
    if execution.packing in ("sharded", "fsdp") or any(lanes is None and devices > 1 for _, (lanes, devices) in packed):
        return 1  # Programs that wait for each other across devices must not interleave.
    if execution.workers:
        return execution.workers
    most = 2 * target.cores if target.is_cpu else _MOST_AT_ONCE
    for workload, (lanes, devices) in packed:
        room = _fitting(workload) if target.is_cpu else min(_fitting(workload), filling(workload.counts.flops))
        most = min(most, room * devices // (lanes or 1))
    return max(1, most)


def is_single_threaded(workload: Workload, runs: int, execution: ExecutionSettings) -> bool:
    """Whether a study of this many runs keeps every core busy with a run of its own."""
    if not workload.target.is_cpu or layout(workload, runs, execution) != (None, 1):
        return False
    return min(runs, workers([(workload, (None, 1))], execution, workload.target)) >= workload.target.cores


def _fitting(workload: Workload) -> int:
    """Return how many runs fit into half of one device's memory."""
    return max(1, workload.target.memory_bytes // 2 // most_bytes(workload))


def filling(flops: int) -> int:
    """Return how many runs with such a step fill an accelerator, as a power of two so that similar arms stack alike."""
    return 2 ** max(0, math.floor(math.log2(_FILLING_FLOPS / max(flops, 1))))
