"""How often equal arms win, and how often better ones do, in simulated studies.

    .venv/bin/python scripts/calibrate.py [--studies 2000] [--table false-wins|power] [--case NAME]... [--seeds N]...

Only the scores are simulated. Selection, intervals, verdicts and decisions are actbench's own. Scores are in units of
SD, the standard deviation of one arm's score over seeds. docs/calibration.md holds the results.
"""

import argparse
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from actbench.analysis.paired import Estimate
from actbench.analysis.results import Analysis
from actbench.analysis.state import StudyState
from actbench.config import Settings
from actbench.records import (
    Arm,
    Cost,
    Curves,
    DataSummary,
    Environment,
    Manifest,
    Profile,
    RunRecord,
    Scores,
    Study,
    TestRecord,
    Trial,
    digest,
)
from actbench.study.sweep import trial_points
from actbench.tasks.metrics import METRICS, Columns

SEEDS = (3, 5, 10)
EXAMPLES = 200
PEAKED = (-16, -8, 0, -8, -16)
_MACHINE = Environment(device="simulated", backend="none", dtype="float64", packing="solo", threads=1, versions={})
_COST = Cost(step_seconds=1, step_seconds_low=1, step_seconds_high=1, peak_bytes=1)
_NO_CURVES = Curves()  # Left to its default, every record would make a deep copy.


@dataclass(frozen=True)
class Outcome:
    """What one run scored."""

    val: float
    test: Columns
    diverged: bool = False


Train = Callable[[int, int, int], Outcome]
"""Gives a run's outcome from the numbers of its arm, trial and seed. Arm 0 is the baseline, and seeds 0 and 1 tune."""


@dataclass(frozen=True)
class Case:
    name: str
    curve: Sequence[float] = PEAKED
    """The true score at each of five rates, the same for all arms."""
    tuning: float = 0
    """The standard deviation of a shift in each arm's true score at each rate, which more seeds do not remove."""
    sample: float = 0
    """The standard deviation of the shift that the test sample gives each arm."""
    divergence: float = 0
    candidates: int = 1
    metric: str = "loss"
    skewed: Sequence[int] = ()
    """The arms whose noise over seeds has a long tail of poor scores, with the same mean and variance."""


CASES = (
    Case("seeds"),
    Case("large sample noise", sample=2),
    Case("tuning and sample", tuning=0.5, sample=0.5),
    Case("selection, flat", (0, 0, 0, 0, 0)),
    Case("selection, 1", (-8, -1, 0, -1, -8)),
    Case("selection, 2", (-8, -2, 0, -2, -8)),
    Case("four candidates", (-8, -1, 0, -1, -8), sample=0.5, candidates=4),
    Case("divergence", (-8, -1, 0, -1, -8), divergence=0.1),
    Case("accuracy", (-8, -1, 0, -1, -8), sample=0.5, metric="accuracy"),
)
POWER_CASE = "tuning and sample"


def design(
    rates: Sequence[float],
    seeds: int,
    margin: float,
    metric: str,
    candidates: int = 1,
    settle_at: Sequence[int] = (),
    **tune: object,
) -> Manifest:
    """Plan one baseline and its candidates, tuned on two seeds. `tune` has further keys of that section."""
    settings = Settings.model_validate(
        {
            "seeds": range(2, 2 + seeds),
            "tune": {"learning_rates": rates, **tune},
            "decision": {"margin": margin, "settle_at": settle_at},
        }
    )
    sizes = dict.fromkeys(("n_train", "n_val", "n_test"), EXAMPLES)
    data = DataSummary(
        source="", task="", metrics=(metric,), fingerprint="", test_fingerprint="test", constant_val=None, **sizes
    )
    arms = []
    for arm in range(1 + candidates):
        points = enumerate(trial_points({}, settings.tune))
        trials = tuple(Trial(key=f"{arm}.{index}", **point._asdict()) for index, point in points)
        names = {"model": "", "model_key": "", "activation": str(arm), "activation_key": str(arm), "cost_key": ""}
        counts = dict.fromkeys(("width", "params", "flops", "steps"), 1)
        arms.append(Arm(baseline=arm == 0, mismatch=0, init="", swap=trials[0], trials=trials, **names, **counts))
    return Manifest(settings=settings, data=data, arms=tuple(arms))


