"""Processor time and peak memory of `actbench report` on 1,000 runs and on 10,000.

    .venv/bin/python -m scripts.benchmarks.report [--grow seeds|arms]

The folders are synthetic and have had their look, with 1,000 test examples per run. Each report is a fresh process.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from actbench.report import FORMATS
from scripts.support.synthetic import Fake, make_study, save

# An arm has six tuning runs, and two runs for each reported seed.
ARMS_AND_SEEDS = {"seeds": ((5, 97), (5, 997)), "arms": ((20, 22), (200, 22))}
LIMIT_RATIO, LIMIT_MIB = 11, 1024


def build(path: Path, arms: int, seeds: int) -> int:
    rng = np.random.default_rng(0)
    scores = (0.7 + 0.01 * rng.normal(size=(arms, 1)) + 0.01 * rng.normal(size=(arms, seeds))).round(3)
    study = make_study(
        *(Fake(f"act{arm}", tuple(row), baseline=arm < 2) for arm, row in enumerate(scores)), tested=True
    )
    save(study, path)
    return len(study.runs)


def measure(folder: Path, format: str) -> tuple[float, float]:
    """Return the processor seconds and the peak MiB of one report."""
    command = [sys.executable, "-m", "actbench", "report", str(folder), "--format", format]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--grow", choices=list(ARMS_AND_SEEDS), default="seeds")
    sizes, within = ARMS_AND_SEEDS[parser.parse_args().grow], True
    with tempfile.TemporaryDirectory() as scratch:
        folders = Path(scratch, "small"), Path(scratch, "large")
        # Built in other processes, because a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            runs = list(pool.map(build, folders, *zip(*sizes, strict=True)))
        print(f"| Format | {runs[0]:,} runs | {runs[1]:,} runs | Ratio |\n| :-- | --: | --: | --: |")
        for format in FORMATS:
            small, large = (measure(folder, format) for folder in folders)
            figures = " | ".join(f"{seconds:.1f} s, {memory:.0f} MiB" for seconds, memory in (small, large))
            print(f"| {format} | {figures} | {large[0] / small[0]:.1f} |", flush=True)
            within &= large[0] <= LIMIT_RATIO * small[0] and large[1] < LIMIT_MIB
    if not within:
        sys.exit(f"A report took over {LIMIT_RATIO} times as long, or over {LIMIT_MIB} MiB.")


if __name__ == "__main__":
    main()
