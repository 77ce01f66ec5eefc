"""Runs log their curves as they train, each step once, and `status` shows them."""

import dataclasses
import time
from statistics import fmean

import pytest

import actbench
from actbench.records import Curves
from actbench.report.commands.summaries import status
from actbench.store import StudyFolder
from actbench.store.curves import CurveLog, TimedCurves
from scripts.support.synthetic import BASE, STRONG, edited, make_study, save, without
from tests.executors.conftest import engine  # noqa: F401
from tests.report.studies import AWKWARD, RELU, WINNER
from tests.small import ONE_ARM
from tests.training.stopping import trained
from tests.training.test_loop import pack_of


def evaluations(*steps):
    values = [1 / step for step in steps]
    curves = Curves(step=steps, train_loss=values, val={"accuracy": [1 - value for value in values]})
    return TimedCurves(100.0, tuple(100.0 + step for step in steps), curves)


def test_a_log_that_is_cut_anywhere_is_read_to_its_last_whole_line_and_goes_on_from_there(tmp_path):
    folder, file = StudyFolder(tmp_path), tmp_path / "runs/a/curves.jsonl"
    for steps in ((1, 2), (4,)):
        CurveLog(folder, "a").append(evaluations(*steps))
    whole = file.read_bytes()
    first = whole.index(b"\n") + 1
    damaged = [whole[:first] + rest for rest in (b"\0\0\n", whole[:first], whole[first:].replace(b"accuracy", b"x"))]
    for content in (*(whole[:size] for size in range(0, len(whole), 7)), whole[:-1], *damaged):
        file.write_bytes(content)
        log, kept = CurveLog(folder, "a"), (1, 2) * (len(content) >= first)
        assert (log.read(), log.last_step()) == (evaluations(*kept) if kept else None, max(kept, default=0))
        log.append(evaluations(5))
        assert CurveLog(folder, "a").read() == evaluations(*kept, 5)


@pytest.mark.usefixtures("quick_compilation")
def test_a_stack_that_goes_back_to_step_0_or_loses_its_logs_has_each_step_once(small, tmp_path):
    pack = pack_of(small, 2, [0.01, 0.003])
    plain, _ = trained(pack, tmp_path / "plain")
    pack = dataclasses.replace(pack, folder=StudyFolder(small.out))
    logs, moments = [CurveLog(pack.folder, job.id) for job in pack.jobs], [time.time()]
    trained(pack, tmp_path / "lost", stop_at=20)
    assert [log.read().curves.step for log in logs] == [(10, 20)] * 2
    moments.append(time.time())
    trained(pack, tmp_path / "kept", stop_at=30)
    (small.out / "runs" / pack.jobs[1].id / "curves.jsonl").unlink()
    moments.append(time.time())
    runs, _ = trained(pack, tmp_path / "kept")
    assert [run.record for run in runs] == [run.record for run in plain]
    assert [log.read().curves for log in logs] == [run.record.curves for run in runs]
    first, second = (log.read() for log in logs)
    order = [moments[0], first.began, *first.times[:2], moments[1], first.times[2], moments[2], first.times[3]]
    assert order == sorted(order)
    assert second.times == (None, None, None, first.times[3])

    (blocked := tmp_path / "file").write_text("")
    unlogged, _ = trained(dataclasses.replace(pack, folder=StudyFolder(blocked)), tmp_path / "unlogged")
    assert [run.record for run in unlogged] == [run.record for run in plain]


@pytest.mark.slow
@pytest.mark.usefixtures("engine")
def test_a_clusters_workers_log_their_curves_for_the_commands_trackers(small):
    overrides = (*ONE_ARM, "track.to=tensorboard")
    study = actbench.run(small.config, small.out, executor="ray", overrides=overrides).study
    logged = {run_id: CurveLog(StudyFolder(small.out), run_id).read().curves for run_id in study.runs}
    assert logged == {run_id: record.curves for run_id, record in study.runs.items()}
    assert len(list(small.out.glob("tensorboard/*/relu/swap/*/events.*"))) == 2
    assert small.run(*ONE_ARM).study.runs.keys() == study.runs.keys()


def lines(path):
    return [line.split() for line in status(StudyFolder(path).read(), 120).splitlines()]


def test_status_shows_the_validation_scores_of_finished_and_running_runs(tmp_path):
    study = make_study(RELU, WINNER, tested=True)
    for key, test in study.tests.items():
        scores = test.scores.model_copy(update={"metrics": {"accuracy": 0.4321, "loss": 0.4321}})
        study.tests[key] = test.model_copy(update={"scores": scores})
    running, retried, crashed = (study.manifest.arms[1].trials[1].run_id(seed) for seed in (102, 103, 104))
    for run_id in (retried, crashed):
        study = edited(study, run_id, status="crashed", val=None)
    folder = StudyFolder(tmp_path)
    CurveLog(folder, crashed).append(evaluations(20))
    time.sleep(0.02)
    save(without(study, running), tmp_path)
    time.sleep(0.02)
    CurveLog(folder, running).append(evaluations(20, 40))
    CurveLog(folder, retried).append(evaluations(20))

    shown = lines(tmp_path)
    assert ["relu", f"{fmean(BASE):.4f}", "(5)", "0.7000", "(6)", f"{fmean(BASE):.4f}", "(5)"] in shown
    assert ["strong", f"{fmean(STRONG):.4f}", "(5)", "0.7000", "(6)", f"{fmean(STRONG[:2]):.4f}", "(2)"] in shown
    assert [line[:9] for line in shown if "100" in line] == [
        ["strong", "tuned", "0.01", "102", "40", "of", "100", "0.02500", "0.9750"],
        ["strong", "tuned", "0.01", "103", "20", "of", "100", "0.05000", "0.9500"],
    ]
    assert "0.4321" not in str(shown)


@pytest.mark.parametrize("name", ["always diverged", "nothing finished", "no validation split"])
def test_status_has_scores_only_where_there_are_some(tmp_path, name):
    shown = lines(save(AWKWARD[name], tmp_path))
    assert (["Validation", "accuracy", "so", "far"] in shown) == (name == "always diverged")
