import functools
import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import ttost_paired

import actbench
from actbench.analysis.paired import corrected, estimate, holm, paired
from scripts.support.synthetic import BASE, CLOSE

compare = functools.partial(actbench.compare, higher_is_better=True)


@pytest.mark.parametrize(("margin", "verdict"), [(0.005, "better"), (0.012, "inconclusive"), (0.02, "equivalent")])
def test_the_worked_example(margin, verdict):
    result = compare(CLOSE, BASE, margin=margin)
    found = result.difference, result.low, result.high, result.p
    assert found == pytest.approx((0.0098, 0.003819, 0.015781, 0.010421), abs=1e-6)
    assert result.verdict == verdict
    assert compare(BASE, CLOSE, margin=margin).verdict == verdict.replace("better", "worse")


@pytest.mark.parametrize("seeds", [2, 3, 10, 200])
@pytest.mark.parametrize("alpha", [0.01, 0.05, 0.3])
def test_agrees_with_scipy_and_statsmodels(seeds, alpha):
    ours, theirs = np.random.default_rng(seeds).normal(size=(2, seeds))
    result, expected = compare(ours, theirs, 0.4, alpha), stats.ttest_rel(ours, theirs)
    assert result.p == pytest.approx(expected.pvalue)
    assert (result.low, result.high) == pytest.approx(tuple(expected.confidence_interval(1 - alpha)))
    assert result.p_equivalent == pytest.approx(ttost_paired(ours, theirs, -0.4, 0.4)[0])
    alone = estimate(ours, alpha)
    assert (alone.low, alone.high) == pytest.approx(tuple(stats.ttest_1samp(ours, 0).confidence_interval(1 - alpha)))


def test_a_lower_loss_is_better_and_gives_a_positive_difference():
    result, expected = compare(BASE, CLOSE, higher_is_better=False), stats.ttest_rel(CLOSE, BASE)
    assert (result.difference, result.p) == pytest.approx((np.mean(CLOSE) - np.mean(BASE), expected.pvalue))
    assert (result.low, result.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert (result.verdict, compare(CLOSE, BASE, higher_is_better=False).verdict) == ("better", "worse")


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(5),
        pd.Index([104, 100, 103, 101, 102], name="seed"),
        pd.Index(list("abcde")),
        pd.MultiIndex.from_tuples([(0, 0), (0, 1), (1, 0), (1, 2), (2, 1)], names=["fold", "seed"]),
    ],
)
def test_series_are_paired_by_their_index(index):
    ours, theirs = pd.Series(CLOSE, index), pd.Series(BASE, index).iloc[[3, 0, 4, 2, 1]]
    theirs = theirs.swaplevel() if index.nlevels > 1 else theirs
    result = compare(ours, theirs)
    assert (result.p, result.verdict) == (pytest.approx(stats.ttest_rel(CLOSE, BASE).pvalue), "better")
    by_position = stats.ttest_rel(CLOSE, theirs.tolist()).pvalue
    assert compare(ours, theirs.to_numpy()).p == pytest.approx(by_position)


def test_holm_agrees_with_statsmodels_and_counts_tests_without_a_p():
    p = [*np.random.default_rng(0).random(9) ** 4, 0.01, 0.01]
    assert holm(p) == pytest.approx(multipletests(p, method="holm")[1])
    assert holm([0.01, None, 0.04]) == [pytest.approx(0.03), None, pytest.approx(0.08)]


def test_the_correction_can_take_either_kind_of_verdict_away():
    noise = compare([0.1, 0.9, 0.5], [0.8, 0.2, 0.5])
    for margin in (0.005, 0.016):
        alone = compare(CLOSE, BASE, margin)
        assert alone.verdict != "inconclusive"
        assert corrected([alone, *[noise] * 4])[0].verdict == "inconclusive"


