"""The sequential design and the tuning that comes before it, on scores that are given and not trained."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from actbench.analysis.cautions import cautions
from actbench.analysis.decisions import side_of_limit, time_ratio
from actbench.analysis.extents import extents
from actbench.analysis.paired import nominal_level, z_boundaries
from actbench.analysis.results import Analysis
from actbench.records import Cost
from actbench.report import render
from scripts import calibrate_timing
from scripts.calibrate import noisy_rounds
from scripts.support.simulated import Outcome, conduct, design

RATES = (1e-3, 3e-3, 1e-2)
COUNTS = (5, 10, 20, 40)


@pytest.mark.parametrize(
    ("counts", "published"),
    [((1, 2, 3), (2.2794, 2.2949, 2.2959)), ((4, 8, 12, 16, 20), (2.4380, 2.4268, 2.4102, 2.3966, 2.3860))],
)
def test_the_boundaries_are_those_of_pocock_spending(counts, published):
    assert z_boundaries(counts, 0.05) == pytest.approx(published, abs=3e-4)


def test_a_random_walk_crosses_the_boundaries_of_uneven_counts_as_often_as_alpha_is_spent():
    steps = np.random.default_rng(0).normal(size=(400_000, 4)) * np.sqrt(np.diff(COUNTS, prepend=0))
    crossed = np.abs(steps.cumsum(axis=1) / np.sqrt(COUNTS)) > z_boundaries(COUNTS, 0.05)
    spent = 0.05 * np.log(1 + (math.e - 1) * np.array(COUNTS) / 40)
    assert np.maximum.accumulate(crossed, axis=1).mean(axis=0) == pytest.approx(spent, abs=1e-3)


def studied(gains, best=3e-3, noise=1.0, margin=0.5, sample=0.0, settle_at=COUNTS[:-1], **tune):
    """Arm 0 is the baseline. Each arm's loss is a parabola in the log of the rate, less its gain, plus noise."""
    manifest = design(RATES, COUNTS[-1], margin, "loss", len(gains), settle_at, **tune)
    trials, bests = manifest.arms[0].trials, np.broadcast_to(best, 1 + len(gains))
    shifts = sample * np.random.default_rng(1).normal(size=(1 + len(gains), 50))
    shifts -= shifts.mean(axis=1, keepdims=True)

    def train(arm, trial, seed):
        drawn = np.random.default_rng([arm, trial, seed]).normal() * noise
        loss = 100 + 40 * math.log10(trials[trial].learning_rate / bests[arm]) ** 2 - (0, *gains)[arm] + drawn
        return Outcome(loss, {"loss": loss + shifts[arm]})

    return conduct(manifest, train)


def test_each_candidate_stops_at_its_own_count_and_the_baseline_goes_on():
    results = studied([20, -20, 0], margin=2.5)
    strong, weak, twin = results.decisions
    assert [found.finding for found in results.decisions] == ["wins", "loses", "ties"]
    assert (len(strong.cell.seeds), len(weak.cell.seeds)) == (5, 5)
    assert len(results.written[0].baselines[0].runs) == len(twin.cell.seeds) > 5
    assert results.study.look_count == 1
    assert "biased away from 0" in render(results.study, "md")


def test_an_interval_has_the_nominal_level_of_its_count_and_holm_spends_each_share_of_alpha():
    (comparison,), _ = (found.comparisons for found in studied([20, 0], margin=1.2).decisions)
    ours, theirs = (list(cell.values("test", "loss").values()) for cell in (comparison.candidate, comparison.baseline))
    spent = math.log(1 + (math.e - 1) / 8)  # At the first count, the nominal level is what has been spent.
    expected = stats.ttest_rel(theirs, ours)
    assert (comparison.test.low, comparison.test.high) == pytest.approx(
        expected.confidence_interval(1 - 0.05 * spent), 1e-3
    )
    assert comparison.test.p_holm == pytest.approx(2 * expected.pvalue / spent, rel=1e-3)
    assert nominal_level((10,), 10, 0.05) == 0.05


def test_a_test_split_that_is_too_small_stops_the_design_and_says_so():
    results = studied([3], noise=0.2, sample=30)
    (row,) = json.loads(render(results.study, "json"))["decisions"]
    assert (row["finding"], row["seeds"], row["stop"], row["next"]) == ("unsettled", 5, "test split", None)
    assert "test split is too small" in row["sentence"]


def test_no_interim_score_is_shown():
    study = studied([0.3]).study
    first = {key: test for key, test in study.tests.items() if int(key[1].partition("-")[2]) < 7}
    assert len(first) == 10 < len(study.tests)
    results = Analysis(replace(study, tests=first))
    report = json.loads(render(results.study, "json"))
    assert (report["complete"], report["test_looks"], report["decisions"][0]["split"]) == (False, 1, "val")
    assert not any(row["test"] for row in (*report["arms"], *report["runs"]))
    assert {row["split"] for row in report["comparisons"]} == {"val"}


def rates_of(cell):
    return sorted({score.trial.learning_rate for score in cell.selection.ranking})


