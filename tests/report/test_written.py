"""A command replaces only the files that it wrote, writes only to this machine, and names a file that was lost."""

import socket
import sys
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import actbench
from actbench import InputError, api
from actbench.cli.app import app
from actbench.report import drawing, leave_reports
from actbench.store import StudyFolder
from scripts.support.synthetic import make_study, save
from tests.report.studies import BASE, RELU, STRONG, WINNER
from tests.small import ONE_ARM

JUDGE = ("judge", "scores.csv", "--baseline", "relu", "--margin", "0.005", "--lower-is-better", "--export")


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name[0] != "."}


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder with a study and a table of scores. Figures are not drawn, since only their files matter."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(drawing, "draw", lambda chart, format, **options: b'<svg viewBox="0 0 1 1">')
    save(make_study(RELU, WINNER, tuned=False), tmp_path / "study")
    rows = [f"{name},{seed},{x}" for name, xs in (("relu", BASE), ("mine", STRONG)) for seed, x in enumerate(xs)]
    (tmp_path / "scores.csv").write_text("\n".join(["activation,seed,score", *rows]))
    return tmp_path


def test_tensorboard_and_export_share_a_folder(here):
    command("export", "study", "--out", "paper")
    before = files(here / "paper")
    command("tensorboard", "study", "--out", "paper")
    both = files(here / "paper")
    assert before.items() < both.items()
    command("export", "study", "--out", "paper")
    assert files(here / "paper") == both


def test_judge_does_not_replace_the_export_of_a_study(here):
    command("export", "study", "--out", "paper")
    before = files(here / "paper")
    with pytest.raises(InputError, match=r"`actbench export` wrote report\.html.*Choose another folder"):
        command(*JUDGE, "paper")
    assert files(here / "paper") == before
    for _ in range(2):
        command(*JUDGE, "other")


def test_an_edited_file_is_neither_replaced_nor_deleted(here):
    command("export", "study", "--out", "paper")
    (methods := here / "paper/methods.txt").write_text("My own words.")
    table, stale, *_ = sorted((here / "paper/tables").iterdir())
    table.write_text("My own table.")
    before = files(here / "paper")
    fakes = [replace(fake, model="cnn") for fake in (RELU, WINNER)]
    other = save(make_study(*fakes, tuned=False), here / "other")
    with pytest.raises(InputError, match=r"has methods\.txt, which you may have written or edited.*Move"):
        command("export", other, "--out", "paper")
    assert files(here / "paper") == before
    methods.rename(here / "paper/mine.txt")
    assert table.name in command("export", other, "--out", "paper")
    assert (table.read_text(), stale.exists(), "cnn" in methods.read_text()) == ("My own table.", False, True)
    assert (here / "paper/mine.txt").read_text() == "My own words."


def test_an_interrupted_export_can_be_repeated(here, monkeypatch):
    from actbench.store import written

    command("export", "study", "--out", "whole")
    command("export", save(make_study(WINNER, tuned=False), here / "other"), "--out", "paper")
    write = written.write_bytes
    with monkeypatch.context() as patch:
        patch.setattr(written, "write_bytes", lambda to, text: sys.exit() if "csv" in to.name else write(to, text))
        command("export", "study", "--out", "paper")
    command("export", "study", "--out", "paper")
    assert sorted(files(here / "paper").values()) == sorted(files(here / "whole").values())


def test_an_index_without_digests_gives_no_claim_to_a_file(here):
    (here / "paper").mkdir()
    (here / "paper/.actbench-export").write_text("report.md\n../scores.csv\n")
    (here / "paper/report.md").write_text("Edited since.")
    with pytest.raises(InputError, match=r"has report\.md"):
        command("export", "study", "--out", "paper")
    (here / "paper/report.md").unlink()
    command("export", "study", "--out", "paper")
    assert (here / "scores.csv").exists()


def test_an_edited_report_in_a_study_folder_is_set_aside(here):
    study = StudyFolder("study").read()
    for notes in (None, None, "First notes.", "Second notes."):
        if notes:
            (here / "study/report.md").write_text(notes)
        leave_reports(study, here / "study")
    kept = {file.name: file.read_text() for file in (here / "study").glob("*edited*")}
    assert kept == {"report.edited-1.md": "First notes.", "report.edited-2.md": "Second notes."}
    assert (here / "study/report.md").read_text().startswith("# Activations")


def test_an_edited_confirming_config_is_set_aside(tmp_path):
    from actbench.records.search import Spent
    from actbench.store.search import SearchFolder

    folder = SearchFolder(tmp_path)
    folder.write_result(Spent(), "first")
    folder.config.write_text("edited")
    folder.write_result(Spent(), "second")
    assert [file.read_text() for file in sorted(tmp_path.glob("*.py"))] == ["edited", "second"]


@pytest.fixture
def offline(monkeypatch):
    """Fail the test, before any packet is sent, if anything looks up a name or connects."""
    for owner, name in ((socket, "getaddrinfo"), (socket.socket, "connect")):
        monkeypatch.setattr(owner, name, lambda *arguments, **options: pytest.fail("the network was used"))


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket"])
@pytest.mark.parametrize(
    "line",
    [
        *("run study.py --out {}", "plan study.py --out {}", "search study.py --out {}", "publish study {}"),
        *("export study --out {}", "tensorboard study --out {}", " ".join(JUDGE) + " {}", "report {}"),
        *("inspect relu --plot {}/a.svg", "run study.py --set data.source=tfds:mnist --set data.tfds_dir={}"),
    ],
)
def test_a_url_is_no_folder(here, small, offline, line, url):
    before = set(here.rglob("*"))
    with pytest.raises(InputError, match=f"{url}.* is a URL"):
        command(*line.format(url).split())
    assert {path for path in here.rglob("*") if "__pycache__" not in path.parts} == before


@pytest.mark.parametrize("variable", ["TFDS_DATA_DIR", "ACTBENCH_CACHE", "ACTBENCH_STATE"])
def test_a_url_in_the_environment_is_no_folder(here, small, offline, monkeypatch, variable):
    monkeypatch.setenv(variable, "gs://bucket/folder")
    with pytest.raises(InputError, match=f"{variable}: gs://bucket/folder is a URL"):
        small.run(*ONE_ARM, *["data.source=tfds:mnist"] * ("TFDS" in variable), test=True)
    assert (small.out.exists(), (here / "gs:").exists()) == (False, False)


def test_a_colon_elsewhere_in_a_name_is_no_url(here):
    for out in ("12:30", "lr:0.1/a", here / "gs:/a"):
        command("publish", "study", out)
        assert len(actbench.load(out).arms) == 2


def test_lost_step_times_are_named_and_can_be_restored(small):
    from actbench.study.plan import make_plan, reopen

    folder, plan = StudyFolder(small.out), small.plan("budget.match=time", "tune.learning_rates=")
    config, pending = plan.config, plan.manifest
    folder.write_plan(pending, plan.specs, config)
    folder.add_step_time_ratios({pending.timing_key(arm): 1.0 if arm.baseline else 2.0 for arm in pending.arms})
    plan = make_plan(config, folder)
    folder.write_plan(plan.manifest, plan.specs, plan.config)
    (small.out / "paces.json").rename(small.root / "backup.json")
    for action in (api.look, api.profile):
        with pytest.raises(InputError, match=r"paces\.json is missing.*Restore it"):
            action(small.out)
    (small.root / "backup.json").rename(small.out / "paces.json")
    assert [arm.steps for arm in reopen(folder).manifest.arms] == [40, 20]
