"""actbench's runner beside PyTorch and a Flax loop, on a Linux machine's CPU. It needs the `bench` extra.

    .venv/bin/python scripts/benchmarks/peers.py [small] [medium] [cnn] [transformer] [llama]

Every side trains the same runs: one model, data, initial weights, batches, Adam and float32. After one sweep from a
cold start, the sides take turns. Exits 1 if a floor is missed or the sides do not reach the same loss.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from sides import jax_sides, workloads
from sides.processes import Side

from actbench.target import Target, local_cores

SIDES = {
    "actbench": "actbench_side.runner",
    "Flax, jitted step in a loop": "jax_sides.flax_loop",
    "PyTorch, one run at a time": "torch_sides.one_at_a_time",
    "PyTorch, a process per core": "torch_sides.process_per_core",
    "PyTorch, stacked": "torch_sides.stacked",
    "PyTorch, compiled": "torch_sides.compiled",
}


def compare(name: str, rounds: int, torch_python: str, skipped: list[str]) -> bool:
    workload = workloads.WORKLOADS[name]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        workloads.write(workload, folder)
        flops = jax_sides.export(folder)
        sides = {
            label: Side(function, folder, python=torch_python if "torch" in function else sys.executable)
            for label, function in SIDES.items()
            if not any(word in label for word in skipped)
        }
        measured = [([side.sweep() for side in sides.values()], jax_sides.matrix_rate()) for _ in range(rounds)]
        peaks = [side.finish() for side in sides.values()]
    seconds, losses = np.array([sweeps for sweeps, _ in measured]).T
    rates, matrix_rate = workload.runs * workload.steps / seconds, np.median([rate for _, rate in measured])
    medians = np.median(rates, axis=1)
    ratios = rates[0] / rates[1 + medians[1:].argmax()]

    print(f"\n{name}: {workload.model}, {workload.runs} runs of {workload.steps} steps")
    print(f"| side | run-steps/s | range | of {matrix_rate / 1e9:.0f} GFLOP/s | cold sweep, s | peak MiB | loss |")
    for (label, side), rate, median, peak, loss in zip(sides.items(), rates, medians, peaks, losses, strict=True):
        print(
            f"| {label} | {median:,.1f} | {rate.min():,.1f} to {rate.max():,.1f} | {median * flops / matrix_rate:.0%} "
            f"| {side.cold_seconds:.1f} | {peak / 2**20:,.0f} | {loss[0]:.4f} |"
        )
    same_loss = np.allclose(losses, losses[0, 0], rtol=workloads.LOSS_TOLERANCE)
    print(
        f"{np.median(ratios):.2f} times the fastest peer ({ratios.min():.2f} to {ratios.max():.2f}); the floor is "
        f"{workload.floor}. The losses {'agree' if same_loss else 'DISAGREE'}.",
        flush=True,
    )
    return same_loss and np.median(ratios) >= workload.floor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(workloads.WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter with torch, numpy and psutil")
    parser.add_argument("--skip", action="append", default=[], metavar="WORD", help="leave out the peers so named")
    args = parser.parse_args()
    print(f"{Target.local().name}, {local_cores()} cores")
    passed = [compare(name, args.rounds, args.torch_python, args.skip) for name in args.workloads]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
