"""The folder of a suite: a list of tasks, with an ordinary study folder for each."""

import contextlib
import os
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pydantic import Field, ValidationError, field_validator

from actbench.config.suite import check_names, folder_name
from actbench.errors import InputError, local_path
from actbench.records import Record, Study
from actbench.store.files import TEMPORARY, names_in, write_bytes, writing_to
from actbench.store.folder import StudyFolder
from actbench.store.ledger import SUITE


class About(Record):
    """What the maker of a suite adds to its report. Exports show it as it is, so it must hold nothing private."""

    title: str | None = None
    notes: tuple[str, ...] = ()
    absent: dict[str, dict[str, str]] = Field(default_factory=dict)
    """Why an activation cannot enter a task, by the task and then by the activation."""
    shares_baselines: bool = False
    """Whether the baselines' runs go through the user's cache, so that other suites need not train them again."""


class Suite(Record):
    """The content of suite.json. All results are in the tasks' own folders."""

    format: Literal[1] = 1
    tasks: tuple[str, ...]
    failures: dict[str, str] = Field(default_factory=dict)
    """Why the latest command could not finish a task."""
    dropped: tuple[str, ...] = ()
    """The tasks that were taken off the list after they had runs. Their folders stay."""
    first_tested: tuple[str, ...] = ()
    """The list as it stood at the first look at a test set, if another list has been run since."""
    about: About = About()

    @field_validator("tasks")
    @classmethod
    def _are_names(cls, tasks: tuple[str, ...]) -> tuple[str, ...]:
        check_names(tasks)
        return tasks

    @property
    def is_changed_since_look(self) -> bool:
        return bool(self.first_tested) and _folders(self.first_tested) != _folders(self.tasks)


class StoredSuite(NamedTuple):
    """All that a suite's folder holds about its latest config."""

    suite: Suite
    studies: dict[str, Study]
    """The records of each task whose folder can be read. `suite.failures` has the reason for any other."""


class SuiteFolder:
    """Reads and writes a suite's list of tasks. Only the holder of `lock()` writes it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path)
        self._file = self.path / SUITE

    def exists(self) -> bool:
        return SUITE in names_in(self.path) and not StudyFolder(self.path).exists()

    def task(self, name: str) -> StudyFolder:
        return StudyFolder(self.path / folder_name(name))

    def lock(self) -> contextlib.AbstractContextManager[None]:
        return StudyFolder(self.path).lock()

    def check_usable(self, tasks: Iterable[str]) -> None:
        """Raise an InputError unless the folder is a suite's, or holds nothing but the folders of these tasks."""
        if self.exists():
            self.suite()
        elif StudyFolder(self.path).exists():
            raise InputError(f"{self.path} holds one study, and the config is a suite. Choose another --out.")
        elif not any(self.task(name).exists() for name in tasks):
            names = {name for name in names_in(self.path) if name != ".lock" and not name.endswith(TEMPORARY)}
            if names - _folders(tasks):
                raise InputError(f"{self.path} is not empty and is not a suite's folder. Choose another --out.")

    def suite(self) -> Suite:
        try:
            return Suite.model_validate_json(self._file.read_bytes())
        except (OSError, ValidationError):
            raise InputError(
                f"{self._file} is damaged, or is from a newer actbench. Restore it, or delete it and run the suite's "
                "config again, which keeps every task's runs and looks."
            ) from None

    def write(self, suite: Suite) -> None:
        with writing_to(self.path):
            write_bytes(self._file, suite.model_dump_json(indent=1).encode())

    def write_tasks(self, tasks: Iterable[str], about: About | None) -> None:
        """Make these the suite's tasks, and keep a note of how the list changed once there were results to see."""
        new = Suite(tasks=tuple(tasks))
        old = self.suite() if self.exists() else new.model_copy(update={"tasks": self._studies() or new.tasks})
        gone = [name for name in (*old.dropped, *old.tasks) if folder_name(name) not in _folders(new.tasks)]
        is_other = _folders(old.tasks) != _folders(new.tasks)
        was_tested = is_other and any(self.task(name).ledger().count for name in old.tasks)
        changes = {
            "dropped": tuple(name for name in gone if name in old.dropped or self.task(name).run_ids()),
            "first_tested": old.first_tested or (old.tasks if was_tested else ()),
            "about": about or old.about,
        }
        self.write(new.model_copy(update=changes))

    def _studies(self) -> tuple[str, ...]:
        """Return the subfolders that hold runs, which stand in for a list that has been lost."""
        names = sorted(filter(str.isprintable, names_in(self.path)))
        return tuple(name for name in names if name == folder_name(name) and self.task(name).run_ids())

    def note(self, task: str, failure: str | None) -> None:
        """Record why the work on a task failed, or that it did not."""
        suite = self.suite()
        others = {name: reason for name, reason in suite.failures.items() if name != task}
        shown = {task: failure.encode(errors="replace").decode()} if failure else {}
        if others | shown != suite.failures:
            self.write(suite.model_copy(update={"failures": others | shown}))

    def read(self) -> StoredSuite:
        suite, studies, unreadable = self.suite(), {}, {}
        for name in suite.tasks:
            try:
                studies[name] = self.task(name).read()
            except InputError as error:
                unreadable[name] = str(error)
        return StoredSuite(suite.model_copy(update={"failures": suite.failures | unreadable}), studies)


def _folders(tasks: Iterable[str]) -> set[str]:
    return set(map(folder_name, tasks))
