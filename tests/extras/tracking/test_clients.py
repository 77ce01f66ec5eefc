"""The real clients of W&B and MLflow get each run once, nothing private, and leave a user's own runs alone."""

import itertools
import socket
import subprocess
import sys
from dataclasses import replace

import mlflow
import pytest
import wandb

from actbench import InputError
from actbench.store import StudyFolder
from actbench.tracking.runs import TrackedStudy
from actbench.tracking.to_mlflow import Mlflow
from scripts.support.synthetic import STEPS, Fake, look_at, make_study, save
from tests.extras.tracking import readers
from tests.tracking.following import follow, tracked_by

MARK = "zqmarker"
FAKES = Fake("relu", (0.70, 0.71), baseline=True), Fake(f"mine(table='/{MARK}/a.npy', learn=True)", (0.80, 0.82))
STUDY = make_study(*FAKES, tuned=False, data={"source": f"/{MARK}/data.csv"}, cluster={"address": MARK})


def assert_whole(runs, study):
    """Each run is there once with each step once, and one more run has the findings."""
    assert sorted(run.settings.get("run_id", "") for run in runs) == ["", *sorted(study.runs)]
    assert sorted([step for step, *_ in run.points] for run in runs) == [[], *[list(STEPS)] * len(study.runs)]


def scored(runs):
    return sorted(run.summary["test/accuracy"] for run in runs if "test/accuracy" in run.summary)


def test_test_scores_and_findings_follow_the_look_and_nothing_private_is_sent(tmp_path, server, store, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "ours")
    monkeypatch.setenv("WANDB_TAGS", "paper")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "ours")
    study, path = tracked_by(STUDY, "wandb", "mlflow", "tensorboard"), tmp_path / MARK / "first"
    finding = "finding/mine(table='<private 1>', learn=True)"
    for each, scores in ((study, []), (look_at(study), [0.70, 0.71, 0.80, 0.82])):
        assert follow(save(each, path)) == []
        for runs in readers.wandb_online(server), readers.mlflow_store(store), readers.tensorboard(path):
            assert_whole(runs, study)
            assert scored(runs) == pytest.approx(scores)
            assert ("provisional" in str([run.summary for run in runs])) == (not scores)
        assert finding in next(run.summary for run in readers.wandb_online(server) if not run.points)
    assert {(run["project"], run["groupName"], run["tags"][0]) for run in server.runs.values()} == {
        ("ours", "first", "paper")
    }
    assert len(mlflow.MlflowClient(store).search_experiments(filter_string="name = 'ours'")) == 1
    sent = b"".join(server.bodies) + repr(readers.mlflow_store(store)).encode()
    assert not [
        text for text in (MARK, str(tmp_path), sys.prefix, f'"{socket.gethostname()}"') if text.encode() in sent
    ]

    server.bodies.clear()
    moved = path.rename(tmp_path / "first")
    assert (follow(moved), server.bodies) == ([], [])
    for note in moved.glob("tracking/wandb-*"):  # A kill fell between sending and noting that it was sent.
        note.unlink()
    assert follow(moved) == []
    assert_whole(readers.wandb_online(server), study)
    assert_whole(readers.mlflow_store(store), study)


def test_offline_runs_are_whole_and_can_be_synced_before_and_after_the_look(tmp_path, server, monkeypatch):
    study, path = tracked_by(STUDY, "wandb"), tmp_path / "study"
    for each, scores in ((study, []), (look_at(study), [0.70, 0.71, 0.80, 0.82])):
        with monkeypatch.context() as patch:
            patch.setenv("WANDB_MODE", "offline")
            server.bodies.clear()
            assert (follow(save(each, path)), server.bodies) == ([], [])
        assert_whole(readers.wandb_offline(path), study)
        subprocess.run([sys.executable, "-m", "wandb", "sync", path / "wandb"], check=True)
        assert_whole(runs := readers.wandb_online(server), study)
        assert scored(runs) == scores


def test_a_history_that_the_server_refused_is_reported_and_sent_later(tmp_path, server):
    path, server.refuses_history = save(tracked_by(STUDY, "wandb"), tmp_path / "study"), True
    (warning,) = follow(path)
    assert warning.startswith("W&B lacks some of the study, because ConnectionError: the server refused a run")
    server.refuses_history = False
    assert follow(path) == []
    assert_whole(readers.wandb_online(server), STUDY)


