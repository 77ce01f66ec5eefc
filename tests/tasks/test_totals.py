"""Metrics that are reduced on the device agree with scikit-learn's and NumPy's."""

import jax
import numpy as np
import pytest
from sklearn import metrics

from actbench.tasks.heads import Binary, Classification, Field, Language, Regression
from actbench.tasks.scoring import Scorer, merit, metrics_of, totals_of


def reduced(scorer, outputs, y):
    """`outputs` has a row for each run. Returns each run's metrics, and its merit in each."""
    totals = jax.jit(jax.vmap(lambda outputs: totals_of(scorer, scorer.columns(outputs, y))))(outputs)
    merits = {name: np.asarray(merit(scorer.metrics[name], totals)) for name in scorer.names}
    found = metrics_of(scorer, jax.device_get(totals))
    for name, values in found.items():
        assert list(np.argsort(merits[name])) == list(np.argsort(scorer.metrics[name].sign * values)), name
    return found


def test_a_binary_tasks_metrics_with_tied_logits():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=3001)
    logits = np.round(rng.normal(size=(3, 3001)) + [[0.2], [1.0], [0.5]] * (y - 0.5), 1).astype(np.float32)
    found = reduced(Scorer.of(Binary(0.5), {"macro_f1": None}), logits[..., None], y)
    assert list(found["accuracy"]) == [np.mean((row > 0) == y) for row in logits]
    assert found["auc"] == pytest.approx([metrics.roc_auc_score(y, row) for row in logits], rel=1e-6)
    assert found["macro_f1"] == pytest.approx(
        [metrics.f1_score(y, row > 0, average="macro") for row in logits], rel=1e-6
    )
    assert found["loss"] == pytest.approx(
        [metrics.log_loss(y, 1 / (1 + np.exp(-row.astype(float)))) for row in logits], rel=1e-6
    )


def test_macro_f1_leaves_out_a_class_that_never_occurs():
    rng = np.random.default_rng(0)
    y, logits = (
        rng.integers(3, size=200),
        rng.normal(size=(2, 200, 5)).astype(np.float32) - np.float32([0, 0, 0, 0, 99]),
    )
    found = reduced(Scorer.of(Classification((0.2,) * 5), {"macro_f1": None}), logits, y)
    assert found["macro_f1"] == pytest.approx(
        [metrics.f1_score(y, row.argmax(1), average="macro") for row in logits], rel=1e-6
    )


def test_a_short_window_of_text_counts_by_its_tokens():
    rng = np.random.default_rng(0)
    y, logits = np.array([[0, 1, 2, 1], [2, -1, -1, -1]]), rng.normal(size=(2, 2, 4, 3)).astype(np.float32)
    losses = (
        np.log(np.exp(logits).sum(-1))
        - np.take_along_axis(logits, np.broadcast_to(y[..., None], (2, 2, 4, 1)), -1)[..., 0]
    )
    found = reduced(Scorer(Language((1 / 3,) * 3)), logits, y)
    assert found["perplexity"] == pytest.approx(np.exp(losses[:, y >= 0].mean(1)), rel=1e-6)


@pytest.mark.parametrize(("kind", "unit"), [(Regression, 1e-17), (Regression, 1e18), (Field, 0.5)])
def test_squared_errors_survive_units_at_the_ends_of_float32(kind, unit):
    errors = np.random.default_rng(0).uniform(1, 2, size=(2, 5000, 1)).astype(np.float32) * np.float32([[[2]], [[1]]])
    found = reduced(Scorer(kind("identity", (unit,), (0.0,), (0.0,))), errors, np.zeros((5000, 1), np.float32))
    assert found["rmse"] == pytest.approx(
        unit * np.sqrt(np.mean(errors.astype(float) ** 2, axis=(1, 2))), rel=1e-5, abs=0
    )
