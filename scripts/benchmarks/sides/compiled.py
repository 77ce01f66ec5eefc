"""The side of kernels.py, which compiles a study's training program for cards that need not be there."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

from actbench.config import load_config
from actbench.study.plan import make_plan
from actbench.target import Target
from actbench.training import packing
from actbench.training.compiling import abstract
from actbench.training.program import Program
from sides import Sweep


def program(folder: Path, overrides: Iterable[str] = ()) -> Sweep:
    """Write the optimised HLO and the settings to the folder. A sweep returns the chunk's steps and its memory."""
    cards = json.loads((folder / "cards.json").read_text())
    plan = make_plan(load_config(folder / "config.py", overrides))
    (arm,), settings = plan.arms, plan.manifest.settings
    workload, job = arm.job(arm.record.swap, 0)
    is_earlier = not hasattr(Target, "of")  # Such a commit knows no cards, so it is handed their devices.
    if is_earlier:
        node = topologies.get_topology_desc(cards["name"], "cuda", **cards["topology"])
        target = Target("gpu", cards["name"], **cards["target"], devices=tuple(node.devices))
    else:
        target = Target.of(cards["spelling"])
    workload = dataclasses.replace(workload, target=target)
    built = Program(workload, *packing.layout(workload, len(settings.seeds), settings.execution), settings.execution)
    compiled = _compiled_by_hand(built, job, cards["options"]) if is_earlier else built.compiled_chunk(job)

    (folder / "program.txt").write_text(compiled.as_text())
    counts = {"parameters": workload.counts.params, "flops": workload.counts.flops}
    (folder / "settings.json").write_text(json.dumps(workload.train.model_dump() | counts))
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return lambda: (built.chunk_steps, held - sizes.alias_size_in_bytes)


def _compiled_by_hand(built: Program, job: object, options: dict[str, object]) -> jax.stages.Compiled:
    arguments, target = built.chunk_arguments(job), built.target
    if built.devices == 1:
        arguments = abstract(arguments, jax.sharding.SingleDeviceSharding(target.devices[0]))
    with mock.patch.object(cudnn, "check_cudnn_version", return_value=92200):
        return built.full_chunk.lower(*arguments).compile(options)
