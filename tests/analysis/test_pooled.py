from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from actbench import InputError
from actbench.analysis.across import across_models, pool
from actbench.analysis.ranks import interquartile_mean
from actbench.analysis.results import Analysis
from scripts.support.synthetic import Fake, make_study

NAMES, SEEDS = ("relu", "a", "b"), 8
# By task, activation and seed. The tasks lie far apart, and rounding makes ties.
SCORES = (np.array([0.3, 0.6, 0.9])[:, None, None] + 0.02 * np.random.default_rng(0).normal(size=(3, 3, SEEDS))).round(
    2
)
FAKES = [
    Fake(name, tuple(SCORES[task, arm]), baseline=arm == 0, model=f"model {task}")
    for task in range(3)
    for arm, name in enumerate(NAMES)
]


def standings(found):
    return {standing.activation: standing for standing in found.standings}


def rank(scores):
    return stats.rankdata(-scores.mean(axis=-1).round(12), axis=-1)[..., 1].mean(axis=-1)


def iqm(scores):
    scaled = (scores[..., 1, :] - 0.1) / (scores[..., 0, :].mean(axis=-1, keepdims=True) - 0.1)
    return stats.trim_mean(scaled.reshape(*scaled.shape[:-2], -1), 0.25, axis=-1)


def improvement(scores):
    u = stats.mannwhitneyu(scores[..., 1, :], scores[..., 0, :], axis=-1, method="asymptotic").statistic
    return u.mean(axis=-1) / SEEDS**2


def test_figures_agree_with_scipy_and_intervals_with_a_plain_stratified_bootstrap():
    found = standings(across_models(Analysis(make_study(*FAKES))))["a"]
    draws = np.random.default_rng(1).integers(SEEDS, size=(4000, 3, 1, SEEDS))
    resamples = np.take_along_axis(SCORES[None], draws, axis=-1)
    for ours, statistic in ((found.rank, rank), (found.iqm, iqm), (found.improvement["relu"], improvement)):
        low, high = np.quantile(statistic(resamples), [0.025, 0.975])
        assert ours.mean == pytest.approx(statistic(SCORES))
        assert (ours.low, ours.high) == pytest.approx((low, high), abs=0.13 * (high - low))


def test_a_task_with_more_seeds_weighs_no_more_in_the_interquartile_mean():
    few, many = np.array([0.0, 1.0]), np.arange(2.0, 8.0)
    assert interquartile_mean([few, many]) == pytest.approx(stats.trim_mean([*np.repeat(few, 3), *many], 0.25))


def test_neither_order_nor_the_division_into_folders_matters():
    together = standings(across_models(Analysis(make_study(*FAKES))))
    folders = {"x": Analysis(make_study(*FAKES[:2:-1])), "y": Analysis(make_study(*FAKES[:3]))}
    assert standings(pool(folders)) == together


def test_the_pool_falls_back_to_what_all_studies_have_and_names_what_it_leaves_out():
    tested, untuned = make_study(*FAKES[:3], tested=True), make_study(*FAKES[3:5], tuned=False)
    found = pool({"x": Analysis(tested), "y": Analysis(untuned)})
    assert (found.stage, found.split, found.left_out) == ("swap", "val", ("b",))


def test_a_baseline_that_learned_nothing_gives_no_scale():
    found = across_models(Analysis(make_study(replace(FAKES[0], scores=(None,) * SEEDS), *FAKES[1:])))
    assert [standing.iqm for standing in found.standings] == [None] * 3


def test_one_task_cannot_be_pooled():
    with pytest.raises(InputError, match="at least two tasks"):
        pool({"x": Analysis(make_study(*FAKES[:3]))})
