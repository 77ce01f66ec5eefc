"""The protocol's stages, in order, on this machine or on a cluster."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping

from actbench.analysis.selection import StageRun
from actbench.errors import RunsCrashed
from actbench.records import Study
from actbench.store import StudyFolder
from actbench.study.backlog import backlog
from actbench.study.cluster.driver import Cluster
from actbench.study.executor import LocalExecutor, jobs_of
from actbench.study.plan import Plan
from actbench.study.profiling import is_profiled, profile
from actbench.study.progress import Progress
from actbench.study.testing import has_looked, require_test_split, take_look
from actbench.training import device


def run_stages(plan: Plan, folder: StudyFolder, test: bool, progress: Progress, executor: str = "local") -> None:
    """Do whatever of the plan the folder does not hold yet. `executor` is local, ray or slurm."""
    if test:
        require_test_split(plan)
    machines = machines_for(executor, plan, folder, progress)
    with folder.lock(), machines.working():
        folder.write_manifest(plan.manifest, plan.root)
        for warning in plan.manifest.warnings:
            progress.warn(warning)
        _train_all(machines, plan, folder, progress)
        if plan.manifest.settings.profile.enabled:
            if not is_profiled(plan, folder):
                machines.profile()
            machines.measure_peaks()
        if test and not has_looked(plan, folder):
            machines.look()


class _ThisMachine:
    """Does in this process what `Cluster` hands to workers."""

    def __init__(self, plan: Plan, folder: StudyFolder, progress: Progress) -> None:
        self.name = device.device_name()
        self._plan, self._folder, self._progress = plan, folder, progress
        self._executor = LocalExecutor(folder, plan.manifest, progress)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with self._folder.claim(seconds=1):
            self._folder.sweep()
            yield

    def follow(self, plan: Plan) -> None:
        """Go on with another plan of the same data and execution, keeping the programs. A search has many."""
        self._plan = plan

    def train(self, due: list[StageRun]) -> Mapping[str, str]:
        self._executor.run(jobs_of(self._plan, due))
        return {}

    def profile(self) -> None:
        profile(self._plan, self._folder, self._progress)

    def measure_peaks(self) -> None:
        """This process has opened the accelerator, so they are left to the caller."""

    def look(self) -> None:
        take_look(self._plan, self._folder, self._progress)


def machines_for(executor: str, plan: Plan, folder: StudyFolder, progress: Progress) -> _ThisMachine | Cluster:
    return _ThisMachine(plan, folder, progress) if executor == "local" else Cluster(executor, plan, folder, progress)


def _train_all(machines: _ThisMachine | Cluster, plan: Plan, folder: StudyFolder, progress: Progress) -> None:
    """Swap and tune, which need nothing from each other, and then each arm's winner."""
    tried: set[str] = set()
    given_up: dict[str, str] = {}
    while True:
        left = backlog(folder, plan.manifest)
        due = [run for run in left.due if run.id not in tried]
        if not due:
            break
        stages = [name for name in ("swap", "tune", "tuned") if any(run.stage == name for run in due)]
        progress.stage(f"{', '.join(stages)} on {machines.name}")
        progress.expect(left.runs, left.steps)
        given_up |= machines.train(due)
        tried.update(run.id for run in due)
    if left.due:
        raise crashed(left.study, left.due, given_up)
    shutil.rmtree(folder.checkpoints, ignore_errors=True)


def crashed(study: Study, runs: list[StageRun], given_up: Mapping[str, str]) -> RunsCrashed:
    first = runs[0]
    record = study.runs.get(first.id)
    if first.id in given_up:
        cause = f"because {given_up[first.id]}"
    else:
        cause = f"with {record.error}" if record and record.error else "because its record cannot be read back"
    return RunsCrashed(
        f"{len(runs)} of the runs crashed, first {first.arm.label} {cause}. "
        "All others are saved, and the same command tries these again."
    )
