import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from actbench.tasks.heads import Language
from actbench.tasks.metrics import METRICS, example_count, summarise


def test_counts_weigh_entries():
    columns = {"loss": np.log([2.0, 16.0]), "correct": np.array([1.0, 0.0]), "count": np.array([3, 1])}
    found = summarise(columns, ["accuracy", "perplexity"])
    assert found == pytest.approx({"accuracy": 0.75, "perplexity": (2**3 * 16) ** 0.25})
    assert example_count(columns) == 4


def test_rmse_and_psnr_come_from_the_mean_squared_error():
    found = summarise({"squared_error": np.array([0.0, 0.02])}, ["rmse", "psnr"])
    assert found == pytest.approx({"rmse": 0.1, "psnr": 20.0})
    assert summarise({"squared_error": np.zeros(3)}, ["psnr"])["psnr"] == 200


def test_auc_agrees_with_scikit_learn_on_ties_and_leading_axes():
    rng = np.random.default_rng(0)
    labels = rng.random((2, 3, 60)) < 0.3
    logits = (labels + rng.normal(size=labels.shape)).round()
    expected = [roc_auc_score(*pair) for pair in zip(labels.reshape(6, -1), logits.reshape(6, -1), strict=True)]
    found = summarise({"logit": logits, "label": labels}, ["auc"])["auc"]
    np.testing.assert_allclose(found, np.reshape(expected, (2, 3)))


def test_auc_of_one_class_is_undefined():
    assert np.isnan(summarise({"logit": np.arange(3.0), "label": np.ones(3, bool)}, ["auc"])["auc"])


@pytest.mark.parametrize("name", sorted(METRICS.keys() - {"macro_f1"}))
def test_rows_are_reduced_apart_and_nan_is_not_hidden(name):
    values = np.array([[0.1, 0.7, 0.4], [0.1, np.nan, 0.4]])
    columns = dict.fromkeys(("loss", "correct", "squared_error", "logit", "bytes"), values)
    columns["label"] = np.array([[0, 1, 0], [0, 1, 0]])
    both = summarise(columns, [name])[name]
    assert both[0] == summarise({key: column[0] for key, column in columns.items()}, [name])[name]
    assert np.isnan(both[1])


def test_a_half_precision_column_adds_up_exactly():
    assert summarise({"correct": np.ones(100_000, np.float16)}, ["accuracy"])["accuracy"] == 1


def test_directions():
    assert {name for name, metric in METRICS.items() if metric.sign > 0} == {"accuracy", "auc", "macro_f1", "psnr"}


def test_macro_f1_agrees_with_scikit_learn_also_where_a_class_is_absent_or_never_predicted():
    rng = np.random.default_rng(0)
    target = rng.choice([0, 1, 2, 5], 60, p=[0.6, 0.2, 0.15, 0.05])
    predicted = np.stack([np.where(rng.random(60) < 0.6, target, rng.integers(4, size=60)), np.zeros(60, int), target])
    found = summarise({"predicted": predicted, "target": target}, ["macro_f1"])["macro_f1"]
    assert found == pytest.approx([f1_score(target, row, average="macro") for row in predicted])


def test_a_token_is_correct_where_it_is_the_first_largest_logit():
    rng = np.random.default_rng(0)
    logits, y = rng.integers(3, size=(200, 7, 5)).astype(np.float32), rng.integers(5, size=(200, 7))
    found = Language((0.2,) * 5).scores(logits, y)["correct"]
    np.testing.assert_allclose(found, (logits.argmax(axis=-1) == y).mean(axis=-1), atol=1e-6)
