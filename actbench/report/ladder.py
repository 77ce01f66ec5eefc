"""A ladder's findings, tables and rows."""

import operator
from collections.abc import Sequence
from dataclasses import replace

from actbench.analysis.cells import Cell
from actbench.analysis.ladder import Ladder, holding_one
from actbench.analysis.paired import Estimate
from actbench.analysis.results import Analysis
from actbench.analysis.speedups import EXACT_TIME, HOLDS_RULE, Speedup, Trend
from actbench.report import findings, numbers, wording
from actbench.report.numbers import MISSING
from actbench.report.table import Table, listing

_OVER = {"grows": "grows with size", "fades": "fades with size", "holds": "holds across those sizes"}


def title(ladder: Ladder) -> str:
    return " ".join(filter(None, [ladder.model, f"[{ladder.ablation}]" if ladder.ablation else ""])) or "The ladder"


def candidates(ladder: Ladder) -> list[str]:
    return list(dict.fromkeys(decision.cell.arm.name for decision in ladder.decisions))


def block(results: Analysis, ladder: Ladder) -> findings.Block:
    """Each candidate's sentence over the ladder, with the reasons of the rung that decides."""
    statements = []
    for name in candidates(ladder):
        deciding = ladder.deciding(name)
        on_rung = findings.statement(results, deciding)
        reasons = [f"On rung {deciding.cell.arm.rung}: {on_rung.result}"] * bool(on_rung.result)
        headline = f"{on_rung.headline} on rung {deciding.cell.arm.rung}"
        result, reasons = sentence(results, ladder, name), [*reasons, *on_rung.reasons]
        statements.append(replace(on_rung, headline=headline, result=result, reasons=reasons))
    top = next((ladder.deciding(name).cell for name in candidates(ladder)), ladder.groups[-1].cells[0])
    group = next(group for group in ladder.groups if top in group.cells)
    footing = "A finding is that of the largest finished rung, and says nothing of sizes that were not trained."
    changed = dict.fromkeys(change for found in ladder.decisions for change in found.changes)
    if changed and not results.changes(group):
        footing += f" The speed-ups are exploratory: since a look at the test set, {'; '.join(changed)}."
    return findings.Block(
        title(ladder),
        statements,
        f"{footing} {wording.footing(results, group)}",
        findings.remarks(ladder.groups, statements),
    )


def sentence(results: Analysis, ladder: Ladder, name: str) -> str:
    """One sentence that a paper could quote: the sizes, the speed-up over each baseline, and its trend."""
    trends = [trend for trend in ladder.scaling.trends if trend.activation == name]
    own = [found for found in ladder.scaling.speedups if found.activation == name and found.compute]
    cells = [cell for cell in ladder.cells(name) if cell.arm.rung in {found.rung for found in own}]
    if not cells:
        causes = (found.reason for found in ladder.scaling.speedups if found.activation == name and found.reason)
        return f"No speed-up can be given for {name}: {'; '.join(dict.fromkeys(causes)) or 'it has no baseline'}."
    clauses = [_over(trend, [found for found in own if found.baseline == trend.baseline]) for trend in trends]
    kinds = {found.standing for found in ladder.decisions_of(name)} & {"provisional", "exploratory"}
    return f"{_sizes(cells)}, {name}'s compute speed-up {'; its speed-up '.join(clauses)}" + (
        f" ({listing(sorted(kinds))})." if kinds else "."
    )


def _sizes(cells: Sequence[Cell]) -> str:
    ends = [cells[0].arm, cells[-1].arm]
    flops = " to ".join(dict.fromkeys(numbers.flops(arm.total_flops) for arm in ends))
    params = " to ".join(dict.fromkeys(numbers.amount(arm.params) for arm in ends))
    return f"{'From' if len(cells) > 1 else 'At'} {flops} training FLOPs" + f" ({params} parameters)" * all(
        arm.params for arm in ends
    )


def _over(trend: Trend, speedups: Sequence[Speedup]) -> str:
    if not speedups:
        return f"over {trend.baseline} cannot be given"
    first, last = (_ratio(found.compute, _remark(found)) for found in (speedups[0], speedups[-1]))
    figures = f"goes from {first} to {last}" if len(speedups) > 1 else f"is {first}"
    return f"over {trend.baseline} {figures}, and {_OVER.get(trend.trend, 'its trend is unsettled')}"


def _remark(found: Speedup) -> str:
    """What qualifies a compute speed-up. A doubt about the measured time does not."""
    notes = [note for note in (found.note or "").split("; ") if note not in ("", EXACT_TIME)]
    return "; ".join([", extrapolated" * found.extrapolated, *notes])


def _ratio(found: Estimate | None, remark: str = "") -> str:
    if found is None:
        return MISSING
    width = found.half_width or 1
    digits = 4 if width < 0.01 * found.mean else 2 if width > 0.5 * found.mean else 3
    mean, low, high = (numbers.figure(value, digits) for value in (found.mean, found.low, found.high))
    return f"{mean} ({'no interval' if found.low is None else f'{low} to {high}'}{remark})"


def tables(results: Analysis, ladder: Ladder) -> list[Table]:
    return [table(results, ladder) for table in (speedups, trends, rung_findings, scores, fits)]


