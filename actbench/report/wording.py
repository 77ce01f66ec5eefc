"""The names and sentences that several parts of a report share, such as the scope of its findings."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath

from actbench.analysis.decisions import Decision
from actbench.analysis.results import Analysis
from actbench.analysis.scores import Cell, ComparisonGroup
from actbench.report import numbers
from actbench.report.table import listing

SPLITS = {"val": "validation", "test": "test"}
_UNCHECKED = (
    "The scores were trained elsewhere, so these could not be checked: that the arms had equal budgets{}, the ledger "
    "of looks at the test set, the uncertainty over test examples, that no run was left out, and peak memory."
)


def measure(results: Analysis) -> str:
    """Name the metric that decides, such as `test accuracy`. Only a ledger of looks vouches for its split."""
    name = numbers.metric_name(results.metric.name)
    return f"{SPLITS[results.split]} {name}" if "looks" in results.holds else name


def is_language(results: Analysis) -> bool:
    return results.study is not None and results.study.manifest.data.task == "language"


def titled(group: ComparisonGroup, subject: str) -> str:
    """Put the group's model before a table's subject. A user's table may name no model."""
    return f"{group.arm.setting}: {subject}" if group.arm.setting else subject[0].upper() + subject[1:]


def seeds(cells: Iterable[Cell]) -> str:
    return numbers.span((len(cell.seeds) for cell in cells), "seed")


def margin(results: Analysis, groups: Iterable[ComparisonGroup]) -> str:
    """State the margin. One that is a share of the baseline's score is also given in the metric's units."""
    decision, name = results.rules.decision, numbers.metric_name(results.metric.name)
    if not isinstance(decision.margin, str):
        return f"{decision.margin:g} in {name}"
    sizes = sorted(size for group in groups for cell in group.baselines if (size := cell.margin(results.split)))
    units = " to ".join(dict.fromkeys(numbers.figure(size, 2) for size in sizes[:1] + sizes[-1:]))
    return f"{decision.margin} of the baseline's {name}" + f" ({units})" * bool(units)


def better(group: ComparisonGroup) -> str:
    """Return the direction in which the group's scores improve."""
    return "higher" if group.metric.higher_is_better else "lower"


def positive(results: Analysis) -> str:
    """Say what a positive improvement is, such as `a lower loss`. The tasks of a user's table may differ in that."""
    first, *others = set(map(better, results.groups))
    return f"a {'superior' if others else first} {numbers.metric_name(results.metric.name)}"


def recipe(point: Mapping[str, object]) -> str:
    """Write the values of some config keys, such as `warmup_steps=40, init=he`."""
    values = {key.removeprefix("train."): value for key, value in point.items()}
    return ", ".join(f"{key}={f'{v:.4g}' if isinstance(v, float) else v}" for key, v in values.items())


def source(results: Analysis) -> str:
    """Name the data as the config does, but without the folders of an absolute path."""
    path = PurePath(results.table.source)
    return path.name if path.is_absolute() else results.table.source


def spellings(results: Analysis) -> list[str]:
    """Say what the name of each named arm stands for, unless the arm is a formula."""
    arms = results.study.manifest.arms if results.study else ()
    return list(dict.fromkeys(f"{arm.name} is {arm.activation}." for arm in arms if arm.given_name and not arm.formula))


def looks(results: Analysis) -> str:
    """Say how often the test set has been opened, or that this and more cannot be known."""
    if (study := results.study) is None:
        is_chosen = any(cell.choice for group in results.groups for cell in group.cells)
        tuning = ", any tuning beyond the table's" if is_chosen else " and equal tuning, how much luck their tuning had"
        return _UNCHECKED.format(tuning)
    if study.missing_looks:
        return "The test set has had looks that are missing from the ledger."
    if not (study.manifest.data.n_test or study.looks):
        return "There is no test split."
    return f"The test set has had {numbers.count(study.look_count, 'look')}."


def scope(results: Analysis, group: ComparisonGroup) -> str:
    """State the conditions under which a finding holds: the data, model, steps, seeds, split and hardware."""
    split = f"{SPLITS[results.split]} split" if results.splits else "no split scored yet"
    stops = any(run.stopped_step for cell in group.cells for run in cell.runs.values())
    length = "up to " * stops + numbers.span((cell.arm.steps for cell in group.cells), "step")
    parts = [
        source(results),
        group.arm.setting,
        length * ("training" in results.holds),
        seeds(group.cells),
        split * ("looks" in results.holds),
        listing(sorted({environment.device for environment in results.environments})),
    ]
    compared = "the selected settings" if "tuning" in results.holds or group.cells[0].choice else "the table's scores"
    verdicts = f"Findings compare {compared}, with a margin of {margin(results, [group])}."
    verdicts += f" {better(group).capitalize()} is better."
    sentences = [] if group.is_faulty or not group.candidates else [verdicts, *_design(results, group)]
    return " ".join([f"Scope: {', '.join(filter(None, parts))}.", *data_split(results), *sentences, looks(results)])


def data_split(results: Analysis) -> list[str]:
    """Say how the data was split, if the study recorded that."""
    return [note] if results.study and (note := results.study.manifest.data.split) else []


def _design(results: Analysis, group: ComparisonGroup) -> Iterator[str]:
    if any(cell.arm.matches_time for cell in group.cells):
        yield f"Each arm took the steps that fit {group.baselines[0].arm.name}'s time."
    if len(group.stops) > 1:
        levels = sorted({cell.level for cell in group.cells}, reverse=True)
        yield (
            f"A candidate may stop at {listing(map(str, group.stops), 'or')} seeds, so intervals are at "
            f"{listing(map(numbers.level, levels), 'or')} to keep {numbers.level(results.alpha)} overall."
        )
    if any(cell.stop and len(cell.seeds) < group.stops[-1] for cell in group.cells):
        yield "An estimate from an early stop is biased away from 0."


def standing(decision: Decision) -> str | None:
    """Explain why a finding is provisional or exploratory, as a clause."""
    if decision.standing == "provisional":
        return "provisional: the validation split also chose the settings, and `actbench test` has not been run on them"
    if decision.standing == "exploratory":
        return f"exploratory: since a look at the test set, {'; '.join(decision.changes)}"
    return None


def scope_paragraph(results: Analysis, group: ComparisonGroup) -> str:
    """Return the paragraph under the findings: their scope, any caveat about the test set, and a search's cost."""
    notes = {note for decision in results.decisions_of(group) if results.splits and (note := standing(decision))}
    return " ".join([scope(results, group), *(f"{note[0].upper()}{note[1:]}." for note in notes), *search(results)])


def search(results: Analysis) -> Iterator[str]:
    """Yield a statement of the search's cost, if the candidates came from a search."""
    if results.study and (found := results.study.manifest.settings.searched).candidates:
        yield (
            f"The candidates come from a search that tried {numbers.count(found.candidates, 'candidate')}, out of "
            f"{found.proposed:,} proposed, at a cost of {numbers.count(found.runs, 'training run')}, {found.steps:,} "
            f"steps and {found.seconds / 60:.1f} minutes. It used other seeds, the same validation split, and no test "
            "data."
        )
