"""The forecast's method, beside the only steps that have been measured on a real card.

    ACTBENCH_EXTRAS=forecast scripts/setup
    .venv/bin/python scripts/benchmarks/forecast.py

Commit 2af94a9 was timed on one H200. This takes that commit from git, compiles its training programs for an H200 in a
process of their own, and reads them as `actbench plan --on` reads today's. It needs no GPU. It exits 1 if an estimate
is further from its measurement than 30% in time or 20% in memory.
"""

import io
import json
import os
import string
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
COMMIT, CARD = "2af94a9", "h200"
MOST_OFF_IN_TIME, MOST_OFF_IN_MEMORY = 0.3, 0.2


class Measured(NamedTuple):
    overrides: tuple[str, ...]
    milliseconds: float
    mebibytes: int | None


_GPT = ("data.source=text.txt", "activations=gelu", "init=gpt2", "train.weight_decay=0.1", "train.clip=1")
_10M = "models=transformer(width=384, depth=6, heads=6, context=256, dropout=0.2, bias=False)"
_85M = "models=transformer(width=768, depth=12, heads=12, context=1024, bias=False)"
MEASURED = {
    "ResNet-20": Measured(
        ("data.source=images.npz", "activations=relu", "models=resnet(width=16, depth=9)", "train.batch_size=128"),
        1.83,
        None,
    ),
    "10M transformer": Measured((*_GPT, _10M, "train.batch_size=64"), 7.95, 3035),
    "85M transformer": Measured((*_GPT, _85M, "train.batch_size=16"), 54.8, 22523),
}
"""The workloads of scripts/benchmarks/gpu.py, with the time of their compiled step and their peak memory."""


def compile_released(folder: Path) -> None:
    """Write each workload's optimised HLO into the folder. In this process, `actbench` is the measured commit."""
    import jax
    from jax.experimental import topologies

    jax.default_backend = lambda: "gpu"  # That commit chooses its kernels and its loop by asking this.
    import actbench
    from actbench.config import load_config
    from actbench.study.plan import make_plan
    from actbench.training.program import Program

    asked = json.loads((folder / "card.json").read_text())
    (card,) = topologies.get_topology_desc(CARD, "cuda", target_config=asked["config"], topology="1x1x1").devices
    for name, measured in MEASURED.items():
        common = ("train.optimizer=adamw", "train.dtype=bfloat16", "train.eval_every=100", "tune.learning_rates=")
        arm = make_plan(load_config(actbench.default_config(), (*common, *measured.overrides))).arms[0]
        workload, job = arm.job(arm.record.swap, 0)
        program = Program(workload)
        numbers = jax.tree.map(lambda value: np.float32([value]), (job.learning_rate, job.numbers))
        indices = np.zeros((1, program.chunk_steps, workload.train.batch_size), np.int32)
        arguments = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(
                array.shape, array.dtype, sharding=jax.sharding.make_single_device_sharding(card)
            ),
            (program._init.jitted.eval_shape(np.int32([0]), *numbers), *program.chunk_arguments(indices, 0)),
        )
        compiled = program.chunk.jitted.lower(*arguments).compile(asked["options"])
        sizes = compiled.memory_analysis()
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        found = {"hlo": compiled.as_text(), "steps": program.chunk_steps, "params": arm.record.params}
        (folder / f"{name}.json").write_text(json.dumps(found | {"bytes": held - sizes.alias_size_in_bytes}))


def prepare(folder: Path) -> None:
    """Write the measured commit's package, the card's description and random data into the folder."""
    from actbench.target import Target

    archive = subprocess.run(["git", "archive", COMMIT, "actbench"], cwd=ROOT, check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    target, rng = Target.of(CARD), np.random.default_rng(0)
    asked = {"config": target.card.target_config, "options": target.compiler_options()}
    (folder / "card.json").write_text(json.dumps(asked))
    (folder / "text.txt").write_text("".join(rng.choice(list(string.ascii_letters + string.digits + " .,"), 1_000_000)))
    np.savez(folder / "images.npz", x=rng.random((1000, 32, 32, 3), np.float32), y=rng.integers(10, size=1000))


def report(folder: Path) -> bool:
    """Print the estimates beside the measurements, and return whether all are close enough."""
    from actbench.cards import CARDS
    from actbench.forecast.kernels import read_kernels, total_seconds

    print("| workload | parameters | estimated ms | measured | off by | estimated MiB | measured | off by |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    is_close = True
    for name, (_, milliseconds, mebibytes) in MEASURED.items():
        found = json.loads((folder / f"{name}.json").read_text())
        time, memory = (
            1e3 * total_seconds(read_kernels(found["hlo"], CARDS[CARD], found["steps"])),
            found["bytes"] / 2**20,
        )
        in_time, in_memory = time / milliseconds - 1, memory / mebibytes - 1 if mebibytes else 0
        of_memory = f"{mebibytes:,} | {in_memory:+.0%}" if mebibytes else "|"
        of_time = f"{time:.2f} | {milliseconds} | {in_time:+.0%}"
        print(f"| {name} | {found['params']:,} | {of_time} | {memory:,.0f} | {of_memory} |")
        is_close &= abs(in_time) <= MOST_OFF_IN_TIME and abs(in_memory) <= MOST_OFF_IN_MEMORY
    return is_close


def main() -> None:
    if sys.argv[1:] == ["--released"]:
        return compile_released(Path.cwd())
    with tempfile.TemporaryDirectory() as temporary:
        prepare(Path(temporary))
        changes = {"PYTHONPATH": temporary, "JAX_PLATFORMS": "cpu", "ACTBENCH_CACHE": f"{temporary}/cache"}
        command = [sys.executable, Path(__file__).resolve(), "--released"]
        subprocess.run(command, cwd=temporary, env=os.environ | changes, check=True)
        sys.exit(not report(Path(temporary)))


if __name__ == "__main__":
    main()
