"""The runner on one GPU, beside PyTorch with torch.compile, fused AdamW and CUDA graphs.

    ACTBENCH_EXTRAS=cuda,bench scripts/setup
    .venv/bin/python scripts/benchmarks/gpu.py [mlp] [resnet] [10M] [85M] [120M] [quickstart]
    .venv/bin/python scripts/benchmarks/gpu.py --tiny   # the same code on a CPU; its figures mean nothing

Both sides train the same runs from the same weights on the same batches, each in a process of its own. They start
together, and their first sweep is the cold time. Then they take turns. The runner's time includes initialisation,
shuffling, validation and records; PyTorch only trains. Exits 1 if the losses disagree or a floor is missed.
"""

import argparse
import concurrent.futures
import dataclasses
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sides import quickstart, workloads
from sides.processes import Side
from sides.workloads import Workload

ROOT = Path(__file__).resolve().parents[2]
ROUNDS = 3
LOSS_TOLERANCE = 0.05
MOST_OVERHEAD, MOST_MEMORY, MOST_QUICKSTART_SECONDS = 1.25, 1.5, 60

_RECIPE = ("train.optimizer=adamw", "data.val_fraction=0.01", "train.select=best")
_RESNET = (*_RECIPE, "train.dtype=bfloat16", "train.eval_every=100")
_GPT = (*_RESNET, "activations=gelu", "init=gpt2", "train.learning_rate=3e-4", "train.weight_decay=0.1", "train.clip=1")
CASES = {
    "mlp": (
        Workload("mlp(width=100, depth=2)", (40,), 100, 256, 10_000, 1.0, 5_000),
        (*_RECIPE, "data.val_fraction=0.1", "train.eval_every=500"),
    ),
    "resnet": (Workload("resnet(width=16, depth=9)", (32, 32, 3), 128, 1, 1_500, 0.8, 40_000), _RESNET),
    "10M": (
        Workload(
            "transformer(width=384, depth=6, heads=6, context=256, dropout=0.2, bias=False)",
            None,
            64,
            1,
            600,
            0.85,
            200_000,
        ),
        _GPT,
    ),
    "85M": (
        Workload(
            "transformer(width=768, depth=12, heads=12, context=1024, bias=False)", None, 16, 1, 300, 0.85, 200_000
        ),
        _GPT,
    ),
    "120M": (
        Workload(
            "llama(width=768, depth=12, heads=12, kv_heads=6, hidden=2176, context=1024)",
            None,
            16,
            1,
            300,
            0.85,
            200_000,
            vocabulary=50_304,
        ),
        (*_GPT, "activations=swiglu"),
    ),
}
"""Each workload, whose sweep takes several seconds on an H100, and its changes to the config."""
TINY_MODELS = {
    "mlp": "mlp(width=16, depth=2)",
    "resnet": "resnet(width=4, depth=2)",
    "10M": "transformer(width=16, depth=1, heads=2, context=8, dropout=0.2, bias=False)",
    "85M": "transformer(width=16, depth=2, heads=2, context=8, bias=False)",
    "120M": "llama(width=16, depth=1, heads=4, kv_heads=2, hidden=32, context=8)",
}
TINY_QUICKSTART = ("activations=relu", "baselines=", "seeds=5,6", "tune.learning_rates=", "train.steps=20")


def tiny(name: str) -> tuple[Workload, tuple[str, ...]]:
    workload, overrides = CASES[name]
    in_shape = (8, 8, 3) if name == "resnet" else workload.in_shape
    sizes = {"batch_size": 16, "runs": min(workload.runs, 3), "steps": 300, "examples": 500}
    sizes["vocabulary"] = workload.vocabulary and 256
    packing = "stacked" if workload.runs > 1 else "solo"
    changes = (
        "train.eval_every=50",
        "train.learning_rate=1e-2",
        "execution.cpu_optimizations=false",
        f"execution.packing={packing}",
    )
    if name == "resnet":  # One run this narrow and this fast drifts by several percent on rounding alone.
        changes += ("train.dtype=float32", "train.learning_rate=3e-3")
    return dataclasses.replace(workload, model=TINY_MODELS[name], in_shape=in_shape, **sizes), (*overrides, *changes)


