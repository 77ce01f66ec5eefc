"""Users' metrics and macro F1: their values, and their part in selecting, deciding and reporting."""

import json
import subprocess
import sys

import numpy as np
import pytest
from sklearn import metrics

import actbench
from actbench.report import FORMATS
from actbench.report.publishing import publish
from tests.small import ONE_ARM


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["solo", "stacked"])
def test_added_metrics_agree_with_scikit_learn_on_the_predictions(own, packing):
    results = own.run(*ONE_ARM, "data.metrics=macro_f1,top(k=2),accuracy", f"execution.packing={packing}", test=True)
    for run in json.loads(results.report("json"))["runs"]:
        for split in ("val", "test"):
            logits, y = results.predictions(run["id"], split)
            assert run[split]["macro_f1"] == pytest.approx(metrics.f1_score(y, logits.argmax(1), average="macro"))
            assert run[split]["top(k=2)"] == pytest.approx(metrics.top_k_accuracy_score(y, logits, k=2))


@pytest.mark.parametrize("head", ["identity", "softplus"])
@pytest.mark.slow
def test_a_regressions_metric_and_predictions_are_in_the_targets_units(own, head):
    results = own.run(*ONE_ARM, "data.source=line", "data.metrics=mae", f"data.head={head}", "seeds=5")
    (run,) = results.runs.itertuples()
    predicted, y = results.predictions(run.id, "val")
    assert 940 < y.min() < y.max() < 1060
    assert run.val_rmse == pytest.approx(metrics.root_mean_squared_error(y, predicted), rel=1e-3)
    assert run.val_mae == pytest.approx(metrics.mean_absolute_error(y, predicted), rel=1e-3)


@pytest.mark.slow
def test_on_text_a_metric_leaves_out_the_padding(own):
    (own.root / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 7)
    model = "models=transformer(width=8, depth=1, heads=2, context=6)"
    text = "data.source=text.txt", "data.split=random", "data.tokenizer=None", "data.val_fraction=0.2"
    results = own.run(*ONE_ARM, *text, model, "data.metrics=error", "seeds=5")
    (run,) = results.runs.itertuples()
    logits, y = results.predictions(run.id, "val")
    assert (len(y), run.val_n % 6) == (run.val_n, 2)
    assert run.val_error == pytest.approx(1 - run.val_accuracy) == np.mean(logits.argmax(1) != y)
    assert len(results.predictions(run.id, "train").targets) == results.study.manifest.data.n_train


@pytest.mark.slow
def test_the_error_rate_selects_and_decides_as_accuracy_does(own):
    by_error = ("data.metrics=error", "decision.metric=error", "train.select_metric=error")
    ours, plain = own.run(*by_error, test=True), own.run(test=True, out="plain")
    assert list(ours.runs.selected_step) == list(plain.runs.selected_step)
    assert list(ours.arms.learning_rate) == list(plain.arms.learning_rate)
    for name in ("difference", "low", "high", "joint_low", "p"):
        np.testing.assert_allclose(ours.comparisons[name], plain.comparisons[name], atol=1e-9)
    assert ours.comparisons.difference.any()
    assert all("error" in ours.report(format) for format in FORMATS)

    publish(own.out, own.root / "copy")
    script = "import actbench, sys; print(actbench.load('copy').report('json')); assert 'jax' not in sys.modules"
    printed = subprocess.run([sys.executable, "-c", script], cwd=own.root, capture_output=True, check=True).stdout
    assert json.loads(printed)["comparisons"] == json.loads(ours.report("json"))["comparisons"]


def test_the_declared_direction_is_followed(own):
    results = own.run(*ONE_ARM, "data.metrics=error_as_gain", "train.select_metric=error_as_gain", "seeds=5")
    (run,) = results.study.runs.values()
    curve = run.curves.val["error_as_gain"]
    assert min(curve) < run.val.metrics["error_as_gain"] == pytest.approx(max(curve), rel=1e-5)


def test_macro_f1_decides_with_an_interval_over_the_test_examples(own):
    found = own.run("data.metrics=macro_f1", "decision.metric=macro_f1", "tune.learning_rates=", test=True)
    (row,) = found.comparisons.query("split == 'test'").itertuples()
    assert row.difference == pytest.approx(found.arms.test_macro_f1.diff().iloc[1])
    assert row.joint_low <= row.low < row.high <= row.joint_high


def test_a_metric_that_fails_on_a_sound_model_is_a_crash_and_no_divergence(own):
    (own.root / "more.py").write_text(
        "import actbench, jax.numpy as jnp\n@actbench.metric(higher_is_better=True)\ndef fragile(outputs, y):\n"
        "    return jnp.sqrt(5 - outputs.max(axis=-1))"
    )
    with pytest.raises(actbench.ActbenchError, match=r"crashed.*the metric fragile .* is not finite at step"):
        own.run(*ONE_ARM, "plugins=more.py", "data.metrics=fragile", "train.learning_rate=0.1")


def test_test_predictions_wait_for_the_look_of_that_run(own):
    results = own.run(*ONE_ARM, "seeds=5")
    with pytest.raises(actbench.InputError, match="held back"):
        results.predictions(results.runs.id[0], "test")
    assert not results.study.looks
    own.run(*ONE_ARM, "seeds=5", test=True)
    later = own.run(*ONE_ARM, "seeds=5,6")
    assert later.predictions(later.runs.id[0], "test").outputs.shape == (50, 3)
    with pytest.raises(actbench.InputError, match="held back"):
        later.predictions(later.runs.id[1], "test")
    own.write_data(y_test=np.arange(50) % 3)
    with pytest.raises(actbench.InputError, match="held back"):
        actbench.load(own.out).predictions(later.runs.id[0], "test")
