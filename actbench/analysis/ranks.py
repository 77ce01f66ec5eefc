"""Mean ranks, interquartile means and probabilities of improvement over tasks, which give no finding.

Raw metrics of different tasks are never averaged. The intervals come from a stratified bootstrap (Agarwal et al. 2021):
the tasks stay fixed, and each one's seeds are drawn again, alike for all arms that have the same seeds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from actbench.analysis.paired import Estimate
from actbench.analysis.results import Analysis
from actbench.analysis.scores import Cell, SplitName
from actbench.analysis.tuning import beats
from actbench.config import TrainSettings
from actbench.config.defaults import departures
from actbench.records import digest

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
class Sample:
    """The scores of the ranked activations on one task, and the resamples of their seeds."""

    scores: Sequence[np.ndarray]
    """Each activation's scores, signed so that higher is better."""
    floor: float | None
    """The constant predictor's score, if the first baseline beats it."""
    draws: Sequence[np.ndarray]
    """Each activation's resampled seed indices, with shape (RESAMPLES + 1, seeds). Row 0 is the original sample."""


def ranked_scores(results: Analysis, cell: Cell, split: SplitName) -> dict[int, float]:
    """Return the scores by seed on which an arm is ranked, or none if some are still due.

    An arm whose every trial diverged has no reported runs. Like a diverged run, it has the constant predictor's score.
    """
    if cell.no_valid_setting and (constant := results.table.constant.get(split)):
        return dict.fromkeys(cell.seeds, constant.metrics[results.metric.name])
    values = cell.values(split)
    return values if len(values) == len(cell.seeds) else {}


def sample(results: Analysis, cells: Sequence[Cell], split: SplitName, reference: int | None) -> Sample:
    """Collect a task's scores. Each arm keeps all its seeds, so the ranks are those of the means that a table shows."""
    metric, values = cells[0].rules.metric, [ranked_scores(results, cell, split) for cell in cells]
    seeds = [tuple(sorted(arm)) for arm in values]
    scores = [np.array([arm[seed] for seed in own]) for arm, own in zip(values, seeds, strict=True)]
    constant, floor = results.table.constant.get(split), None
    if constant and reference is not None and beats(metric, scores[reference].mean(), constant):
        floor = metric.sign * constant.metrics[metric.name]
    draws = {}
    for own in dict.fromkeys(seeds):
        rng = np.random.default_rng(_bootstrap_seed(results, cells[0].arm.model_key, list(own)))
        draws[own] = rng.integers(len(own), size=(RESAMPLES + 1, len(own)), dtype=np.int32)
        draws[own][0] = np.arange(len(own))
    return Sample([metric.sign * own for own in scores], floor, [draws[own] for own in seeds])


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


def standings(tasks: Sequence[Sample], names: list[str], baselines: list[int], alpha: float) -> tuple[Standing, ...]:
    """Return each activation's standing, best first. `baselines` has positions in `names`, and may be empty."""

    def interval(values: np.ndarray) -> Estimate:
        if any(len(scores) < 2 for task in tasks for scores in task.scores):
            return Estimate(float(values[0]))
        return Estimate(float(values[0]), *map(float, np.quantile(values[1:], [alpha / 2, 1 - alpha / 2])))

    means = [_resampled_means(task) for task in tasks]
    found = []
    for arm, name in enumerate(names):
        ranks = [(mean > mean[arm]).sum(axis=0) + ((mean == mean[arm]).sum(axis=0) + 1) / 2 for mean in means]
        scaled = _scaled(tasks, arm, [mean[baselines[0]] for mean in means]) if baselines else None
        improvement = {
            names[baseline]: interval(np.mean([_improvement(task, arm, baseline) for task in tasks], axis=0))
            for baseline in baselines
            if baseline != arm
        }
        iqm = None if scaled is None else interval(interquartile_mean(scaled))
        found.append(Standing(name, interval(np.mean(ranks, axis=0)), iqm, improvement))
    return tuple(sorted(found, key=lambda standing: standing.rank.mean))


def interquartile_mean(tasks: Sequence[np.ndarray]) -> np.ndarray:
    """Average the tasks' runs along the last axis, without the lowest and the highest quarter.

    Every task weighs the same. Otherwise an arm would gain from having more seeds on a task that suits it.
    """
    values, seeds = np.concatenate(tasks, axis=-1), np.array([task.shape[-1] for task in tasks])
    order, cut = np.argsort(values, axis=-1), seeds.sum() // 4
    ends = np.repeat(seeds.mean() / seeds, seeds)[order].cumsum(axis=-1)
    weights = np.diff(ends.clip(cut, seeds.sum() - cut), axis=-1, prepend=cut)
    return np.average(np.take_along_axis(values, order, axis=-1), axis=-1, weights=weights)


def _resampled_means(task: Sample) -> np.ndarray:
    """Average each arm in every resample, rounded so that equal sums tie in whichever order they were added."""
    unit = np.abs(np.concatenate(task.scores)).max() or 1
    means = [scores[draws].mean(axis=1) for scores, draws in zip(task.scores, task.draws, strict=True)]
    return (np.array(means) / unit).round(12) * unit


def _scaled(tasks: Sequence[Sample], arm: int, references: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """Scale an arm's scores in each resample so that the constant predictor is 0 and the first baseline is 1.

    Returns None if the baseline fails to beat the constant predictor in any resample of any task.
    """
    parts = []
    for task, reference in zip(tasks, references, strict=True):
        if task.floor is None or (reference - task.floor).min() <= 1e-9 * abs(task.floor):
            return None
        parts.append((task.scores[arm][task.draws[arm]] - task.floor) / (reference[:, None] - task.floor))
    return parts


def _improvement(task: Sample, arm: int, baseline: int) -> np.ndarray:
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
