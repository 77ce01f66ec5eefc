"""The main table as data: every activation's score and finding on every task, its mean rank and its cost.

A task is one model in one study, without ablations and on its last rung. A suite, `pool`, a study of several models and
`judge` all get their table here.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from statistics import geometric_mean
from typing import Literal

import numpy as np

from actbench.analysis import ranks
from actbench.analysis.cautions import faults
from actbench.analysis.decisions import Decision, Finding, time_ratio
from actbench.analysis.overall import OverallFinding, among_the_best, overall_finding
from actbench.analysis.ranks import Standing
from actbench.analysis.results import Analysis
from actbench.analysis.scores import Cell, ComparisonGroup, ReportedStage, SplitName
from actbench.errors import InputError
from actbench.records import Arm, Scores, Study

Gap = Literal["absent", "crashed", "unfinished", "diverged", "faulty", "missing"]
"""Why a cell is empty. An activation is `absent` from a task that it does not enter, and `missing` with its study."""


@dataclass(frozen=True)
class TaskScore:
    """One activation on one task. An empty cell has a `gap` and a `reason` in place of a mean."""

    mean: float | None = None
    """The mean score over seeds."""
    sd: float | None = None
    """The standard deviation over seeds, if there are several."""
    seeds: int = 0
    """The number of runs."""
    diverged: int = 0
    """The number of runs that diverged."""
    baseline: bool = False
    """Whether the activation is a baseline on this task."""
    finding: Finding | None = None
    """The finding on this task. None for a baseline, and if another stage or split than is shown decides the task."""
    lost_to: tuple[str, ...] = ()
    """The baselines that a loss is against."""
    holds_overall: bool | None = None
    """Whether a win, a loss or `less stable` also holds after the correction for the tasks and the candidates."""
    is_best: bool = False
    """Whether the mean is the task's best, or cannot be told from that."""
    step_seconds: float | None = None
    """The measured step time."""
    gap: Gap | None = None
    """Why the cell is empty: `absent`, `crashed`, `unfinished`, `diverged`, `faulty` or `missing`."""
    reason: str | None = None
    """The cause of the gap, in words."""


@dataclass(frozen=True)
class OverallRow:
    """One activation's row of the table that has the tasks across the top."""

    activation: str
    """The activation's label."""
    baseline: bool
    """Whether the activation is a baseline in every task that it enters."""
    mean_rank: float | None
    """The mean rank over the tasks, where 1 is best. None if the activation is left out of the ranking."""
    finding: OverallFinding | None
    """The finding over all tasks. None if no task has a finding on the activation, as for a baseline."""
    time_ratio: float | None
    """The measured step time over that of the `reference` baseline, as a geometric mean over the tasks."""
    estimated_time_ratios: Mapping[str, float]
    """The same from the stored forecasts, by the machine of cards that they are for."""
    cells: Mapping[str, TaskScore]
    """The activation's cell for each task."""


@dataclass(frozen=True)
class TaskFacts:
    """What the scores in one task's column are. A task with no study has only its `reason`."""

    metric: str | None = None
    higher_is_better: bool | None = None
    stage: ReportedStage | None = None
    split: SplitName | None = None
    """None if the scores were trained elsewhere, so that only the user knows their split."""
    deciding_stage: ReportedStage | None = None
    deciding_split: SplitName | None = None
    """The stage and the split that decide in the task's own report."""
    device: str | None = None
    """The device on which the steps were timed."""
    backend: str | None = None
    forecast: str | None = None
    """The machine of cards for which the study has estimates."""
    reason: str | None = None
    """Why the task has no study."""


@dataclass(frozen=True)
class Pooled:
    """The activations' results over several tasks, and what a reader must know about those tasks."""

    stage: ReportedStage | Literal["mixed"]
    """The stage whose scores are shown, or `mixed`."""
    split: SplitName | Literal["mixed"]
    """The split whose scores are shown, or `mixed`."""
    alpha: float
    """The significance level."""
    tasks: tuple[str, ...]
    """The names of the tasks."""
    columns: Mapping[str, TaskFacts]
    """For each task, its `metric`, `higher_is_better`, `stage`, `split` and `device`, among others."""
    baselines: tuple[str, ...]
    """The baselines that are ranked."""
    reference: str | None
    """The baseline to which costs are compared: the first of those that enter the most tasks."""
    ranked_tasks: tuple[str, ...]
    """The tasks that the ranks cover, which are all those on which some activation has a score."""
    standings: tuple[Standing, ...]
    """Each activation's mean rank, interquartile mean and chance of beating each baseline, with intervals."""
    left_out: tuple[str, ...]
    """The activations that are not ranked, because they lack a score on one of the ranked tasks."""
    incomplete: tuple[str, ...]
    """The tasks whose study is unfinished."""
    exploratory: tuple[str, ...]
    """The tasks whose findings are exploratory."""
    table: tuple[OverallRow, ...]
    """The activations' rows by rank, and then those that are left out. In JSON each also has its `sentence`."""
    repeated: tuple[str, ...] = ()
    """The tasks that have an earlier task's runs with other scores, as when a study is trained on a second device."""


