"""How often each finding is wrong, and how often a clear difference is found, in simulated studies.

    .venv/bin/python -m scripts.calibrate [--studies 2000] [--table NAME]... [--case NAME]...

Only the scores are simulated. The settings are the defaults, and tuning, stopping and findings are actbench's own.
Sizes are in units of SD, the standard deviation of one arm's score over seeds. docs/method.md holds the results.

Unless a case says otherwise, it has one candidate and one baseline, and the best rate's neighbours are 1 SD worse, so
that two tuning seeds often pick one of them. `CASES` says what differs, and `TABLES` gives the true differences.
"""

import argparse
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from actbench.analysis.decisions import side_of_limit, time_ratio
from actbench.analysis.results import Analysis
from actbench.config import Settings
from actbench.records import Cost, digest
from scripts.support.simulated import WARMUP, DefaultDesign, Outcome, Setting

EXAMPLES = 200
PENALTY = 30
"""How many SDs worse than the best setting a diverged run scores. No rate scores worse than that."""
LIMIT, ROUNDS, SERIES = 1.25, 25, 4


@dataclass(frozen=True)
class Case:
    """The world in which a study runs. Arms draw their noise independently, so pairing gains nothing."""

    name: str
    drop: float = 1
    """How much worse than the best rate its neighbours are. The score is a parabola in the rate's logarithm."""
    beyond: float = 0
    """How many steps of the grid the candidates' best rate lies above the baselines', which is in the middle."""
    uneven: float = 0
    """The standard deviation of a shift in each arm's true score at each trial, which no seeds remove."""
    sample: float = 0
    """The standard deviation of the shift that a split's sample of examples gives each arm, on all of its seeds."""
    skewed: Sequence[int] = ()
    """The arms whose noise over seeds has a long tail of poor scores, with the same mean and variance."""
    divergence: float = 0
    diverges_from: float = -math.inf
    """The lowest rate at which runs diverge, in steps from the best one."""
    candidates: int = 1
    baselines: int = 1
    hard: float | None = None
    """If it is given, the metric is accuracy, and each arm always gets this share of all examples wrong."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What the user sets."""


CASES = {
    case.name: case
    for case in (
        Case("luck in tuning"),
        Case("best rate beyond the grid", beyond=3),
        Case("tuned warm-up", settings={"tune.recipe": {WARMUP: [0.02, 0.1]}}),
        Case("uneven grid and test sample", drop=8, uneven=0.5, sample=0.5),
        Case("small test split", sample=2),
        Case("skewed candidate", skewed=(1,)),
        Case("skewed baseline", skewed=(0,)),
        Case("all runs may diverge", divergence=0.1),
        Case("the best rate may diverge", divergence=0.1, diverges_from=-0.5),
        Case("3 candidates, 2 baselines", sample=0.5, candidates=3, baselines=2),
        Case("accuracy", hard=0.01),
        Case("accuracy, few errors", hard=0),
        Case("fixed design", sample=0.5, settings={"seeds": range(100, 110), "tune.max_seeds": None}),
        Case("untuned", sample=0.5, settings={"seeds": range(100, 110), "tune.learning_rates": []}),
        Case("cost at its limit", drop=8, settings={"decision.max_time_ratio": LIMIT}),
    )
}


