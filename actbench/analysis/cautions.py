"""The warnings of a report: what a reader should know before relying on its findings."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, product

from actbench.analysis.comparisons import Comparison
from actbench.analysis.curves import late_gain
from actbench.analysis.decisions import time_ratio
from actbench.analysis.paired import ROUNDING
from actbench.analysis.results import Analysis
from actbench.analysis.scores import Cell, ComparisonGroup, Edge, grouped
from actbench.analysis.state import StudyState
from actbench.analysis.tuning import beats
from actbench.records import GroupKey
from actbench.records.study import UNTIMED

ASKED_BEFORE = "This user has asked"
"""How a warning about looks from other folders begins."""
_MOST_NAMED = 6
_LATE_SHARE = 0.1
"""An arm that learns more than this share of its lead over a constant in the last fifth is far from trained."""


def cautions(results: Analysis) -> tuple[str, ...]:
    """Return every warning about these results, each once."""
    found = (
        *faults(results.last_groups),
        *(_incomplete(results.state) if results.state else ()),
        *_of_groups(results),
        *_not_held_out(results.groups),
        *_identical(results.groups),
        *_no_variance(results),
        *_environments(results),
        *results.table.warnings,
    )
    return tuple(dict.fromkeys(found))


def _of_groups(results: Analysis) -> Iterator[str]:
    """Check each comparison group. The same warning on several rungs is given once."""
    found: dict[tuple[GroupKey, str], list[ComparisonGroup]] = {}
    checks = _edges, _recipe_ends, _choices, _improving, _unlearned, _untimed, _unequal_time
    for group, check in product(results.last_groups, checks):
        for text in check(results, group):
            found.setdefault((group.arm.group_key._replace(rung=None), text), []).append(group)
    for (_, text), groups in found.items():
        where = ", ".join([groups[0].arm.setting, *(f"[{group.arm.rung}]" for group in groups[1:])])
        yield f"In {where}, {text}" if len(results.last_groups) > 1 else text[0].upper() + text[1:]


def faults(groups: Iterable[ComparisonGroup]) -> list[str]:
    """Say, for each fault of an earlier release that touched these groups, why they have no finding."""
    faulty = (cell.arm for group in groups for cell in group.cells if cell.arm.fault)
    return [
        f"An earlier version of actbench {fault}. That affects the runs of {_some(arm.label for arm in arms)}, so no "
        "finding, verdict or speed-up is drawn from them or from the arms that they are compared with. `actbench run` "
        "trains them again."
        for fault, arms in grouped(faulty, lambda arm: arm.fault).items()
    ]


def _some(names: Iterable[str]) -> str:
    listed = list(dict.fromkeys(names))
    more = len(listed) - _MOST_NAMED
    return ", ".join(listed[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _incomplete(state: StudyState) -> Iterator[str]:
    study, progress = state.study, state.progress
    pending, crashed = progress.count("pending"), progress.count("crashed")
    if pending or crashed:
        yield (
            f"The study is incomplete, with {pending} pending and {crashed} crashed among its runs. "
            "The figures cover the finished runs only. Run the config again to continue."
        )
    if crashed:
        errors = {run.error.strip().splitlines()[-1] for run in study.runs.values() if run.error and run.error.strip()}
        yield f"Runs crashed with: {_some(sorted(errors)) or 'no message'}"
    if state.is_settling:
        yield (
            "The look at the test set has not finished, and its interim scores are not shown. `actbench test` goes on "
            "with it, as the same look."
        )
    elif progress.untested:
        yield f"The test stage is incomplete, with {progress.untested} of its runs unscored. Run `actbench test` again."
    if study.damaged:
        yield f"These files are damaged, and what they held counts as pending: {_some(study.damaged)}."
    yield from _looks(state)
    if len(study.manifest.settings.seeds) == 1:
        yield "One seed gives no interval, and no verdict but inconclusive."


def _looks(state: StudyState) -> Iterator[str]:
    study, look = state.study, state.shown_look
    if study.missing_looks:
        yield (
            f"Looks are missing from the ledger: looks.jsonl holds {study.look_count - study.missing_looks}, and the "
            f"stored test scores and questions show at least {study.look_count}. Decisions on the test split are "
            "exploratory until the lost lines are restored."
        )
    if study.looks and not state.asked:
        named = state.changes.values() if state.progress.complete else ()
        changes = _some(change for found in named for change in found)
        yield "The test set was last opened for another config, so no test score is shown for this one." + (
            f" Since a look, {changes}." if changes else ""
        )
    for same, question, meaning in (
        (True, "the same question", "Reproducing a study is not a new question, and its scores are not new evidence."),
        (False, "other questions", "The verdicts here are not corrected for those looks."),
    ):
        if others := [other for other in (look.elsewhere if look else ()) if other.same_question == same]:
            folders = _some(other.folder + (f" on {other.time[:10]}" if other.time else "") for other in others)
            yield f"{ASKED_BEFORE} {question} of this test split before, in another folder: {folders}. {meaning}"


def _edges(results: Analysis, group: ComparisonGroup) -> Iterator[str]:
    """Name the arms whose best setting is the last one tried. Where the grid has grown already, it has to move."""
    stuck = [cell for cell in group.cells if cell.selection.edge and cell.selection.is_stuck]
    if stuck and not any(_unlearned(results, group)):
        yield (
            f"no trial beat the constant predictor for {_some(cell.arm.name for cell in stuck)}, so the chosen rate, "
            "on the grid's edge, is arbitrary."
        )
    has_grown = any(score.trial.spare for cell in group.cells for score in cell.selection.ranking)
    for end, wanted in (("lowest", "lower"), ("highest", "higher"), ("only", "lower and higher")):
        if cells := [cell for cell in group.cells if cell.selection.edge == end and cell not in stuck]:
            rate = cells[0].selection.ranking[0].trial.learning_rate
            yield (
                f"the best learning rate is on the grid's edge, the {end} one tried, for "
                f"{_some(cell.arm.name for cell in cells)}"
            ) + (
                f", even though the grid was extended. Centre tune.learning_rates on {rate:.3g}."
                if has_grown
                else f". Add {wanted} rates to tune.learning_rates, or raise tune.extend."
            )
    if names := [cell.arm.name for cell in group.cells if cell.no_valid_setting]:
        yield f"every trial diverged for {_some(names)}, so there is no valid setting."


def _recipe_ends(results: Analysis, group: ComparisonGroup) -> Iterator[str]:
    ends = [
        (key, side, winner.recipe[key], cell)
        for cell in group.cells
        if (winner := cell.selection.winner)
        for key, side in cell.selection.range_ends
    ]
    for (key, side, value), found in grouped(ends, lambda end: end[:3]).items():
        has_grown = any(score.trial.widens == key for score in found[0][3].selection.ranking)
        yield f"the best {key} is the {side} of its range, {value}, for {_some(end[3].arm.name for end in found)}. " + (
            f"A better one may lie beyond it, though the range was widened. Centre it on {value} in tune.recipe."
            if has_grown
            else "A better one may lie beyond it, so consider a wider range in tune.recipe."
        )


def on_edge(edge: Edge) -> str:
    """Say where a best value lies, as the end of a sentence about it."""
    if edge == "unfinished":
        return "next to a setting whose runs did not finish"
    return f"on the grid's edge, the {edge.replace('only', 'only one')} tried"


def _choices(results: Analysis, group: ComparisonGroup) -> Iterator[str]:
    """Say how the settings in a user's table fall short of equal tuning."""
    choices = {cell.arm.name: cell.choice for cell in group.cells if cell.choice}
    if not all(one.is_equal_to(other) for one, other in combinations(choices.values(), 2)):
        spans = {name: "; ".join(map(" ".join, found.spans.items())) for name, found in choices.items()}
        alike = grouped(choices, lambda name: (len(choices[name].tried), spans[name]))
        efforts = (
            f"{_some(own)} tried {count:,} setting{'s' * (count > 1)} ({span})" for (count, span), own in alike.items()
        )
        yield f"tuning was unequal, which favours the arms that tried more: {_some(efforts)}."
    edges = [(name, edge) for name, found in choices.items() for edge in found.edges]
    for (column, edge), own in grouped(edges, lambda each: each[1]).items():
        yield (
            f"the best {column} is {on_edge(edge)}, for {_some(name for name, _ in own)}. A better setting may be "
            "missing, so no finding is drawn against such an arm. Add runs on that side."
        )
    counts = {name: {setting.seeds for setting in found.settings} - {0} for name, found in choices.items()}
    if uneven := [f"{name} ({min(own)} to {max(own)})" for name, own in counts.items() if len(own) > 1]:
        yield (
            f"settings have unequal numbers of seeds for {_some(uneven)}. One with fewer is chosen only if it beats "
            "the other on the same seeds, or else beats its best runs."
        )
    for what, field in (
        ("diverged or logged no number", "diverged"),
        ("did not finish, and ranked nothing", "unfinished"),
    ):
        totals = {name: sum(getattr(setting, field) for setting in found.settings) for name, found in choices.items()}
        if named := [f"{total:,} of {name}" for name, total in totals.items() if total]:
            yield f"among all settings, some runs {what}: {_some(named)}."


