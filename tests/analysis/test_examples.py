import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from actbench.analysis.jackknife import by_passage, leave_out, sample_noise
from actbench.tasks.metrics import METRICS
from scripts.support.tables import coverage, in_groups, in_time


def noise(metric, ours, theirs, text=False):
    return sample_noise(*([leave_out(METRICS[metric], run, text) for run in arm] for arm in (ours, theirs)))


def test_for_a_mean_it_is_the_example_component_of_a_two_way_analysis_of_variance():
    rng, seeds, examples = np.random.default_rng(0), 6, 300
    table = rng.normal(size=(seeds, 1)) + rng.normal(size=examples) + 2 * rng.normal(size=(seeds, examples))
    difficulty = 10 * rng.normal(size=examples)
    found = noise("loss", [{"loss": difficulty + row} for row in table], [{"loss": difficulty}] * seeds)
    residuals = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
    interaction = np.square(residuals).sum() / ((seeds - 1) * (examples - 1))
    between_examples = seeds * table.mean(axis=0).var(ddof=1)
    assert found.variance == pytest.approx((between_examples - interaction) / seeds / examples)


def test_the_shortcut_equals_scoring_again_without_each_example():
    rng = np.random.default_rng(0)
    values, counts = rng.random(12), rng.integers(1, 9, 12)
    rmse = leave_out(METRICS["rmse"], {"loss": values, "squared_error": values}, text=False)
    assert rmse == pytest.approx([np.delete(values, index).mean() ** 0.5 for index in range(12)])
    perplexity = leave_out(METRICS["perplexity"], {"loss": values, "count": counts}, text=True)
    means = [np.average(np.delete(values, index), weights=np.delete(counts, index)) for index in range(12)]
    assert perplexity == pytest.approx(np.exp(means))


def test_auc_is_scored_again_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    labels = np.arange(30) % 2
    logits = labels + rng.normal(size=30)
    found = leave_out(METRICS["auc"], {"loss": logits, "logit": logits, "label": labels}, text=False)
    expected = [roc_auc_score(np.delete(labels, index), np.delete(logits, index)) for index in range(30)]
    assert sorted(found) == pytest.approx(sorted(expected))


def test_blocks_of_text_see_the_variance_that_single_windows_miss():
    rng, passages, length = np.random.default_rng(0), 1000, 10
    ours = [{"loss": np.repeat(rng.normal(size=passages), length)}] * 2
    theirs = [{"loss": np.zeros(passages * length)}] * 2
    assert noise("loss", ours, theirs, text=True).variance == pytest.approx(1 / passages, rel=0.35)
    assert noise("loss", ours, theirs).variance == pytest.approx(1 / passages / length, rel=0.15)


def test_there_is_no_estimate_from_one_example_or_one_positive():
    assert noise("loss", [{"loss": np.ones(1)}] * 2, [{"loss": np.zeros(1)}] * 2) is None
    run = {"loss": np.ones(5), "logit": np.arange(5.0), "label": np.array([0, 0, 1, 0, 0])}
    assert noise("auc", [run] * 2, [run] * 2) is None


@pytest.mark.parametrize("windows", [7, 500, 9553])
def test_scores_joined_by_passage_give_the_same_jackknife_however_often_they_are_joined(windows):
    rng, metric = np.random.default_rng(0), METRICS["bits_per_byte"]
    columns = {name: rng.uniform(1, 3, windows).astype(np.float32) for name in ("loss", "bytes")}
    columns["count"] = rng.integers(1, 65, windows).astype(np.int32)
    once = metric.needed(by_passage(columns))
    assert len(once["loss"]) == {7: 7, 500: 22, 9553: 97}[windows]
    for joined in (once, by_passage(once)):
        assert leave_out(metric, joined, True) == pytest.approx(leave_out(metric, columns, True), rel=1e-12)


@pytest.mark.parametrize("metric", ["loss", "auc"])
def test_whole_blocks_are_left_out(metric):
    rng = np.random.default_rng(0)
    blocks, labels = rng.permutation(np.repeat(np.arange(8), np.arange(3, 11))), np.arange(52) % 2
    logits = labels + rng.normal(size=52)
    columns = METRICS[metric].needed({"loss": logits, "logit": logits, "label": labels, "block": blocks})
    score = roc_auc_score if metric == "auc" else lambda _, values: values.mean()
    expected = [score(labels[blocks != block], logits[blocks != block]) for block in range(8)]
    assert sorted(leave_out(METRICS[metric], columns, text=False)) == pytest.approx(sorted(expected))


@pytest.mark.parametrize("draw", [in_groups(20), in_time(2000, 0.9)], ids=["groups", "time"])
def test_an_interval_over_blocks_covers_where_one_over_single_rows_does_not(draw):
    assert coverage(draw, 500, blocked=True) == pytest.approx(0.95, abs=0.03)
    assert coverage(draw, 500, blocked=False) < 0.6
