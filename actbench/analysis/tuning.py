"""Tuning: how far each comparison group's trials and seeds must go, which trials win, and what the recipe changes.

The state of tuning is replayed from the records each time, and depends on validation scores only.

Once the first reported seeds are trained, tuning asks whether its luck could change a finding at the cap of seeds, for
a lead within two standard errors of the one on validation. If so, each arm's three best trials get twice the tuning
seeds. Under `tune.revision = 1`, ties go to the smallest rate, ranges do not widen, and seeds are added only for a win.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from pydantic import JsonValue

from actbench.analysis.cells import Reader, StageRun, finished
from actbench.analysis.comparisons import Comparison, compare_group, pair
from actbench.analysis.edges import Window, comparable, is_perfect, rates_of
from actbench.analysis.luck import needs_tuning_seeds
from actbench.analysis.paired import nominal_level, t_quantile
from actbench.analysis.scores import Cell, ComparisonGroup, Selection, TrialScore, grouped
from actbench.config.settings import LEADING_TRIALS
from actbench.records import Arm, Manifest, RunRecord, Scores, Study, Trial
from actbench.tasks.metrics import Metric


def rank(study: Study, trials: Sequence[Trial], seeds: Sequence[int], window: Window) -> Selection:
    """Rank the trials by fewest diverged seeds, then best mean validation score, then lowest validation loss.

    A trial inside the window goes before an outermost one if both are perfect, or if both have the same loss too.
    """
    manifest, scores = study.manifest, []
    metric, sign, revision = manifest.metric, manifest.metric_definition.sign, manifest.settings.tune.revision
    for trial in trials:
        records = [record for seed in seeds if (record := finished(study, trial.run_id(seed)))]
        found = [record.val.metrics for record in records if record.val]
        if len(found) < len(seeds):
            return Selection()
        diverged = sum(record.status == "diverged" for record in records)
        score, loss = (math.fsum(each.get(name, 0) for each in found) / len(found) for name in (metric, "loss"))
        scores.append(TrialScore(trial, diverged, score, loss))

    def order(found: TrialScore) -> tuple[object, ...]:
        trial, ties = found.trial, []
        if revision > 1:
            is_outermost = window.is_outermost(trial)
            ties = [is_outermost and is_perfect(manifest, found.score), comparable(found.loss, revision), is_outermost]
        score = -sign * comparable(found.score, revision)
        return found.diverged, score, *ties, trial.learning_rate, sorted(trial.knobs.items())

    scores.sort(key=order)
    winner = scores[0].trial if scores and scores[0].diverged < len(seeds) else None
    constant = manifest.data.constant_val
    is_stuck = bool(scores and constant and not beats(manifest.metric_definition, scores[0].score, constant))
    return Selection(tuple(scores), winner, len(seeds), tuple(scores), is_stuck)


def beats(metric: Metric, value: float, constant: Scores) -> bool:
    """Whether a score is better than the constant predictor's by more than float32 rounding."""
    floor = constant.metrics[metric.name]
    return metric.sign * (value - floor) > 1e-6 * abs(floor)


def expected_best(selection: Selection) -> tuple[float, ...]:
    """Return the expected validation score of the best of k trials, for k = 1, 2, and so on.

    The k trials are drawn without replacement from those that were run.
    """
    scores = np.array([score.score for score in selection.screened])
    total, best = len(scores), []
    for drawn in range(1, total + 1):
        # The chance that the trial of each rank wins, built as a running product so that no binomial overflows.
        ranks = np.arange(total - drawn)
        chances = drawn / total * np.cumprod(np.r_[1.0, (total - drawn - ranks) / (total - 1 - ranks)])
        best.append(float(chances @ scores[: len(chances)]))
    return tuple(best)


def sensitivity(study: Study, selection: Selection) -> tuple[float, float] | None:
    """Return the learning-rate sensitivity (Wortsman et al. 2023) and the best loss, or None until tuning has finished.

    The sensitivity is the mean over trials of min(validation loss, initial loss), minus that of the best trial.
    """
    seeds = study.manifest.settings.tune.seeds
    losses = [
        fmean(_capped_loss(study.runs[score.trial.run_id(seed)]) for seed in seeds) for score in selection.ranking
    ]
    return (max(0.0, fmean(losses) - min(losses)), min(losses)) if losses else None


