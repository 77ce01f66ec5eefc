"""Real processes, really killed."""

import signal
import time

import pytest

import actbench
from tests.small import SmallStudy, results_of, start

STUDY = (
    "models=mlp(width=24, dropout=0.2)",
    "activations=relu",
    "train.schedule=cosine",
    "train.steps=80",
    "execution.workers=2",
    "execution.stack_size=2",
)


def checkpoints(study):
    return {path for path in study.out.glob("checkpoints/*/*") if path.name.isdecimal()}


def wait_for_checkpoint(study, process, seen):
    deadline = time.monotonic() + 120
    while not checkpoints(study) - seen:
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("packing", "signals"),
    [("solo", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]), ("stacked", [signal.SIGKILL])],
)
def test_a_killed_study_continues_to_bit_identical_scores(tmp_path, packing, signals):
    study, overrides = SmallStudy(tmp_path), (*STUDY, f"execution.packing={packing}")
    whole = study.run(*overrides, test=True, out="whole").study
    for number in signals:
        seen = checkpoints(study)
        process = start(*study.command("run", *overrides, "train.checkpoint_seconds=0"))
        try:
            wait_for_checkpoint(study, process, seen)
            process.send_signal(number)
            _, err = process.communicate(timeout=60)
        finally:
            process.kill()
        assert process.returncode == (-number if number == signal.SIGKILL else 75)
        assert "Traceback" not in err
        assert len(actbench.load(study.out).study.runs) < len(whole.runs)
    continued = study.run(*overrides, test=True).study
    assert results_of(continued) == results_of(whole)
    assert continued.tests == whole.tests
