"""Each candidate's finding for a reader in a hurry: the result, then its reasons, then what to do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from actbench.analysis.cautions import faults
from actbench.analysis.cells import ComparisonGroup
from actbench.analysis.comparisons import Comparison
from actbench.analysis.decisions import Decision, Finding, Reason, lacks_examples
from actbench.analysis.paired import Estimate
from actbench.analysis.results import Analysis
from actbench.analysis.tuning import edge
from actbench.report import advice, numbers, wording
from actbench.report.table import listing


@dataclass(frozen=True)
class Statement:
    name: str
    finding: Finding
    headline: str
    """The finding with its standing, such as `loses (provisional)`."""
    result: str
    """A sentence on the comparison that matters most. It is empty if there is none."""
    reasons: Sequence[str]
    next: str | None

    @property
    def opening(self) -> str:
        return f"{self.name}: {self.headline}. {self.result}".rstrip()

    @property
    def paragraph(self) -> str:
        return " ".join([self.opening, *self.reasons])


@dataclass(frozen=True)
class Block:
    """The findings of one model, and the paragraph on their scope."""

    title: str
    statements: Sequence[Statement]
    footing: str
    remarks: Sequence[str] = ()
    """What stands in place of findings that cannot be given."""


def block(results: Analysis, group: ComparisonGroup) -> Block:
    statements = [statement(results, decision) for decision in results.decisions_of(group)]
    return Block(group.setting, statements, wording.footing(results, group), remarks([group], statements))


def remarks(groups: Sequence[ComparisonGroup], statements: Sequence[Statement]) -> list[str]:
    return faults(groups) or ["There is no candidate to decide on."] * (not statements)


def statement(results: Analysis, decision: Decision) -> Statement:
    ordered = sorted((found for found in decision.comparisons if found.test.estimate), key=_weight)
    first, *others = [*(_compared(found, decision.finding) for found in ordered), ""]
    reasons = [*filter(None, others), *_reasons(results, decision)]
    command = advice.next_command(results, decision)
    if command and results.look and advice.is_second_look(results, decision):
        reasons.append("Going on takes a second look at the test set, whose findings are exploratory.")
    return Statement(decision.cell.arm.name, decision.finding, headline(decision), first, reasons, command)


def headline(decision: Decision) -> str:
    is_qualified = decision.standing in ("provisional", "exploratory")
    return decision.finding + f" ({decision.standing})" * is_qualified


def _weight(comparison: Comparison) -> tuple[int, float]:
    """The comparison that sets the finding comes first."""
    order = ("worse", "equivalent", "inconclusive", "better")
    return order.index(comparison.test.verdict), comparison.test.difference or 0


def _compared(comparison: Comparison, finding: Finding) -> str:
    """Only a candidate that loses is said to trail."""
    test, baseline = comparison.test, comparison.baseline.arm.name
    if test.verdict == "better":
        return f"It leads {baseline} by {numbers.with_bounds(test.estimate, '')}."
    if test.verdict == "worse" and finding == "loses" and test.difference and test.low and test.high:
        return f"It trails {baseline} by {numbers.with_bounds(Estimate(-test.difference, -test.high, -test.low), '')}."
    difference = f"Its difference from {baseline} is {numbers.with_bounds(test.estimate)}"
    if test.verdict == "equivalent":
        return f"{difference}, which is equivalent within the margin."
    return f"{difference}, which {'is inconclusive' if test.verdict == 'inconclusive' else 'is not final'}."


def _reasons(results: Analysis, decision: Decision) -> Iterator[str]:
    reasons = [*decision.obstacles, *decision.failures, *decision.flags]
    for kind in dict.fromkeys(reason.kind for reason in reasons if reason.kind != "verdict"):
        same = [reason for reason in reasons if reason.kind == kind]
        yield from [_cost(same)] if kind in ("time", "time unsettled", "memory") else dict.fromkeys(map(_said, same))
    if decision.finding == "too costly" and "memory" not in decision.kinds and not results.is_imported:
        yield "budget.match=time asks whether it is better in the same time."
    yield from _seeds(results, decision)
    if results.is_imported:
        yield from _imported(decision)
    elif decision.outcome == "earned" and decision.standing == "provisional":
        yield "It meets every condition on the validation split, and a win needs the test split."
    elif decision.outcome == "earned":
        limited = (
            "its peak memory is within the limit"
            if decision.cell.arm.timing
            else "its time and memory are within the limits"
        )
        yield f"It diverges no more often, and {limited}."


def _seeds(results: Analysis, decision: Decision) -> Iterator[str]:
    used, most = len(decision.cell.seeds), results.study.manifest.seed_counts(decision.cell.arm)[-1]
    unclear = [found for found in decision.comparisons if found.test.verdict == "inconclusive"]
    if decision.stop == "test split" or lacks_examples(decision):
        yield "The test split is too small to show this lead, whatever the number of seeds."
    elif decision.stop == "out of reach":
        yield f"It stopped at {used} seeds, because all {most} could not make it a win."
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


def _imported(decision: Decision) -> Iterator[str]:
    if names := [found.baseline.arm.name for found in decision.comparisons if found.test.unpaired]:
        yield f"It shares too few seeds with {listing(names)} to be paired, so the test is Welch's."
    if decision.finding == "wins" and decision.cell.cost is None:
        yield "Its step time is not in the table, and was not checked."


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
    end = edge(reason.baseline.selection) if reason.baseline else None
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