def conduct(manifest: Manifest, train: Train) -> Analysis:
    """Train what the study's state asks for, through one look at the test set, as `run --test` does.

    All arms cost the same, and no swap stage is run.
    """
    metric, runs, outcomes, tests, examples = manifest.metric, {}, {}, {}, {}
    profile = Profile(environment=_MACHINE, memory_method="", costs={"": _COST})
    study = Study(manifest, runs, profile, tests=tests, test_examples=lambda *key: examples[key])
    while True:
        state = StudyState(study)
        asked = [(run, run.id) for run in state.runs if run.stage != "swap"]
        due = {name: run for run, name in asked if name not in runs}
        if not manifest.settings.tune.extend:  # No arm waits for another, so they draw their noise in turn.
            due = {name: run for name, run in due.items() if run.arm is next(iter(due.values())).arm}
        for name, run in due.items():
            found = outcomes[name] = train(*map(int, run.trial.key.split(".")), run.seed)
            runs[name] = RunRecord(
                id=name,
                status="diverged" if found.diverged else "done",
                seed=run.seed,
                learning_rate=run.trial.learning_rate,
                environment=_MACHINE,
                curves=_NO_CURVES,
                val=Scores(metrics={metric: found.val}, n=len(found.test["loss"])),
            )
        if due:
            continue
        unscored = [name for run, name in asked if run.stage == "tuned" and ("test", name) not in tests]
        if study.looks and not unscored:
            return Analysis(state)
        for name in unscored:
            found = outcomes[name]
            scores = Scores(metrics={metric: float(METRICS[metric].compute(found.test))}, n=len(found.test["loss"]))
            tests["test", name], examples["test", name] = TestRecord(scores=scores, diverged=found.diverged), found.test
        study = replace(study, looks=study.looks or (state.current_look,))


class World:
    """One study's true scores and test sample. Half of the variance over seeds is particular to each example."""

    def __init__(self, case: Case, gain: float, rng: np.random.Generator) -> None:
        self.case, self.rng, arms = case, rng, 1 + case.candidates
        self.true = np.array(case.curve) + case.tuning * rng.normal(size=(arms, len(case.curve)))
        self.true[1:] += gain
        self.luck = case.sample * math.sqrt(EXAMPLES) * rng.normal(size=(arms, EXAMPLES))

    def train(self, arm: int, rate: int, seed: int) -> Outcome:
        if self.case.divergence and self.rng.random() < self.case.divergence:
            return Outcome(30.0, {"loss": np.full(EXAMPLES, 30.0)}, diverged=True)
        noise = math.sqrt(0.5) * self.rng.normal(size=EXAMPLES + 2)
        if arm in self.case.skewed:  # Nearly all of the variance is then in an exponential term.
            noise = np.r_[math.sqrt(0.95) * (1 - self.rng.exponential()), math.sqrt(0.1) * noise[1:]]
        score = self.true[arm, rate] + noise[0]
        test = score + self.luck[arm] + math.sqrt(EXAMPLES) * noise[2:]
        if self.case.metric == "accuracy":
            val = score + math.sqrt(EXAMPLES / 2) * self.rng.normal(size=EXAMPLES)
            val += self.rng.permutation(self.luck[arm])
            return Outcome(float(np.mean(val > 0)), {"loss": -test, "correct": test > 0})
        return Outcome(-(score + noise[1]), {"loss": -test})

    def expected(self, arm: int, rate: int) -> float:
        """Return the true score over all seeds and all examples, with higher as better."""
        score = float(self.true[arm, rate])
        if self.case.metric == "accuracy":
            return (1 + math.erf(score / math.sqrt(1 + EXAMPLES * (1 + 2 * self.case.sample**2)))) / 2
        return (1 - self.case.divergence) * score - 30 * self.case.divergence