def _capped_loss(run: RunRecord) -> float:
    return min(scores.metrics["loss"] for scores in (run.val, run.initial_val) if scores)


@dataclass(frozen=True)
class Tuning:
    """How far the tuning of one comparison group has come."""

    arms: Sequence[Arm]
    selections: Sequence[Selection]
    """The ranked trials of each arm."""
    runs: Sequence[StageRun]
    """The tuning runs that are needed so far, with the reported runs of winners that were later overtaken."""
    finished: bool


def tune(study: Study, arms: Sequence[Arm], below: Tuning | None = None) -> Tuning:
    """Replay the tuning of one comparison group, widening its grid and adding seeds as far as the records allow.

    Args:
        study: The records. Only validation scores are read.
        arms: The arms of one model, rung and ablation.
        below: The tuning of the same model on the rung below, if there is one.
    """
    settings = study.manifest.settings
    rates = rates_of(arms[0].trials)
    if not rates:
        return Tuning(arms, [Selection()] * len(arms), (), True)
    follows = below if settings.tune.from_rung_below and below and rates_of(below.arms[0].trials) == rates else None
    if any(arm.timing == "pending" for arm in arms) or (follows and not follows.finished):
        return Tuning(arms, [Selection()] * len(arms), (), False)
    window, counts, added = _first_window(study.manifest, arms[0], follows), settings.tune.seed_counts, 0
    asked: dict[tuple[int, str, int], StageRun] = {}

    def ranked(index: int, trials: Sequence[Trial], seeds: Sequence[int]) -> Selection:
        for trial, seed in itertools.product(trials, seeds):
            if (index, trial.key, seed) not in asked:
                asked[index, trial.key, seed] = StageRun("tune", arms[index], trial, seed)
        return rank(study, trials, seeds, window)

    def selected(index: int) -> Selection:
        found = ranked(index, list(filter(window.offers, arms[index].trials)), settings.tune.seeds)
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
            is_fixed = (window.low, window.high, len(counts)) == (0, len(rates) - 1, 1)
            is_fixed = is_fixed and not any(trial.widens for trial in arms[0].trials)
            shown = [window.with_edges(found) if is_fixed else Selection() for found in selections]
            return Tuning(arms, shown, [*asked.values()], False)
        if (wider := window.wider(selections)) is not window:
            window = wider
            continue
        selections = list(map(window.with_edges, selections))
        is_blocked = added + 1 < len(counts) and _is_blocked_by_luck(study, arms, selections)
        if not is_blocked:
            return Tuning(arms, selections, [*asked.values()], is_blocked is not None)
        added += 1
        for index, selection in enumerate(selections):
            first = settings.seeds[: study.manifest.seed_counts(arms[index])[0]]
            ranked(index, [selection.winner] if selection.winner else [], first)


def _first_window(manifest: Manifest, arm: Arm, below: Tuning | None) -> Window:
    """Return the trials to begin with. After a rung below, those are around the ones that won there for any arm."""
    winners = [selection.winner for selection in below.selections if selection.winner] if below else []
    window = Window.first(manifest, arm.trials, winners)
    if not (below and winners) or manifest.settings.tune.trials:  # With `trials`, each rate has a recipe of its own.
        return window
    is_same = [trial.recipe for trial in below.arms[0].trials if not trial.spare] == window.recipes
    return window.keeping(winners) if is_same else window


def _is_blocked_by_luck(study: Study, arms: Sequence[Arm], selections: Sequence[Selection]) -> bool | None:
    """Whether luck in tuning stands in the way of a finding. None until the first count of seeds is trained."""
    count = study.manifest.seed_counts(arms[0])[0]
    group = Reader(study).group(arms, selections, "tuned", count)
    if any(cell.trial and len(cell.rows) < count for cell in group.cells):
        return None
    by_candidate = grouped(compare_group(group, "val"), lambda found: found.candidate)
    is_blocked = needs_tuning_seeds if study.manifest.settings.tune.revision > 1 else _is_win_blocked
    return any(map(is_blocked, by_candidate.values()))


