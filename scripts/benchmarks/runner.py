"""The runner's throughput on a small MLP, beside a jitted Flax step in a Python loop.

    .venv/bin/python scripts/benchmarks/runner.py   # eight runs of 10,000 steps

Both sides train the MLP 40-100-100-10 with ReLU and Adam, on batches of 100. The runner's time includes twenty
evaluations per run, probes, checkpoints and records; the loop does none of that.
Exits 1 if the last row is below its target.
"""

import argparse
import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sides import jax_sides, workloads
from sides.processes import Side

from actbench.target import Target, local_cores

STEPS = 10_000
TARGET = 2.5
AS_IN_A_STUDY = ("data.val_fraction=0.04", "train.eval_every=None", "train.select=best", "probes.enabled=true")


def start_up(folder: Path) -> list[float]:
    """Seconds for the whole command on one run of one step: with empty caches, and then with full ones."""
    environment, seconds = os.environ | {"ACTBENCH_CACHE": str(folder / "cache")}, []
    overrides = [part for text in (*AS_IN_A_STUDY, "seeds=0", "train.steps=1") for part in ("--set", text)]
    for name in ("cold", "warm"):
        command = [sys.executable, "-m", "actbench", "run", folder / "config.py", "--out", folder / name, *overrides]
        began = time.perf_counter()
        subprocess.run(command, env=environment, capture_output=True, check=True)
        seconds.append(time.perf_counter() - began)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        workloads.write(dataclasses.replace(workloads.WORKLOADS["small"], runs=2, steps=STEPS), folder)
        jax_sides.export(folder)
        cold, warm = start_up(folder)

        def runner(runs: int, *overrides: str) -> tuple[int, Side]:
            return runs, Side("actbench_side.runner", folder, *AS_IN_A_STUDY, f"seeds=range({runs})", *overrides)

        sides = {"jitted step in a Python loop": (2, Side("jax_sides.flax_loop", folder))}
        sides["runner, default settings"] = runner(8)
        # The target includes checkpoints, and such runs end long before the default minute between them.
        sides["runner, a checkpoint every second"] = runner(8, "train.checkpoint_seconds=1")
        rates = np.array([[n * STEPS / side.sweep()[0] for n, side in sides.values()] for _ in range(args.rounds)]).T
        for _, side in sides.values():
            side.finish()

    print(f"{Target.local().name}, {local_cores()} cores; runs of {STEPS:,} steps; {args.rounds} rounds")
    print("| side | run-steps/s | ratio | range |")
    for name, rate, ratio in zip(sides, rates, rates / rates[0], strict=True):
        print(f"| {name} | {np.median(rate):,.0f} | {np.median(ratio):.2f} | {ratio.min():.2f} to {ratio.max():.2f} |")
    print(f"Start-up and reporting take {warm:.1f} s. Compiling, the first time, takes {cold - warm:.1f} s more.")
    sys.exit(0 if np.median(rates[-1] / rates[0]) >= TARGET else 1)


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    main()
