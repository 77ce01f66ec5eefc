"""Faults on a real Ray and a real Slurm. The results must be those of the local executor."""

import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

from actbench import cli
from actbench.environ import variables
from actbench.store import StudyFolder
from fault_cases.harness import ALWAYS_SAVE, HELD_STEP, PATIENCE, Subject, require_isolation

RAY, SLURM = ("--executor", "ray"), ("--executor", "slurm")
SHELL_TEXT = """it's "a" $(touch ran) `touch ran`; touch ran # $HOME"""


def ray_worker(subject: Subject) -> str:
    """On the private Ray, which keeps to loopback by itself."""
    command = subject.held(*RAY, *ALWAYS_SAVE, "--set", "profile.enabled=true", runs=2)
    victim, other = subject.waited()
    assert len({victim.pid, other.pid, command.process.pid}) == 3
    os.kill(victim.pid, signal.SIGKILL)
    command.reaches(lambda: len(subject.waited()) == 3)
    subject.hold.unlink()
    command.ends(0, "its Ray worker died", "profile on Ray")
    steps = [chunk.step for chunk in subject.journal() if chunk.run == victim.run]
    assert steps == [1000, 2000, 2000, 3000], steps
    subject.is_whole()
    assert len(StudyFolder(subject.out).profile().costs) == 2
    return "one of two workers killed, and its run continued from its checkpoint"


def ray_driver(subject: Subject) -> str:
    """On a cluster that outlives the command, and that ignores SIGINT, as what a script starts with `&` does."""
    require_isolation()
    (subject.root / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    start = ["start", "--head", "--block", "--node-ip-address=127.0.0.1", "--port=6390", "--include-dashboard=false"]
    options = (*RAY, *ALWAYS_SAVE, "--set", "cluster.address=127.0.0.1:6390")
    switches = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with variables(switches | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
        head = subprocess.Popen(
            [Path(sys.executable).with_name("ray"), *start, "--num-cpus=2"],
            env=os.environ | {"HOME": str(subject.root), "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
        )
        try:
            assert any("Ray runtime started" in line for line in head.stdout)
            command = subject.held(*options, runs=2)
            command.process.kill()
            command.ends(-signal.SIGKILL)
            command = subject.held(*options, runs=2)
            command.send(signal.SIGINT)
            command.ends(cli.INTERRUPTED, "same command continues")
            assert list(subject.saved().values()) == [HELD_STEP] * 2, subject.saved()
            subject.recovers(options=options)
        finally:
            head.terminate()
            head.wait()
    assert sum(chunk.step == 1000 for chunk in subject.journal()) == len(subject.expected)
    return "the driver killed and then interrupted, and no run started twice"


def slurm_driver(subject: Subject) -> str:
    """With shell syntax in the folder's name and in an sbatch option."""
    require_isolation(slurm=True)
    subject.out = subject.root / SHELL_TEXT
    options = (*SLURM, "--set", f"cluster.sbatch={ {'comment': SHELL_TEXT} }")
    command = subject.held(*options, runs=2)
    jobs = _jobs("%i %k")
    assert [job.partition(" ")[2] for job in jobs] == [SHELL_TEXT] * 2, jobs
    command.process.kill()
    command.ends(-signal.SIGKILL)
    subject.start().ends(2, "perhaps a cluster's job")
    command = subject.start(*options)
    command.reaches(lambda: command.said("waiting for the jobs that are already on Slurm"))
    time.sleep(2)
    assert _jobs("%i %k") == jobs
    subject.hold.unlink()
    command.ends(0, "test on Slurm")
    subject.is_whole()
    subject.trained_nothing_twice()
    assert len(list(subject.out.glob("jobs/*"))) == 3, "one submission each for swap and tune, tuned, and test"
    assert not list(subject.root.parent.rglob("ran"))
    return "the driver killed, and the next one waited for its jobs"


def slurm_preemption(subject: Subject) -> str:
    """Nothing is saved by the clock, so each checkpoint is the answer to a signal."""
    require_isolation(slurm=True)
    command = subject.held(*SLURM, runs=2)
    _slurm("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true")
    command.reaches(lambda: len(subject.saved()) == 1 and _jobs("%i", "PENDING"))
    (preempted,) = _jobs("%i", "PENDING")
    (other,) = set(_jobs("%i", "RUNNING")) - {preempted}
    # The warning comes two minutes before the limit.
    minutes = 2 + int(_jobs("%M", "RUNNING")[0].partition(":")[0])
    _slurm("scontrol", "update", f"job={other}", f"TimeLimit={minutes}")
    command.reaches(lambda: other in _jobs("%i", "PENDING"), every=1)
    _slurm("scontrol", "update", f"job={other}", "TimeLimit=60")
    assert set(subject.saved().values()) == {HELD_STEP}
    subject.hold.unlink()
    command.ends(0)
    assert all("Restarts=1" in _slurm("scontrol", "show", "job", job) for job in (preempted, other))
    subject.is_whole()
    subject.trained_nothing_twice()
    return "one job preempted and one out of time; both saved, were requeued and repeated no step"


def _jobs(fields: str, states: str = "PENDING,RUNNING") -> list[str]:
    options = ["--noheader", "--array", "--partition=main", f"--states={states}", f"--format={fields}"]
    return sorted(_slurm("squeue", *options).splitlines())


def _slurm(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=PATIENCE).stdout
