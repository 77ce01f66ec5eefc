"""Paired comparisons of every candidate with every baseline, with Holm's correction for multiple tests."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from actbench.analysis.cells import Cell, ComparisonGroup, SplitName
from actbench.analysis.changes import models_of
from actbench.analysis.examples import SampleNoise, leave_out, sample_noise
from actbench.analysis.paired import Estimate, Paired, corrected, paired, t_quantile
from actbench.analysis.selection import current_look
from actbench.records import Look, Scores, Study, TestedArm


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
        over_examples = t_quantile(self.sample.blocks - 1, self.test.alpha / 2) * math.sqrt(self.sample.variance)
        half = math.hypot(over_seeds.half_width, over_examples)
        return Estimate(over_seeds.mean, over_seeds.mean - half, over_seeds.mean + half)

    @property
    def supported(self) -> bool:
        """Whether the verdict is `better` and, on the test split, the `joint` interval lies above zero too."""
        if self.test.verdict != "better":
            return False
        joint = self.joint
        return self.split == "val" or (joint is not None and joint.low is not None and joint.low > 0)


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


def pair(study: Study, candidate: Cell, baseline: Cell, split: SplitName) -> Comparison:
    """Compare two cells seed by seed, without correcting for multiple tests."""
    differences, test = _paired(study, study.manifest.metric, candidate.scores[split], baseline.scores[split])
    return Comparison(candidate, baseline, split, differences, test)


def compare_group(study: Study, group: ComparisonGroup, split: SplitName, look: Look | None) -> tuple[Comparison, ...]:
    """Compare each of the group's candidates with each baseline, and apply Holm's correction.

    On the test split, the correction also counts the comparisons of the folder's other looks.
    """
    cells = [
        (ours, theirs) for ours, theirs in product(group.candidates, group.baselines) if ours.trial and theirs.trial
    ]
    comparisons = [pair(study, ours, theirs, split) for ours, theirs in cells]
    tested = look if split == "test" else None
    keys = [_question(tested, _run_ids(study, ours), _run_ids(study, theirs)) for ours, theirs in cells]
    family = {key: comparison.test for key, comparison in zip(keys, comparisons, strict=True)}
    if tested and comparisons:
        family = dict(_earlier(study, group, tested) if len(study.looks) > 1 else ()) | family
        comparisons = list(_with_sample_noise(study, tested, comparisons))
    adjusted = dict(zip(family, corrected(list(family.values())), strict=True))
    rivals = len({(key.asked, key.candidate) for key in family})
    return tuple(
        replace(found, test=adjusted[key], rivals=rivals) for key, found in zip(keys, comparisons, strict=True)
    )


def _paired(
    study: Study, metric: str, candidate: Mapping[int, Scores], baseline: Mapping[int, Scores]
) -> tuple[dict[int, float], Paired]:
    decision = study.manifest.settings.decision
    seeds = [s for s in candidate if s in baseline and metric in candidate[s].metrics and metric in baseline[s].metrics]
    # An earlier look may have had another metric. Only its p-values are used, and no direction changes those.
    ours, theirs = (
        study.manifest.metric_definition.sign * np.array([scores[seed].metrics[metric] for seed in seeds])
        for scores in (candidate, baseline)
    )
    resolution = 1 / candidate[seeds[0]].n if seeds and metric == "accuracy" else 0
    test = paired(ours, theirs, decision.margin, decision.alpha, resolution)
    return dict(zip(seeds, (ours - theirs).tolist(), strict=True)), test


def _run_ids(study: Study, cell: Cell) -> frozenset[str]:
    return frozenset(map(cell.trial.run_id, study.manifest.settings.seeds) if cell.trial else ())


def _question(look: Look | None, candidate: frozenset[str], baseline: frozenset[str]) -> _Question:
    return _Question((look.test_fingerprint, look.metric) if look else None, candidate, baseline)


def _earlier(study: Study, group: ComparisonGroup, current: Look) -> Iterator[tuple[_Question, Paired]]:
    """Yield the comparisons that other looks made for this model, or for a model that is no longer in the config."""
    now = current_look(study)
    assert now is not None
    others = models_of(now)
    own = others.pop((group.ablation, group.cells[0].arm.model_key))

    def scores(look: Look, arm: TestedArm) -> dict[int, Scores]:
        tests = {seed: study.tests.get((look.test_fingerprint, run)) for seed, run in arm.runs.items()}
        return {seed: test.scores for seed, test in tests.items() if test}

    for look in (look for look in study.looks if look is not current):
        arms = [
            arm
            for model in models_of(look).values()
            if model.continues(own) or not any(map(model.continues, others.values()))
            for arm in model.arms
            if (arm.stage, arm.ablation) == (group.stage, group.ablation) and not arm.reference
        ]
        for ours, theirs in product(arms, arms):
            if theirs.baseline and not ours.baseline and ours.model_key == theirs.model_key:
                key = _question(look, frozenset(ours.runs.values()), frozenset(theirs.runs.values()))
                yield key, _paired(study, look.metric, scores(look, ours), scores(look, theirs))[1]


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
