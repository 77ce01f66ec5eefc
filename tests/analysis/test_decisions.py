from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from actbench.analysis.results import Analysis
from actbench.report import findings
from scripts.support.synthetic import BASE, CLOSE, STRONG, Fake, edited, make_study, with_data, without

RELU, WINNER = Fake("relu", BASE, baseline=True), Fake("strong", STRONG)


def decision(study):
    (found,) = Analysis(study).decisions
    return found


def kinds(findings):
    return [finding.kind for finding in findings]


def test_a_place_is_earned_only_on_the_test_split_and_a_second_look_is_exploratory():
    before, first = make_study(RELU, WINNER), make_study(RELU, WINNER, tested=True)
    second = make_study(RELU, WINNER, tested=True, earlier=first, decision={"margin": 0.01})
    found = [decision(study) for study in (before, first, second)]
    assert [each.finding for each in found] == ["unsettled", "wins", "wins"]
    assert list(map(findings.headline, found)) == ["unsettled (provisional)", "wins", "wins (exploratory)"]


@pytest.mark.parametrize(
    ("candidate", "failed", "finding", "words"),
    [
        (Fake("tie", BASE), ["verdict"], "ties", "within the margin"),
        (Fake("close", CLOSE), ["luck"], "unsettled", "luck in tuning"),
        (replace(WINNER, step_seconds=1.251e-3), ["time"], "too costly", "1.251 times relu's, over the limit of 1.25"),
        (replace(WINNER, peak_bytes=2**21), ["memory"], "too costly", "peak memory is 2.00 times relu's"),
        (
            replace(WINNER, scores=(None, *STRONG[1:])),
            ["verdict", "diverges"],
            "less stable",
            "diverged on 1 of the seeds",
        ),
        (replace(WINNER, tuning=(None,) * 3), ["invalid"], "less stable", "no valid setting"),
    ],
)
def test_the_failed_condition_is_named(candidate, failed, finding, words):
    results = Analysis(make_study(RELU, candidate, tested=True))
    (found,) = results.decisions
    assert (found.obstacles, kinds(found.failures), found.finding) == ((), failed, finding)
    assert words in findings.statement(results, found).paragraph


def test_every_baseline_must_be_beaten():
    found = decision(make_study(RELU, Fake("gelu", STRONG, baseline=True), WINNER, tested=True))
    assert (found.finding, [failure.baseline.arm.activation for failure in found.failures]) == ("ties", ["gelu"])


def test_a_win_that_rests_on_the_choice_of_test_examples_earns_nothing():
    study = make_study(RELU, Fake("close", CLOSE), tested=True)
    theirs = {trial.key for trial in study.manifest.arms[0].trials}

    def examples(fingerprint, run_id):
        step = -1 if run_id.partition("-")[0] in theirs else 1
        return {name: column[::step] for name, column in study.test_examples(fingerprint, run_id).items()}

    found = decision(replace(study, test_examples=examples))
    assert (found.comparisons[0].test.verdict, kinds(found.failures)) == ("better", ["examples"])


def test_luck_is_a_one_sided_bound_with_the_baselines_spread_over_two_tuning_seeds():
    (failure,) = decision(make_study(RELU, Fake("close", CLOSE))).failures
    variance = stats.sem(np.subtract(CLOSE, BASE)) ** 2 + np.var(BASE, ddof=1) / 2
    assert failure.limit == pytest.approx(stats.t.ppf(0.95, 4) * variance**0.5)


def test_candidates_divide_alpha_among_them_and_baselines_do_not():
    fakes = RELU, Fake("gelu", BASE[::-1], baseline=True), Fake("close", CLOSE), WINNER
    failure = Analysis(make_study(*fakes)).decisions[0].failures[0]
    variance = stats.sem(np.subtract(CLOSE, BASE)) ** 2 + np.var(BASE, ddof=1) / 2
    assert (failure.kind, failure.limit) == ("luck", pytest.approx(stats.t.ppf(0.975, 4) * variance**0.5))


def test_a_win_smaller_than_the_gap_between_the_baselines_best_trials_is_flagged_but_stands():
    found = decision(make_study(replace(RELU, tuning=(0.2, 0.7, 0.5)), WINNER, tested=True))
    assert (found.finding, kinds(found.flags), found.flags[0].limit) == ("wins", ["gap"], pytest.approx(0.2))


def test_outputs_that_are_not_finite_on_the_test_split_count_as_divergence():
    study = make_study(RELU, WINNER, tested=True)
    key = "test", study.manifest.arms[1].trials[1].run_id(100)
    tests = {**study.tests, key: study.tests[key].model_copy(update={"diverged": True})}
    assert kinds(decision(replace(study, tests=tests)).failures) == ["diverges"]


TESTED = make_study(RELU, WINNER, tested=True)
TRIAL = TESTED.manifest.arms[1].trials[1]
UNDECIDED = {
    "unmeasured": replace(TESTED, profile=None),
    "unmeasured memory": make_study(RELU, replace(WINNER, peak_bytes=None), tested=True),
    "pairs": edited(TESTED, TRIAL.run_id(100), status="crashed", val=None),
    "pairs without a test score": replace(TESTED, tests={}),
    "untuned": make_study(RELU, WINNER, tested=True, tuned=False),
    "unfinished": without(TESTED, TRIAL.run_id(0)),
    "baseline invalid": make_study(replace(RELU, tuning=(None,) * 3), WINNER, tested=True),
    "edge below": make_study(replace(RELU, tuning=(0.7, 0.6, 0.5)), WINNER, tested=True),
    "edge above": make_study(replace(RELU, tuning=(0.5, 0.6, 0.7)), WINNER, tested=True),
    "examples missing": replace(TESTED, test_examples=lambda fingerprint, run_id: None),
    "unscored": with_data(make_study(RELU, WINNER), n_val=0),
}


@pytest.mark.parametrize("case", UNDECIDED)
def test_an_obstacle_leaves_even_a_clear_win_undecided(case):
    found = decision(UNDECIDED[case])
    (obstacle,) = found.obstacles
    assert found.finding == "unsettled"
    assert case.startswith(obstacle.kind)


def test_a_candidate_on_the_edge_is_only_warned_about_and_a_reference_row_gets_no_verdict():
    linear = Fake("none", (0.3,) * 5, model="linear", arm={"reference": True})
    results = Analysis(make_study(RELU, replace(WINNER, tuning=(0.5, 0.6, 0.7)), linear, tested=True))
    assert [found.finding for found in results.decisions] == ["wins"]
    assert {found.candidate.arm.activation for found in results.comparisons} == {"strong"}
