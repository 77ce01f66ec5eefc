"""Each candidate's finding for a reader in a hurry: the result, then its reasons, then what to do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from actbench.analysis.cautions import faults
from actbench.analysis.decisions import Decision, Finding
from actbench.analysis.ladder import Ladder
from actbench.analysis.results import Analysis
from actbench.analysis.scores import Cell, ComparisonGroup
from actbench.analysis.speedups import EXACT_TIME, Speedup, Trend
from actbench.report import advice, numbers, wording
from actbench.report.sentences import sentences
from actbench.report.table import listing

_TRENDS = {"grows": "grows with size", "fades": "fades with size", "holds": "holds across those sizes"}


@dataclass(frozen=True)
class Statement:
    """One candidate's finding, in words."""

    name: str
    finding: Finding
    headline: str
    """The finding with its standing, such as `loses (provisional)`."""
    result: str
    """The comparison that matters most, with the cause of a finding that does not rest on it. It may be empty."""
    reasons: Sequence[str]
    next: str | None
    """The command that could settle it."""

    @property
    def opening(self) -> str:
        return f"{self.name}: {self.headline}. {self.result}".rstrip()

    @property
    def paragraph(self) -> str:
        return " ".join([self.opening, *self.reasons])


@dataclass(frozen=True)
class Block:
    """The findings of one model."""

    title: str
    statements: Sequence[Statement]
    remarks: Sequence[str]
    """What stands in place of findings that cannot be given."""
    scope: str
    """The paragraph on the conditions under which the findings hold."""

    @property
    def paragraphs(self) -> list[str]:
        return [*self.remarks, *(statement.paragraph for statement in self.statements), self.scope]


def block(results: Analysis, group: ComparisonGroup) -> Block:
    """State the finding of each candidate in one comparison group."""
    statements = [statement(results, decision) for decision in results.decisions_of(group)]
    return Block(group.arm.setting, statements, _remarks([group], statements), wording.scope_paragraph(results, group))


def ladder_block(results: Analysis, ladder: Ladder) -> Block:
    """State each candidate's speed-ups over a ladder, with the finding and the reasons of the rung that decides."""
    statements, deciding = [], [ladder.deciding(name) for name in ladder.candidates]
    for decision in deciding:
        found, rung = statement(results, decision), decision.cell.arm.rung
        reasons = [*found.reasons, ladder_sentence(ladder, found.name)]
        statements.append(replace(found, headline=f"{found.headline} on rung {rung}", reasons=reasons))
    top = next((group for group in ladder.groups if deciding and deciding[0].cell in group.cells), ladder.groups[-1])
    scope = "A finding is that of the largest finished rung, and says nothing of sizes that were not trained."
    changed = dict.fromkeys(change for found in ladder.decisions for change in found.changes)
    if changed and not top.changes:
        scope += f" The speed-ups are exploratory: since a look at the test set, {'; '.join(changed)}."
    scope += f" {wording.scope_paragraph(results, top)}"
    return Block(ladder.title, statements, _remarks(ladder.groups, statements), scope)


def _remarks(groups: Sequence[ComparisonGroup], statements: Sequence[Statement]) -> list[str]:
    return faults(groups) or ["There is no candidate to decide on."] * (not statements)


def statement(results: Analysis, decision: Decision) -> Statement:
    result, reasons = sentences(results, decision)
    command = advice.next_command(results, decision)
    if command and advice.is_second_look(results, decision):
        reasons.append("Going on takes a second look at the test set, whose findings are exploratory.")
    return Statement(decision.cell.arm.name, decision.finding, headline(decision), result, reasons, command)


def headline(decision: Decision) -> str:
    is_qualified = decision.standing in ("provisional", "exploratory")
    return decision.finding + f" ({decision.standing})" * is_qualified


def ladder_sentence(ladder: Ladder, name: str) -> str:
    """Write one sentence that a paper could quote: the sizes, the speed-up over each baseline, and its trend."""
    trends = [trend for trend in ladder.scaling.trends if trend.activation == name]
    own = [found for found in ladder.scaling.speedups if found.activation == name and found.compute]
    cells = [cell for cell in ladder.cells(name) if cell.arm.rung in {found.rung for found in own}]
    if not cells:
        causes = (found.reason for found in ladder.scaling.speedups if found.activation == name and found.reason)
        return f"No speed-up can be given for {name}: {'; '.join(dict.fromkeys(causes)) or 'it has no baseline'}."
    clauses = [_over(trend, [found for found in own if found.baseline == trend.baseline]) for trend in trends]
    kinds = {found.standing for found in ladder.decisions_of(name)} & {"provisional", "exploratory"}
    standing = f" ({listing(sorted(kinds))})" if kinds else ""
    return f"{_sizes(cells)}, {name}'s compute speed-up {'; its speed-up '.join(clauses)}{standing}."


def _sizes(cells: Sequence[Cell]) -> str:
    ends = [cells[0].arm, cells[-1].arm]
    flops = " to ".join(dict.fromkeys(numbers.flops(arm.total_flops) for arm in ends))
    params = " to ".join(dict.fromkeys(numbers.amount(arm.params) for arm in ends if arm.params))
    return f"{'From' if len(cells) > 1 else 'At'} {flops} training FLOPs" + f" ({params} parameters)" * bool(params)


def _over(trend: Trend, speedups: Sequence[Speedup]) -> str:
    if not speedups:
        return f"over {trend.baseline} cannot be given"
    first, last = (numbers.factor(found.compute, _qualifier(found)) for found in (speedups[0], speedups[-1]))
    figures = f"goes from {first} to {last}" if len(speedups) > 1 else f"is {first}"
    return f"over {trend.baseline} {figures}, and {_TRENDS.get(trend.trend, 'its trend is unsettled')}"


def _qualifier(found: Speedup) -> str:
    """Say what qualifies a compute speed-up. A doubt about the measured time does not."""
    notes = [note for note in (found.note or "").split("; ") if note not in ("", EXACT_TIME)]
    return "; ".join([", extrapolated" * found.extrapolated, *notes])
