"""How often ReLU wins against itself, in real training.

    .venv/bin/python scripts/calibrate_training.py [--out runs/calibration] [--pool 240]

A small MLP is trained on MNIST-1D at five rates, on a pool of seeds. Each small study then gives its two arms disjoint
tuning and reported seeds from that pool, pairs them by position, and goes through actbench's own selection and
decision. docs/calibration.md holds the results.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from calibrate import SEEDS, Outcome, Tally, average, conduct, design, judge, print_header, print_row

import actbench

RATES = (0.005, 0.01, 0.02, 0.04, 0.08)
REGROUPINGS = 1000


def train(out: Path, rate: float, pool: int, init: str = "matched") -> list[Outcome]:
    config = actbench.default_config()
    config.data.source = "mnist1d"
    config.models = ["mlp(width=32, depth=2)"]
    config.activations = ["relu"]
    config.init = init
    config.train.steps = 400
    config.train.eval_every = 100
    config.train.learning_rate = rate
    config.tune.learning_rates = []
    config.seeds = list(range(pool))
    config.profile.enabled = config.probes.enabled = False
    study = actbench.run(config, out / f"rate-{rate:g}-{init}", test=True).study
    runs = [study.runs[study.manifest.arms[0].swap.run_id(seed)] for seed in range(pool)]
    fingerprint = study.manifest.data.test_fingerprint
    return [
        Outcome(run.val.metrics["accuracy"], study.test_examples(fingerprint, run.id), run.status == "diverged")
        for run in runs
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/calibration"))
    parser.add_argument("--pool", type=int, default=240)
    options = parser.parse_args()
    outcomes = [train(options.out, rate, options.pool) for rate in RATES]
    accuracy = np.array([[found.test["correct"].mean() for found in row] for row in outcomes])
    means, deviations = accuracy.mean(axis=1), accuracy.std(axis=1, ddof=1)
    margin = float(deviations[means.argmax()]) / 10
    print_header("Rate", *map(str, RATES))
    print_row("Test accuracy", *(f"{mean:.3f}" for mean in means))
    print_row("SD over seeds", *(f"{deviation:.3f}" for deviation in deviations))
    print(f"\nThe margin is {margin:.4f}.")

    def studies(groups: Sequence[np.ndarray], seeds: int) -> Tally:
        manifest = design(RATES, seeds, margin, "accuracy")

        def one(group: np.ndarray) -> Tally:
            results = conduct(manifest, lambda arm, rate, seed: outcomes[rate][group[arm, seed]])
            return judge(results, lambda arm, rate: means[rate])

        return average(one(group.reshape(2, -1)) for group in groups)

    print_header("Seeds", "Studies", "`better`", "No luck condition", "Wins", "Undecided", "Covered, seeds")
    rng = np.random.default_rng(0)
    for seeds in SEEDS:
        size = 2 * (2 + seeds)
        disjoint = list(np.arange(options.pool // size * size).reshape(-1, size))
        regrouped = [rng.choice(options.pool, size, replace=False) for _ in range(REGROUPINGS)]
        for kind, groups in (("disjoint", disjoint), ("regrouped", regrouped)):
            found = studies(groups, seeds)
            wins = found.better, found.without_luck, found.wins
            print_row(seeds, f"{len(groups):,} {kind}", *wins, found.undecided, found.covered_by_seeds)

    pools = {(rate, "matched"): found for rate, found in zip(RATES, outcomes, strict=True)}
    pools |= {(rate, "he"): train(options.out, rate, options.pool, "he") for rate in RATES}
    found = settled(pools, margin, rng)
    print_header("Design", "Studies", "Wins", "Covered, seeds", "Mean seeds")
    print_row("settling", f"{REGROUPINGS:,} regrouped", found.wins, found.covered_by_seeds, f"{found.seeds:.1f}")


def settled(pools: dict[tuple[float, str], list[Outcome]], margin: float, rng: np.random.Generator) -> Tally:
    """Twins whose grid is extended, whose initialisation is tuned, and who get up to 8 tuning and 40 reported seeds."""
    tune = {"extend": 1, "max_seeds": 8, "recipe": {"init": ["matched", "he"]}}
    manifest = design(RATES[1:-1], 40, margin, "accuracy", 1, (5, 10, 20), **tune)
    by_trial = [pools[trial.learning_rate, trial.recipe["init"]] for trial in manifest.arms[0].trials]
    means = [np.mean([found.test["correct"].mean() for found in pool]) for pool in by_trial]

    def one(group: np.ndarray) -> Tally:
        results = conduct(manifest, lambda arm, trial, seed: by_trial[trial][group[arm, seed]])
        return judge(results, lambda arm, trial: means[trial])

    return average(one(rng.choice(len(by_trial[0]), (2, 48), replace=False)) for _ in range(REGROUPINGS))


if __name__ == "__main__":
    main()