def _not_held_out(groups: Sequence[ComparisonGroup]) -> Iterator[str]:
    for choice in (choice for group in groups[:1] if (choice := group.cells[0].choice) and not choice.is_held_out):
        yield (
            f"Settings were chosen on {choice.column}, which is not held out from the score that is judged. Every "
            "score is therefore biased in its arm's favour, most where more settings were tried. The findings allow "
            "for the luck of the seeds in that, and the means and intervals do not. Choose on a validation column."
        )


def _improving(results: Analysis, group: ComparisonGroup) -> Iterator[str]:
    """Name the arms whose late gain could change the findings of a longer study.

    Under a decaying rate every arm gains a little to the end. That matters only if an arm gains more than one that it
    is compared with, or if the gain is a large part of all that it learned.
    """
    metric, margin, constant = results.metric, results.margin(group), results.table.constant.get("val")
    gains = {cell: max(0.0, gain) for cell in group.cells if (gain := late_gain(cell, metric)) is not None}
    means = {cell: metric.sign * score.mean for cell in gains if (score := cell.estimate("val"))}

    def matters(cell: Cell) -> bool:
        learned = means[cell] - metric.sign * constant.metrics[metric.name] if constant else math.inf
        rivals = [other for other in (group.candidates if cell.arm.baseline else group.baselines) if other in means]
        # Twice the last fifth's gain is taken as what a longer run could still add.
        catches_up = (gains[cell] - gains[other] > max(margin, abs(means[other] - means[cell]) / 2) for other in rivals)
        return gains[cell] > margin and (gains[cell] > _LATE_SHARE * learned or any(catches_up))

    if names := [cell.arm.name for cell in means if matters(cell)]:
        yield (
            f"validation was still improving at the end for {_some(names)}: the gain in the last fifth of training "
            "was large enough that more steps may change the findings."
        )


