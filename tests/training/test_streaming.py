"""Data that the device does not hold, and validation on a part of the split."""

import _thread

import numpy as np
import pytest
from scipy import stats

import actbench
from actbench.analysis.curves import reach
from actbench.analysis.results import Analysis
from actbench.data import memory
from actbench.tasks.metrics import METRICS
from actbench.training.batches import BatchOrder, permuted, read_ahead
from actbench.training.evaluation import Stopped, Validator
from actbench.training.program import Program
from tests.small import ONE_ARM, arrays, results_of


@pytest.mark.parametrize("size", [1, 2, 3, 5, 64, 65, 1000, 70_001])
def test_a_computed_order_shows_every_example_once_in_each_epoch(size):
    rows = BatchOrder(size, 3, 7, True, computed=True).indices(0, size).ravel()
    for epoch in rows.reshape(3, size):
        assert np.array_equal(np.sort(epoch), np.arange(size))
    assert np.array_equal(BatchOrder(size, 3, 7, True, computed=True).indices(size - 1, 1).ravel(), rows[-3:])
    assert size < 64 or (rows[:size] != rows[size : 2 * size]).mean() > 0.9


def test_a_computed_order_is_uniform_beyond_32_bits():
    size = 3 * 2**40 + 1
    rows = BatchOrder(size, 100, 0, True, computed=True).indices(2**30, 200).ravel()
    assert len(np.unique(rows)) == len(rows)
    assert 0 <= rows.min() < 2**31 < rows.max() < size
    assert stats.kstest(rows / size, "uniform").pvalue > 1e-3
    assert abs(np.corrcoef(rows[1:], rows[:-1])[0, 1]) < 0.03


def test_seeds_put_an_example_at_every_position_equally_often():
    firsts = [permuted(np.arange(2), 6, (seed, 0)) @ [6, 1] for seed in range(1500)]
    counts = np.unique(firsts, return_counts=True)[1]
    assert len(counts) == 30
    assert stats.chisquare(counts).pvalue > 1e-3


def test_reading_ahead_keeps_the_order_and_stays_one_item_ahead():
    taken = []
    results = read_ahead(lambda item: 10 // (5 - item), (taken.append(item) or item for item in range(9)))
    assert [next(results), next(results)] == [2, 2]
    assert taken == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        list(results)


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        pytest.param(("execution.packing=stacked", "probes.enabled=true"), marks=pytest.mark.slow),
        pytest.param(("models=mlp(width=24, depth=2, norm=batch)", "profile.enabled=true"), marks=pytest.mark.slow),
    ],
)
def test_streamed_arrays_give_the_runs_of_resident_ones(small, monkeypatch, overrides):
    resident = small.run(*ONE_ARM, *overrides, test=True, out="resident").study
    monkeypatch.setattr(memory, "_MOST_COPIED_BYTES", 512)
    assert small.plan().arms[0].dataset.training.streamed
    streamed = small.run(*ONE_ARM, *overrides, test=True).study
    assert streamed.runs.keys() == resident.runs.keys()
    for run_id, run in streamed.runs.items():
        assert run.curves.train_loss == pytest.approx(resident.runs[run_id].curves.train_loss, rel=1e-4)
        assert run.val.metrics == pytest.approx(resident.runs[run_id].val.metrics, rel=1e-4)
    for key, test in streamed.tests.items():
        assert test.scores.metrics == pytest.approx(resident.tests[key].scores.metrics, rel=1e-4)


def test_training_validates_on_a_part_and_the_selected_weights_on_the_whole(small):
    results = small.run(*ONE_ARM, "train.eval_examples=12", "seeds=5")
    ((run_id, run),) = results.study.runs.items()
    outputs, targets = actbench.load(small.out).predictions(run_id, "val")
    losses = np.log(np.exp(outputs).sum(axis=1)) - outputs[np.arange(45), targets]
    part = small.plan().arms[0].dataset.training
    rows = [(part.val.x == row).all(axis=1).argmax() for row in part.val_subset(12).x]
    assert np.array_equal(targets, arrays()["y_val"])
    assert (run.initial_val.n, run.val.n, len(set(rows))) == (12, 45, 12)
    assert run.val.metrics["loss"] == pytest.approx(losses.mean(), rel=1e-5)
    at_selection = run.curves.val["loss"][run.curves.step.index(run.selected_step)]
    assert at_selection == pytest.approx(losses[rows].mean(), rel=1e-4)
    (cell,) = Analysis(results.study).groups[0].cells
    for name in ("loss", "accuracy"):
        curve = METRICS[name].sign * np.array(run.curves.val[name])
        first = run.curves.step[np.argmax(curve >= curve[run.curves.step.index(run.selected_step)])]
        assert reach(cell, cell, METRICS[name]).steps == first


def test_a_run_that_is_stopped_while_the_whole_split_is_scored_continues_from_its_last_step(small, monkeypatch):
    overrides = (*ONE_ARM, "train.eval_examples=12", "seeds=5")
    expected = small.run(*overrides, out="whole").study

    def interrupted(self, weights, stop):
        _thread.interrupt_main()
        assert stop.wait(60)
        raise Stopped

    with monkeypatch.context() as patch:
        patch.setattr(Validator, "on_whole_split", interrupted)
        with pytest.raises(KeyboardInterrupt):
            small.run(*overrides)
    monkeypatch.delattr(Program, "chunk")
    assert results_of(small.run(*overrides).study) == results_of(expected)