@dataclass(frozen=True, eq=False)
class _Task:
    """A task that has a study, with the stage and the split that the table shows of it."""

    name: str
    results: Analysis
    group: ComparisonGroup
    split: SplitName
    numbers: Mapping[str, int]
    """The number of each activation's row, by the task's own spelling."""

    @cached_property
    def cells(self) -> dict[int, Cell]:
        return _by_key(self.group, self.numbers)

    @cached_property
    def scored(self) -> dict[int, Cell]:
        """The cells that have all their scores."""
        cells = {} if self.group.is_faulty else self.cells
        return {key: cell for key, cell in cells.items() if len(cell.values(self.split)) == len(cell.seeds)}

    @cached_property
    def decisions(self) -> dict[int, Decision]:
        """The decisions that rest on the scores which are shown."""
        return {
            key: found
            for found in self.results.decisions_of(self.group)
            if found.split == self.split
            and ((key := self.numbers[found.cell.arm.activation]) in self.scored or found.cell.no_valid_setting)
        }

    @cached_property
    def best(self) -> set[Cell]:
        return among_the_best(list(self.scored.values()), self.split, list(self.decisions.values()))

    def can_rank(self, key: int) -> bool:
        return key in self.cells and bool(ranks.ranked_scores(self.results, self.cells[key], self.split))


def of_suite(
    studies: Mapping[str, Study | Analysis | str],
    absent: Mapping[str, Mapping[str, str]] | None = None,
    exploratory: bool = False,
) -> Pooled:
    """Make the table of a suite, however little of it has run. Each task shows the stage and the split that decide it.

    Args:
        studies: Each task's study by name, or the reason why there is none.
        absent: By task, why some activations do not enter it. An activation goes by its name or its spelling.
        exploratory: Whether the tasks were changed after a look at a test set, which makes all findings exploratory.
    """
    columns: dict[str, tuple[Analysis, ComparisonGroup] | str] = {}
    reasons: dict[str, Mapping[str, str]] = {}
    for name, source in studies.items():
        own: dict[str, tuple[Analysis, ComparisonGroup] | str]
        if isinstance(source, str):
            own = {name: source}
        else:
            results = source if isinstance(source, Analysis) else Analysis(source)
            models = _models(results)
            own = {f"{name}: {model}" if len(models) > 1 else name: (results, group) for model, group in models.items()}
        own = own or {name: "its study compares no activations"}
        columns |= own
        reasons |= dict.fromkeys(own, (absent or {}).get(name, {}))
    read = {name: (*found, found[0].split) for name, found in columns.items() if not isinstance(found, str)}
    tasks = {task.name: task for task in _tasks(read)}
    found = _pooled({name: tasks.get(name) or str(column) for name, column in columns.items()}, reasons)
    return replace(found, exploratory=found.tasks) if exploratory else found


