"""The hardware that programs are built for. This is the only module that asks JAX which devices there are.

Everything that chooses kernels, packing or limits reads a `Target`, so it can choose for a card that is not there.
"""

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import psutil
from jax.extend.mlir import ir
from jax.sharding import AbstractMesh, Mesh, Sharding, make_single_device_sharding

from actbench.cards import Card, parse_cards
from actbench.config import TrainSettings
from actbench.environ import GPU_MEMORY_FRACTION, variables
from actbench.errors import ActbenchError, InputError
from actbench.runtime import load_cuda_compiler

_COMPILER, _LIBRARIES = "jax-cuda13-plugin", ("nvidia-cuda-nvcc", "nvidia-cudnn-cu13")
"""The package of XLA's GPU compiler, and those of the libraries that it calls, which a system may have instead."""
_NODE_CORES = 8
"""The CPU cores that a machine with cards is taken to have."""
_DEVICELESS_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
"""XLA's options where no card can time kernels. Untuned Triton products would be a poor guess, so cuBLAS is used."""
_PLANS_ATTENTION = jaxlib.__version__ != "0.10.2"
"""Whether XLA asks cuDNN for a plan of each fused attention as it compiles. That fails without a card."""


@dataclass(frozen=True)
class Target:
    """One machine's devices, which are all of one kind.

    `Target.local()` describes this machine. `Target.of("h100x8")` describes known cards, for which programs compile but
    do not run. Any other is written out, and its programs can only be lowered:

        Target("tpu", "TPU v5e", memory_bytes=16 * 2**30, device_count=8)

    Attributes:
        platform: JAX's name for the kind of device: "cpu", "gpu" or "tpu".
        name: The device's model, as records and reports show it.
        memory_bytes: The memory that JAX may allocate on one device. For a CPU it is the machine's RAM.
        device_count: The number of devices that a stack or a batch may be divided over.
        compute_capability: That of an NVIDIA card, such as 9.0 for an H100, and None for any other device.
        cores: The CPU cores that a process may use.
        devices: JAX's handles of the devices, or none if they are not there.
        card: The card that programs are compiled for although it is not there.
    """

    platform: str
    name: str
    memory_bytes: int
    device_count: int = 1
    compute_capability: float | None = None
    cores: int = 1
    devices: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    card: Card | None = field(default=None, repr=False)

    @classmethod
    def local(cls) -> "Target":
        """Describe the devices that JAX uses in this process. The first call opens them."""
        devices = tuple(jax.local_devices())
        first = devices[0]
        return cls(
            platform=first.platform,
            name=_processor_name() if first.platform == "cpu" else first.device_kind,
            memory_bytes=(first.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total,
            device_count=len(devices),
            compute_capability=float(first.compute_capability) if "cuda" in first.client.platform_version else None,
            cores=local_cores(),
            devices=devices,
        )

    @classmethod
    def of(cls, spelling: str) -> "Target":
        """Describe a machine of known cards, such as "h100x8" or "l4". Compiling for it needs the `forecast` extra."""
        card, count = parse_cards(spelling)
        limit = int(card.memory_bytes * GPU_MEMORY_FRACTION)
        return cls("gpu", card.name, limit, count, card.compute_capability, _NODE_CORES, card=card)

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def total_memory_bytes(self) -> int:
        """The memory of all devices together. Several CPU devices share the same RAM."""
        return self.memory_bytes * (1 if self.is_cpu else self.device_count)

    def lower(self, traced: jax.stages.Traced) -> jax.stages.Lowered:
        """Lower a traced function for these devices, whether they are there or not."""
        if self.devices:
            return traced.lower()
        name = ("cuda" if self.compute_capability else "rocm") if self.platform == "gpu" else self.platform
        lowered = traced.lower(lowering_platforms=(name,))
        if self.card and _PLANS_ATTENTION:
            module: Any = lowered.compiler_ir()
            module.operation.walk(_rename_attention)
        return lowered

    def mesh(self, size: int) -> Mesh | AbstractMesh:
        """A mesh of the first `size` devices, along one axis named "devices"."""
        devices = absent_devices(self.card, self.device_count) if self.card else self.devices
        return Mesh(np.array(devices[:size]), "devices") if devices else AbstractMesh((size,), ("devices",))

    @property
    def can_compile(self) -> bool:
        return bool(self.devices or self.card)

    @property
    def lone_sharding(self) -> Sharding | None:
        """The sharding that puts a program of one device on the target. JAX needs none where the devices are there."""
        return make_single_device_sharding(absent_devices(self.card, self.device_count)[0]) if self.card else None

    def compiler_options(self, options: dict[str, Any] | None = None) -> dict[str, Any] | None:
        """Return these options of XLA with those that compiling for an absent card needs."""
        if not self.card:
            return options
        return {**(options or {}), **_DEVICELESS_OPTIONS, "xla_gpu_mock_custom_calls": _PLANS_ATTENTION}

    def matmul_precision(self, train: TrainSettings) -> str:
        """The format to which matrix products round their inputs under these settings."""
        if train.dtype != "float32" or train.precision == "highest" or self.is_cpu:
            return train.dtype
        if self.platform == "tpu":
            return "bfloat16"
        return "tf32" if (self.compute_capability or 0) >= 8 else "float32"

    def memory_stats(self) -> dict[str, int]:
        """The current counts of the first device's allocator. They are empty for a CPU, and for an absent device."""
        return (self.devices and self.devices[0].memory_stats()) or {}


def _rename_attention(operation: Any) -> Any:
    """Give a call of cuDNN's attention a name that XLA does not know, so that it assigns buffers and plans nothing."""
    if operation.name == "stablehlo.custom_call":
        name = operation.attributes["call_target_name"].value
        if name.startswith("__cudnn$fmha"):
            operation.attributes["call_target_name"] = ir.StringAttr.get(f"absent{name}", operation.context)
    return ir.WalkResult.ADVANCE


def compiler_versions() -> dict[str, str]:
    """Return the version of each package of XLA's GPU compiler, or raise an InputError if the compiler is missing."""
    versions = {}
    for name in (_COMPILER, *_LIBRARIES):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    if _COMPILER not in versions:
        raise InputError(
            "compiling for a card needs XLA's GPU compiler, which is the `forecast` extra and runs on Linux. Give "
            "scripts/actbench ACTBENCH_EXTRAS=forecast, or run: pip install 'actbench-jax[forecast]'"
        )
    return versions


@functools.cache
def absent_devices(card: Card, count: int) -> tuple[Any, ...]:
    """Return JAX's handles of a machine with so many of these cards. They only compile, and touch no real card."""
    from jax.experimental import topologies

    compiler_versions()
    # The compiler would log errors about each program that is too large, which a forecast reports in its own words.
    with variables({"TF_CPP_MIN_LOG_LEVEL": "3"}):
        load_cuda_compiler()
    machine = topologies.get_topology_desc(card.name, "cuda", target_config=card.target_config, topology=f"1x1x{count}")
    return tuple(machine.devices)


def local_cores() -> int:
    """The number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} CPU"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error says that a computation found no memory. An error of actbench's own only quotes one."""
    is_reported = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
    return is_reported and not isinstance(error, ActbenchError)


_DEVICE_FILES = Path("/dev")
_IOMMU_GROUPS = Path("/sys/kernel/iommu_groups")
_WSL_DRIVERS = Path("/usr/lib/wsl/lib")
_GOOGLE = "0x1ae0"
_DISK_OR_NETWORK = ("0x01", "0x02")
"""The PCI vendor of TPUs, and the PCI classes of that vendor's disks and network cards."""


def unused_accelerator(target: Target) -> str | None:
    """Return a warning if the target is the CPU although this machine has a GPU or a TPU."""
    for kind, is_present, extra in (("GPU", _has_gpu, "cuda"), ("TPU", _has_tpu, "tpu")):
        if target.is_cpu and is_present():
            return (
                f"This machine has a {kind}, but JAX uses the CPU. Install the `{extra}` extra "
                f"(ACTBENCH_EXTRAS={extra} scripts/actbench ...), and check JAX_PLATFORMS."
            )
    return None


def _has_gpu() -> bool:
    """Whether the machine has an NVIDIA card. WSL2 shows any make as /dev/dxg, so there the host's drivers decide."""
    devices, drivers = _entries(_DEVICE_FILES), _entries(_WSL_DRIVERS)
    may_be_cuda = not drivers or any(name.startswith("libcuda.") for name in drivers)
    return any(re.match(r"nvidia\d", name) for name in devices) or ("dxg" in devices and may_be_cuda)


def _has_tpu() -> bool:
    """Whether the machine has a TPU. Older ones are /dev/accel0 and so on, and newer ones are groups in /dev/vfio."""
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
