"""Each side in a process of its own, which waits between rounds. Run as a module, this is that process."""

import contextlib
import importlib
import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil


class SideFailed(Exception):
    """A side raised an exception, died or ran out of time. Its process has ended."""


class Side:
    """Making it runs one sweep from a cold start: imports, empty caches, compilation and all.

    Args:
        function: The side, as `module.function` within this package.
        folder: The folder with the workload.
        overrides: Changes to the workload's config, for a side that takes them.
        python: The interpreter.
        checkout: A folder whose `actbench` package is used in place of the installed one.
        timeout: The most seconds that the first sweep may take.
    """

    def __init__(
        self,
        function: str,
        folder: Path,
        *overrides: str,
        python: str = sys.executable,
        checkout: Path | None = None,
        timeout: float | None = None,
    ) -> None:
        cache = str(folder / f"cache-{time.time_ns()}")
        paths = [
            str(Path(__file__).resolve().parents[1]),
            *filter(None, [checkout and str(checkout), os.environ.get("PYTHONPATH")]),
        ]
        caches = {"ACTBENCH_CACHE": cache, "TORCHINDUCTOR_CACHE_DIR": cache, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        began = time.perf_counter()
        self._process = subprocess.Popen(
            [python, "-W", "ignore", "-m", __name__, function, str(folder), *overrides],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            cwd=folder,  # Python looks for packages in the current folder first.
            env=os.environ | caches | {"PYTHONPATH": os.pathsep.join(paths)},
        )
        self.cold_figures = self.sweep(timeout)
        self.cold_seconds = time.perf_counter() - began

    def sweep(self, timeout: float | None = None) -> Any:
        """Return the figures of one more sweep, or raise SideFailed."""
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            reply = {"error": f"it was stopped after {timeout:.0f} s"}
        elif line := self._process.stdout.readline():
            reply = json.loads(line)
        else:
            reply = {"error": f"it ended with exit code {self._process.wait()}"}
        if "error" in reply:
            self.kill()
            raise SideFailed(reply["error"])
        return reply["figures"]

    def finish(self) -> int:
        """End the process. Returns the peak resident bytes of it and of its workers, added up."""
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in self._family()]
        self._process.communicate()
        return sum(1024 * int(status.split("VmHWM:")[1].split()[0]) for status in statuses if "VmHWM:" in status)

    def kill(self) -> None:
        """End the process and its workers at once, if they still run."""
        for process in self._family() if self._process.poll() is None else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()

    def _family(self) -> list[psutil.Process]:
        parent = psutil.Process(self._process.pid)
        return [parent, *parent.children(recursive=True)]


def _serve(function: str, folder: str, *overrides: str) -> None:
    """Answer each line of the input with a line of JSON. Whatever a library prints goes to stderr."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        module, _, name = function.partition(".")
        make = getattr(importlib.import_module(f"sides.{module}"), name)
        sweep = make(Path(folder), overrides) if overrides else make(Path(folder))
        for _ in sys.stdin:
            print(json.dumps({"figures": sweep()}, default=float), file=replies, flush=True)
    except Exception as error:
        sys.excepthook(*sys.exc_info())
        print(json.dumps({"error": f"{type(error).__name__}: {error}"[:500]}), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
