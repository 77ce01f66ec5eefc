from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from actbench.analysis.luck import Claim, chance
from actbench.analysis.results import Analysis
from actbench.report import findings
from scripts.support.simulated import Outcome, conduct, design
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


WEAK = tuple(2 * base - strong for base, strong in zip(BASE, STRONG, strict=True))
SLIGHT = tuple(2 * base - close for base, close in zip(BASE, CLOSE, strict=True))
"""These are as far below BASE as STRONG and CLOSE are above it."""
LOW_EDGE, HIGH_EDGE = (0.7, 0.6, 0.5), (0.5, 0.6, 0.7)
NO_LIMITS = {"max_time_ratio": None, "max_memory_ratio": None}


@pytest.mark.parametrize(
    ("candidate", "margin", "finding", "reasons"),
    [
        (Fake("weak", WEAK), 0.005, "loses", set()),
        (Fake("same", BASE), 0.03, "ties", set()),
        (Fake("same", BASE), 0.005, "unsettled", {"luck"}),
        (Fake("close", CLOSE), 0.005, "unsettled", {"luck"}),
        (Fake("slight", SLIGHT), 0.02, "no better", {"margin", "examples"}),
        (replace(WINNER, step_seconds=1.251e-3), 0.005, "too costly", {"time"}),
        (replace(WINNER, peak_bytes=2**21), 0.005, "too costly", {"memory"}),
        (replace(WINNER, tuning=(None,) * 3), 0.005, "less stable", {"invalid"}),
    ],
)
def test_each_finding_and_what_stands_behind_it(candidate, margin, finding, reasons):
    found = decision(make_study(RELU, candidate, tested=True, decision={"margin": margin}))
    assert (found.finding, found.kinds) == (finding, reasons)


def test_a_win_needs_every_baseline_and_the_other_findings_need_one():
    gelu = Fake("gelu", STRONG, baseline=True)
    for candidate, finding in ((WINNER, "ties"), (Fake("close", CLOSE), "loses")):
        found = decision(make_study(RELU, gelu, candidate, tested=True, decision={"margin": 0.04}))
        assert (found.finding, [each.baseline.arm.name for each in found.deciding]) == (finding, ["gelu"])


@pytest.mark.parametrize(
    ("scores", "margin", "claim"), [(CLOSE, 0.005, "better"), (SLIGHT, 0.005, "worse"), (BASE, 0.03, "equivalent")]
)
def test_nothing_is_found_that_rests_on_the_choice_of_test_examples(scores, margin, claim):
    study = make_study(RELU, Fake("other", scores), tested=True, decision={"margin": margin})
    theirs = {trial.key for trial in study.manifest.arms[0].trials}

    def examples(fingerprint, run_id):
        step = -1 if run_id.partition("-")[0] in theirs else 1
        return {name: column[::step] for name, column in study.test_examples(fingerprint, run_id).items()}

    found = decision(replace(study, test_examples=examples))
    assert found.comparisons[0].test.verdict == claim
    assert (found.finding, kinds(found.doubts), found.doubts[0].claim) == ("unsettled", ["examples"], claim)
    assert found.lacks_examples


@pytest.mark.parametrize(
    ("examples", "finding"), [(1, "unsettled"), (36, "unsettled"), (600, "unsettled"), (2000, "ties")]
)
def test_arms_that_agree_on_every_example_tie_only_if_the_examples_are_enough(examples, finding):
    """With no disagreement among n examples, the exact 97.5% bound on their share is 3.7 / n. The margin is 0.005."""
    perfect = Outcome(1.0, {"loss": np.zeros(examples), "correct": np.ones(examples)})
    (found,) = conduct(design((), 40, 0.005, "accuracy"), lambda *run: perfect).decisions
    assert (found.finding, found.lacks_examples) == (finding, finding == "unsettled")
    assert "examples missing" not in found.kinds


def luck_by_hand(scores, unlucky, chances):
    variance = stats.sem(np.subtract(scores, BASE)) ** 2 + np.var(unlucky, ddof=1) / 2
    return pytest.approx(stats.t.ppf(1 - 0.05 / chances, 4) * variance**0.5)


@pytest.mark.parametrize(("scores", "unlucky", "arm"), [(CLOSE, BASE, "relu"), (SLIGHT, SLIGHT, "other")])
def test_luck_is_that_of_the_arm_whose_poor_tuning_would_explain_the_result(scores, unlucky, arm):
    doubt = decision(make_study(RELU, Fake("other", scores))).doubts[0]
    assert (doubt.kind, doubt.unlucky.arm.name, doubt.limit) == ("luck", arm, luck_by_hand(scores, unlucky, 1))


def test_a_win_has_a_chance_for_each_candidate_and_a_loss_for_each_comparison():
    results = Analysis(make_study(RELU, Fake("gelu", BASE[::-1], baseline=True), Fake("close", CLOSE), WINNER))
    against_relu = results.decisions[0].comparisons[0]
    assert chance(against_relu, Claim.AHEAD) == luck_by_hand(CLOSE, BASE, 2)
    assert chance(against_relu, Claim.BEHIND) == luck_by_hand(CLOSE, CLOSE, 4)


