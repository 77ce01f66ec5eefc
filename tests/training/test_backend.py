"""With the CPU's optimisations off, only speed and rounding change."""

import subprocess
import sys

import pytest

import actbench
from tests.small import ONE_ARM

SCRIPT = """import sys
sys.modules["actbench.training.cpu"] = None  # Importing it now fails, as if it had been deleted.
import actbench
actbench.run(sys.argv[1], sys.argv[2], True, overrides=sys.argv[3:])"""


@pytest.mark.slow
def test_a_whole_study_runs_without_the_package_and_gives_the_same_scores(small):
    overrides = [*ONE_ARM, "data.source=digits", "models=cnn(width=8, norm=batch, dropout=0.1)", "activations=swiglu"]
    overrides += ["train.weight_decay=0.1", "train.steps=20", "profile.enabled=true", "probes.enabled=true", "seeds=5"]
    command = [sys.executable, "-c", SCRIPT, small.config, small.out, *overrides, "execution.cpu_optimizations=false"]
    subprocess.run(command, check=True)
    plain, optimized = actbench.load(small.out).runs, small.run(*overrides, test=True, out="optimized").runs
    assert list(plain.id) == list(optimized.id)
    for column in ("final_loss", "val_loss", "test_loss"):
        assert list(plain[column]) == pytest.approx(list(optimized[column]), rel=1e-3)
