"""The unit of work that every engine carries, and what an engine must do with it."""

import abc
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Literal

from actbench.analysis.selection import StageRun
from actbench.records import Manifest, Record
from actbench.store import StudyFolder
from actbench.study.backlog import backlog

Kind = Literal["train", "profile", "peaks", "test"]


@dataclass(frozen=True)
class ClusterTask:
    """Some runs to train, or one of the later stages. It holds names only, and is safe to perform twice."""

    folder: str
    kind: Kind
    runs: tuple[str, ...] = ()

    def due(self, manifest: Manifest) -> list[StageRun]:
        """Those of its runs that the manifest names and the folder lacks. Only their arms' records are read."""
        runs, keys = set(self.runs), {run_id.partition("-")[0] for run_id in self.runs}
        arms = tuple(arm for arm in manifest.arms if any(trial.key in keys for trial in (arm.swap, *arm.trials)))
        left = backlog(StudyFolder(self.folder), manifest.model_copy(update={"arms": arms}))
        return [run for run in left.due if run.id in runs]

    def milestones(self) -> set[str]:
        """Its finished runs and its checkpoints. An attempt that adds none has achieved nothing."""
        folder = StudyFolder(self.folder)
        finished = {run_id for run_id in self.runs if (record := folder.run(run_id)) and record.status != "crashed"}
        return finished | folder.saved_steps(self.runs)


class Ending(Record):
    """How an attempt at a task ended. It explains; only the folder says what is done."""

    cause: str | None = None
    """Why it stopped early."""
    final: bool = False
    """Another attempt would meet the same fault."""
    warnings: tuple[str, ...] = ()


class Engine(abc.ABC):
    """Ray or Slurm. Making one checks that it can be used, and writes nothing."""

    name: str

    def connect(self) -> None:  # noqa: B027
        """Get ready for tasks. It may be called again."""

    def close(self) -> None:  # noqa: B027
        """Free what `connect` took."""

    def is_busy(self) -> bool:
        """Whether tasks that an earlier driver submitted for this folder are waiting or running."""
        return False

    def wait(self, tick: Callable[[], None]) -> None:  # noqa: B027
        """Return when it is no longer busy."""

    @abc.abstractmethod
    def run(
        self, tasks: deque[ClusterTask], tick: Callable[[], None]
    ) -> Generator[tuple[ClusterTask, Ending], None, None]:
        """Attempt each task once, including those that are appended meanwhile. Call `tick` now and then."""