def _unlearned(results: Analysis, group: ComparisonGroup) -> Iterator[str]:
    means = [score.mean for cell in group.cells if (score := results.score(cell))]
    constant = results.constant
    if constant and means and not any(beats(results.metric, mean, constant) for mean in means):
        yield "no arm beat the constant predictor, so the comparison says nothing about activations."


def _untimed(results: Analysis, group: ComparisonGroup) -> Iterator[str]:
    for cause in dict.fromkeys(cell.cost.untimed for cell in group.cells if cell.cost and cell.cost.untimed):
        yield f"step time could not be measured, because {UNTIMED[cause]}. Run `actbench profile` on an idle machine."


def _unequal_time(results: Analysis, group: ComparisonGroup) -> Iterator[str]:
    """Where time is matched, the steps were set from an earlier measurement, which the profile checks."""
    if results.study is None:
        return
    tolerance = results.study.manifest.settings.budget.tolerance
    for cell, first in product(group.cells, group.baselines[:1]):
        ratio, steps = time_ratio(cell.cost, first.cost), cell.arm.steps / first.arm.steps
        if not (cell.plan and cell.plan.timing == "measured") or not (ratio and ratio.low and ratio.high):
            continue
        if steps * ratio.low > 1 + tolerance or steps * ratio.high < 1 - tolerance:
            yield (
                f"a run of {cell.arm.name} takes {steps * ratio.mean:.2f} times {first.arm.name}'s time by the "
                "profile, so the steps no longer match the time. A new folder measures them anew."
            )


def _identical(groups: Sequence[ComparisonGroup]) -> Iterator[str]:
    def same(one: Cell, other: Cell) -> bool:
        if one.trial == other.trial:
            return False
        runs = [(run, other.runs[seed]) for seed, run in one.runs.items() if seed in other.runs]
        digests = [(a.outputs_digest, b.outputs_digest) for a, b in runs if a.status == b.status == "done"]
        return bool(digests) and all(a is not None and a == b for a, b in digests)

    pairs = [
        f"{one.arm.name} and {other.arm.label}"
        for group in groups
        for one, other in combinations(group.cells, 2)
        if same(one, other)
    ]
    if pairs:
        yield f"Two arms gave identical outputs: {_some(pairs)}. Check that the activation reaches the model."


def _no_variance(results: Analysis) -> Iterator[str]:
    names = [
        f"{comparison.candidate.arm.name} against {comparison.baseline.arm.label}"
        for decision in results.decisions
        for comparison in decision.comparisons
        if len(comparison.differences) > 1 and _is_constant(comparison)
    ]
    if names:
        yield f"The difference is the same on every seed, so its interval says little, for {_some(names)}."


def _is_constant(comparison: Comparison) -> bool:
    differences, scores = comparison.differences.values(), comparison.baseline.values(comparison.split).values()
    return max(differences) - min(differences) <= 10 * ROUNDING * max(map(abs, [*scores, *differences]))


def _environments(results: Analysis) -> Iterator[str]:
    devices = sorted({environment.device for environment in results.environments})
    if len(devices) > 1:
        yield f"Runs came from different devices: {_some(devices)}."
    versions: dict[str, set[str]] = {}
    for environment in results.environments:
        for name, version in environment.versions.items():
            versions.setdefault(name, set()).add(version)
    if mixed := [f"{name} {' and '.join(sorted(found))}" for name, found in versions.items() if len(found) > 1]:
        yield f"Runs came from different library versions: {_some(mixed)}."
    profile = results.study.profile if results.study else None
    if profile and devices and profile.environment.device not in devices:
        yield f"Costs were measured on {profile.environment.device}, where no run was trained."
