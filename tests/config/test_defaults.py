"""Today's defaults may change. A run's ID follows its values, and a folder keeps the defaults that it began with."""

import copy
import json
from pathlib import Path

import pytest
from ml_collections import ConfigDict

import actbench
from actbench import api
from actbench.config import Settings, load_config
from actbench.config.defaults import DEFAULTS, FROZEN, KEYS, default_arguments
from actbench.models import MODELS, resolve_model
from actbench.records import RunSpec
from tests.small import ONE_ARM
from tests.store.released.cases import CASES


def keys(manifest):
    return {trial.key for arm in manifest.arms for trial in (arm.swap, *arm.trials)}


def test_the_table_has_every_setting_and_every_argument():
    assert tuple(Settings().dotted()) == KEYS
    for name, family in MODELS.builtin.items():
        assert list(default_arguments(FROZEN, name)) == list(family.parameters)
        assert family.build.__init__.__defaults__ is None, "a default in the signature would hide the table's"
    for name, row in DEFAULTS.items():
        assert row.keys() <= {*KEYS, *FROZEN.get(name, ())}
    assert json.loads(json.dumps(DEFAULTS)) == DEFAULTS


def test_the_frozen_table_has_the_defaults_that_the_release_printed():
    released = json.loads(Path(__file__).with_name("defaults-de810d1.json").read_text())
    assert {name: {key: FROZEN[name][key] for key in row} for name, row in released.items()} == released


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "key", "value"),
    [
        ("all", "train.beta2", 0.95),
        ("family=mlp", "models.bias", False),
        ("task=classification", "train.label_smoothing", 0.1),
        ("task=classification family=mlp", "init", "lecun"),
    ],
)
def test_a_changed_default_gives_a_new_folder_other_ids_and_costs_an_old_one_nothing(
    small, monkeypatch, row, key, value
):
    first = small.run(test=True)
    records = {file: found for file, found in small.snapshot().items() if "runs" in file.parts[len(small.root.parts) :]}
    monkeypatch.setitem(DEFAULTS, row, {**DEFAULTS.get(row, {}), key: value})
    assert not keys(api.plan(small.config, small.root / "new")[0]) & keys(first.study.manifest)

    for again in (
        lambda: small.run(test=True),
        lambda: api.look(small.out),
        lambda: actbench.run(small.out, small.out),
    ):
        study = again().study
        assert (study.manifest, study.looks) == (first.study.manifest, first.study.looks)
    assert records.items() <= small.snapshot().items()
    assert report_of(actbench.load(small.out)) == report_of(first)
    assert actbench.load(small.out).model(first.runs.id[0]).head.bias is not None
    (small.out / "study.json").unlink()
    assert api.plan(small.config, small.out)[1].runs == 0


