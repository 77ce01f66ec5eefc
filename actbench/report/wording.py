"""The names that a report uses, and the scope of its decisions as sentences."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath

from actbench.analysis.cells import Cell, ComparisonGroup
from actbench.analysis.comparisons import Comparison, stops_of
from actbench.analysis.decisions import Decision
from actbench.analysis.paired import MOST_SEEDS
from actbench.analysis.results import Analysis
from actbench.records import Arm, Cost, Environment
from actbench.report import numbers
from actbench.report.table import listing

SPLITS = {"val": "validation", "test": "test"}
METRIC_NAMES = {"auc": "AUC", "rmse": "RMSE", "psnr": "PSNR", "macro_f1": "macro F1", "bits_per_byte": "bits per byte"}
UNCHECKED = (
    "The scores were trained elsewhere, so these could not be checked: that the arms had equal budgets and equal "
    "tuning, how much luck their tuning had, the ledger of looks at the test set, the uncertainty over test examples, "
    "that no run was left out, and peak memory."
)
_LAUNCH_BOUND_SECONDS = 1e-4
"""On an H200, a small MLP's step takes 0.04 ms with any activation."""


def metric_name(metric: str) -> str:
    return METRIC_NAMES.get(metric, metric)


def measure(results: Analysis) -> str:
    """Name the split and metric that decisions use, such as `test accuracy`."""
    if results.is_imported:
        return results.metric
    return f"{SPLITS[results.split]} {metric_name(results.metric)}"


def names(arm: Arm) -> dict[str, str | None]:
    """The fields by which a row names its arm."""
    named = {"name": arm.name} if arm.name != arm.activation else {}
    return {"model": arm.model, "activation": arm.activation, **named, "ablation": arm.ablation, "rung": arm.rung}


def titled(group: ComparisonGroup, subject: str) -> str:
    """An imported table may name no model."""
    return f"{group.setting}: {subject}" if group.setting else subject[0].upper() + subject[1:]


def seeds(cells: Iterable[Cell]) -> str:
    """Such as `10 seeds`, or `5 to 20 seeds` where arms stopped at different counts."""
    counts = sorted({len(cell.seeds) for cell in cells})
    return f"{counts[0]:,} to " * (len(counts) > 1) + numbers.count(counts[-1], "seed")


def margin(results: Analysis) -> str:
    value = results.study.manifest.settings.decision.margin
    if isinstance(value, str):
        return f"{value} of the baseline's {metric_name(results.metric)}"
    return f"{value:g} in {metric_name(results.metric)}"


def recipe(point: Mapping[str, object]) -> str:
    """Such as `warmup_steps=40, init=he`."""
    values = {key.removeprefix("train."): value for key, value in point.items()}
    return ", ".join(f"{key}={f'{v:.4g}' if isinstance(v, float) else v}" for key, v in values.items())


def source(results: Analysis) -> str:
    """The data as the config names it, but for the folders of an absolute path."""
    path = PurePath(written := results.study.manifest.data.source)
    return path.name if path.is_absolute() else written


def title(results: Analysis) -> str:
    incomplete = "" if results.progress.complete else " (incomplete)"
    return f"Activations on {source(results)}{incomplete}"


def looks(results: Analysis) -> str:
    if results.is_imported:
        return UNCHECKED
    if results.study.missing_looks:
        return "The test set has had looks that are missing from the ledger."
    if not (results.study.manifest.data.n_test or results.study.looks):
        return "There is no test split."
    return f"The test set has had {numbers.count(results.study.look_count, 'look')}."


def scope(results: Analysis, group: ComparisonGroup) -> str:
    """State the conditions under which a decision holds: the data, model, steps, seeds, split and hardware."""
    steps = sorted({cell.arm.steps for cell in group.cells})
    devices = sorted({environment.device for environment in results.environments})
    direction = "" if results.metric_definition.higher_is_better else ", where a fall counts as a positive difference"
    parts = [
        source(results),
        group.setting,
        numbers.count(steps[0], "step") if len(steps) == 1 else f"{steps[0]:,} to {steps[-1]:,} steps",
        seeds(group.cells),
        f"{SPLITS[results.split]} split" if results.splits else "no split scored yet",
        *([listing(devices)] if devices else []),
    ]
    compared = "the table's scores" if results.is_imported else "the selected settings"
    parts = [*filter(None, parts[:2]), seeds(group.cells)] if results.is_imported else parts
    return " ".join(
        [
            f"Scope: {', '.join(parts)}. Verdicts compare {compared}, with a margin of {margin(results)}{direction}.",
            *_design(results, group),
            looks(results),
        ]
    )


def _design(results: Analysis, group: ComparisonGroup) -> Iterator[str]:
    if any(cell.arm.timing for cell in group.cells):
        yield f"Each arm took the steps that fit {group.baselines[0].arm.name}'s time, so step time has no limit."
    if len(stops := stops_of(results.study, group.cells[0])) > 1:
        levels = sorted({results.level(cell) for cell in group.cells}, reverse=True)
        yield (
            f"A candidate may stop at {listing(map(str, stops), 'or')} seeds, so intervals are at "
            f"{listing(map(numbers.level, levels), 'or')} to keep {numbers.level(results.alpha)} overall."
        )
    if any(found.stop and len(found.cell.seeds) < stops[-1] for found in results.decisions_of(group)):
        yield "An estimate from an early stop is biased away from 0."


def standing(decision: Decision) -> str | None:
    if decision.standing == "provisional":
        return "provisional: the validation split also chose the settings, and `actbench test` has not been run on them"
    if decision.standing == "exploratory":
        return f"exploratory: since a look at the test set, {'; '.join(decision.changes)}"
    return None


def footing(results: Analysis, group: ComparisonGroup) -> str:
    """Return the paragraph under the decisions: their scope, any caveat about the test set, and a search's cost."""
    notes = {note for decision in results.decisions_of(group) if results.splits and (note := standing(decision))}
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
