"""The sentences of one finding: its scores against each baseline, its cost, and why it says no more than it does.

A difference is always worded as "higher" or "lower" in the metric itself. An interval that leaves out 0 looks like a
result, so wherever it is none, its sentence ends with the reason.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from statistics import fmean

from actbench.analysis.cautions import on_edge
from actbench.analysis.checks import objection, outcome
from actbench.analysis.comparisons import Comparison
from actbench.analysis.decisions import CostRatio, Decision, Reason, side_of_limit
from actbench.analysis.luck import CLAIMS, Claim, seeds_needed
from actbench.analysis.paired import MOST_SEEDS, Estimate
from actbench.analysis.results import Analysis
from actbench.analysis.scores import Cell, Edge, grouped
from actbench.report import numbers, wording
from actbench.report.table import listing

_SHARPEST_FIRST = ("worse", "equivalent", "no better", "inconclusive", "better")
_MOST_NAMED = 3
_EDGES = {"edge", "own edge"}
_CHANCES = {"examples": "the choice of test examples", "luck": "luck in tuning", "missing seeds": "the missing seeds"}
_NO_EXAMPLES = "the scores of single test examples are missing from the records"


def sentences(results: Analysis, decision: Decision) -> tuple[str, list[str]]:
    """Return the sentences that open a finding, and those that follow. The opening is empty if nothing is scored."""
    ordered = sorted((found for found in decision.comparisons if found.test.estimate), key=_weight)
    opening = [_first(results, decision, found) for found in ordered[:1]]
    divergence, costs = list(_divergence(decision)), list(_costs(decision, ordered[0].baseline if ordered else None))
    # A finding that does not rest on the scores opens with its cause too.
    if decision.finding == "less stable":
        opening, divergence = [*divergence[:1], *opening], divergence[1:]
    elif decision.finding == "too costly" or decision.faster_than:
        opening, costs = [*opening, *costs[:1]], costs[1:]
    elif decision.finding == "no better":
        opening.append(_no_lead(ordered[0]))
    others = list(_others(decision, ordered[1:]))
    obstacles = _obstacles(decision, " ".join([*opening, *others]))
    following = [*others, *_outdone(results, decision), *divergence, *costs, *obstacles, *_remarks(results, decision)]
    return " ".join(opening), following


def _weight(comparison: Comparison) -> tuple[int, float]:
    """Order comparisons so that the one that sets the finding comes first."""
    return _SHARPEST_FIRST.index(outcome(comparison)), comparison.test.difference or 0


# Scores


def means(comparison: Comparison) -> tuple[float, float] | tuple[None, None]:
    """Return the candidate's and the baseline's mean score on the seeds that were compared."""
    if comparison.test.difference is None:
        return None, None
    ours, theirs = (cell.values(comparison.split) for cell in (comparison.candidate, comparison.baseline))
    seeds = comparison.differences
    return fmean(ours[seed] for seed in seeds or ours), fmean(theirs[seed] for seed in seeds or theirs)


def _worded(comparison: Comparison) -> tuple[str, str, str]:
    """Return both scores, and the candidate's difference from the baseline in words."""
    test, (ours, theirs) = comparison.test, means(comparison)
    sign, lead = comparison.candidate.rules.metric.sign, test.difference or 0
    ends = sorted(sign * end for end in (test.low, test.high) if end is not None)
    change = Estimate(sign * lead, *ends)
    return *numbers.scores(ours or 0, (theirs if lead else ours) or 0, change), numbers.shift(change, theirs or 0)


def _first(results: Analysis, decision: Decision, comparison: Comparison) -> str:
    (ours, theirs, change), name = _worded(comparison), comparison.baseline.arm.name
    ending = _ending(decision, comparison)
    return f"Its {wording.measure(results)} is {ours} against {name}'s {theirs}: {change}{ending}."


