from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from actbench.analysis.results import Analysis
from scripts.support.synthetic import BASE, CLOSE, EXAMPLES, STRONG, Fake, make_study, without

RELU, CANDIDATE = Fake("relu", BASE, baseline=True), Fake("close", CLOSE)
RIVALS = [Fake("a", (0.72, 0.69, 0.70, 0.70, 0.71)), Fake("b", (0.69, 0.71, 0.68, 0.71, 0.70))]


def tuned(study, split):
    comparisons = Analysis(study).comparisons
    return [found for found in comparisons if (found.candidate.stage, found.split) == ("tuned", split)]


def holm_of(*fakes):
    return multipletests([stats.ttest_rel(fake.scores, BASE).pvalue for fake in fakes], method="holm")[1]


def test_each_model_is_a_family_of_its_own():
    other = [replace(fake, model="cnn") for fake in (RELU, CANDIDATE)]
    found = tuned(make_study(RELU, CANDIDATE, *RIVALS, *other), "val")
    assert [each.test.p_holm for each in found] == pytest.approx([*holm_of(CANDIDATE, *RIVALS), *holm_of(CANDIDATE)])


def test_a_lower_loss_is_a_positive_difference():
    (found,) = tuned(make_study(RELU, CANDIDATE, decision={"metric": "loss"}), "val")
    assert (found.test.difference, found.test.verdict) == (pytest.approx(0.0098), "better")


@pytest.mark.parametrize("model", [RELU.model, "a model that has left the config"])
def test_candidates_of_earlier_looks_stay_in_the_test_family(model):
    first = make_study(*(replace(fake, model=model) for fake in (RELU, *RIVALS)), tested=True)
    second = make_study(RELU, CANDIDATE, earlier=first, tested=True)
    assert tuned(second, "test")[0].test.p_holm == pytest.approx(holm_of(CANDIDATE, *RIVALS)[0])
    assert tuned(second, "val")[0].test.p_holm == pytest.approx(holm_of(CANDIDATE)[0])


def test_a_repeated_comparison_counts_once_and_one_with_more_seeds_counts_again():
    first = make_study(RELU, CANDIDATE, tested=True)
    again = make_study(RELU, CANDIDATE, RIVALS[0], earlier=first, tested=True)
    assert tuned(again, "test")[0].test.family == 2
    longer = [replace(fake, scores=(*fake.scores, 0.7)) for fake in (RELU, CANDIDATE)]
    assert tuned(make_study(*longer, earlier=first, tested=True), "test")[0].test.family == 2


def test_test_scores_stay_hidden_from_a_config_that_has_had_no_look():
    first = make_study(RELU, CANDIDATE, tested=True)
    results = Analysis(make_study(RELU, CANDIDATE, earlier=first, decision={"margin": 0.001}))
    assert results.splits == ("val",)
    assert not any(cell.scores["test"] for group in results.groups for cell in group.cells)


def test_runs_are_paired_by_seed_when_one_is_missing():
    study = make_study(RELU, CANDIDATE)
    (found,) = tuned(without(study, study.manifest.arms[0].trials[1].run_id(101)), "val")
    assert list(found.differences) == [100, 102, 103, 104]
    assert found.test.p == pytest.approx(stats.ttest_rel(np.delete(CLOSE, 1), np.delete(BASE, 1)).pvalue)


def test_the_joint_interval_adds_the_error_of_a_paired_t_test_over_examples():
    study = make_study(Fake("relu", (0.70,) * 3, baseline=True), Fake("steady", (0.73,) * 3), tested=True)
    (found,) = tuned(study, "test")
    ours, theirs = (1.0 * (np.arange(EXAMPLES) < right) for right in (730, 700))
    low, high = stats.ttest_rel(ours, theirs).confidence_interval()
    assert found.joint.half_width == pytest.approx(np.hypot((high - low) / 2, found.test.estimate.half_width))


def test_the_order_of_arms_changes_no_number():
    fakes = [RELU, CANDIDATE, *RIVALS, Fake("gelu", STRONG, baseline=True)]

    def numbers(order):
        found = tuned(make_study(*order, tested=True), "test")
        return {
            (each.candidate.arm.activation, each.baseline.arm.activation): (each.test, each.joint) for each in found
        }

    assert numbers(fakes) == numbers(fakes[::-1])


def test_an_ablation_is_paired_with_its_own_arm_and_may_overturn_a_verdict():
    ablated = [replace(RELU, ablation="he", scores=STRONG), replace(CANDIDATE, ablation="he")]
    kept = [replace(fake, ablation="same") for fake in (CANDIDATE, RELU)]
    results = Analysis(make_study(RELU, CANDIDATE, *ablated, *kept))
    effects = {(e.candidate.arm.ablation, e.candidate.arm.activation): e.test for e in results.effects}
    assert effects["he", "relu"].p_holm == pytest.approx(2 * stats.ttest_rel(STRONG, BASE).pvalue)
    assert effects["he", "relu"].difference == pytest.approx(np.mean(STRONG) - np.mean(BASE))
    assert (effects["he", "close"].difference, effects["same", "relu"].verdict) == (0, "equivalent")
    fates = {(found.ablated.candidate.arm.ablation, found.survives) for found in results.survivals}
    assert fates == {("he", False), ("same", True)}
