"""How often a ladder's intervals hold the true speed-up, and how often it finds a trend, in simulated ladders.

    .venv/bin/python scripts/calibrate_ladder.py [--ladders 500] [--table intervals|left-out|power] [--case NAME]...

Only the scores are simulated. Curves, speed-ups and trends are actbench's own. docs/method.md holds the results.

The reference has four rungs, each with 4 times the compute of the one below, and five paired seeds. Its loss is 1.6 + 2
C^-0.1 with a noise of 0.01 for each run, and its speed-up is 1.15. A case's name says what differs.
"""

import argparse
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import special

from actbench.analysis.ladder import analyse_scaling, leave_one_out
from actbench.analysis.paired import Estimate
from actbench.analysis.scaling_curve import Rung, Runs, transform_for
from actbench.records import digest

Loss = Callable[[np.ndarray], np.ndarray]
"""The baseline's true loss. Its argument is the logarithm of the FLOPs, relative to the middle of the ladder."""
MIDDLE = 1e17


def power_law(exponent: float, floor: float) -> Loss:
    return lambda x: floor + 2 * np.exp(-exponent * x)


def broken(before: float, after: float) -> Loss:
    """A power law whose exponent changes abruptly, between two rungs."""
    return lambda x: 1.6 + 2 * np.exp(-np.where(x < 0.3, before, after) * (x - 0.3))


@dataclass(frozen=True)
class Case:
    name: str
    loss: Loss = field(default=power_law(0.1, 1.6))
    seeds: tuple[int, ...] = (5, 5, 5, 5)
    """The number of seeds on each rung."""
    spacing: float = 4
    noise: float = 0.01
    """The standard deviation of a run's loss. Half of its variance is shared by the arms on that seed and rung."""
    growth: float = 1
    """The factor by which the noise grows from one rung to the next."""
    lasting: float = 0
    """The standard deviation of an effect of seed and arm that is the same on every rung."""
    offsets: float = 0
    """The standard deviation of each rung's offset, which all arms share, as a share of the mean step between rungs."""
    luck: float = 0
    """The standard deviation of an offset that each arm has for itself on each rung."""
    speedup: float = 1.15
    per_tenfold: float = 1
    candidates: int = 1
    baselines: int = 1
    paired: bool = True
    metric: str = "loss"
    promised: bool = True
    """Whether the method's assumptions hold well enough for the script to fail on this case."""


THREE, SIX = (5,) * 3, (5,) * 6
CASES = (
    Case("reference"),
    Case("3 rungs", seeds=THREE),
    Case("6 rungs", seeds=SIX),
    Case("3 rungs, 3 seeds", seeds=(3, 3, 3)),
    Case("rungs 2 times apart", spacing=2),
    Case("rungs 10 times apart", spacing=10),
    Case("exponent 0.05, floor 0", power_law(0.05, 0)),
    Case("exponent 0.3, floor 0.5", power_law(0.3, 0.5)),
    Case("exponent 0.5, floor -3", power_law(0.5, -3)),
    Case("noise 0.001", noise=0.001),
    Case("noise 0.05", noise=0.05),
    Case("noise 0.05, 3 rungs", noise=0.05, seeds=THREE),
    Case("speed-up 1", speedup=1),
    Case("speed-up 0.7", speedup=0.7),
    Case("speed-up 2", speedup=2),
    Case("seeds 5, 3, 2, 1", seeds=(5, 3, 2, 1)),
    Case("seeds 5, 3, 2, 1, noise falls", seeds=(5, 3, 2, 1), growth=0.7),
    Case("2 seeds", seeds=(2, 2, 2, 2)),
    Case("unpaired", paired=False),
    Case("seed effects recur", seeds=(5, 5, 3, 3), lasting=0.01),
    Case("offsets 5%, 3 rungs", offsets=0.05, seeds=THREE, noise=0.003, speedup=1.3),
    Case("offsets 10%, 3 rungs", offsets=0.1, seeds=THREE, noise=0.003, speedup=1.3),
    Case("offsets 10%", offsets=0.1, noise=0.003, speedup=1.3),
    Case("offsets 10%, 6 rungs", offsets=0.1, seeds=SIX, noise=0.003, speedup=1.3),
    Case("offsets 20%, 5 rungs", offsets=0.2, seeds=(3,) * 5, speedup=1.3),
    Case("straight line", lambda x: 3 - 0.2 * x),
    Case("two power laws", lambda x: 1.5 + np.exp(-0.05 * x) + 0.3 * np.exp(-0.6 * x), noise=0.003, speedup=1.3),
    Case("exponent halves", broken(0.14, 0.07), noise=0.003, speedup=1.3),
    Case("exponent halves, 6 rungs", broken(0.14, 0.07), SIX, noise=0.003, speedup=1.3),
    Case("exponent doubles", broken(0.07, 0.14), noise=0.003, speedup=1.3),
    Case("waves", lambda x: 1.6 + 2 * np.exp(-0.1 * x) + 0.03 * np.sin(1.3 * x + 1), SIX, noise=0.003, speedup=1.3),
    Case("1 / log", lambda x: 1 + 12 / (x + 7), noise=0.003, speedup=1.3),
    Case("stretched exponential", lambda x: 1.5 + 3 * np.exp(-np.exp(0.3 * x)), (5,) * 5, noise=0.003, speedup=1.3),
    Case("a ledge", lambda x: 3 - 0.2 * x + 0.1 * np.tanh(x), (5,) * 5, noise=0.003, speedup=1.3),
    Case("S-shaped accuracy", lambda x: 0.05 + 0.85 * special.expit(-0.5 * x - 0.5), (5,) * 5, metric="accuracy"),
    Case("4 candidates, 2 baselines", candidates=4, baselines=2),
    Case("seeds 5, 3, 2, 1, noise grows", seeds=(5, 3, 2, 1), growth=1.4, promised=False),
    Case("each arm's own luck", luck=0.005, promised=False),
)
BY_NAME = {case.name: case for case in CASES}
LEFT_OUT = ("reference", "6 rungs", "noise 0.05", "offsets 10%", "offsets 20%, 5 rungs", "exponent halves, 6 rungs")
POWER = ("3 rungs", "reference", "6 rungs", "seeds 5, 3, 2, 1")