def rung_findings(results: Analysis, ladder: Ladder) -> Table:
    """A finding has no place beside a speed-up, where it would seem to be against that row's baseline alone."""
    rungs = [group.rung or "" for group in ladder.groups]
    found = {(each.cell.arm.name, each.cell.arm.rung): findings.headline(each) for each in ladder.decisions}
    rows = [[name, *(found.get((name, rung), MISSING) for rung in rungs)] for name in candidates(ladder)]
    note = "A finding is against all baselines, and is corrected within its rung."
    return Table(f"{title(ladder)}: findings by rung", ["candidate", *rungs], rows, [note])


def scores(results: Analysis, ladder: Ladder) -> Table:
    """Every rung's scores side by side, which a terminal shows in place of a table for each."""
    rungs, rows = [group.rung or "" for group in ladder.groups], []
    for name, arm in {cell.arm.name: cell.arm for group in ladder.groups for cell in group.cells}.items():
        cells = {cell.arm.rung: cell for cell in ladder.cells(name)}
        entries = (numbers.plus_minus(results.score(cells[rung]), "") if rung in cells else MISSING for rung in rungs)
        marks = ("\N{DAGGER}" * (rung in cells and bool(cells[rung].diverged)) for rung in rungs)
        rows.append([name + "*" * arm.baseline, *map(operator.add, entries, marks)])
    firsts = [group.cells[0].arm for group in ladder.groups]
    rows.append(["FLOPs", *(numbers.flops(arm.total_flops) for arm in firsts)])
    rows += [["params", *(numbers.amount(arm.params) for arm in firsts)]] * (not results.is_imported)
    rows.append(["seeds", *(wording.seeds(group.cells).rpartition(" ")[0] for group in ladder.groups)])
    notes = ["* Baseline. The mean over seeds ± its interval."]
    notes += ["\N{DAGGER} Some runs diverged."] * any(cell.diverged for group in ladder.groups for cell in group.cells)
    return Table(f"{title(ladder)}: {wording.measure(results)} by rung", ["activation", *rungs], rows, notes)


def speedups(results: Analysis, ladder: Ladder) -> Table:
    remarks: dict[str, int] = {}
    rows = []
    for each in ladder.scaling.speedups:
        said = [each.reason, "extrapolated beyond the baseline's rungs" * each.extrapolated, each.note]
        marks = [remarks.setdefault(text, len(remarks) + 1) for text in said if text]
        rows.append(
            [
                each.activation,
                each.baseline,
                each.rung,
                _ratio(each.compute) + "".join(f" [{mark}]" for mark in sorted(marks)),
                _ratio(each.time),
            ]
        )
    note = (
        "A speed-up is what the baseline needs to reach the candidate's score, over what the candidate used. The "
        f"intervals cover the seeds and the baseline's curve at {numbers.level(results.alpha)}, and are not adjusted."
    )
    notes = [note, *(f"[{mark}]: {text}." for text, mark in remarks.items())]
    header = ["candidate", "baseline", "rung", "compute", "time"]
    return Table(f"{title(ladder)}: speed-ups in {wording.measure(results)}", header, rows, notes, labels=3)


def trends(results: Analysis, ladder: Ladder) -> Table:
    found = ladder.scaling.trends
    rows = [
        [
            each.activation,
            each.baseline,
            _ratio(each.per_tenfold),
            numbers.p_value(each.p_holm, results.alpha),
            each.trend,
        ]
        for each in found
    ]
    note = (
        "The factor by which the compute speed-up changes with each tenfold of compute, within the rungs that were "
        f"trained. p is adjusted over {numbers.count(len(found), 'trend')}. {HOLDS_RULE}"
    )
    causes: dict[str, list[str]] = {}
    for each in found:
        if each.reason:
            causes.setdefault(each.reason, []).append(f"{each.activation} over {each.baseline}")
    notes = [note, *(f"{listing(names)}: {cause}." for cause, names in causes.items())]
    return Table(
        f"{title(ladder)}: trends", ["candidate", "baseline", "per tenfold", "Holm p", "trend"], rows, notes, 2
    )


def fits(results: Analysis, ladder: Ladder) -> Table:
    rows = [
        [
            name,
            str(len(fit.rungs)),
            numbers.figure(fit.exponent),
            numbers.figure(fit.floor),
            numbers.figure(fit.r_squared, 4),
            numbers.share(fit.misfit),
            f"{holding_one(checks)} of {len(checks)}" if (checks := ladder.left_out[name]) else MISSING,
        ]
        for name, fit in ladder.scaling.fits.items()
    ]
    note = (
        f"{ladder.scaling.transform.statement} It is a power law with a floor, which few rungs fix only loosely. "
        "Misfit is the rungs' scatter about it, as a share of the step between two, and widens the intervals. The last "
        "column leaves each rung out of the fit in turn, treats it as a candidate, and counts intervals that hold 1."
    )
    causes = [f"{name}: {fit.reason}." for name, fit in ladder.scaling.fits.items() if fit.reason]
    header = ["baseline", "rungs", "exponent", "floor", "R squared", "misfit", "left out"]
    return Table(f"{title(ladder)}: the baselines' curves", header, rows, [note, *causes])
