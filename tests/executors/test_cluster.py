"""The driver and the worker, on an engine that stays in this process. tests/test_faults.py has the real engines."""

import _thread
import signal

import pytest

import actbench
from actbench.activations.declare import ACTIVATIONS
from actbench.config import load_config
from actbench.data.arrays import OWN_SOURCES
from actbench.errors import ActbenchError, InputError, RunsCrashed
from actbench.executors import cluster as driver
from actbench.executors import local as executor
from actbench.executors import on_slurm
from actbench.executors.worker import ClusterTask, Ending, perform
from actbench.store import StudyFolder
from actbench.study.backlog import backlog
from actbench.study.progress import Progress
from actbench.tasks.heads import LOSSES
from actbench.tasks.scoring import OWN_METRICS
from actbench.training.optimizers import OWN_OPTIMIZERS
from tests.small import ONE_ARM, arrays, results_of

ONE_TASK = (*ONE_ARM, "cluster.workers=1")


def run(small, *overrides, test=False, on="ray"):
    return actbench.run(small.config, small.out, test, executor=on, overrides=overrides).study


def save_a_checkpoint(task, step):
    (StudyFolder(task.folder).checkpoints_of(list(task.runs[:1]), None) / str(step)).mkdir(parents=True)


def test_workers_give_the_local_results_and_a_finished_study_submits_nothing(small, engine):
    clustered = run(small, "activations=relu", "cluster.cpus=2", test=True)
    local = small.run("activations=relu", test=True, out="local").study
    assert (results_of(clustered), clustered.tests) == (results_of(local), local.tests)
    assert sorted(run_id for task in engine.tasks for run_id in task.runs) == sorted(local.runs)
    engine.tasks.clear()
    run(small, "activations=relu", "cluster.workers=3", test=True)
    assert engine.tasks == []


def test_a_task_is_retried_while_it_gets_somewhere_and_then_given_up(small, engine):
    def die(task):
        if len(engine.tasks) <= 4:
            save_a_checkpoint(task, len(engine.tasks))
        return Ending(cause="its worker died")

    engine.attempt = die
    with pytest.raises(RunsCrashed, match=r"2 of the runs.* relu .*worker died, after 2 attempts that saved nothing"):
        run(small, *ONE_TASK, "cluster.retries=1")
    assert len(engine.tasks) == 4 + 2


@pytest.mark.parametrize(("split", "message"), [("train", "training data has changed"), ("test", "test data has")])
def test_a_worker_with_other_data_trains_nothing_and_is_not_retried(small, engine, split, message):
    def elsewhere(task):
        small.write_data(**{f"x_{split}": arrays()[f"x_{split}"] ** 3})
        return perform(task)

    engine.attempt = elsewhere
    with pytest.raises(RunsCrashed, match=message):
        run(small, *ONE_TASK)
    assert (len(engine.tasks), StudyFolder(small.out).run_ids()) == (1, set())


def test_runs_are_told_to_stop_by_an_interrupt_that_is_no_signal(small, monkeypatch):
    """It is how Ray cancels a task."""
    stopped = []

    def train(pack, checkpoints, stop, on_step, on_start):
        on_start()
        stop.wait(2)  # On a busy machine, the main thread may still be submitting this pack.
        _thread.interrupt_main()
        stopped.append(stop.wait(60))

    monkeypatch.setattr(executor, "train", train)
    with pytest.raises(KeyboardInterrupt):
        small.run(*ONE_ARM, "seeds=5")
    assert stopped == [True]


def test_a_worker_that_cannot_see_the_folder_says_so(tmp_path):
    ending = perform(ClusterTask(str(tmp_path / "absent"), "train", ("a-1",)))
    assert (ending.final, "must have that path on every machine" in ending.cause) == (True, True)


def test_a_stage_that_fails_is_named(small, engine):
    engine.attempt = lambda task: perform(task) if task.kind == "train" else Ending(cause="it was stopped", final=True)
    with pytest.raises(ActbenchError, match="profile stage failed because it was stopped"):
        run(small, *ONE_TASK, "profile.enabled=true")
    assert [task.kind for task in engine.tasks] == ["train", "profile"]


def test_a_task_holds_one_arm_and_keeps_its_stack_whole(small):
    manifest = small.plan().manifest
    due = backlog(StudyFolder(small.out), manifest).due  # two arms with four runs each
    arms = {run.id: run.arm.label for run in due}
    for overrides, sizes in {
        ("cluster.workers=1",): [4, 4],
        ("cluster.workers=4",): [2] * 4,
        ("cluster.workers=4", "cluster.gpus=1"): [4, 4],
        ("cluster.workers=8", "cluster.gpus=1", "execution.stack_size=2"): [2] * 4,
        ("cluster.runs_per_task=3",): [3, 1, 3, 1],
    }.items():
        tasks = driver.split(due, load_config(small.config, overrides).settings, "cluster.gpus=1" in overrides)
        assert [len(task) for task in tasks] == sizes
        assert sorted(run_id for task in tasks for run_id in task) == sorted(arms)
        assert all(len({arms[run_id] for run_id in task}) == 1 for task in tasks)


