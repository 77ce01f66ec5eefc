import json
import struct
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
from tensorboardX.proto.event_pb2 import Event
from typer.testing import CliRunner

from actbench import InputError
from actbench.cli.app import app
from scripts.support.synthetic import BASE, MODEL, STEPS, STRONG, make_study, save
from tests.report.studies import RELU, WINNER

STUDY = make_study(RELU, WINNER, tested=True)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def folder(tmp_path):
    return save(STUDY, tmp_path / "study")


def test_a_moved_folder_reports_in_every_format_without_jax_and_status_stays_light(tmp_path):
    study = make_study(RELU, WINNER, tested=True, data={"source": "gone.npz"}, plugins=["gone.py"])
    moved = save(study, tmp_path / "here").rename(tmp_path / "there")
    script = """
import sys
from actbench.cli.app import app
from actbench.report import FORMATS
app(["status", sys.argv[1]], standalone_mode=False)
assert not {"scipy", "pandas", "matplotlib"} & set(sys.modules)
for format in FORMATS:
    app(["report", sys.argv[1], "--format", format], standalone_mode=False)
assert not {"jax", "flax", "pandas", "scipy.stats"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script, moved], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert all(part in done.stdout for part in ("gone.npz: complete", "strong: wins.", "</html>", r"\toprule"))
    assert str(tmp_path / "here") not in done.stdout


def test_a_damaged_record_is_named_and_its_run_is_pending(folder):
    run_id = STUDY.manifest.arms[1].trials[1].run_id(100)
    (folder / "runs" / run_id / "record.json").write_text('{"id": ')
    report = json.loads(run("report", folder, "--format", "json").stdout)
    assert [row["id"] for row in report["runs"] if row["status"] == "pending"] == [run_id]
    assert (report["complete"], report["decisions"][0]["finding"]) == (False, "unsettled")
    assert any(run_id in warning for warning in report["warnings"])
    status = run("status", folder).stdout
    assert ["tuned", "9", "0", "0", "1"] in [line.split() for line in status.splitlines()]
    assert f"Damaged: runs/{run_id}" in status


def test_a_folder_of_a_newer_format_asks_for_an_upgrade(folder):
    (folder / "study.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        run("report", folder)


@pytest.mark.slow
def test_export_writes_each_figure_twice_and_tidy_tables(folder):
    run("export", folder)
    figures = list((folder / "export" / "figures").rglob("*.pdf"))
    assert len(figures) > 10
    assert all(file.read_bytes()[:4] == b"%PDF" and "<svg" in file.with_suffix(".svg").read_text() for file in figures)
    runs = pd.read_csv(folder / "export" / "data" / "runs.csv")
    assert list(runs.query("stage == 'tuned' and activation == 'strong'").test_accuracy) == list(STRONG)


def test_tensorboard_files_hold_the_curves_and_replace_only_an_earlier_export(folder, tmp_path):
    out = tmp_path / "logs"
    run("tensorboard", folder, "--out", out)
    (file,) = out.glob("*/relu/swap/*seed-100/*tfevents*")
    content, points = file.read_bytes(), []
    while content:  # A record is its length, a checksum, an event and another checksum.
        (length,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        points += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "val/accuracy"]
    assert points == [(step, pytest.approx(share * BASE[0])) for step, share in zip(STEPS, RELU.shape, strict=True)]

    (out / "mine.txt").write_text("kept")
    run("tensorboard", save(make_study(WINNER), tmp_path / "other"), "--out", out)
    assert (file.exists(), (out / "mine.txt").read_text()) == (False, "kept")
    with pytest.raises(InputError, match="not an earlier export"):
        run("tensorboard", folder, "--out", tmp_path / "other")


def test_pool_ranks_activations_across_folders(folder, tmp_path):
    other = save(make_study(replace(RELU, scores=STRONG), replace(WINNER, scores=BASE), tested=True), tmp_path / "b")
    found = json.loads(run("pool", folder, other, "--format", "json").stdout)
    assert [standing["rank"]["mean"] for standing in found["standings"]] == [1.5, 1.5]
    assert "Across 2 tasks: test scores" in run("pool", folder, other).stdout
    with pytest.raises(InputError, match="given twice"):
        run("pool", folder, folder)


def test_diff_holds_two_folders_to_a_tolerance(folder, tmp_path):
    shifted = replace(WINNER, scores=tuple(score + 0.01 for score in STRONG))
    other = save(make_study(RELU, shifted), tmp_path / "b")
    strict, loose = run("diff", folder, other), run("diff", folder, other, "--tolerance", 0.01)
    assert (strict.exit_code, loose.exit_code) == (1, 0)
    assert strict.stdout.startswith("2 of 4 rows agree")


def test_diff_reads_published_figures_and_fails_a_row_that_the_study_lacks(folder, tmp_path):
    table = tmp_path / "paper.csv"
    rows = f'"mlp(depth=2,width=8)",relu,0.72,0.03,x\r\n\r\n"{MODEL}",strong,0.80,,\r\n"{MODEL}",elu,0.7,1,\r\n'
    table.write_text("\ufeffModel, activation,value,tolerance,source\r\n" + rows, encoding="utf-8", newline="")
    result = run("diff", folder, table, "--format", "json")
    found = [(row["difference"], row["agrees"]) for row in json.loads(result.stdout)["rows"]]
    assert found == [(pytest.approx(-0.0208), True), (pytest.approx(0.009), False), (None, False)]
    assert result.exit_code == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model,activation\na,b\n", "no column 'value'"),
        ("model,activation,value\n", "no figure"),
        ("model,activation,value\na,b,68%\n", "line 2, column 'value'"),
        ("model,activation,value\nmlp(width=8, depth=2),b,1\n", "Quote a name"),
        ("model,activation,value,metric\na,b,1,acuracy\n", "Did you mean 'accuracy'"),
    ],
)
def test_a_bad_table_of_figures_names_its_cause(folder, tmp_path, text, cause):
    (tmp_path / "paper.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        run("diff", folder, tmp_path / "paper.csv")
