"""Stand-ins for other hardware."""

import dataclasses

from actbench.target import Target

H100 = Target("gpu", "NVIDIA H100", 80 * 2**30, compute_capability=9.0)


def on(workload, target=None, **changes):
    """The workload for another target. Without one, this machine's devices stand in, so its programs can run."""
    return dataclasses.replace(workload, target=dataclasses.replace(target or workload.target, **changes))
