"""The report's rows on thresholds, largest activations and experts' loads, against NumPy and SciPy."""

import json

import numpy as np
import pytest
from scipy import stats

from actbench.analysis.hidden import tolerated
from actbench.records.runs import Deployment, Peaks, SiteOutputs, Thresholded
from actbench.report import render
from actbench.report.document import Document
from actbench.report.export import paper
from actbench.report.frames import Frames
from scripts.support.synthetic import edited
from tests.report.test_deployment import UNMEASURED, measured

SITES = ("a", "b", "c", "<d_1>")
ZEROS = np.array([[0.4, 0.6, 0.8], [0.4, 0.62, 0.81], [0.4, 0.59, 0.83]])
LOSSES = np.array([[1, 1.004, 1.03], [2, 2.03, 2.5], [3, 2.99, 3.1]]) / 4
"""For each seed, with no threshold and at the levels 0.3 and 0.7."""
LOADS = np.array([[0.7, 0.2, 0.1], [0.1, 0.5, 0.4], [0, 0.4, 0.6]])
LARGEST = np.random.default_rng(0).lognormal(size=(3, len(SITES), 3))


def deployment(zeros, losses, loads=()):
    points = [
        Thresholded(level=q, sparsity=z, loss=v) for q, z, v in zip((0.3, 0.7), zeros[1:], losses[1:], strict=True)
    ]
    site = SiteOutputs(site=SITES[-1], sparsity=zeros[0], largest=1, kurtosis=3, loads=loads)
    return Deployment(n=10, sites=[site], loss=losses[0], thresholded=points)


def study_with(losses=LOSSES, seeds=3):
    study, trial = measured(), UNMEASURED.manifest.arms[0].swap
    for index, seed in enumerate(study.manifest.settings.seeds[:seeds]):
        run = study.runs[trial.run_id(seed)]
        peaks = Peaks(step=(0, *run.curves.step[-2:]), largest=dict(zip(SITES, LARGEST[index].tolist(), strict=True)))
        new = {"deployment": deployment(ZEROS[index], losses[index], LOADS[index]), "peaks": peaks}
        study = edited(study, run.id, probes=run.probes.model_copy(update=new))
    return study


def with_bounds(values):
    """The mean over the first axis and Student's interval, along a new last axis."""
    return np.stack([np.mean(values, axis=0), *stats.ttest_1samp(values, 0).confidence_interval()], axis=-1)


def columns(frame, name):
    return frame[[name, f"{name}_low", f"{name}_high"]].to_numpy(float)


def test_the_sparsity_curve_and_its_one_figure():
    frames = Frames(study_with())
    reached = [
        np.interp(1.01 * loss[0], loss[i:], zeros[i:]) for loss, zeros, i in zip(LOSSES, ZEROS, (0, 0, 1), strict=True)
    ]
    assert list(frames.runs.sparsity_at_1pct.dropna()) == pytest.approx(reached)
    assert columns(frames.arms, "sparsity_at_1pct")[0] == pytest.approx(with_bounds(reached))
    assert list(frames.thresholds.level) == [0, 0.3, 0.7]
    for name, values in (("sparsity", ZEROS), ("loss", LOSSES), ("increase", LOSSES / LOSSES[:, :1] - 1)):
        assert columns(frames.thresholds, name)[1:] == pytest.approx(with_bounds(values[:, 1:]))


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ((1, 1.02, 1), (0.5, False)),  # The first crossing counts, though the loss comes back.
        ((1, 1, None), (0.6, False)),
        ((1, 0.9, 1.005), (0.8, True)),
        ((0, 0, 1), (0.6, False)),
    ],
)
def test_the_one_figure_on_awkward_curves(losses, expected):
    assert tuple(tolerated(deployment(ZEROS[0], losses), None)) == pytest.approx(expected)


def test_a_bound_and_missing_seeds_are_marked_and_a_broken_seed_is_not_left_out():
    assert ">81±4%" in render(study_with([[1, 1, 1]] * 3), "text")
    assert "measured with thresholds are 2 of 3 for relu" in render(study_with(seeds=2), "md")
    broken = Frames(study_with([[1, 1, 2], [1, 1, 2], [1, 1, None]])).thresholds
    assert list(broken.loss.isna()) == list(broken.increase.isna()) == [False, False, True]


def test_a_run_that_does_not_beat_the_constant_predictor_gives_no_figure():
    constant = UNMEASURED.manifest.data.constant_val.metrics["loss"]
    frames = Frames(study_with([*LOSSES[:2], [0.995 * constant] * 3]))
    assert (frames.runs.sparsity_at_1pct.count(), frames.arms.sparsity_at_1pct.count()) == (2, 0)
    assert "as high as a constant predictor's" in frames.report("md")


def test_the_largest_activations_are_geometric_means_and_each_runs_are_in_its_curves():
    frames = Frames(study := study_with())
    assert list(frames.peaks.site) == list(np.repeat(SITES, 3))
    assert columns(frames.peaks, "largest_activation") == pytest.approx(
        np.exp(with_bounds(np.log(LARGEST))).reshape(-1, 3)
    )
    assert list(frames.curves.largest_b.dropna()) == pytest.approx(LARGEST[:, 1, 1:].ravel())
    (figure,) = Document(study).figures["Largest activations"]
    assert figure.charts[-1].series[0].y == pytest.approx(stats.gmean(LARGEST.max(axis=2)))


def test_loads_are_ranked_in_each_run_before_they_are_averaged():
    frames = Frames(study_with())
    assert columns(frames.loads, "load") == pytest.approx(with_bounds(-np.sort(-LOADS)))
    (table,) = Document(study_with()).tables()["Loads on experts"]
    assert table.rows == [["relu", SITES[-1], "60 ± 25%", "33.3%", "6.7%", "0.3"]]


@pytest.mark.slow
def test_every_format_has_the_measures_and_a_study_without_them_has_no_trace_of_them():
    files = dict(paper(Document(study_with())).files)
    assert {f"data/{kind}.csv" for kind in ("thresholds", "peaks", "loads")} <= files.keys()
    assert all(json.loads(files["report.json"])[kind] for kind in ("thresholds", "peaks", "loads"))
    assert b"Unused is" in files["report.tex"]
    assert b"Loads on experts" in files["report.html"]
    assert b"<d_1>" not in files["report.html"]
    before, now = Frames(measured()), Frames(study_with())
    assert set(now.figures) - set(before.figures) == {"sparsity", "largest activations", "loads on experts"}
    assert "+1%" not in before.report("md")
    for kind in ("thresholds", "peaks", "loads"):
        assert (len(getattr(before, kind)), set(getattr(before, kind))) == (0, set(getattr(now, kind)))