@dataclass
class Tally:
    """What the ladders of one case gave."""

    covered: dict[str, list[bool]] = field(default_factory=dict)
    """By rung, whether each interval that was given holds the truth."""
    widths: list[float] = field(default_factory=list)
    declined: list[bool] = field(default_factory=list)
    slopes_covered: list[bool] = field(default_factory=list)
    trends: Counter[str] = field(default_factory=Counter)
    changes: list[bool] = field(default_factory=list)
    """For each ladder, whether any of its trends was called `grows` or `fades`."""

    def add(self, rung: str, found: Estimate | None, truth: float) -> None:
        self.declined.append(found is None)
        if found:
            self.covered.setdefault(rung, []).append(found.low <= truth <= found.high)
            self.widths.append(math.sqrt(found.high / found.low) - 1)

    @property
    def coverage(self) -> float:
        return share([each for rung in self.covered.values() for each in rung])

    @property
    def worst_coverage(self) -> float:
        return min(map(share, self.covered.values()))

    def share_of(self, trend: str) -> float:
        return self.trends[trend] / self.trends.total()


def share(flags: Sequence[bool]) -> float:
    return float(np.mean(flags)) if flags else math.nan


def true_speedup(case: Case, flops: float | np.ndarray) -> float | np.ndarray:
    return case.speedup * case.per_tenfold ** np.log10(flops / MIDDLE)


def names(case: Case) -> tuple[list[str], list[str]]:
    return [f"candidate {n}" for n in range(case.candidates)], [f"baseline {n}" for n in range(case.baselines)]


def ladders(case: Case, count: int) -> Iterator[list[Rung]]:
    rng = np.random.default_rng(int(digest([case.name, float(case.per_tenfold)]), 16))
    rungs, (candidates, baselines) = len(case.seeds), names(case)
    x = math.log(case.spacing) * (np.arange(rungs) - (rungs - 1) / 2)
    flops, step = MIDDLE * np.exp(x), -np.diff(case.loss(x)).mean()
    ahead = case.loss(x + np.log(true_speedup(case, flops)))
    truth = np.array([ahead] * len(candidates) + [case.loss(x)] * len(baselines))
    deviation = case.noise * case.growth ** np.arange(rungs)[:, None] / math.sqrt(2)
    arms, seeds = len(truth), max(case.seeds)
    for _ in range(count):
        means = truth + rng.normal(0, case.offsets * step, rungs) + rng.normal(0, case.luck, truth.shape)
        shared = rng.normal(size=(1 if case.paired else arms, rungs, seeds))
        losses = means[..., None] + deviation * (shared + rng.normal(size=(arms, rungs, seeds)))
        losses += rng.normal(0, case.lasting, (arms, 1, seeds))
        scores = (1 - losses if case.metric == "accuracy" else losses).tolist()
        yield [
            Rung(
                str(rung),
                {
                    name: Runs(
                        flops[rung], dict(enumerate(scores[arm][rung][:used], 0 if case.paired else arm * seeds))
                    )
                    for arm, name in enumerate(candidates + baselines)
                },
            )
            for rung, used in enumerate(case.seeds)
        ]


