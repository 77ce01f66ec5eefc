"""Each candidate's finding for a reader in a hurry: the result, then its reasons, then what to do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from actbench.analysis.cautions import faults
from actbench.analysis.comparisons import Comparison
from actbench.analysis.decisions import Decision, Finding, Reason
from actbench.analysis.ladder import Ladder
from actbench.analysis.paired import Estimate
from actbench.analysis.results import Analysis
from actbench.analysis.scores import Cell, ComparisonGroup
from actbench.analysis.speedups import EXACT_TIME, Speedup, Trend
from actbench.report import advice, numbers, wording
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
    """A sentence on the comparison that matters most. It is empty if there is none."""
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
        reasons = [*[f"On rung {rung}: {found.result}"] * bool(found.result), *found.reasons]
        result = ladder_sentence(ladder, found.name)
        statements.append(replace(found, headline=f"{found.headline} on rung {rung}", result=result, reasons=reasons))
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
    ordered = sorted((found for found in decision.comparisons if found.test.estimate), key=_weight)
    first, *others = [*(_compared(found, decision.finding) for found in ordered), ""]
    reasons = [*filter(None, others), *_reasons(decision)]
    command = advice.next_command(results, decision)
    if command and advice.is_second_look(results, decision):
        reasons.append("Going on takes a second look at the test set, whose findings are exploratory.")
    return Statement(decision.cell.arm.name, decision.finding, headline(decision), first, reasons, command)


def headline(decision: Decision) -> str:
    is_qualified = decision.standing in ("provisional", "exploratory")
    return decision.finding + f" ({decision.standing})" * is_qualified


def _weight(comparison: Comparison) -> tuple[int, float]:
    """Order comparisons so that the one that sets the finding comes first."""
    order = ("worse", "equivalent", "inconclusive", "better")
    return order.index(comparison.test.verdict), comparison.test.difference or 0


def _compared(comparison: Comparison, finding: Finding) -> str:
    """Word one comparison. Only a candidate that loses is said to trail."""
    test, baseline = comparison.test, comparison.baseline.arm.name
    if test.verdict == "better":
        return f"It leads {baseline} by {numbers.with_bounds(test.estimate, '')}."
    if test.verdict == "worse" and finding == "loses" and test.difference and test.low and test.high:
        return f"It trails {baseline} by {numbers.with_bounds(Estimate(-test.difference, -test.high, -test.low), '')}."
    difference = f"Its difference from {baseline} is {numbers.with_bounds(test.estimate)}"
    if test.verdict == "equivalent":
        return f"{difference}, which is equivalent within the margin."
    return f"{difference}, which {'is inconclusive' if test.verdict == 'inconclusive' else 'is not final'}."


def _reasons(decision: Decision) -> Iterator[str]:
    reasons, holds = [*decision.obstacles, *decision.failures, *decision.flags], decision.cell.rules.holds
    for kind in dict.fromkeys(reason.kind for reason in reasons if reason.kind != "verdict"):
        same = [reason for reason in reasons if reason.kind == kind]
        yield from [_cost(same)] if kind in ("time", "time unsettled", "memory") else dict.fromkeys(map(_said, same))
    if decision.finding == "too costly" and "memory" not in decision.kinds and "training" in holds:
        yield "budget.match=time asks whether it is better in the same time."
    yield from _seeds(decision)
    if names := [found.baseline.arm.name for found in decision.comparisons if found.test.unpaired]:
        yield f"It shares too few seeds with {listing(names)} to be paired, so the test is Welch's."
    if decision.kinds:
        return
    if decision.standing == "provisional":
        yield "It meets every condition on the validation split, and a win needs the test split."
    elif decision.cell.cost is None:
        yield "Its step time is not in the table, and was not checked."
    elif "costs" in holds and decision.cell.arm.matches_time:
        yield "It diverges no more often, and its peak memory is within the limit."
    elif "costs" in holds:
        yield "It diverges no more often, and its time and memory are within the limits."


def _seeds(decision: Decision) -> Iterator[str]:
    """Say why the candidate has as many seeds as it does, and whether more would settle it."""
    used, most = len(decision.cell.seeds), decision.cell.stops[-1]
    unclear = [found for found in decision.comparisons if found.test.verdict == "inconclusive"]
    if decision.stop == "test split" or decision.lacks_examples:
        yield "The test split is too small to show this lead, whatever the number of seeds."
    elif decision.stop == "out of reach":
        yield f"It stopped after {used} of {most} seeds: more seeds are unlikely to show a win."
    elif decision.stop and used < most:
        yield f"It stopped at {used} of {most} seeds."
    if decision.finding != "unsettled" or not unclear or not decision.has_all_scores:
        return
    if any(found.test.difference is not None and found.test.low is None for found in unclear):
        yield "One seed gives no interval."
    elif used < most and decision.standing == "provisional":
        yield f"It has {used} of its {most} seeds. The look at the test set adds more as they are needed."
    elif needed := wording.settling(unclear):
        yield f"It would take {needed} fresh seeds to settle."


def _cost(reasons: Sequence[Reason]) -> str:
    limit, kind = reasons[0].limit or 0, reasons[0].kind

    def ratio(reason: Reason) -> str:
        value, found = numbers.apart(reason.value or 0, limit, 3)[0], reason.ratio
        if found is None or found.low is None or found.high is None:
            return value
        return f"{value} ({numbers.apart(found.low, limit, 3)[0]} to {numbers.apart(found.high, limit, 3)[0]})"

    ratios = listing(f"{ratio(reason)} times {reason.baseline.arm.name}'s" for reason in reasons if reason.baseline)
    against = "too near the limit of {:g} to say" if kind == "time unsettled" else "over the limit of {:g}"
    return f"Its {'peak memory' if kind == 'memory' else 'step time'} is {ratios}, {against.format(limit)}."


def _said(reason: Reason) -> str:
    baseline = reason.baseline.arm.name if reason.baseline else ""
    value, limit = reason.value or 0, reason.limit or 0
    ours, theirs = numbers.apart(value, limit)
    end = reason.baseline.selection.edge if reason.baseline else None
    end_name = "the only one" if end == "only" else f"the {end}"
    joint = numbers.bounds(reason.comparison.joint if reason.comparison else None)
    return {
        "unscored": "There is no validation split, and the test set has not been opened.",
        "untuned": "Nothing was tuned.",
        "unfinished": "Tuning has not finished.",
        "baseline invalid": f"Every trial of {baseline} diverged, so it has no valid setting.",
        "baseline missing": "A baseline has no scores on this rung.",
        "edge": f"{baseline}'s best learning rate is on the grid's edge, {end_name} tried.",
        "own edge": f"Its own best learning rate is on the grid's edge, {end_name} tried.",
        "pairs": f"Only {value:.0f} of {limit:.0f} seeds are paired with {baseline}.",
        "examples missing": f"The interval over test examples against {baseline} cannot be computed from the records.",
        "unmeasured": "Step time or peak memory is not measured.",
        "invalid": "Every trial diverged, so it has no valid setting.",
        "examples": f"The interval over seeds and test examples against {baseline} ({joint}) includes 0.",
        "luck": f"Its lead of {ours} over {baseline} is within the {theirs} that luck in tuning could give.",
        "diverges": f"It diverged on {value:.0f} of the seeds, against {baseline}'s {limit:.0f}.",
        "gap": f"Its lead of {ours} is less than the gap of {theirs} between {baseline}'s two best trials.",
    }[reason.kind]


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