def _others(decision: Decision, comparisons: Sequence[Comparison]) -> Iterator[str]:
    """Word the comparisons with the other baselines. Those that end alike share a sentence."""
    for ending, alike in grouped(comparisons, lambda found: _ending(decision, found)).items():
        parts: list[str] = []
        for found in alike:
            _, theirs, change = _worded(found)
            parts.append(f"{found.baseline.arm.name}'s {theirs}{'' if parts else ' it is'} {change}")
        *firsts, last = parts
        clauses = ", against ".join(firsts) + ", and against " * bool(firsts) + last
        yield f"Against {clauses}{ending.replace('explain that', 'explain each') if firsts else ending}."


def _ending(decision: Decision, comparison: Comparison) -> str:
    """End a comparison's sentence with what it shows, or with why it shows less than its interval suggests."""
    test, shown = comparison.test, outcome(comparison)
    margin, leaves_out_zero = _margin(comparison), (test.low or 0) > 0 or (test.high or 0) < 0
    if not decision.has_all_scores:
        return ", but the study has not finished" * leaves_out_zero
    if shown == "equivalent":
        return f", which is within {margin}"
    if decision.finding in ("wins", "loses"):
        return ""
    if shown == "better":
        return f", but {_short_of_a_win(decision)}" * (decision.finding in ("unsettled", "no better"))
    hidden = _short_of_a_tie(comparison)
    claim = Claim.AHEAD if (test.difference or 0) > 0 else Claim.BEHIND
    found = objection(comparison, claim) if leaves_out_zero else None
    if found is None or found.kind == "seeds":
        return f", but {hidden}" if hidden and decision.finding == "unsettled" else ""
    if found.kind == "margin":
        if shown == "no better":
            return ", but that is under the margin" + f", and {hidden}" * bool(hidden)
        return f", but that is under {margin}, and {hidden or 'the interval reaches past it'}"
    if found.kind in _EDGES:
        return f", but {_on_edge([claim.unlucky(comparison)], comparison.candidate)}"
    if found.kind == "correction":
        return f", but after the correction for {test.family} comparisons, chance could explain that"
    if comparison.needs_examples and not comparison.has_examples:
        return f", but {_NO_EXAMPLES}"
    return f", but {_CHANCES[found.kind]} could explain that"


def stopped_by(comparison: Comparison) -> str | None:
    """Name the check that keeps a comparison from the result that its interval over seeds suggests, if one does."""
    shown, checks = outcome(comparison), []
    for claims in takewhile(lambda claims: claims != CLAIMS.get(shown), CLAIMS.values()):
        kinds = [found.kind for claim in claims if (found := objection(comparison, claim))]
        checks += kinds[:1] * ("seeds" not in kinds)
    # A difference under the margin suggests a tie, so what stopped that says more.
    checks.sort(key="margin".__eq__)
    return None if not checks or (checks == ["margin"] and shown != "inconclusive") else checks[0]


def _short_of_a_tie(comparison: Comparison) -> str | None:
    """Say why an interval that lies within the margin shows no tie. Return None if it does not lie within."""
    failed = [(claim, found.kind) for claim in CLAIMS["equivalent"] if (found := objection(comparison, claim))]
    if not failed or any(kind == "seeds" for _, kind in failed):
        return None
    (claim, kind), larger = failed[0], "a difference as large as the margin"
    if kind in _EDGES:
        return _on_edge([claim.unlucky(comparison)], comparison.candidate)
    if kind == "correction":
        return f"the correction for {comparison.test.family} comparisons leaves room for {larger}"
    return f"{_CHANCES[kind]} could hide {larger}"


def _margin(comparison: Comparison) -> str:
    written, size = comparison.candidate.rules.decision.margin, comparison.test.margin
    if not isinstance(written, str):
        return f"the margin of {written:g}"
    return f"the margin of {numbers.apart(size, abs(comparison.test.difference or 0))[0]} ({written})"


