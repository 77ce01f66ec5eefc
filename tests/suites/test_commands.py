"""Every command that takes a config or a folder, given a suite."""

import json

import pytest
from typer.testing import CliRunner

import actbench
from actbench import InputError
from actbench.cli.app import app
from tests.suites.conftest import TASKS

pytestmark = pytest.mark.slow


def command(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_plan_data_and_probe_cover_every_task(trained):
    found = json.loads(command("plan", trained.out, "--set", "first:seeds=5,6,7", "--json"))
    assert (found["runs"]["new"], found["runs"]["reused"]) == (2, 8)
    assert found["estimate"]["most_seconds"] == sum(own["estimate"]["most_seconds"] for own in found["tasks"].values())
    assert [arm["task"] for arm in found["arms"]] == ["first", "first", "Second Task", "Second Task"]
    assert list(json.loads(command("data", trained.config, "--json"))["tasks"]) == list(TASKS)
    assert "Second Task\n===========\n\nb.npz: classification" in command("data", trained.out)
    assert list(actbench.probe(trained.config, overrides=["activations=relu"]).rows.task) == list(TASKS)


def test_copies_of_a_suite_have_its_table_and_nothing_private(trained):
    assert command("status", trained.out).count(".npz: complete") == 2
    assert "Across 2 tasks: untuned test scores" in command("test", trained.out)
    table = trained.report()["table"]
    command("publish", trained.out, copy := trained.root / "copy")
    command("export", trained.out)
    command("tensorboard", trained.out)
    assert json.loads(command("report", copy, "--format", "json"))["table"] == table
    assert json.loads((trained.out / "export/report.json").read_text())["table"] == table
    assert (trained.out / "export/second-task/report.tex").is_file()
    assert {path.name for path in (trained.out / "tensorboard").iterdir()} == {"first", "second-task"}
    shared = [file for folder in (copy, trained.out / "export") for file in folder.rglob("*") if file.is_file()]
    assert not any(text.encode() in file.read_bytes() for file in shared for text in (str(trained.root), "b.npz"))
    pooled = json.loads(command("pool", trained.out, "--format", "json"))["table"]
    assert [row["mean_rank"] for row in pooled] == [row["mean_rank"] for row in table]


def test_every_task_and_the_sum_are_estimated_before_the_first_trains(suite):
    shown = CliRunner().invoke(app, ["run", str(suite.config), "--out", str(suite.out), "--set", "activations=relu"])
    before, _, after = shown.stderr.partition("first (1 of 2): swap on")
    assert (before.count("Estimated time on this machine"), before.count("Estimated time of all tasks")) == (2, 1)
    assert "Second Task (2 of 2): swap on" in after


def test_profile_measures_every_task(trained):
    trained.run("activations=relu")
    command("profile", trained.out)
    assert all(own.study.profile for own in actbench.load(trained.out).tasks.values())


def test_a_command_for_one_study_names_the_folders_of_the_tasks(trained):
    for arguments in (("diff", trained.out, trained.out), ("to-torch", "relu", "--from", trained.out)):
        with pytest.raises(InputError, match=r"Name the folder of one task: .*first, .*second-task"):
            command(*arguments)
    with pytest.raises(AttributeError, match=r"tasks\['first'\].model"):
        actbench.load(trained.out).model("any")