def test_a_difference_of_exactly_the_margin_counts():
    assert compare([0.301, 0.3, 0.299], [0.2] * 3, margin=0.1).verdict == "better"


def test_one_seed_has_no_interval_and_no_verdict():
    result = compare([0.9], [0.1])
    assert (result.low, result.high, result.p, result.verdict) == (None, None, None, "inconclusive")


def test_zero_variance_gives_the_limit_of_the_t_test():
    same, shifted = compare(BASE, BASE), compare(np.add(BASE, 0.1), BASE)
    assert (same.difference, same.low, same.high, same.p, same.verdict) == (0, 0, 0, 1, "equivalent")
    assert (shifted.low, shifted.p, shifted.verdict) == (shifted.high, 0, "better")
    assert compare([0.1 + 0.2] * 3, [0.3] * 3, margin=0).verdict == "inconclusive"


def test_equal_steps_of_accuracy_are_no_more_certain_than_the_least_unequal_ones():
    theirs = np.array([0.90, 0.92])
    tied = paired(theirs + 0.02, theirs, 0.005, 0.05, resolution=0.02)
    assert tied.sd == pytest.approx(np.std([0.02, 0.04], ddof=1))
    assert tied.verdict == "inconclusive"


@pytest.mark.parametrize(("difference", "margin"), [(0.4, 0.05), (0.0, 0.5), (-0.6, 0.4)])
def test_the_suggested_seeds_settle_about_four_studies_in_five(difference, margin):
    seen = compare(difference + np.array([-1, 0, 1]), np.zeros(3), margin)
    fresh = np.random.default_rng(0).normal(difference, 1, size=(1000, seen.seeds_needed))
    settled = [compare(scores, 0 * scores, margin).verdict != "inconclusive" for scores in fresh]
    assert 0.75 < np.mean(settled) < 0.9


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([1, 2], [1]), "has 2 and baseline has 1"),
        (([], []), "list of numbers"),
        (([[1, 2]], [[1, 2]]), "shape"),
        ((["a"], [1]), "list of numbers"),
        (([1, 2], [1, math.nan]), "baseline has a score that is not finite"),
        (([1, 2], [1, 2], -1), "margin"),
        (([1, 2], [1, 2], 0.1, 5), "alpha"),
        (([1, 2], [1, 2], 0.1, 0.05, "lower"), "higher_is_better must be True or False"),
        ((pd.Series([1, 2], [7, 8]), pd.Series([1, 2], [8, 9])), "only that of candidate has 7. .*to_numpy"),
        ((pd.Series([1, 2]), pd.Series(range(9))), "only that of baseline has 2, 3, 4, 5, 6 and 2 more"),
        ((pd.Series([1, 2], [7, 8]), pd.Series([1, 2], ["7", "8"])), "only that of candidate has 7, 8"),
        ((pd.Series([1, 2], [7, 7]), pd.Series([1, 2], [7, 7])), "that of candidate repeats 7"),
        ((pd.Series([1, 2], [7, 8]), pd.Series([1, 2, 3], [7, 8, 8])), "that of baseline repeats 8"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    with pytest.raises(actbench.InputError, match=cause):
        actbench.compare(*arguments)


@pytest.mark.parametrize("unit", [1e-13, 1, 1e13])
def test_the_default_margin_is_a_share_of_the_baselines_mean(unit):
    errors = np.multiply(BASE, unit)
    tenfold = compare(10 * errors, errors, higher_is_better=False)
    assert (tenfold.verdict, tenfold.margin / unit) == ("worse", pytest.approx(np.mean(BASE) / 100))
    assert compare(1.02 * errors, errors, " 5 % ").verdict == "equivalent"


@pytest.mark.parametrize("margin", ["%", "-1%", "nan%", "0.01", None])
def test_a_margin_is_a_number_or_a_percentage(margin):
    with pytest.raises(actbench.InputError, match="a number or a percentage"):
        compare(CLOSE, BASE, margin)
