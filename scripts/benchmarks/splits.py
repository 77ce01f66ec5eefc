"""Measure how often `data.split = "auto"` asks rightly and wrongly, and how often the test split's interval covers.

python scripts/benchmarks/splits.py [--tables 100] [--studies 2000]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2]))

from actbench.config import DataSettings
from actbench.data import load_dataset
from actbench.errors import InputError
from scripts.support.tables import COUNT, ORDINARY, STRUCTURED, Maker, coverage, in_groups, in_time


def question(make: Maker, seed: int, folder: Path) -> str:
    """Return the question that a table draws, or nothing."""
    make(np.random.default_rng(seed)).to_csv(folder / "t.csv", index=False)
    try:
        load_dataset(DataSettings(source="t.csv", target="y", split="auto", keep=(), counts="ask"), folder)
    except InputError as error:
        return str(error)
    return ""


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
        for name, (answer, make) in (STRUCTURED | {"a count": COUNT}).items():
            missed = sum(answer not in question(make, seed, Path(folder)) for seed in seeds)
            print(f"{name}: missed {missed} of {len(seeds)}", flush=True)
    samples = {f"{count} groups": in_groups(count) for count in (5, 20, 100)}
    samples |= {f"{n} rows in time, correlation {r}": in_time(n, r) for n in (120, 2000) for r in (0, 0.5, 0.9)}
    for name, draw in samples.items() if options.studies else ():
        blocked, plain = (coverage(draw, options.studies, each) for each in (True, False))
        print(f"{name}: covers {blocked:.1%}, and {plain:.1%} by single rows", flush=True)


if __name__ == "__main__":
    main()
