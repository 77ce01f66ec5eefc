"""How often the main table sums a candidate up wrongly, and how often it finds a true difference, in simulated suites.

    .venv/bin/python -m scripts.calibrate_suites [--studies 1600] [--suites 4000] [--row NAME]...

Each task is a study of `scripts.calibrate`, which goes through actbench's own tuning, stopping and decision, and the
overall finding is actbench's own too. Studies are costly, so suites are drawn from pools of them, and a row's standard
error is that between its pools. "Uncorrected" counts a suite in which any task has the finding.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from actbench.analysis.decisions import Decision
from actbench.analysis.overall import overall_finding
from actbench.records import digest
from scripts.calibrate import CASES, Case, print_header, print_row, studies_of

TASKS, POOLS, ALPHA = 6, 8, 0.05


@dataclass(frozen=True)
class Row:
    """Suites whose tasks are all of one case. The candidates lead by `lead` SDs in `leading` of them."""

    case: Case
    margin: float = 0.25
    lead: float = 0
    leading: int = 0


ROWS = {
    **{
        f"equal, {name}": Row(CASES[name])
        for name in ("luck in tuning", "uneven grid and test sample", "skewed candidate", "all runs may diverge")
    },
    "equal, fixed design": Row(CASES["fixed design"]),
    "equal, 3 candidates": Row(replace(CASES["3 candidates, 2 baselines"], name="3 candidates", baselines=1)),
    "2 SD better on all tasks": Row(CASES["luck in tuning"], 1, 2, TASKS),
    "2 SD worse on all tasks": Row(CASES["luck in tuning"], 1, -2, TASKS),
    "2 SD better on 3 tasks": Row(CASES["luck in tuning"], 1, 2, 3),
    "2 SD better on 1 task": Row(CASES["luck in tuning"], 1, 2, 1),
}


def suites_of(row: Row, studies: int, suites: int, stream: int) -> Iterator[list[Sequence[Decision]]]:
    """Simulate one pool of studies, and yield the decisions of each task in suites that are drawn from it."""
    pools = []
    for lead, tasks in ((row.lead, row.leading), (0, TASKS - row.leading)):
        size = studies * tasks // TASKS
        pools.append((tasks, [found.decisions for found in studies_of(row.case, row.margin, lead, size, stream)]))
    rng = np.random.default_rng(int(digest([row.case.name, stream]), 16))
    for _ in range(suites):
        yield [pool[index] for tasks, pool in pools if tasks for index in rng.choice(len(pool), tasks, replace=False)]


def simulate(row: Row, studies: int, suites: int, stream: int = 0) -> Counter[str]:
    """Return the share of suites in which any candidate has each claim, with and without the correction.

    A claim counts whenever a finding holds after the correction, also if the overall finding is then "mixed".
    """
    counts: Counter[str] = Counter()
    for tasks in suites_of(row, studies, suites, stream):
        seen = {f"uncorrected {decision.finding}" for task in tasks for decision in task}
        for own in zip(*tasks, strict=True):
            decisions = {str(number): decision for number, decision in enumerate(own)}
            finding, holds = overall_finding(decisions, TASKS, row.case.candidates, ALPHA)
            seen |= {f"overall {finding}", *(decisions[task].finding for task in holds if holds[task])}
        counts.update([*seen, *["either"] * bool(seen & {"wins", "loses"})])
    return Counter({name: count / suites for name, count in counts.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=1600, help="For each row of equal arms. Others take a fifth.")
    parser.add_argument("--suites", type=int, default=4000)
    parser.add_argument("--row", action="append", choices=ROWS)
    options, missed = parser.parse_args(), []
    counted = ("wins", "loses", "either", "less stable", "overall wins", "overall loses")
    counted += ("uncorrected wins", "uncorrected loses")
    print_header(f"{TASKS} tasks", *counted)
    for name in options.row or ROWS:
        row = ROWS[name]
        studies = max(TASKS, options.studies // POOLS // (5 if row.leading else 1))
        pools = [simulate(row, studies, options.suites // POOLS, stream) for stream in range(POOLS)]
        shares = np.array([[pool[claim] for claim in counted] for pool in pools])
        means, errors = shares.mean(axis=0), shares.std(axis=0, ddof=1) / POOLS**0.5
        print_row(name, *(f"{mean:.1%} ± {100 * error:.1f}" for mean, error in zip(means, errors, strict=True)))
        missed += [name] * bool(not row.leading and (means - 2 * errors)[:2].max() > ALPHA)
    if missed:
        sys.exit(f"These rows have over 5% of false wins or losses, by more than chance: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
