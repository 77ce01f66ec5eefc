"""Writing files while training goes on."""

import concurrent.futures
import threading
from collections.abc import Callable


class Background:
    """Does one job at a time on a thread of its own. At most one waits, which bounds the memory that jobs hold."""

    def __init__(self) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._latest: concurrent.futures.Future[None] | None = None

    def submit(self, job: Callable[[], None]) -> None:
        """Start the job once the one before it has ended. If that one failed, its error is raised instead."""
        with self._lock:
            self.wait()
            self._latest = self._pool.submit(job)

    def wait(self) -> None:
        """Wait for the latest job, and raise its error if it failed."""
        if self._latest:
            self._latest.result()
