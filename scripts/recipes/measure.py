"""Prints the measurements behind the default recipes. docs/recipes.md explains them.

    .venv/bin/python scripts/recipes/measure.py [--train] [TITLE ...]

It reads the scores in scores.json. With --train it first trains the runs that are missing there, one at a time, and may
be interrupted and started again. Delete that file and held_out.json to measure everything afresh. Training needs the
`llm` extra. No test split is scored. A TITLE keeps the tables whose title begins with it.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from cells import Cell
from experiments import BASELINES, COMPARISONS, PAIRS, Comparison
from held_out import examples_needed
from regret import regret
from runs import NotMeasured, Runs, Settings

Rows = Iterator[Sequence[str]]


def compared(runs: Runs, comparison: Comparison) -> Rows:
    """Yield each cell's score at the centre and each variant's lead in margins, every one at its own best rate."""

    def at_best(cell: Cell, settings: Settings, start: float | None = None) -> tuple[float, float]:
        rate = cell.best_rate(runs, settings, start)
        return statistics.mean(cell.scores(runs, settings, rate, cell.seeds)), rate

    yield "Data", "Activation", "Score (rate)", *map(_named, comparison.variants)
    for cell in comparison.cells:
        score, rate = at_best(cell, comparison.centre)
        others = (at_best(cell, {**comparison.centre, **variant}, rate) for variant in comparison.variants)
        leads = (f"{cell.lead(other, score):+.1f} ({its_rate:g})" for other, its_rate in others)
        yield cell.data, cell.activation, f"{score:.4g} ({rate:g})", *leads


def regrets(runs: Runs) -> Rows:
    yield "Data", "Model", "Baseline", "Score (rate, decay)", "Best other trial (rate)", "Regret in margins"
    for cell, recipe, seeds in BASELINES:
        found = regret(runs, cell, recipe, seeds)
        yield (
            cell.data,
            cell.model.partition("(")[0],
            cell.activation,
            f"{found.score:.4g} ({found.rate:g}, {found.decay:.2g})",
            f"{_named(found.rival) or 'the recipe'} ({found.rival_rate:g})",
            f"{found.margins:+.1f} ± {found.half_width:.1f}",
        )


def held_out(runs: Runs) -> Rows:
    yield "Data", "Arms", "Metric", "Examples, or windows of 32 tokens, for an interval of one margin"
    for arms, recipe, seeds in PAIRS:
        needed = examples_needed(runs, arms, recipe.settings, seeds)
        yield arms[0].data, ", ".join(arm.activation for arm in arms), arms[0].metric, f"{needed:,}"


def _named(settings: Settings) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())


TABLES: dict[str, Callable[[Runs], Rows]] = {
    **{each.title: partial(compared, comparison=each) for each in COMPARISONS},
    "Held-out examples": held_out,
    "Regret": regrets,
}


def markdown(rows: Rows) -> Iterator[str]:
    for index, row in enumerate(rows):
        yield f"| {' | '.join(row)} |"
        if not index:
            yield "|---" * len(row) + "|"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", action="store_true", help="train the runs that have no score yet")
    parser.add_argument("titles", nargs="*", metavar="TITLE")
    arguments = parser.parse_args()
    runs = Runs(arguments.train)
    for start in arguments.titles or [""]:
        if not (titles := [title for title in TABLES if title.startswith(start)]):
            parser.error(f"no table's title begins with {start!r}. The titles are: {'; '.join(TABLES)}")
        for title in titles:
            print(f"\n## {title}\n")
            try:
                for line in markdown(TABLES[title](runs)):
                    print(line, flush=True)
            except NotMeasured as missing:
                parser.exit(1, f"{missing} has no score. Add --train.\n")


if __name__ == "__main__":
    main()
