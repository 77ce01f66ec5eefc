"""The measurements behind the default recipes: the manual quotes them, and they come from the product's training."""

import importlib
from pathlib import Path

import pytest

import actbench
from actbench.config.defaults import DEFAULTS, default_settings

ROOT = Path(__file__).parents[1]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "recipes")
    return importlib.import_module


def test_every_table_is_measured_and_the_manual_has_the_regrets(script):
    measure, runs = script("measure"), script("runs").Runs(trains=False)
    tables = {title: "\n".join(measure.markdown(rows(runs))) for title, rows in measure.TABLES.items()}
    assert tables["Regret"] in (ROOT / "docs" / "recipes.md").read_text()


@pytest.mark.parametrize(
    ("name", "task", "family"),
    [
        ("TABLE", "regression", "mlp"),
        ("CNN", "classification", "cnn"),
        ("FIELD", "field", "mlp"),
        ("LANGUAGE", "language", "llama"),
    ],
)
def test_the_regret_is_that_of_todays_defaults(script, name, task, family):
    recipe = getattr(script("experiments"), name)
    defaults = default_settings(DEFAULTS, {"task": task, "family": family, "optimizer": "adamw"})
    assert list(recipe.grid) == defaults["tune.learning_rates"]
    tuned = {"train.weight_decay": [recipe.decays[0], recipe.decays[-1]]} if recipe.decays else {}
    assert defaults["tune.recipe"] == tuned
    measured = script("runs").filled(recipe.settings)
    for key in ("steps", "batch_size", "clip", "beta2", "schedule", *([] if tuned else ["weight_decay"])):
        assert defaults[f"train.{key}"] == measured[key], key
    assert (defaults["train.warmup_fraction"] or 0.05) == measured["warmup_fraction"]


@pytest.mark.slow
def test_a_measured_score_is_that_of_a_study(script, tmp_path):
    settings = {"steps": 40, "weight_decay": 1.0, "clip": 0.5, "beta2": 0.9, "warmup_fraction": 0.25}
    runs = script("runs").Runs(trains=True, file=tmp_path / "scores.json")
    score = runs.score("diabetes", "mlp(width=8, depth=1)", "gelu", settings, 0.03, 7)

    c = actbench.default_config()
    c.data.source, c.models, c.activations, c.seeds = "diabetes", ["mlp(width=8, depth=1)"], ["gelu"], [7]
    c.data.split, c.train.eval_share, c.tune.learning_rates, c.train.learning_rate = "random", None, [], 0.03
    c.profile.enabled = c.probes.enabled = False
    overrides = [f"train.{key}={value}" for key, value in settings.items()]
    (record,) = actbench.run(c, tmp_path / "study", overrides=overrides).study.runs.values()
    assert score == pytest.approx(record.val.metrics["rmse"], rel=1e-4)
    assert script("runs").Runs(trains=False, file=tmp_path / "scores.json").known == runs.known
