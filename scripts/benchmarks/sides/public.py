"""actbench through its public interface alone, so that the package of any commit can be a side."""

import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import actbench
from sides import Sweep


def study(folder: Path, overrides: Iterable[str] = ()) -> Sweep:
    """`actbench.run` in a new study folder. Its time includes planning, training, records and the report."""

    def sweep() -> tuple[float, float]:
        out = tempfile.mkdtemp(dir=folder)
        began = time.perf_counter()
        results = actbench.run(folder / "config.py", out, overrides=overrides)
        seconds, loss = time.perf_counter() - began, float(results.runs.final_loss.mean())
        shutil.rmtree(out)
        return seconds, loss

    return sweep
