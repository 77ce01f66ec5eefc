"""Figures for a paper: their formats and sizes, the differences of loss curves, learned parameters and shapes."""

import io
import itertools
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text
from PIL import Image
from scipy import stats
from typer.testing import CliRunner

import actbench
from actbench import InputError
from actbench.cli.app import app
from actbench.records import Curves
from actbench.report import drawing
from actbench.report.charts import Axis, Plot, Series, Style, in_rows
from actbench.report.document import Document
from actbench.report.figure_options import FigureOptions
from actbench.report.lettering import tick_labels
from scripts.support.synthetic import BASE, CLOSE, STEPS, STRONG, Fake, edited, make_study, save
from tests.report.studies import NEAR, RELU, WINNER
from tests.small import ONE_ARM

LONG = "smooth_leaky(a=0.1, tau=1.0, learn=True, per_channel=True)"


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def charts(study):
    return {chart.name: chart for found in Document(study).figures.values() for each in found for chart in each.charts}


def laid_out(chart, **options):
    with drawing.mpl.rc_context(drawing._SETTINGS):
        figure = drawing.laid_out(in_rows([("", [chart])], FigureOptions.of(**options)))
        figure.set_dpi(200)
        FigureCanvasAgg(figure).draw()
    return figure


def texts(figure):
    return [text for text in figure.findobj(Text) if text.get_visible() and text.get_text()]


def with_losses(study, arm, losses, steps=STEPS):
    """Give an untuned arm's runs these loss curves, one for each seed."""
    trial = study.manifest.arms[arm].swap
    for seed, loss in enumerate(losses, 100):
        if study.runs[trial.run_id(seed)].status == "done":
            val = {"loss": loss, "accuracy": [0.5] * len(loss)}
            study = edited(study, trial.run_id(seed), curves=Curves(step=steps[: len(loss)], train_loss=loss, val=val))
    return study


@pytest.fixture
def judge(tmp_path, monkeypatch):
    """The arguments that judge a small table, which has one figure."""
    monkeypatch.chdir(tmp_path)
    rows = [f"{name},{seed},{x}" for name, xs in (("relu", BASE), ("mine", STRONG)) for seed, x in enumerate(xs)]
    (tmp_path / "scores.csv").write_text("\n".join(["activation,seed,score", *rows]))
    return "judge", tmp_path / "scores.csv", "--baseline", "relu", "--margin", "0.005", "--higher-is-better"


# Options


