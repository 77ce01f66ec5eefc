"""Standard output and standard error: printing reports, and guards so that losing a reader does not stop a study."""

import contextlib
import io
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from actbench.errors import ActbenchError


class _Outlet(io.FileIO):
    """A standard stream that discards everything from its first failed write on."""

    failure: OSError | None = None

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error
            _discard(self.fileno())
            return super().write(data)


@contextlib.contextmanager
def guarded_streams() -> Iterator[None]:
    """Guard both streams for the rest of the process, and raise at the end of the context if results were lost.

    A closed pipe is no loss, because its reader wanted no more. Nor is a failure of standard error, which has only
    progress and could not carry the message.
    """
    results = _guard("stdout", 1)
    _guard("stderr", 2)

    def check() -> None:
        sys.stdout.flush()
        if results and results.failure and not isinstance(results.failure, ConnectionError):
            raise ActbenchError(f"cannot write to standard output: {results.failure.strerror}.") from None

    try:
        yield
    except SystemExit:  # Typer ends every command with one.
        check()
        raise
    check()


def _guard(name: str, descriptor: int) -> _Outlet | None:
    """Replace one of the process's own streams. One that a caller has redirected, or a Windows console, stays."""
    stream = getattr(sys, name)
    if stream is None:
        # The process began without it. The next file to be opened would get its number, and the output meant for it.
        _discard(descriptor)
        setattr(sys, name, io.TextIOWrapper(io.FileIO(descriptor, "w", closefd=False), "utf-8", "replace"))
        return None
    if stream is not getattr(sys, f"__{name}__") or not isinstance(
        getattr(stream.buffer, "raw", stream.buffer), io.FileIO
    ):
        return None
    outlet = _Outlet(descriptor, "w", closefd=False)
    by_line = stream.line_buffering or stream.write_through
    setattr(sys, name, io.TextIOWrapper(io.BufferedWriter(outlet), stream.encoding, stream.errors, None, by_line))
    return outlet


def _discard(descriptor: int) -> None:
    """Point the descriptor at the null device, for native libraries and child processes too."""
    null = os.open(os.devnull, os.O_WRONLY)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)


def columns() -> int:
    return shutil.get_terminal_size().columns


def prose_width() -> int:
    """Prose is hard to read in lines of more than 120 characters."""
    return min(columns(), 120)


def print_report(text: str, format: str = "text") -> None:
    """Print `text` in the terminal's encoding, replacing what that cannot show. Other formats are always UTF-8."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if format == "text" else "utf-8", errors="replace")
    sys.stdout.write(as_launched(text) if format == "text" else text)


def launcher() -> str:
    """Return the first word of a command. A launcher that is not on the PATH names itself in ACTBENCH_COMMAND."""
    return shlex.quote(os.environ.get("ACTBENCH_COMMAND") or "actbench")


def as_launched(text: str) -> str:
    """Start the commands that a report suggests with the `launcher`."""
    return re.sub(r"(?m)(?:(?<=^  Next: )|(?<=^Fix it first with: ))actbench", lambda _: launcher(), text)
