"""Paired comparisons of every candidate with every baseline, over seeds, over test examples and under ablations."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from actbench.analysis.jackknife import SampleNoise, sample_noise
from actbench.analysis.paired import Estimate, Paired, can_pair, corrected, nominal_level, paired, t_quantile, welch
from actbench.analysis.scores import Cell, ComparisonGroup, Question, Rules, SplitName
from actbench.records import Scores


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
        """Whether the verdict is `better` and, where test examples are on record, `joint` lies above zero too."""
        if self.test.verdict != "better":
            return False
        joint = self.joint
        return not self.needs_examples or (joint is not None and joint.low is not None and joint.low > 0)

    @property
    def needs_examples(self) -> bool:
        """Whether a lead must also hold over the choice of test examples."""
        return self.split == "test" and "examples" in self.candidate.rules.holds

    @property
    def planned_pairs(self) -> int:
        """The number of pairs that the test will have once all runs have finished."""
        return 0 if self.test.unpaired else len(set(self.candidate.seeds) & set(self.baseline.seeds))


def pair(candidate: Cell, baseline: Cell, split: SplitName) -> Comparison:
    """Compare two cells without correcting for multiple tests: seed by seed, or by Welch's test if they cannot be."""
    rules = candidate.rules
    if can_pair(candidate.seeds, baseline.seeds):
        scores = candidate.scores[split], baseline.scores[split]
        differences, test = paired_scores(rules, rules.metric.name, *scores, candidate.stops)
        return Comparison(candidate, baseline, split, differences, test)
    ours, theirs = (rules.metric.sign * np.array([*cell.values(split).values()]) for cell in (candidate, baseline))
    test = welch(ours, theirs, rules.decision.margin_at(float(theirs.mean())), rules.decision.alpha)
    return Comparison(candidate, baseline, split, {}, test)


def paired_scores(
    rules: Rules, metric: str, candidate: Mapping[int, Scores], baseline: Mapping[int, Scores], stops: tuple[int, ...]
) -> tuple[dict[int, float], Paired]:
    """Return the candidate's improvement on each seed that both arms have, and its t-test at the design's level."""
    decision = rules.decision
    seeds = [s for s in candidate if s in baseline and metric in candidate[s].metrics and metric in baseline[s].metrics]
    # An earlier look may have had another metric. Only its p-values are used, and no direction changes those.
    ours, theirs = (
        rules.metric.sign * np.array([scores[seed].metrics[metric] for seed in seeds])
        for scores in (candidate, baseline)
    )
    resolution = 1 / candidate[seeds[0]].n if seeds and metric == "accuracy" else 0
    margin = decision.margin_at(float(theirs.mean()) if seeds else 0)
    test = paired(ours, theirs, margin, level := nominal_level(stops, len(seeds), decision.alpha), resolution)
    test = replace(test, alpha=decision.alpha, level=level) if len(stops) > 1 else test
    return dict(zip(seeds, (ours - theirs).tolist(), strict=True)), test


def compare_group(
    group: ComparisonGroup, split: SplitName, only: Container[Cell] | None = None
) -> tuple[Comparison, ...]:
    """Compare each of the group's candidates with each baseline, and apply Holm's correction.

    On the test split, the correction also counts the comparisons of the folder's other looks. `only` selects the
    candidates whose comparisons are returned, and leaves the correction as it is.
    """
    if split == "val" and "validation" not in group.cells[0].rules.holds:
        return ()
    cells = [(ours, theirs) for ours, theirs in product(group.candidates, group.baselines) if ours.key and theirs.key]
    comparisons = [pair(ours, theirs, split) for ours, theirs in cells]
    questions: list[Question] = [(None, ours.key, theirs.key) for ours, theirs in cells]
    family = dict(group.earlier) if split == "test" else {}
    family |= {question: found.test for question, found in zip(questions, comparisons, strict=True)}
    adjusted = dict(zip(family, corrected(list(family.values()), group.stops), strict=True))
    rivals = len({question[:2] for question in family})
    return tuple(
        replace(found, test=adjusted[question], rivals=rivals, sample=_sample_noise(found))
        for question, found in zip(questions, comparisons, strict=True)
        if only is None or found.candidate in only
    )


def _sample_noise(found: Comparison) -> SampleNoise | None:
    if not found.needs_examples:
        return None
    ours, theirs = (
        [blocks for seed in found.differences if (blocks := cell.jackknife(seed)) is not None]
        for cell in (found.candidate, found.baseline)
    )
    return sample_noise(ours, theirs) if len(ours) == len(theirs) == len(found.differences) else None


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
        if self.written.test.verdict == "inconclusive" or self.ablated.test.pairs < self.ablated.planned_pairs:
            return None
        return self.ablated.test.verdict == self.written.test.verdict


def twin_key(cell: Cell) -> tuple[int, str | None, str, str]:
    """Return the key that matches an ablated cell with the same cell without the ablation."""
    return cell.arm.group_key.model_index, cell.arm.rung, cell.arm.activation, cell.stage


def effects(groups: Sequence[ComparisonGroup], split: SplitName) -> Iterator[Comparison]:
    """Compare each ablated arm with the same arm without the ablation, which takes the role of the baseline.

    Holm's correction covers the arms of one comparison group.
    """
    written = {
        twin_key(cell): cell for group in groups for cell in group.cells if cell.key and cell.arm.ablation is None
    }
    for group in (group for group in groups if group.arm.ablation is not None):
        cells = [cell for cell in group.cells if cell.key and twin_key(cell) in written]
        family = [pair(cell, written[twin_key(cell)], split) for cell in cells]
        for effect, test in zip(family, corrected([effect.test for effect in family], group.stops), strict=True):
            yield replace(effect, test=test)


def survivals(comparisons: Sequence[Comparison]) -> Iterator[Survival]:
    """Match each comparison under an ablation with the same comparison without it."""

    def key(comparison: Comparison) -> tuple[object, ...]:
        return twin_key(comparison.candidate), twin_key(comparison.baseline), comparison.split

    written = {key(comparison): comparison for comparison in comparisons if comparison.candidate.arm.ablation is None}
    for comparison in comparisons:
        if comparison.candidate.arm.ablation is not None and key(comparison) in written:
            yield Survival(written[key(comparison)], comparison)