def _is_win_blocked(comparisons: Sequence[Comparison]) -> bool:
    """The rule of `tune.revision = 1`: a candidate leads by enough for all of `seeds`, but not for luck in tuning too.

    Its formula must not follow `analysis.luck`, or a finished folder would replay other tuning than it has.
    """
    falls_short = False
    for found in comparisons:
        test, stops, scores = found.test, found.candidate.stops, list(found.baseline.values("val").values())
        if test.difference is None or test.sd is None or len(scores) < 2:
            return False
        quantile = t_quantile(stops[-1] - 1, nominal_level(stops, stops[-1], test.alpha) / found.rivals)
        of_seeds, of_tuning = test.sd**2 / stops[-1], float(np.var(scores, ddof=1)) / found.baseline.selection.seeds
        without, with_tuning = quantile * math.sqrt(of_seeds), quantile * math.sqrt(of_seeds + of_tuning)
        if test.difference < max(found.baseline.rules.decision.margin_at(fmean(scores)), without):
            return False
        falls_short |= test.difference - test.sd / math.sqrt(test.pairs) <= with_tuning and without < with_tuning
    return falls_short


@dataclass(frozen=True, eq=False)
class UnderRecipe:
    """How the arms rank under one of the recipes that tuning tried."""

    recipe: Mapping[str, JsonValue]
    best: Mapping[Cell, TrialScore]
    """Each arm's best trial with this recipe, from the best arm to the worst."""


@dataclass(frozen=True)
class Reversal:
    """`leader` beats `other` under one recipe, and `other` beats it under another, both by more than noise."""

    leader: Cell
    other: Cell
    ahead: UnderRecipe
    behind: UnderRecipe


@dataclass(frozen=True)
class Dependence:
    """How the ranking of a group's arms depends on the recipe."""

    recipes: tuple[UnderRecipe, ...]
    reversals: tuple[Reversal, ...]

    @property
    def is_order_fixed(self) -> bool:
        return len({tuple(found.best) for found in self.recipes}) == 1


def dependence(study: Study | None, group: ComparisonGroup) -> Dependence | None:
    """Rank the arms under each recipe. Returns None unless tuning has finished and tried several recipes."""
    first = group.cells[0]
    if study is None or first.plan is None or not all(cell.selection.screened for cell in group.cells):
        return None
    sign, recipes = first.rules.metric.sign, []
    # A value beyond a written range is tried at a few rates only, which need not suit every arm.
    tried = [score.trial.recipe for score in first.selection.screened if not score.trial.widens]
    for recipe in {repr(trial.recipe): trial.recipe for trial in first.plan.trials}.values():
        if recipe in tried:
            best = {c: next(s for s in c.selection.screened if s.trial.recipe == recipe) for c in group.cells}
            order = sorted(best, key=lambda cell: (best[cell].diverged, -sign * best[cell].score))
            recipes.append(UnderRecipe(recipe, {cell: best[cell] for cell in order}))
    if len(recipes) < 2:
        return None
    pairs, reversals = list(itertools.combinations(group.cells, 2)), []
    for one, other in pairs:
        leads = {found: sign * (found.best[one].score - found.best[other].score) for found in recipes}
        ahead, behind = max(leads, key=leads.__getitem__), min(leads, key=leads.__getitem__)
        chances = len(pairs) * math.perm(len(recipes), 2)
        if min(leads[ahead], -leads[behind]) > _noise(one, other, len(study.manifest.settings.tune.seeds), chances):
            reversals.append(Reversal(one, other, ahead, behind))
    return Dependence(tuple(recipes), tuple(reversals))


def _noise(one: Cell, other: Cell, tuning_seeds: int, chances: int) -> float:
    """Return the margin, or the lead that the tuning seeds alone could give, by the reported seeds' variance."""
    test = pair(one, other, "val").test
    if test.sd is None:
        return math.inf
    error = test.sd / math.sqrt(tuning_seeds)
    # A reversal needs two chance events, so each may be as likely as the root of its share of alpha.
    return max(test.margin, t_quantile(test.pairs - 1, math.sqrt(test.alpha / chances)) * error)
