"""What a tracker is told of a study, and how TensorBoard's files grow."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from actbench.analysis.state import stage_runs
from actbench.records import Curves
from actbench.report.export import write_export
from actbench.store import StudyFolder
from actbench.store.curves import CurveLog, TimedCurves
from actbench.tracking.runs import TrackedStudy
from actbench.tracking.to_tensorboard import TensorBoard, export
from scripts.support.synthetic import STEPS, STRONG, look_at, make_study, save, without
from tests.report.studies import AWKWARD, ODD_NAMES, RELU, WINNER
from tests.report.test_privacy import MARK, marked_study

RELEASED = Path(__file__).parents[1] / "store/released/de810d1"


def everything(path):
    study = TrackedStudy(StudyFolder(path))
    return [*study.runs("running"), study.findings()]


def log(path, record, span):
    """Log a slice of a record's evaluations, as if each step had taken a second."""
    curves = record.curves
    val = {name: values[span] for name, values in curves.val.items()}
    part = curves.model_copy(update={"step": STEPS[span], "train_loss": curves.train_loss[span], "val": val})
    CurveLog(StudyFolder(path), record.id).append(TimedCurves(1e9, tuple(1e9 + step for step in part.step), part))


def scored(path):
    return [run for run in everything(path) if any(name.startswith("test/") for name in run.scores)]


def test_a_test_score_is_told_only_once_its_look_is_on_record_and_has_ended(tmp_path):
    study = make_study(RELU, WINNER, tested=True)
    assert not scored(save(replace(study, looks=()), tmp_path / "unrecorded"))
    runs = scored(save(study, tmp_path / "recorded"))
    tuned = [run for run in runs if (run.labels["activation"], run.labels["stage"]) == ("strong", "tuned")]
    assert ([run.scores["test/accuracy"] for run in tuned], len(runs)) == (list(STRONG), 20)
    assert tuned[0].name == "strong rate=0.01 seed=100"

    sequential = shutil.copytree(RELEASED / "sequential", tmp_path / "sequential")
    assert scored(sequential)
    for later in sequential.glob("runs/*-[789]"):
        shutil.rmtree(later)
    assert list(sequential.glob("runs/*/test-*.json"))
    assert not scored(sequential)
    assert "test accuracy" not in everything(sequential)[-1].text


def test_nothing_private_is_told_of_a_finished_or_a_running_run(tmp_path):
    study = marked_study()
    record = next(iter(study.runs.values()))
    path = save(without(study, record.id), tmp_path / MARK)
    curves = record.curves.model_copy(update={"val": {f"mine(table='/{MARK}')": record.curves.train_loss}})
    log(path, record.model_copy(update={"curves": curves}), slice(2))
    runs = everything(path)
    assert [run.id for run in runs if run.state == "running"] == [record.id]
    assert MARK not in repr(runs)


@pytest.mark.parametrize("study", [ODD_NAMES, *AWKWARD.values()], ids=["odd names", *AWKWARD])
def test_each_run_is_told_once_under_paths_of_its_own(tmp_path, study):
    *runs, findings = everything(save(study, tmp_path))
    assert sorted(run.id for run in runs) == sorted({run.id for run in stage_runs(study)} & study.runs.keys())
    paths = [path for run in runs for path in run.paths]
    assert len(set(paths)) == len(paths) >= len(runs)
    assert all(len(run.times) == len(run.steps) and run.began for run in runs)
    assert "<script>" not in findings.text


def event_files(root):
    return {file.relative_to(root): file.read_bytes() for file in root.rglob("events.*")}


def test_live_files_only_grow_and_are_those_that_the_command_writes(tmp_path):
    study = make_study(RELU, WINNER, tuned=False)
    record, folder = next(iter(study.runs.values())), StudyFolder(path := tmp_path / "study")
    before, inodes = {}, set()
    for stage, span in ((without(study, record.id), slice(2)), (study, slice(2, 5)), (look_at(study), None)):
        if span:
            log(path, record, span)
        for run in everything(save(stage, path)):
            TensorBoard(folder).send(run)
        now = event_files(path / "tensorboard")
        (name,) = [name for name in now if "1000000000" in name.name]
        assert now[name].startswith(before.get(name, b""))
        assert (len(now), len(now[name]) > len(before.get(name, b""))) == (11, True)
        before, inodes = now, inodes | {(path / "tensorboard" / name).stat().st_ino}
    assert len(inodes) == 1
    assert "edited" not in write_export(export(folder), path / "tensorboard")
    assert event_files(path / "tensorboard") == before

    (path / "tensorboard" / name).write_bytes(before[name][:-5])
    TensorBoard(folder).send(next(run for run in everything(path) if run.id == record.id))
    assert event_files(path / "tensorboard") == before


def test_a_run_that_diverged_before_any_evaluation_is_in_tensorboard(tmp_path):
    study = AWKWARD["always diverged"]
    runs = {run_id: record.model_copy(update={"curves": Curves()}) for run_id, record in study.runs.items()}
    folder = StudyFolder(save(replace(study, runs=runs), tmp_path))
    write_export(export(folder), tmp_path / "events")
    files = event_files(tmp_path / "events")
    assert sum(b"selected/val/accuracy" in content for content in files.values()) == len(list(stage_runs(study))) > 0
