"""The `actbench` command."""

import atexit
import contextlib
import gc
import logging
import os
import signal
import sys
import threading

from actbench.cli.streams import guarded_streams
from actbench.environ import configure_gpu_memory
from actbench.errors import ActbenchError

INTERRUPTED = 75


class _Stopped(BaseException):
    """Raised on SIGINT or SIGTERM, in place of KeyboardInterrupt, to which Typer would give its own exit code."""


def main() -> None:
    """Run the command line, and turn errors and interruptions into exit codes.

    Exit codes:
        0: Done. A run that diverged is a result, and no error.
        1: A check or a comparison failed, runs crashed, a test evaluation was refused, a busy machine could not be
            timed, or the output could not be written.
        2: Bad input. Nothing was trained.
        75: Interrupted by Ctrl-C or SIGTERM. The same command continues.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    sys.unraisablehook = _stop_again
    configure_gpu_memory()
    # Importing JAX and tracing make many objects that live on. Python would search them all for cycles again and
    # again, and once more as it exits.
    gc.set_threshold(50_000, 20, 20)
    atexit.register(gc.freeze)
    logging.getLogger("absl").setLevel(logging.ERROR)
    try:
        with guarded_streams():
            from actbench.cli.app import app

            app()
    except ActbenchError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except _Stopped:
        _exit_interrupted()


def _stop(number: int, frame: object) -> None:
    """The first signal lets the runs in progress save a checkpoint. A second one ends the process at once."""
    signal.signal(number, lambda *_: _exit_interrupted())
    raise _Stopped(number)


def _stop_again(unraisable: "sys.UnraisableHookArgs") -> None:
    """Repeat a signal that arrived in a finaliser or in JAX's garbage collection hook, where exceptions are dropped."""
    if isinstance(unraisable.exc_value, _Stopped):
        (number,) = unraisable.exc_value.args
        signal.signal(number, _stop)
        threading.Timer(0.05, os.kill, (os.getpid(), number)).start()
    else:
        sys.__unraisablehook__(unraisable)


def _exit_interrupted() -> None:
    with contextlib.suppress(OSError):
        os.write(2, b"Interrupted. The same command continues from here.\n")
    os._exit(INTERRUPTED)
