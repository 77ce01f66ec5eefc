"""actbench's side of a benchmark, which trains with the local executor."""

import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from actbench.analysis.cells import StageRun
from actbench.config import load_config
from actbench.executors.local import ThisMachine
from actbench.store import StudyFolder
from actbench.study.plan import make_plan
from actbench.study.progress import Progress
from sides import Sweep


def runner(folder: Path, overrides: Iterable[str] = ()) -> Sweep:
    """What `actbench run` trains with. Its time includes initialisation, evaluation, checkpoints and records."""
    plan = make_plan(load_config(folder / "config.py", overrides))
    (arm,), study = plan.arms, StudyFolder(tempfile.mkdtemp(dir=folder))
    due = [StageRun("swap", arm.record, arm.record.swap, seed) for seed in plan.manifest.settings.seeds]
    machine = ThisMachine(plan, study, Progress())

    def sweep() -> tuple[float, float]:
        began = time.perf_counter()
        machine.train(due)
        return time.perf_counter() - began, statistics.mean(study.run(run.id).final_loss for run in due)

    return sweep
