"""The memory that a program takes on each device, as the compiler and the allocator give it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from actbench.data.memory import size
from actbench.errors import InputError
from actbench.training import device, packing
from actbench.training.program import Program
from actbench.training.workload import Job

_BALLAST_ROW = 2**12


def step_bytes(program: Program, job: Job) -> int | None:
    """What the compiler reserves for training, less the data set and the indices into it. None if it does not say."""
    if (sizes := program.compiled_chunk(job).memory_analysis()) is None:
        return None
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return held - sizes.alias_size_in_bytes - _bytes(program.chunk_arguments(job)[1:])


def require_fit(program: Program, job: Job) -> None:
    """Refuse a single run that cannot fit the device. It compiles only where an estimate leaves that in doubt."""
    workload, limit = program.workload, device.memory_bytes()
    data = workload.data.resident_bytes
    if program.lanes > 1 or data + packing.most_bytes(workload) <= limit:
        return
    try:
        selected = _bytes(program.abstract_state(job).weights) * (workload.train.select == "best")
        needed = data + selected + (step_bytes(program, job) or 0)
    except Exception as error:
        if not device.is_out_of_memory(error):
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


def allocator_peak(work: Callable[[], object], expected: int) -> int | None:
    """The most that the allocator hands out for this work. None where it keeps no count, or has no room to tell.

    Its peak cannot be reset, so an unused array first takes up the room between the bytes in use and the peak so far.
    """
    stats = device.memory_stats()
    if "peak_bytes_in_use" not in stats or stats["peak_bytes_in_use"] + expected > 0.8 * device.memory_bytes():
        return None
    try:
        rows = math.ceil((stats["peak_bytes_in_use"] - stats["bytes_in_use"]) / _BALLAST_ROW)
        ballast = jax.block_until_ready(jnp.zeros((rows, _BALLAST_ROW), jnp.uint8))
        before = device.memory_stats()["bytes_in_use"]
        jax.block_until_ready(work())
        del ballast
    except Exception as error:
        if device.is_out_of_memory(error):
            return None
        raise
    return device.memory_stats()["peak_bytes_in_use"] - before


def _bytes(tree: Any) -> int:
    """The share of one device in these abstract arrays."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape) if array.sharding else array.shape) * array.dtype.itemsize
        for array in jax.tree.leaves(tree)
    )
