"""Refusing sizes that cannot fit into memory, from shapes alone and before anything of that size is made.

Each size here is a lower bound, and is held against all the memory that a run could have. So nothing that can train is
refused. `training.memory` asks the compiler about the sizes in between, when their runs are about to train.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import psutil
from jax.extend import core

from actbench.config import Settings
from actbench.config.cluster import ClusterSettings
from actbench.data.memory import size
from actbench.errors import InputError
from actbench.models import Network
from actbench.models.output_layer import without_output_layer
from actbench.models.rewriting import CONVOLUTION
from actbench.training import device, large_vocabulary, packing
from actbench.training.batches import index_dtype
from actbench.training.workload import Workload

_NUMBER_BYTES = 32
"""A number in a record's curves, as a Python object and the pointer to it."""
_LARGEST_ACCELERATOR_BYTES = 2**39
"""A cluster's driver cannot see its workers' accelerators, so it takes each to be this large."""


def check_limits(workload: Workload, settings: Settings) -> None:
    """Raise an InputError that names the key, if the batch, the evaluations or the stack are certainly too large."""
    runs = settings.runs_per_arm
    host = _host_bytes()
    _check_evaluations(workload, runs, host)
    room = max(host, _device_bytes(), _worker_bytes(settings.cluster))
    _check_batch(workload, room)
    lanes = settings.execution.stack_size and packing.layout(workload, runs, settings.execution)[0]
    # A stack that is merely too large is halved when it runs out of memory. One of mostly padding never gets that far.
    if lanes and lanes > max(runs, packing.MOST_STACKED) and (needed := lanes * packing.least_bytes(workload)) > room:
        raise InputError(
            f"execution.stack_size={lanes:,} needs at least {size(needed)} of memory, and there is {size(room)}. "
            f"Lower it: an arm has only {runs:,} runs."
        )


def _check_evaluations(workload: Workload, runs: int, room: int) -> None:
    """Selection and the report hold the curves of all runs in memory at once."""
    train = workload.train
    evaluations = math.ceil(train.steps / train.eval_interval)
    curves = 2 + (len(workload.scorer.names) if workload.data.val else 0)  # The steps, the training loss and metrics.
    if (needed := evaluations * curves * runs * _NUMBER_BYTES) > room:
        raise InputError(
            f"train.eval_every={train.eval_interval:,} makes {evaluations:,} evaluations in {train.steps:,} steps. "
            f"Their curves need at least {size(needed)} of memory, and there is {size(room)}. "
            "Raise train.eval_every, or lower train.steps or train.epochs."
        )


def _check_batch(workload: Workload, room: int) -> None:
    """A step holds its examples' indices, and the operands and the result of its largest matrix product."""
    batch_size = workload.train.batch_size
    indices = batch_size * index_dtype(workload.data.n_train).itemsize
    if indices + workload.counts.work_bytes <= room:
        return
    network = Network(workload.model_config)
    forward = jax.make_jaxpr(lambda weights, x: network.apply(weights, x, train=True)[0])
    traced = forward(network.abstract_weights(), workload.model_config.inputs(workload.train.micro_batch))
    if large_vocabulary.piece_count(workload.data.task, math.prod(traced.in_avals[-1].shape)) > 1:
        traced, _ = without_output_layer(traced)
    if (needed := indices + max(_product_bytes(traced.jaxpr), default=0)) > room:
        raise InputError(
            f"train.batch_size={batch_size:,} needs at least {size(needed)} of memory for one step, and there is "
            f"{size(room)}. Lower it: the training split has {workload.data.n_train:,} examples."
            + " Or raise train.accumulate."
            * (indices <= room)
        )


def _product_bytes(jaxpr: core.Jaxpr) -> Iterator[int]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", CONVOLUTION):
            arrays: dict[int, Any] = {id(variable): variable.aval for variable in (*equation.invars, *equation.outvars)}
            yield sum(array.size * array.dtype.itemsize for array in arrays.values())
        for inner in core.jaxprs_in_params(equation.params):
            yield from _product_bytes(inner)


def _host_bytes() -> int:
    return psutil.virtual_memory().total + psutil.swap_memory().total


def _device_bytes() -> int:
    """A batch or a stack may be spread over all accelerators."""
    return device.memory_stats().get("bytes_limit", 0) * jax.local_device_count()


def _worker_bytes(cluster: ClusterSettings) -> int:
    accelerators = cluster.gpus + cluster.resources.get("TPU", 0) + ("gres" in cluster.sbatch)
    return int(max((cluster.memory_gb or 0) * 2**30, accelerators * _LARGEST_ACCELERATOR_BYTES))
