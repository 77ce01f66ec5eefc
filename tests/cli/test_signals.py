"""Real processes, really killed."""

import _thread
import os
import signal
import threading
import time

import pytest

import actbench
from actbench.training.compiling import LaneFunction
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
@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["stacked", "sharded"])
def test_so_does_one_on_several_devices(tmp_path, packing):
    study, forced = SmallStudy(tmp_path), os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    overrides = (*STUDY, "tune.learning_rates=", f"execution.packing={packing}", "execution.cpu_optimizations=false")

    def finished():
        process = start(*study.command("run", *overrides), env=forced)
        assert "error" not in process.communicate(timeout=300)[1]
        return actbench.load(study.out).study

    whole, study.out = finished(), tmp_path / "cut"
    process = start(*study.command("run", *overrides, "train.checkpoint_seconds=0"), env=forced)
    try:
        wait_for_checkpoint(study, process, set())
    finally:
        process.kill()
        process.communicate()
    assert checkpoints(study)
    assert {run.environment.devices for run in whole.runs.values()} == {2}
    assert results_of(finished()) == results_of(whole)


def test_an_interruption_does_not_wait_for_a_compilation(small, monkeypatch):
    compiling, may_end, ended = threading.Event(), threading.Event(), threading.Event()

    def slow(*_):
        if not compiling.is_set():
            compiling.set()
            _thread.interrupt_main()
        may_end.wait(20)
        ended.set()
        raise RuntimeError("the test is over")

    monkeypatch.setattr(LaneFunction, "compile", slow)
    with pytest.raises(KeyboardInterrupt):
        small.run()
    assert not ended.is_set()
    may_end.set()
    for thread in threading.enumerate():
        if thread.name.startswith("ThreadPoolExecutor"):
            thread.join(0.2)
    assert not actbench.load(small.out).study.runs
