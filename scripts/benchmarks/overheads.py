"""What the commands cost apart from training: answering, planning, and growing from 100 runs to 1,000. Unix only.

    .venv/bin/python scripts/benchmarks/overheads.py

Caches are warm. The cost of a further run is timed inside one process, since start-up varies by more than 100 runs
take. Every other figure is a whole command in a fresh process. Exits 1 if a target is missed.
"""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sides import workloads

import actbench
from actbench.target import Target, local_cores

MOST_SHARE_OF_IMPORT, MOST_GROWTH = 0.5, 1.2
STEPS = 50
"""Few, so that bookkeeping which grows with the study would show."""


def measured(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak MiB of Python with these arguments."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["ACTBENCH_CACHE"] = str(folder / "cache")
        workloads.write(dataclasses.replace(workloads.WORKLOADS["small"], steps=STEPS), folder)

        def study(command: str, runs: int) -> tuple[float, float]:
            where = (folder / "config.py", "--out", folder / str(runs))
            return measured("-m", "actbench", command, *where, "--set", f"seeds=range({runs})")

        def in_process(name: str, runs: int) -> float:
            began = time.perf_counter()
            actbench.run(folder / "config.py", folder / name, overrides=[f"seeds=range({runs})"])
            return time.perf_counter() - began

        study("run", 2)
        (base, _), (few, few_peak), (many, many_peak) = (study("run", runs) for runs in (1, 100, 1000))
        compiled = set(folder.glob("cache/compiled/*"))
        again = study("run", 100)[0]
        recompiled = set(folder.glob("cache/compiled/*")) - compiled
        planning = study("plan", 10_000)[0]
        quick = [("-c", "import jax"), ("-m", "actbench", "--help"), ("-m", "actbench", "status", folder / "100")]
        importing, helping, status = np.median([[measured(*command)[0] for command in quick] for _ in range(7)], 0)
        # Last, because a child's peak memory counts that of the process that it was forked from.
        in_process("warm", 2)
        rounds = [[in_process(f"{runs}-{turn}", runs) for runs in (2, 100)] for turn in range(3)]
        least, hundred = np.median(rounds, axis=0)
        each_few, each_many = (hundred - least) / 98, (in_process("many", 1000) - least) / 998

    print(f"{Target.local().name}, {local_cores()} cores")
    print(f"import jax {importing:.2f} s; --help {helping / importing:.2f} of that; status {status / importing:.2f}")
    print(f"1 run {base:.1f} s; 100 runs {few:.1f} s, {few_peak:.0f} MiB; 1,000 runs {many:.1f} s, {many_peak:.0f} MiB")
    print(f"each further run: {1e3 * each_few:.0f} ms of 100, {1e3 * each_many:.0f} ms of 1,000")
    print(f"100 finished runs again {again:.1f} s, adding {len(recompiled)} to {len(compiled)} compiled programs")
    print(f"planning 10,000 runs {planning:.1f} s")
    is_quick = max(helping, status) <= MOST_SHARE_OF_IMPORT * importing and not recompiled
    sys.exit(0 if is_quick and max(each_many / each_few, many_peak / few_peak) <= MOST_GROWTH else 1)


if __name__ == "__main__":
    main()