@dataclass(frozen=True)
class Tally:
    """Shares of studies. With several candidates, a study counts as a win if any of them wins."""

    better: float
    """The verdict over seeds is `better`."""
    without_luck: float
    """A candidate would win if the condition on luck in tuning were dropped."""
    wins: float
    undecided: float
    covered_by_seeds: float
    covered_jointly: float
    """The interval holds the true difference between the settings that tuning selected."""
    seeds: float
    """Not a share: the number of seeds on which the first candidate was decided."""


def judge(results: Analysis, expected: Callable[[int, int], float]) -> Tally:
    """Count one study as a tally of zeros and ones. `expected` gives an arm's true score at a rate."""
    decisions = results.decisions
    comparisons = [comparison for decision in decisions for comparison in decision.comparisons]

    def covers(interval: Estimate | None) -> bool:
        cells = comparisons[0].candidate, comparisons[0].baseline
        ours, theirs = (expected(int(cell.arm.activation), cell.plan.trials.index(cell.trial)) for cell in cells)
        return interval is not None and interval.low <= ours - theirs <= interval.high

    return Tally(
        any(comparison.test.verdict == "better" for comparison in comparisons),
        any(not found.obstacles and all(failure.kind == "luck" for failure in found.failures) for found in decisions),
        any(decision.finding == "wins" for decision in decisions),
        bool(decisions[0].obstacles),
        bool(comparisons) and covers(comparisons[0].test.estimate),
        bool(comparisons) and covers(comparisons[0].joint),
        len(decisions[0].cell.seeds),
    )


def average(tallies: Iterable[Tally]) -> Tally:
    return Tally(*np.mean([list(vars(tally).values()) for tally in tallies], axis=0).tolist())


def simulate(case: Case, seeds: int, margin: float, gain: float, studies: int) -> Tally:
    """`margin` and `gain`, the candidate's true advantage at every rate, are in standard deviations over seeds."""
    rng = np.random.default_rng(int(digest([case.name, seeds, float(margin), float(gain)]), 16))
    # Thresholding at 0 turns a score of one SD into about this much accuracy.
    unit = 1 / math.sqrt(math.pi * EXAMPLES * (1 + 2 * case.sample**2)) if case.metric == "accuracy" else 1
    manifest = design([1e-3, 3e-3, 1e-2, 3e-2, 1e-1], seeds, margin * unit, case.metric, case.candidates)
    worlds = (World(case, gain, rng) for _ in range(studies))
    return average(judge(conduct(manifest, world.train), world.expected) for world in worlds)


def print_row(*entries: object) -> None:
    print("|", " | ".join(f"{entry:.1%}" if isinstance(entry, float) else str(entry) for entry in entries), "|")
    sys.stdout.flush()


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(":--", *["--:"] * (len(names) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=2000)
    parser.add_argument("--table", choices=["false-wins", "power"])
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES])
    parser.add_argument("--seeds", action="append", type=int)
    options = parser.parse_args()
    grid = [(case, seeds) for case in CASES for seeds in options.seeds or SEEDS]
    error, worst = math.sqrt(0.05 * 0.95 / options.studies), 0.0
    print(f"{options.studies:,} studies per figure. The standard error at 5% is {100 * error:.2f} points.")
    if options.table != "power":
        print_header("Case", "Seeds", "`better`", "No luck condition", "Wins", "Covered, seeds", "Covered, joint")
        for case, seeds in (row for row in grid if not options.case or row[0].name in options.case):
            found = simulate(case, seeds, margin=0.1, gain=0, studies=options.studies)
            wins = found.better, found.without_luck, found.wins
            print_row(case.name, seeds, *wins, found.covered_by_seeds, found.covered_jointly)
            worst = max(worst, found.wins)
    if options.table != "false-wins":
        print_header("Case", "Seeds", "Margins", "`better`", "No luck condition", "Wins")
        for case, seeds in (row for row in grid if row[0].name in (options.case or [POWER_CASE])):
            for gain in (1, 2, 3):
                found = simulate(case, seeds, margin=1, gain=gain, studies=options.studies)
                print_row(case.name, seeds, gain, found.better, found.without_luck, found.wins)
    if worst > 0.05 + 2 * error:
        sys.exit(f"Equal arms won in {worst:.1%} of studies, which is over 5% by more than chance.")


if __name__ == "__main__":
    main()
