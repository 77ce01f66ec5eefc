"""The main table of a suite, of `pool` and of `judge`: its figures, its empty cells, and each of its formats."""

import io
import json
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len
from scipy import stats

import actbench
from actbench.analysis.across import of_suite, pool
from actbench.analysis.results import Analysis
from actbench.report import FORMATS, overall
from actbench.report.formats import render_overall
from scripts.support.synthetic import BASE, STRONG, Fake, edited, make_study, without
from tests.report.studies import NAMES, ODD_NAMES, RELU, WINNER
from tests.report.suites import ABSENT, BY_LOSS, LEADS, TASKS, fakes_of, study_of, with_forecast

PAIR = make_study(RELU, WINNER, tested=True)


@pytest.fixture(scope="module")
def suite():
    return of_suite({task: with_forecast(study_of(task)) for task in TASKS}, ABSENT)


def rows_of(found):
    return {row["activation"]: row for row in json.loads(render_overall(found, "json"))["table"]}


def prose(found, format="text"):
    return " ".join(render_overall(found, format).split())


def test_means_ranks_and_costs_agree_with_pandas(suite):
    runs = [(task, fake.activation, score) for task in TASKS for fake in fakes_of(task) for score in fake.scores]
    frame = pd.DataFrame(runs, columns=["task", "activation", "accuracy"])
    frame["score"] = frame.accuracy.where(~frame.task.isin(BY_LOSS), 1 - frame.accuracy)
    expected = frame.groupby(["activation", "task"]).score.agg(["mean", "std"])
    accuracies = frame.pivot_table("accuracy", "activation", "task").round(12)
    ranks = accuracies.dropna().rank(ascending=False).mean(axis=1)
    rows = rows_of(suite)
    for (name, task), figures in expected.iterrows():
        assert [rows[name]["cells"][task][key] for key in ("mean", "sd")] == pytest.approx(list(figures))
    assert {name: row["mean_rank"] for name, row in rows.items()} == pytest.approx({**ranks, "swiglu": None})
    assert list(rows) == [*ranks.sort_values().index, "swiglu"]
    assert rows["mish"]["time_ratio"] == pytest.approx(stats.gmean([1.4] * 5 + [2.8]))
    assert rows["mish"]["estimated_time_ratios"] == pytest.approx({"NVIDIA H100": stats.gmean([1.03] * 5 + [1.04])})
    in_csv = pd.read_csv(io.StringIO(render_overall(suite, "csv"))).set_index("activation")
    assert dict(in_csv.field_mean.dropna()) == pytest.approx(dict(expected["mean"].xs("field", level="task")))
    assert (in_csv.mlp_reason["swiglu"], in_csv.finding["xielu"]) == ("the model has no gated unit", "wins")


def test_each_candidate_has_one_sentence_and_a_baseline_none(suite):
    rows = rows_of(suite)
    assert [name for name, row in rows.items() if not row["sentence"]] == ["gelu", "silu", "relu", "swiglu"]
    assert rows["xielu"]["sentence"] == "xielu wins on all 6 tasks."
    assert rows["identity"]["sentence"] == "identity loses to every baseline on all 6 tasks."
    assert rows["mish"]["sentence"] == "mish loses to swiglu on 1 of the 6 tasks (llama) and is unsettled on 5."
    assert [rows[name]["finding"] for name in ("xielu", "identity", "mish")] == ["wins", "loses", "loses on some"]
    for format in ("text", "md", "html", "latex"):
        text = prose(suite, format)
        assert all(part in text for part in ("xielu wins on all 6", "Not ranked", "no gated unit", "An estimate"))


def test_bold_is_for_the_best_and_those_that_cannot_be_told_from_it():
    jitter = np.array([1, -1, 2, -2, 0]) / 100
    fakes = [
        Fake("relu", BASE, baseline=True),
        Fake("best", STRONG),
        Fake("within noise", tuple(np.array(STRONG) - 0.01 + jitter)),
        Fake("under the margin", tuple(np.array(STRONG) - 0.002)),
        Fake("behind", tuple(np.array(STRONG) - 0.06 + jitter / 10)),
    ]
    for metric in ("accuracy", "loss"):
        found = of_suite({"a": make_study(*fakes, tested=True, decision={"metric": metric})})
        bold = {name for name, row in rows_of(found).items() if row["cells"]["a"]["is_best"]}
        assert bold == {"best", "within noise", "under the margin"}
    assert MarkdownIt().enable("table").render(render_overall(found, "md")).count("<strong>") == 3
    counts = {"html": "<strong>", "latex": r"\textbf", "text": "•0."}
    assert [render_overall(found, format).count(mark) for format, mark in counts.items()] == [3] * 3


