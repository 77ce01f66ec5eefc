"""actbench's runner. It also works with an earlier commit's package on the path, so it imports little."""

import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from actbench.config import load_config
from actbench.store import StudyFolder
from actbench.study.plan import make_plan
from actbench.study.progress import Progress
from sides import Sweep

try:
    from actbench.executors.local import LocalExecutor
except ModuleNotFoundError:  # Its place in 2af94a9.
    from actbench.study.executor import LocalExecutor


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
