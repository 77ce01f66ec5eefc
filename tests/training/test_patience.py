"""`train.patience`. The expected stop comes from the curve of the same run without it."""

import json

import jax
import numpy as np
import pytest

from actbench.analysis import curves
from actbench.errors import InputError
from actbench.training.loop import Pack
from actbench.training.probes import Prober
from tests.small import ONE_ARM
from tests.training.stopping import trained
from tests.training.test_loop import assert_identical, pack_of

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.slow]
RECIPE = ("train.steps=60", "train.eval_every=2", "train.schedule=constant", "train.select_metric=loss")
RATES = [0.1, 0.02, 1e-4]
"""The first two overfit, at different steps, and the last improves to the end."""


def expected_stop(record, patience, metric="loss", sign=-1):
    best, waited = -np.inf, 0
    for step, score in zip(record.curves.step[:-1], record.curves.val[metric], strict=False):
        best, waited = (sign * score, 0) if sign * score > best else (best, waited + 1)
        if waited == patience:
            return step
    return None


def alone(pack, folder):
    return [trained(Pack(pack.program, [job], prober=pack.prober), folder) for job in pack.jobs]


def probed(pack):
    return Pack(pack.program, pack.jobs, prober=Prober(pack.program))


def test_a_run_stops_where_its_whole_curve_says_and_takes_no_further_step(small, tmp_path):
    whole = alone(pack_of(small, None, RATES, *RECIPE), tmp_path)
    patient = alone(pack_of(small, None, RATES, *RECIPE, "train.patience=3"), tmp_path)
    stops = [expected_stop(run.record, 3) for (run,), _ in whole]
    assert stops[0] < stops[1]
    assert stops[2] is None
    for stop, ((full,), _), ((run,), steps) in zip(stops, whole, patient, strict=True):
        count = (stop or 60) // 2
        assert (run.record.stopped_step, steps[-1]) == (stop, stop or 60)
        assert run.record.curves.val["loss"] == full.record.curves.val["loss"][:count]
        assert run.record.selected_step == (stop - 6 if stop else 60)
        assert run.record.final_loss is not None


def test_an_equal_score_is_no_better(small, tmp_path):
    (run,), _ = trained(pack_of(small, None, [1e-6], *RECIPE[:3], "train.patience=3"), tmp_path)
    assert len(set(run.record.curves.val["accuracy"])) == 1
    assert run.record.stopped_step == 8


@pytest.mark.parametrize("select", ["best", "last"])
def test_a_stacked_run_ends_as_its_solo_run_does_also_after_a_stop(small, tmp_path, select):
    overrides = (*RECIPE, "train.patience=3", f"train.select={select}")
    wrap = probed if select == "best" else lambda pack: pack
    with jax.default_matmul_precision("highest"):
        solo = [run for (run,), _ in alone(wrap(pack_of(small, None, RATES, *overrides)), tmp_path)]
        pack = wrap(pack_of(small, 3, RATES, *overrides))
        stacked, _ = trained(pack, tmp_path)
        first, second = (run.record.stopped_step for run in solo[:2])
        assert first < second
        assert trained(Pack(pack.program, pack.jobs[:2]), tmp_path)[1][-1] == second
        pack.program.chunks_ahead = 1  # An accelerator reads its reports late.
        for step in (first, second + 2):
            assert trained(pack, tmp_path / "cut", stop_at=step)[0] is None
        continued, steps = trained(pack, tmp_path / "cut")
    assert steps[0] == second + 4
    for ours, theirs, again in zip(stacked, solo, continued, strict=True):
        assert_identical(ours, again)
        ours, theirs, weights = ours.record, theirs.record, (ours.weights, theirs.weights)
        for field in ("status", "stopped_step", "selected_step", "spikes"):
            assert getattr(ours, field) == getattr(theirs, field)
        assert ours.curves.step == theirs.curves.step
        assert (ours.final_loss, ours.max_grad_norm) == pytest.approx((theirs.final_loss, theirs.max_grad_norm), 1e-3)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), *weights)
        if select == "best":
            assert ours.probes.peaks.step == theirs.probes.peaks.step
            assert ours.probes.final[0].variance == pytest.approx(theirs.probes.final[0].variance, 1e-3)
        else:
            assert ours.selected_step == (ours.stopped_step or 60)


def test_a_report_says_that_runs_stopped_and_averages_every_seed(small):
    results = small.run(*ONE_ARM, *RECIPE, "train.patience=3", "train.learning_rate=0.02", "seeds=5,6,7")
    records = list(results.study.runs.values())
    stops = [record.stopped_step for record in records]
    assert min(stops) < max(stops)
    assert sorted(run["stopped_step"] for run in json.loads(results.report("json"))["runs"]) == sorted(stops)
    assert f"3 of 3 runs stopped early, after {min(stops)} to {max(stops)} steps" in results.report("md")
    cell = type("Cell", (), {"runs": dict(enumerate(records))})
    band = curves.val_band(cell, "loss", 0.05)
    assert band.step[-1] == max(stops)
    assert band.mean[-1] == pytest.approx(np.mean([record.curves.val["loss"][-1] for record in records]))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (("data.val_fraction=0", "train.select=last"), "needs a validation split"),
        (("budget.match=time", "profile.enabled=true"), "unequal training time"),
        (("budget.match=flops", "budget.adjust=steps"), "matching of FLOPs by steps"),
        (('ladder={"S": {"models.width": 8}, "M": {"models.width": 16}}',), "ladder's speed-ups"),
    ],
)
def test_it_is_refused_where_a_comparison_needs_whole_runs(small, overrides, cause):
    with pytest.raises(InputError, match=f"train.patience .*{cause}"):
        small.plan("tune.learning_rates=", "train.patience=2", *overrides)


def test_a_patience_that_can_stop_no_run_draws_a_warning(small):
    for patience, warns in ((2, False), (3, True)):
        warnings = small.plan(*ONE_ARM, f"train.patience={patience}").manifest.warnings
        assert any("can stop no run" in warning for warning in warnings) == warns