def report_of(results):
    return json.loads(results.report("json"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2af94a9/own_model", "de810d1/ladder"])
def test_a_released_folder_keeps_the_defaults_of_its_release(tmp_path, monkeypatch, name):
    out = CASES[name].copy_to(tmp_path)
    for key, value in {"train.beta2": 0.95, "tune.extend": 2, "decision.max_time_ratio": 9.0}.items():
        monkeypatch.setitem(DEFAULTS["all"], key, value)
    for _ in ("as released", "once migrated"):
        assert api.plan(tmp_path / "study.py", out, CASES[name].overrides)[1].runs == 0
        results = actbench.run(tmp_path / "study.py", out, True, overrides=CASES[name].overrides)
        assert (len(results.study.looks), results.study.manifest.settings.train.beta2) == (1, 0.999)
        assert all(decision["standing"] != "exploratory" for decision in report_of(results)["decisions"])


def test_a_value_has_one_id_whether_the_user_or_the_table_gave_it(small, monkeypatch):
    released, written = keys(small.plan().manifest), keys(small.plan("train.beta2=0.95").manifest)
    monkeypatch.setitem(DEFAULTS["all"], "train.beta2", 0.95)
    assert keys(small.plan().manifest) == written != released
    assert keys(small.plan("train.beta2=0.999").manifest) == released


def test_a_value_that_the_user_wrote_holds_even_where_it_equals_todays_default(monkeypatch):
    monkeypatch.setitem(DEFAULTS["all"], "train.beta2", 0.95)
    monkeypatch.setitem(DEFAULTS["all"], "train.beta1", 0.8)
    c = actbench.default_config()
    c.train.beta2 = 0.95
    c.activations.append("silu")
    for config in (c, copy.deepcopy(c)):
        settings = load_config(config, defaults=FROZEN).settings
        assert (settings.train.beta1, settings.train.beta2, settings.activations[-1]) == (0.9, 0.95, "silu")
    assert load_config(c).settings.train.beta1 == 0.8


def test_a_config_that_was_copied_in_another_way_may_still_give_its_length_in_epochs():
    c = actbench.default_config()
    c.train.epochs = 3
    for config in (ConfigDict(c.to_dict()), c.copy_and_resolve_references()):
        assert load_config(config).given == {"train.epochs"}


def test_a_users_length_replaces_the_tables_whichever_key_gives_it(monkeypatch):
    monkeypatch.setitem(DEFAULTS, "family=mlp", {"train.epochs": 7})
    for overrides, expected in (((), (None, 7)), (["train.steps=30"], (30, None))):
        train = (
            load_config(actbench.default_config(), overrides).under(DEFAULTS, {"family": "mlp"}).settings.train.dotted()
        )
        assert (train["train.steps"], train["train.epochs"]) == expected


def test_a_familys_settings_apply_only_where_every_model_is_of_it(small, monkeypatch):
    monkeypatch.setitem(DEFAULTS, "family=mlp", {"train.beta2": 0.9, "models.depth": 1})
    for models, beta2 in (("mlp(width=4),linear", 0.9), ("mlp(width=4),resmlp(width=4)", 0.999)):
        plan = small.plan(*ONE_ARM, f"models={models}")
        assert plan.manifest.settings.train.beta2 == beta2
        assert plan.arms[0].workload.model_config.model.arguments["depth"] == 1
    assert resolve_model("mlp").identity["arguments"] == {"depth": "1"}


def test_a_tasks_defaults_reach_the_data(small, monkeypatch):
    monkeypatch.setitem(DEFAULTS, "task=classification", {"data.val_fraction": 0.1})
    by_table = small.plan(*ONE_ARM, "data.source=digits").manifest
    assert by_table.data == small.plan(*ONE_ARM, "data.source=digits", "data.val_fraction=0.1").manifest.data
    assert by_table.data.n_val == pytest.approx(179.7, abs=1)


def test_the_folder_stores_its_table_and_every_resolved_value(small):
    (arm,) = small.run(*ONE_ARM, "train.steps=None", "train.epochs=2").study.manifest.arms
    assert json.loads((small.out / "defaults.json").read_text()) == DEFAULTS
    stored = json.loads((small.out / "study.json").read_text())
    assert (stored["format"], stored["settings"]["train"]["accumulate"]) == (3, 1)
    spec = RunSpec.model_validate(json.loads((small.out / "specs.json").read_text())[arm.swap.key])
    assert (spec.train["steps"], spec.train["beta2"], spec.model_arguments["bias"]) == (12, 0.999, "True")
    assert spec.computation.source_key == arm.swap.key


def test_a_damaged_table_is_refused_before_anything_is_written(small):
    small.run(*ONE_ARM)
    (small.out / "defaults.json").write_text("{")
    before = small.snapshot()
    with pytest.raises(actbench.InputError, match=r"defaults\.json cannot be read\. Restore it"):
        small.run(*ONE_ARM)
    assert (small.snapshot(), len(actbench.load(small.out).runs)) == (before, 2)
