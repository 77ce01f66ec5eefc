"""Decisions and their scope, as sentences."""

from collections.abc import Iterator, Sequence

from actbench.analysis.cells import ComparisonGroup
from actbench.analysis.comparisons import Comparison
from actbench.analysis.decisions import Decision, Reason
from actbench.analysis.paired import MOST_SEEDS
from actbench.analysis.results import Analysis
from actbench.analysis.tuning import edge
from actbench.records import Arm, Cost, Environment
from actbench.report import numbers
from actbench.report.table import listing

SPLITS = {"val": "validation", "test": "test"}
METRIC_NAMES = {"auc": "AUC", "rmse": "RMSE", "psnr": "PSNR", "macro_f1": "macro F1", "bits_per_byte": "bits per byte"}
_LAUNCH_BOUND_SECONDS = 1e-4
"""On an H200, a small MLP's step takes 0.04 ms with any activation."""


def metric_name(metric: str) -> str:
    return METRIC_NAMES.get(metric, metric)


def measure(results: Analysis) -> str:
    """Name the split and metric that decisions use, such as `test accuracy`."""
    return f"{SPLITS[results.split]} {metric_name(results.metric)}"


def model_name(arm: Arm) -> str:
    return arm.model + (f" [{arm.ablation}]" if arm.ablation else "")


def title(results: Analysis) -> str:
    incomplete = "" if results.progress.complete else " (incomplete)"
    return f"Activations on {results.study.manifest.data.source}{incomplete}"


def looks(results: Analysis) -> str:
    if results.study.missing_looks:
        return "The test set has had looks that are missing from the ledger."
    if not (results.study.manifest.data.n_test or results.study.looks):
        return "There is no test split."
    return f"The test set has had {numbers.count(results.study.look_count, 'look')}."


def scope(results: Analysis, group: ComparisonGroup) -> str:
    """State the conditions under which a decision holds: the data, model, steps, seeds, split and hardware."""
    manifest = results.study.manifest
    steps = sorted({cell.arm.steps for cell in group.cells})
    devices = sorted({environment.device for environment in results.environments})
    direction = "" if results.metric_definition.higher_is_better else ", where a fall counts as a positive difference"
    parts = [
        manifest.data.source,
        model_name(group.cells[0].arm),
        numbers.count(steps[0], "step") if len(steps) == 1 else f"{steps[0]:,} to {steps[-1]:,} steps",
        numbers.count(len(manifest.settings.seeds), "seed"),
        f"{SPLITS[results.split]} split" if results.splits else "no split scored yet",
        *([listing(devices)] if devices else []),
    ]
    return (
        f"Scope: {', '.join(parts)}. Verdicts compare the selected settings, with a margin of "
        f"{manifest.settings.decision.margin:g} in {metric_name(results.metric)}{direction}. {looks(results)}"
    )


def headline(decision: Decision) -> str:
    """What follows the candidate's name, such as `earns its place (exploratory)`."""
    if decision.outcome == "undecided":
        return "is undecided"
    if decision.standing == "provisional":
        return f"{'would earn' if decision.outcome == 'earned' else 'does not earn'} its place (provisional)"
    verb = "earns" if decision.outcome == "earned" else "does not earn"
    return f"{verb} its place" + (" (exploratory)" if decision.standing == "exploratory" else "")


def sentence(decision: Decision) -> str:
    return f"{decision.cell.arm.name} {headline(decision)}: {grounds(decision)}."


def grounds(decision: Decision) -> str:
    return "; ".join(_grounds(decision))


def reasons(decision: Decision) -> list[str]:
    """Return the reasons for a decision, with an explanation if it is provisional or exploratory."""
    return [*_grounds(decision), *filter(None, [standing(decision)])]


def standing(decision: Decision) -> str | None:
    if decision.standing == "provisional":
        return "provisional: the validation split also chose the settings, and `actbench test` has not been run on them"
    if decision.standing == "exploratory":
        return f"exploratory: since a look at the test set, {'; '.join(decision.changes)}"
    return None


def decisions_of(results: Analysis, group: ComparisonGroup) -> list[Decision]:
    return [decision for decision in results.decisions if decision.cell in group.cells]


def conclusion(results: Analysis, group: ComparisonGroup) -> list[str]:
    """Return one sentence for each candidate's decision, followed by a paragraph on their scope."""
    decisions = decisions_of(results, group)
    sentences = [sentence(decision) for decision in decisions] or ["There is no candidate to decide on."]
    return [*sentences, footing(results, group)]


def footing(results: Analysis, group: ComparisonGroup) -> str:
    """Return the paragraph under the decisions: their scope, any caveat about the test set, and a search's cost."""
    notes = {note for decision in decisions_of(results, group) if results.splits and (note := standing(decision))}
    return " ".join([scope(results, group), *(f"{note[0].upper()}{note[1:]}." for note in notes), *search(results)])


