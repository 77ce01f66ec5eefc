"""The protocol's stages, in order."""

import shutil

from actbench.errors import RunsCrashed
from actbench.records import Study
from actbench.store import StudyFolder
from actbench.study.backlog import backlog
from actbench.study.executor import LocalExecutor
from actbench.study.plan import Plan
from actbench.study.profiling import is_profiled, profile
from actbench.study.progress import Progress
from actbench.study.testing import require_test_split, take_look
from actbench.training import device


def run_stages(plan: Plan, folder: StudyFolder, test: bool, progress: Progress) -> None:
    """Do whatever of the plan the folder does not hold yet."""
    if test:
        require_test_split(plan)
    with folder.lock():
        folder.write_manifest(plan.manifest, plan.root)
        for warning in plan.manifest.warnings:
            progress.warn(warning)
        train_all(plan, folder, progress)
        if plan.manifest.settings.profile.enabled and not is_profiled(plan, folder):
            profile(plan, folder, progress)
        if test:
            take_look(plan, folder, progress)


def train_all(plan: Plan, folder: StudyFolder, progress: Progress) -> None:
    """Swap and tune, which need nothing from each other, and then each arm's winner."""
    executor = LocalExecutor(folder, plan.manifest, progress)
    planned = {id(arm.record): arm for arm in plan.arms}
    tried: set[str] = set()
    while True:
        left = backlog(folder, plan.manifest)
        due = [run for run in left.due if run.id not in tried]
        if not due:
            break
        stages = [name for name in ("swap", "tune", "tuned") if any(run.stage == name for run in due)]
        progress.stage(f"{', '.join(stages)} on {device.device_name()}")
        progress.expect(left.runs, left.steps)
        executor.run(planned[id(run.arm)].job(run.trial, run.seed, run.stage != "tune") for run in due)
        tried.update(run.id for run in due)
    if left.due:
        raise _crashed(left.study, {run.id: run.arm.label for run in left.due})
    shutil.rmtree(folder.checkpoints, ignore_errors=True)


def _crashed(study: Study, labels: dict[str, str]) -> RunsCrashed:
    run_id, label = next(iter(labels.items()))
    cause = study.runs[run_id].error if run_id in study.runs else "its record cannot be read back"
    return RunsCrashed(
        f"{len(labels)} of the runs crashed, first {label} with {cause}. "
        "All others are saved, and the same command tries these again."
    )