@pytest.mark.parametrize(
    ("size", "inches"),
    [
        ("column", (3.25, None)),
        (" Page x 2 ", (6.75, 2)),
        (3, (3, None)),
        ((3.25, 2), (3.25, 2)),
        ("7.62×5.08cm", (3, 2)),
        ("216.81pt", (3, None)),
        ("3in x 50.8mm", (3, 2)),
    ],
)
def test_a_size_is_read_in_the_units_of_a_paper(size, inches):
    options = FigureOptions.of(size=size)
    assert (options.width, options.height) == pytest.approx(inches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "pdf,jpg"}, "unknown figure format 'jpg'.*pdf, svg, png"),
        ({"format": []}, "unknown figure format"),
        ({"size": "wide"}, "cannot be read.*column or page"),
        ({"size": float("nan")}, "cannot be read"),
        ({"size": -3}, "cannot be read"),
        ({"size": "800x600"}, "800 inches wide.*in inches unless"),
        ({"size": "3x0"}, "0 inches high"),
        ({"titles": "no"}, "True or False"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(tmp_path, options, message):
    results = actbench.load(save(make_study(RELU, WINNER, tuned=False), tmp_path / "study"))
    with pytest.raises(InputError, match=message):
        results.export(tmp_path / "paper", **options)
    assert not (tmp_path / "paper").exists()


def test_options_for_figures_need_an_export(judge):
    with pytest.raises(InputError, match=r"--size applies.*--export"):
        command(*judge, "--size", "column")


def test_each_format_has_the_size_asked_for_and_no_path(judge, tmp_path):
    command(*judge, "--export", "paper", "--figure-format", "PNG,svg", "--figure-format", "pdf", "--size", "3x2")
    found = {file.suffix: file.read_bytes() for file in tmp_path.glob("paper/figures/*/*")}
    picture = Image.open(io.BytesIO(found[".png"]))
    assert picture.size == pytest.approx((900, 600), abs=1)
    assert picture.info["dpi"] == pytest.approx((300, 300), abs=0.1)
    assert b'width="216pt" height="144pt"' in found[".svg"]
    assert b"/MediaBox [ 0 0 216 144 ]" in found[".pdf"]
    assert not any(word in content for content in found.values() for word in (tmp_path.name.encode(), b"scores.csv"))


def test_another_format_replaces_only_the_unedited_figures_of_the_export(judge, tmp_path):
    command(*judge, "--export", "paper")
    (stem,) = {file.with_suffix("") for file in tmp_path.glob("paper/figures/*/*")}
    stem.with_suffix(".svg").write_text("Edited.")
    stem.with_suffix(".png").write_text("My own.")
    with pytest.raises(InputError, match="which you may have written"):
        command(*judge, "--export", "paper", "--figure-format", "png")
    assert stem.with_suffix(".pdf").exists()
    stem.with_suffix(".png").unlink()
    command(*judge, "--export", "paper", "--figure-format", "png", "--no-titles")
    assert sorted(file.suffix for file in stem.parent.iterdir()) == [".png", ".svg"]
    assert f"{stem.parent.name}/{stem.name}: Against relu" in (tmp_path / "paper/figures/captions.txt").read_text()


def test_a_picture_of_several_charts_has_the_width_asked_for(tmp_path):
    results = actbench.load(save(make_study(RELU, WINNER, tuned=False), tmp_path / "study"))
    for size, width, side_by_side in (("column", 3.25, 1), ("page", 6.75, 2)):
        rows = results.figure("learning", size=size, titles=False).rows
        figure = drawing.laid_out(rows)
        assert (figure.get_figwidth(), len(rows[0].charts)) == (width, side_by_side)
        assert not {chart.title for row in rows for chart in row.charts} & {text.get_text() for text in figure.texts}


# Layout


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"size": "column", "titles": False}, {"size": "2x1.5"}])
def test_no_text_is_small_or_clipped_or_covers_other_text(options):
    many = (Fake(f"activation_{number}", CLOSE) for number in range(8))
    found = charts(make_study(replace(RELU, activation="a_baseline_with_a_long_name"), Fake(LONG, STRONG), *many))
    extreme = Series("", Style("#000000"), [1e6, 3.1e7], [-1.0001e-7, -1.0004e-7])
    for chart in [*found.values(), Plot("", "Extreme numbers", Axis("step"), Axis("loss"), [extreme])]:
        figure = laid_out(chart, **options)
        boxes = {text: text.get_window_extent().padded(-1.5) for text in texts(figure)}
        assert min(text.get_fontsize() for text in boxes) >= 7
        assert [text for text, box in boxes.items() if figure.bbox.count_contains(box.corners()) < 4] == []
        assert [pair for pair in itertools.combinations(boxes, 2) if boxes[pair[0]].overlaps(boxes[pair[1]])] == []


def test_ticks_are_written_so_that_each_stands_alone():
    assert tick_labels([-0.005, -1e-19, 0.005, 0.01], False) == ["−0.005", "0.000", "0.005", "0.010"]
    assert tick_labels([0, 1e6, 2.5e6], False) == ["0", "10⁶", "2.5×10⁶"]
    assert tick_labels([0.001, 0.01, 1], True) == ["0.001", "0.01", "1"]


# Differences of loss curves


def test_loss_differences_are_paired_by_seed_and_leave_out_diverged_pairs():
    rng = np.random.default_rng(0)
    theirs = 5 + rng.normal(size=(5, len(STEPS)))
    ours = theirs + rng.normal(0.01, 0.002, theirs.shape)
    study = make_study(RELU, Fake("mine", (0.6, None, 0.6, 0.6, 0.6)), tuned=False)
    (series,) = charts(with_losses(with_losses(study, 0, theirs), 1, ours))["validation-loss-minus-relu"].series
    expected = stats.ttest_rel(np.delete(ours, 1, 0), np.delete(theirs, 1, 0)).confidence_interval()
    assert np.array([series.low, series.high]) == pytest.approx(np.array(expected))
    assert (series.label, series.remark) == ("mine", "1 diverged")


