"""The task that a cluster's worker performs, and the interface that the Ray and Slurm engines implement."""

import abc
import contextlib
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from actbench.analysis.cells import StageRun
from actbench.records import Manifest, Record
from actbench.store import StudyFolder
from actbench.study.backlog import is_kept


@contextlib.contextmanager
def variables(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set these environment variables within the context, and then restore them. A value of None unsets one."""
    before = {name: os.environ.get(name) for name in changes}
    try:
        _apply(changes)
        yield
    finally:
        _apply(before)


def _apply(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


Kind = Literal["train", "pace", "profile", "test"]


@dataclass(frozen=True)
class ClusterTask:
    """Some runs to train, or a later stage to run. It holds only a path and names, and is safe to perform twice."""

    folder: str
    kind: Kind
    runs: tuple[str, ...] = ()
    tuning: frozenset[str] = frozenset()
    """Those of the runs that only tune, and so keep no weights."""

    def due(self, manifest: Manifest) -> list[StageRun]:
        """Return this task's runs that still need training. Only their own records are read."""
        folder, due = StudyFolder(self.folder), []
        trials = {trial.key: (arm, trial) for arm in reversed(manifest.arms) for trial in (arm.swap, *arm.trials)}
        for key, _, seed in (run_id.partition("-") for run_id in self.runs):
            if key in trials:
                run = StageRun("tune" if f"{key}-{seed}" in self.tuning else "tuned", *trials[key], int(seed))
                due += [] if is_kept(folder, run, folder.run(run.id)) else [run]
        return due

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
