import re

import pytest

from actbench.errors import InputError

KNOBS = "tune.knobs={'smooth_leaky': {'a': [0.01, 0.3], 'tau': [0.5, 2]}}"


def test_knobs_buy_no_extra_trials(small):
    arms = small.plan("activations=relu,smooth_leaky,smooth_leaky(a=0.1)", KNOBS, "tune.trials=6").manifest.arms
    for arm in arms:
        assert len({trial.key for trial in arm.trials}) == 6
        assert [t.learning_rate for t in arm.trials] == pytest.approx(
            [3e-3 * 10 ** (i / 5) for i in range(6)], rel=1e-4
        )
    relu, tuned, fixed = arms
    assert not any(trial.knobs for trial in relu.trials + fixed.trials)
    assert len({trial.knobs["a"] for trial in tuned.trials}) == 6
    assert all(0.01 <= trial.knobs["a"] <= 0.3 and 0.5 <= trial.knobs["tau"] <= 2 for trial in tuned.trials)
    assert tuned.swap == fixed.swap


def test_baselines_default_to_the_first_arm_and_may_be_spelled_differently(small):
    def baselines(*overrides):
        arms = small.plan("activations=tanh,leaky_relu(alpha=0.01)", *overrides).manifest.arms
        return [arm.baseline for arm in arms]

    assert baselines() == [True, False]
    assert baselines("baselines=leaky_relu") == [False, True]


@pytest.mark.parametrize(
    "change",
    ["init=he", "train.clip=1", "train.steps=41", "train.eval_every=5", "train.dtype=bfloat16", "models=mlp(24, 3)"],
)
def test_what_changes_a_result_changes_the_run_id(small, change):
    assert small.plan("activations=relu", change).arms[0].record.swap != small.plan().arms[0].record.swap


def test_an_ablation_adds_only_its_own_runs(small):
    plain = small.plan().manifest
    ablations = "ablations={'he': {'init': 'he'}, 'drop': {'models.dropout': 0.1}, 'idle': {'train.weight_decay': 0}}"
    manifest = small.plan(ablations).manifest
    assert manifest.arms[:2] == plain.arms
    assert [arm.ablation for arm in manifest.arms[::2]] == [None, "he", "drop", "idle"]
    assert len({arm.swap.key for arm in manifest.arms}) == 6
    assert manifest.arms[2].swap == small.plan("init=he").manifest.arms[0].swap
    assert ["'idle' changes nothing" in warning for warning in manifest.warnings] == [True]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["activations=relu,smooth_leaky", KNOBS.replace("0.3", "1.5")], "0 < a < 1"),
        (["activations=relu,smooth_leaky", KNOBS.replace("tau", "tao")], "Did you mean 'tau'"),
        (["activations=relu,smooth_leaky", KNOBS.replace("0.5", "3")], "low < high"),
        ([KNOBS], "'smooth_leaky' is not an arm"),
        (["tune.learning_rates=0.1", "tune.trials=4"], "two or more"),
        (["activations=swiglu,gated(silu)"], "duplicate"),
        (["models=mlp(width=100),mlp"], "duplicate"),
        (["models=mlp(widht=8)"], "Did you mean 'width'"),
        (["models=mlp(width=0)"], "width should be greater"),
        (["models=mlp(width=1e7)"], "GiB"),
        (["init=hee"], "Did you mean 'he'"),
        (["decision.metric=rmse"], "decision.metric"),
        (["data.source=digits", "data.val_fraction=0"], "no validation split"),
        (["ablations={'a': {'seeds': [1]}}"], "seeds cannot vary"),
        (["ablations={'a': {'train.step': 1}}"], "ablations['a']: unknown config key"),
        (["ablations={'a': {'tune.learning_rates': [1]}}"], "tuned equally"),
    ],
)
def test_a_study_that_makes_no_sense_is_refused(small, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        small.plan(*overrides)


def test_ranges_for_one_arm_under_two_spellings_are_refused(small):
    knobs = '{"elu": {"alpha": [0.1, 1]}, "elu(alpha=1.0)": {"alpha": [1, 2]}}'
    with pytest.raises(InputError, match="names one arm twice"):
        small.plan("activations=relu,elu", f"tune.knobs={knobs}")
