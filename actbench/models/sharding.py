"""Dividing a piece of work among the devices of a sharded run, where XLA's partitioner cannot or would not.

A sharded run is traced with its mesh as JAX's current one. In any other program these functions change nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

AXIS = "devices"
"""The one axis of `Target.mesh`."""


def device_count() -> int:
    """Return the number of devices that the run being traced is divided over.

    That is 1 for a run on one device, for each run of a stack, and inside `by_shares`.
    """
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[AXIS] if AXIS in mesh.auto_axes else 1


def divided(tree: Any) -> Any:
    """Return these arrays with their first axis divided among the devices."""
    return jax.lax.with_sharding_constraint(tree, PartitionSpec(AXIS)) if device_count() > 1 else tree


def whole(tree: Any) -> Any:
    """Return these arrays with a whole copy on every device."""
    return jax.lax.with_sharding_constraint(tree, PartitionSpec()) if device_count() > 1 else tree


def by_shares(function: Callable[..., Any], *arrays: jax.Array) -> Any:
    """Return `function(*arrays)`, with each device calling it on its own share of their first axis.

    Args:
        function: Must treat each entry of that axis alone, and return arrays with the same first axis. Every device
            gets a whole copy of any array that it closes over.
        *arrays: Arrays whose first axes are equally long. Zeros are added if the devices do not divide that length.
    """
    if (devices := device_count()) == 1:
        return function(*arrays)
    length, spec = len(arrays[0]), PartitionSpec(AXIS)
    padded = (jnp.pad(array, [(0, -length % devices), *[(0, 0)] * (array.ndim - 1)]) for array in arrays)
    results = jax.shard_map(function, in_specs=spec, out_specs=spec, check_vma=False)(*padded)
    return jax.tree.map(lambda result: result[:length], results)
