"""A study and `judge` give the same kind of table, and one rule decides on whatever evidence the table holds."""

import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from actbench.analysis import jackknife
from actbench.analysis.paired import welch
from actbench.analysis.results import Analysis
from actbench.analysis.scaling_curve import gain
from actbench.analysis.state import StudyState
from actbench.judging import judged
from actbench.report import FORMATS, render
from scripts.support.synthetic import BASE, STRONG, Fake, edited, make_study, with_data, without

RELU, WINNER = Fake("relu", BASE, baseline=True), Fake("strong", STRONG)


def users_table(scores, baselines="relu", **columns):
    rows = [(name, seed, score) for name, own in scores.items() for seed, score in enumerate(own)]
    frame = pd.DataFrame(rows, columns=["activation", "seed", "score"]).assign(**columns)
    return judged(frame, baselines, True, 0.1, {"margin": 0.005}, {})


def holding(table, *evidence):
    rules = replace(table.rules, holds=frozenset(evidence))
    groups = tuple(group.mapped(lambda cell: replace(cell, rules=rules)) for group in table.groups)
    return replace(table, rules=rules, groups=groups)


def test_a_studys_table_has_a_row_for_each_run_whatever_its_status():
    study = make_study(RELU, WINNER)
    lost, crashed = (study.manifest.arms[0].swap.run_id(seed) for seed in (100, 101))
    table = StudyState(edited(without(study, lost), crashed, status="crashed", val=None)).table
    assert len(table.rows) == 2 * (5 + 3 * 2 + 5)
    assert {row.id: row.status for row in table.rows if row.status != "done"} == {lost: "pending", crashed: "crashed"}
    assert (table.is_complete, list(table.groups[0].cells[0].rows)) == (False, [102, 103, 104])


def test_the_table_alone_gives_the_studys_findings():
    study = make_study(RELU, WINNER, replace(WINNER, activation="slow", step_seconds=2e-3), tested=True)
    found = Analysis(StudyState(study).table)
    assert (found.study, [each.finding for each in found.decisions]) == (None, ["wins", "too costly"])


@pytest.mark.parametrize(
    ("evidence", "obstacles"),
    [((), set()), (("tuning",), {"unfinished"}), (("examples",), {"examples missing"}), (("costs",), {"unmeasured"})],
)
def test_a_condition_applies_only_if_the_table_claims_its_evidence(evidence, obstacles):
    (found,) = Analysis(holding(users_table({"relu": BASE, "strong": STRONG}), *evidence)).decisions
    assert (found.kinds, found.finding) == (obstacles, "unsettled" if obstacles else "wins")


@pytest.mark.parametrize(("seeds", "diverges"), [(3, True), (5, False)])
def test_divergence_is_compared_by_its_share_of_each_arms_seeds(seeds, diverges):
    table = users_table({"relu": (np.nan, *BASE[1:]), "mine": (np.nan, *STRONG[1:seeds])})
    assert any(flag.kind == "diverges more" for flag in Analysis(table).decisions[0].flags) == diverges


def test_a_rung_that_lacks_one_of_the_baselines_has_no_winner():
    scores = {"relu": BASE * 2, "gelu": BASE[::-1], "strong": STRONG * 2}
    table = users_table(scores, ["relu", "gelu"], rung=[*"SSSSSLLLLL", *"SSSSS", *"SSSSSLLLLL"])
    assert [(each.finding, each.kinds) for each in Analysis(table).decisions] == [
        ("wins", set()),
        ("unsettled", {"baseline missing"}),
    ]


def test_a_time_near_the_limit_is_only_flagged_beside_one_that_is_over_it():
    seconds = np.repeat([0.5, 1.0, 1.25], 5) * np.tile([1, 1.01, 0.99, 1.02, 0.98], 3)
    table = users_table({"relu": BASE, "gelu": BASE[::-1], "strong": STRONG}, ["relu", "gelu"], step_seconds=seconds)
    (found,) = Analysis(table).decisions
    assert (found.finding, [(each.kind, each.baseline.arm.name) for each in found.flags]) == (
        "too costly",
        [("time unsettled", "gelu")],
    )


def test_a_large_study_holds_the_jackknives_of_few_arms_at_once(monkeypatch):
    fakes = [replace(WINNER, activation=f"strong{index}") for index in range(8)]
    study = with_data(make_study(RELU, *fakes, tested=True, baselines=["relu"]), n_test=10**8)
    made, most = [], []

    def leave_out(*arguments):
        made.append(weakref.ref(found := jackknife.leave_out(*arguments)))
        most.append(sum(each() is not None for each in made))
        return found

    monkeypatch.setattr("actbench.analysis.cells.leave_out", leave_out)
    assert {found.finding for found in Analysis(study).decisions} == {"wins"}
    assert len(made) == 9 * len(BASE)
    assert max(most) <= 3 * len(BASE) + 1


def test_welchs_difference_is_that_of_the_two_means_to_the_last_bit():
    for ours, theirs in np.random.default_rng(0).normal(0.7, 0.01, (20, 2, 7)):
        assert welch(ours, theirs, 0.005, 0.05).difference == ours.mean() - theirs.mean()


def test_a_verdict_and_a_speed_up_share_welchs_rule():
    expected = stats.ttest_ind(STRONG[:4], BASE, equal_var=False)
    test = welch(np.array(STRONG[:4]), np.array(BASE), 0.005, 0.05)
    lead = gain(dict(enumerate(BASE)), dict(enumerate(STRONG[:4], 10)))
    assert (test.p, lead.value / lead.error, lead.freedom) == pytest.approx(
        (expected.pvalue, expected.statistic, expected.df)
    )


@pytest.mark.parametrize("format", sorted(set(FORMATS) - {"csv", "json"}))
def test_a_report_shows_nothing_that_the_table_does_not_hold(format):
    text = render(users_table({"relu": BASE, "strong": STRONG}), format)
    absent = ("swap", "params", "learning rate", "MiB", "Stability", "budget ", "and examples", "test split", "ms/step")
    assert [words for words in absent if words in text] == []
    assert "0.809" in text
