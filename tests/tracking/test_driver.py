"""A tracker that is missing, fails or hangs costs no run, holds up nothing for long, and leaves no process."""

import sys
import time

import psutil
import pytest

import actbench
from actbench import InputError
from actbench.executors.local import ThisMachine
from actbench.store import StudyFolder
from actbench.tracking import driver
from scripts.support.synthetic import make_study, save
from tests.report.studies import RELU, WINNER
from tests.small import ONE_ARM
from tests.tracking.following import Idle, Told, tracked_by

CLIENT = """
import os, pathlib, time

def get_tracking_uri():
    return "http://someone:secret@tracker"

def MlflowClient(uri):
    pathlib.Path(__file__).with_name("called").touch()
    print("Clients print.")
    {fault}
"""


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Returns a function that puts a client with a fault in the place of MLflow's."""

    def install(fault):
        (package := tmp_path / "clients/mlflow").mkdir(parents=True)
        (package / "__init__.py").write_text(CLIENT.format(fault=fault))
        (package / "entities.py").write_text("Metric = Param = Run = RunTag = ViewType = object")
        monkeypatch.syspath_prepend(package.parent)
        monkeypatch.delitem(sys.modules, "mlflow", raising=False)
        return package / "called"

    yield install
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    assert not [child for child in children if "actbench.tracking.follower" in child.cmdline()]


def wait_for(file):
    deadline = time.monotonic() + 60
    while not file.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_client_is_refused_before_anything_is_written(small, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=rf"{name}, which is not installed.*pip install '.*\[{name}\]'"):
        small.run(*ONE_ARM, f"track.to=tensorboard,{name}")
    assert not small.out.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise OSError('no route')", "OSError: no route"), ("os._exit(9)", "the process that sends to it has ended")],
)
def test_a_tracker_that_fails_costs_no_run_and_no_other_tracker(small, faulty, caplog, fault, cause):
    faulty(fault)
    results = small.run(*ONE_ARM, "track.to=mlflow,tensorboard")
    assert list(results.runs.status) == ["done"] * 2
    assert f"MLflow lacks some of the study, because {cause}. " in caplog.text
    assert f"`actbench run {small.out}` sends the rest" in caplog.text
    assert len(list(small.out.glob("tensorboard/**/events.*"))) == 3


@pytest.mark.slow
def test_a_tracker_that_hangs_is_left_behind(small, faulty, monkeypatch):
    called, told = faulty("time.sleep(1000)"), Told()

    def announce(paragraphs):
        said.extend(paragraphs if not said else ())
        monkeypatch.setattr(driver, "PATIENCE", 2)  # Starting a process may take longer than that.

    said, told.announce, told.stage = [], announce, lambda description: wait_for(called)
    results = actbench.run(small.config, small.out, overrides=(*ONE_ARM, "track.to=mlflow"), progress=told)
    assert list(results.runs.status) == ["done"] * 2
    assert said == ["MLflow gets the runs in the experiment out at http://tracker."]
    assert told.warnings[-1].startswith("MLflow lacks some of the study, because it has not answered for 2 seconds")


@pytest.mark.slow
def test_an_interruption_ends_a_follower_that_hangs(tmp_path, faulty):
    called, told = faulty("time.sleep(1000)"), Told()
    folder = StudyFolder(save(tracked_by(make_study(RELU, WINNER), "mlflow"), tmp_path / "study"))

    def interrupted():
        with driver.tracked(Idle(), folder.manifest(), folder, told) as machines, machines.working():
            wait_for(called)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert told.warnings == []  # It did not wait to see whether the follower would answer.


@pytest.mark.slow
def test_followers_rest_while_this_machine_measures_step_times(tmp_path):
    folder = StudyFolder(save(tracked_by(make_study(RELU, WINNER), "tensorboard"), tmp_path))

    class Measuring(Idle, ThisMachine):
        def __init__(self):
            pass

        def profile(self):
            time.sleep(3)
            assert not (tmp_path / "tensorboard").exists()

    with driver.tracked(Measuring(), folder.manifest(), folder, Told()) as machines, machines.working():
        machines.profile()
        wait_for(tmp_path / "tensorboard")
