"""Runs a suite: several studies by task name, in one folder with one report.

The work has three passes. Every task is planned and checked before anything is written. Every task is then trained, and
one that fails does not stop the others. Only then is any test set opened, and none is while validation shows that some
task's look would be wasted: the fix may change all tasks, and would make the looks already taken exploratory.
"""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeVar

from actbench import studies
from actbench.cards import parse_cards
from actbench.config import Config
from actbench.config.suite import check_names, in_task
from actbench.errors import ActbenchError, InputError, LookRefused, brief
from actbench.records import Study
from actbench.records.study import TimeEstimate
from actbench.report.advice import may_look, refuse_moved_defaults
from actbench.report.commands.plan import suite_estimate_text
from actbench.report.suite import SuiteFrames
from actbench.report.table import listing
from actbench.store import CannotWrite, StudyFolder, writing_to
from actbench.store.suite import About, SuiteFolder
from actbench.store.written import write_keeping_edits
from actbench.studies import Location, Results
from actbench.study.progress import Progress, by_task
from actbench.tracking.driver import require_clients, tracked

if TYPE_CHECKING:
    from actbench.executors.sharing import SideBySide
    from actbench.study.stages import Gate, Machines

T = TypeVar("T")
MOST_KEPT_BYTES = 2**27
"""The most data and weights that waiting tasks hold between them, to be spared planning and compiling again."""


class SuiteResults(SuiteFrames):
    """A suite's main table, and the rows of all its tasks as DataFrames with a `task` column."""

    def __init__(self, folder: SuiteFolder) -> None:
        self._folder = folder
        super().__init__(folder.read(), folder.path / "export")

    @property
    def path(self) -> Path:
        """The suite's folder."""
        return self._folder.path

    @functools.cached_property
    def tasks(self) -> dict[str, Results]:
        """The results of each task by its name, with its tables, figures and trained models."""
        return {name: Results(self._folder.task(name)) for name in self._stored.studies}

    def __getattr__(self, name: str) -> NoReturn:
        hint = ""
        if name == "study" or (not name.startswith("_") and name in vars(Results)):
            hint = f". Each task has its own, as in tasks[{self._stored.suite.tasks[0]!r}].{name}"
        raise AttributeError(f"a suite's results have no {name!r}{hint}")


class TasksFailed(ActbenchError):
    """Some tasks of a suite failed, or its look was refused. All other work is saved, and `results` has it."""

    def __init__(self, message: str, results: SuiteResults) -> None:
        super().__init__(message)
        self.results = results


def run(
    configs: Mapping[str, Config],
    out: Location,
    test: bool = False,
    executor: str = "local",
    progress: Progress | None = None,
    about: About | None = None,
) -> SuiteResults:
    """Train what the tasks' folders lack, and look at their test sets if asked to.

    Args:
        configs: The config of each task, in the order of the table's columns.
        out: The suite's folder.
        test: Whether to look at the test sets too.
        executor: `local`, `ray` or `slurm`.
        progress: Receives the events of all tasks, each under its task's name.
        about: What the report shows beside the table. None keeps what the folder has, unless a task has changed.

    Raises:
        InputError: Some task cannot be run as it is. Nothing has been written.
        TasksFailed: Some task failed, or the look was refused. The reports have been written.
    """
    from actbench.executors import driving

    check(configs, folder := SuiteFolder(out))
    with driving(executor):
        work = _Work(folder, configs, executor, progress or Progress(), test)
        if about is None and not all(task.is_written for task in work.tasks):
            about = About()
        with work.connected(), folder.lock():
            work.write_plans()
            folder.write_tasks(configs, about)
            work.announce()
            work.each(work.tasks, _Task.train)
            return work.conclude()


def look(folder: SuiteFolder, executor: str = "local", progress: Progress | None = None) -> SuiteResults:
    """Score a finished suite on its test sets. A task that failed to finish is left out."""
    from actbench.executors import driving
    from actbench.study.stages import require_testable

    with driving(executor), folder.lock():
        suite = folder.suite()
        work = _Work(folder, dict.fromkeys(suite.tasks), executor, progress or Progress(), test=True)
        for task in work.tasks:
            try:
                with in_task(task.name):
                    require_testable(task.plan, task.folder)
            except InputError:
                if task.name not in suite.failures:
                    raise
                task.failure = suite.failures[task.name]
        with work.connected():
            work.announce()
            work.each(work.tasks, _Task.prepare_look)
            return work.conclude()


