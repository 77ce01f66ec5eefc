"""What the main table claims beyond each task's own findings: which arms are best, and how a candidate does overall.

Both put further questions to the checks of `analysis.checks`, so they allow for seeds, test examples, luck in tuning
and a sequential design just as a finding does.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal

from actbench.analysis.checks import diverges_more, objection, outcome
from actbench.analysis.comparisons import Comparison, pair, with_examples
from actbench.analysis.decisions import Decision, Finding
from actbench.analysis.luck import Claim, on_scores
from actbench.analysis.paired import corrected
from actbench.analysis.scores import Cell, SplitName

OverallFinding = Finding | Literal["mixed", "wins on some", "loses on some", "less stable on some"]
CORRECTED: tuple[Finding, ...] = ("wins", "loses", "less stable")
"""The findings that one task suffices for, so that every further task is a further chance of a false one."""
_ON_SOME: dict[Finding, OverallFinding] = {
    "wins": "wins on some",
    "loses": "loses on some",
    "less stable": "less stable on some",
}
_ADVERSE = {"loses", "less stable", "too costly"}


def overall_finding(
    decisions: Mapping[str, Decision], tasks: int, candidates: int, alpha: float
) -> tuple[OverallFinding | None, dict[str, bool]]:
    """Sum up one candidate's findings.

    It wins if wins on more than half of its tasks hold after the correction, and no task has a finding against it. With
    fewer it wins on some. It loses, or is less stable, in the same way. It is mixed if a finding holds and another task
    has the opposite. It ties, or is no better, only if every task says so, which needs no correction for their number.

    Args:
        decisions: The candidate's decision on each task that has one.
        tasks: The number of tasks in which it is a candidate, with those that have no decision yet.
        candidates: The number of candidates in the table.
        alpha: The chance, at most, that any candidate has a false win that holds, and likewise a false loss.

    Returns:
        The overall finding, and for each task whose finding is one of `CORRECTED`, whether it holds.
    """
    holds: dict[str, bool] = {}
    for finding in CORRECTED:
        own = {task: found for task, found in decisions.items() if found.finding == finding}
        holds |= _step_up(own, tasks, candidates, alpha)
    found = {decision.finding for decision in decisions.values()}
    held = Counter(decisions[task].finding for task in holds if holds[task])
    if held and "wins" in found and found & _ADVERSE:
        return "mixed", holds
    if held:
        first = max(CORRECTED, key=held.__getitem__)
        return first if 2 * held[first] > tasks else _ON_SOME[first], holds
    if len(decisions) == tasks and found in ({"ties"}, {"too costly"}):
        return found.pop(), holds
    if decisions and len(decisions) == tasks and all(own.on_scores not in (None, "wins") for own in decisions.values()):
        return "no better", holds
    return "unsettled" if decisions else None, holds


def _step_up(decisions: Mapping[str, Decision], tasks: int, candidates: int, alpha: float) -> dict[str, bool]:
    """Say which of these equal findings hold under Hochberg's (1988) correction for the number of tasks.

    If k of n tasks show the finding at the level alpha / (n - k + 1), it holds on those. Holm's method would need
    alpha / n even if all tasks agreed, and a sequential design, which stops at the first finding, seldom has that much
    evidence to spare. Hochberg's is valid for tasks that are independent or positively dependent, such as models that
    share a test set.
    """
    left = dict(decisions)
    while left:
        level = alpha / (tasks - len(left) + 1)
        kept = {task: found for task, found in left.items() if _holds(found, level, candidates)}
        if len(kept) == len(left):
            break
        left = kept
    return {task: task in left for task in decisions}


def _holds(decision: Decision, alpha: float, candidates: int) -> bool:
    """Whether a finding passes its checks again when each of the table's candidates has an equal share of `alpha`."""
    is_win = decision.finding == "wins"
    again = [_at_level(found, alpha * min(1, found.rivals / candidates), is_win) for found in decision.comparisons]
    if decision.finding == "less stable":
        return decision.cell.no_valid_setting or any(map(diverges_more, again))
    return on_scores(map(outcome, again)) == decision.finding


def _at_level(found: Comparison, alpha: float, is_win: bool) -> Comparison:
    """Test a comparison again at another level, with Bonferroni's correction within its task in place of Holm's.

    Holm's passes the share of a candidate with a finding on to the others, so that one could spend all of alpha in each
    task. A win has one chance for each candidate, since it needs every baseline, and a loss one for each comparison.
    """
    rules = found.candidate.rules
    rules = replace(rules, decision=rules.decision.model_copy(update={"alpha": min(alpha, rules.decision.alpha)}))
    again = pair(replace(found.candidate, rules=rules), replace(found.baseline, rules=rules), found.split)
    test = corrected([again.test] * (found.rivals if is_win else found.test.family), found.candidate.stops)[0]
    return replace(found, candidate=again.candidate, baseline=again.baseline, test=test)


def among_the_best(cells: Sequence[Cell], split: SplitName, decisions: Sequence[Decision]) -> set[Cell]:
    """Return one task's best arm, and those whose means follow it, up to the first that it is shown to beat.

    The best is compared with each other arm as a candidate is with a baseline, with Holm's correction over the seeds'
    tests. The check for luck in tuning is not corrected, since with a few seeds it would then keep nearly every arm.
    An arm that lost, that a winner beat, or that is less stable is left out too, unless it is the best.
    """
    if not cells:
        return set()
    best, *others = sorted(cells, key=lambda cell: -cell.rules.metric.sign * fmean(cell.values(split).values()))
    leads = [with_examples(pair(best, cell, split)) for cell in others]
    tests = corrected([lead.test for lead in leads], best.stops)
    objections = (objection(replace(lead, test=test), Claim.AHEAD) for lead, test in zip(leads, tests, strict=True))
    # The scores count as they are, whatever a wider grid or a seed that was left out might have given.
    told = (n for n, own in enumerate(objections) if not own or own.kind in ("edge", "own edge", "missing seeds"))
    beaten = {found.cell.arm for found in decisions if found.finding in ("loses", "less stable")}
    beaten |= {each.baseline.arm for found in decisions if found.finding == "wins" for each in found.comparisons}
    return {best, *(cell for cell in others[: next(told, None)] if cell.arm not in beaten)}
