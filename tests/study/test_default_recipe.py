"""A recipe that the table of defaults tunes must suit every valid config, and override nothing that a user wrote."""

import json

import pytest

from actbench import default_config
from actbench.config import load_config
from actbench.config.defaults import DEFAULTS
from actbench.errors import InputError
from actbench.study.plan import make_plan
from actbench.training.program import Program

WARMUP = "train.warmup_fraction"
TABLE = {**DEFAULTS, "task=classification": {"tune.recipe": {WARMUP: [0.1, 0.4]}, WARMUP: 0.2}}


def warmups(small, *overrides):
    """The steps of warm-up, out of 40, of the last arm's swap stage and of its written trials."""
    arm = make_plan(load_config(small.config, ("activations=relu", "tune.extend=2", *overrides), TABLE)).arms[-1]
    steps = {key: trial.workload.train.warmup for key, trial in arm.trials.items()}
    return steps[arm.record.swap.key], sorted({steps[trial.key] for trial in arm.record.trials if not trial.spare})


def ablation(changes):
    return f"ablations={json.dumps({'other': changes})}"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ((), (8, [4, 10, 16])),
        (("train.warmup_steps=3",), (3, [3])),
        ((f"{WARMUP}=0.5",), (20, [20])),
        (("train.schedule=constant",), (0, [0])),
        (("train.schedule=wsd", "train.decay_fraction=0.7"), (8, [4, 8, 12])),
        (("train.schedule=wsd", "train.decay_fraction=0.95"), (2, [2])),
        (("train.steps=1",), (0, [0])),
        (("tune.learning_rates=",), (8, [])),
        (("tune.trials=2",), (8, [4, 16])),
        (('tune.recipe={"train.warmup_steps": [1, 3]}',), (8, [1, 2, 3])),
        ((ablation({"train.warmup_steps": 3}),), (3, [3])),
        ((ablation({"train": {"schedule": "wsd", "decay_fraction": 0.7}}),), (8, [4, 8, 12])),
        ((ablation({"init": "he", "tune.recipe": {}}),), (8, [8])),
        (('ladder={"S": {}, "M": {"train.steps": 50, "train.warmup_steps": 3}}',), (3, [3])),
        (('ladder={"S": {}, "M": {"train.steps": 50, "tune.learning_rates": []}}',), (10, [])),
    ],
)
def test_the_default_recipe_gives_way_to_what_the_user_wrote(small, overrides, expected):
    assert warmups(small, *overrides) == expected


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (("train.warmup_steps=3", f"{WARMUP}=0.1"), "both give the warm-up"),
        ((f'tune.recipe={{"{WARMUP}": [0.1, 0.2], "train.warmup_steps": [1, 3]}}',), "both give the warm-up"),
        ((f'tune.recipe={{"{WARMUP}": [0.1, 0.2]}}', ablation({"train.warmup_steps": 3})), "would ignore this value"),
    ],
)
def test_two_warm_ups_of_the_users_are_refused(small, overrides, words):
    with pytest.raises(InputError, match=words):
        small.plan(*overrides)


@pytest.mark.parametrize(
    ("override", "is_tuned"),
    [("train.optimizer=adamw", True), ("train.optimizer=sgd", False), (ablation({"train.optimizer": "sgd"}), False)],
)
def test_a_tuned_decay_gives_way_only_to_another_optimiser(override, is_tuned):
    table = {**DEFAULTS, "all": {**DEFAULTS["all"], "tune.recipe": {"train.weight_decay": [0.1, 1.0]}}}
    assert bool(load_config(default_config(), [override], table).settings.tune.recipe) == is_tuned


def test_a_tuned_share_of_warm_up_compiles_once_and_trains_as_its_steps_do(small, monkeypatch):
    made, init = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *args: (made.append(args[1]), init(*args))[1])
    study = small.run("activations=relu", f'tune.recipe={{"{WARMUP}": [0.1, 0.4]}}', "tune.extend=1").study
    assert len(made) == 1
    trial = next(trial for trial in study.manifest.arms[0].trials if trial.recipe[WARMUP] == 0.4)
    fixed = ("train.warmup_steps=16", f"train.learning_rate={trial.learning_rate}", "tune.learning_rates=", "seeds=0")
    (plain,) = small.run("activations=relu", *fixed, out="plain").study.runs.values()
    assert study.runs[trial.run_id(0)].val.metrics["loss"] == pytest.approx(plain.val.metrics["loss"], rel=1e-4)