def profile(folder: SuiteFolder, progress: Progress | None = None, on: str | None = None) -> SuiteResults:
    """Measure the cost of every task's arms afresh, or estimate it for the cards that `on` names."""
    if on is not None:
        parse_cards(on)
    with folder.lock():
        shown = by_task(progress or Progress(), folder.suite().tasks)
        try:
            in_turn(shown, lambda task: studies.profile(folder.task(task), shown[task], on))
        finally:
            results = conclude(folder)
    return results


def check(configs: Mapping[str, Config], folder: SuiteFolder) -> None:
    """Refuse a suite whose names or folder cannot be used, or which has one study twice."""
    check_names(configs)
    folder.check_usable(configs)
    first_with: dict[str, str] = {}
    for name, config in configs.items():
        if (first := first_with.setdefault(f"{config.root} {config.settings.model_dump_json()}", name)) != name:
            raise InputError(
                f"the tasks {first!r} and {name!r} have the same config, and would count twice. Make each task's "
                "config with its own call of actbench.default_config(), and change one task with --set TASK:KEY=VALUE."
            )


def in_turn(tasks: Iterable[str], work: Callable[[str], T]) -> dict[str, T]:
    """Return what the work gives for each task, and free one task's data before the next is loaded."""
    found = {}
    for name in tasks:
        with in_task(name):
            found[name] = work(name)
        gc.collect()
    return found


def update_around(study: StudyFolder, is_finished: bool) -> None:
    """Write the reports of the suite that this study is a task of, unless there is none or it is running."""
    if not (folder := SuiteFolder(study.path.absolute().parent)).exists():
        return
    with contextlib.suppress(InputError), folder.lock():
        for name in folder.suite().tasks:
            if folder.task(name).path.name == study.path.absolute().name:
                if is_finished:
                    folder.note(name, None)
                conclude(folder)


def conclude(folder: SuiteFolder) -> SuiteResults:
    """Write the suite's reports into its folder, and return its results."""
    results = SuiteResults(folder)
    with writing_to(folder.path):
        write_keeping_edits(folder.path, {f"report.{kind}": results.report(kind).encode() for kind in ("md", "html")})
    return results


