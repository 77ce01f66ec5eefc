import csv
import io
import json
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len
from scipy import stats

from actbench import InputError
from actbench.report import FORMATS, render
from actbench.report.frames import Frames
from actbench.report.table import Table, as_text
from scripts.support.synthetic import BASE, STRONG, Fake, make_study, without
from tests.report.studies import AWKWARD, NAMES, ODD_NAMES, PLAIN, RELU, WINNER


def test_json_has_the_public_fields_with_the_right_values():
    report = json.loads(render(PLAIN, "json"))
    low, high = stats.ttest_1samp(STRONG, 0).confidence_interval()
    arm = next(row for row in report["arms"] if (row["stage"], row["activation"]) == ("tuned", "strong"))
    assert arm["test"]["accuracy"] == pytest.approx({"mean": np.mean(STRONG), "low": low, "high": high})
    fields = "learning_rate", "seeds", "diverged", "step_seconds", "peak_bytes", "ablation"
    assert [arm[name] for name in fields] == [0.01, 5, 0, 0.001, 2**20, None]
    assert len(report["runs"]) == 3 * (5 + 3 * 2 + 5)
    assert report["runs"][0]["val"] == pytest.approx({"accuracy": BASE[0], "loss": 1 - BASE[0], "n": 1000})
    assert {row["stage"] for row in report["runs"] if row["test"] is None} == {"tune"}
    assert len(report["comparisons"]) == 2 * 2 * 2
    assert report["comparisons"][0].keys() >= {"stage", "split", "baseline", "low", "high", "p", "p_holm", "verdict"}
    assert [(row["activation"], row["finding"]) for row in report["decisions"]] == [
        ("strong", "wins"),
        ("near(learn=True)", "unsettled"),
    ]
    assert not {"earned", "outcome"} & report["decisions"][0].keys()
    assert report["test_looks"] == 1


def test_no_format_shows_a_test_score_before_the_look():
    secret = {key: test.model_copy(deep=True) for key, test in PLAIN.tests.items()}
    for test in secret.values():
        test.scores.metrics["accuracy"] = 0.43219
    study = make_study(RELU, WINNER, earlier=replace(PLAIN, tests=secret))
    assert not any("0.432" in render(study, format) for format in FORMATS if format != "html")
    assert json.loads(render(study, "json"))["test_looks"] == 1


@pytest.mark.parametrize("case", AWKWARD)
def test_an_awkward_study_reports_in_every_format_without_nan(case):
    for format in FORMATS:
        assert not re.search(
            r"\b(nan|inf|infinity)\b|None\b(?!\.)", render(AWKWARD[case], format).replace("NaN", "nan")
        )
    assert not any(row["finding"] == "wins" for row in json.loads(render(AWKWARD[case], "json"))["decisions"])


def test_an_unfinished_study_says_so_and_drops_no_run():
    lost = PLAIN.manifest.arms[1].swap.run_id(100)
    study = without(PLAIN, lost)
    assert all("(incomplete)" in render(study, format) for format in ("text", "md", "latex"))
    assert "swap has 4 of 5 seeds" in render(study, "text")
    assert [row["id"] for row in json.loads(render(study, "json"))["runs"] if row["status"] == "pending"] == [lost]


@pytest.mark.parametrize("width", [40, 80])
def test_text_fits_the_terminal_and_cuts_no_figure(width):
    long = replace(WINNER, activation="formula(" + "z * " * 30 + "z)", scores=(None, *STRONG[1:]))
    text = render(make_study(RELU, long, Fake("\x1b[2J中", BASE)), "text", width)
    assert max(map(cell_len, text.splitlines())) <= width
    assert all(part in text for part in ("0.699±0.009", "1 of 5", "15,210", "?[2J中"))


def test_a_reference_model_is_one_more_row_of_the_table():
    linear = Fake("none", (0.3,) * 5, model="linear", arm={"reference": True})
    text = render(make_study(RELU, WINNER, linear), "text")
    assert (text.count("Scope:"), len(re.findall(r"^linear† +0.300", text, re.MULTILINE))) == (1, 1)
    assert "0.300" in render(make_study(linear), "text")