def test_code_that_workers_cannot_load_is_refused(small, engine, monkeypatch):
    monkeypatch.setattr(ACTIVATIONS, "own", dict(ACTIVATIONS.own))
    definition = "\n@actbench.activation\ndef only_in_the_config(z):\n    return z * (z > 0.5)\n"
    small.config.write_text(small.config.read_text() + definition)
    with pytest.raises(InputError, match="list that under `plugins`"):
        run(small, "activations=only_in_the_config")
    assert not small.out.exists()


@pytest.mark.parametrize(
    ("registry", "definition", "override"),
    [
        (OWN_OPTIMIZERS, "optimizer\ndef mine(learning_rate):\n    return optax.sgd(learning_rate)", "train.optimizer"),
        (LOSSES, "loss\ndef mine(model, x, y):\n    return model(x).std(axis=-1)", "train.loss"),
        (OWN_METRICS, "metric(higher_is_better=True)\ndef mine(outputs, y):\n    return outputs[:, 0]", "data.metrics"),
        (OWN_SOURCES, "source\ndef mine():\n    return dict(x=np.eye(60), y=np.arange(60) % 2)", "data.source"),
    ],
    ids=["optimizer", "loss", "metric", "source"],
)
def test_every_kind_of_plugin_must_be_where_workers_load_it(small, engine, monkeypatch, registry, definition, override):
    monkeypatch.setattr(registry, "own", dict(registry.own))
    small.config.write_text(f"{small.config.read_text()}\nimport numpy as np, optax\n@actbench.{definition}\n")
    with pytest.raises(InputError, match="list that under `plugins`"):
        run(small, f"{override}=mine")
    assert not small.out.exists()


def test_an_executor_that_cannot_be_used_writes_nothing(small, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for name, message in (("slrum", "Did you mean 'slurm'"), ("slurm", "needs sbatch")):
        with pytest.raises(InputError, match=message):
            run(small, *ONE_ARM, on=name)
    assert not small.out.exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.partition=a\ntouch b", "line break"),
        (r"cluster.sbatch={'comment': 'a\ntouch b'}", "cluster.sbatch"),
        ("cluster.sbatch={'a; touch b': 1}", "not the long name"),
        ("cluster.sbatch={'job-name': 'mine'}", "sets 'job-name' itself"),
        ("cluster.resources={'GPU': 1}", "cluster.gpus"),
    ],
)
def test_options_that_would_break_a_job_script_are_refused(small, override, message):
    with pytest.raises(InputError, match=message):
        load_config(small.config, [override])


@pytest.mark.parametrize("name", ["a\nb", "100%j"])
def test_a_folder_that_slurm_cannot_name_is_refused(small, monkeypatch, name):
    monkeypatch.setattr(on_slurm.shutil, "which", lambda command: command)
    with pytest.raises(InputError, match="cannot name its logs"):
        on_slurm.SlurmEngine(load_config(small.config).settings.cluster, StudyFolder(small.root / name), Progress())


@pytest.mark.parametrize(
    ("number", "saves", "requeues", "cause"),
    [
        (signal.SIGUSR2, True, 1, "time limit"),
        (signal.SIGUSR2, False, 0, "time limit"),
        (signal.SIGTERM, True, 0, "cancelled or preempted"),
    ],
)
def test_a_job_requeues_itself_only_out_of_time_and_after_saving(tmp_path, monkeypatch, number, saves, requeues, cause):
    def interrupted(task):
        try:
            signal.raise_signal(number)
        finally:
            if saves:
                save_a_checkpoint(task, 10)

    monkeypatch.setattr(on_slurm, "perform", interrupted)
    attempt, requeued = on_slurm.Attempt(ClusterTask(str(tmp_path), "train", ("a-1",)), tmp_path / "ending.json"), []
    handlers = {signal.SIGTERM: signal.getsignal(signal.SIGTERM)}
    handlers[signal.SIGUSR2] = signal.signal(signal.SIGUSR2, lambda *_: requeued.append(True))
    try:
        with pytest.raises(SystemExit):
            attempt()
    finally:
        for restored, handler in handlers.items():
            signal.signal(restored, handler)
    assert (len(requeued), cause in attempt.ending().cause) == (requeues, True)