def pool(studies: Mapping[str, Analysis], skip_faulty: bool = False) -> Pooled:
    """Make the table of the models of these studies, which need not have been planned together.

    It uses the tuned stage if every task has one, and the test split if every study has been tested.

    Args:
        studies: The studies by name.
        skip_faulty: Whether a task whose runs a fault made wrong is an empty column. Otherwise it is refused.
    """
    found = {
        f"{name}: " * bool(name) + model: (results, group)
        for name, results in studies.items()
        for model, group in _models(results).items()
    }
    for name, (_, group) in found.items():
        if group.is_faulty and not skip_faulty:
            raise InputError(f"{name} cannot be pooled. {' '.join(faults([group]))}")
    if len(found) < 2:
        raise InputError("pooling needs at least two tasks: several study folders, or a study with several models")
    is_tuned = all(group.stage == "tuned" for _, group in found.values())
    split: SplitName = "test" if all(results.split == "test" for results in studies.values()) else "val"
    shown = {name: (own, group if is_tuned else own.stages(group)[0], split) for name, (own, group) in found.items()}
    tasks = _tasks(shown)
    names = _names(tasks)
    keys = [key for key in names if all(key in task.cells for task in tasks)]
    # A user's table is shown even if it leaves nothing to rank.
    is_too_few = len(keys) < 2 and any(results.study for results in studies.values())
    if is_too_few or not any(tasks[0].cells[key].arm.baseline for key in keys):
        twins = {names[key]: None for task in tasks for key, cell in task.cells.items() if names[key] != cell.arm.name}
        renamed = [name for name in twins if any(name.endswith(f" of {task.name}") for task in tasks)]
        raise InputError(
            "pooling needs a baseline and another activation in every task. These are in all: "
            + (", ".join(names[key] for key in keys) or "none")
            + f". These are different functions: {'; '.join(renamed)}" * bool(renamed)
        )
    repeated = tuple(dict.fromkeys(_repeated({task.name: _reported(task, keys) for task in tasks if len(studies) > 1})))
    return replace(_pooled({task.name: task for task in tasks}, {}), repeated=repeated)


def across_models(results: Analysis) -> Pooled | None:
    """Make the table of one study's models. Returns None unless two of them have scores, and share activations."""
    try:
        found = pool({"": results}, skip_faulty=True)
    except InputError:
        return None
    return found if len(found.ranked_tasks) > 1 else None


def _models(results: Analysis) -> dict[str, ComparisonGroup]:
    """Return the last rung of each model that has a baseline, by the model's name."""
    groups = {group.arm.group_key.model_index: group for group in results.written if group.baselines}.values()
    names = Counter(group.arm.model for group in groups)
    return {own.arm.model if results.study and names[own.arm.model] == 1 else own.arm.setting: own for own in groups}


def _tasks(shown: Mapping[str, tuple[Analysis, ComparisonGroup, SplitName]]) -> list[_Task]:
    spellings = _identified([group for _, group, _ in shown.values()])
    return [_Task(name, *shown[name], numbers) for name, numbers in zip(shown, spellings, strict=True)]


def _pooled(columns: Mapping[str, _Task | str], absent: Mapping[str, Mapping[str, str]]) -> Pooled:
    tasks = [task for task in columns.values() if isinstance(task, _Task)]
    names, alpha = _names(tasks), min((task.results.alpha for task in tasks), default=0.05)
    entered = {key: [task.cells[key].arm for task in tasks if key in task.cells] for key in names}
    spellings = {key: {names[key], *(arm.activation for arm in arms)} for key, arms in entered.items()}
    for name in (name for reasons in absent.values() for name in reasons):
        if not any(name in own for own in spellings.values()):
            names[len(names)], entered[len(entered)], spellings[len(spellings)] = name, [], {name}
    baselines = list(dict.fromkeys(task.numbers[own.arm.activation] for task in tasks for own in task.group.baselines))
    reference = max(baselines, key=lambda key: len(entered[key]), default=None)
    candidates = sum(not all(arm.baseline for arm in arms) for arms in entered.values())

    scored = [task for task in tasks if task.scored]
    keys = [key for key in names if scored and all(task.can_rank(key) for task in scored)]
    places = [keys.index(key) for key in baselines if key in keys]
    standings: tuple[Standing, ...] = ()
    if len(keys) > 1:
        first = places[0] if places else None
        samples = [ranks.sample(task.results, [task.cells[key] for key in keys], task.split, first) for task in scored]
        standings = ranks.standings(samples, [names[key] for key in keys], places, alpha)
    mean_ranks = {standing.activation: standing.rank.mean for standing in standings}

    def row(key: int) -> OverallRow:
        cells = {}
        for name, task in columns.items():
            reason = next((why for each, why in absent.get(name, {}).items() if each in spellings[key]), None)
            cells[name] = _task_score(task, key, reason)
        decisions = {task.name: task.decisions[key] for task in tasks if key in task.decisions}
        chances = sum(cell.gap != "absent" and not cell.baseline for cell in cells.values())
        finding, holds = overall_finding(decisions, chances, candidates, alpha)
        cells |= {name: replace(cells[name], holds_overall=own) for name, own in holds.items()}
        is_baseline = bool(entered[key]) and all(arm.baseline for arm in entered[key])
        costs = _costs(tasks, key, reference)
        return OverallRow(names[key], is_baseline, mean_ranks.get(names[key]), finding, *costs, cells)

    stages, splits = {task.group.stage for task in scored}, {task.split for task in scored}
    return Pooled(
        stage="mixed" if len(stages) > 1 else next(iter(stages), "tuned"),
        split="mixed" if len(splits) > 1 else next(iter(splits), "val"),
        alpha=alpha,
        tasks=tuple(columns),
        columns={name: _facts(task) for name, task in columns.items()},
        baselines=tuple(names[keys[place]] for place in places),
        reference=None if reference is None else names[reference],
        ranked_tasks=tuple(task.name for task in scored),
        standings=standings,
        left_out=tuple(name for key, name in names.items() if key not in keys),
        incomplete=tuple(task.name for task in tasks if not task.results.table.is_complete),
        exploratory=tuple(task.name for task in tasks if task.group.changes),
        table=tuple(sorted(map(row, names), key=lambda own: own.mean_rank or np.inf)),
    )


