"""A change after a look makes the decisions that it touches exploratory, and the report names it."""

import html
import json
from dataclasses import replace

import pytest

from actbench.analysis.cautions import cautions
from actbench.analysis.changes import changes as changes_by_model
from actbench.analysis.results import Analysis
from actbench.analysis.state import StudyState
from actbench.config.settings import DecisionSettings
from actbench.records import Study
from actbench.report import render
from scripts.support.synthetic import BASE, CLOSE, MODEL, RATES, STRONG, Fake, make_study

RELU, WINNER, NEAR = Fake("relu", BASE, baseline=True), Fake("strong", STRONG), Fake("near", CLOSE)
FIRST = make_study(RELU, WINNER, tested=True)
IN_CNN = [replace(fake, model="cnn") for fake in (RELU, WINNER)]
ABLATED = [replace(fake, ablation="he") for fake in (RELU, WINNER)]


def changes(study):
    """By model and ablation. A decision is exploratory exactly if it has changes."""
    decisions = Analysis(study).decisions
    assert all(found.standing == ("exploratory" if found.changes else "confirmatory") for found in decisions)
    return {found.cell.arm.ablation or found.cell.arm.model: list(found.changes) for found in decisions}


@pytest.mark.parametrize("format", ["text", "md", "html", "latex", "json"])
def test_a_raised_limit_turns_a_refusal_into_an_exploratory_win(format):
    slow = replace(WINNER, step_seconds=2e-3)
    first = make_study(RELU, slow, tested=True)
    second = make_study(RELU, slow, earlier=first, decision={"max_time_ratio": 3})
    found = [(each.finding, each.standing) for study in (first, second) for each in Analysis(study).decisions]
    assert found == [("too costly", "confirmatory"), ("wins", "exploratory")]
    text = " ".join(html.unescape(render(second, format)).replace("\\", "").split())
    assert "decision.max_time_ratio changed from 1.25 to 3" in text


@pytest.mark.parametrize("key", DecisionSettings.model_fields)
def test_every_decision_rule_is_frozen(key):
    was = getattr(DecisionSettings(), key)
    value = {"metric": "loss", "settle_at": [3]}.get(key) or was * 2
    second = make_study(RELU, WINNER, earlier=FIRST, tested=True, decision={key: value})
    ((change,),) = changes(second).values()
    assert change.startswith(f"decision.{key} changed from ")


def test_a_losing_rate_that_moves_the_baseline_off_the_edge_gives_an_exploratory_win():
    first = make_study(RELU, WINNER, tested=True, rates=RATES[:2])
    second = make_study(RELU, WINNER, earlier=first)
    assert [Analysis(study).decisions[0].finding for study in (first, second)] == ["unsettled", "wins"]
    assert changes(second) == {MODEL: ["tune.learning_rates changed from [0.001, 0.01] to [0.001, 0.01, 0.1]"]}


def test_more_tuning_seeds_lower_the_bar_for_an_exploratory_win():
    first = make_study(RELU, NEAR, tested=True)
    second = make_study(RELU, NEAR, earlier=first, tuning_seeds=range(20))
    assert [Analysis(study).decisions[0].finding for study in (first, second)] == ["unsettled", "wins"]
    assert changes(second) == {MODEL: ["tune.seeds changed from [0, 1] to [0, 1, ..., 19]"]}


SECOND_LOOKS = {
    "near was added": (RELU, WINNER, NEAR),
    "relu became a candidate; strong became a baseline": (
        replace(RELU, baseline=False),
        replace(WINNER, baseline=True),
    ),
    "near was added; strong was removed": (RELU, NEAR),
    "tuning selected other trials": (RELU, replace(WINNER, tuning=(0.9, 0.7, 0.6))),
    "what is trained changed for strong": (RELU, replace(WINNER, arm={"swap": {"key": "0", "learning_rate": 5e-3}})),
}


@pytest.mark.parametrize("named", SECOND_LOOKS)
def test_a_change_of_the_arms_is_named(named):
    assert changes(make_study(*SECOND_LOOKS[named], earlier=FIRST, tested=True)) == {MODEL: named.split("; ")}


def test_other_test_data_is_named():
    first = replace(FIRST, looks=(FIRST.looks[0].model_copy(update={"test_fingerprint": "old"}),))
    assert changes(make_study(RELU, WINNER, earlier=first, tested=True)) == {MODEL: ["the test data changed"]}


