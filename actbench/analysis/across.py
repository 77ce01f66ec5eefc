"""Activations pooled over the tasks of one study or of several.

A task is one model in one study. Raw metrics of different tasks are never averaged. The intervals come from a
stratified bootstrap (Agarwal et al. 2021): the tasks stay fixed, and each one's seeds are drawn again, alike for all
arms that have the same seeds.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from actbench.analysis.cautions import faults
from actbench.analysis.decisions import Finding
from actbench.analysis.paired import Estimate
from actbench.analysis.results import Analysis
from actbench.analysis.scores import Cell, ComparisonGroup, ReportedStage, SplitName
from actbench.analysis.tuning import beats
from actbench.config import TrainSettings
from actbench.config.defaults import departures
from actbench.errors import InputError
from actbench.records import Arm, Scores, digest

RESAMPLES = 2000
_SEEDING_KEYS = (
    *("steps", "batch_size", "learning_rate", "optimizer", "momentum", "beta1", "beta2", "schedule", "warmup_steps"),
    *("final_rate_fraction", "weight_decay", "decay_all", "clip", "dtype", "precision", "shuffle", "augment"),
    *("eval_every", "select", "select_metric", "checkpoint_seconds"),
)
"""The `train` keys that always seed the bootstrap. Others count only if set, so a new key moves no interval."""


@dataclass(frozen=True)
class Standing:
    """How one activation does over all tasks."""

    activation: str
    rank: Estimate
    """The activation's rank by mean score, averaged over tasks. 1 is best, and tied arms get their mean rank."""
    iqm: Estimate | None
    """The interquartile mean of all runs, scaled so that the constant predictor is 0 and the first baseline is 1."""
    improvement: Mapping[str, Estimate]
    """For each baseline, the chance that a run beats one of the baseline's on a task picked at random."""


@dataclass(frozen=True)
class TaskScore:
    """One activation's scores on one task."""

    mean: float
    sd: float | None
    """The standard deviation over seeds, if there are several."""
    seeds: int
    finding: Finding | None
    """None for a baseline, and if the task is decided in another stage or on another split than is pooled."""


@dataclass(frozen=True)
class OverallRow:
    """One activation's row of the table that has the tasks across the top."""

    activation: str
    mean_rank: float | None
    """None if the activation is left out of the ranking."""
    cells: Mapping[str, TaskScore | None]
    """The scores by task, with None where the activation has none."""


@dataclass(frozen=True)
class Pooled:
    """The activations' standings over several tasks, and what a reader must know about those tasks."""

    stage: ReportedStage
    split: SplitName
    alpha: float
    tasks: tuple[str, ...]
    baselines: tuple[str, ...]
    standings: tuple[Standing, ...]
    left_out: tuple[str, ...]
    """The activations that were left out because some task has no scores for them."""
    incomplete: tuple[str, ...]
    """The tasks whose study is unfinished. They contribute only the seeds that every activation has finished."""
    exploratory: tuple[str, ...] = ()
    """The tasks whose own decisions are exploratory."""
    repeated: tuple[str, ...] = ()
    """The tasks that have an earlier task's runs with other scores, as when a study is trained on a second device."""
    table: tuple[OverallRow, ...] = ()
    """Every activation's scores and findings on each task, by rank and then those that are left out."""


@dataclass(frozen=True)
class _Task:
    scores: Sequence[np.ndarray]
    """Each activation's scores, signed so that higher is better."""
    floor: float | None
    """The constant predictor's score, if the first baseline beats it."""
    draws: Sequence[np.ndarray]
    """Each activation's resampled seed indices, with shape (RESAMPLES + 1, seeds). Row 0 is the original sample."""


