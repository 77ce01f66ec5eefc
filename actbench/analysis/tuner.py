"""How far the tuning of one comparison group has to go: which rates, and how many seeds. All its arms get the same.

It is replayed from the records each time, and sees validation scores only.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from actbench.analysis.cells import cell_of, group_of
from actbench.analysis.comparisons import Comparison, compare_group
from actbench.analysis.selection import Selection, StageRun, rank
from actbench.analysis.stability import beats
from actbench.analysis.tuning import edge, luck
from actbench.config.settings import LEADING_TRIALS
from actbench.records import Arm, Study, Trial


@dataclass(frozen=True)
class Tuning:
    arms: Sequence[Arm]
    selections: Sequence[Selection]
    """One for each arm."""
    runs: Sequence[StageRun]
    """The tuning runs that it has asked for so far, with the reported runs of winners that were later overtaken."""
    finished: bool


def tune(study: Study, arms: Sequence[Arm], below: Tuning | None = None) -> Tuning:
    """`below` is the tuning of the same model on the rung below."""
    settings = study.manifest.settings
    rates = _rates(arms[0])
    if not rates:
        return Tuning(arms, [Selection()] * len(arms), (), True)
    follows = below if settings.tune.from_rung_below and below and _rates(below.arms[0]) == rates else None
    if any(arm.timing == "pending" for arm in arms) or (follows and not follows.finished):
        return Tuning(arms, [Selection()] * len(arms), (), False)
    low, high, offered = _start(study, arms, rates, follows)
    counts, added = settings.tune.seed_counts, 0
    asked: dict[tuple[int, str, int], StageRun] = {}

    def ranked(index: int, trials: Sequence[Trial], seeds: Sequence[int]) -> Selection:
        for trial, seed in ((trial, seed) for trial in trials for seed in seeds):
            if (index, trial.key, seed) not in asked:
                asked[index, trial.key, seed] = StageRun("tune", arms[index], trial, seed)
        return rank(study, trials, seeds)

    def selected(index: int) -> Selection:
        trials = [trial for trial in offered[index] if rates[low] <= trial.learning_rate <= rates[high]]
        found = ranked(index, trials, settings.tune.seeds)
        for count in counts[1 : added + 1]:
            leading = [score.trial for score in found.ranking[:LEADING_TRIALS]]
            if not (again := ranked(index, leading, settings.tuning_seeds[:count])).ranking:
                return Selection()
            found = replace(again, ranking=again.ranking + found.ranking[LEADING_TRIALS:], screened=found.screened)
        return found

    while True:
        selections = [selected(index) for index in range(len(arms))]
        if not all(selection.ranking for selection in selections):
            # Where the others' scores can still change an arm's trials, it has no winner yet.
            is_fixed = (low, high, len(counts)) == (0, len(rates) - 1, 1)
            return Tuning(arms, selections if is_fixed else [Selection()] * len(arms), [*asked.values()], False)
        down, up = (any(side) for side in zip(*(_wants(study, found) for found in selections), strict=True))
        if (wider := (max(0, low - down), min(len(rates) - 1, high + up))) != (low, high):
            low, high = wider
            continue
        is_blocked = added + 1 < len(counts) and _is_blocked_by_luck(study, arms, selections)
        if not is_blocked:
            return Tuning(arms, selections, [*asked.values()], is_blocked is not None)
        added += 1
        for index, selection in enumerate(selections):
            first = settings.seeds[: study.manifest.seed_counts(arms[index])[0]]
            ranked(index, [selection.winner] if selection.winner else [], first)


def _rates(arm: Arm) -> list[float]:
    return sorted({trial.learning_rate for trial in arm.trials})


def _start(
    study: Study, arms: Sequence[Arm], rates: list[float], below: Tuning | None
) -> tuple[int, int, list[Sequence[Trial]]]:
    """The indices of the lowest and the highest rate to begin with, and the trials that each arm may get.

    After a rung below, those are the rates and recipes that won there for any arm, and one more rate on each side.
    """
    winners = [selection.winner for selection in below.selections if selection.winner] if below else []
    if not (below and winners):
        within = [rates.index(trial.learning_rate) for trial in arms[0].trials if not trial.spare]
        return min(within), max(within), [arm.trials for arm in arms]
    won, recipes = [rates.index(trial.learning_rate) for trial in winners], [trial.recipe for trial in winners]
    is_same = [trial.recipe for trial in below.arms[0].trials] == [trial.recipe for trial in arms[0].trials]
    keeps_all = study.manifest.settings.tune.trials or not is_same  # With `trials`, each rate has a recipe of its own.
    offered: list[Sequence[Trial]] = [
        [trial for trial in arm.trials if keeps_all or trial.recipe in recipes] for arm in arms
    ]
    return max(0, min(won) - 1), min(len(rates) - 1, max(won) + 1), offered


def _wants(study: Study, selection: Selection) -> tuple[bool, bool]:
    """Whether an arm needs a lower rate, and a higher one.

    If it learned nothing at any rate, its best one is arbitrary, and it needs both until the highest diverges.
    """
    if selection.winner is None:
        return True, False
    side, constant = edge(selection), study.manifest.data.constant_val
    highest = max(selection.ranking, key=lambda score: score.trial.learning_rate)
    is_stuck = constant is not None and not beats(
        study.manifest.metric_definition, selection.ranking[0].score, constant
    )
    return side in ("lowest", "only"), side in ("highest", "only") or (is_stuck and not highest.diverged)


def _is_blocked_by_luck(study: Study, arms: Sequence[Arm], selections: Sequence[Selection]) -> bool | None:
    """Whether luck in tuning stands between a candidate and a win. None until the first count of seeds is trained."""
    count = study.manifest.seed_counts(arms[0])[0]
    cells = [cell_of(study, None, arm, "tuned", found, count) for arm, found in zip(arms, selections, strict=True)]
    if any(cell.trial and len(cell.runs) < count for cell in cells):
        return None
    group = group_of(study, cells)
    comparisons = compare_group(study, group, "val", None)
    return any(
        needs_tuning_seeds(study, [found for found in comparisons if found.candidate is cell])
        for cell in group.candidates
    )


def needs_tuning_seeds(study: Study, comparisons: Sequence[Comparison]) -> bool:
    """Whether a candidate leads every baseline by enough for all of `seeds`, but not for the luck in tuning too.

    Its lead on the test split may be smaller, so a standard error is taken off it for the second condition.
    """
    falls_short = False
    for found in comparisons:
        test, most = found.test, study.manifest.seed_counts(found.candidate.arm)[-1]
        with_tuning, without = luck(study, found, most), luck(study, found, most, math.inf)
        if test.difference is None or test.spread is None or with_tuning is None or without is None:
            return False
        if test.difference < max(test.margin, without):
            return False
        falls_short |= test.difference - test.spread / math.sqrt(test.pairs) <= with_tuning and without < with_tuning
    return falls_short