def test_bold_marks_only_the_score_of_a_win():
    def bold(*fakes, tested=True, **design):
        scores = render(make_study(*fakes, tested=tested, **design), "md").split("## Scores")[1].split("## Paired")[0]
        return re.findall(r"\*\*(.*?)\*\*", scores)

    assert bold(RELU, WINNER) == ["0.809 ± 0.011"]
    assert bold(RELU, WINNER, tuned=False) == bold(RELU, WINNER, tested=False) == []
    assert bold(RELU, replace(WINNER, step_seconds=1.0), decision={"max_time_ratio": 2}) == []
    assert bold(RELU, WINNER, Fake("gelu", STRONG[::-1], baseline=True)) == []


def test_names_stay_text_in_markdown():
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(render(ODD_NAMES, "md"))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text", "strong_open", "strong_close"}
    texts = ["".join(child.content for child in children) for children in inline]
    assert set(NAMES) <= set(texts)
    assert any(text.startswith(f"{NAMES[-1]}: unsettled") for text in texts)


def test_names_stay_text_in_csv():
    found = list(csv.DictReader(io.StringIO(render(ODD_NAMES, "csv"))))
    assert {row["activation"] for row in found} == {"'" * (name[0] in "=-") + name for name in NAMES}
    assert float(found[0]["test_accuracy"]) == pytest.approx(np.mean(BASE))


def test_names_are_escaped_in_latex():
    text = render(ODD_NAMES, "latex")
    assert text.isascii()
    assert all(part in text for part in (r"R\&D $<$b$>$ 5\%", r"a\_b", r"\'{e} $\psi$", r"\toprule"))


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX and poppler")
def test_latex_compiles_with_booktabs_alone(tmp_path):
    body = render(ODD_NAMES, "latex")
    (tmp_path / "a.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "a.tex"], cwd=tmp_path, check=True)
    text = subprocess.run(["pdftotext", "a.pdf", "-"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert all(name in text for name in (NAMES[0], NAMES[2], NAMES[5]))


def test_the_methods_follow_what_ran():
    shaky = replace(WINNER, scores=(None, *STRONG[1:]))
    tuned, untuned = (render(make_study(RELU, shaky, tuned=tuned), "md") for tuned in (True, False))
    assert "3 trials, with rates from 0.001 to 0.1, on 2 other seeds" in tuned
    assert "Of 20 reported runs, 2 diverged" in tuned
    assert "Nothing was tuned. Of 10 reported runs, 1 diverged" in untuned


def test_an_unknown_format_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'latex'"):
        render(PLAIN, "latx")


def test_frames_hold_the_rows_and_show_in_a_notebook():
    frames = Frames(PLAIN)
    last = frames.curves.query("stage == 'tuned' and activation == 'strong' and step == 100")
    assert list(last.val_accuracy) == list(STRONG)
    assert list(frames.runs.query("stage == 'swap' and activation == 'relu'").test_accuracy) == list(BASE)
    assert frames.arms.val_accuracy.dtype == frames.comparisons.p_holm.dtype == float
    assert list(frames.decisions.finding) == ["wins", "unsettled"]
    assert Frames(make_study(RELU)).comparisons.verdict.empty
    assert "R&amp;D &lt;b&gt; 5%" in Frames(ODD_NAMES)._repr_html_()


@pytest.mark.parametrize("label", ["gelu", "tuned_test_bits_per_byte"])
def test_a_table_that_is_split_names_its_rows_in_every_part(label):
    rows = [["mine", label, rung, "1" * 25, "2" * 25, finding] for rung, finding in (("S", "ties"), ("L", "wins"))]
    text = as_text(Table("Title", ["candidate", "baseline", "rung", "a", "b", "finding"], rows, labels=3), 80)
    last = [line.split() for line in text.splitlines()[-2:]]
    assert [[*row[:3], row[-1]] for row in last] == [[*row[:3], row[-1]] for row in rows]
    assert "1" * 25 not in last[0]