def compare(name: str, is_tiny: bool) -> bool:
    workload, overrides = tiny(name) if is_tiny else CASES[name]
    with tempfile.TemporaryDirectory() as temporary, concurrent.futures.ThreadPoolExecutor() as pool:
        folder = Path(temporary)
        workloads.write(workload, folder)
        starting = [
            pool.submit(Side, function, folder, *overrides) for function in ("gpu_runner.runner", "gpu_torch.peer")
        ]
        # Should the runner fail before it has written the recipe, an empty one ends the peer's wait.
        starting[0].add_done_callback(lambda _: (folder / "recipe.json").touch())
        sides = [future.result() for future in starting]
        ours, theirs = zip(*([side.sweep() for side in sides] for _ in range(1 if is_tiny else ROUNDS)), strict=True)
        for side in sides:
            side.finish()
        peer_cold_seconds = sides[1].cold_seconds - float((folder / "waited.txt").read_text())
        device = (folder / "device.txt").read_text()
    (seconds, loss, peak, compiled_seconds), (peer_seconds, peer_loss, peer_peak) = np.array(ours).T, np.array(theirs).T
    speed, overhead, memory = peer_seconds / seconds, np.median(seconds / compiled_seconds), peak[-1] / peer_peak[-1]
    agree = np.allclose(loss, peer_loss, rtol=LOSS_TOLERANCE)
    each = [f"{1e6 * np.median(side) / workload.runs / workload.steps:,.2f}" for side in (seconds, peer_seconds)]
    print(
        f"| {name} | {device} | {each[0]}, {each[1]} | {np.median(speed):.2f} ({speed.min():.2f} to {speed.max():.2f}) "
        f"| {workload.floor} | {overhead:.2f} | {peak[-1] / 2**20:,.0f}, {peer_peak[-1] / 2**20:,.0f} | {memory:.2f} "
        f"| {sides[0].cold_seconds:.0f}, {peer_cold_seconds:.0f} "
        f"| {loss[0]:.4f}, {peer_loss[0]:.4f}{'' if agree else ' DISAGREE'} |",
        flush=True,
    )
    is_fast = np.median(speed) >= workload.floor and overhead <= MOST_OVERHEAD
    return agree and (is_tiny or (is_fast and (name not in ("85M", "120M") or memory <= MOST_MEMORY)))


def time_quickstart(is_tiny: bool) -> bool:
    seconds = quickstart.cold_seconds(ROOT, *quickstart.FIXED_DESIGN, *(TINY_QUICKSTART if is_tiny else ()))
    print(f"The quickstart takes {seconds:.0f} s from empty caches; the most allowed is {MOST_QUICKSTART_SECONDS} s.")
    return is_tiny or seconds <= MOST_QUICKSTART_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=[*CASES, "quickstart"])
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.workloads) - {*CASES, "quickstart"}:
        parser.error(f"unknown workload: {', '.join(sorted(unknown))}")
    # JAX then fails where there is no GPU, and never measures a CPU in its place.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ.update(JAX_PLATFORMS="cpu" if args.tiny else "cuda,cpu", CUDA_VISIBLE_DEVICES="" if args.tiny else first)
    began = time.perf_counter()
    print("Each pair is actbench's figure and then PyTorch's.")
    print(
        "| workload | device | µs per run and step | times PyTorch | floor | runner over its compiled step | peak MiB "
        "| memory ratio | cold, s | loss |"
    )
    passed = [
        time_quickstart(args.tiny) if name == "quickstart" else compare(name, args.tiny) for name in args.workloads
    ]
    print(f"All this took {time.perf_counter() - began:.0f} s.")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
