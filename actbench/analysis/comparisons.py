"""Paired comparisons of every candidate with every baseline, over seeds, over test examples and under ablations.

All seeds and both arms are scored on the same test examples, so this sampling noise does not average out over seeds.
Leaving the same block of examples out of every run, one block at a time, shows how far the differences of all seeds
move together.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from actbench.analysis.cells import Cell, ComparisonGroup, SplitName
from actbench.analysis.changes import models_of
from actbench.analysis.paired import Estimate, Paired, corrected, nominal_level, paired, t_quantile
from actbench.records import Look, Scores, Study, TestedArm
from actbench.tasks.metrics import Columns, Metric, joined

_FEWEST_BLOCKS, _MOST_BLOCKS = 20, 100
_WORK = 200_000  # Sets the number of blocks for a metric such as AUC: about this many examples are rescored per run.


@dataclass(frozen=True)
class SampleNoise:
    """The variance that the choice of test examples adds to a mean difference, whatever the number of seeds."""

    variance: float
    blocks: int


def leave_out(metric: Metric, columns: Columns, text: bool) -> np.ndarray:
    """Compute one run's metric with each block of examples left out in turn.

    The blocks depend only on the number of examples, so all runs share them.
    """
    entries = columns[metric.reads[0]].shape[-1]
    with np.errstate(all="ignore"):
        if metric.of_means:
            return _from_sums(metric, columns, _passages_of(columns, entries) if text else np.arange(entries))
        blocks = _passages(entries) if text else _random_blocks(entries)
        kept = (blocks != block for block in range(blocks.max() + 1))
        return np.array([metric.compute({name: values[keep] for name, values in columns.items()}) for keep in kept])


def by_passage(columns: Columns) -> Columns:
    """A text's scores with each block of the jackknife joined into one entry, which gives the same `leave_out`."""
    blocks, starts = np.unique(_passages_of(columns, len(columns["count"])), return_index=True)
    return {**joined(columns, starts), "passage": blocks}


def sample_noise(candidate: Sequence[np.ndarray], baseline: Sequence[np.ndarray]) -> SampleNoise | None:
    """Estimate the sampling variance from the `leave_out` results of two arms' runs, paired by seed.

    The estimate is the mean covariance between the differences of two distinct seeds. Noise that a seed does not share
    with the others is already in the spread over seeds, and is not counted twice. Returns None if there are too few
    seeds or blocks, or if a value is not finite.
    """
    if len(candidate) < 2 or len({len(run) for run in (*candidate, *baseline)}) > 1:
        return None
    with np.errstate(all="ignore"):
        moves = np.array(candidate) - np.array(baseline)
    seeds, blocks = moves.shape
    if blocks < 2 or not np.isfinite(moves).all():
        return None
    moves -= moves.mean(axis=1, keepdims=True)
    covariance = (np.square(moves.sum(axis=0)).sum() - np.square(moves).sum()) / (seeds * (seeds - 1))
    return SampleNoise(max(0.0, float(covariance) * (blocks - 1) / blocks), blocks)


def _from_sums(metric: Metric, columns: Columns, blocks: np.ndarray) -> np.ndarray:
    """A fast `leave_out` for a metric that depends only on column means: subtract each block's sum from the total."""
    counts = np.asarray(columns["count"], np.float64) if "count" in columns else np.ones(len(blocks))

    def rest(values: np.ndarray) -> np.ndarray:
        sums = np.bincount(blocks, values)
        return sums.sum() - sums

    sizes = rest(counts)
    return metric.compute(
        {name: (rest(values * counts) / sizes)[:, None] for name, values in columns.items() if name != "count"}
    )


def _passages_of(columns: Columns, entries: int) -> np.ndarray:
    return columns["passage"] if "passage" in columns else _passages(entries)


def _passages(windows: int) -> np.ndarray:
    """Assign n windows of text to about sqrt(n) contiguous blocks, since neighbouring windows are correlated."""
    return np.arange(windows) * min(windows, max(_FEWEST_BLOCKS, math.isqrt(windows))) // windows


