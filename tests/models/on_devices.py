"""Run with four devices: train with Muon down a GPU's path in each layout, and compare with one plain run."""

import sys

import jax
import numpy as np

from actbench.config import ExecutionSettings, load_config
from actbench.study.plan import make_plan
from actbench.training import muon, step
from actbench.training.program import Program
from tests.training.targets import on


def trained(program, job):
    rows = np.broadcast_to(np.arange(3 * 8).reshape(3, 8), (program.lanes, 3, 8))
    state, _ = program.chunk(program.init([job] * program.lanes), program.padded(rows), 0, 3)
    return jax.tree.map(lambda array: array[-1], jax.device_get(state))


if __name__ == "__main__":
    config, *overrides = sys.argv[1:]
    jax.config.update("jax_disable_most_optimizations", True)
    step._PIECE_LOGITS = 2**14, 2**14
    muon._MOST_STACKED = 1  # The six matrices of one shape then go in two stacks, and the second is padded.
    (arm,) = make_plan(load_config(config, overrides)).arms
    workload, job = arm.job(arm.record.swap, 0)
    expected = trained(Program(workload), job)
    for packing, lanes in (("sharded", None), ("fsdp", None), ("stacked", 4)):
        found = trained(Program(on(workload, platform="gpu"), lanes, 4, ExecutionSettings(packing=packing)), job)
        assert jax.tree.structure(found) == jax.tree.structure(expected)
        for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs), packing