def _short_of_a_win(decision: Decision) -> str:
    """Say why a lead that has passed every check against one baseline is no win."""
    if names := [found.baseline.arm.name for found in decision.comparisons if outcome(found) != "better"]:
        return f"a win needs a lead over {listing(names)} too"
    if reasons := [reason for reason in decision.obstacles if reason.kind != "time unsettled"]:
        return _clause(reasons[0], decision)
    return "its step time is too near the limit" if decision.obstacles else "a win needs the test split"


def _no_lead(comparison: Comparison) -> str:
    name = comparison.baseline.arm.name
    return f"Any lead over {name} is under {_margin(comparison)}. It may be as good as {name}, or worse."


def _outdone(results: Analysis, decision: Decision) -> Iterator[str]:
    """Name the arms whose mean score is better than a winner's: its own model's, and the best of other models."""
    cell, sign = decision.cell, decision.cell.rules.metric.sign
    if decision.finding != "wins" or (own := results.score(cell)) is None:
        return
    peers = [
        (other, score.mean)
        for group in results.last_groups
        if (group.arm.rung, group.arm.ablation) == (cell.arm.rung, cell.arm.ablation) and not group.is_faulty
        for other in group.cells
        if (score := results.score(other)) and sign * (score.mean - own.mean) > 1e-9 * abs(own.mean)
    ]
    peers.sort(key=lambda peer: -sign * peer[1])
    beside = [(other.arm.name, mean) for other, mean in peers if other.arm.group_key == cell.arm.group_key]
    elsewhere = [
        (other.arm.model if other.arm.reference else other.arm.label, mean)
        for other, mean in peers[:1]
        # The models of a user's table may have other data.
        if other.arm.group_key != cell.arm.group_key and "training" in results.holds
    ]
    named = [f"{name} at {numbers.scores(mean, own.mean)[0]}" for name, mean in [*elsewhere, *beside[:_MOST_NAMED]]]
    if named:
        more = [f"{len(beside) - _MOST_NAMED} more"] * (len(beside) > _MOST_NAMED)
        who = "Another arm" if len(named) == 1 else "Other arms"
        yield f"{who} did better still, by the mean alone: {listing([*named, *more])}."


# Divergence and cost


def _divergence(decision: Decision) -> Iterator[str]:
    """Count the diverged runs of the candidate and of the baselines, if there are any."""
    cell = decision.cell
    if cell.no_valid_setting:
        yield "It diverged in every trial of tuning, so it has no valid setting."
    baselines = [found.baseline for found in decision.comparisons if found.test.estimate]
    if not baselines or not any(arm.diverged for arm in (cell, *baselines)):
        return
    kinds = {reason.kind for reason in (*decision.failures, *decision.flags)}
    theirs = listing(f"{arm.arm.name} on {arm.diverged} of {len(arm.rows)}" for arm in baselines)
    cause = "the missing seeds" if any(cell.arm.name in arm.lacks_seeds_of for arm in baselines) else "chance"
    ending = f", a gap that {cause} could explain" * ("diverges more" in kinds)
    if "diverges" in kinds:
        ending = ", a gap too large for chance"
    yield f"It diverged on {cell.diverged} of {numbers.count(len(cell.rows), 'seed')}, against {theirs}{ending}."
    if "training" in cell.rules.holds:
        yield "The scores count each diverged run as a constant predictor."