def _random_blocks(examples: int) -> np.ndarray:
    count = min(_MOST_BLOCKS, max(_FEWEST_BLOCKS, _WORK // examples))
    return np.random.default_rng(0).permutation(examples) % count


@dataclass(frozen=True, eq=False)
class Comparison:
    """A candidate compared with a baseline on one split.

    A positive difference is an improvement, even for a metric where lower is better.
    """

    candidate: Cell
    baseline: Cell
    split: SplitName
    differences: Mapping[int, float]
    """The candidate's improvement on each seed that both arms have a score for."""
    test: Paired
    sample: SampleNoise | None = None
    rivals: int = 1
    """The number of candidates in the family of tests that Holm's correction covers."""

    @property
    def joint(self) -> Estimate | None:
        """The confidence interval that covers the variation over both seeds and test examples.

        The two half-widths are added in quadrature (Banerjee's rule).
        """
        over_seeds = self.test.estimate
        if self.sample is None or over_seeds is None or over_seeds.half_width is None:
            return None
        half = math.hypot(over_seeds.half_width, self.over_examples)
        return Estimate(over_seeds.mean, over_seeds.mean - half, over_seeds.mean + half)

    @property
    def over_examples(self) -> float:
        """The half-width that the joint interval would keep with any number of seeds."""
        sample = self.sample
        return t_quantile(sample.blocks - 1, self.test.alpha / 2) * math.sqrt(sample.variance) if sample else 0

    @property
    def supported(self) -> bool:
        """Whether the verdict is `better` and, on the test split, the `joint` interval lies above zero too."""
        if self.test.verdict != "better":
            return False
        joint = self.joint
        return self.split == "val" or (joint is not None and joint.low is not None and joint.low > 0)


@dataclass(frozen=True)
class Asked:
    """The recorded look that matches the latest config, and the look as that config spells it."""

    look: Look
    now: Look


@dataclass(frozen=True)
class _Question:
    """Identifies a hypothesis test, so that one repeated in several looks counts once in Holm's correction.

    Other seeds or other training settings give other run IDs, and so count as a new test.
    """

    asked: tuple[str, str] | None
    """The test data's fingerprint and the metric, or None on the validation split."""
    candidate: frozenset[str]
    baseline: frozenset[str]
    """The run IDs of the two arms."""


def stops_of(study: Study, cell: Cell) -> tuple[int, ...]:
    """The counts of seeds at which the cell may stop. The swap stage of a tuned arm has the first count only."""
    counts = study.manifest.seed_counts(cell.arm)
    return counts[:1] if cell.stage == "swap" and cell.arm.trials else counts


def pair(study: Study, candidate: Cell, baseline: Cell, split: SplitName) -> Comparison:
    """Compare two cells seed by seed, without correcting for multiple tests."""
    scores = candidate.scores[split], baseline.scores[split]
    differences, test = _paired(study, study.manifest.metric, *scores, stops_of(study, candidate))
    return Comparison(candidate, baseline, split, differences, test)


def compare_group(
    study: Study, group: ComparisonGroup, split: SplitName, asked: Asked | None
) -> tuple[Comparison, ...]:
    """Compare each of the group's candidates with each baseline, and apply Holm's correction.

    On the test split, the correction also counts the comparisons of the folder's other looks.
    """
    cells = [
        (ours, theirs) for ours, theirs in product(group.candidates, group.baselines) if ours.trial and theirs.trial
    ]
    comparisons = [pair(study, ours, theirs, split) for ours, theirs in cells]
    tested = asked.look if asked and split == "test" else None
    keys = [_question(tested, _run_ids(study, ours), _run_ids(study, theirs)) for ours, theirs in cells]
    family = {key: comparison.test for key, comparison in zip(keys, comparisons, strict=True)}
    if asked and tested and comparisons:
        family = dict(_earlier(study, group, asked) if len(study.looks) > 1 else ()) | family
        comparisons = list(_with_sample_noise(study, tested, comparisons))
    adjusted = dict(zip(family, corrected(list(family.values()), stops_of(study, group.cells[0])), strict=True))
    rivals = len({(key.asked, key.candidate) for key in family})
    return tuple(
        replace(found, test=adjusted[key], rivals=rivals) for key, found in zip(keys, comparisons, strict=True)
    )


def _paired(
    study: Study, metric: str, candidate: Mapping[int, Scores], baseline: Mapping[int, Scores], stops: tuple[int, ...]
) -> tuple[dict[int, float], Paired]:
    decision = study.manifest.settings.decision
    seeds = [s for s in candidate if s in baseline and metric in candidate[s].metrics and metric in baseline[s].metrics]
    # An earlier look may have had another metric. Only its p-values are used, and no direction changes those.
    ours, theirs = (
        study.manifest.metric_definition.sign * np.array([scores[seed].metrics[metric] for seed in seeds])
        for scores in (candidate, baseline)
    )
    resolution = 1 / candidate[seeds[0]].n if seeds and metric == "accuracy" else 0
    margin = decision.margin_at(float(theirs.mean()) if seeds else 0)
    test = paired(ours, theirs, margin, level := nominal_level(stops, len(seeds), decision.alpha), resolution)
    test = replace(test, alpha=decision.alpha, level=level) if len(stops) > 1 else test
    return dict(zip(seeds, (ours - theirs).tolist(), strict=True)), test


def _run_ids(study: Study, cell: Cell) -> frozenset[str]:
    return frozenset(map(cell.trial.run_id, study.manifest.seeds(cell.arm)) if cell.trial else ())


def _question(look: Look | None, candidate: frozenset[str], baseline: frozenset[str]) -> _Question:
    return _Question((look.test_fingerprint, look.metric) if look else None, candidate, baseline)


def _earlier(study: Study, group: ComparisonGroup, asked: Asked) -> Iterator[tuple[_Question, Paired]]:
    """Yield the comparisons that other looks made for this model, or for a model that is no longer in the config."""
    others = models_of(asked.now)
    own = others.pop((group.ablation, group.rung, group.cells[0].arm.model_key))

    def scores(look: Look, arm: TestedArm) -> dict[int, Scores]:
        tests = {seed: study.tests.get((look.test_fingerprint, run)) for seed, run in arm.runs.items()}
        return {seed: test.scores for seed, test in tests.items() if test}

    for look in (look for look in study.looks if look is not asked.look):
        arms = [
            arm
            for model in models_of(look).values()
            if model.continues(own) or not any(map(model.continues, others.values()))
            for arm in model.arms
            if (arm.stage, arm.ablation) == (group.stage, group.ablation) and not arm.reference
        ]
        for ours, theirs in product(arms, arms):
            if theirs.baseline and not ours.baseline and (ours.rung, ours.model_key) == (theirs.rung, theirs.model_key):
                key = _question(look, frozenset(ours.runs.values()), frozenset(theirs.runs.values()))
                stops = tuple(map(len, ours.stops)) or (len(ours.runs),)
                yield key, _paired(study, look.metric, scores(look, ours), scores(look, theirs), stops)[1]


def _with_sample_noise(study: Study, look: Look, comparisons: list[Comparison]) -> Iterator[Comparison]:
    metric, text = study.manifest.metric_definition, study.manifest.data.task == "language"

    def jackknife(cell: Cell) -> dict[int, np.ndarray]:
        found = ((seed, study.test_examples(look.test_fingerprint, cell.runs[seed].id)) for seed in cell.scores["test"])
        return {seed: leave_out(metric, columns, text) for seed, kept in found if (columns := metric.needed(kept))}

    kept: dict[Cell, dict[int, np.ndarray]] = {}
    for comparison in comparisons:
        if comparison.candidate not in kept:
            kept = {cell: runs for cell, runs in kept.items() if cell.arm.baseline}
        kept |= {cell: jackknife(cell) for cell in (comparison.candidate, comparison.baseline) if cell not in kept}
        ours, theirs, seeds = kept[comparison.candidate], kept[comparison.baseline], comparison.differences
        whole = all(seed in ours and seed in theirs for seed in seeds)
        noise = sample_noise([ours[seed] for seed in seeds], [theirs[seed] for seed in seeds]) if whole else None
        yield replace(comparison, sample=noise)


@dataclass(frozen=True)
class Survival:
    """One candidate compared with one baseline twice: without any ablation (`written`), and under one."""

    written: Comparison
    ablated: Comparison

    @property
    def survives(self) -> bool | None:
        """Whether the ablation leaves the verdict unchanged.

        None if the original verdict is inconclusive, or if the ablation still lacks some of its seeds.
        """
        if self.written.test.verdict == "inconclusive" or self.ablated.test.pairs < len(self.ablated.candidate.seeds):
            return None
        return self.ablated.test.verdict == self.written.test.verdict


def place(cell: Cell) -> tuple[int, str | None, str, str]:
    """Return the key that matches an ablated cell with the same cell without the ablation."""
    return cell.arm.model_index, cell.arm.rung, cell.arm.activation, cell.stage


def effects(study: Study, groups: Sequence[ComparisonGroup], split: SplitName) -> Iterator[Comparison]:
    """Compare each ablated arm with the same arm without the ablation, which takes the role of the baseline.

    Holm's correction covers the arms of one comparison group.
    """
    written = {place(cell): cell for group in groups if group.ablation is None for cell in group.cells if cell.trial}
    for group in (group for group in groups if group.ablation is not None):
        cells = [cell for cell in group.cells if cell.trial and place(cell) in written]
        family = [pair(study, cell, written[place(cell)], split) for cell in cells]
        for effect, test in zip(
            family, corrected([effect.test for effect in family], stops_of(study, group.cells[0])), strict=True
        ):
            yield replace(effect, test=test)


def survivals(comparisons: Sequence[Comparison]) -> Iterator[Survival]:
    def key(comparison: Comparison) -> tuple[object, ...]:
        return place(comparison.candidate), place(comparison.baseline), comparison.split

    written = {key(comparison): comparison for comparison in comparisons if comparison.candidate.arm.ablation is None}
    for comparison in comparisons:
        if comparison.candidate.arm.ablation is not None and key(comparison) in written:
            yield Survival(written[key(comparison)], comparison)
