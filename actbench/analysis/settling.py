"""The group-sequential design: how many seeds each arm of a comparison group needs.

It is replayed from the stored test scores each time, so it continues after any interruption with no state of its own.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from actbench.analysis.cells import Cell, ComparisonGroup, group_of
from actbench.analysis.comparisons import Comparison
from actbench.analysis.decisions import Decision, Stop
from actbench.analysis.tuning import luck
from actbench.records import Study

_FOR_GOOD = {"edge", "baseline invalid", "invalid", "time", "memory"}
"""What stands against a win whatever further seeds show."""


@dataclass(frozen=True)
class Settlement:
    group: ComparisonGroup
    """Each arm on the seeds that it has reached."""
    decisions: tuple[Decision, ...] | None = None
    """Each as it stood when its candidate stopped. None unless a design with interim counts has run to its end."""
    waiting: bool = False
    """Whether the design has asked for scores that are still missing."""


def settle(
    study: Study,
    counts: Sequence[int],
    cells_at: Callable[[int], list[Cell]],
    decide: Callable[[ComparisonGroup], Iterable[Decision]],
    stop_of: Callable[[Decision], Stop | None],
) -> Settlement:
    """Go from count to count until every candidate has stopped. Baselines go on while any candidate does."""
    stopped: dict[int, Decision] = {}
    for count in counts:
        cells = [stopped[index].cell if index in stopped else cell for index, cell in enumerate(cells_at(count))]
        group = group_of(study, cells)
        if any(cell.trial and len(cell.scores["test"]) < len(cell.seeds) for cell in cells):
            return Settlement(group, waiting=True)
        for decision in decide(group):
            if (index := cells.index(decision.cell)) not in stopped and (stop := stop_of(decision)):
                stopped[index] = replace(decision, stop=stop)
        if len(stopped) == len(group.candidates):
            break
    return Settlement(group, tuple(stopped[index] for index in sorted(stopped)))


def stop_of(study: Study, decision: Decision) -> Stop | None:
    """Why a candidate needs no more seeds, or None if it does."""
    most, comparisons = study.manifest.seed_counts(decision.cell.arm)[-1], decision.comparisons
    left = most - len(decision.cell.seeds)
    # What else may be missing, such as a measurement of its cost, does not come with seeds.
    if decision.finding in ("loses", "ties") or not decision.failures:
        return "found"
    if lacks_examples(decision):
        return "test split"
    excess = max((decision.cell.diverged - found.baseline.diverged for found in comparisons), default=0)
    if not left:
        return "cap"
    if decision.kinds & _FOR_GOOD or excess > left or any(_is_hopeless(study, found, most) for found in comparisons):
        return "out of reach"
    return None


def lacks_examples(decision: Decision) -> bool:
    """Whether all that stands against it is the uncertainty over test examples, and that alone exceeds its lead."""
    blocked = [reason.comparison for reason in decision.failures if reason.kind == "examples" and reason.comparison]
    is_alone = all(reason.kind == "examples" for reason in decision.failures)
    return is_alone and any((found.test.difference or 0) <= found.over_examples for found in blocked)


def _is_hopeless(study: Study, comparison: Comparison, most: int) -> bool:
    """Whether the top of the interval is too small a lead for a win, and all seeds would give no other verdict."""
    test = comparison.test
    needed = max(test.margin, (comparison.candidate.stage == "tuned" and luck(study, comparison, most)) or 0)
    if test.high is None or test.high >= needed:
        return False
    return test.verdict == "better" or (test.seeds_needed or most + 1) > most