def _costs(decision: Decision, first: Cell | None) -> Iterator[str]:
    """Give the cost against the baseline that the finding opens with, or against those that a limit binds most."""
    cell, limits = decision.cell, decision.cell.rules.decision
    most_time, most_memory = None if cell.arm.matches_time else limits.max_time_ratio, limits.max_memory_ratio
    known = [cost for cost in decision.costs if cost.time or cost.memory]

    def time_side(cost: CostRatio) -> str | None:
        return side_of_limit(cost.time, most_time) if cost.time and most_time else None

    def memory_side(cost: CostRatio) -> str | None:
        return side_of_limit(Estimate(cost.memory), most_memory) if cost.memory and most_memory else None

    slowest = sorted(known, key=lambda cost: (time_side(cost) != "over", -(cost.time.mean if cost.time else 0)))
    largest = sorted(known, key=lambda cost: -(cost.memory or 0))
    binding = [*[c for c in slowest if time_side(c)][:1], *[c for c in largest if memory_side(c)][:1]]
    breaches = [cost for cost in binding if {time_side(cost), memory_side(cost)} - {None, "within"}]
    breaches.sort(key=lambda cost: "over" not in (time_side(cost), memory_side(cost)))
    usual = [cost for cost in known if first and cost.baseline.arm is first.arm] or known
    for cost in dict.fromkeys([*decision.faster_than[:1], *breaches] or (binding or usual)[:1]):
        name, parts = cost.baseline.arm.name, []
        sides = time_side(cost), memory_side(cost)
        ends = [_limit(side, limit) for side, limit in zip(sides, (most_time, most_memory), strict=True)]
        if ends[0] and ends[0] == ends[1]:
            ends = ["", f", both{ends[1][1:]}"]
        if cost.time:
            whose = f" as {name}'s" * (cost not in decision.faster_than)
            parts.append(f"{_ratio(cost.time, most_time)} times as long{whose}{ends[0]}")
        if cost.memory:
            whose = "the" if parts else f"{name}'s"
            ratio = _ratio(Estimate(cost.memory), most_memory)
            parts.append(f"{ratio} times {whose} memory{ends[1]}")
        start = f"It is as good as {name} and faster: a" if cost in decision.faster_than else "A"
        yield f"{start} step takes {', and '.join(parts)}."


def _ratio(ratio: Estimate, limit: float | None) -> str:
    """Format a ratio so that no end of its interval rounds to the limit, or to 1 if there is no limit."""
    mean = numbers.apart(ratio.mean, limit, 3)[0] if limit else numbers.figure(ratio.mean)
    if not ratio.half_width:
        return mean
    low, high = (numbers.apart(end or 0, limit or 1, 3)[0] for end in (ratio.low, ratio.high))
    return f"{mean} ({low} to {high})"


def _limit(side: str | None, limit: float | None) -> str:
    if side is None:
        return ""
    return f", too near the limit of {limit:g} to say" if side == "unsettled" else f", {side} the limit of {limit:g}"


# What is missing, and why there are no more seeds


def _on_edge(cells: Sequence[Cell], candidate: Cell) -> str:
    """Say which setting of these arms is the last one tried. They must share their `_edge`."""
    key, side = _edge(cells[0])
    names = listing(cell.arm.name for cell in cells)
    what = f"its own best {key}" if list(cells) == [candidate] else f"the best {key} of {names}"
    return f"{what} is {on_edge(side)}"


def _edge(cell: Cell) -> tuple[str, Edge]:
    if cell.choice:
        return cell.choice.edges[0]
    key, side = ("learning rate", cell.selection.edge) if cell.selection.edge else cell.selection.range_ends[0]
    return key.removeprefix("train."), side


def _obstacles(decision: Decision, said: str) -> Iterator[str]:
    """State the evidence that is missing, unless `said` has it. A doubt about the step time is given with the cost."""
    reasons = [*decision.obstacles, *(flag for flag in decision.flags if flag.kind == "own edge")]
    # A cost that is not measured stands in the way of a win only.
    left_out = {"time unsettled", *["unmeasured"] * (decision.on_scores != "wins")}
    reasons = [reason for reason in reasons if reason.kind not in left_out and _clause(reason, decision) not in said]
    cells = [reason.baseline for reason in reasons if reason.kind in _EDGES and reason.baseline]
    clauses = [_clause(reason, decision) for reason in reasons if reason.kind not in _EDGES]
    clauses += [_on_edge(alike, decision.cell) for alike in grouped(cells, _edge).values()]
    yield from (f"{clause[0].upper()}{clause[1:]}." for clause in dict.fromkeys(clauses))


