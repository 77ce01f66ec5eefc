"""This module defines the errors that actbench raises on purpose, each with its exit code."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_LONGEST_NAME, _LONGEST_PATH = 255, 4000


class ActbenchError(Exception):
    """The base class of the errors that actbench raises on purpose. The message says all that a user needs."""

    exit_code = 1


class InputError(ActbenchError, ValueError):
    """A config, name, file or folder cannot be used as given. This error is also a `ValueError`."""

    exit_code = 2


class RunsCrashed(ActbenchError):
    """Some runs raised an exception. All others have finished and are saved."""


class LookRefused(ActbenchError):
    """Validation shows that the test set could not decide some finding. It was not opened, and all runs are saved."""


@contextlib.contextmanager
def concerning(subject: str) -> Iterator[None]:
    """Put the subject, such as a config key or an arm, before the message of any InputError."""
    try:
        yield
    except InputError as error:
        named = str(error).startswith(subject) or not subject
        raise InputError(str(error) if named else f"{subject}: {error}") from error.__cause__


def local_path(place: str | os.PathLike[str], subject: str = "") -> Path:
    """Return the path with `~` expanded, and refuse a URL, which would become a local folder such as `gs:`.

    `subject` is the option, key or variable that gave the path.
    """
    # A `Path` has already merged the two slashes. A scheme of one letter is a drive.
    if url := re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]+):(?:/+(.*))?", os.fspath(place), re.DOTALL):
        raise InputError(
            f"{subject}{': ' * bool(subject)}{url[1]}://{url[2] or ''} is a URL, and actbench uses only files. Give a "
            "path on this machine, and copy between it and the bucket with your cloud's own tool."
        )
    with concerning(subject):
        return expanded(place)


def expanded(place: str | os.PathLike[str]) -> Path:
    """Return the path with `~` expanded, and refuse one that no file can have, on which `pathlib` would raise."""
    try:
        path = Path(place).expanduser()
        sizes = [len(os.fsencode(part)) for part in path.parts]
    except RuntimeError:
        raise InputError(f"the home folder of {Path(place).parts[0]!r:.80} is unknown. Give the full path.") from None
    except ValueError:
        raise InputError(f"{os.fspath(place)!r:.80} has a character that no path can hold") from None
    if max(sizes, default=0) > _LONGEST_NAME or sum(sizes) + len(sizes) > _LONGEST_PATH:
        raise InputError(f"{os.fspath(place)[:40]!r}... is too long for a path")
    return path


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """Return the error for a name that is not among `choices`, with the nearest one if any is near."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(name.lower(), known, n=1):
        return InputError(f"unknown {kind} {name!r}. Did you mean {nearest[0]!r}?")
    return InputError(
        f"unknown {kind} {name!r}. " + (f"Choose from: {', '.join(known)}." if known else "There are none.")
    )


def brief(error: BaseException) -> str:
    """Return an exception's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
