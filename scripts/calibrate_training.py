"""The findings that ReLU gets against itself, in real training and under the default design.

    .venv/bin/python -m scripts.calibrate_training [--out runs/calibration] [--pool 600] [--studies 2000]

A small MLP is trained on MNIST-1D on a pool of seeds, at each rate that some study asks for. A study gives its two arms
disjoint seeds from that pool, and goes through actbench's own tuning, stopping and decision. docs/method.md holds
the results.
"""

import argparse
import functools
from collections import defaultdict
from pathlib import Path
from typing import get_args

import numpy as np

import actbench
from actbench.analysis.decisions import Finding
from actbench.analysis.results import Analysis
from actbench.config.settings import REPAIRED_TUNING_SEEDS
from scripts.calibrate import print_header, print_row, tally
from scripts.support.simulated import DefaultDesign, Outcome, Setting


def train(out: Path, pool: int, setting: Setting) -> list[Outcome]:
    config = actbench.default_config()
    config.data.source = "mnist1d"
    config.models = ["mlp(width=32, depth=2)"]
    config.activations = ["relu"]
    config.train.steps = 400
    config.train.eval_every = 100
    config.train.learning_rate = setting.rate
    config.train.warmup_fraction = setting.warmup
    config.tune.learning_rates = []
    config.seeds = list(range(pool))
    config.profile.enabled = config.probes.enabled = False
    study = actbench.run(config, out / f"rate-{setting.rate:g}-{setting.warmup}", test=True).study
    runs = [study.runs[study.manifest.arms[0].swap.run_id(seed)] for seed in range(pool)]
    fingerprint = study.manifest.data.test_fingerprint
    return [
        Outcome(run.val.metrics["accuracy"], study.test_examples(fingerprint, run.id), run.status == "diverged")
        for run in runs
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/calibration"))
    parser.add_argument("--pool", type=int, default=600)
    parser.add_argument("--studies", type=int, default=2000)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    designs = {"default": DefaultDesign("accuracy", {}), "0.03": DefaultDesign("accuracy", {"decision.margin": 0.03})}
    if options.pool < (fewest := 2 * (len(designs["default"].manifest().settings.seeds) + REPAIRED_TUNING_SEEDS)):
        parser.error(f"two arms may need {fewest} seeds, so --pool cannot be smaller")
    pools: dict[Setting, list[Outcome]] = {}

    def study(design: DefaultDesign) -> Analysis:
        drawn = defaultdict(functools.partial(next, iter(rng.permutation(options.pool))))

        def outcome(arm: int, setting: Setting, seed: int) -> Outcome:
            if setting not in pools:
                pools[setting] = train(options.out, options.pool, setting)
            return pools[setting][drawn[arm, seed]]

        return design.run(outcome)

    tallies = {name: tally(study(design) for _ in range(options.studies)) for name, design in designs.items()}
    settings = sorted(pools)
    accuracy = np.array([[found.test["correct"].mean() for found in pools[setting]] for setting in settings])
    print_header("Rate", *(f"{setting.rate:g}" for setting in settings))
    print_row("Test accuracy", *(f"{mean:.3f}" for mean in accuracy.mean(axis=1)))
    print_row("SD over seeds", *(f"{deviation:.3f}" for deviation in accuracy.std(axis=1, ddof=1)))
    print_header("Margin", *get_args(Finding), "Mean seeds")
    for name, found in tallies.items():
        print_row(name, *(float(found[finding]) for finding in get_args(Finding)), f"{found['seeds']:.1f}")


if __name__ == "__main__":
    main()
