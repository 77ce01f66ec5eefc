"""The names of a suite's tasks: which are allowed, the folder that each gets, and the overrides that reach it."""

import contextlib
import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import TypeVar

from actbench.errors import InputError, concerning, unknown

T = TypeVar("T")
_LONGEST_NAME = 60
_RESERVED = re.compile(r"export|tensorboard|tables|data|figures|con|prn|aux|nul|com\d|lpt\d")
"""The folders that commands write beside those of the tasks, and the names that Windows keeps for devices."""


def folder_name(task: str) -> str:
    """Return the name of a task's folder, which every file system and LaTeX's `\\input` accept.

    It is the task's name in lower case, with a hyphen for anything but ASCII letters, digits and underscores. A digest
    stands in for letters of other alphabets.
    """
    plain = "".join(c for c in unicodedata.normalize("NFKD", task).casefold() if not unicodedata.combining(c))
    name = re.sub(r"[^a-z0-9_]+", "-", plain).strip("-")[:_LONGEST_NAME]
    if not name or any(letter.isalnum() and not letter.isascii() for letter in plain):
        return f"{name or 'task'}-{hashlib.sha256(plain.encode()).hexdigest()[:8]}"
    return f"{name}-task" if _RESERVED.fullmatch(name) else name


def check_names(tasks: Iterable[object]) -> None:
    """Refuse a name that cannot head a column or that is a path, and two names that would share a folder."""
    taken: dict[str, str] = {}
    for task in tasks:
        if not (isinstance(task, str) and task.strip() and task.isprintable() and len(task) <= _LONGEST_NAME):
            raise InputError(f"a task's name must be one line of 1 to {_LONGEST_NAME} characters (got {task!r:.80})")
        if re.search(r"[/\\]", task) or not task.strip(". "):
            raise InputError(
                f"the task's name {task!r} is a path. It heads a column of the published table, so give a plain name, "
                "without slashes."
            )
        if (folder := folder_name(task)) in taken:
            raise InputError(
                f"the tasks {taken[folder]!r} and {task!r} would share the folder {folder!r}. "
                "Give them names that differ in more than case and punctuation."
            )
        taken[folder] = task
    if not taken:
        raise InputError("the suite has no tasks. Give a dictionary with a config for each task's name.")


def in_task(task: str) -> contextlib.AbstractContextManager[None]:
    """Put the task's name before the message of any InputError."""
    return concerning(f"task {task!r}")


def for_each_task(tasks: Iterable[str], overrides: Iterable[str], make: Callable[[str, list[str]], T]) -> dict[str, T]:
    """Check the names, and return what `make` gives for each task and its overrides.

    `KEY=VALUE` is for all tasks. `TASK:KEY=VALUE` is for the task with that name or folder, and prevails.
    """
    check_names(names := list(tasks))
    shared: list[str] = []
    own: dict[str, list[str]] = {folder_name(name): [] for name in names}
    for override in overrides:
        task, colon, _ = override.partition("=")[0].rpartition(":")
        if colon and not (task.isprintable() and folder_name(task) in own):
            raise InputError(f"--set {override}: {unknown('task', task, names)}")
        (own[folder_name(task)] if colon else shared).append(override.removeprefix(task + colon))
    found = {}
    for name in names:
        with in_task(name):
            found[name] = make(name, [*shared, *own[folder_name(name)]])
    return found
