"""The released quickstart as a user's first command: a new process, with empty caches."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def cold_seconds(checkout: Path, *overrides: str) -> float:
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
        subprocess.run(command, cwd=checkout, env=environment, capture_output=True, check=True)
        return time.perf_counter() - began
