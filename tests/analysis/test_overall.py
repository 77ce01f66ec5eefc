"""The overall finding on a candidate: its correction against SciPy's tests, and its error rate in simulated suites."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import actbench
from scripts.calibrate_suites import ROWS, simulate

SEEDS = 8
NOISE = stats.zscore(np.arange(SEEDS), ddof=1)


def lead_with(p):
    """Return differences whose t-test has this two-sided p-value. A negative one gives a loss."""
    return np.sign(p) * (NOISE + stats.t.isf(abs(p) / 2, SEEDS - 1) / SEEDS**0.5)


def judged(margin=0.01, **candidates):
    """Each candidate has a p-value for each task."""
    tasks = range(len(candidates["mine"]))
    arms = {"relu": [np.zeros(SEEDS) for _ in tasks]} | {name: map(lead_with, own) for name, own in candidates.items()}
    rows = [
        (f"task {task}", name, seed, 100 + lead)
        for name, own in arms.items()
        for task, leads in enumerate(own)
        for seed, lead in enumerate(leads)
    ]
    frame = pd.DataFrame(rows, columns=["model", "activation", "seed", "score"])
    return actbench.judge(frame, "relu", margin, True).overall.query("activation == 'mine'")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("p_values", "holding", "ending"),
    [
        ((0.04, 0.04, 0.04, 0.04), 4, ""),
        ((0.02, 0.02, 0.02, 0.9), 3, ""),
        ((0.001, 0.03, 0.03, 0.9), 1, " on some"),
        ((0.016, 0.016, 0.9, 0.9), 2, " on some"),
        ((0.012, 0.9, 0.9, 0.9), 1, " on some"),
        ((0.013, 0.9, 0.9, 0.9), 0, None),
    ],
)
def test_findings_hold_as_hochbergs_procedure_says(sign, p_values, holding, ending):
    assert stats.ttest_1samp(lead_with(p_values[0]), 0).pvalue == pytest.approx(p_values[0])
    mine, finding = judged(mine=[sign * p for p in p_values]), "wins" if sign > 0 else "loses"
    assert list(mine.finding == finding) == [p < 0.05 for p in p_values]
    assert list(mine.holds_overall.eq(True)) == [task < holding for task in range(4)]
    assert set(mine.overall_finding) == {"unsettled" if ending is None else finding + ending}


def test_a_candidate_gets_no_share_of_alpha_from_another_that_wins():
    for p, finding in ((0.02, "wins"), (0.03, "unsettled")):
        mine = judged(mine=[p, p], other=[1e-6, 1e-6])
        assert (set(mine.finding), set(mine.overall_finding)) == ({"wins"}, {finding})


@pytest.mark.parametrize(
    ("p_values", "margin", "finding"),
    [((1e-4, 1e-4, -0.04), 0.01, "mixed"), ((0.9, -0.9), 2, "ties"), ((0.9, -0.06), 1.2, "no better")],
)
def test_other_overall_findings(p_values, margin, finding):
    assert set(judged(margin, mine=p_values).overall_finding) == {finding}


@pytest.mark.slow
def test_equal_arms_rarely_win_or_lose_overall_though_some_task_often_says_so():
    found = simulate(ROWS["equal, uneven grid and test sample"], studies=200, suites=400)
    assert found["either"] <= 0.05 < found["uncorrected wins"] + found["uncorrected loses"]


@pytest.mark.slow
def test_a_clear_difference_is_found_overall():
    found = simulate(ROWS["2 SD better on all tasks"], studies=40, suites=50)
    assert (found["wins"] >= 0.8, found["overall wins"] >= 0.5, found["loses"]) == (True, True, 0)
