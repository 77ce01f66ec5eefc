import os
import shutil
from unittest import mock

import pytest
from playwright.sync_api import sync_playwright

from actbench.report import render
from actbench.report.charts import Forest, Plot
from actbench.report.document import Document
from scripts.support.synthetic import BASE, CLOSE, Fake, make_study
from tests.report.studies import NAMES, ODD_NAMES, RELU, WINNER

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium on PATH")
def test_the_page_opens_offline_with_its_figures_and_keeps_names_as_text(tmp_path):
    assert CHROMIUM
    file, problems, requests = tmp_path / "report.html", [], []
    file.write_text(render(ODD_NAMES, "html"), encoding="utf-8")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        assert (problems, requests) == ([], [file.as_uri()])
        assert page.locator("h2").first.inner_text() == "Findings"
        for section in ("paired-differences", "learning", "tuning", "cost", "probes", "shapes", "ablations"):
            assert page.locator(f"#{section} svg").first.bounding_box()["height"] > 100
        assert page.locator("script").count() == 0
        assert page.locator(".headline b").all_inner_texts() == [f"{name}: unsettled." for name in NAMES[1:]]
        assert set(NAMES) <= set(page.locator("#shapes svg text").all_text_contents())
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def charts(study):
    return [chart for found in Document(study).figures.values() for figure in found for chart in figure.charts]


def test_twenty_arms_keep_one_look_each_and_no_colour_repeats_in_a_chart():
    fakes = [Fake(f"act{arm}", CLOSE, baseline=arm == 0, model=model) for model in "abc" for arm in range(20)]
    looks = set()
    for chart in charts(make_study(*fakes)):
        marks = chart.series if isinstance(chart, Plot) else chart.rows
        looks |= {(mark.label, mark.style.colour, mark.style.marker) for mark in marks}
        if isinstance(chart, Plot):
            assert len({series.style.colour for series in chart.series}) == len(chart.series)
    assert len(looks) == len({look[0] for look in looks}) == len({look[1:] for look in looks}) == 20


def test_a_winner_is_not_buried_among_many_candidates():
    fakes = RELU, *(Fake(f"act{arm}", tuple(score - 0.1 for score in CLOSE)) for arm in range(7)), WINNER
    with mock.patch.object(Document, "figures", {}):
        shown, folded = render(make_study(*fakes, tested=True), "html").split("<details>")[:2]
    assert "<b>strong: wins.</b>" in shown
    assert "7 of 8 candidates lose, tie or are no better" in folded
    assert all(f"<b>act{arm}: loses.</b>" in folded for arm in range(7))


def test_charts_show_every_seed_each_divergence_and_the_learned_knobs():
    fakes = RELU, Fake("near(learn=True)", CLOSE, tuning=(0.5, 0.6, None)), Fake("broken", (None,) * 5)
    found = {chart.name: chart for chart in charts(make_study(*fakes))}
    near, far = found["differences-relu"], found["differences-relu-far"]
    assert isinstance(near, Forest)
    assert near.rows[0].points == pytest.approx([ours - theirs for ours, theirs in zip(CLOSE, BASE, strict=True)])
    assert {row.label for row in far.rows} == {"broken"}
    assert (found["rates"].series[1].crosses, found["rates"].series[1].rings) == ([(0.1, 0.1)], [(0.01, 0.6)])
    assert found["knobs-near(learn=True)-a"].series[0].y[-1] == pytest.approx(0.1 + sum(CLOSE) / 50)
