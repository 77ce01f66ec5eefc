"""The code that performs a task in a Ray or Slurm worker process."""

import functools
import os
import traceback
from typing import TYPE_CHECKING

from actbench.errors import ActbenchError, InputError, brief
from actbench.executors.task import ClusterTask, Ending
from actbench.records import digest
from actbench.store import StudyFolder
from actbench.store.files import Claimed
from actbench.study.progress import Progress

if TYPE_CHECKING:
    from actbench.study.plan import Plan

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
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    folder = StudyFolder(task.folder)
    try:
        if not folder.exists():
            raise InputError(f"a worker cannot see {folder.path}. It must have that path on every machine.")
        with folder.claim(task.runs or [task.kind], _SECONDS_FOR_CLAIM):
            manifest = folder.manifest()
            _warnings.messages.clear()
            if task.kind != "train" or task.due(manifest):
                _worker(task.folder, digest(manifest.model_dump())).perform(task)
            return Ending(warnings=tuple(_warnings.messages))
    except ActbenchError as error:
        return Ending(cause=str(error), final=not isinstance(error, Claimed))
    except Exception as error:
        traceback.print_exc()  # into the engine's log
        return Ending(cause=f"its worker raised {brief(error)}")


@functools.lru_cache(maxsize=1)
def _worker(folder: str, manifest_digest: str) -> "_Worker":
    """Cache the worker, so that its plan and compiled programs are reused until the folder's manifest changes."""
    return _Worker(StudyFolder(folder))


class _Worker:
    """Rebuilds the study's plan in this process, and performs tasks with it.

    It trains only runs whose IDs its own plan produces, so a worker with different code or data cannot write results
    under the driver's run IDs.
    """

    def __init__(self, folder: StudyFolder) -> None:
        from actbench.executors.local import LocalExecutor
        from actbench.target import unused_accelerator

        self._folder = folder
        self._plan = _replan(folder)
        cores = self._plan.manifest.settings.cluster.cpus
        self._executor = LocalExecutor(folder, self._plan.manifest, _warnings, cores)
        if warning := unused_accelerator(self._plan.target):
            _warnings.warn(warning)

    def perform(self, task: ClusterTask) -> None:
        from actbench.executors.local import jobs_of
        from actbench.study.profiling import pace, profile
        from actbench.study.testing import take_look

        if task.kind == "train":
            self._executor.run(jobs_of(self._plan, task.due(self._plan.manifest)))
        else:
            stage = {"pace": pace, "profile": profile, "test": take_look}[task.kind]
            stage(self._plan, self._folder, _warnings, self._executor.programs)


def _replan(folder: StudyFolder) -> "Plan":
    from actbench.study import proposals
    from actbench.study.plan import plan_for, reopen

    try:
        plan = reopen(folder, proposals.replan if folder.manifest().is_rung else plan_for)
        if plan.manifest.data.test_fingerprint != folder.manifest().data.test_fingerprint:
            raise InputError("the test data has changed")
    except InputError as error:
        raise InputError(
            f"a worker could not plan the same runs: {str(error).rstrip('.')}. "
            "Workers need the same actbench, data and `plugins` files as the driver, unchanged while tasks wait."
        ) from None
    if plan.manifest.settings.cluster.gpus and plan.target.is_cpu:
        raise InputError(
            "cluster.gpus asks for a GPU, but JAX finds none on the worker. "
            "Install the cuda extra there, and leave JAX_PLATFORMS unset."
        )
    return plan
