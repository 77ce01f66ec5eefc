"""The errors that actbench raises on purpose, each with its exit code."""

import difflib
from collections.abc import Iterable


class ActbenchError(Exception):
    """A failure whose message says all that a user needs."""

    exit_code = 1


class InputError(ActbenchError, ValueError):
    """A config, name, file or folder that cannot be used as given."""

    exit_code = 2


class RunsCrashed(ActbenchError):
    """Some runs raised an exception. All others have finished and are saved."""


class Interrupted(ActbenchError):
    """The work was stopped from outside, and the same command continues it."""

    exit_code = 75


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, with the nearest one if any is near."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(name.lower(), known, n=1):
        return InputError(f"unknown {kind} {name!r}. Did you mean {nearest[0]!r}?")
    return InputError(
        f"unknown {kind} {name!r}. " + (f"Choose from: {', '.join(known)}." if known else "There are none.")
    )


def brief(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