def _facts(task: _Task | str) -> TaskFacts:
    if isinstance(task, str):
        return TaskFacts(reason=task)
    results, study = task.results, task.results.study
    timed, forecast = study.profile.environment if study and study.profile else None, study and study.forecast
    return TaskFacts(
        task.group.metric.name,
        task.group.metric.higher_is_better,
        task.group.stage,
        task.split if study else None,
        results.stages(task.group)[-1].stage,
        results.split if study else None,
        timed.device if timed else None,
        timed.backend if timed else None,
        f"{forecast.devices} × " * (forecast.devices > 1) + forecast.device if forecast else None,
    )


def _task_score(task: _Task | str, key: int, why_absent: str | None) -> TaskScore:
    if isinstance(task, str):
        return TaskScore(gap="absent" if why_absent else "missing", reason=why_absent or task)
    if (cell := task.cells.get(key)) is None:
        unexplained = (
            "it is not among the study's activations" if task.results.study else "the table has no finished run of it"
        )
        return TaskScore(gap="absent", reason=why_absent or unexplained)
    decision = task.decisions.get(key)
    found = TaskScore(baseline=cell.arm.baseline, finding=decision.finding if decision else None)
    if decision and decision.finding == "loses":
        found = replace(found, lost_to=tuple(comparison.baseline.arm.name for comparison in decision.deciding))
    if key not in task.scored:
        gap, reason = _gap(task, cell)
        return replace(found, gap=gap, reason=reason)
    values = list(cell.values(task.split).values())
    return replace(
        found,
        mean=float(np.mean(values)),
        sd=float(np.std(values, ddof=1)) if values[1:] else None,
        seeds=len(values),
        diverged=cell.diverged,
        is_best=cell in task.best,
        step_seconds=cell.cost.step_seconds if cell.cost else None,
    )


def _gap(task: _Task, cell: Cell) -> tuple[Gap, str]:
    """Say why an arm lacks scores. A mean over the seeds that happened to finish might flatter it."""
    if task.group.is_faulty:
        return "faulty", "a fault of an earlier version affects the runs"
    if cell.no_valid_setting:
        return "diverged", "every trial diverged"
    stages = ("swap",) if cell.stage == "swap" else ("tuned",) if cell.trial else ("tune",)
    if any(row.arm is cell.arm and row.stage in stages and row.status == "crashed" for row in task.results.table.rows):
        return "crashed", "a run crashed"
    if len(cell.rows) < len(cell.seeds):
        return "unfinished", "the runs have not all finished"
    return "unfinished", f"the runs have no {'test' if task.split == 'test' else 'validation'} scores"


def _costs(tasks: Sequence[_Task], key: int, reference: int | None) -> tuple[float | None, dict[str, float]]:
    """Return an activation's measured and estimated step times over the reference's."""
    measured, estimated = [], dict[str, list[float]]()
    for task in tasks:
        if reference is None or not {key, reference} <= task.cells.keys():
            continue
        ours, theirs = task.cells[key], task.cells[reference]
        if ratio := time_ratio(ours.cost, theirs.cost):
            measured.append(ratio.mean)
        if (study := task.results.study) and study.forecast and (machine := _facts(task).forecast):
            own, other = (study.forecast.arms.get(cell.plan.cost_key) if cell.plan else None for cell in (ours, theirs))
            if own and other:
                estimated.setdefault(machine, []).append(own.compared_seconds / other.compared_seconds)
    return geometric_mean(measured) if measured else None, {on: geometric_mean(own) for on, own in estimated.items()}


