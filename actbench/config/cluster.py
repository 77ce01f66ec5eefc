"""The `cluster` keys of a config, and the resources that they ask for."""

import re
from typing import Annotated

from pydantic import (
    AfterValidator,
    Field,
    field_validator,
)

from actbench.config.fields import (
    Count,
    Maybe,
    Natural,
    Positive,
    Table,
)
from actbench.config.section import Section

_OWN_OPTIONS = (
    *("array", "clusters", "cpus-per-task", "error", "job-name", "nodes", "ntasks", "ntasks-per-node"),
    *("open-mode", "output", "signal", "time", "wait", "wrap"),
)
"""The sbatch options on which finding, following and requeueing a job depend."""


def _one_line(text: str) -> str:
    """Refuse the characters that quoting cannot keep inside an #SBATCH line."""
    if not text.isprintable() or "\\" in text:
        raise ValueError("cannot hold a line break, a control character or a backslash")
    return text


Line = Annotated[str, AfterValidator(_one_line)]


class ClusterSettings(Section):
    """What a task asks for under `--executor ray` or `slurm`. These keys change no run ID."""

    prefix = "cluster."

    workers: Count
    """The most tasks that run at once."""
    cpus: Count
    """The CPU cores of one task."""
    gpus: Natural
    """The GPUs of one task. GPUs that `cluster.sbatch` asks for take the place of these."""
    memory_gb: Maybe[Annotated[Positive, Field(lt=2**31)]]
    """The memory of one task, in GiB. `None` leaves it to Ray or Slurm."""
    runs_per_task: Maybe[Count]
    """The runs in one task, all of one arm. `None` is an even share per worker, or all that stack together."""
    retries: Natural
    """How many times in a row a task that died without saving anything new is tried again."""
    address: Maybe[Line]
    """Ray only: the cluster to join, such as `auto`. `None` is `$RAY_ADDRESS`, or else a private Ray on this
    machine."""
    resources: Table[Positive]
    """Ray only: the custom resources of one task, such as `{"TPU": 4}`."""
    minutes: Count
    """Slurm only: the time limit of one job. A job that reaches it saves a checkpoint and is queued again."""
    partition: Maybe[Line]
    """Slurm only: the partition. `None` is the cluster's default."""
    sbatch: Table[bool | int | Line]
    """Slurm only: further sbatch options by their long names, such as `{"account": "lab", "exclusive": True}`."""

    @field_validator("sbatch")
    @classmethod
    def _are_options(cls, options: dict[str, bool | int | str]) -> dict[str, bool | int | str]:
        for name in options:
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise ValueError(f"{name!r} is not the long name of an sbatch option, such as 'account' or 'mail-type'")
            if name in _OWN_OPTIONS:
                raise ValueError(f"actbench sets {name!r} itself")
        return options

    @field_validator("resources")
    @classmethod
    def _are_custom(cls, resources: dict[str, float]) -> dict[str, float]:
        if resources.keys() & {"CPU", "GPU", "memory"}:
            raise ValueError("ask for these with cluster.cpus, cluster.gpus and cluster.memory_gb")
        return resources


_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
"""The sbatch options that list entries of the form [TYPE:]COUNT. A job has one task on one node, so they are alike."""
_GENERIC_OPTIONS = ("gres", "tres-per-task")
_GENERIC_ENTRY = re.compile(r"(?:gres[:/])?(?P<name>gpu|mps|shard)(?::[^:=]+?)??(?:[:=](?P<count>\d+))?")
"""An entry of the generic options that gives a job GPUs, or with `mps` and `shard` a part of one."""
_MEMORY = re.compile(r"(?P<amount>\d+)(?P<unit>[KMGT]?)B?", re.IGNORECASE)
_LARGEST_ACCELERATOR_BYTES = 2**39
_LARGEST_NODE_BYTES = 2**45


def sbatch_gpus(cluster: ClusterSettings) -> int:
    """Return the number of GPUs that the options in `cluster.sbatch` ask for."""
    counts = []
    for option, value in cluster.sbatch.items():
        entries = [entry.strip() for entry in str(value).split(",")]
        if option in _GPU_OPTIONS:
            numbers = (entry.rpartition(":")[2] for entry in entries)
            sockets = str(cluster.sbatch.get("sockets-per-node")) if option == "gpus-per-socket" else ""
            counts.append(sum(int(n) for n in numbers if n.isdecimal()) * (int(sockets) if sockets.isdecimal() else 1))
        elif option in _GENERIC_OPTIONS:
            found = [(m["name"], int(m["count"] or 1)) for m in map(_GENERIC_ENTRY.fullmatch, entries) if m]
            counts.append(sum(count if name == "gpu" else min(count, 1) for name, count in found))
    return max(counts, default=0)


def accelerators(cluster: ClusterSettings, executor: str) -> float:
    """Return the number of GPUs and TPU chips that one task gets from the executor "ray" or "slurm"."""
    if executor == "slurm":
        return sbatch_gpus(cluster) or cluster.gpus
    return cluster.gpus + cluster.resources.get("TPU", 0)


def most_task_bytes(cluster: ClusterSettings) -> int:
    """Return an upper bound on the memory that a task asks for under either executor, or 0 if it asks for none.

    The machine that plans cannot see the workers, so it takes their accelerators to be larger than any that exists.
    """
    asked = [(cluster.memory_gb or 0) * 2**30]
    asked += [accelerators(cluster, executor) * _LARGEST_ACCELERATOR_BYTES for executor in ("ray", "slurm")]
    for option, times in (("mem", 1), ("mem-per-cpu", cluster.cpus)):
        if size := _MEMORY.fullmatch(str(cluster.sbatch.get(option))):
            unit = 1024 ** (1 + "KMGT".index(size["unit"].upper() or "M"))
            asked.append(int(size["amount"]) * unit * times or _LARGEST_NODE_BYTES)  # To Slurm, 0 is the whole node.
    return int(max(asked))
