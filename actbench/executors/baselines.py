"""Keeps the runs of a suite's baselines in the user's cache, so that they train once on a machine.

A study asks for each run as it would train it, by an ID that covers the data, the model, the recipe and the seed. So a
candidate meets the same baselines, with the same tuning as its own, whichever candidates came before it. The cache has
no test scores: every folder scores the weights itself, after its ledger has counted the look.
"""

import contextlib
from collections.abc import Iterator, Mapping

import filelock
import jax
import jaxlib

from actbench import activity
from actbench.analysis.cells import StageRun
from actbench.errors import InputError
from actbench.records import digest
from actbench.store import CannotWrite, StudyFolder, cache_folder
from actbench.study.backlog import is_kept
from actbench.study.plan import Plan
from actbench.study.progress import Progress
from actbench.study.stages import Machines
from actbench.version import VERSION


class WithSharedBaselines:
    """Machines that copy a baseline's run from the cache if it is there, and otherwise put it there once trained."""

    def __init__(self, plan: Plan, folder: StudyFolder, machines: Machines, progress: Progress) -> None:
        self.name, self._folder, self._machines, self._progress = machines.name, folder, machines, progress
        # A run's ID leaves out what changes only its rounding. A baseline must not differ from a candidate in that.
        machine = digest([plan.target.name, VERSION, jax.__version__, jaxlib.__version__])
        task = digest([plan.manifest.data.fingerprint, plan.manifest.settings.models])
        self._cache = StudyFolder(cache_folder("baselines") / machine / task)

    def train(self, due: list[StageRun]) -> Mapping[str, str]:
        with contextlib.ExitStack() as stack:
            due = self._without_cached(due)
            if any(map(_is_shared, due)):
                stack.enter_context(self._turn())
                due = self._without_cached(due)  # Another command may have trained them meanwhile.
                stack.callback(self._keep, list(filter(_is_shared, due)))
            return self._machines.train(due) if due else {}

    def working(self) -> contextlib.AbstractContextManager[None]:
        return self._machines.working()

    def follow(self, plan: Plan) -> None:
        self._machines.follow(plan)

    def time_arms(self) -> None:
        self._machines.time_arms()

    def profile(self) -> None:
        self._machines.profile()

    def look(self) -> None:
        self._machines.look()

    def _without_cached(self, due: list[StageRun]) -> list[StageRun]:
        """Copy the baselines' runs that the cache has into the folder, and return all other runs."""
        copied = {run.id: run for run in due if _is_shared(run) and _copy(run, self._cache, self._folder)}
        self._progress.advance(len(copied), sum(run.arm.steps for run in copied.values()))
        return [run for run in due if run.id not in copied]

    def _keep(self, runs: list[StageRun]) -> None:
        """Put those of these runs that have finished into the cache, even after an interruption."""
        try:
            for run in runs:
                _copy(run, self._folder, self._cache)
        except CannotWrite:
            self._progress.warn(
                f"{cache_folder('baselines')} cannot be written, so the next candidate trains the baselines again. "
                "ACTBENCH_CACHE moves that folder."
            )

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """A context in which no other command trains this task's baselines, if the cache can be locked at all."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError), activity.doing("waiting for another command to train the baselines"):
                self._cache.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self._cache.path / ".lock"))
            yield


def _is_shared(run: StageRun) -> bool:
    """Whether this is a baseline's run with built-in code only. The ID of any other may differ between folders."""
    return run.arm.baseline and run.trial.signature is None


def _copy(run: StageRun, source: StudyFolder, target: StudyFolder) -> bool:
    """Copy a finished run with the weights that its stage needs. Returns False if the source lacks any of that."""
    record = source.run(run.id)
    if record is None or not is_kept(source, run, record):
        return False
    try:
        weights = source.weights(run.id) if source.has_weights(run.id) else None
    except InputError:
        return False
    target.write_run(record, weights)
    return True
