"""Commands whose output has nowhere to go."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import actbench
from tests.small import ONE_ARM

FINISHED = Path(__file__).parents[1] / "store" / "released" / "1" / "out"
needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def finish(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options):
    line = [sys.executable, "-m", "actbench", *map(str, arguments)]
    return subprocess.run(line, stdout=stdout, stderr=stderr, text=True, timeout=300, **options)


def test_a_study_finishes_though_nobody_reads_it(small, closed_pipe):
    small.config.write_text(f"{small.config.read_text()}\nprint('a user prints this', flush=True)\n")
    done = finish(*small.command("run", *ONE_ARM), "--test", stdout=closed_pipe, stderr=closed_pipe)
    study = actbench.load(small.out).study
    assert (done.returncode, [run.status for run in study.runs.values()], len(study.tests)) == (0, ["done"] * 2, 2)


def test_a_closed_pipe_is_no_error_and_hides_none(closed_pipe, tmp_path):
    done = finish("report", FINISHED, stdout=closed_pipe)
    assert (done.returncode, done.stderr) == (0, "")
    assert finish("report", tmp_path, stderr=closed_pipe).returncode == 2


def test_a_command_may_start_without_standard_output():
    line = ["sh", "-c", '"$@" >&-', "sh", sys.executable, "-m", "actbench", "status", FINISHED]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@needs_full_device
@pytest.mark.parametrize(
    ("arguments", "unbuffered"),
    [(["report", FINISHED, "--format=json"], ""), (["status", FINISHED], ""), (["--help"], ""), (["--version"], "1")],
)
def test_results_that_cannot_be_written_give_one_message(arguments, unbuffered):
    with Path("/dev/full").open("w") as full:
        done = finish(*arguments, stdout=full, env=os.environ | {"PYTHONUNBUFFERED": unbuffered})
    assert (done.returncode, done.stderr) == (1, "error: cannot write to standard output: No space left on device.\n")
