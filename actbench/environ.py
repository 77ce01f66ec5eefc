"""Environment variables: those through which JAX learns how to use a GPU's memory, and a way to set any for a while.

It imports no JAX, so that the command line can apply it before a config file has the chance to open a device.

Variables:
    ACTBENCH_CACHE: The folder for compiled programs and prepared data, in place of the user's cache folder. It may be
        deleted while no study runs.
    ACTBENCH_STATE: The folder in which looks at test sets are noted across studies, in place of the user's state
        folder.
    ACTBENCH_EXTRAS: In a clone, the extras that `scripts/actbench` installs, such as `cuda,torch`.
    ACTBENCH_COMMAND: What suggested commands start with, in place of `actbench`. `scripts/actbench` sets it.
    XLA_PYTHON_CLIENT_PREALLOCATE: Set to `false` unless you set it, so that JAX takes a GPU's memory as it needs it.
    XLA_PYTHON_CLIENT_MEM_FRACTION: Without preallocation, set to 0.9 unless you set it: the share of a GPU that JAX may
        take.
    TFDS_DATA_DIR, RAY_ADDRESS: The defaults of `data.tfds_dir` and `cluster.address`.
    HF_HOME, HF_TOKEN: The cache and the access token for tokenizers and weights from the Hugging Face Hub.
    WANDB_*, MLFLOW_*: The trackers' own settings, such as `WANDB_PROJECT` and `MLFLOW_TRACKING_URI`, apply.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping

GPU_MEMORY_FRACTION = 0.9
"""The share of a card that JAX may allocate. CUDA's context, cuDNN and NCCL need the rest, outside JAX's allocator."""
_FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
"""JAX's manual gives the first name and jaxlib accepts either, but it raises if both are set."""


def configure_gpu_memory() -> None:
    """Have JAX take a GPU's memory as it needs it, up to `GPU_MEMORY_FRACTION`. The user's own variables prevail.

    By default JAX takes 75% of a card at once, which leaves too little for a second study or a notebook. Without
    preallocation that share remains as a limit. JAX reads the variables once, when it first opens any device.
    """
    is_on_demand = os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false") in ("false", "False", "0")
    if is_on_demand and not any(map(os.environ.get, _FRACTION_VARIABLES)):
        os.environ[_FRACTION_VARIABLES[0]] = str(GPU_MEMORY_FRACTION)


@contextlib.contextmanager
def variables(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set these environment variables within the context, and then restore them. A value of None unsets one."""
    before = {name: os.environ.get(name) for name in changes}
    try:
        _apply(changes)
        yield
    finally:
        _apply(before)


def _apply(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
