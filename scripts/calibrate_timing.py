"""How often timing noise puts a candidate on the wrong side of the time limit, with this machine's own noise.

    .venv/bin/python -m scripts.calibrate_timing [--processes 10]

The quickstart's arms are timed in fresh processes, each for as many rounds as a profile may take. Those rounds are
then replayed, rescaled to known ratios, through actbench's own rule. Run nothing else meanwhile.
"""

import argparse
import itertools
import multiprocessing
from pathlib import Path

import numpy as np

from actbench.analysis.decisions import side_of_limit, time_ratio
from actbench.analysis.paired import Estimate
from scripts.calibrate import LIMIT, ROUNDS, SERIES, cost_of, print_header, print_row, profiled

DISTANCES = (-0.2, -0.1, -0.05, -0.001, 0.001, 0.05, 0.1, 0.2)


def measured_rounds(_: int) -> dict[str, tuple[float, ...]]:
    from actbench.config import load_config
    from actbench.runtime import fixed_settings
    from actbench.study.plan import make_plan
    from actbench.training import cost
    from actbench.training.programs import Programs

    plan = make_plan(load_config(Path(__file__).parents[1] / "configs" / "quickstart.py"))
    programs, jobs = Programs(plan.manifest), [arm.job(arm.record.swap, 0) for arm in plan.arms]
    with fixed_settings():
        costs = cost.measure([(programs.of(workload), job) for workload, job in jobs], lambda times: True)
    return {arm.record.name: found.rounds for arm, found in zip(plan.arms, costs, strict=True)}


def ratio_of(ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    return time_ratio(cost_of(ours), cost_of(theirs))


def decided(ours: np.ndarray, theirs: np.ndarray) -> str:
    return side_of_limit(time_ratio(*profiled(ours, theirs)), LIMIT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, default=10)
    count = parser.parse_args().processes
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        repeats = pool.map(measured_rounds, range(count), chunksize=1)
    print_header("Against relu", "Median of all", "Lowest", "Highest", "Intervals that hold it", "Within", "Over")
    unit = []  # Each pair of arms in each process, rescaled so that the pair's ratio over all processes is 1.
    for name, other in itertools.combinations(reversed(repeats[0]), 2):
        pairs = [(np.array(rounds[name]), np.array(rounds[other])) for rounds in repeats]
        truth = np.median([np.median(ours / theirs) for ours, theirs in pairs])
        unit += [(ours / truth, theirs) for ours, theirs in pairs]
        if other == "relu":
            first = [ratio_of(ours[:ROUNDS], theirs[:ROUNDS]) for ours, theirs in pairs]
            sides, means = [decided(*pair) for pair in pairs], [found.mean for found in first]
            held = f"{sum(found.low <= truth <= found.high for found in first)} of {count}"
            figures = (f"{value:.2f}" for value in (truth, min(means), max(means)))
            print_row(name, *figures, held, sides.count("within"), sides.count("over"))
    print_header("From the limit", "Right side", "Unsettled", "Wrong side")
    for distance in DISTANCES:
        sides = [
            decided(np.roll(ours, start) * LIMIT * (1 + distance), np.roll(theirs, start))
            for (ours, theirs), start in itertools.product(unit, range(0, ROUNDS * SERIES, 5))
        ]
        order = ("within", "unsettled", "over")[:: 1 if distance < 0 else -1]
        print_row(f"{distance:+.1%}", *(sides.count(name) / len(sides) for name in order))


if __name__ == "__main__":
    main()