def test_one_arm_on_the_edge_widens_the_grid_for_all_and_only_on_its_side():
    cells = studied([0, 0], best=[3e-3, 0.1, 3e-3], extend=5).written[0].cells
    assert [rates_of(cell) for cell in cells] == [[*RATES, 0.03, 0.1, 0.3]] * 3
    assert [cell.trial.learning_rate for cell in cells] == [3e-3, 0.1, 3e-3]
    cells = studied([0], best=1e-6, extend=2).written[0].cells
    assert [(rates_of(cell), cell.selection.edge) for cell in cells] == [([1e-4, 3e-4, *RATES], "lowest")] * 2


def test_tuning_seeds_are_added_for_all_arms_only_where_luck_blocks_a_win():
    blocked, helped = (studied([1.5, -9], settle_at=(20,), max_seeds=most) for most in (None, 32))
    assert (blocked.decisions[0].finding, helped.decisions[0].finding) == ("unsettled", "wins")
    (seeds,) = {cell.selection.seeds for cell in helped.written[0].cells}
    assert 2 < seeds <= 32
    tuning = [run for run in helped.state.runs if run.stage == "tune"]
    assert not {run.seed for run in tuning} & set(helped.study.manifest.settings.seeds)
    assert len({sum(run.arm is arm for run in tuning) for arm in helped.study.manifest.arms}) == 1
    assert {cell.selection.seeds for cell in studied([20, -9], max_seeds=32).written[0].cells} == {2}


@pytest.mark.parametrize("gain", [0, 1.2, 20])
def test_the_plans_bounds_hold_the_runs_that_a_study_takes(gain):
    results = studied([gain], best=0.03, extend=2, max_seeds=8, recipe={"init": ["matched", "he"]})
    least, most = extents(results.study.manifest, results.study.manifest.arms)
    assert least.runs <= len({run.id for run in results.state.runs}) <= most.runs


@pytest.mark.parametrize(("swing", "words"), [(0, "is the same under every recipe"), (12, "depends on the recipe")])
def test_the_report_says_whether_the_ranking_depends_on_the_recipe(swing, words):
    manifest = design(RATES, 5, 0.5, "loss", recipe={"init": ["he", "matched"]})

    def train(arm, trial, seed):
        is_he = manifest.arms[0].trials[trial].recipe["init"] == "he"
        loss = 100 - 6 * arm + swing * arm * is_he + np.random.default_rng([arm, trial, seed]).normal(0, 0.3)
        return Outcome(loss, {"loss": np.full(9, loss)})

    results = conduct(manifest, train)
    assert words in " ".join(render(results.study, "text").split())
    rows = json.loads(render(results.study, "json"))["recipes"]
    leaders = {row["recipe"]["init"]: row["activation"] for row in rows if row["rank"] == 1}
    assert leaders == {"matched": "1", "he": "0" if swing else "1"}


@pytest.mark.parametrize(
    ("ends", "best", "warned"),
    [
        ([0.1, 0.3], 0.3, "highest"),
        ([0.1, 0.3], 0.1, "lowest"),
        ([0.1, 1 / 3], 0.33333, "highest"),
        ([0.1, 0.3], 0.2, None),
        ([0, 0.3], 0, None),
    ],
)
def test_a_best_value_on_the_end_of_its_range_is_warned_of_unless_nothing_lies_beyond(ends, best, warned):
    manifest = design(RATES, 5, 0.5, "loss", recipe={"train.weight_decay": ends})

    def train(arm, trial, seed):
        decay = manifest.arms[0].trials[trial].recipe.get("train.weight_decay", 0) if trial is not None else 0
        loss = 50 + 100 * abs(decay - (best if arm else sum(ends) / 2))
        loss += np.random.default_rng([arm, seed]).normal(0, 0.3)
        return Outcome(loss, {"loss": np.full(9, loss)})

    found = [text.partition(". A")[0] for text in cautions(conduct(manifest, train)) if "of its range" in text]
    assert found == [f"The best train.weight_decay is the {warned} of its range, {best}, for 1"] * bool(warned)


@pytest.mark.parametrize(("distance", "right"), [(-0.2, 0.9), (-0.001, 0), (0.001, 0), (0.2, 0.9)])
def test_timing_noise_rarely_puts_a_candidate_on_the_wrong_side(distance, right):
    rng = np.random.default_rng(0)
    sides = [calibrate_timing.decided(*noisy_rounds(rng, 1.25 * (1 + distance), 0.025)) for _ in range(300)]
    true, false = ("within", "over") if distance < 0 else ("over", "within")
    assert sides.count(false) <= 0.05 * len(sides)
    assert sides.count(true) >= right * len(sides)


def test_a_profile_without_rounds_is_decided_by_its_medians():
    slow, fast = (Cost(step_seconds=value, step_seconds_low=0, step_seconds_high=2) for value in (1.26, 1))
    found = time_ratio(slow, fast)
    assert (found.mean, found.low, side_of_limit(found, 1.25)) == (1.26, None, "over")
