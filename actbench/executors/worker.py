"""The tasks of a cluster, the code that performs one in a worker, and the interface of the Ray and Slurm engines."""

import abc
import functools
import traceback
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from actbench.analysis.cells import StageRun
from actbench.environ import configure_gpu_memory
from actbench.errors import ActbenchError, InputError, brief
from actbench.executors.sharing import Alone
from actbench.records import Manifest, Record, digest
from actbench.store import StudyFolder
from actbench.store.files import Claimed
from actbench.study.backlog import is_kept
from actbench.study.progress import Progress

if TYPE_CHECKING:
    from actbench.executors.local import ThisMachine
    from actbench.study.plan import Plan

Kind = Literal["train", "timing", "profile", "test"]


@dataclass(frozen=True)
class ClusterTask:
    """Some runs to train, or a later stage to run. It holds only a path and names, and is safe to perform twice."""

    folder: str
    kind: Kind
    runs: tuple[str, ...] = ()
    tuning: frozenset[str] = frozenset()
    """The runs among `runs` that only serve tuning, and so keep no weights."""
    needs_accelerator: bool = False
    """Whether the task was submitted with a GPU or a TPU, and so must not fall back to the CPU."""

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
    turns: Alone = Alone()
    """Every wait for the scheduler goes through this, so that the drivers of a suite's other tasks run meanwhile."""
    shares_cores = False
    """Whether a task may run on the same cores as another, which would disturb its timings."""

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


_SECONDS_FOR_CLAIM = 30
"""How long to wait for the task's runs to be released, so that an abandoned attempt can save and exit."""


class _Warnings(Progress):
    def __init__(self) -> None:
        self.messages: list[str] = []

    def warn(self, message: str) -> None:
        self.messages.append(message)


_warnings = _Warnings()


def perform(task: ClusterTask) -> Ending:
    """Do what is left of the task. If a signal interrupts it, the runs in progress save a checkpoint first."""
    configure_gpu_memory()
    folder = StudyFolder(task.folder)
    try:
        if not folder.exists():
            raise InputError(f"a worker cannot see {folder.path}. It must have that path on every machine.")
        with folder.claim(task.runs or [task.kind], _SECONDS_FOR_CLAIM):
            manifest = folder.manifest()
            _warnings.messages.clear()
            if task.kind != "train" or task.due(manifest):
                machine, planned = _worker(task.folder, digest(manifest.model_dump()), task.needs_accelerator)
                if task.kind == "train":
                    machine.train(task.due(planned))
                else:
                    {"timing": machine.time_arms, "profile": machine.profile, "test": machine.look}[task.kind]()
            return Ending(warnings=tuple(_warnings.messages))
    except ActbenchError as error:
        return Ending(cause=str(error), final=not isinstance(error, Claimed))
    except Exception as error:
        traceback.print_exc()  # into the engine's log
        return Ending(cause=f"its worker raised {brief(error)}")


@functools.lru_cache(maxsize=1)
def _worker(path: str, manifest_digest: str, needs_accelerator: bool) -> tuple["ThisMachine", Manifest]:
    """Plan the study again in this process. The plan and its programs are reused until the folder's manifest changes.

    A worker trains only runs whose IDs its own plan produces, so one with different code or data cannot write results
    under the driver's run IDs.
    """
    from actbench.executors.local import ThisMachine

    plan = _replan(folder := StudyFolder(path))
    if needs_accelerator and plan.target.is_cpu:
        raise InputError(
            "the task asked for an accelerator, but JAX finds none on the worker. "
            "Install the cuda or tpu extra there, and leave JAX_PLATFORMS unset."
        )
    return ThisMachine(plan, folder, _warnings, plan.manifest.settings.cluster.cpus), plan.manifest


def _replan(folder: StudyFolder) -> "Plan":
    from actbench.study import proposals
    from actbench.study.plan import make_plan, reopen

    try:
        plan = reopen(folder, proposals.replan if folder.manifest().is_rung else make_plan)
        if plan.manifest.data.test_fingerprint != folder.manifest().data.test_fingerprint:
            raise InputError("the test data has changed")
    except InputError as error:
        raise InputError(
            f"a worker could not plan the same runs: {str(error).rstrip('.')}. "
            "Workers need the same actbench, data and `plugins` files as the driver, unchanged while tasks wait."
        ) from None
    return plan
