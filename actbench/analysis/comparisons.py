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

_SHARES = ("accuracy", "auc", "macro_f1")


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
    """None if the test examples are not on record, or are too few to vary."""
    rivals: int = 1
    """The number of candidates in the family of tests that Holm's correction covers."""
    has_examples: bool = False
    """Whether the per-example test scores of every pair are on record."""

    @property
    def seeds(self) -> int:
        """The number of pairs, or the smaller number of seeds of two arms that are not paired."""
        return min(self.test.unpaired or [self.test.pairs])

    @property
    def joint(self) -> Estimate | None:
        """The confidence interval that covers the variation over both seeds and test examples.

        The two half-widths are added in quadrature (Banerjee's rule).
        """
        over_seeds = self.test.estimate
        if self.sample is None or over_seeds is None or over_seeds.half_width is None:
            return None
        half = math.hypot(over_seeds.half_width, self.over_examples(self.test.alpha / 2))
        return Estimate(over_seeds.mean, over_seeds.mean - half, over_seeds.mean + half)

    def over_examples(self, tail: float, at_margin: bool = False) -> float:
        """Return how far the choice of test examples moves the difference, in one direction, with probability `tail`.

        It is 0 where the examples play no part, and infinite where their variance is needed and unknown.

        `at_margin` asks what holds if the true difference is the margin. Arms whose accuracies differ by that much
        disagree on at least that share of all examples, even if a small test split holds none of them. The variance of
        their number is added, so that a few examples on which two arms agree do not make a tie.
        """
        if not self.needs_examples:
            return 0
        if self.sample is None:
            return math.inf
        variance = self.sample.variance
        if at_margin and self.candidate.rules.metric.name in _SHARES:
            variance += self.test.margin / next(iter(self.candidate.scores["test"].values())).n
        return t_quantile(self.sample.blocks - 1, tail) * math.sqrt(variance)

    @property
    def needs_examples(self) -> bool:
        """Whether a claim must also hold over the choice of test examples."""
        return self.split == "test" and "examples" in self.candidate.rules.holds

    @property
    def planned_pairs(self) -> int:
        """The number of pairs that the test will have once all runs have finished."""
        return 0 if self.test.unpaired else len(set(self.candidate.seeds) & set(self.baseline.seeds))


def pair(candidate: Cell, baseline: Cell, split: SplitName) -> Comparison:
    """Compare two cells without correcting for multiple tests: seed by seed, or by Welch's test if they cannot be."""
    rules = candidate.rules
    if can_pair(candidate.seeds, baseline.seeds):
        scores, margin = (candidate.scores[split], baseline.scores[split]), baseline.margin(split, candidate.rows)
        differences, test = paired_scores(rules, rules.metric.name, *scores, candidate.stops, margin)
        return Comparison(candidate, baseline, split, differences, test)
    ours, theirs = (rules.metric.sign * np.array([*cell.values(split).values()]) for cell in (candidate, baseline))
    return Comparison(candidate, baseline, split, {}, welch(ours, theirs, baseline.margin(split), rules.decision.alpha))


def paired_scores(
    rules: Rules,
    metric: str,
    candidate: Mapping[int, Scores],
    baseline: Mapping[int, Scores],
    stops: tuple[int, ...],
    margin: float,
) -> tuple[dict[int, float], Paired]:
    """Return the candidate's improvement on each seed that both arms have, and its t-test at the design's level."""
    decision = rules.decision
    seeds = [s for s in candidate if s in baseline and metric in candidate[s].metrics and metric in baseline[s].metrics]
    # An earlier look may have had another metric. Only its p-values are used, to count it in Holm's correction.
    ours, theirs = (
        rules.metric.sign * np.array([scores[seed].metrics[metric] for seed in seeds])
        for scores in (candidate, baseline)
    )
    resolution = 1 / candidate[seeds[0]].n if seeds and metric == "accuracy" else 0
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
        with_examples(replace(found, test=adjusted[question], rivals=rivals))
        for question, found in zip(questions, comparisons, strict=True)
        if only is None or found.candidate in only
    )


def with_examples(found: Comparison) -> Comparison:
    """Add the noise of the choice of test examples to a comparison, if it needs that and they are on record."""
    if not found.needs_examples:
        return found
    ours, theirs = (
        [blocks for seed in found.differences if (blocks := cell.jackknife(seed)) is not None]
        for cell in (found.candidate, found.baseline)
    )
    if not len(ours) == len(theirs) == len(found.differences):
        return found
    return replace(found, sample=sample_noise(ours, theirs), has_examples=True)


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