class _Task:
    """One task while a command works on it. The constructor plans it, and raises whatever would stop its first run.

    Attributes:
        failure: Why the task cannot go on, if it cannot.
        is_waiting: Whether it is ready for a new look at its test set.
    """

    def __init__(
        self, name: str, config: Config | None, folder: StudyFolder, executor: str, progress: Progress, test: bool
    ) -> None:
        """Without a config, the task is the study that its folder holds, whose data and code must be as they were."""
        from actbench.executors import machines_for
        from actbench.study.plan import make_plan, reopen
        from actbench.study.testing import require_test_split

        self.name, self.folder, self.progress, self._test = name, folder, progress, test
        self.estimate: TimeEstimate | None = None
        self.failure: str | None = None
        self.is_waiting, self._is_kept, self._is_local = False, True, executor == "local"
        self.plan = make_plan(config, folder) if config else reopen(folder)
        require_clients(self.plan.manifest)
        if test:
            require_test_split(self.plan)
        if test and folder.looks():
            refuse_moved_defaults(folder.read(self.plan.manifest))
        self.specs = self.plan.specs
        self.machines: Machines | None = machines_for(executor, self.plan, folder, progress)
        # A cluster's driver lets go of the plan that this is made from. There it holds no estimate, and costs nothing.
        self._preamble = [] if self._is_local else list(studies.preamble(self.plan, folder, self.machines, test))

    @property
    def size(self) -> float:
        """Roughly the bytes that keeping the plan holds. It is infinite where keeping it would be useless or unsafe."""
        training = {id(arm.dataset): arm.dataset.training for arm in self.plan.arms}.values()
        if not (self._is_local and self.plan.target.is_cpu) or any(each.streamed for each in training):
            return math.inf
        return sum(each.resident_bytes for each in training) + 4 * sum(arm.params for arm in self.plan.manifest.arms)

    @property
    def is_written(self) -> bool:
        """Whether the plan is the folder's latest."""
        manifests = (self.plan.manifest, self.folder.manifest()) if self.folder.exists() else ()
        return len({manifest.model_dump_json(exclude={"warnings"}) for manifest in manifests}) == 1

    def release(self) -> None:
        """Let go of the task's data and programs, now and after each pass. A cluster's driver works without them."""
        self._is_kept, self.plan = False, replace(self.plan, arms=())
        if self._is_local:
            self.machines = None
        gc.collect()

    def attempt(self, work: Callable[["_Task"], None]) -> None:
        """Do one pass of work, and keep the reason if it fails. A failed write stops the whole suite."""
        try:
            work(self)
        except CannotWrite:
            raise
        except Exception as error:
            self.failure = str(error) if isinstance(error, ActbenchError) else f"it raised {brief(error)}"
            self.progress.warn(f"The task failed, and the others go on: {self.failure}")
        self.progress.expect(0, 0)
        if not self._is_kept:
            self.release()

    def announce(self) -> None:
        """Say what the defaults chose and how long the task may take. That is worked out only if someone listens."""

        def paragraphs() -> Iterator[str]:
            self.progress.stage("estimating the time")
            machines = self._machines()
            self.estimate = yield from studies.preamble(self.plan, self.folder, machines, self._test)

        self.progress.announce(paragraphs() if self._is_local else iter(self._preamble))

    def train(self) -> None:
        """Do all that comes before a new look, with the repairs that validation asks for if one is to follow."""
        from actbench.study.stages import run_stages

        with self._working() as machines:
            run_stages(self.plan, self.folder, self._wait if self._test else None, self.progress, machines)

    def prepare_look(self) -> None:
        """Make the repairs that validation asks for, or finish a look that is in the ledger already."""
        self.look(self._wait)

    def look(self, gate: "Gate" = lambda _: True) -> None:
        from actbench.study.stages import run_test_stage

        with self._working() as machines, self.folder.lock():
            run_test_stage(self.plan, self.folder, gate, self.progress, machines)

    def _wait(self, study: Study) -> bool:
        """Put a new look off until all tasks are ready for theirs."""
        self.is_waiting = True
        return False

    @contextlib.contextmanager
    def _working(self) -> Iterator["Machines"]:
        from actbench.executors.baselines import WithSharedBaselines

        machines = self._machines()
        if self._is_local and SuiteFolder(self.folder.path.parent).suite().about.shares_baselines:
            machines = WithSharedBaselines(self.plan, self.folder, machines, self.progress)
        with tracked(machines, self.plan.manifest, self.folder, self.progress) as followed:
            yield followed

    def _machines(self) -> "Machines":
        """Return the machines, after planning again if the plan was let go, or if repairs or timings changed it."""
        from actbench.executors import machines_for

        if self.machines is None or not self.is_written:
            self._plan_again()
            self.machines = self.machines or machines_for("local", self.plan, self.folder, self.progress)
            self.machines.follow(self.plan)
        return self.machines

    def _plan_again(self) -> None:
        from actbench.study.plan import make_plan

        before, plan = self.plan.manifest, make_plan(self.plan.config, self.folder)
        is_same = [arm.swap.key for arm in plan.manifest.arms] == [arm.swap.key for arm in self.folder.manifest().arms]
        if not is_same or plan.manifest.data.test_fingerprint != before.data.test_fingerprint:
            raise InputError("its data, its code or its folder changed while the suite ran. Run the suite again.")
        # Some warnings compare the config with the folder's previous one, which has been replaced since.
        warnings = tuple(dict.fromkeys((*before.warnings, *plan.manifest.warnings)))
        self.plan = replace(plan, manifest=plan.manifest.model_copy(update={"warnings": warnings}))


