"""The GPU benchmark's driver, with sides that return given figures. CI runs the real sides with `--tiny`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

RUNNER = """
def device(_):
    return lambda: {"name": "A card", "platform": "gpu", "on": "h100"}

def runner(folder, overrides):
    print("A library's greeting.")
    seconds = iter([90, 6.6, 6, 5.7])
    return lambda: dict(seconds=next(seconds), compiled_seconds=5.4, loss=2, peak_bytes=900, data_bytes=100)
"""
PEER = """
import os, pathlib, time

def peer(folder):
    config = (folder / "config.py").read_text()
    if "width=384" in config:
        raise MemoryError("the card is full")

    def sweep():
        if "llama" in config:
            pathlib.Path(__file__).with_name("hanging").write_text(str(os.getpid()))
            time.sleep(600)
        return dict(seconds=7.5, loss=2.02, peak_bytes=1200)

    return sweep
"""
PLAN = """print('{"forecast": [{"step_seconds": 0.0162, "memory_bytes": 800}]}')"""


@pytest.fixture
def benchmark(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "scripts/benchmarks", tmp_path / "scripts/benchmarks")
    (folder / "sides/gpu_runner.py").write_text(RUNNER)
    (folder / "sides/gpu_torch.py").write_text(PEER)
    (tmp_path / "actbench").mkdir()
    (tmp_path / "actbench/__init__.py").touch()
    (tmp_path / "actbench/__main__.py").write_text(PLAN)

    def run(*arguments):
        command = [sys.executable, folder / "gpu.py", *arguments, "--out", tmp_path / "out.json", "--commit", "abc"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert "The results are in" in done.stdout, done.stderr
        return done.returncode, json.loads((tmp_path / "out.json").read_text())

    return run


@pytest.mark.slow
def test_the_ratios_follow_from_the_median_round_of_300_steps(benchmark):
    code, results = benchmark("85M", "mlp")
    assert (code, results["device"]["name"], results["commit"]) == (0, "A card", "abc")
    assert results["workloads"]["85M"]["actbench"]["step_seconds"] == pytest.approx(0.02)
    assert results["workloads"]["85M"]["ratios"] == pytest.approx(
        {
            "rate_over_pytorch": 1.25,
            "compiled_rate_over_pytorch": 25 / 18,
            "memory_over_pytorch": 0.75,
            "loss_over_pytorch": 100 / 101,
            "time_over_compiled": 20 / 18,
            "forecast_time_over_measured": 0.9,
            "forecast_memory_over_measured": 0.8,
        }
    )
    # The MLP's 256 runs take 10,000 steps together, and the forecast is of one run's share.
    assert results["workloads"]["mlp"]["ratios"]["forecast_time_over_measured"] == pytest.approx(256 * 0.0162 / 0.00054)


@pytest.mark.slow
def test_a_side_that_raises_or_hangs_loses_no_other_figure(benchmark, tmp_path):
    code, results = benchmark("10M", "120M", "85M", "--seconds", "45")
    raised, hung, sound = results["workloads"].values()
    assert (code, sound["errors"], sound["missed"]) == (1, {}, [])
    assert (raised["errors"], hung["errors"]) == (
        {"pytorch": "MemoryError: the card is full"},
        {"pytorch": "it was stopped after 15 s"},
    )
    assert hung["ratios"]["forecast_time_over_measured"] == pytest.approx(0.9)
    assert "rate_over_pytorch is not measured" in hung["missed"]
    assert not psutil.pid_exists(int((tmp_path / "scripts/benchmarks/sides/hanging").read_text()))
