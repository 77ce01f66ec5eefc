"""Lets the drivers of a suite's tasks use one cluster side by side.

Each driver has a thread, and only the one whose turn it is runs. It gives up its turn while it waits for the cluster.
So no two drivers ever load plugins, plan, or change the environment at the same time.
"""

import concurrent.futures
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator


class Alone:
    """How the driver of one study waits for a cluster. It has nobody to make way for."""

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        """A context for a short wait, in which other drivers may run."""
        return contextlib.nullcontext()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def room_for(self, jobs: int | None) -> contextlib.AbstractContextManager[None]:
        """A context in which the driver may have so many jobs on the cluster. With None, no other driver has any."""
        return contextlib.nullcontext()


class SideBySide(Alone):
    """Runs drivers by turns, and keeps their jobs together within `most_jobs`. Room is given in order of asking."""

    def __init__(self, most_jobs: int) -> None:
        self.most_jobs = self._free = most_jobs
        self._turn = threading.Condition(threading.Lock())
        self._queue: deque[object] = deque()
        self._stop = threading.Event()

    def run(self, drivers: Iterable[Callable[[], None]]) -> None:
        """Run the drivers to their ends. If one raises, or this thread is interrupted, the others are interrupted."""
        drivers = list(drivers)
        with concurrent.futures.ThreadPoolExecutor(max(1, len(drivers))) as pool:
            try:
                left = {pool.submit(self._drive, driver) for driver in drivers}
                while left:  # Python notices an interrupt that is no signal only between waits.
                    ended, left = concurrent.futures.wait(left, 1, concurrent.futures.FIRST_EXCEPTION)
                    for future in ended:
                        future.result()
            except BaseException:
                self._stop.set()
                raise

    def _drive(self, driver: Callable[[], None]) -> None:
        with self._turn:
            self._check()
            driver()

    def _check(self) -> None:
        if self._stop.is_set():
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()
        self._check()

    def sleep(self, seconds: float) -> None:
        with self.waiting():
            self._stop.wait(seconds)

    @contextlib.contextmanager
    def room_for(self, jobs: int | None) -> Iterator[None]:
        wanted = min(jobs or self.most_jobs, self.most_jobs)
        self._queue.append(ticket := object())
        while self._queue[0] is not ticket or self._free < wanted:
            self._turn.wait(1)
            self._check()
        self._queue.popleft()
        self._free -= wanted
        self._turn.notify_all()
        try:
            yield
        finally:
            self._free += wanted
            self._turn.notify_all()
