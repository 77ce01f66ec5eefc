"""What the lab costs: `check` and `inspect` per function, or the probes' share of a study.

    .venv/bin/python scripts/benchmark_lab.py [NAME...]   # each command in a fresh process
    .venv/bin/python scripts/benchmark_lab.py --probes    # inside one quickstart with empty caches; exits 1 above 5%
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

QUICKSTART = Path(__file__).parents[1] / "configs" / "quickstart.py"
MOST_SHARE = 0.05


def command_seconds(*arguments: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "actbench", *arguments], capture_output=True, check=True)
    return time.perf_counter() - began


def probes_share() -> float:
    """Workers share the cores, so the time that they spend probing delays the study by that over their number."""
    began = time.perf_counter()
    import actbench
    from actbench.training import loop, packing

    probe, count_workers = loop._probes, packing.workers
    seconds: list[float] = []
    pools: list[int] = []

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        found = probe(*arguments)
        seconds.append(time.perf_counter() - start)
        return found

    def counted(*arguments: Any) -> int:
        pools.append(count_workers(*arguments))
        return pools[-1]

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, ACTBENCH_CACHE=f"{folder}/cache"),
        mock.patch.object(loop, "_probes", timed),
        mock.patch.object(packing, "workers", counted),
    ):
        runs = actbench.run(QUICKSTART, f"{folder}/study", test=True).study.runs.values()
        total, probed = time.perf_counter() - began, sum(bool(run.probes and run.probes.initial) for run in runs)
    share = sum(seconds) / min(pools) / total
    print(f"{probed} runs probed in {sum(seconds):.1f} s on {min(pools)} workers, of {total:.1f} s in all: {share:.1%}")
    return share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["relu", "gelu", "smooth_leaky", "swiglu", "softmax"])
    parser.add_argument("--probes", action="store_true")
    arguments = parser.parse_args()
    if arguments.probes:
        sys.exit(probes_share() > MOST_SHARE)
    print(f"Start-up, as in `list`: {command_seconds('list'):.1f} s\n")
    print("| Activation | `check` | `inspect` |\n|---|---|---|")
    for name in arguments.names:
        print(f"| `{name}` | {command_seconds('check', name):.1f} s | {command_seconds('inspect', name):.1f} s |")


if __name__ == "__main__":
    main()
