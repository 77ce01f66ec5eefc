"""Stability, tuning, curves, progress and warnings."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from actbench.analysis import curves, tuning
from actbench.analysis.cautions import cautions
from actbench.analysis.results import Analysis
from actbench.analysis.scores import Selection, TrialScore
from actbench.records import Trial
from actbench.tasks.metrics import METRICS
from scripts.support.synthetic import BASE, CLOSE, CONSTANT, MACHINE, STRONG, Fake, edited, make_study, without

RELU, WINNER = Fake("relu", BASE, baseline=True), Fake("strong", STRONG)
STUDY = make_study(RELU, WINNER)
RUN = STUDY.manifest.arms[1].swap.run_id(100)


def cells(*fakes):
    results = Analysis(make_study(*fakes))
    return results, results.last_groups[0].cells


def test_a_diverged_run_stays_in_the_mean_and_is_not_counted_as_collapsed():
    results, (_, cell) = cells(RELU, Fake("shaky", (None, 0.1, 0.09, 0.8, 0.7)))
    scores, found = [0.1, 0.1, 0.09, 0.8, 0.7], curves.stability(cell, results.split, results.constant)
    assert results.score(cell).mean == pytest.approx(np.mean(scores))
    assert (cell.diverged, found["collapsed"], found["spikes"], found["max_grad_norm"]) == (1, 2, 4, 1.04)
    assert (found["spread"], found["dead"]) == pytest.approx((np.std(scores, ddof=1), 0.15))


def test_rate_sensitivity_caps_each_loss_at_the_initial_one():
    results, (cell,) = cells(replace(RELU, tuning=(0.5, 0.7, None)))
    found = tuning.sensitivity(results.study, cell.selection)
    assert CONSTANT.metrics["loss"] > 2
    assert found == pytest.approx(((0.5 + 0.3 + 2) / 3 - 0.3, 0.3))


def test_the_expected_best_is_the_mean_winner_of_all_subsets():
    scores = [0.9, 0.8, 0.8, 0.5, 0.45, 0.1]
    ranking = tuple(TrialScore(Trial(key="", learning_rate=1), 0, score) for score in scores)
    expected = [np.mean([max(subset) for subset in combinations(scores, size)]) for size in range(1, 7)]
    assert tuning.expected_best(Selection(screened=ranking)) == pytest.approx(expected)


def test_a_band_leaves_diverged_runs_out():
    _, (_, cell) = cells(RELU, Fake("shaky", (None, *STRONG[1:])))
    band = curves.val_band(cell, "accuracy", 0.05)
    assert (band.low[-1], band.high[-1]) == pytest.approx(tuple(stats.ttest_1samp(STRONG[1:], 0).confidence_interval()))


@pytest.mark.parametrize("metric", ["accuracy", "loss"])
def test_steps_and_time_to_the_baselines_score(metric):
    _, (relu, strong, weak) = cells(RELU, replace(WINNER, step_seconds=2e-3), Fake("weak", (0.9, 0.9, 0.5, 0.5, None)))
    assert curves.reach(relu, relu, METRICS[metric]) == curves.Reach(5, 5, 60, 0.06)
    assert curves.reach(strong, relu, METRICS[metric]) == curves.Reach(5, 5, 40, 0.08)
    assert curves.reach(weak, relu, METRICS[metric]) == curves.Reach(2, 5, None, None)


def test_a_baseline_reaches_its_own_score_although_curves_are_rounded():
    study = make_study(Fake("relu", (0.7000004,), baseline=True), tuned=False)
    (run,) = study.runs.values()
    study = edited(study, run.id, curves=run.curves.model_copy(update={"val": {"accuracy": (0.1, 0.7, 0.6, 0.6, 0.6)}}))
    (cell,) = Analysis(study).groups[0].cells
    assert curves.reach(cell, cell, METRICS["accuracy"]).steps == 40


def test_runs_of_a_winner_not_yet_chosen_count_as_pending():
    found = Analysis(without(STUDY, STUDY.manifest.arms[0].trials[0].run_id(0))).state.progress
    assert (found.stages["tune"]["pending"], found.stages["tuned"]["pending"], found.complete) == (1, 5, False)


def with_digest(study):
    for run_id, run in study.runs.items():
        study = edited(study, run_id, outputs_digest=str(run.seed))
    return study


WARNED = {
    "the highest one tried, for strong": make_study(RELU, replace(WINNER, tuning=(0.1, 0.2, 0.3))),
    "diverged for strong": make_study(RELU, replace(WINNER, tuning=(None,) * 3)),
    "still improving at the end for strong:": make_study(RELU, replace(WINNER, shape=(0.5, 0.6, 0.7, 0.9, 1))),
    "1 pending and 0 crashed": without(STUDY, RUN),
    "MemoryError": edited(STUDY, RUN, status="crashed", val=None, error="Traceback\nMemoryError"),
    "identical outputs: relu and strong": with_digest(STUDY),
    "beat the constant predictor": make_study(Fake("a", (0.1, 0.09), True), Fake("b", (None, 0.1))),
    "different devices: GPU, Test CPU": edited(STUDY, RUN, environment=MACHINE.model_copy(update={"device": "GPU"})),
    "jax 1.0 and 2.0": edited(STUDY, RUN, environment=MACHINE.model_copy(update={"versions": {"jax": "2.0"}})),
    "damaged": replace(STUDY, damaged=("runs/a/record.json",)),
    "same on every seed": make_study(RELU, Fake("shifted", tuple(np.add(BASE, 0.1)))),
    "One seed": make_study(Fake("a", (0.5,), True), Fake("b", (0.6,))),
    "another config": make_study(RELU, Fake("close", CLOSE), earlier=make_study(RELU, WINNER, tested=True)),
    "SELU": replace(STUDY, manifest=STUDY.manifest.model_copy(update={"warnings": ("SELU is misused.",)})),
}


@pytest.mark.parametrize("words", WARNED)
def test_warning(words):
    assert any(words in warning for warning in cautions(Analysis(WARNED[words])))


def test_a_sound_study_has_no_warning():
    assert cautions(Analysis(STUDY)) == ()


def test_an_arm_that_learns_at_no_rate_is_not_told_to_try_lower_ones():
    def warning(tuning):
        study = make_study(Fake("relu", BASE, True), Fake("other", CLOSE, tuning=tuning))
        (found,) = (text for text in cautions(Analysis(study)) if "edge" in text)
        return found

    assert "Add lower rates" in warning((0.3, 0.1, 0.1))
    assert warning((0.1, 0.1, 0.1)).startswith("No trial beat the constant predictor for other")
