"""When a sequential design gives a candidate no more seeds.

A candidate stops as `found` if it has a finding or lacks only a measured cost, and at the `cap` if it has used all
seeds. It stops for the `test split` if that is too small for any number of seeds to give a finding. It is `out of
reach` if its scores are settled, but an edge, a diverging baseline or the lack of tuning blocks its finding. Cost never
stops a design, and a candidate that ties, is no better or is less stable goes on while a loss is likely by the cap.
"""

from dataclasses import replace

from actbench.analysis.checks import outcome
from actbench.analysis.comparisons import Comparison, compare_group
from actbench.analysis.decisions import Decision
from actbench.analysis.luck import luck, on_scores, projected
from actbench.analysis.scores import Cell, ComparisonGroup, Stop


def stop_of(decision: Decision) -> Stop | None:
    """Say why the candidate needs no more seeds, or return None if it does.

    Cost plays no part, so a candidate that is too costly still learns whether it is better, and measuring its cost
    again moves no stop. A finding that a loss would replace ends the design only once a loss has become unlikely.
    """
    cell, comparisons = decision.cell, decision.comparisons
    is_last = len(cell.seeds) >= cell.stops[-1]
    shown = on_scores(outcome(found, edges=False) for found in comparisons)
    is_settled = shown in ("wins", "loses") or not comparisons
    if not is_settled and (shown or "diverges" in decision.kinds):
        is_settled = is_last or projected(comparisons, shift=-1) != "loses"
    if is_settled:
        return "out of reach" if decision.without_cost.finding == "unsettled" else "found"
    return "test split" if decision.lacks_examples else "cap" if is_last else None


def stop_for_a_win(group: ComparisonGroup, decision: Decision) -> Stop | None:
    """Replay the rule of a look that is not `until_found`, which also ended once a win had become unlikely.

    It must stay as it is, or looks that have ended would ask for more seeds. It trusts the verdicts over seeds, counts
    divergences without a test, and takes a relative margin of the mean of all runs.
    """
    cell, most = decision.cell, decision.cell.stops[-1]
    unmarked = group.mapped(_without_divergences)
    comparisons = compare_group(unmarked, "test", [unmarked.cells[group.cells.index(cell)]])
    excess = max((cell.diverged - found.baseline.diverged for found in decision.comparisons), default=0)
    for_good = decision.kinds & {"invalid", "time", "memory"}
    failures = {*map(_against_a_win, comparisons), *for_good, "diverges" if excess > 0 else None} - {None}
    if not failures or any(found.test.verdict in ("worse", "equivalent") for found in comparisons):
        return "found"
    if failures == {"examples"} and any(map(_is_within_sample_noise, comparisons)):
        return "test split"
    if not (left := most - len(cell.seeds)):
        return "cap"
    is_undertuned = any(other.no_valid_setting or other.selection.rate_end for other in group.baselines)
    is_hopeless = for_good or is_undertuned or excess > left or any(_is_hopeless(found, most) for found in comparisons)
    return "out of reach" if is_hopeless else None


def _without_divergences(cell: Cell) -> Cell:
    return replace(cell, rows={seed: replace(row, diverged=False) for seed, row in cell.rows.items()})


def _against_a_win(found: Comparison) -> str | None:
    if found.test.difference is None:
        return None
    if found.test.verdict != "better":
        return "verdict"
    if found.joint and (found.joint.low or 0) <= 0:
        return "examples"
    return "luck" if (limit := luck(found)) is not None and found.test.difference <= limit else None


def _is_within_sample_noise(found: Comparison) -> bool:
    return bool(found.sample) and (found.test.difference or 0) <= found.over_examples(found.test.alpha / 2)


def _is_hopeless(comparison: Comparison, most: int) -> bool:
    """Whether the top of the interval is too small a lead for a win, and all seeds would give no other verdict."""
    test = comparison.test
    if test.high is None or test.high >= max(test.margin, luck(comparison, most) or 0):
        return False
    return test.verdict == "better" or (test.seeds_needed or most + 1) > most