def test_wandb_without_a_login_is_refused_before_anything_is_written(small, server, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(InputError, match=r"not logged in\. Run `wandb login`, or set WANDB_MODE=offline"):
        small.run("track.to=tensorboard,wandb")
    assert (small.out.exists(), server.bodies) == (False, [])


def test_the_users_own_runs_go_on_undisturbed(tmp_path, store, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "own")
    monkeypatch.setenv("WANDB_NAME", "own")
    path = save(tracked_by(STUDY, "wandb", "mlflow"), tmp_path / "study")
    try:
        with wandb.init(settings=wandb.Settings(x_disable_machine_info=True, x_disable_stats=True)) as own:
            with mlflow.start_run() as other:
                assert follow(path) == []
                assert (wandb.run, mlflow.active_run()) == (own, other)
                mlflow.log_metric("mine", 1)
            own.log({"train/loss": 1.0})
    finally:
        wandb.teardown()
    assert [len(run.points) for run in readers.wandb_offline(tmp_path)] == [1]
    assert mlflow.get_run(other.info.run_id).data.metrics == {"mine": 1}
    assert_whole(readers.wandb_offline(path), STUDY)
    assert_whole([run for run in readers.mlflow_store(store) if "mine" not in run.summary], STUDY)


class Killed(BaseException):
    pass


def test_mlflow_has_each_point_once_after_a_kill_that_follows_any_request(tmp_path, store):
    folder = StudyFolder(save(look_at(STUDY), tmp_path / "study"))
    whole = next(TrackedStudy(folder).runs("running"))

    class Dying:
        def __init__(self, client, requests):
            self.client, self.requests = client, requests

        def __getattr__(self, name):
            def request(*arguments, **options):
                answer = getattr(self.client, name)(*arguments, **options)
                self.requests -= 1
                if not self.requests:
                    raise Killed
                return answer

            return request

    for requests in itertools.count(1):
        run, tracker = replace(whole, id=str(requests)), Mlflow(folder)
        tracker.connect()
        tracker._client = Dying(tracker._client, requests)
        try:
            tracker.send(replace(run, state="running", steps=run.steps[:2], times=run.times[:2], scores={}))
            tracker.send(run)
            break
        except Killed:
            # Other times make any repeated point show, which MLflow would otherwise merge with its twin.
            if (tracker := Mlflow(folder)).connect().get(run.id) != run.version:
                tracker.send(replace(run, times=[moment + 1 for moment in run.times]))
    runs = readers.mlflow_store(store)
    assert len(runs) == requests > 5
    found = {(tuple(step for step, *_ in run.points), run.summary["status"], *scored([run])) for run in runs}
    assert found == {(STEPS, "FINISHED", 0.70)}


def test_mlflow_keeps_odd_names_apart_and_a_deleted_run_deleted(tmp_path, store):
    folder = StudyFolder(save(STUDY, tmp_path / "study"))
    names = ["val/m(a*b)", "val/m(a+b)", "val/../é", "val/" + "x" * 300]
    run = next(TrackedStudy(folder).runs("running"))
    run = replace(run, series={name: [index] * len(STEPS) for index, name in enumerate(names)}, scores={})
    (tracker := Mlflow(folder)).connect()
    tracker.send(run)
    (stored,) = mlflow.search_runs(experiment_names=["study"], output_format="list")
    assert sorted(stored.data.metrics.values()) == [0, 1, 2, 3]
    mlflow.delete_run(stored.info.run_id)
    tracker.connect()
    tracker.send(replace(run, scores={"test/accuracy": 1}))
    assert readers.mlflow_store(store) == []


def test_mlflow_makes_its_default_store_and_a_server_that_is_down_is_reported(tmp_path, monkeypatch):
    path = save(tracked_by(STUDY, "mlflow"), tmp_path / "study")
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        (warning,) = follow(path)
    assert warning.startswith("MLflow lacks some of the study, because MlflowException")
    assert follow(path) == []
    assert_whole(readers.mlflow_store(f"sqlite:///{tmp_path / 'mlflow.db'}"), STUDY)
    assert not list(tmp_path.glob(".mlflow*"))