def search(results: Analysis) -> Iterator[str]:
    """Yield a statement of the search's cost, if the candidates came from a search."""
    if (found := results.study.manifest.settings.searched).candidates:
        yield (
            f"The candidates come from a search that tried {numbers.count(found.candidates, 'candidate')}, out of "
            f"{found.proposed:,} proposed, at a cost of {numbers.count(found.runs, 'training run')}, {found.steps:,} "
            f"steps and {found.seconds / 60:.1f} minutes. It used other seeds, the same validation split, and no test "
            "data."
        )


def settling(comparisons: Sequence[Comparison]) -> str | None:
    """How many seeds would settle these inconclusive comparisons. None if their spread is unknown."""
    if not all(comparison.test.spread for comparison in comparisons):
        return None
    needed = [comparison.test.seeds_needed for comparison in comparisons]
    return f"over {MOST_SEEDS:,}" if None in needed else f"about {max(filter(None, needed))}"


def _grounds(decision: Decision) -> Iterator[str]:
    yield from dict.fromkeys(map(_clause, decision.obstacles))
    yield from _verdicts(decision.comparisons)
    failures = [finding for finding in decision.failures if finding.kind != "verdict"]
    for kind in dict.fromkeys(finding.kind for finding in (*failures, *decision.flags)):
        same = [finding for finding in (*failures, *decision.flags) if finding.kind == kind]
        yield _overrun(same) if kind in ("time", "memory") else listing(map(_clause, same))
    if decision.outcome == "earned":
        yield "it diverges no more often, and its step time and memory are within the limits"


def _verdicts(comparisons: Sequence[Comparison]) -> Iterator[str]:
    phrases = {
        "worse": "worse than",
        "equivalent": "equivalent to",
        "inconclusive": "inconclusive against",
        "better": "better than",
    }
    for verdict, phrase in phrases.items():
        same = [found for found in comparisons if found.test.pairs and found.test.verdict == verdict]
        if same:
            names = listing(f"{found.baseline.arm.name} ({numbers.centre(found.test.estimate)})" for found in same)
            seeds = settling(same) if verdict == "inconclusive" else None
            yield f"it is {phrase} {names}" + (f", which would take {seeds} fresh seeds to settle" if seeds else "")


def _overrun(findings: Sequence[Reason]) -> str:
    limit = findings[0].limit or 0
    ratios = listing(
        f"{numbers.apart(finding.value or 0, limit, 3)[0]} times {finding.baseline.arm.name}'s"
        for finding in findings
        if finding.baseline
    )
    return (
        f"its {'step time' if findings[0].kind == 'time' else 'peak memory'} is {ratios}, over the limit of {limit:g}"
    )


def _clause(finding: Reason) -> str:
    baseline = finding.baseline.arm.name if finding.baseline else ""
    value, limit = finding.value or 0, finding.limit or 0
    ours, theirs = numbers.apart(value, limit)
    end = edge(finding.baseline.selection) if finding.baseline else None
    joint = numbers.bounds(finding.comparison.joint if finding.comparison else None)
    return {
        "unscored": "there is no validation split, and the test set has not been opened",
        "untuned": "nothing was tuned",
        "unfinished": "tuning has not finished",
        "baseline invalid": f"{baseline} has no valid setting",
        "edge": f"{baseline}'s best learning rate is on the grid's edge (the {end} tried)",
        "pairs": f"only {value:.0f} of {limit:.0f} seeds are paired with {baseline}",
        "examples missing": f"the interval over test examples against {baseline} cannot be computed from the records",
        "unmeasured": "step time or peak memory is unmeasured",
        "invalid": "every trial diverged, so it has no valid setting",
        "examples": f"the interval over seeds and test examples against {baseline} ({joint}) includes 0",
        "luck": f"its lead of {ours} over {baseline} is within the {theirs} that luck in tuning could give",
        "diverges": f"it diverged on {value:.0f} of the seeds against {baseline}'s {limit:.0f}",
        "gap": f"note that its lead of {ours} is less than the gap of {theirs} between {baseline}'s two best trials",
    }[finding.kind]


def timing(costs: Sequence[Cost], environment: Environment) -> str:
    """How these arms, which were all stacked alike, were timed."""
    lanes, devices = (costs[0].timed_stack_size, costs[0].timed_devices) if costs else (1, 1)
    where = environment.device if devices == 1 else f"{devices} × {environment.device}"
    what = f"One run alone on {where}"
    if lanes > 1:
        what = f"One run's share of a stack of {lanes} on {where}, as the runs were trained"
    text = f"{what}: the median over interleaved rounds, with its quartiles."
    if environment.backend != "cpu" and any(cost.step_seconds * lanes < _LAUNCH_BOUND_SECONDS for cost in costs):
        text += " A step this short mostly measures kernel launches, and says little about an activation."
    return text
