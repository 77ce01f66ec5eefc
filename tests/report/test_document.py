"""Every format renders one document, and one module draws every figure."""

import json
import re
from xml.etree import ElementTree

import numpy as np

from actbench.report import render
from actbench.report.charts import Axis, Heatmap, Histogram, Panels, Plot, Series, Style
from actbench.report.document import BRIEF, DATA, FULL, PAPER, Document
from actbench.report.drawing import draw, laid_out
from actbench.report.table import Column, tabulate
from tests.report.studies import ODD_NAMES, PLAIN

LINE = Series("line", Style("#000000"), [0, 1, 2], [1, None, 3])


def test_markdown_and_the_page_have_their_sections_in_one_order():
    in_markdown = re.findall(r"^## (.*)", render(PLAIN, "md"), re.MULTILINE)
    on_page = re.findall(r"<h2>(.*)</h2>", render(PLAIN, "html"))
    assert {"Scores", "Learning", "Stability", "Cost"} <= set(in_markdown)
    assert [name for name in on_page if name in in_markdown] == in_markdown


def test_each_level_of_detail_adds_tables_to_the_one_before():
    document = Document(ODD_NAMES)
    brief, paper, full = (
        {table.title for tables in document.tables(detail).values() for table in tables}
        for detail in (BRIEF, PAPER, FULL)
    )
    assert set() < brief < paper < full


def test_the_fields_that_serve_only_the_tables_are_in_no_row():
    document = Document(ODD_NAMES)
    names = {name for kind in DATA for row in document.data(kind) for name in row}
    assert "activation" in names
    assert not [name for name in names if name.startswith("_")]
    assert '"_' not in json.dumps(json.loads(render(ODD_NAMES, "json")))


def test_a_table_shows_an_unknown_value_as_missing_and_zero_as_zero():
    columns = [Column("a", "a", "{:.1f}".format), Column("b", "b", when=False), Column("c", lambda row: row["b"])]
    table = tabulate("Title", [{"a": 0, "b": None}, {"a": None, "b": 2}], columns)
    assert (table.header, table.rows) == (["a", "c"], [["0.0", "n/a"], ["n/a", "2"]])


def test_panels_do_not_overlap_and_a_row_has_one_legend():
    heat = Heatmap([0, 1], [0, 1], np.array([[1, np.nan], [0.5, 2]]), {0.5: "low", 2: "high"})
    plots = [
        Plot("", "Lines", Axis("x"), Axis("y"), [LINE]),
        Plot("", "Heat", Axis("x"), Axis("y"), [LINE], background=heat),
        Plot("", "Counts", Axis("x"), Axis("y"), [LINE], background=Histogram([0, 1, 2], [0.3, 0.7])),
    ]
    rows = [Panels("First", plots), Panels("Second", [Plot("", "Empty", Axis(), Axis(), ())])]
    boxes = [axes.get_position() for axes in laid_out(rows).axes]
    assert [sum(map(box.overlaps, boxes)) for box in boxes] == [1] * 4
    assert all(0 < edge < 1 for box in boxes for edge in box.extents)
    texts = [text for text in ElementTree.fromstring(draw(rows, "svg", live_text=True)).itertext() if text.strip()]
    assert {"First", "Second", "Heat", "Empty", "low", "high"} <= set(texts)
    assert texts.count("line") == 1


def test_an_axis_makes_more_room_for_bars_than_for_a_band():
    def top(intervals):
        series = Series("", Style("#000000"), [0, 1], [1, 2], [0.5, 1.5], [1.5, 3], intervals)
        (axes,) = laid_out([Panels("", [Plot("", "", Axis(), Axis(), [series])])]).axes
        return axes.get_ylim()[1]

    assert 2 < top("band") < 3 < top("bars")
