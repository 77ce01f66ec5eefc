"""Run with several devices: stop a one-run study halfway, continue and test it, and check where its matrices lie."""

import sys
from pathlib import Path

import jax

import actbench
from actbench.config import load_config
from actbench.store import StudyFolder
from actbench.study.plan import make_plan
from actbench.training import step
from actbench.training.loop import Pack
from actbench.training.programs import Programs
from tests.training.stopping import trained

if __name__ == "__main__":
    config, out, *overrides = sys.argv[1:]
    jax.config.update("jax_disable_most_optimizations", True)
    step._PIECE_LOGITS = 2**15, 2**15
    plan, folder = make_plan(load_config(config, overrides)), StudyFolder(Path(out))
    workload, job = plan.arms[0].job(plan.arms[0].record.swap, *plan.manifest.settings.seeds)
    program = Programs(plan.manifest).of(workload)
    folder.write_manifest(plan.manifest, plan.root)
    assert trained(Pack(program, [job]), folder.checkpoints_of([job.id], None), stop_at=10)[0] is None

    state, _ = program.compiled_chunk(job).output_shardings
    arrays = zip(jax.tree.leaves(program.abstract_state(job)), jax.tree.leaves(state), strict=True)
    shares = [sharding.num_devices * (not sharding.is_fully_replicated) for array, sharding in arrays if array.ndim > 2]
    # The table and each block's seven matrices, with their two moments.
    assert shares == [jax.device_count()] * 3 * (1 + 2 * 7), shares
    actbench.run(config, out, test=True, overrides=overrides)
