"""A study that is killed and continued leaves one unbroken curve for each run in each tracker."""

import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import actbench
from actbench.store import StudyFolder
from tests.extras.tracking import readers
from tests.small import ONE_ARM, results_of
from tests.tracking.following import Told

ROOT = Path(__file__).parents[3]
STUDY = (*ONE_ARM, "train.steps=100", "execution.packing=stacked", "execution.stack_size=2")
TRACKED = (*STUDY, "track.to=tensorboard,wandb,mlflow")
STALLING = f"""
import sys, threading
sys.path.insert(0, {str(ROOT)!r})
import actbench
from actbench.study.progress import Progress
from actbench.training.checkpoints import Checkpoints

save = Checkpoints.save
Checkpoints.save = lambda self, step, *rest: step <= 20 and save(self, step, *rest)

class Stalling(Progress):
    steps = 0
    def advance(self, runs, steps):
        self.steps += steps
        if self.steps == 2 * 70:
            threading.Event().wait()

overrides = [*{TRACKED!r}, "train.checkpoint_seconds=0.000001"]
actbench.run("study.py", "out", overrides=overrides, progress=Stalling())
"""
"""A study whose two runs have a checkpoint at step 20, have logged step 60, and then train no further."""


def wait_until(is_so, seconds=120):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("victims", ["the command, with W&B offline", "every process, with W&B online"])
def test_a_killed_study_leaves_one_unbroken_curve_for_each_run(small, store, victims, request):
    server = request.getfixturevalue("server") if "online" in victims else None

    def held():
        wandb = readers.wandb_online(server) if server else readers.wandb_offline(small.out)
        return readers.tensorboard(small.out), wandb, readers.mlflow_store(store)

    began, command = time.time(), subprocess.Popen([sys.executable, "-c", STALLING])
    try:
        wait_until(lambda: command.poll() or all([len(run.points) for run in runs] == [6, 6] for runs in held()))
        assert not list(small.out.glob("runs/*/record.json"))
        followers = psutil.Process(command.pid).children(recursive=True)
        for process in followers if server else ():
            process.kill()
    finally:
        command.kill()
        command.wait()
    assert len(followers) >= 3
    wait_until(lambda: not any(map(is_alive, followers)), 30)
    killed = time.time()
    assert {step.name for step in small.out.glob("checkpoints/*/*")} == {"10", "20"}

    told = Told()
    study = actbench.run(small.config, small.out, True, overrides=TRACKED, progress=told).study
    assert not [warning for warning in told.warnings if "because" in warning]
    assert results_of(study) == results_of(small.run(*STUDY, out="untracked").study)
    for runs in held():
        assert sorted(run.settings.get("run_id", "") for run in runs) == ["", *sorted(study.runs)]
        for run in (run for run in runs if run.points):
            record, (steps, times, losses) = study.runs[run.settings["run_id"]], zip(*run.points, strict=True)
            assert steps == tuple(range(10, 101, 10))
            assert losses == pytest.approx(record.curves.train_loss, rel=1e-6)
            assert [began, *times[:6], killed, *times[6:]] == sorted([began, killed, *times])
            test = StudyFolder(small.out).test(study.manifest.data.test_fingerprint, record.id)
            assert run.summary["test/loss"] == pytest.approx(test.scores.metrics["loss"], rel=1e-6)