class World:
    """One study's true scores and samples of examples. Half of the variance over seeds is particular to each example.

    The metric is a loss. Its level is such that the default margin, a share of the baseline's loss, is `margin` SDs.
    """

    def __init__(self, case: Case, settings: Settings, margin: float, lead: float, rng: np.random.Generator) -> None:
        arms = case.baselines + case.candidates
        self.case, self.rng, self.level = case, rng, margin / settings.decision.margin_at(1)
        rates = sorted(settings.tune.learning_rates) or [settings.train.learning_rate]
        # A peak between two rates would leave tuning nothing to get wrong, so an even grid counts without its last.
        self.middle = float(np.mean(np.log10(rates if len(rates) % 2 else rates[:-1])))
        self.leads = [lead * (arm >= case.baselines) for arm in range(arms)]
        self.uneven: dict[tuple[int, Setting], float] = defaultdict(lambda: case.uneven * rng.normal())
        self.val_shift = case.sample * rng.normal(size=arms)
        self.test_shifts = case.sample * math.sqrt(EXAMPLES) * rng.normal(size=(arms, EXAMPLES))

    def steps(self, arm: int, setting: Setting) -> float:
        """Return how far a rate is above the arm's best, in factors of the root of 10."""
        return 2 * (math.log10(setting.rate) - self.middle) - self.case.beyond * (arm >= self.case.baselines)

    def shortfall(self, arm: int, setting: Setting) -> float:
        """Return how much worse a setting truly is than the arm's best. The best warm-up is 0.2, beyond its range."""
        warmup = 0 if setting.warmup is None else math.log2(max(setting.warmup, 0.001) / 0.2)
        return min(PENALTY, self.case.drop * (self.steps(arm, setting) ** 2 + warmup**2)) + self.uneven[arm, setting]

    def train(self, arm: int, setting: Setting, seed: int) -> Outcome:
        case, rng = self.case, self.rng
        if rng.random() < case.divergence and self.steps(arm, setting) >= case.diverges_from:
            return Outcome(self.level + PENALTY, {"loss": np.full(EXAMPLES, self.level + PENALTY)}, diverged=True)
        noise = math.sqrt(0.5) * rng.normal(size=EXAMPLES + 2)
        if arm in case.skewed:  # Nearly all of the variance is then in an exponential term.
            noise = np.r_[math.sqrt(0.95) * (rng.exponential() - 1), math.sqrt(0.1) * noise[1:]]
        loss = self.level + self.shortfall(arm, setting) - self.leads[arm] / (1 - case.divergence) + noise[0]
        test = loss + self.test_shifts[arm] + math.sqrt(EXAMPLES) * noise[2:]
        return Outcome(loss + self.val_shift[arm] + noise[1], {"loss": test})


class Classifiers(World):
    """Arms that always get some examples wrong, and others by chance. One SD is about the default margin of 0.005."""

    SIZE, SLIP, SD = 360, 0.01, 0.005

    def __init__(self, case: Case, settings: Settings, margin: float, lead: float, rng: np.random.Generator) -> None:
        super().__init__(case, settings, margin, lead, rng)
        behind = (max(self.leads) - np.array(self.leads)) * self.SD / (1 - self.SLIP)
        self.easy = rng.random((len(behind), 2, self.SIZE)) >= (case.hard + behind)[:, None, None]

    def train(self, arm: int, setting: Setting, seed: int) -> Outcome:
        slip = self.SLIP + self.SD * self.shortfall(arm, setting)
        val, test = self.easy[arm] & (self.rng.random((2, self.SIZE)) >= slip)
        return Outcome(float(val.mean()), {"loss": 1.0 - test, "correct": test})


def noisy_rounds(rng: np.random.Generator, ratio: float, between: float = 0.05) -> tuple[np.ndarray, np.ndarray]:
    """Time two arms: a drift that both share, noise of their own, some disturbed rounds, and a shift of the process."""
    shape = 2, ROUNDS * SERIES
    drift = np.exp(np.cumsum(rng.normal(0, 0.03, shape[1])))
    own = np.exp(rng.normal(0, 0.08, shape)) * np.where(rng.random(shape) < 0.1, rng.uniform(1, 3, shape), 1)
    return drift * own[0] * ratio * math.exp(rng.normal(0, between)), drift * own[1]


def cost_of(rounds: np.ndarray) -> Cost:
    return Cost(step_seconds=np.median(rounds), step_seconds_low=0, step_seconds_high=0, rounds=rounds.tolist())


def profiled(ours: np.ndarray, theirs: np.ndarray) -> tuple[Cost, Cost]:
    """As a profile does, take another series of rounds while the ratio's interval holds the limit."""
    for rounds in range(ROUNDS, ROUNDS * SERIES + 1, ROUNDS):
        costs = cost_of(ours[:rounds]), cost_of(theirs[:rounds])
        if side_of_limit(time_ratio(*costs), LIMIT) != "unsettled":
            break
    return costs