def pool(studies: Mapping[str, Analysis], skip_faulty: bool = False) -> Pooled:
    """Rank the activations across the models of these studies, leaving out ablations and all rungs but the last.

    It uses the tuned stage if every task has one, and the test split if every study has been tested.

    Args:
        studies: The studies by name.
        skip_faulty: Whether to leave out a task whose runs a fault made wrong. Otherwise it is refused.
    """
    found = [
        (f"{name}: " * bool(name) + (group.arm.model if results.study else group.arm.setting), results, group)
        for name, results in studies.items()
        for group in {group.arm.group_key.model_index: group for group in results.written}.values()
        if group.baselines and not (skip_faulty and group.is_faulty)
    ]
    for name, _, group in found:
        if group.is_faulty:
            raise InputError(f"{name} cannot be pooled. {' '.join(faults([group]))}")
    if len(found) < 2:
        raise InputError("pooling needs at least two tasks: several study folders, or a study with several models")
    stage: ReportedStage = "tuned" if all(group.stage == "tuned" for *_, group in found) else "swap"
    split: SplitName = "test" if all(results.split == "test" for results in studies.values()) else "val"
    groups = [group if stage == "tuned" else results.stages(group)[0] for _, results, group in found]
    spellings = _identified(groups)
    keyed = [_by_key(group, own) for group, own in zip(groups, spellings, strict=True)]
    names = _names(keyed, [name for name, *_ in found])
    keys = [key for key in keyed[0] if all(key in cells and cells[key].scores[split] for cells in keyed)]
    baselines = [index for cell in groups[0].baselines for index, key in enumerate(keys) if keyed[0][key] is cell]
    # A user's table is shown even if it leaves nothing to rank.
    if not baselines or (len(keys) < 2 and any(results.study for results in studies.values())):
        twins = [
            name
            for cells in keyed
            for key, cell in cells.items()
            if (name := names[key]).startswith(f"{cell.arm.name} of ")
        ]
        raise InputError(
            f"pooling needs a baseline and another activation with {split} scores in every task. These have them: "
            + (", ".join(names[key] for key in keys) or "none")
            + f". These are different functions: {'; '.join(dict.fromkeys(twins))}" * bool(twins)
        )
    tasks = [
        _task(name, results, [cells[key] for key in keys], split, baselines[0])
        for (name, results, _), cells in zip(found, keyed, strict=True)
    ]
    reported = {
        name: _reported([_by_key(stage, own) for stage in results.stages(group)], keys, split)
        for (name, results, group), own in zip(found, spellings, strict=True)
        if len(studies) > 1
    }
    alpha = min(results.alpha for results in studies.values())
    standings = _standings(tasks, [names[key] for key in keys], baselines, alpha) if len(keys) > 1 else ()
    ranks = {standing.activation: standing.rank.mean for standing in standings}
    table = [
        OverallRow(
            name,
            ranks.get(name),
            {
                task: _task_score(results, cells.get(key), split)
                for (task, results, _), cells in zip(found, keyed, strict=True)
            },
        )
        for key, name in sorted(names.items())
    ]
    return Pooled(
        stage,
        split,
        alpha,
        tuple(name for name, *_ in found),
        tuple(names[keys[index]] for index in baselines),
        standings,
        tuple(name for key, name in names.items() if key not in keys),
        tuple(name for name, results, _ in found if not results.table.is_complete),
        tuple(name for name, _, group in found if group.changes),
        tuple(dict.fromkeys(_repeated(reported))),
        tuple(sorted(table, key=lambda row: row.mean_rank or np.inf)),
    )


def across_models(results: Analysis) -> Pooled | None:
    """Pool the models of one study. Returns None unless at least two have scores for the same activations."""
    try:
        return pool({"": results}, skip_faulty=True)
    except InputError:
        return None


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Average along the last axis, without the lowest and the highest quarter."""
    cut = values.shape[-1] // 4
    return np.sort(values, axis=-1)[..., cut : values.shape[-1] - cut].mean(axis=-1)


def _identified(groups: Sequence[ComparisonGroup]) -> list[dict[str, int]]:
    """Number the distinct activations of these groups. Returns each group's numbers by its own spellings."""
    members: list[list[tuple[ComparisonGroup, Cell]]] = []
    found: list[dict[str, int]] = []
    for group in groups:
        own: dict[str, int] = {}
        found.append(own)
        for cell in group.cells:
            fitting = (n for n, others in enumerate(members) if all(_is_same(group, cell, *each) for each in others))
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


