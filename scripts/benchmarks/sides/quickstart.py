"""The released quickstart as a user's first command: a new process, with empty caches."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FIXED_DESIGN = (
    "tune.learning_rates=1e-3,3e-3,1e-2,3e-2,1e-1,3e-1,1",
    "seeds=range(100,110)",
    "train.steps=1500",
    "train.clip=None",
    "train.weight_decay=0",
    "tune.extend=0",
    "tune.max_seeds=None",
    "decision.settle_at=",
)
"""Overrides that give today's quickstart the release's 160 runs, so that its work does not depend on its results."""


def cold_seconds(checkout: Path, *overrides: str, timeout: float | None = None) -> float:
    """`checkout` has the package and the config."""
    with tempfile.TemporaryDirectory() as temporary:
        command = [
            sys.executable,
            "-m",
            "actbench",
            "run",
            "configs/quickstart.py",
            "--test",
            "--out",
            f"{temporary}/out",
        ]
        command += [part for override in overrides for part in ("--set", override)]
        began = time.perf_counter()
        environment = os.environ | {"ACTBENCH_CACHE": temporary, "ACTBENCH_STATE": temporary}
        subprocess.run(command, cwd=checkout, env=environment, capture_output=True, check=True, timeout=timeout)
        return time.perf_counter() - began
