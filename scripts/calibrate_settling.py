"""False wins, coverage and seeds used, in simulated studies that extend their grid, tune a recipe and add seeds.

    .venv/bin/python -m scripts.calibrate_settling [--studies 2000] [--case NAME]...

Only the scores are simulated, as in calibrate.py. docs/calibration.md holds the results.
"""

import argparse
import math
import sys
from dataclasses import replace

import numpy as np

from actbench.records import Manifest, digest
from scripts.calibrate import Case, Tally, World, average, conduct, design, judge, print_header, print_row

SEEDS, SETTLE_AT = 40, (5, 10, 20)
RATES, BEST_RATE = (1e-3, 3e-3, 1e-2), 3e-2
TUNE = {"extend": 3, "max_seeds": 8, "recipe": {"init": ["matched", "uniform"]}}
EQUAL = (
    Case("normal"),
    Case("sample noise", sample=0.5),
    Case("no tuning seeds added"),
    Case("skewed", skewed=(0, 1)),
    Case("skewed candidate", skewed=(1,)),
    Case("divergence", divergence=0.1),
    Case("four candidates", sample=0.5, candidates=4),
)
UNEVEN = Case("uneven grid", tuning=0.5, sample=0.5)
"""Its arms are equal in expectation only: in each study, the grid's points truly suit one of them better."""
LEADS = {"lead of 2 SDs": 2, "lead of 2 paired SDs": 2 * math.sqrt(2)}


def true_scores(manifest: Manifest) -> list[float]:
    """The best rate is beyond the grid. Its neighbours and the other recipe are only one SD worse."""
    trials = manifest.arms[0].trials
    steps = [2 * math.log10(trial.learning_rate / BEST_RATE) for trial in trials]
    return [-min(25, step**2) - (t.recipe["init"] != "matched") for step, t in zip(steps, trials, strict=True)]


def simulate(case: Case, margin: float, gain: float, studies: int) -> Tally:
    """`margin` and `gain`, the candidate's true advantage at every trial, are in standard deviations over seeds."""
    rng = np.random.default_rng(int(digest(["settling", case.name, float(margin), float(gain)]), 16))
    tune = TUNE | {"max_seeds": None} if case.name == "no tuning seeds added" else TUNE
    manifest = design(RATES, SEEDS, margin, case.metric, case.candidates, SETTLE_AT, **tune)
    case = replace(case, curve=true_scores(manifest))
    worlds = (World(case, gain, rng) for _ in range(studies))
    return average(judge(conduct(manifest, world.train), world.expected) for world in worlds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=2000)
    parser.add_argument("--case", action="append", choices=[*(case.name for case in (*EQUAL, UNEVEN)), *LEADS])
    options = parser.parse_args()
    rows = [(case, 0.1, 0.0) for case in (*EQUAL, UNEVEN)] + [(Case(name), 0.5, gain) for name, gain in LEADS.items()]
    error, faults = math.sqrt(0.05 * 0.95 / options.studies), []
    print(f"{options.studies:,} studies per figure. The standard error at 5% is {100 * error:.2f} points.")
    print_header("Case", "Wins", "Covered, seeds", "Covered, joint", "Mean seeds")
    for case, margin, gain in (row for row in rows if not options.case or row[0].name in options.case):
        found = simulate(case, margin, gain, options.studies)
        print_row(case.name, found.wins, found.covered_by_seeds, found.covered_jointly, f"{found.seeds:.1f}")
        is_wrong = found.seeds > SEEDS / 2 if gain else case in EQUAL and found.wins > 0.05 + 2 * error
        faults += [case.name] * (is_wrong or found.covered_jointly < 0.93)
    if faults:
        sys.exit(f"These cases miss their bounds: {', '.join(faults)}.")


if __name__ == "__main__":
    main()