def _names(keyed: Sequence[Mapping[int, Cell]], tasks: Sequence[str]) -> dict[int, str]:
    """Name each activation as its first task does. Where several have one name, that task's is added."""
    pairs = reversed(list(zip(keyed, tasks, strict=True)))
    first = {key: (cell.arm.name, task) for cells, task in pairs for key, cell in cells.items()}
    counts = Counter(name for name, _ in first.values())
    return {key: name if counts[name] == 1 else f"{name} of {task}" for key, (name, task) in first.items()}


def _reported(
    stages: Sequence[Mapping[int, Cell]], keys: Sequence[int], split: SplitName
) -> list[dict[str | None, Scores]]:
    """Collect, for each pooled activation, the scores of its runs in both stages by run ID."""
    return [
        {cells[key].rows[seed].id: scores for cells in stages for seed, scores in cells[key].scores[split].items()}
        for key in keys
    ]


def _repeated(tasks: Mapping[str, list[dict[str | None, Scores]]]) -> Iterator[str]:
    """Yield the tasks that share runs of every activation with an earlier one, and refuse those that share scores too.

    A copy is recognised by its content, so moving it, publishing it, or adding seeds or arms to it does not hide it.
    """
    for first, second in combinations(tasks, 2):
        arms = zip(tasks[first], tasks[second], strict=True)
        shared = [[one[run] == other[run] for run in one.keys() & other.keys()] for one, other in arms]
        if all(map(any, shared)):
            raise InputError(
                f"{second} is a copy of {first}: they hold the same runs, which would count twice. Pool one of them."
            )
        if all(shared):
            yield second


def _task_score(results: Analysis, cell: Cell | None, split: SplitName) -> TaskScore | None:
    if cell is None or not (values := list(cell.values(split).values())):
        return None
    finding = next((each.finding for each in results.decisions if each.cell is cell and each.split == split), None)
    return TaskScore(
        float(np.mean(values)), float(np.std(values, ddof=1)) if values[1:] else None, len(values), finding
    )


def _task(name: str, results: Analysis, cells: Sequence[Cell], split: SplitName, reference: int) -> _Task:
    """Collect a task's scores. A study's arms keep the seeds that all have, and those of a user's table their own."""
    metric, values = results.metric, [cell.values(split) for cell in cells]
    shared = tuple(sorted(set.intersection(*map(set, values))))
    if results.study and not shared:
        raise InputError(f"no seed has finished for all activations in {name}")
    seeds = [shared if results.study else tuple(sorted(arm)) for arm in values]
    scores = [np.array([arm[seed] for seed in own]) for arm, own in zip(values, seeds, strict=True)]
    constant, floor = results.table.constant.get(split), None
    if constant and beats(metric, scores[reference].mean(), constant):
        floor = metric.sign * constant.metrics[metric.name]
    draws = {}
    for own in dict.fromkeys(seeds):
        rng = np.random.default_rng(_bootstrap_seed(results, cells[0].arm.model_key, list(own)))
        draws[own] = rng.integers(len(own), size=(RESAMPLES + 1, len(own)), dtype=np.int32)
        draws[own][0] = np.arange(len(own))
    return _Task([metric.sign * own for own in scores], floor, [draws[own] for own in seeds])


