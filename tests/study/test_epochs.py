"""The length of a run, given in epochs."""

import pytest

import actbench
from actbench.config import load_config
from tests.small import ONE_ARM

BY_EPOCHS = (*ONE_ARM, "train.steps=None")


def test_epochs_are_steps_under_the_same_run_ids(small):
    """96 examples in batches of 16 make six steps an epoch."""
    keys = [small.plan(*BY_EPOCHS, f"train.epochs={epochs}").manifest.arms[0].swap.key for epochs in (5, 2.4)]
    assert keys == [small.plan(*ONE_ARM, f"train.steps={steps}").manifest.arms[0].swap.key for steps in (30, 15)]
    assert small.plan(*BY_EPOCHS, "train.epochs=5").arms[0].workload.train.steps == 30


def test_an_epoch_of_text_is_its_tokens_over_batch_and_context(small):
    (small.root / "text.txt").write_text("abcdefghij" * 320 + "a")
    models = "models=" + ",".join(f"transformer(width=8, depth=1, heads=2, context={size})" for size in (4, 10))
    splits = ("data.val_fraction=0", "data.test_fraction=0", "train.select=last", "data.tokenizer=None")
    arms = small.plan(*BY_EPOCHS, "train.epochs=2", "data.source=text.txt", models, *splits).manifest.arms
    assert [arm.steps for arm in arms] == [2 * 3200 // (16 * 4), 2 * 3200 // (16 * 10)]


@pytest.mark.usefixtures("quick_compilation")
def test_a_study_in_epochs_reopens_and_reports_its_own_length(small):
    small.run(*BY_EPOCHS, "train.epochs=10", "train.schedule=wsd")
    report = " ".join(actbench.api.look(small.out).report("md").split())
    assert "60 steps (10 epochs)" in report
    assert "constant after 3 warm-up steps and fell linearly in the last 20% of the steps" in report


@pytest.mark.parametrize("steps", [1000, 40])
def test_steps_and_epochs_together_are_refused_even_at_the_default(steps):
    config = actbench.default_config()
    assert type(config.train.steps) is int
    config.train.epochs = 3
    assert (config.train.steps, load_config(config).settings.train.epochs) == (1000, 3)
    with pytest.raises(actbench.InputError, match="steps and epochs both"):
        load_config(config, [f"train.steps={steps}"])
    config.train.steps = steps
    with pytest.raises(actbench.InputError, match="steps and epochs both"):
        load_config(config)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["train.epochs=1", "train.warmup_steps=6"], r"epochs=1 is 6 steps, and warmup_steps \(6\) must be fewer"),
        (["train.epochs=1e300"], "steps should be less than"),
        (["train.schedule=wsd", "train.decay_fraction=1"], "do not fit into 1000 steps"),
    ],
)
def test_a_schedule_that_does_not_fit_is_refused(small, overrides, cause):
    with pytest.raises(actbench.InputError, match=cause):
        small.plan(*BY_EPOCHS, *overrides)
