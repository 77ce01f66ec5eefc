"""A short version of scripts/faults.py: real kills, a real full disk, a real Ray and a real Slurm."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"
ISOLATED = SCRIPTS / "isolated"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the faults need Linux")]


@functools.cache
def isolation():
    """The command prefix for a network with nothing but loopback, where this machine can make one."""
    return [ISOLATED] if subprocess.run([ISOLATED, "true"], capture_output=True).returncode == 0 else []


def python(prefix, *arguments):
    with tempfile.TemporaryDirectory() as ray:  # pytest's own folders are too long for Ray's sockets.
        environment = os.environ | {"RAY_TMPDIR": ray}
        done = subprocess.run([*prefix, sys.executable, *arguments], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def survived(prefix, *faults):
    lines = python(prefix, SCRIPTS / "faults.py", *faults, "--kills=3").splitlines()
    return [line.partition(":")[0] for line in lines]


def test_a_study_survives_faults_on_one_machine():
    faults = ["sigkill", "truncated-checkpoint", "two-commands", "raising-plugin"]
    faults += ["full-disk"] if isolation() else []
    assert survived(isolation(), *faults) == faults


def test_ray_gives_the_local_results_though_one_of_two_workers_is_killed():
    assert survived(isolation(), "ray-worker", "--plugins") == ["ray-worker"]


def test_one_process_can_start_a_private_ray_twice():
    script = """import ray
from actbench.executors.on_ray import _private_ray
for _ in range(2):
    with _private_ray():
        print("node", ray.nodes()[0]["NodeManagerAddress"])"""
    assert python(isolation(), "-c", script).count("node 127.0.0.1\n") == 2


def test_slurm_gives_the_local_results_though_its_driver_is_killed():
    if not (isolation() and os.geteuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip")))):
        pytest.skip("needs root, a network namespace, and Debian's slurm-wlm, munge and iproute2")
    assert survived([ISOLATED, "--slurm"], "slurm-driver", "--plugins") == ["slurm-driver"]
