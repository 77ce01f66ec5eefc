"""Whether data fits into memory and onto the device, decided before it is read or copied."""

from pathlib import Path

import psutil

from actbench.errors import InputError

_DEVICE_SHARE = 0.5
"""Data may take this much of an accelerator. Weights and activations need the rest."""
_MOST_COPIED_BYTES = 2**30
"""A CPU's copy of the data is in the same memory as the original, and is worth making only while it is small."""
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


class DoesNotFit(InputError):
    """Data is too large to load into memory. A source that can work on disk does so instead."""


def host_bytes() -> int:
    """The memory that is free, or a container's limit if that is less."""
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.is_file()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def device_bytes() -> int | None:
    """What JAX may allocate on the accelerator. None on a CPU."""
    import jax  # Reading a table needs none.

    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def check_host(name: str, needed: int) -> None:
    if needed > (free := host_bytes()):
        raise DoesNotFit(
            f"{name} does not fit in memory: loading it needs {size(needed)}, and {size(free)} is available. "
            "Use a part of the data, or a larger machine."
        )


def fits_device(needed: int) -> bool:
    """Whether the device may hold data of this size. Free memory has no say, so a continued study decides alike."""
    limit = device_bytes()
    return needed <= (_DEVICE_SHARE * limit if limit else _MOST_COPIED_BYTES)


def size(count: float) -> str:
    """A number of bytes, for people."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"