def _bootstrap_seed(results: Analysis, model_key: str, seeds: list[int]) -> int:
    """Derive the seed from the task itself, so that the order of arms, models and folders changes nothing."""
    manifest = results.study.manifest if results.study else None
    # A user's table names no data and no recipe. An empty section has the frozen defaults, which never change.
    train = (manifest.settings.train if manifest else TrainSettings.model_validate({})).model_dump(mode="json")
    # A published copy hides the text in a plugin's arguments, so only the plugin's name counts.
    train = {key: value.partition("(")[0] if isinstance(value, str) else value for key, value in train.items()}
    keys = [key for key in (*_SEEDING_KEYS, *departures(train, "train.")) if (key, train[key]) != ("steps", None)]
    data = manifest.data.fingerprint if manifest else ""
    return int(digest([data, model_key, {key: train[key] for key in keys}, seeds]), 16)


def _standings(tasks: Sequence[_Task], names: list[str], baselines: list[int], alpha: float) -> tuple[Standing, ...]:
    def interval(values: np.ndarray) -> Estimate:
        if any(len(scores) < 2 for task in tasks for scores in task.scores):
            return Estimate(float(values[0]))
        return Estimate(float(values[0]), *map(float, np.quantile(values[1:], [alpha / 2, 1 - alpha / 2])))

    means = [_resampled_means(task) for task in tasks]
    standings = []
    for arm, name in enumerate(names):
        ranks = [(mean > mean[arm]).sum(axis=0) + ((mean == mean[arm]).sum(axis=0) + 1) / 2 for mean in means]
        scaled = _scaled(tasks, arm, [mean[baselines[0]] for mean in means])
        improvement = {
            names[baseline]: interval(np.mean([_improvement(task, arm, baseline) for task in tasks], axis=0))
            for baseline in baselines
            if baseline != arm
        }
        iqm = None if scaled is None else interval(interquartile_mean(scaled))
        standings.append(Standing(name, interval(np.mean(ranks, axis=0)), iqm, improvement))
    return tuple(sorted(standings, key=lambda standing: standing.rank.mean))


def _resampled_means(task: _Task) -> np.ndarray:
    """Average each arm in every resample, rounded so that equal sums tie in whichever order they were added."""
    unit = np.abs(np.concatenate(task.scores)).max() or 1
    means = [scores[draws].mean(axis=1) for scores, draws in zip(task.scores, task.draws, strict=True)]
    return (np.array(means) / unit).round(12) * unit


def _scaled(tasks: Sequence[_Task], arm: int, references: Sequence[np.ndarray]) -> np.ndarray | None:
    """Scale an arm's scores in each resample so that the constant predictor is 0 and the first baseline is 1.

    Returns None if the baseline fails to beat the constant predictor in any resample of any task.
    """
    parts = []
    for task, reference in zip(tasks, references, strict=True):
        if task.floor is None or (reference - task.floor).min() <= 1e-9 * abs(task.floor):
            return None
        parts.append((task.scores[arm][task.draws[arm]] - task.floor) / (reference[:, None] - task.floor))
    return np.concatenate(parts, axis=1)


def _improvement(task: _Task, arm: int, baseline: int) -> np.ndarray:
    """Compute the probability that `arm` beats `baseline` (the Mann-Whitney statistic) in every resample.

    Cumulative counts of how often each seed was drawn avoid comparing every pair of runs.
    """
    order = np.argsort(task.scores[baseline])
    drawn = np.pad(_counts(task.draws[baseline])[:, order].cumsum(axis=1), ((0, 0), (1, 0)))
    theirs, ours = task.scores[baseline][order], task.scores[arm]
    below = drawn[:, np.searchsorted(theirs, ours, "left")] + drawn[:, np.searchsorted(theirs, ours, "right")]
    return (_counts(task.draws[arm]) * below).sum(axis=1) / (2 * len(ours) * len(theirs))


def _counts(draws: np.ndarray) -> np.ndarray:
    """Count how often each resample drew each seed."""
    offsets = np.arange(len(draws))[:, None] * draws.shape[1]
    return np.bincount((draws + offsets).ravel(), minlength=draws.size).reshape(draws.shape)