def simulate(case: Case, count: int) -> Tally:
    tally, transform = Tally(), transform_for(case.metric, case.metric == "accuracy")
    for rungs in ladders(case, count):
        found = analyse_scaling(rungs, *names(case), transform)
        for speedup in found.speedups:
            tally.add(speedup.rung, speedup.compute, true_speedup(case, speedup.flops))
        slopes = [trend.slope for trend in found.trends if trend.slope]
        tally.slopes_covered += [slope.low <= math.log10(case.per_tenfold) <= slope.high for slope in slopes]
        tally.trends.update(trend.trend for trend in found.trends)
        tally.changes.append(any(trend.trend in ("grows", "fades") for trend in found.trends))
    return tally


def simulate_left_out(case: Case, count: int) -> Tally:
    tally, transform = Tally(), transform_for(case.metric, case.metric == "accuracy")
    for rungs in ladders(case, count):
        for speedup in leave_one_out(rungs, "baseline 0", transform):
            tally.add(speedup.rung, speedup.compute, 1)
    return tally


def known_curve_width(case: Case) -> float:
    """The median half-width of an interval that knew the true curve and the true noise."""
    rungs = len(case.seeds)
    x = math.log(case.spacing) * (np.arange(rungs) - (rungs - 1) / 2) + math.log(case.speedup)
    slopes = (case.loss(x - 1e-4) - case.loss(x + 1e-4)) / 2e-4
    variances = (case.noise * case.growth ** np.arange(rungs)) ** 2 * (1 if case.paired else 2) + 2 * case.lasting**2
    return float(np.median(np.expm1(1.96 * np.sqrt(variances / case.seeds + 2 * case.luck**2) / slopes)))


def print_row(*entries: object) -> None:
    print("|", " | ".join(f"{entry:.1%}" if isinstance(entry, float) else str(entry) for entry in entries), "|")
    sys.stdout.flush()


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(":--", *["--:"] * (len(titles) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ladders", type=int, default=500)
    parser.add_argument("--table", choices=["intervals", "left-out", "power"])
    parser.add_argument("--case", action="append", choices=list(BY_NAME))
    options = parser.parse_args()
    count, failed = options.ladders, []
    error = math.sqrt(0.05 * 0.95 / count)
    print(f"{count:,} ladders per row. The standard error at 5% is {100 * error:.2f} points.")
    if options.table in (None, "intervals"):
        print_header("Case", "Covered", "Worst rung", "Width", "Ideal", "Declined", "False trend", "`holds`")
        for case in (BY_NAME[name] for name in options.case or BY_NAME):
            found = simulate(case, count)
            widths = float(np.median(found.widths)), known_curve_width(case)
            trends = share(found.changes), found.share_of("holds")
            print_row(case.name, found.coverage, found.worst_coverage, *widths, share(found.declined), *trends)
            if case.promised and (found.coverage < 0.93 or share(found.changes) > 0.05 + 2 * error):
                failed.append(case.name)
    if options.table in (None, "left-out"):
        print_header("Case", "Holds 1", "Worst rung", "Width", "Declined")
        for name in options.case or LEFT_OUT:
            found = simulate_left_out(BY_NAME[name], count // 2)
            print_row(name, found.coverage, found.worst_coverage, float(np.median(found.widths)), share(found.declined))
    if options.table in (None, "power"):
        print_header("Case", "Per tenfold", "`grows`", "`fades`", "`holds`", "Slope covered")
        for name in options.case or POWER:
            for factor in (0.9, 1.05, 1.2):
                found = simulate(replace(BY_NAME[name], per_tenfold=factor), count)
                print_row(
                    name, str(factor), *map(found.share_of, ("grows", "fades", "holds")), share(found.slopes_covered)
                )
    if failed:
        sys.exit(f"Coverage is below 93%, or false trends are above 5% by more than chance, in: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
