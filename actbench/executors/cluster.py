"""The driver of a cluster: it submits a study's runs to Ray or Slurm, and reads their results from the folder."""

import contextlib
import importlib.util
import math
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from actbench.analysis.cells import StageRun
from actbench.config import Settings
from actbench.config.cluster import ClusterSettings, accelerators
from actbench.config.suite import in_task
from actbench.data.arrays import OWN_SOURCES
from actbench.errors import ActbenchError, InputError, unknown
from actbench.executors.sharing import SideBySide
from actbench.executors.worker import ClusterTask, Ending, Engine, Kind
from actbench.store import StudyFolder
from actbench.study.backlog import backlog
from actbench.study.plan import Plan
from actbench.study.progress import Progress
from actbench.training.packing import filling

_LIBRARIES = {"ray": "ray", "slurm": "submitit"}


def find_engine(executor: str, settings: ClusterSettings, folder: StudyFolder, progress: Progress) -> Engine:
    if executor not in _LIBRARIES:
        raise unknown("executor", executor, ["local", *_LIBRARIES])
    if importlib.util.find_spec(_LIBRARIES[executor]) is None:
        raise InputError(
            f"the {executor} executor needs {_LIBRARIES[executor]}, which is not installed. "
            f"Install actbench with its {executor} extra: pip install 'PATH[{executor}]'"
        )
    if executor == "ray":
        from actbench.executors.on_ray import RayEngine

        return RayEngine(settings, progress)
    from actbench.executors.on_slurm import SlurmEngine

    return SlurmEngine(settings, folder, progress)


_SECONDS_FOR_CLAIM = 10
"""How long to wait for other processes to release the runs. Ray workers outlive a killed driver by a moment."""


class Cluster:
    """Runs a plan's stages on Ray or Slurm workers.

    The constructor checks that this is possible, and writes nothing.
    """

    def __init__(self, executor: str, plan: Plan, folder: StudyFolder, progress: Progress) -> None:
        self._engine = find_engine(executor, plan.manifest.settings.cluster, folder, progress)
        _check_portable(plan)
        self.name = self._engine.name
        self._on_accelerators = accelerators(plan.manifest.settings.cluster, executor) > 0
        self._manifest = plan.manifest
        self._folder = folder
        self._path = str(folder.path.resolve())
        self._progress = progress
        self._warned: set[str] = set()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """A context for submitting tasks. The caller must hold the folder's lock.

        On entry it waits for any tasks that an earlier driver left running, so that none is submitted twice.
        """
        is_shared = isinstance(self._engine.turns, SideBySide)
        with contextlib.nullcontext() if is_shared else contextlib.closing(self._engine):
            left = backlog(self._folder, self._manifest)
            if left.runs:
                # Connect now, so that an unusable cluster fails before the manifest is replaced.
                self._engine.connect()
            if self._engine.is_busy():
                self._progress.stage(f"waiting for the jobs that are already on {self.name}")
                self._progress.expect(left.runs, left.steps)
                self._engine.wait(self._watcher(left.due))
            with self._folder.claim(seconds=_SECONDS_FOR_CLAIM):
                self._folder.sweep()
            yield

    def follow(self, plan: Plan) -> None:
        """Switch to another plan and keep the connection. The caller must have written the plan's manifest."""
        self._manifest = plan.manifest

    def train(self, due: list[StageRun]) -> Mapping[str, str]:
        """Train these runs. Returns, by run ID, the reason for each run that was abandoned after its task failed."""
        tuning = frozenset(run.id for run in due if run.stage == "tune")
        tasks = [
            ClusterTask(self._path, "train", runs, tuning.intersection(runs), self._on_accelerators)
            for runs in split(due, self._manifest.settings, self._on_accelerators)
        ]
        return self._complete(tasks, self._watcher(due))

    def time_arms(self) -> None:
        self._stage("timing", "timing")

    def profile(self) -> None:
        self._stage("profile", "profile")

    def look(self) -> None:
        self._stage("test", "test")

    def _stage(self, kind: Kind, title: str) -> None:
        self._progress.stage(f"{title} on {self.name}")
        task = ClusterTask(self._path, kind, needs_accelerator=self._on_accelerators)
        if given_up := self._complete([task], lambda: None):
            raise ActbenchError(
                f"the {title} stage failed because {given_up[kind]}. "
                "All runs are saved, and the same command tries it again."
            )

    def _complete(self, tasks: list[ClusterTask], tick: Callable[[], None]) -> dict[str, str]:
        """Retry each task until it is done, fails for good, or has saved nothing in too many attempts in a row.

        Returns the reason for each abandoned run by its ID, or for an abandoned stage by its kind.
        """
        self._engine.connect()
        queue, retries = deque(tasks), self._manifest.settings.cluster.retries
        reached = {task: task.milestones() for task in tasks}
        fruitless: Counter[ClusterTask] = Counter()
        given_up: dict[str, str] = {}
        is_timed = any(task.kind in ("timing", "profile") for task in tasks)
        needs_quiet = is_timed and self._engine.shares_cores and not self._on_accelerators
        jobs = None if needs_quiet else min(len(tasks), self._manifest.settings.cluster.workers)
        # On an interruption, close this generator first, so that it handles its running tasks while still connected.
        with self._engine.turns.room_for(jobs), contextlib.closing(self._engine.run(queue, tick)) as endings:
            for task, ending in endings:
                for warning in ending.warnings:
                    self._warn(warning)
                if not (missing := self._missing(task, ending)):
                    continue
                now = task.milestones()
                fruitless[task] = fruitless[task] + 1 if now <= reached[task] else 0
                reached[task] |= now
                cause = (ending.cause or "its task ended, but left nothing in the folder").rstrip(".")
                if ending.final or fruitless[task] > retries:
                    attempts = f", after {fruitless[task]} attempts that saved nothing" if fruitless[task] > 1 else ""
                    given_up |= dict.fromkeys(missing, cause + attempts)
                else:
                    self._warn(f"A task stopped early: {cause}. It continues from what it saved.")
                    queue.append(task)
        tick()
        return given_up

    def _missing(self, task: ClusterTask, ending: Ending) -> list[str]:
        """Return the run IDs, or the kind of stage, that a retry of this task would still have to do.

        If the task ended normally, a run that raised an exception is not retried, just as on one machine.
        """
        if task.kind != "train":
            return [task.kind] if ending.cause else []
        due = [run.id for run in task.due(self._manifest)]
        return due if ending.cause else [run_id for run_id in due if not self._has_crashed(run_id)]

    def _has_crashed(self, run_id: str) -> bool:
        record = self._folder.run(run_id)
        return record is not None and record.status == "crashed"

    def _watcher(self, due: list[StageRun]) -> Callable[[], None]:
        """Return a callback that advances the progress display by the runs that finished since its last call."""
        steps = {run.id: run.arm.steps for run in due}

        def tick() -> None:
            for run_id in self._folder.run_ids() & steps.keys():
                if (record := self._folder.run(run_id)) and record.status != "crashed":
                    self._progress.advance(1, steps.pop(run_id))

        return tick

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._progress.warn(message)