def tally(studies: Iterable[Analysis]) -> Counter[str]:
    """Return the share of studies in which any candidate has each finding, and some figures of the first candidate.

    Those are the share of each of its findings as `first wins` and so on, and the mean of its `seeds`.
    """
    counts: Counter[str] = Counter()
    for results in studies:
        first, findings = results.decisions[0], {decision.finding for decision in results.decisions}
        counts.update([*findings, f"first {first.finding}", "studies"])
        counts["ties or no better"] += bool(findings & {"ties", "no better"})
        counts["seeds"] += len(first.cell.seeds)
    return Counter({name: count / counts["studies"] for name, count in counts.items()})


def simulate(case: Case, margin: float, lead: float, studies: int, stream: int = 0) -> Counter[str]:
    return tally(studies_of(case, margin, lead, studies, stream))


def studies_of(case: Case, margin: float, lead: float, studies: int, stream: int = 0) -> Iterator[Analysis]:
    """Simulate studies in which the candidates truly lead by `lead`. That and `margin` are in SDs."""
    rng = np.random.default_rng(int(digest([case.name, float(margin), float(lead), stream]), 16))
    metric, kind = ("loss", World) if case.hard is None else ("accuracy", Classifiers)
    design = DefaultDesign(metric, case.settings, case.candidates, case.baselines)
    settings = design.manifest().settings

    def study() -> Analysis:
        costs = profiled(*noisy_rounds(rng, 0.999 * LIMIT))[::-1] if settings.decision.max_time_ratio else ()
        return design.run(kind(case, settings, margin, lead, rng).train, costs)

    return (study() for _ in range(studies))


def print_row(*entries: object) -> None:
    print("|", " | ".join(f"{entry:.1%}" if isinstance(entry, float) else str(entry) for entry in entries), "|")
    sys.stdout.flush()


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(":--", *["--:"] * (len(names) - 1))


@dataclass(frozen=True)
class Table:
    """The cases that are simulated under one truth, and the findings that are counted."""

    margin: float
    lead: float
    counted: Sequence[str]
    """The findings that are wrong, or with `is_right` the one that is right."""
    cases: Sequence[str]
    is_right: bool = False

    def misses(self, share: float, studies: int) -> bool:
        """Whether a share is over 5% wrong, or under 90% right, by more than two standard errors."""
        bound, failed = (0.1, 1 - share) if self.is_right else (0.05, share)
        return failed > bound + 2 * math.sqrt(bound * (1 - bound) / studies)


_ALWAYS = ("luck in tuning", "best rate beyond the grid", "tuned warm-up", "3 candidates, 2 baselines")
_NOISY = (*_ALWAYS, "uneven grid and test sample", "small test split", "all runs may diverge", "fixed design")
_EQUAL = (*_NOISY, "untuned", "the best rate may diverge", "skewed candidate", "accuracy")
TABLES = {
    "equal": Table(0.25, 0, ("wins", "loses", "less stable"), _EQUAL),
    "margin": Table(1, 1, ("ties or no better",), (*_NOISY, "untuned", "skewed baseline", "accuracy, few errors")),
    "cost": Table(1, 10, ("too costly",), ("cost at its limit",)),
    "better": Table(1, 2, ("first wins",), (*_ALWAYS, "skewed candidate"), is_right=True),
    "worse": Table(1, -2, ("first loses",), (*_ALWAYS, "skewed candidate"), is_right=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=2000)
    parser.add_argument("--table", action="append", choices=TABLES)
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--stream", type=int, default=0, help="Another number gives other random draws.")
    parser.add_argument("--rates", type=float, nargs="+", help="Another grid to start from than the default one.")
    options, missed = parser.parse_args(), []
    grid = {"tune.learning_rates": options.rates} if options.rates else {}
    for title in options.table or TABLES:
        table = TABLES[title]
        print_header(f"Truth: {title}", *table.counted, "unsettled", "Mean seeds")
        for name in (name for name in table.cases if name in (options.case or CASES)):
            case = replace(CASES[name], settings={**grid, **CASES[name].settings})
            # A clear difference is to be found only where the test split is large enough.
            case = replace(case, sample=0) if table.is_right else case
            found = simulate(case, table.margin, table.lead, options.studies, options.stream)
            shares = [float(found[finding]) for finding in table.counted]
            print_row(name, *shares, float(found["first unsettled"]), f"{found['seeds']:.1f}")
            missed += [f"{name} ({title})"] * any(table.misses(share, options.studies) for share in shares)
    if missed:
        sys.exit(f"These cases miss their bounds by more than chance: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
