"""The device that runs train on: what it is, and what it holds."""

import functools
import importlib.metadata
import os
import platform
import threading
import weakref
from pathlib import Path
from typing import Any

import jax
import psutil

import actbench
from actbench.records import Environment

_copies: dict[int, jax.Array] = {}
_copying = threading.Lock()


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_bytes() -> int:
    """All the memory that the device offers."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit") or psutil.virtual_memory().total


def resident(array: Any) -> jax.Array:
    """The device's one copy of a host array, shared by all arms for as long as the array lives."""
    with _copying:
        if id(array) not in _copies:
            _copies[id(array)] = jax.device_put(array, may_alias=False)
            weakref.finalize(array, _copies.pop, id(array))
        return _copies[id(array)]


@functools.cache
def device_name() -> str:
    if not on_cpu():
        return jax.local_devices()[0].device_kind
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} CPU"


@functools.cache
def environment(dtype: str, stack_size: int | None = None) -> Environment:
    libraries = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")}
    return Environment(
        device=device_name(),
        backend=jax.default_backend(),
        dtype=dtype,
        packing="stacked" if stack_size else "solo",
        stack_size=stack_size or 1,
        threads=cores(),
        versions={"actbench": actbench.__version__, "python": platform.python_version(), **libraries},
    )
