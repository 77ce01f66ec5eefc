"""Run a study down an accelerator's path on forced CPU devices, and print what it compiled and what it moved.

JAX_NUM_CPU_DEVICES=2 python -m tests.training.traffic CONFIG OUT OVERRIDE...
"""

import collections
import dataclasses
import functools
import json
import sys

import jax
import numpy as np
from jax._src.array import ArrayImpl

import actbench
from actbench.study.progress import Progress
from actbench.target import Target
from actbench.training import cost, timing
from actbench.training.compiling import LaneFunction
from tests.clocks import Ticking

counts, stage = collections.Counter(), ["plan"]


class Stages(Progress):
    def stage(self, description):
        stage[0] = description if description in ("profile", "test") else "train"


def host_bytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray | np.generic))


def counting(owner, name, amount):
    original = getattr(owner, name)

    def counted(*args, **kwargs):
        counts[f"{stage[0]} up"] += amount(args)
        return original(*args, **kwargs)

    setattr(owner, name, counted)


def fetched(array, original=ArrayImpl._value.fget):
    """NumPy can read an array that is spread over devices only through this property."""
    counts[f"{stage[0]} down"] += array.nbytes
    return original(array)


def compiled(event, seconds, fun_name=None, **_):
    if event.endswith("backend_compile_duration") and "over_lanes" in fun_name:
        counts[f"{stage[0]} programs"] += 1


if __name__ == "__main__":
    accelerator = dataclasses.replace(Target.local(), platform="gpu")
    Target.local = lambda: accelerator
    cost._matrix_rate = functools.cache(lambda *_: (1e12, False))
    timing.CLOCK, timing.FEWEST_ROUNDS, timing.ROUNDS = Ticking(), 1, 2
    ArrayImpl._value = property(fetched)
    counting(jax, "device_put", lambda args: host_bytes(args[0]))
    counting(LaneFunction, "__call__", host_bytes)
    jax.monitoring.register_event_duration_secs_listener(compiled)
    overrides = ["execution.cpu_optimizations=false", *sys.argv[3:]]
    actbench.run(sys.argv[1], sys.argv[2], True, overrides=overrides, progress=Stages())
    print(json.dumps(counts))