def test_an_interval_that_excludes_zero_names_the_correction_that_undoes_it():
    others = [Fake(f"other{index}", tuple(np.roll(BASE, index))) for index in range(1, 5)]
    found = Analysis(make_study(RELU, Fake("close", CLOSE), *others)).decisions[0]
    assert 0.01 < stats.ttest_rel(CLOSE, BASE).pvalue < 0.05
    assert (found.doubts[0].kind, found.doubts[0].value, found.doubts[0].claim) == ("correction", 5, "better")


@pytest.mark.parametrize(
    ("scores", "on_edge", "finding", "obstacles"),
    [
        (STRONG, "baseline", "unsettled", ["edge"]),
        (STRONG, "candidate", "wins", []),
        (WEAK, "baseline", "loses", []),
        (WEAK, "candidate", "unsettled", ["own edge"]),
        (BASE, "baseline", "no better", []),
        (BASE, "candidate", "unsettled", ["own edge"]),
    ],
)
def test_an_edge_blocks_what_a_better_rate_could_undo(scores, on_edge, finding, obstacles):
    fakes = {"baseline": RELU, "candidate": Fake("other", scores)}
    fakes[on_edge] = replace(fakes[on_edge], tuning=HIGH_EDGE)
    found = decision(make_study(*fakes.values(), tested=True, decision={"margin": 0.03}))
    assert (found.finding, kinds(found.obstacles)) == (finding, obstacles)


def test_an_untuned_design_can_lose_at_its_one_setting_and_says_that_it_is_untuned():
    found = decision(make_study(RELU, Fake("weak", WEAK), tested=True, tuned=False))
    assert (found.finding, kinds(found.obstacles)) == ("loses", ["untuned"])


def with_marks(study, arm, seeds):
    """Mark test outputs as not finite, and leave the scores as they are."""
    keys = [("test", study.manifest.arms[arm].trials[1].run_id(100 + seed)) for seed in range(seeds)]
    return replace(study, tests=study.tests | {k: study.tests[k].model_copy(update={"diverged": True}) for k in keys})


@pytest.mark.parametrize(("ours", "theirs"), [(1, 0), (4, 0), (5, 0), (6, 1), (7, 1), (9, 4), (10, 4), (3, 3)])
def test_divergences_count_against_a_candidate_only_by_fishers_exact_test(ours, theirs):
    study = make_study(replace(RELU, scores=2 * BASE), replace(WINNER, scores=2 * STRONG), tested=True)
    found = decision(with_marks(with_marks(study, 0, theirs), 1, ours))
    p = stats.fisher_exact([[ours, 10 - ours], [theirs, 10 - theirs]], "greater").pvalue
    assert found.finding == ("less stable" if p < 0.025 else "wins")
    assert ("diverges more" in kinds(found.flags)) == (ours > theirs and p >= 0.025)


def test_where_no_arm_has_a_valid_setting_none_is_less_stable():
    lost = (replace(fake, tuning=(None,) * 3) for fake in (RELU, WINNER))
    assert decision(make_study(*lost, tested=True)).finding == "unsettled"


def test_cost_is_reported_and_blocks_nothing_without_a_limit():
    study = make_study(RELU, replace(WINNER, step_seconds=3e-3, peak_bytes=2**22), tested=True, decision=NO_LIMITS)
    found = decision(study)
    assert (found.finding, found.costs[0].time.mean, found.costs[0].memory) == ("wins", pytest.approx(3), 4)
    assert decision(replace(study, profile=None)).finding == "wins"


def test_only_the_cost_that_has_a_limit_must_be_measured():
    unmeasured = replace(WINNER, peak_bytes=None)
    assert decision(make_study(RELU, unmeasured, tested=True, decision={"max_memory_ratio": None})).finding == "wins"


@pytest.mark.parametrize(("ratio", "is_faster"), [(0.7, True), (0.95, False)])
def test_a_tie_is_faster_only_by_its_whole_interval(ratio, is_faster):
    study = make_study(RELU, Fake("same", BASE, step_seconds=ratio * 1e-3), tested=True, decision={"margin": 0.03})
    costs = {k: c.model_copy(update={"rounds": (c.step_seconds,) * 25}) for k, c in study.profile.costs.items()}
    found = decision(replace(study, profile=study.profile.model_copy(update={"costs": costs})))
    assert (found.finding, bool(found.faster_than)) == ("ties", is_faster)


def test_a_relative_margin_leaves_out_the_runs_that_diverged():
    results = Analysis(make_study(replace(RELU, scores=(None, *BASE[1:])), WINNER, decision={"margin": "1%"}))
    expected = pytest.approx(np.mean(BASE[1:]) / 100)
    assert results.decisions[0].comparisons[0].test.margin == expected
    assert results.margin(results.written[0]) == expected


def test_a_win_smaller_than_the_gap_between_the_baselines_best_trials_is_flagged_but_stands():
    found = decision(make_study(replace(RELU, tuning=(0.2, 0.7, 0.5)), WINNER, tested=True))
    assert (found.finding, kinds(found.flags), found.flags[0].limit) == ("wins", ["gap"], pytest.approx(0.2))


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
    "edge below": make_study(replace(RELU, tuning=LOW_EDGE), WINNER, tested=True),
    "edge above": make_study(replace(RELU, tuning=HIGH_EDGE), WINNER, tested=True),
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
