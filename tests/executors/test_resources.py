"""What a task asks for, and what the driver and the workers make of it. The scheduler's libraries submit nothing."""

from dataclasses import replace

import pytest
import submitit

import actbench
from actbench.config import load_config
from actbench.config.cluster import ClusterSettings, accelerators, most_task_bytes
from actbench.errors import InputError, RunsCrashed
from actbench.executors import on_slurm
from actbench.executors.worker import Ending
from actbench.store import StudyFolder
from actbench.study.plan import make_plan
from actbench.study.progress import Progress
from actbench.target import Target
from tests.small import ONE_ARM

# Training 90 billion parameters takes 2 TB. That is more than this machine has, and eight accelerators might have it.
HUGE = (*ONE_ARM, "cluster.workers=1", "models=mlp(width=300000, depth=2)", "budget.match=none")


def run(small, *overrides, on="ray"):
    actbench.run(small.config, small.out, executor=on, overrides=overrides)


@pytest.mark.parametrize(
    ("sbatch", "gpus"),
    [
        ({"gres": "gpu"}, 1),
        ({"gres": "gpu:2"}, 2),
        ({"gres": "gpu:a100"}, 1),
        ({"gres": "gpu:kepler:2"}, 2),
        ({"gres": "gpu:3090:2"}, 2),
        ({"gres": "gpu:1g.10gb:1"}, 1),
        ({"gres": "tmpdisk:100G,gpu:v100:2,gpu:a100:1"}, 3),
        ({"gres": "shard:4"}, 1),
        ({"gres": "mps:50"}, 1),
        ({"gres": "gpu:0"}, 0),
        ({"gres": "gpumem:20G"}, 0),
        ({"gres": "none"}, 0),
        ({"gres": False}, 0),
        ({"gpus": 4}, 4),
        ({"gpus": "volta:3,kepler:1"}, 4),
        ({"gpus-per-node": "h100:8", "gpus": 8}, 8),
        ({"gpus-per-task": 2}, 2),
        ({"gpus-per-socket": 2, "sockets-per-node": 2}, 4),
        ({"tres-per-task": "cpu=4,gres/gpu:a100=2"}, 2),
        ({"tres-per-task": "gres/gpu:3"}, 3),
        ({"constraint": "gpu", "gpu-bind": "closest"}, 0),
    ],
)
def test_gpus_count_however_sbatch_is_asked_for_them_and_only_on_slurm(sbatch, gpus):
    cluster = ClusterSettings(sbatch=sbatch)
    assert (accelerators(cluster, "slurm"), accelerators(cluster, "ray")) == (gpus, 0)


@pytest.mark.parametrize(
    ("asked", "gib"),
    [
        ({}, 0),
        ({"sbatch": {"gres": "tmpdisk:100G"}}, 0),
        ({"sbatch": {"mem": "2T"}}, 2048),
        ({"sbatch": {"mem": 4096}}, 4),
        ({"sbatch": {"mem-per-cpu": "8gb"}, "cpus": 4}, 32),
    ],
)
def test_memory_counts_however_it_is_asked_for(asked, gib):
    assert most_task_bytes(ClusterSettings(**asked)) == gib * 2**30


@pytest.mark.parametrize(
    ("asked", "lines"),
    [
        ({"gpus": 2}, ["--gpus-per-node=2"]),
        ({"gpus": 2, "sbatch": {"gres": "tmpdisk:9G"}}, ["--gpus-per-node=2", "--gres=tmpdisk:9G"]),
        ({"gpus": 2, "sbatch": {"gres": "gpu:a100:2"}}, ["--gres=gpu:a100:2"]),
        ({"gpus": 2, "sbatch": {"gpus": "a100:2"}}, ["--gpus=a100:2"]),
    ],
)
def test_a_job_script_asks_for_its_gpus_once(tmp_path, monkeypatch, asked, lines):
    monkeypatch.setattr(on_slurm.shutil, "which", lambda command: command)
    monkeypatch.setattr(submitit.SlurmExecutor, "submit_array", lambda self, _: self._make_submission_file_text("", ""))
    script = on_slurm.SlurmEngine(ClusterSettings(**asked), StudyFolder(tmp_path), Progress())._submit([], tmp_path)
    assert [line.split()[1] for line in script.splitlines() if line.startswith("#SBATCH --g")] == lines


def test_a_job_with_gres_keeps_a_stack_whole_and_does_not_fall_back_to_the_cpu(small, engine):
    with pytest.raises(RunsCrashed, match="asked for an accelerator, but JAX finds none"):
        run(small, "activations=relu", "cluster.workers=4", "cluster.sbatch={'gres': 'gpu:1'}", on="slurm")
    assert [len(task.runs) for task in engine.tasks] == [4]


@pytest.mark.parametrize(
    ("asked", "executor"),
    [
        ("cluster.gpus=8", "ray"),
        ("cluster.resources={'TPU': 8}", "ray"),
        ("cluster.sbatch={'gres': 'gpu:h100:8'}", "slurm"),
        ("cluster.sbatch={'mem': 0}", "slurm"),
    ],
)
def test_a_login_node_submits_a_model_that_only_the_workers_can_hold(small, engine, asked, executor):
    engine.attempt = lambda task: Ending(cause="it was submitted", final=True)
    with pytest.raises(RunsCrashed, match="it was submitted"):
        run(small, *HUGE, asked, on=executor)


def test_the_machine_that_trains_holds_a_model_to_its_own_memory(small, engine):
    with pytest.raises(InputError, match="training it takes"):
        small.run(*HUGE, "cluster.gpus=8")
    assert not small.out.exists()
    with pytest.raises(RunsCrashed, match="training it takes"):
        run(small, *HUGE, "cluster.memory_gb=1e4")
    assert len(engine.tasks) == 1


def test_the_driver_and_workers_with_any_card_name_the_same_runs(small):
    """The smaller card cannot hold the data, and streams it."""
    config = load_config(small.config, ["cluster.gpus=8"])
    card = Target("gpu", "NVIDIA H100", 80 * 2**30, 8, 9.0)
    plans = [make_plan(config, target=target) for target in (None, card, replace(card, memory_bytes=2**10))]
    assert [plan.arms[0].workload.data.streamed for plan in plans] == [False, False, True]
    assert plans[0].manifest == plans[1].manifest == plans[2].manifest
