"""Chooses the executor by its name: this machine, Ray or Slurm."""

import contextlib
from collections.abc import Iterator, Mapping

from actbench.analysis.cells import StageRun
from actbench.executors.cluster import Cluster
from actbench.executors.local import LocalExecutor, jobs_of
from actbench.store import StudyFolder
from actbench.study.plan import Plan
from actbench.study.profiling import pace, profile
from actbench.study.progress import Progress
from actbench.study.stages import Machines
from actbench.study.testing import take_look
from actbench.target import unused_accelerator


class _ThisMachine:
    """Runs every stage in this process. `Cluster` has the same interface, and sends the work to workers."""

    def __init__(self, plan: Plan, folder: StudyFolder, progress: Progress) -> None:
        self.name = plan.target.name
        self._plan, self._folder, self._progress = plan, folder, progress
        self._executor = LocalExecutor(folder, plan.manifest, progress)
        if warning := unused_accelerator(plan.target):
            progress.warn(warning)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with self._folder.claim(seconds=1):
            self._folder.sweep()
            yield

    def follow(self, plan: Plan) -> None:
        """Switch to another plan with the same data and execution settings, and keep the compiled programs."""
        self._plan = plan

    def train(self, due: list[StageRun]) -> Mapping[str, str]:
        self._executor.run(jobs_of(self._plan, due))
        return {}

    def pace(self) -> None:
        pace(self._plan, self._folder, self._progress, self._executor.programs)

    def profile(self) -> None:
        profile(self._plan, self._folder, self._progress, self._executor.programs)

    def look(self) -> None:
        take_look(self._plan, self._folder, self._progress, self._executor.programs)


def machines_for(executor: str, plan: Plan, folder: StudyFolder, progress: Progress) -> Machines:
    return _ThisMachine(plan, folder, progress) if executor == "local" else Cluster(executor, plan, folder, progress)