def test_a_late_small_difference_shows_beside_an_early_large_one_and_a_far_arm():
    flat = np.ones((5, len(STEPS)))
    study = with_losses(make_study(RELU, WINNER, Fake("far", CLOSE), tuned=False), 0, flat)
    study = with_losses(with_losses(study, 1, flat + np.r_[3, [-0.001] * (len(STEPS) - 1)]), 2, flat + 1)
    found = charts(study)
    low, high = laid_out(found["training-loss-minus-relu"]).axes[0].get_ylim()
    assert -0.002 < low < -0.001 < 0 < high < 0.001
    assert [series.label for series in found["training-loss-minus-relu-far"].series] == ["far"]


def test_arms_with_different_numbers_of_steps_are_compared_at_equal_shares():
    share = np.tile(np.array(STEPS) / STEPS[-1], (5, 1))
    study = make_study(RELU, replace(WINNER, arm={"steps": 2 * STEPS[-1]}), tuned=False)
    study = with_losses(with_losses(study, 0, 2 - share), 1, 2.25 - share, [2 * step for step in STEPS])
    (series,) = charts(study)["training-loss-minus-relu"].series
    assert (series.x, series.y) == (pytest.approx(100 * share[0]), pytest.approx([0.25] * len(STEPS)))


def test_a_run_that_stopped_early_keeps_its_last_loss():
    study = with_losses(make_study(RELU, WINNER, tuned=False), 0, [range(len(STEPS))] * 5)
    (series,) = charts(with_losses(study, 1, [[9, 7]] * 5))["training-loss-minus-relu"].series
    assert (list(series.x[-3:]), list(series.y[-3:])) == (list(STEPS[-3:]), [7 - 2, 7 - 3, 7 - 4])


# Learned parameters and shapes


def test_runs_that_recorded_no_start_and_no_range_are_drawn_with_whole_bands():
    study = make_study(RELU, replace(NEAR, scores=(0.1, 0.9, 0.2, 0.8, 0.5)), tuned=False)
    found = charts(study)
    (series,) = (chart := found["knobs-near(learn=True)-a"]).series
    low, high = laid_out(chart).axes[0].get_ylim()
    assert low < min(series.low) < max(series.high) < high
    assert (series.x[0], any(series.hollow)) == (STEPS[0], False)
    # The widest site of the baseline has a mean of 0 and a variance of its accuracy, and the samples are 0.5 apart.
    assert max(found["value"].series[0].x) == np.floor(2 * 3 * np.mean(np.sqrt(BASE))) / 2


@pytest.mark.slow
def test_a_study_shows_where_a_parameter_started_and_the_inputs_that_each_function_had(small):
    arm = "activations=leaky_relu(alpha=0.25, learn=True)"
    results = small.run(*ONE_ARM, arm, "probes.enabled=true", "train.select=last", "seeds=5", "train.learning_rate=0.1")
    found = charts(results.study)
    (knob,) = (chart for name, chart in found.items() if name.startswith("knobs"))
    assert [(each.x[0], each.y[0], each.hollow[0]) for each in knob.series] == [(0, 0.25, True)] * 2
    (run_id,) = results.runs.id
    with np.load(small.out / "runs" / run_id / "weights.npz") as w:
        (x,) = (each.workload.data.sample.x for each in small.plan(*ONE_ARM, arm).arms)
        first = x @ w["hidden/0/gate/kernel"] + w["hidden/0/gate/bias"]
        hidden = np.where(first > 0, first, knob.series[0].y[-1] * first)
        sites = first, hidden @ w["hidden/1/gate/kernel"] + w["hidden/1/gate/bias"]
    ends = [np.clip([z.min(), z.max()], z.mean() - 3 * z.std(), z.mean() + 3 * z.std()) for z in sites]
    (value,) = found["value"].series
    z = np.array(value.x)
    assert (z[0], z[-1]) == pytest.approx((np.min(ends), np.max(ends)), rel=1e-3)
    assert z[0] < -5  # That is beyond what the plan samples.
    assert value.y == pytest.approx(np.where(z > 0, z, 0.25 * z), rel=1e-3)
