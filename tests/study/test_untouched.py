"""What a user gets who sets only the data, the model and the activations."""

import json
from pathlib import Path

import numpy as np
import pytest

import actbench
from actbench.analysis.results import Analysis
from actbench.config import load_config
from actbench.study.plan import make_plan
from scripts.support.synthetic import BASE, STRONG, Fake, make_study

pytestmark = pytest.mark.usefixtures("quick_compilation")


def planned(*overrides):
    return make_plan(load_config(actbench.default_config(), overrides))


def write_text(path, words):
    vocabulary = ["".join(word) for word in np.random.default_rng(0).choice(list("etaoinshrdlu"), (500, 5))]
    path.write_text(" ".join(np.random.default_rng(1).choice(vocabulary, words)))
    return f"data.source={path}"


def test_cost_blocks_only_under_a_limit_that_the_user_set():
    default = load_config(actbench.default_config()).settings.decision
    limits = default.model_dump(include={"max_time_ratio", "max_memory_ratio"})
    arms = Fake("relu", BASE, baseline=True), Fake("gelu", STRONG, step_seconds=3e-3, peak_bytes=3 * 2**20)
    for rules, finding in ((limits, "wins"), (limits | {"max_memory_ratio": 1.25}, "too costly")):
        (decision,) = Analysis(make_study(*arms, tested=True, decision=rules)).decisions
        assert (decision.finding, decision.costs[0].memory) == (finding, 3)


@pytest.mark.slow
def test_a_finding_is_the_same_whatever_the_targets_unit(tmp_path):
    x = np.random.default_rng(0).normal(size=(1500, 3)).astype(np.float32)
    found = []
    for unit in (1e-3, 1, 1e4):
        np.savez(tmp_path / f"{unit}.npz", x=x, y=unit * np.abs(x).sum(axis=1))
        c = actbench.default_config()
        c.data.source = str(tmp_path / f"{unit}.npz")
        c.models, c.activations, c.train.steps = ["mlp(width=16, depth=1)"], ["relu", "identity"], 200
        c.profile.enabled = c.probes.enabled = False
        results = actbench.run(c, tmp_path / f"out-{unit}", test=True)
        relu, identity = results.arms.query("stage == 'tuned'").test_rmse / unit
        found.append((*results.decisions.finding, len(results.study.looks)))
        # The best line through a sum of three half-normals leaves all of its standard deviation.
        assert relu < identity / 5
        assert identity == pytest.approx(np.sqrt(3 * (1 - 2 / np.pi)), rel=0.15)
    assert found == [("loses", 1)] * 3


@pytest.mark.parametrize(
    ("overrides", "margin"),
    [
        (["data.source=digits"], 0.005),
        (["data.source=digits", "decision.metric=loss"], "1%"),
        (["data.source=diabetes"], "1%"),
        (["data.source=diabetes", "decision.margin=0.005"], 0.005),
    ],
)
def test_the_margin_follows_the_metric(overrides, margin):
    manifest = planned("activations=relu,tanh", *overrides).manifest
    assert manifest.settings.decision.margin == margin
    assert not [warning for warning in manifest.warnings if "margin" in warning]


def test_weights_are_selected_on_the_metric_that_decides(small):
    for metric, best in (("loss", np.argmin), ("accuracy", np.argmax)):
        settings = "activations=relu", "tune.learning_rates=", "train.learning_rate=0.1", "train.eval_every=2"
        runs = small.run(*settings, f"decision.metric={metric}", out=metric).study.runs.values()
        for run in runs:
            assert run.val.metrics[metric] == pytest.approx(run.curves.val[metric][best(run.curves.val[metric])])
        if metric == "loss":
            assert any(run.val.metrics["accuracy"] < max(run.curves.val["accuracy"]) for run in runs)


@pytest.mark.parametrize(
    ("hidden", "overrides", "width"),
    [(2176, [], 1448), (2176, ["budget.multiple_of=1"], 1451), (30, [], 20), (2176, ["budget.tolerance=0.001"], 1451)],
)
def test_a_gated_arm_gets_a_multiple_of_8_where_the_tolerance_allows(small, hidden, overrides, width):
    """Three matrices match two at two thirds of their width."""
    model = f"models=resmlp(width=16, depth=1, hidden={hidden}, bias=False)"
    plain, gated = small.plan(model, "activations=relu,swiglu", *overrides).manifest.arms
    assert (plain.width, gated.width) == (hidden, width)


def test_a_llama_on_a_text_gets_a_language_models_recipe(tmp_path):
    model = "models=llama(width=16, depth=1, heads=2)"
    plan = planned(write_text(tmp_path / "book.txt", 800_000), model, "activations=gelu,swiglu")
    settings, tokens = plan.manifest.settings, plan.manifest.data.tokens
    assert tokens["train"] / sum(tokens.values()) == pytest.approx(0.9, abs=0.01)
    assert max(settings.tune.learning_rates) < 0.05
    assert settings.train.beta2 < 0.999
    assert settings.train.clip
    for arm in plan.arms:
        train = arm.workload.train
        assert train.warmup > 0.1 * train.steps
        windows = min(train.eval_examples or np.inf, plan.manifest.data.n_val) * (1 + train.steps / train.eval_interval)
        evaluated = 64 * windows + tokens["val"] + tokens["test"]
        # A training step is about three forward passes.
        assert evaluated / (evaluated + 3 * 64 * train.batch_size * train.steps) < 0.25


@pytest.mark.parametrize(
    ("overrides", "counts"),
    [([], (5, 10, 20, 40)), (["seeds=7,8,9"], (3,)), (["seeds=range(10,22)", "decision.settle_at=4"], (4, 12))],
)
def test_seeds_are_sequential_unless_the_user_lists_them(overrides, counts):
    assert load_config(actbench.default_config(), overrides).settings.seed_counts == counts


@pytest.mark.parametrize(
    "override",
    [
        "train.optimizer=sgd",
        "train.optimizer=adam",
        f"ablations={json.dumps({'sgd': {'train.optimizer': 'sgd'}})}",
        f"tune.recipe={json.dumps({'train.optimizer': ['adamw', 'sgd']})}",
    ],
)
def test_a_decay_that_suits_adamw_never_reaches_an_optimiser_that_adds_it_to_the_gradient(override):
    trials = [trial for arm in planned("data.source=digits", override).arms for trial in arm.trials.values()]
    others = [trial.workload.train for trial in trials if trial.workload.train.optimizer != "adamw"]
    assert others
    assert {train.weight_decay for train in others} == {0}


def test_tuning_seeds_give_way_to_the_users_reported_ones():
    assert load_config(actbench.default_config(), ["seeds=0,1,3"]).settings.tune.seeds == (2, 4)


def test_pretrained_weights_get_fine_tuning_rates(tmp_path):
    weights = next(Path(__file__).parents[1].glob("models/llamas/*/config.json")).parent
    np.save(tmp_path / "tokens.npy", np.random.default_rng(0).integers(32, size=20_000))
    size = json.loads((weights / "config.json").read_text())["vocab_size"]
    data = f"data.source={tmp_path / 'tokens.npy'}", f"data.vocab_size={size}"
    plan = planned(*data, f"models=llama(pretrained={str(weights)!r}, context=8)", "activations=swiglu,geglu")
    settings = plan.manifest.settings
    assert max(settings.train.learning_rate, *settings.tune.learning_rates) <= 1e-3
