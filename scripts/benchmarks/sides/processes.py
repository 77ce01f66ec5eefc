"""Each side in a process of its own, which waits between rounds. Run as a module, this is that process."""

import importlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil


class Side:
    """Making it runs one sweep from a cold start: imports, empty caches, compilation and all."""

    def __init__(
        self, function: str, folder: Path, *overrides: str, python: str = sys.executable, checkout: Path | None = None
    ) -> None:
        """`checkout` is a folder whose `actbench` package is used in place of the installed one."""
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
            text=True,
            cwd=folder,  # Python looks for packages in the current folder first.
            env=os.environ | caches | {"PYTHONPATH": os.pathsep.join(paths)},
        )
        self.sweep()
        self.cold_seconds = time.perf_counter() - began

    def sweep(self) -> tuple[float, ...]:
        print(file=self._process.stdin, flush=True)
        if not (figures := self._process.stdout.readline().split()):
            raise RuntimeError(f"a side ended with exit code {self._process.wait()}")
        return tuple(map(float, figures))

    def finish(self) -> int:
        """End the process. Returns the peak resident bytes of it and of its workers, added up."""
        parent = psutil.Process(self._process.pid)
        statuses = [Path(f"/proc/{p.pid}/status").read_text() for p in (parent, *parent.children(recursive=True))]
        self._process.communicate()
        return sum(1024 * int(status.split("VmHWM:")[1].split()[0]) for status in statuses if "VmHWM:" in status)


if __name__ == "__main__":
    function, folder, *overrides = sys.argv[1:]
    module, _, name = function.partition(".")
    make = getattr(importlib.import_module(f"sides.{module}"), name)
    sweep = make(Path(folder), overrides) if overrides else make(Path(folder))
    for _ in sys.stdin:
        print(*sweep(), flush=True)
