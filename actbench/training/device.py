"""The device that runs train on: what it is, and what it holds."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
import threading
import weakref
from pathlib import Path
from typing import Any

import jax
import psutil

from actbench.config import TrainSettings
from actbench.errors import ActbenchError
from actbench.records import Environment
from actbench.version import VERSION

_copies: dict[tuple[int, jax.sharding.Sharding | None], jax.Array] = {}
_copying = threading.Lock()
_DEVICE_FILES = Path("/dev")
_IOMMU_GROUPS = Path("/sys/kernel/iommu_groups")
_WSL_DRIVERS = Path("/usr/lib/wsl/lib")
_GOOGLE = "0x1ae0"
_DISK_OR_NETWORK = ("0x01", "0x02")
"""The PCI vendor of TPUs, and the PCI classes of that vendor's other devices."""


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def compute_capability() -> float | None:
    """That of an NVIDIA card, such as 9.0 for an H100, and None on any other device."""
    first = jax.local_devices()[0]
    return float(first.compute_capability) if "cuda" in first.client.platform_version else None


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_stats() -> dict[str, int]:
    """The counts of the first device's allocator. A CPU has none."""
    return jax.local_devices()[0].memory_stats() or {}


def memory_bytes() -> int:
    """All the memory that the device offers."""
    return memory_stats().get("bytes_limit") or psutil.virtual_memory().total


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a computation found no memory. An error of actbench's own is never that, even if it quotes one."""
    is_reported = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
    return is_reported and not isinstance(error, ActbenchError)


def resident(array: Any, sharding: jax.sharding.Sharding | None = None) -> jax.Array:
    """The device's one copy of a host array, shared by all arms for as long as the array lives."""
    key = id(array), sharding
    with _copying:
        if key not in _copies:
            _copies[key] = jax.device_put(array, sharding, may_alias=False)
            weakref.finalize(array, _copies.pop, key)
        return _copies[key]


def unused_accelerator() -> str | None:
    """A warning if this machine has a GPU or a TPU, and JAX computes on the CPU."""
    for kind, is_present, extra in (("GPU", _has_gpu, "cuda"), ("TPU", _has_tpu, "tpu")):
        if on_cpu() and is_present():
            return (
                f"This machine has a {kind}, but JAX uses the CPU. Install the `{extra}` extra "
                f"(ACTBENCH_EXTRAS={extra} scripts/actbench ...), and check JAX_PLATFORMS."
            )
    return None


def _has_gpu() -> bool:
    """WSL2 shows any make of GPU as /dev/dxg. It is taken for NVIDIA's unless the host's drivers lack CUDA."""
    devices, drivers = _entries(_DEVICE_FILES), _entries(_WSL_DRIVERS)
    may_be_cuda = not drivers or any(name.startswith("libcuda.") for name in drivers)
    return any(re.match(r"nvidia\d", name) for name in devices) or ("dxg" in devices and may_be_cuda)


def _has_tpu() -> bool:
    """Older TPUs are /dev/accel0 and so on. Newer ones are numbered groups in /dev/vfio, as other devices can be."""
    groups = [name.removeprefix("noiommu-") for name in _entries(_DEVICE_FILES / "vfio")]
    is_older = any(re.match(r"accel\d", name) for name in _entries(_DEVICE_FILES))
    return is_older or any(_may_be_tpu(_IOMMU_GROUPS / group / "devices") for group in groups if group.isdecimal())


def _may_be_tpu(members: Path) -> bool:
    """Whether a VFIO group has a TPU among its members, or the system does not list them."""
    names = _entries(members)
    for name in names:
        with contextlib.suppress(OSError):  # It is not a PCI device.
            vendor, kind = ((members / name / fact).read_text().strip() for fact in ("vendor", "class"))
            if vendor == _GOOGLE and not kind.startswith(_DISK_OR_NETWORK):
                return True
    return not names


def _entries(folder: Path) -> list[str]:
    try:
        return [entry.name for entry in folder.iterdir()]
    except OSError:
        return []


def matmul_precision(train: TrainSettings) -> str:
    """What matrix products round their inputs to."""
    if train.dtype != "float32" or train.precision == "highest" or on_cpu():
        return train.dtype
    if jax.default_backend() == "tpu":
        return "bfloat16"
    return "tf32" if (compute_capability() or 0) >= 8 else "float32"


@functools.cache
def device_name() -> str:
    if not on_cpu():
        return jax.local_devices()[0].device_kind
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} CPU"


@functools.cache
def environment(train: TrainSettings, stack_size: int | None, devices: int, deterministic: bool) -> Environment:
    libraries = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")}
    return Environment(
        device=device_name(),
        backend=jax.default_backend(),
        dtype=train.dtype,
        precision=matmul_precision(train),
        deterministic=deterministic or jax.default_backend() != "gpu",
        packing="stacked" if stack_size else "sharded" if devices > 1 else "solo",
        devices=devices,
        stack_size=stack_size or 1,
        threads=cores(),
        versions={"actbench": VERSION, "python": platform.python_version(), **libraries},
    )
