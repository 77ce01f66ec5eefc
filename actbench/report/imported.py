"""The table and the methods of scores that were trained elsewhere."""

from collections.abc import Iterator

from actbench.analysis.cells import ComparisonGroup
from actbench.analysis.results import Analysis
from actbench.report import numbers, wording
from actbench.report.table import Strong, Table, listing


def scores(results: Analysis, group: ComparisonGroup) -> Table:
    is_timed, has_diverged = any(cell.cost for cell in group.cells), any(cell.diverged for cell in group.cells)
    rows = []
    for cell in group.cells:
        score = numbers.plus_minus(results.score(cell))
        rows.append(
            [
                cell.arm.name + "*" * cell.arm.baseline,
                Strong(score) if results.wins(group, cell) else score,
                str(len(cell.seeds)),
                *[str(cell.diverged)] * has_diverged,
                *[numbers.figure(cell.cost.step_seconds * 1e3 if cell.cost else None)] * is_timed,
            ]
        )
    header = ["activation", "score", "seeds", *["diverged"] * has_diverged, *["ms/step"] * is_timed]
    levels = listing(dict.fromkeys(numbers.level(results.level(cell)) for cell in group.cells), "or")
    title = wording.titled(
        group, f"scores, where {'higher' if results.metric_definition.sign > 0 else 'lower'} is better"
    )
    return Table(title, header, rows, [f"* Baseline. The mean over seeds ± its {levels} interval."])


def methods(results: Analysis) -> Iterator[str]:
    manifest, decision = results.study.manifest, results.study.manifest.settings.decision
    candidates, baselines = (
        listing(dict.fromkeys(arm.name for arm in manifest.arms if arm.baseline == role)) for role in (False, True)
    )
    yield f"We compared {candidates} with {baselines} on the scores in {manifest.data.source}."
    yield (
        f"Differences were paired by seed and given {numbers.level(results.alpha)} Student's t intervals, with Holm's "
        f"correction within each model{' and rung' * bool(results.ladders)}. The margin was {wording.margin(results)}."
    )
    if any(comparison.test.unpaired for comparison in results.comparisons):
        yield "Arms that shared no seeds were compared by Welch's test."
    if decision.settle_at:
        yield (
            f"Seeds followed a group-sequential design at {listing(map(str, decision.settle_at))} seeds, so tests and "
            "intervals have the nominal levels of Lan and DeMets's Pocock-type spending."
        )
    conditions = ["be better than every baseline", "diverge no more often"]
    if any(cell.cost for group in results.groups for cell in group.cells):
        conditions.append(f"take at most {decision.max_time_ratio:g} times the step time")
    yield f"To win, a candidate had to {listing(conditions)}."
    yield wording.UNCHECKED
