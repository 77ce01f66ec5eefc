import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as reference

from actbench.errors import InputError
from actbench.tasks.heads import Binary, Classification, Language
from actbench.tasks.metrics import example_count, summarise


def score(task, outputs, y):
    return summarise(task.scores(jnp.asarray(outputs, jnp.float32), jnp.asarray(y)), task.metrics)


def test_classification_agrees_with_scikit_learn(rng):
    outputs, y = rng.normal(size=(50, 4)), rng.integers(0, 4, 50)
    expected = {
        "accuracy": reference.accuracy_score(y, outputs.argmax(1)),
        "loss": reference.log_loss(y, softmax(outputs, axis=1)),
    }
    assert score(Classification((0.25,) * 4), outputs, y) == pytest.approx(expected, rel=1e-5)


def test_binary_agrees_with_scikit_learn(rng):
    logits, y = rng.normal(size=50), rng.integers(0, 2, 50)
    expected = {
        "accuracy": reference.accuracy_score(y, logits > 0),
        "auc": reference.roc_auc_score(y, logits),
        "loss": reference.log_loss(y, expit(logits)),
    }
    assert score(Binary(0.5), logits[:, None], y) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("task", "outputs", "loss", "slope"),
    [
        (Classification((0.5, 0.5)), [[-1e4, 1e4]], 2e4, [[-1, 1]]),
        (Binary(0.5), [[1e4]], 1e4, [[1]]),
        (Binary(0.5), [[0.0]], np.log(2), [[0.5]]),
    ],
)
def test_fused_losses_keep_their_value_and_slope_at_extremes(task, outputs, loss, slope):
    value, gradient = jax.value_and_grad(task.loss)(jnp.array(outputs), jnp.array([0]))
    assert value == pytest.approx(loss)
    np.testing.assert_allclose(gradient, slope)


@pytest.mark.parametrize("task", [Classification((0.5, 0.5)), Binary(0.5)])
def test_nan_outputs_earn_no_accuracy(task):
    assert score(task, np.full((4, task.out_dim), np.nan), np.array([0, 0, 1, 1]))["accuracy"] == 0


def test_language_leaves_out_padding(rng):
    task, outputs, y = Language((0.25,) * 4), rng.normal(size=(3, 2, 4)), np.array([[0, 3], [2, -1], [-1, -1]])
    probabilities = softmax(outputs, axis=-1)[[0, 0, 1], [0, 1, 0], [0, 3, 2]]
    found = score(task, outputs, y)
    assert found["perplexity"] == pytest.approx(probabilities.prod() ** (-1 / 3), rel=1e-5)
    assert task.loss(jnp.asarray(outputs), y) == pytest.approx(-np.log(probabilities).mean(), rel=1e-5)
    assert example_count(task.scores(jnp.asarray(outputs), y)) == 3


@pytest.mark.parametrize("task", ["classification", "binary"])
def test_the_constant_predictor_scores_the_entropy_of_the_labels(load_arrays, rng, task):
    data = load_arrays({"x": rng.normal(size=(100, 2)), "y": np.arange(100) < 25}, task=task).training
    found = score(data.task, data.task.constant_outputs(data.train.y), data.train.y)
    assert found["accuracy"] == 0.75
    assert found["loss"] == pytest.approx(-0.25 * np.log(0.25) - 0.75 * np.log(0.75))


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize(
    ("head", "low", "high"), [("identity", -5e3, 9e3), ("softplus", 0, 700), ("softplus", 0, 1e-3), ("tanh", -0.2, 1)]
)
def test_rmse_is_in_the_targets_units_under_every_head(load_arrays, rng, head, low, high, scale):
    y, y_val = rng.uniform(low, high, (2, 40))
    x = rng.normal(size=(40, 2))
    arrays = {"x_train": x, "y_train": y, "x_val": x, "y_val": y_val}
    data = load_arrays(arrays, head=head, scale=scale, test_fraction=0).training
    found = score(data.task, data.task.constant_outputs(data.val.y), data.val.y)
    assert found["rmse"] == pytest.approx(reference.root_mean_squared_error(y_val, np.full(40, y.mean())), rel=1e-5)


def test_a_large_offset_costs_no_precision_and_perfect_predictions_score_zero(load_arrays, rng):
    y = 1e9 + rng.normal(size=50)
    data = load_arrays({"x": rng.normal(size=(50, 2)), "y": y}, val_fraction=0, test_fraction=0).training
    assert score(data.task, np.zeros((50, 1)), data.train.y)["rmse"] == pytest.approx(y.std(), rel=1e-5)
    assert score(data.task, data.train.y, data.train.y) == {"rmse": 0, "loss": 0}


def test_several_targets_keep_their_own_units(load_arrays, rng):
    y = rng.normal(size=(50, 2)) * [1, 1000]
    data = load_arrays({"x": rng.normal(size=(50, 2)), "y": y}, val_fraction=0, test_fraction=0).training
    found = score(data.task, np.zeros((50, 2)), data.train.y)
    assert found == pytest.approx({"rmse": np.sqrt(y.var(axis=0).mean()), "loss": 1}, rel=1e-5)


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (["a", "b"] * 30, "classification"),
        ([True, False] * 30, "classification"),
        ([-1.0, 1.0] * 30, "classification"),
        (np.eye(3)[np.arange(60) % 3], "classification"),
        (np.arange(60) % 3 / 2, "regression"),
        (np.arange(60) ** 2, "regression"),
        ([120, 95, 310, 77, 201, 150, 99, 180], "regression"),
    ],
)
def test_the_task_is_inferred(load_arrays, rng, y, task):
    assert load_arrays({"x": rng.normal(size=(len(y), 2)), "y": y}).training.task.name == task


@pytest.mark.parametrize(
    ("y", "settings", "message"),
    [
        (np.arange(60) % 30, {}, "classes or amounts. Set data.task"),
        (np.arange(60) ** 2, {"task": "classification"}, "a class of its own"),
        (np.ones(60), {}, "only one class, '1'"),
        (np.full(60, 0.5), {}, "0.5 in every training row"),
        (np.arange(60) % 3, {"task": "binary"}, "two classes, and there are 3"),
        (np.arange(60) < 1, {"task": "binary"}, "AUC is undefined"),
        (np.arange(60) / 2, {"task": "classification"}, r"y\[1\]: the target 0.5 is not a whole number"),
        (["a", "b"] * 30, {"task": "regression"}, "'a' is text"),
        (["a", "b"] * 30, {"head": "tanh"}, "data.head: tanh is an output for regression"),
        (2.5 - np.arange(60), {"head": "softplus"}, r"y\[3\]: the target -0.5 is outside the range of the softplus"),
        (np.arange(60) / 40, {"head": "tanh"}, r"y\[41\]: the target 1.025 is outside the range of the tanh"),
        (np.arange(60) * 1e30, {}, "another unit"),
        (np.arange(60) % 2, {"task": "language"}, "suits classification or binary or regression, not language"),
    ],
)
def test_targets_that_do_not_suit_are_refused(load_arrays, rng, y, settings, message):
    with pytest.raises(InputError, match=message):
        load_arrays({"x": rng.normal(size=(60, 2)), "y": y}, **settings)
