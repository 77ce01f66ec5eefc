"""What a cluster's task asks for, read from every key of `cluster` that can say it."""

import re

from actbench.config.settings import ClusterSettings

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