@contextlib.contextmanager
def side_by_side(drivers: Mapping[str, Cluster]) -> Iterator[SideBySide]:
    """Connect the drivers of a suite's tasks, by task name, and yield what runs them at the same time.

    A `cluster.workers` that the user has set limits the jobs of the whole suite. Otherwise each task has the default.
    """
    manifests = [driver._manifest for driver in drivers.values()]
    if len({manifest.settings.cluster.address for manifest in manifests}) > 1:
        raise InputError("the tasks of a suite run on one cluster, so give them all the same cluster.address")
    workers = [manifest.settings.cluster.workers for manifest in manifests]
    turns = SideBySide(max(workers) if any("cluster.workers" in each.given for each in manifests) else sum(workers))
    with contextlib.ExitStack() as connections:
        for task, driver in drivers.items():
            with in_task(task):
                connections.enter_context(contextlib.closing(driver._engine)).connect()
        for driver in drivers.values():
            driver._engine.turns = turns
        yield turns


def split(due: list[StageRun], settings: Settings, on_accelerators: bool) -> list[tuple[str, ...]]:
    """Split the runs into tasks, and return each task's run IDs.

    A task holds runs of one arm, so it compiles once, and an arm that kills its workers does not affect the others. By
    default, runs that train together under `vmap` stay in one task, because a partial stack is padded and would take as
    long as a full one.
    """
    cluster, packing, stack_size = settings.cluster, settings.execution.packing, settings.execution.stack_size
    share = math.ceil(len(due) / cluster.workers)
    arms: dict[int, list[StageRun]] = {}
    for run in due:
        arms.setdefault(id(run.arm), []).append(run)
    tasks = []
    for runs in arms.values():
        together = 1
        if packing == "stacked" or (packing == "auto" and on_accelerators):
            together = stack_size or (len(runs) if packing == "stacked" or filling(runs[0].arm.flops or 0) > 1 else 1)
        size = cluster.runs_per_task or together * math.ceil(share / together)
        tasks += [tuple(run.id for run in runs[start : start + size]) for start in range(0, len(runs), size)]
    return tasks


def _check_portable(plan: Plan) -> None:
    """Raise an InputError if a user's code is defined where workers cannot load it.

    Workers load the `plugins` files, but not the config file, nor the script or notebook that calls `run`.
    """
    plugins = {(plan.root / Path(name).expanduser()).resolve() for name in plan.manifest.settings.plugins}
    callers = [
        module for name, module in sys.modules.copy().items() if name.startswith(("__main__", "actbench_config"))
    ]
    unloaded = {Path(file).resolve() for module in callers if (file := getattr(module, "__file__", None))} - plugins
    data = plan.manifest.settings.data.source
    data_sources = [OWN_SOURCES.bind(data).plugin.source] if OWN_SOURCES.is_named_by(data) else []
    for arm in plan.arms:
        for source in (*arm.workload.sources, *data_sources):
            if Path(source.file).resolve() in unloaded or not Path(source.file).is_file():
                raise InputError(
                    f"{arm.record.label} needs code from {source.file}, which workers do not load. "
                    "Move it into a file of its own, and list that under `plugins`."
                )