@pytest.mark.parametrize("width", [80, 100, 120])
def test_six_tasks_fit_a_terminal_in_one_piece(suite, width):
    text = render_overall(suite, "text", width)
    assert max(map(cell_len, text.splitlines())) <= width
    assert len(re.findall("^activation ", text, re.MULTILINE)) == 1
    (line,) = re.findall(r"^xielu +•.*", text, re.MULTILINE)
    assert (line.count("•"), line.split()[-3:]) == (6, ["1.00", "1.90", "1.08"])
    assert ("W = wins" in text) == (line.count("W") == 6) == (width < 120)


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX and poppler")
def test_the_latex_fits_a_paper_of_two_columns_without_scaling(suite, tmp_path):
    (tmp_path / "table.tex").write_text(render_overall(suite, "latex"))
    # The table's own macro would hide a table that is too wide.
    (tmp_path / "a.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs}\newcommand{\actbenchfit}[1]{#1}"
        r"\begin{document}Text.\input{table}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "a.tex"], cwd=tmp_path, check=True)
    assert "Overfull" not in (tmp_path / "a.log").read_text()
    assert r"\newlabel{tab:actbench-main}{{1}" in (tmp_path / "a.aux").read_text()
    text = subprocess.run(["pdftotext", "a.pdf", "-"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert all(name.partition("_")[0] in text for name in (*LEADS, *TASKS))


def test_a_crashed_or_unfinished_arm_is_an_empty_cell_and_leaves_the_ranks_of_the_others_alone():
    weak = Fake("weak", tuple(np.array(BASE) - 0.1))
    whole = make_study(RELU, WINNER, weak, tested=True)
    lost = Analysis(whole).written[0].cells[1].rows[100].id
    for gap, broken in {"crashed": edited(whole, lost, status="crashed"), "unfinished": without(whole, lost)}.items():
        rows = rows_of(found := of_suite({"a": whole, "b": broken}))
        cell = rows["strong"]["cells"]["b"]
        assert (cell["mean"], cell["finding"], cell["gap"]) == (None, None, gap)
        assert {name: row["mean_rank"] for name, row in rows.items()} == {"relu": 1, "weak": 2, "strong": None}
        assert rows["strong"]["finding"] == "wins on some"
        assert all(part in prose(found) for part in (f"strong on b, because {cell['reason']}", "no finding on 1 (b)"))


def test_an_arm_whose_every_trial_diverged_is_ranked_last():
    broken = make_study(RELU, replace(WINNER, tuning=(None,) * 3), tested=True)
    row = rows_of(found := of_suite({"a": PAIR, "b": broken}))["strong"]
    assert (row["mean_rank"], row["finding"], row["cells"]["b"]["gap"]) == (1.5, "mixed", "diverged")
    assert "ranked with a constant predictor's score" in prose(found)


def test_a_task_with_no_study_is_named_beside_the_rank():
    found = of_suite({"a": PAIR, "b": "its process crashed", "c": PAIR}, {"a": {"gated": "no gate"}})
    assert (found.ranked_tasks, found.left_out, rows_of(found)["strong"]["mean_rank"]) == (("a", "c"), ("gated",), 1)
    text = prose(found, "md")
    assert all(part in text for part in ("mean rank (2 tasks)", "They leave out b", "b, because its process crashed"))
    nothing = of_suite({"a": "it has not begun"})
    assert all("it has not begun" in prose(nothing, format) for format in FORMATS if format != "csv")


def test_validation_and_test_scores_are_labelled_and_only_a_test_gives_a_win():
    untested = make_study(replace(RELU, model="cnn"), replace(WINNER, model="cnn"))
    mixed = of_suite({"a": PAIR, "b": untested})
    assert (mixed.split, [cell["finding"] for cell in rows_of(mixed)["strong"]["cells"].values()]) == (
        "mixed",
        ["wins", "unsettled"],
    )
    labels = "test and validation scores", "a (test acc. ↑)", "b (val. acc. ↑)", "strong (provisional)"
    assert all(label in prose(mixed, "md") for label in labels)
    pooled = pool({"a": Analysis(PAIR), "b": Analysis(untested)})
    assert (pooled.split, rows_of(pooled)["strong"]["finding"]) == ("val", "unsettled")
    assert "Tested, but shown on validation" in prose(pooled)
    assert "strong (exploratory)" in prose(of_suite({"a": PAIR}, exploratory=True))


def test_an_arm_may_be_a_baseline_in_one_task_and_a_candidate_in_another():
    other = make_study(RELU, replace(WINNER, baseline=True), Fake("third", BASE), tested=True)
    row = rows_of(found := of_suite({"a": PAIR, "b": other}))["strong"]
    assert (row["baseline"], row["sentence"]) == (False, "strong wins on a.")
    assert re.search(r"\*\*0\.809\*\*±0\.00\d\\\* \|", render_overall(found, "md"))


def test_a_renamed_copy_keeps_its_row_in_any_order():
    relu, copy = (Fake(name, BASE, name == "relu", arm={"function": "same"}) for name in ("relu", "copy"))
    copy = replace(copy, scores=STRONG)
    rows = rows_of(of_suite({"a": make_study(relu, copy), "b": make_study(copy, relu)}))
    assert [cell["mean"] for cell in rows["copy"]["cells"].values()] == pytest.approx([np.mean(STRONG)] * 2)


@pytest.mark.parametrize(
    ("tasks", "headings"),
    [
        (["mlp(width=64, depth=2, norm=none)", "mlp(width=64, depth=8, norm=none)"], ["depth=2", "depth=8"]),
        (
            ["study 1 (digits): mlp(width=100, depth=2)", "study 2 (digits): cnn(width=9)"],
            ["mlp width=100 depth=2", "cnn width=9"],
        ),
        (["a" * 30, "b"], ["task 1", "task 2"]),
    ],
)
def test_long_names_of_tasks_are_shortened_and_explained(tasks, headings):
    table = overall.table(of_suite(dict.fromkeys(tasks, PAIR)))
    assert [name.name for name in table.header[1:3]] == headings
    assert f"{headings[0]} is {tasks[0]}" in table.notes[-1]


def test_a_users_text_stays_text():
    tag, formula = "<b>\\input{x}$&|*", "=cmd"
    found = of_suite({tag: ODD_NAMES, formula: tag}, {tag: {"other": tag}})
    page = render_overall(found, "html", title=tag, links={tag: 'javascript:"a b"'}, notes=[tag])
    assert ("<b>" in page, "javascript:" in page) == (False, False)
    assert "\\input{x}" not in (latex := render_overall(found, "latex"))
    assert latex.isascii()
    tokens = MarkdownIt("commonmark").enable("table").parse(render_overall(found, "md", title=tag))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text", "strong_open", "strong_close"}
    assert set(NAMES) <= {"".join(child.content for child in children) for children in inline}
    cells = pd.read_csv(io.StringIO(render_overall(found, "csv")), header=None, dtype=str).stack().dropna()
    assert not cells.str.startswith("=").any()


def two_metrics():
    """`mine` has the higher score on both tasks, which is better on one and worse on the other."""
    rows = [
        (task, metric, name, seed, scale * score)
        for task, metric, scale in (("digits", "Accuracy", 1), ("housing", "test/RMSE", 40))
        for name, scores in (("relu", BASE), ("mine", STRONG))
        for seed, score in enumerate(scores)
    ]
    return pd.DataFrame(rows, columns=["dataset", "metric", "activation", "seed", "score"])


@pytest.mark.parametrize("is_higher", [True, False])
def test_judge_takes_each_tasks_direction_from_its_metric(is_higher):
    results = actbench.judge(two_metrics(), "relu", "1%", is_higher)
    mine = results.overall.query("activation == 'mine'")
    assert (list(mine.finding), list(mine.is_best)) == (["wins", "loses"], [True, False])
    assert (set(mine.mean_rank), set(mine.overall_finding)) == ({1.5}, {"mixed"})
    text = results.report("md")
    parts = "digits (score ↑)", "housing (score ↓)", "housing: scores, where lower", "digits: scores, where higher"
    assert all(part in text for part in (*parts, "By the names of their metrics"))
    assert "did better still" not in text
    ignored = actbench.judge(two_metrics(), "relu", "1%", True, ignore="metric")
    assert list(ignored.decisions.finding) == ["wins", "wins"]


def test_judge_refuses_what_cannot_serve_two_metrics():
    frame = two_metrics()
    refusals = {
        "Give a share": (frame, 0.01, {}),
        "no one score can stand": (frame.assign(score=frame.score.mask(frame.index == 7)), "1%", {"diverged": 0}),
        "chooses in one direction": (frame.assign(lr=1, val=frame.score), "1%", {"select_on": "val", "over": "lr"}),
        "all are better when lower": (frame.replace("Accuracy", "loss"), "1%", {}),
    }
    for cause, (table, margin, options) in refusals.items():
        with pytest.raises(actbench.InputError, match=cause):
            actbench.judge(table, "relu", margin, True, **options)