class _Doubts(Progress):
    """Collects what a study would ask before its look, so that a suite asks once."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def warn(self, message: str) -> None:
        self.messages.append(message)


class _Work:
    """One command's passes over a suite. The constructor checks every task, and keeps the plans that are small."""

    def __init__(
        self, folder: SuiteFolder, configs: Mapping[str, Config | None], executor: str, progress: Progress, test: bool
    ) -> None:
        self._folder, self._progress, self._test = folder, progress, test
        self._cluster: SideBySide | None = None
        self.tasks: list[_Task] = []
        room = float(MOST_KEPT_BYTES)
        for name, shown in by_task(progress, list(configs)).items():
            shown.stage("planning")
            try:
                with in_task(name):
                    self.tasks.append(task := _Task(name, configs[name], folder.task(name), executor, shown, test))
            except LookRefused as error:
                raise LookRefused(f"task {name!r}: {error}") from None
            if task.size <= room:
                room -= task.size
            else:
                task.release()
        # Loading one task's plugins unregisters those of the task before it.
        if len({(task.plan.root, task.plan.manifest.settings.plugins) for task in self.tasks}) > 1:
            for task in self.tasks:
                task.release()

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """A context in which the tasks share a cluster, if they run on one."""
        from actbench.executors.cluster import Cluster, side_by_side

        drivers = {task.name: task.machines for task in self.tasks if isinstance(task.machines, Cluster)}
        with side_by_side(drivers) if drivers else contextlib.nullcontext() as self._cluster:
            yield

    def announce(self) -> None:
        """Describe every task before the first trains, so that a costly last one is no surprise."""
        self.each(self.tasks, _Task.announce)
        if self._cluster:
            limit = f"up to {self._cluster.most_jobs:,} jobs at once, a limit that cluster.workers sets"
            self._progress.announce(iter([f"The tasks run side by side, with {limit}."]))
        elif (estimates := [task.estimate for task in self.tasks if task.estimate])[1:]:
            self._progress.announce(iter([suite_estimate_text(estimates, self._test)]))

    def write_plans(self) -> None:
        """Give every folder its new config before any trains, so that an interrupted suite holds no stale task."""

        def write(task: _Task) -> None:
            with in_task(task.name), task.machines.working() if task.machines else task.folder.claim(seconds=1):
                task.folder.write_plan(task.plan.manifest, task.specs, task.plan.config)

        with contextlib.ExitStack() as locks:
            for task in self.tasks:
                locks.enter_context(task.folder.lock())
            self._run([functools.partial(write, task) for task in self.tasks if not task.is_written])

    def each(self, tasks: Iterable[_Task], work: Callable[[_Task], None]) -> None:
        """Work on those tasks that have not failed, and note in the folder how each ends."""

        def attempt(task: _Task) -> None:
            task.attempt(work)
            self._folder.note(task.name, task.failure)

        self._run([functools.partial(attempt, task) for task in tasks if not task.failure])

    def _run(self, jobs: list[Callable[[], None]]) -> None:
        if self._cluster:
            return self._cluster.run(jobs)
        for job in jobs:
            job()

    def conclude(self) -> SuiteResults:
        """Take the looks that are waiting, write all reports, and raise TasksFailed if anything is left undone."""
        waiting = [task for task in self.tasks if task.is_waiting and not task.failure]
        refusals, doubts = self._before_the_looks(waiting)
        if waiting and not refusals:
            question = "Look at the test sets all the same?"
            if not doubts or self._progress.confirm("\n".join(doubts), question):
                self.each(waiting, _Task.look)
        self._progress.stage("writing the reports")
        for task in self.tasks:
            studies.conclude(task.folder)
        results = conclude(self._folder)
        if problems := [*(f"task {task.name!r}: {task.failure}" for task in self.tasks if task.failure), *refusals]:
            ending = ["No other task's test set was opened either."] * bool(refusals and len(waiting) > 1)
            raise TasksFailed("\n".join(problems + ending), results)
        return results

    def _before_the_looks(self, waiting: Iterable[_Task]) -> tuple[list[str], list[str]]:
        """Return the reasons for which the looks are refused, and those for which they seem unwise."""
        refusals, doubts = [], []
        for task in waiting:
            try:
                may_look(asked := _Doubts(), task.folder.read())
                doubts += [f"In {task.name}: {message}" for message in asked.messages]
            except LookRefused as error:
                refusals.append(f"task {task.name!r}: {error}")
        if failed := [task.name for task in self.tasks if task.failure]:
            doubts.append(
                f"The work on {listing(failed)} failed. If the fix changes the other tasks too, a look at their test "
                "sets now makes their later findings exploratory."
            )
        return refusals, doubts