def _identified(groups: Sequence[ComparisonGroup]) -> list[dict[str, int]]:
    """Number the distinct activations of these groups. Returns each group's numbers by its own spellings."""
    members: list[list[tuple[ComparisonGroup, Cell]]] = []
    found: list[dict[str, int]] = []
    for group in groups:
        own: dict[str, int] = {}
        found.append(own)
        for cell in group.cells:
            fitting = [n for n, others in enumerate(members) if all(_is_same(group, cell, *each) for each in others)]
            # A renamed copy of another arm stays in its own row, whatever the order of the two.
            fitting.sort(key=lambda number: members[number][0][1].arm.name != cell.arm.name)
            number = next((number for number in fitting if number not in own.values()), len(members))
            if number == len(members):
                members.append([])
            members[number].append((group, cell))
            own[cell.arm.activation] = number
    return found


def _is_same(group: ComparisonGroup, cell: Cell, other_group: ComparisonGroup, other: Cell) -> bool:
    """Whether two arms have one activation, however it is spelled. One text may compute two functions, or two one."""
    ours, theirs = cell.plan, other.plan
    if ours and theirs and ours.shape and theirs.shape and ours.shape.contradicts(theirs.shape, 1e-3):
        return False
    if ours and theirs and ours.function and theirs.function:
        return ours.function == theirs.function
    if _key(group, cell) != _key(other_group, other):
        return False
    if not (ours and theirs):
        return True
    # A released folder has only the curve, and a digest of the whole model. If another arm shows that the model is
    # the same, a difference in that digest is the activation's.
    if ours.forward and theirs.forward and ours.forward != theirs.forward and ours.forward[0] == theirs.forward[0]:
        models = [{_model(each.plan) for each in side.cells if each.plan} for side in (group, other_group)]
        if ours.width == theirs.width and models[0] & models[1]:
            return False
    return not (ours.shape and theirs.shape and ours.shape.contradicts(theirs.shape))


def _model(arm: Arm) -> tuple[object, ...]:
    return arm.model_key, arm.activation_key, arm.in_shape, arm.out_dim, arm.forward


def _key(group: ComparisonGroup, cell: Cell) -> str:
    """Arms that differ only in which knobs they tune may share an `activation_key`, and then go by their text."""
    is_shared = sum(each.arm.activation_key == cell.arm.activation_key for each in group.cells) > 1
    return cell.arm.activation if is_shared else cell.arm.activation_key


def _by_key(group: ComparisonGroup, numbers: Mapping[str, int]) -> dict[int, Cell]:
    return {numbers[cell.arm.activation]: cell for cell in group.cells}


def _names(tasks: Sequence[_Task]) -> dict[int, str]:
    """Name each activation as its first task does. Where several have one name, that task's is added."""
    first = {key: (cell.arm.name, task.name) for task in reversed(tasks) for key, cell in task.cells.items()}
    counts = Counter(name for name, _ in first.values())
    return {key: name if counts[name] == 1 else f"{name} of {task}" for key, (name, task) in sorted(first.items())}


def _reported(task: _Task, keys: Sequence[int]) -> list[dict[str | None, Scores]]:
    """Collect, for each of these activations, the scores of its runs in both stages by run ID."""
    stages = [_by_key(stage, task.numbers) for stage in task.results.stages(task.group)]
    return [
        {own[key].rows[seed].id: scores for own in stages for seed, scores in own[key].scores[task.split].items()}
        for key in keys
    ]


def _repeated(tasks: Mapping[str, list[dict[str | None, Scores]]]) -> Iterator[str]:
    """Yield the tasks that share runs of every activation with an earlier one, and refuse those that share scores too.

    A copy is recognised by its content, so moving it, publishing it, or adding seeds or arms to it does not hide it.
    """
    for first, second in combinations(tasks, 2):
        arms = zip(tasks[first], tasks[second], strict=True)
        shared = [[one[run] == other[run] for run in one.keys() & other.keys()] for one, other in arms if one and other]
        if not shared:
            continue
        if all(map(any, shared)):
            raise InputError(
                f"{second} is a copy of {first}: they hold the same runs, which would count twice. Pool one of them."
            )
        if all(shared):
            yield second
