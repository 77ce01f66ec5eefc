"""How runs share the device.

On a CPU, `vmap` over runs gains nothing, and running them side by side does. On an accelerator one small run leaves most of the
chip idle, so runs are stacked.
"""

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


def stack_size(workload: Workload, runs: int, execution: ExecutionSettings) -> int | None:
    """The lanes of a stack for a workload with this many runs, or None to train them one by one."""
    if execution.packing == "solo" or (execution.packing == "auto" and device.on_cpu()):
        return None
    if execution.stack_size:
        return execution.stack_size
    most = min(MOST_STACKED, _fitting(workload))
    size = -(-runs // -(-runs // most))
    return size if size > 1 or execution.packing == "stacked" else None


def workers(workloads: list[Workload], execution: ExecutionSettings) -> int:
    """How many packs train at once.

    XLA hands parts of a step to its own threads and waits for them. A second run per core fills those waits.
    """
    if execution.workers:
        return execution.workers
    return min([2 * device.cores(), *map(_fitting, workloads)]) if device.on_cpu() else 1


def _fitting(workload: Workload) -> int:
    """How many runs fit into half of the device's memory. The estimate of a run's needs errs on the high side."""
    # Evaluation takes larger batches, but keeps nothing for a backward pass.
    widening = max(1, evaluation_batch_size(workload) / workload.train.batch_size / 3)
    return max(1, int(device.memory_bytes() / 2 / (least_bytes(workload) + workload.counts.work_bytes * widening)))
