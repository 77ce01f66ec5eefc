"""The task that a cluster's worker performs, and the interface that the Ray and Slurm engines implement."""

import abc
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Literal

from actbench.analysis.selection import StageRun
from actbench.records import Manifest, Record
from actbench.store import StudyFolder
from actbench.study.backlog import backlog

Kind = Literal["train", "profile", "test"]


@dataclass(frozen=True)
class ClusterTask:
    """Some runs to train, or a later stage to run. It holds only a path and names, and is safe to perform twice."""

    folder: str
    kind: Kind
    runs: tuple[str, ...] = ()

    def due(self, manifest: Manifest) -> list[StageRun]:
        """Return this task's runs that still need training. Only the records of their own arms are read."""
        runs, keys = set(self.runs), {run_id.partition("-")[0] for run_id in self.runs}
        arms = tuple(arm for arm in manifest.arms if any(trial.key in keys for trial in (arm.swap, *arm.trials)))
        left = backlog(StudyFolder(self.folder), manifest.model_copy(update={"arms": arms}))
        return [run for run in left.due if run.id in runs]

    def milestones(self) -> set[str]:
        """Return the names of this task's finished runs and checkpoints, which show if an attempt made progress."""
        folder = StudyFolder(self.folder)
        finished = {run_id for run_id in self.runs if (record := folder.run(run_id)) and record.status != "crashed"}
        return finished | folder.saved_steps(self.runs)


class Ending(Record):
    """How an attempt at a task ended. Whether its runs are finished is read from the study folder, not from here."""

    cause: str | None = None
    """Why the attempt stopped early, or None if it did not."""
    final: bool = False
    """True if a retry would fail in the same way."""
    warnings: tuple[str, ...] = ()


class Engine(abc.ABC):
    """A scheduler that runs tasks: Ray or Slurm. The constructor checks that it can be used, and writes nothing."""

    name: str

    def connect(self) -> None:  # noqa: B027
        """Connect to the scheduler. Calling it again does nothing."""

    def close(self) -> None:  # noqa: B027
        """Release whatever `connect` acquired."""

    def is_busy(self) -> bool:
        """Whether tasks that an earlier driver submitted for this folder are waiting or running."""
        return False

    def wait(self, tick: Callable[[], None]) -> None:  # noqa: B027
        """Block until `is_busy` is false, and call `tick` periodically meanwhile."""

    @abc.abstractmethod
    def run(
        self, tasks: deque[ClusterTask], tick: Callable[[], None]
    ) -> Generator[tuple[ClusterTask, Ending], None, None]:
        """Attempt each task once, including any appended meanwhile, and yield how it ended.

        Call `tick` periodically.
        """
