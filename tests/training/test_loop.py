import dataclasses
import itertools
import threading

import jax
import numpy as np
import pytest

from actbench.data import Split
from actbench.tasks.metrics import summarise
from actbench.training import evaluation
from actbench.training.checkpoints import Checkpoints
from actbench.training.loop import Pack, train
from actbench.training.probes import Prober
from actbench.training.program import Program
from actbench.training.workload import Job
from tests.small import ONE_ARM, arrays
from tests.training.stopping import trained

pytestmark = pytest.mark.usefixtures("quick_compilation")


def pack_of(small, stack, rates, *overrides):
    (arm,) = small.plan(*ONE_ARM, *overrides).arms
    workload, job = arm.job(arm.record.swap, 0)
    return Pack(Program(workload, stack), [Job(str(rate), 5, rate, job.hyperparameters) for rate in rates])


def assert_identical(first, second):
    assert first.record == second.record
    jax.tree.map(np.testing.assert_array_equal, first.weights, second.weights)


@pytest.mark.parametrize("stack", [None, 2])
def test_a_stopped_run_continues_bit_identically(small, tmp_path, stack):
    small.write_data(**{name: arrays()[name][:10] for name in ("x_train", "y_train")})
    overrides = ("models=mlp(width=24, dropout=0.3)", "train.steps=12", "train.batch_size=2", "train.eval_every=1")
    pack = pack_of(small, stack, [0.01, 0.003][: stack or 1], *overrides)
    whole, _ = trained(pack, tmp_path / "whole")
    assert trained(pack, tmp_path / "cut", stop_at=7)[0] is None
    continued, steps = trained(pack, tmp_path / "cut")
    assert steps == [8, 9, 10, 11, 12]
    for pair in zip(whole, continued, strict=True):
        assert pair[0].record.status == "done"
        assert_identical(*pair)


@pytest.mark.parametrize("damage", ["empty folder", "cut short"])
def test_an_unfinished_checkpoint_is_passed_over(small, tmp_path, caplog, damage):
    pack, folder = pack_of(small, None, [0.01]), tmp_path / "cut"
    trained(pack, folder, stop_at=10)
    if damage == "empty folder":
        (folder / "30").mkdir()
    else:
        trained(pack, folder, stop_at=30)
        for file in (folder / "30").rglob("d/*"):
            file.write_bytes(file.read_bytes()[:20])
    assert trained(pack, folder, stop_at=20)[1] == [20]
    assert "step 30 is incomplete" in caplog.text
    continued, steps = trained(pack, folder)
    assert steps == [30, 40]
    assert_identical(continued[0], trained(pack, tmp_path / "whole")[0][0])


@pytest.mark.slow
def test_a_stacked_run_ignores_its_neighbours_and_follows_the_solo_run(small, tmp_path):
    overrides = ("models=mlp(width=24, dropout=0.1)", "activations=tanh", "train.clip=0.5", "train.steps=20")
    with jax.default_matmul_precision("highest"):
        calm = pack_of(small, 3, [1e-3, 1e-2, 3e-2], *overrides)
        wild = Pack(calm.program, [Job("wild", 9, 1e38, calm.jobs[0].hyperparameters), calm.jobs[1]])
        beside_calm, beside_wild = trained(calm, tmp_path)[0][1], trained(wild, tmp_path)[0]
        (solo,), _ = trained(pack_of(small, None, [1e-2], *overrides), tmp_path)
    assert beside_wild[0].record.status == "diverged"
    assert_identical(beside_calm, beside_wild[1])
    for name, array in solo.weights.items():
        np.testing.assert_allclose(beside_calm.weights[name], array, atol=1e-4)


def test_no_time_is_spent_on_a_run_once_it_is_not_finite(small, tmp_path):
    (outcome,), steps = trained(pack_of(small, None, [1e30]), tmp_path)
    assert (outcome.record.status, outcome.record.diverged_step, steps) == ("diverged", 1, [10])
    assert outcome.weights is None


def test_a_finite_run_that_ends_far_above_its_start_has_diverged(small, tmp_path):
    (outcome,), _ = trained(pack_of(small, None, [1e9], "activations=tanh"), tmp_path)
    record = outcome.record
    assert (record.status, record.diverged_step) == ("diverged", 40)
    assert record.final_loss > 10 * record.initial_loss