def _clause(reason: Reason, decision: Decision) -> str:
    if reason.kind in _EDGES and reason.baseline:
        return _on_edge([reason.baseline], decision.cell)
    name = reason.baseline.arm.name if reason.baseline else ""
    return {
        "unscored": "there is no validation split, and the test set has not been opened",
        "untuned": "nothing was tuned, so the arms are compared at one learning rate",
        "unfinished": "tuning has not finished",
        "baseline invalid": f"every trial of {name} diverged, so that baseline has no valid setting",
        "baseline missing": "a baseline has no scores on this rung",
        "pairs": f"only {reason.value or 0:.0f} of {reason.limit or 0:.0f} seeds are paired with {name}",
        "examples missing": _NO_EXAMPLES,
        "unmeasured": "step time or peak memory is not measured, and has a limit",
    }[reason.kind]


def _remarks(results: Analysis, decision: Decision) -> Iterator[str]:
    cell, holds = decision.cell, decision.cell.rules.holds
    for gap in (flag for flag in decision.flags if flag.kind == "gap" and decision.on_scores == "wins"):
        name, size = gap.baseline.arm.name if gap.baseline else "", numbers.apart(gap.limit or 0, gap.value or 0)[0]
        yield f"Its lead is less than the gap of {size} between {name}'s two best trials, so a finer grid may close it."
    if ours := cell.choice:
        others = [(found.baseline.arm.name, found.baseline.choice or ours) for found in decision.comparisons]
        if unequal := [
            f"{name}'s {len(theirs.tried):,}" + " over other ranges" * (len(theirs.tried) == len(ours.tried))
            for name, theirs in others
            if not ours.is_equal_to(theirs)
        ]:
            tried = numbers.count(len(ours.tried), "setting")
            yield f"Tuning was unequal: it tried {tried}, against {listing(unequal)}."
    if names := [found.baseline.arm.name for found in decision.comparisons if found.test.unpaired]:
        yield f"It shares too few seeds with {listing(names)} to be paired, so the test is Welch's."
    if cell.rules.decision.max_time_ratio and "costs" not in holds and not any(cost.time for cost in decision.costs):
        yield "Its step time is not in the table, so the limit was not checked."
    used, baselines = len(cell.seeds), next(group.baselines for group in results.last_groups if cell in group.cells)
    if decision.finding == "unsettled" and decision.has_all_scores and not decision.on_scores:
        yield from _unsettled(results, decision)
    if cell.stop and any(len(other.seeds) > used for other in baselines):
        yield f"All scores here are of its {used} seeds, and the baselines went on to more."


def _unsettled(results: Analysis, decision: Decision) -> Iterator[str]:
    """Say why the study gave the candidate no more seeds, and whether more would settle it."""
    used, most, comparisons = len(decision.cell.seeds), decision.cell.stops[-1], decision.comparisons
    if not comparisons or "examples missing" in decision.kinds:
        return
    if any(found.test.low is None for found in comparisons):
        yield "One seed gives no interval."
    elif decision.lacks_examples or decision.stop == "test split":
        yield "The test split is too small to settle it, whatever the number of seeds."
    elif used < most and decision.split == "val":
        yield f"It has {used} of its {most} seeds. The look at the test set adds more as they are needed."
    elif used < most and decision.stop:
        look = results.state.shown_look if results.state else None
        cause = "by an earlier version's rule" if look and not look.until_found else "since more would not settle it"
        yield f"It stopped after {used} of {most} seeds, {cause}."
    else:
        has_cap = used == most and ("looks" in results.holds or len(decision.cell.stops) > 1)
        start = f"It reached the cap of {used} seeds" if has_cap else f"It has {used} seeds"
        if decision.kinds & {*_EDGES, "missing seeds"}:
            yield f"{start}."
        elif needed := seeds_needed(comparisons, MOST_SEEDS):
            yield f"{start}, and about {needed} fresh ones would settle it."
        elif "examples" in decision.kinds:
            yield f"{start}, and the test split is probably too small for more to settle it."
        else:
            yield f"{start}, and more seeds alone are unlikely to settle it."
