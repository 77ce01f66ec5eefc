"""actbench's side of a benchmark, which trains with the local executor."""

import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from actbench.config import load_config
from actbench.executors.local import LocalExecutor
from actbench.store import StudyFolder
from actbench.study.plan import make_plan
from actbench.study.progress import Progress
from sides import Sweep


def runner(folder: Path, overrides: Iterable[str] = ()) -> Sweep:
    """What `actbench run` trains with. Its time includes initialisation, evaluation, checkpoints and records."""
    plan = make_plan(load_config(folder / "config.py", overrides))
    (arm,), study = plan.arms, StudyFolder(tempfile.mkdtemp(dir=folder))
    work = [arm.job(arm.record.swap, seed) for seed in plan.manifest.settings.seeds]
    executor = LocalExecutor(study, plan.manifest, Progress())

    def sweep() -> tuple[float, float]:
        began = time.perf_counter()
        executor.run(work)
        return time.perf_counter() - began, statistics.mean(study.run(job.id).final_loss for _, job in work)

    return sweep
