"""How much a run validates when the config leaves that to `train.eval_share`."""

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.small import ONE_ARM

AUTO = ("train.eval_every=None", "train.eval_share=0.1", "train.batch_size=100")


def write_rows(small, val, positives=None):
    rng = np.random.default_rng(0)
    arrays = {}
    for split, size in (("train", 600), ("val", val), ("test", 50)):
        labels = rng.permutation(np.arange(size) < (positives if positives and split == "val" else size // 2))
        arrays |= {f"y_{split}": labels.astype(int), f"x_{split}": rng.normal(size=(size, 6)) + labels[:, None]}
    small.write_data(**arrays)


def evaluations(arm):
    train = arm.workload.train
    return train.eval_every, train.eval_examples, train.score_examples


@pytest.mark.parametrize(
    ("val", "steps", "expected"),
    [
        (1000, 1000, (None, None, None)),  # A tenth of 3 * 1000 * 100 is 30,000 examples, and 21 * 1000 fit.
        (2000, 1000, (100, None, None)),
        (9000, 1000, (100, 30_000 // 11, None)),
        (9000, 220, (44, 6600 // 6, 3300)),
        (9000, 10, (10, None, 1024)),
        (200, 100, (25, None, None)),  # Each evaluation takes as long as one of 512 examples.
    ],
)
def test_evaluations_become_smaller_and_then_rarer(small, val, steps, expected):
    write_rows(small, val)
    arms = small.plan(*AUTO, f"train.steps={steps}", "activations=relu,swiglu").arms
    assert [evaluations(arm) for arm in arms] == [expected] * 2


def test_the_share_is_in_no_run_id_and_yields_to_the_users_own_keys(small):
    write_rows(small, 9000)

    def keys(*overrides):
        return small.plan(
            *AUTO, "train.steps=1000", "tune.recipe={'train.beta2': [0.9, 0.99]}", *overrides
        ).specs.keys()

    assert keys() == keys("train.eval_share=None", "train.eval_every=100", "train.eval_examples=2727")
    assert keys("train.eval_every=7") == keys("train.eval_every=7", "train.eval_share=None")


def test_measuring_batch_statistics_counts_as_evaluation(small):
    write_rows(small, 9000)
    (arm,) = small.plan(*AUTO, *ONE_ARM, "train.steps=1000", "models=mlp(width=24, norm=batch)").arms
    assert evaluations(arm) == (100, 30_000 // 11 - 600, None)


def test_a_rare_class_stays_among_the_examples(small):
    write_rows(small, 9000, positives=60)
    (arm,) = small.plan(*AUTO, *ONE_ARM, "train.steps=10", "data.task=binary").arms
    assert evaluations(arm) == (10, None, 4500)


def test_ablations_and_rungs_are_scored_on_the_same_examples_as_the_rest(small):
    write_rows(small, 9000)
    short = (*AUTO, *ONE_ARM, "train.steps=100")
    ablated = small.plan(*short, "ablations={'long': {'train.steps': 1000}}").arms
    assert [evaluations(arm) for arm in ablated] == [(100, None, 1500)] * 2
    rungs = small.plan(*short, "ladder={'S': {}, 'L': {'train.steps': 1000}}").arms
    assert [evaluations(arm) for arm in rungs] == [(100, 1500, None), (100, 2727, None)]


def test_a_short_runs_score_and_predictions_are_of_the_same_examples(small):
    write_rows(small, 9000)
    results = small.run(*AUTO, *ONE_ARM, "train.steps=220", "seeds=5", "data.task=classification")
    ((run_id, run),) = results.study.runs.items()
    logits, targets = results.predictions(run_id, "val")
    assert (run.initial_val.n, run.val.n, len(targets)) == (1100, 3300, 3300)
    assert run.val.metrics["loss"] == pytest.approx(-log_softmax(logits, 1)[np.arange(3300), targets].mean(), rel=1e-5)
