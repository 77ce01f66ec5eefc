"""This checkout's speed beside an earlier commit's, on the five CPU workloads and the quickstart.

    .venv/bin/python scripts/benchmarks/release.py [small] [medium] [cnn] [transformer] [llama] [quickstart]
    .venv/bin/python scripts/benchmarks/release.py --commit HEAD --set execution.cpu_optimizations=false

Each side has a process of its own, and a sweep is one call of `actbench.run` in a new folder. After one sweep from a
cold start, the sides take turns for a fixed time, and the side that goes first alternates. Exits 1 if this checkout
takes over 5% longer, or if the sides do not reach the same loss.

The quickstart runs only if it is named. It is the whole command from empty caches, four times on each side. Against
2af94a9, which has no Llama, it must take at most 0.7 of the time.
"""

import argparse
import compileall
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sides import quickstart, workloads
from sides.processes import Side

ROOT = Path(__file__).resolve().parents[2]
LIMIT = 1.05
FIRST_RELEASE = "2af94a9"
FIRST_QUICKSTART_LIMIT = 0.7


def compare(name: str, earlier: Path, seconds: float, overrides: list[str]) -> bool:
    workload = workloads.WORKLOADS[name]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        workloads.write(workload, folder)
        sides = [
            Side("public.study", folder, checkout=earlier),
            Side("public.study", folder, *overrides, checkout=ROOT),
        ]
        rounds, deadline = [], time.monotonic() + seconds
        while time.monotonic() < deadline or len(rounds) % 2:
            order = -1 if len(rounds) % 2 else 1
            rounds.append([side.sweep() for side in sides[::order]][::order])
        for side in sides:
            side.finish()
    (before, now), losses = np.array(rounds).T
    ratios, rates = now / before, [workload.runs * workload.steps / np.median(each) for each in (before, now)]
    low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    print(
        f"| {name} | {len(rounds)} | {rates[0]:,.1f} | {rates[1]:,.1f} | {middle:.3f} ({low:.2f} to {high:.2f}) "
        f"| {sides[0].cold_seconds:.1f}, {sides[1].cold_seconds:.1f} | {losses[0, 0]:.4f}, {losses[1, 0]:.4f} |",
        flush=True,
    )
    return middle <= LIMIT and np.allclose(losses, losses[0, 0], rtol=workloads.LOSS_TOLERANCE)


def compare_quickstart(earlier: Path, is_first_release: bool, overrides: list[str]) -> bool:
    design = () if is_first_release else quickstart.FIXED_DESIGN  # The first release has no other, and lacks the keys.
    sides = [(earlier, *design), (ROOT, *quickstart.FIXED_DESIGN, *overrides)]
    before, now = np.array(
        [[quickstart.cold_seconds(*side) for side in sides[::order]][::order] for order in (1, -1) * 2]
    ).T
    ratios = now / before
    print(
        f"The quickstart takes {np.median(now):.1f} s against {np.median(before):.1f} s: "
        f"{np.median(ratios):.2f} of the time ({ratios.min():.2f} to {ratios.max():.2f}).",
        flush=True,
    )
    return np.median(ratios) <= (FIRST_QUICKSTART_LIMIT if is_first_release else LIMIT)


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {len(os.sched_getaffinity(0))} cores"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(workloads.WORKLOADS))
    parser.add_argument("--commit", default="de810d1")
    parser.add_argument("--seconds", type=float, default=120, help="of taking turns, for each workload")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for this checkout's side")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(
            ["git", "archive", args.commit, "actbench", "configs"], cwd=ROOT, stdout=subprocess.PIPE, check=True
        )
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        print(processor())
        print(f"| workload | rounds | {args.commit}, run-steps/s | now | time ratio (quartiles) | cold, s | losses |")
        # Both sides import compiled bytecode, as an installed package does.
        for checkout in (earlier, ROOT):
            compileall.compile_dir(Path(checkout, "actbench"), quiet=1)
        passed = [
            compare_quickstart(Path(earlier), args.commit.startswith(FIRST_RELEASE), args.set)
            if name == "quickstart"
            else compare(name, Path(earlier), args.seconds, args.set)
            for name in args.workloads
        ]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
