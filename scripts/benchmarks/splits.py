"""Measure how often `data.split = "auto"` asks rightly and wrongly, and how often the test split's interval covers.

python scripts/benchmarks/splits.py [--tables 100] [--studies 2000]
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.signal import lfilter
from scipy.stats import t

sys.path.insert(0, str(Path(__file__).parents[2]))

from actbench.analysis.jackknife import leave_out, sample_noise
from actbench.config import DataSettings
from actbench.data import load_dataset
from actbench.data.division import time_blocks
from actbench.errors import InputError
from actbench.tasks.metrics import METRICS
from scripts.support.tables import ORDINARY, STRUCTURED, Maker

Sample = Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""A function that draws two arms' difference on each test row, whose true mean is 0, and the rows' blocks."""


def question(make: Maker, seed: int, folder: Path) -> str:
    """Return the question that a table draws, or nothing."""
    make(np.random.default_rng(seed)).to_csv(folder / "t.csv", index=False)
    try:
        load_dataset(DataSettings(source="t.csv", target="y", split="auto", keep=(), counts="ask"), folder)
    except InputError as error:
        return str(error)
    return ""


def in_groups(count: int) -> Sample:
    """Groups of 1 to 23 rows, which hold half of the variance."""

    def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        groups = np.repeat(np.arange(count), rng.integers(1, 24, count))
        return rng.normal(size=count)[groups] + rng.normal(size=len(groups)), groups

    return draw


def in_time(rows: int, correlation: float) -> Sample:
    """A stationary series in which each row has this correlation with the last."""
    return lambda rng: (
        lfilter([1], [1, -correlation], rng.normal(size=rows + 500))[500:],
        time_blocks(np.arange(rows)),
    )


def coverage(draw: Sample, studies: int, blocked: bool) -> float:
    """Return the share of test splits whose 95% interval over examples holds the true difference."""
    rng, covered = np.random.default_rng(0), 0
    for _ in range(studies):
        differences, blocks = draw(rng)
        ours = leave_out(METRICS["loss"], {"loss": differences} | ({"block": blocks} if blocked else {}), text=False)
        noise = sample_noise([ours] * 2, [np.zeros_like(ours)] * 2)
        assert noise is not None
        covered += abs(differences.mean()) <= t.ppf(0.975, noise.blocks - 1) * noise.variance**0.5
    return covered / studies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=100, help="tables of each kind")
    parser.add_argument("--studies", type=int, default=2000, help="test splits of each kind")
    parser.add_argument("--seed", type=int, default=1000, help="the first table's seed")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.tables)
    with tempfile.TemporaryDirectory() as folder:
        for name, make in ORDINARY.items():
            asked = sum(bool(question(make, seed, Path(folder))) for seed in seeds)
            print(f"{name}: asked wrongly about {asked} of {len(seeds)}", flush=True)
        for name, (answer, make) in STRUCTURED.items():
            missed = sum(answer not in question(make, seed, Path(folder)) for seed in seeds)
            print(f"{name}: missed {missed} of {len(seeds)}", flush=True)
    samples = {f"{count} groups": in_groups(count) for count in (5, 20, 100)}
    samples |= {f"{n} rows in time, correlation {r}": in_time(n, r) for n in (120, 2000) for r in (0, 0.5, 0.9)}
    for name, draw in samples.items() if options.studies else ():
        blocked, plain = (coverage(draw, options.studies, each) for each in (True, False))
        print(f"{name}: covers {blocked:.1%}, and {plain:.1%} by single rows", flush=True)


if __name__ == "__main__":
    main()
