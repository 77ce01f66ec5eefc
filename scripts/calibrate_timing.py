"""How often timing noise puts a candidate on the wrong side of the time limit, and whether load bends matched time.

    .venv/bin/python -m scripts.calibrate_timing [--processes 10]
    .venv/bin/python -m scripts.calibrate_timing --bursts [--plans 20]

The quickstart's arms are timed in fresh processes, each for as many rounds as a profile may take. Those rounds are
then replayed, rescaled to known ratios, through actbench's own rule. Run nothing else meanwhile.

With --bursts, a process for each core loads it in bursts, while whole matched-time studies of two equally costly arms
run. Half have a model whose step stays on one thread, and half one whose step is spread over the cores. It fails if
steps differ by more than 15%, or if an arm wins, loses, is too costly or is faster.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from actbench.analysis.decisions import side_of_limit, time_ratio
from actbench.analysis.paired import Estimate
from actbench.analysis.results import Analysis
from scripts.calibrate import LIMIT, ROUNDS, SERIES, cost_of, print_header, print_row, profiled

DISTANCES = (-0.2, -0.1, -0.05, -0.001, 0.001, 0.05, 0.1, 0.2)
MOST_APART = 1.15
MODELS = {"mlp(width=64, depth=2)": 64, "mlp(width=256, depth=3)": 128}
"""Each model with its batch size."""
BURSTS = """import os, random, sys, time
parent, rng = os.getppid(), random.Random(0)  # With one seed, all cores are loaded at about the same moments.
while os.getppid() == parent:
    end = time.monotonic() + rng.uniform(0.02, 0.5)
    while time.monotonic() < end:
        pass
    time.sleep(rng.uniform(0.05, 1.0))
"""
CONFIG = """import actbench

def get_config():
    c = actbench.default_config()
    c.data.source = "data.npz"
    c.activations = ["leaky_relu(alpha=0.01)", "leaky_relu(alpha=0.0101)"]
    c.baselines = ["leaky_relu(alpha=0.01)"]
    c.budget.match = "time"
    c.train.steps = 100
    c.train.eval_every = 100
    c.train.clip = None  # XLA tends to hand a step that clips to another thread, however small it is.
    c.tune.learning_rates = []
    c.seeds = [1, 2, 3]
    c.probes.enabled = False
    return c
"""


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
    if any(found.untimed for found in costs):
        raise RuntimeError("this machine is too busy to time the arms")
    return {arm.record.name: found.rounds for arm, found in zip(plan.arms, costs, strict=True)}


def ratio_of(ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    return time_ratio(cost_of(ours), cost_of(theirs))


def decided(ours: np.ndarray, theirs: np.ndarray) -> str:
    return side_of_limit(time_ratio(*profiled(ours, theirs)), LIMIT)


@contextlib.contextmanager
def bursts() -> Iterator[None]:
    from actbench.target import local_cores

    processes = [subprocess.Popen([sys.executable, "-c", BURSTS]) for _ in range(local_cores())]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def matched_study(config: Path, out: Path, model: str) -> tuple[float, str, bool] | None:
    """Return the factor between the arms' steps, the finding, and whether the profile has times. None if refused."""
    import actbench

    overrides = [f"models={model}", f"train.batch_size={MODELS[model]}"]
    try:
        results = actbench.run(config, out, test=True, overrides=overrides)
    except actbench.ActbenchError as error:
        if "could not measure" not in str(error):
            raise
        assert not (out / "paces.json").exists()
        return None
    (decision,), steps = Analysis(results.study).decisions, [arm.steps for arm in results.study.manifest.arms]
    (cost,) = decision.costs
    is_unequal = cost.time and not cost.time.low <= 1 <= cost.time.high
    return max(steps) / min(steps), "unequal in time" if is_unequal else decision.finding, bool(cost.time)


def under_bursts(plans: int) -> bool:
    """Print what became of the matched-time studies, and return whether all were right."""
    rng, found, began = np.random.default_rng(0), {model: [] for model in MODELS}, time.monotonic()
    x = rng.normal(size=(2000, 16)).astype(np.float32)
    y = (np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] > 0).astype(int)
    with tempfile.TemporaryDirectory() as folder, bursts():
        root = Path(folder)
        os.environ["ACTBENCH_STATE"] = str(root / "state")  # These looks at a test set are not the user's.
        np.savez(root / "data.npz", x_train=x[:1000], y_train=y[:1000], x_test=x[1000:], y_test=y[1000:])
        (root / "study.py").write_text(CONFIG)
        for index, model in zip(range(plans), itertools.cycle(MODELS)):
            found[model].append(matched_study(root / "study.py", root / f"out{index}", model))
    print_header("Model", "Measured", "Refused", "Steps furthest apart", "Profiles with times", "False findings")
    is_right = True
    for model, studies in found.items():
        measured = list(filter(None, studies))
        apart = max((factor for factor, _, _ in measured), default=1)
        false = sum(finding not in ("ties", "no better", "unsettled") for _, finding, _ in measured)
        timed = sum(is_timed for _, _, is_timed in measured)
        print_row(model, len(measured), studies.count(None), f"{apart - 1:.0%}" if measured else "n/a", timed, false)
        is_right &= apart <= MOST_APART and not false
    print(
        f"\nIt took {time.monotonic() - began:.0f} s. The load average of the last minute is {os.getloadavg()[0]:.1f}."
    )
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, default=10)
    parser.add_argument("--bursts", action="store_true")
    parser.add_argument("--plans", type=int, default=20)
    options = parser.parse_args()
    if options.bursts:
        sys.exit(0 if under_bursts(options.plans) else 1)
    count = options.processes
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
