"""A ladder's figures, from plain data."""

from xml.etree import ElementTree

import numpy as np
import pytest

from actbench.analysis.ladder import analyse_scaling
from actbench.analysis.paired import Estimate
from actbench.analysis.scaling_curve import Rung, Runs, transform_for
from actbench.report.charts import COLOURS, Axis, Panels, Plot, Style
from actbench.report.drawing import draw, laid_out
from actbench.report.figures import Mark, over_rungs, score_plots, speedup_plots

NAMES = ["relu", "a $x$ <b>", "_hidden", "long " * 40, "d", "e", "f", "g"]
STYLES = {"relu": Style("#000000", "o", None)} | {
    name: Style(COLOURS[index % 6], "s", index // 6) for index, name in enumerate(NAMES[1:])
}
FLOPS = [1e12, 4e12, 16e12, 64e12]


def law(flops):
    return 1.6 + 30 * flops**-0.1


def scaling(names, sizes=FLOPS, diverged=()):
    def runs(name, flops):
        scores = {seed: law(flops) if name == "relu" else law(1.2 * flops) + 0.001 * (seed - 1) for seed in range(3)}
        return Runs(flops, scores, diverged=(name, flops) in diverged)

    rungs = [Rung(f"<{n}>$", {name: runs(name, flops) for name in names}) for n, flops in enumerate(sizes)]
    return analyse_scaling(rungs, names[1:], names[:1], transform_for("loss", False))


def texts(chart):
    return [text for text in ElementTree.fromstring(draw(chart, "svg", live_text=True)).itertext() if text.strip()]


def test_the_score_figure_has_the_fitted_curve_and_keeps_names_as_text():
    (chart,) = score_plots(scaling(NAMES[:4], diverged=[("_hidden", 4e12)]), STYLES, "test loss", 0.05)
    flops, losses = chart.series[0].curve
    assert list(losses) == pytest.approx([law(each) for each in flops], rel=1e-5)
    assert list(np.isnan(chart.series[2].y)) == [False, True, False, False]
    assert {"relu (fitted curve)", "a $x$ <b>", "_hidden (diverged on 1 rung)", "<0>$", "10¹³"} <= set(texts(chart))


def test_an_extrapolated_speedup_is_hollow_and_a_missing_one_is_a_gap():
    (chart,) = speedup_plots(scaling(NAMES[:2], diverged=[(NAMES[1], 4e12)]), STYLES)
    assert list(chart.series[0].y) == pytest.approx([1.2, np.nan, 1.2, 1.2], abs=5e-4, nan_ok=True)
    (axes,) = laid_out([Panels("", [chart])]).axes
    (hollow,) = [line for line in axes.lines if line.get_markerfacecolor() == "white"]
    assert list(hollow.get_xdata()) == [64e12]
    assert axes.get_ylim()[0] < 1
    assert "extrapolated" in texts(chart)


def test_many_arms_are_split_so_that_each_is_drawn_once():
    found = scaling(NAMES)
    parts = [[series.label for series in chart.series] for chart in speedup_plots(found, STYLES)]
    assert parts == [NAMES[1:3], NAMES[3:5], NAMES[5:]]
    sheets = score_plots(found, STYLES, "loss", 0.05)
    assert [[series.label for series in chart.series] for chart in sheets] == [NAMES[:7], ["relu", "g"]]


def test_a_ladder_with_one_rung_has_scores_but_no_speedups():
    found = scaling(NAMES[:2], FLOPS[:1])
    assert speedup_plots(found, STYLES) == []
    assert draw(*score_plots(found, STYLES, "loss", 0.05), "pdf").startswith(b"%PDF")
    assert score_plots(scaling(NAMES[:2], []), STYLES, "loss", 0.05) == []


@pytest.mark.parametrize(
    "values",
    [
        [Estimate(3e-5), Estimate(3e-5), None],
        [Estimate(0), Estimate(2, -1, 5), Estimate(float("inf"))],
        [Estimate(1, -3, 5), Estimate(1e30), Estimate(float("nan"))],
        [None, None, None],
    ],
)
def test_awkward_values_are_drawn(values):
    marks = [Mark(str(n), 1e4 * (1 + n // 2), value, diverged=not value) for n, value in enumerate(values)]
    series, names = [over_rungs("relu", STYLES["relu"], marks)], {mark.rung: mark.size for mark in marks}
    plot = Plot("rates", "Rates", Axis("parameters", "log"), Axis("rate", "log"), series, x_names=names, dodge=True)
    (chart,) = plot.split_by_colour()
    assert {chart.title, "0, 1", "parameters"} <= set(texts(chart))