def test_a_new_model_or_ablation_touches_only_its_own_decisions():
    second = make_study(RELU, WINNER, *IN_CNN, *ABLATED, earlier=FIRST, tested=True)
    assert changes(second) == {MODEL: [], "cnn": ["the model cnn was added"], "he": ["the ablation he was added"]}
    assert "Since a look at the test set, the ablation he was added." in " ".join(render(second, "text").split())


def test_a_removed_model_touches_the_others_and_a_removed_ablation_does_not():
    for gone, named in ((IN_CNN, ["the model cnn was removed"]), (ABLATED, [])):
        first = make_study(RELU, WINNER, *gone, tested=True)
        assert changes(make_study(RELU, WINNER, earlier=first, tested=True)) == {MODEL: named}


def test_an_ablation_cannot_take_the_place_of_the_study_as_written():
    first = make_study(RELU, WINNER, *ABLATED, tested=True)
    arms = [arm.model_copy(update={"ablation": None if arm.ablation else "he"}) for arm in first.manifest.arms]
    second = replace(first, manifest=first.manifest.model_copy(update={"arms": tuple(arms)}))
    assert all(changes(second).values())


def test_undoing_a_change_helps_only_if_it_was_not_tested():
    for tested, named in ((False, []), (True, ["decision.max_memory_ratio changed from 2 to 1.25"])):
        second = make_study(RELU, WINNER, earlier=FIRST, tested=tested, decision={"max_memory_ratio": 2})
        assert changes(make_study(RELU, WINNER, earlier=second)) == {MODEL: named}


def test_order_names_source_digests_and_machines_are_no_part_of_the_question():
    first = make_study(RELU, WINNER, *IN_CNN, earlier=FIRST, tested=True)
    neutral = {"execution": {"packing": "solo"}, "probes": {"enabled": False}, "plugins": ["moved.py"]}
    second = make_study(*IN_CNN[::-1], WINNER, RELU, earlier=first, rates=RATES[::-1], tuning_seeds=(1, 0), **neutral)
    arms = [
        arm.model_copy(
            update={name: getattr(arm, name) + "'" for name in ("model_key", "activation_key", "activation")}
        )
        for arm in second.manifest.arms
    ]
    second = replace(second, manifest=second.manifest.model_copy(update={"arms": tuple(arms)}))
    assert changes(second) == {MODEL: [], "cnn": ["the model cnn was added"]}
    assert {found.test.family for found in Analysis(second).comparisons} == {1}


def test_a_config_whose_test_scores_are_hidden_is_told_what_changed():
    second = make_study(RELU, WINNER, earlier=FIRST, decision={"margin": 0.01})
    assert json.loads(render(second, "json"))["decisions"][0]["standing"] == "provisional"
    assert any("decision.margin changed from 0.005 to 0.01" in warning for warning in cautions(Analysis(second)))


ABLATION = "ablations={'slow': {'tune.learning_rates': [1e-4, %s]}}"
PLANNED = {
    ("train.steps=50",): ["train.steps changed from 40 to 50"] * 2,
    ("data.scale=false",): ["the test data changed; data.scale changed from true to false; the training data changed"]
    * 2,
    (ABLATION % 0.1,): [
        "",
        'ablations.slow changed from {"tune.learning_rates": [0.0001, 0.001]} '
        'to {"tune.learning_rates": [0.0001, 0.1]}',
    ],
    ("tune.knobs={'leaky_relu': {'alpha': [0.1, 0.5]}}",): [
        'tune.knobs changed from {} to {"leaky_relu": {"alpha": [0.1, 0.5]}}'
    ]
    * 2,
    (
        "models=mlp(depth=2, width=24)",
        "activations=leaky_relu(name='mine'),relu()",
        "baselines=relu",
        "decision.metric=accuracy",
    ): ["", ""],
}


@pytest.mark.slow
@pytest.mark.parametrize("overrides", PLANNED, ids=lambda overrides: overrides[0].partition("=")[0])
def test_the_setting_behind_other_trials_is_named_in_a_real_plan(small, overrides):
    written = ("activations=relu,leaky_relu", ABLATION % 0.001)
    before, now = (StudyState(Study(small.plan(*written, *more).manifest, {})).current_look for more in ((), overrides))
    assert ["; ".join(found) for found in changes_by_model([before], now).values()] == PLANNED[overrides]
    assert now.repeats(before) == (not any(PLANNED[overrides]))