@pytest.mark.parametrize("select", ["best", "last"])
def test_the_kept_weights_are_the_ones_that_were_scored(small, tmp_path, select):
    pack = pack_of(small, None, [0.1], f"train.select={select}", "train.select_metric=loss", "train.steps=205")
    (outcome,), _ = trained(pack, tmp_path)
    curves, network, data = outcome.record.curves, pack.program.network, pack.program.workload.data
    best = int(np.argmin(curves.val["loss"]))
    assert curves.step[best] < curves.step[-1] == 205
    assert outcome.record.selected_step == curves.step[best if select == "best" else -1]
    logits = np.asarray(network.module(network.from_named(outcome.weights))(data.inputs(data.val.x)), np.float64)
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(45), data.val.y]
    assert outcome.record.val.metrics["loss"] == pytest.approx(losses.mean(), rel=2e-3)


def test_the_last_batch_of_an_evaluation_counts_once(small, monkeypatch):
    monkeypatch.setattr(evaluation, "evaluation_batch_size", lambda workload: 4)
    pack = pack_of(small, None, [0.01])
    program, data = pack.program, pack.program.workload.data
    weights, x = program.init(pack.jobs).weights, data.val.x[:5]
    labels = np.array(program.network.apply(jax.tree.map(lambda a: a[0], weights), data.inputs(x))[0].argmax(axis=1))
    labels[-1] = (labels[-1] + 1) % 3
    columns = program.evaluate(weights, Split(x, labels)).columns
    assert columns["correct"].shape == (1, 5)
    assert summarise(columns, ["accuracy"])["accuracy"] == [0.8]


@pytest.mark.slow
def test_a_few_large_steps_leave_no_stale_batch_statistics(small, tmp_path):
    pack = pack_of(small, None, [0.5], "models=mlp(width=24, depth=6, norm=batch)", "train.steps=4")
    record = trained(pack, tmp_path)[0][0].record
    assert record.val.metrics["loss"] < 2 * record.initial_val.metrics["loss"]
    assert record.status == "done"


@pytest.mark.parametrize(("select", "status"), [("best", "done"), ("last", "diverged")])
def test_with_batch_statistics_an_evaluation_that_overflows_is_passed_over(
    small, tmp_path, monkeypatch, select, status
):
    overrides = ("models=mlp(width=24, norm=batch)", f"train.select={select}")
    constant = small.plan(*ONE_ARM, *overrides).manifest.data.constant_val
    pack = dataclasses.replace(pack_of(small, None, [0.01], *overrides), constant_val=constant)
    to_score, calls = pack.program.to_score, itertools.count()

    def overflowing(weights):
        """Only the evaluation after step 20 is finite."""
        measured = to_score(weights)
        return (
            measured
            if next(calls) == 2
            else measured._replace(state=jax.tree.map(lambda a: a * np.nan, measured.state))
        )

    monkeypatch.setattr(pack.program, "to_score", overflowing)
    record = trained(pack, tmp_path)[0][0].record
    assert (record.status, record.selected_step) == (status, 20 if status == "done" else None)
    assert record.curves.val["loss"][0] == pytest.approx(constant.metrics["loss"], rel=1e-5)
    assert record.curves.val["loss"][1] < constant.metrics["loss"]


@pytest.mark.parametrize("stop_at", [20, 40])
def test_a_stop_in_the_middle_of_a_validation_loses_nothing(small, tmp_path, monkeypatch, stop_at):
    monkeypatch.setattr(evaluation, "evaluation_batch_size", lambda workload: 16)
    pack, stop = pack_of(small, None, [0.1]), threading.Event()
    (whole,), _ = trained(pack, tmp_path / "whole")
    chunk = pack.program.chunk

    def stopping(state, indices, start, steps):
        if start + steps == stop_at:
            stop.set()
        return chunk(state, indices, start, steps)

    with monkeypatch.context() as patch:
        patch.setattr(pack.program, "chunk", stopping)
        assert train(pack, Checkpoints(tmp_path / "cut"), stop, lambda step: None) is None
    (continued,), steps = trained(pack, tmp_path / "cut")
    assert steps == list(range(stop_at, 41, 10))
    assert_identical(whole, continued)


@pytest.mark.parametrize("rate", [0.1, 1e30])
def test_reading_results_a_chunk_late_changes_no_record(small, tmp_path, rate):
    pack = pack_of(small, None, [rate])
    pack = dataclasses.replace(pack, prober=Prober(pack.program))
    pack.program.chunks_ahead = 0
    (prompt,), steps = trained(pack, tmp_path / "prompt")
    pack.program.chunks_ahead = 1
    (late,), late_steps = trained(pack, tmp_path / "late")
    assert late_steps == steps
    assert_identical(prompt, late)
    if prompt.record.status == "done":
        assert trained(pack, tmp_path / "cut", stop_at=10) == (None, [10, 20])
        assert_identical(prompt, trained(pack, tmp_path / "cut")[0][0])
