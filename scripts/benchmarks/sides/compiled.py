"""The side of kernels.py, which compiles a study's training program for cards that need not be there."""

import dataclasses
import importlib.util
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from actbench.config import load_config
from actbench.study.plan import make_plan
from actbench.training import packing
from actbench.training.compiling import abstract
from actbench.training.program import Program
from sides import Sweep


def program(folder: Path, overrides: Iterable[str]) -> Sweep:
    """Write the optimised HLO and the settings to the folder. A sweep returns the chunk's steps and its memory."""
    plan = make_plan(load_config(folder / "config.py", overrides))
    (arm,), settings = plan.arms, plan.manifest.settings
    workload, job = arm.job(arm.record.swap, 0)
    compile_for = _for_target if importlib.util.find_spec("actbench.target") else _for_pretended_devices
    steps, compiled = compile_for(json.loads((folder / "cards.json").read_text()), workload, job, settings)

    (folder / "program.txt").write_text(compiled.as_text())
    counts = {"parameters": workload.counts.params, "flops": workload.counts.flops}
    (folder / "settings.json").write_text(json.dumps(workload.train.model_dump() | counts))
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return lambda: (steps, held - sizes.alias_size_in_bytes)


def _packed(workload: Any, settings: Any) -> Program:
    return Program(workload, *packing.layout(workload, len(settings.seeds), settings.execution), settings.execution)


def _for_target(cards: dict[str, Any], workload: Any, job: Any, settings: Any) -> tuple[int, jax.stages.Compiled]:
    from actbench.target import Target

    built = _packed(dataclasses.replace(workload, target=Target.of(cards["spelling"])), settings)
    return built.chunk_steps, built.compiled_chunk(job)


def _for_pretended_devices(
    cards: dict[str, Any], workload: Any, job: Any, settings: Any
) -> tuple[int, jax.stages.Compiled]:
    """Compile with a release up to de810d1, which asks the live device and so is given the cards' answers."""
    devices = topologies.get_topology_desc("node", "cuda", **cards["topology"]).devices

    def answering(**answers: Any) -> dict[str, mock.Mock]:
        return {name: mock.Mock(return_value=answer) for name, answer in answers.items()}

    with (
        mock.patch.multiple("actbench.training.device", **answering(environment=None, **cards["facts"])),
        mock.patch.multiple(
            jax, **answering(default_backend="gpu", local_devices=devices, local_device_count=len(devices))
        ),
    ):
        built = _packed(workload, settings)
        arguments = built.chunk_arguments(job)
        if built.devices == 1:
            arguments = abstract(arguments, jax.sharding.make_single_device_sharding(devices[0]))
        return built.chunk_steps, built.full_chunk.jitted.lower(*arguments).compile(cards["options"])
