import pytest

from actbench.analysis.paired import Estimate
from actbench.report import numbers


@pytest.mark.parametrize(
    ("mean", "half", "text"),
    [
        (0.70912, 0.0081, "0.709 ± 0.008"),
        (0.70912, 0.00234, "0.7091 ± 0.0023"),
        (0.70912, 0.00997, "0.709 ± 0.010"),
        (54321.9, 470, "54300 ± 500"),
        (3.14159e-12, 2.1e-14, "3.142e-12 ± 2.1e-14"),
        (2.5e30, 4e29, "2.5e+30 ± 4e+29"),
        (0.1, 0, "0.100 ± 0"),
    ],
)
def test_digits_follow_the_uncertainty(mean, half, text):
    assert numbers.plus_minus(Estimate(mean, mean - half, mean + half)) == text


def test_a_difference_that_rounds_to_zero_has_no_sign():
    assert numbers.centre(Estimate(-0.002, -0.052, 0.048)) == "0.00"


def test_what_is_unknown_is_never_zero():
    assert {numbers.plus_minus(None), numbers.figure(None), numbers.size(None), numbers.seconds(None)} == {"n/a"}
    assert numbers.plus_minus(Estimate(0.70912)) == "0.709"


def test_rounding_does_not_hide_which_side_of_a_threshold_a_number_is_on():
    assert numbers.bounds(Estimate(0.0135, 0.00004, 0.027)) == "+0.00004 to +0.027"
    assert numbers.apart(1.2504, 1.25, fewest=3) == ("1.2504", "1.2500")
    assert numbers.p_value(0.04996, 0.05) == "0.04996"


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (Estimate(-0.04, -0.07, -0.01), "lower by 0.04 (0.01 to 0.07)"),
        (Estimate(0.0035, -0.003, 0.01), "higher by 0.004 (from 0.003 lower to 0.010 higher)"),
        (Estimate(-0.002, -0.052, 0.048), "lower by 0.002 (from 0.05 lower to 0.05 higher)"),
        (Estimate(0, -0.05, 0.05), "the same (from 0.05 lower to 0.05 higher)"),
        (Estimate(0.05, 0, 0.1), "higher by 0.05 (from 0 to 0.10 higher)"),
        (Estimate(0.1, 0.1, 0.1), "higher by 0.100 on every seed"),
        (Estimate(-0.007), "lower by 0.007"),
    ],
)
def test_a_difference_is_worded_without_a_sign(change, text):
    assert numbers.shift(change, 0.7) == text


@pytest.mark.parametrize(
    ("ours", "theirs", "texts"),
    [
        (2.3912, 2.4287, ("2.39", "2.43")),
        (0.000138, 0.001328, ("0.000138", "0.00133")),
        (0.70012, 0.70004, ("0.70012", "0.70004")),
        (250_000_040, 250_000_010, ("250000040", "250000010")),
        (3.0004e-12, 3.0001e-12, ("3.0004e-12", "3.0001e-12")),
    ],
)
def test_two_scores_are_told_apart_at_any_scale(ours, theirs, texts):
    assert numbers.scores(ours, theirs) == texts
