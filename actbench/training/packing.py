"""How runs share the devices.

On a CPU, `vmap` over runs gains nothing, and running them side by side does. On an accelerator one small run leaves
most of the chip idle, so runs are stacked. A stack is spread over all local devices, and a run that is too large to
stack splits its batch over them.
"""

import math

import jax

from actbench.config import ExecutionSettings
from actbench.training import device
from actbench.training.evaluation import evaluation_batch_size
from actbench.training.workload import Workload

MOST_STACKED = 256
_COPIES_OF_PARAMS = 6
"""Parameters, gradients, two moments, an update and the selected weights."""


def least_bytes(workload: Workload) -> int:
    """Memory that one run certainly needs."""
    return 4 * _COPIES_OF_PARAMS * workload.counts.params


def layout(workload: Workload, runs: int, execution: ExecutionSettings) -> tuple[int | None, int]:
    """For a workload with this many runs: the lanes of a stack, or None for one run at a time, and its devices."""
    packing, devices = execution.packing, jax.local_device_count()
    if packing == "solo" or (packing == "auto" and device.on_cpu()):
        return None, 1
    is_large = packing == "auto" and not execution.stack_size and (_fitting(workload) == 1 or runs < max(devices, 2))
    if packing == "sharded" or is_large:
        return None, math.gcd(devices, workload.train.batch_size)
    if execution.stack_size:
        return execution.stack_size, math.gcd(devices, execution.stack_size)
    stacks = math.ceil(runs / (devices * min(MOST_STACKED, _fitting(workload))))
    return devices * math.ceil(runs / stacks / devices), devices


def workers(workloads: list[Workload], execution: ExecutionSettings, cores: int | None = None) -> int:
    """How many packs train at once. `cores` is this process's share of the machine, if it has not all of it.

    A second run per core has the core while the first waits for a compilation, and evens out the end of a sweep.
    """
    if execution.packing == "sharded":
        return 1  # Programs that wait for each other across devices must not interleave.
    if execution.workers:
        return execution.workers
    return min([2 * (cores or device.cores()), *map(_fitting, workloads)]) if device.on_cpu() else 1


def is_single_threaded(workload: Workload, runs: int, execution: ExecutionSettings) -> bool:
    """Whether a study of this many runs has one in progress for every core."""
    solo = layout(workload, runs, execution) == (None, 1)
    return device.on_cpu() and solo and min(runs, workers([workload], execution)) >= device.cores()


def _fitting(workload: Workload) -> int:
    """How many runs fit into half of the device's memory. The estimate of a run's needs errs on the high side."""
    # Evaluation takes larger batches, but keeps nothing for a backward pass.
    widening = max(1, evaluation_batch_size(workload) / workload.train.batch_size / 3)
    return max(1, int(device.memory_bytes() / 2 / (least_bytes(workload) + workload.counts.work_bytes * widening)))
