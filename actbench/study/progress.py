"""The callbacks through which a study reports its progress."""

import itertools
import threading
from collections.abc import Iterator, Sequence


class Progress:
    """Receives progress events and ignores them.

    The command line subclasses it to display them. Its methods may be called from several threads.
    """

    def announce(self, paragraphs: Iterator[str]) -> None:
        """Called before training, with the study's main settings and then an estimate of its time.

        The paragraphs are made as they are read, so a receiver that ignores them does not wait for the estimate.
        """

    def stage(self, description: str) -> None:
        """Called when a new part of the work begins."""

    def expect(self, runs: int, steps: int) -> None:
        """Called with upper bounds on the numbers of runs and training steps that remain."""

    def advance(self, runs: int, steps: int) -> None:
        """Called with the numbers of runs and training steps that have just been completed."""

    def warn(self, message: str) -> None:
        """Called with a warning that the user should see before the work ends."""

    def confirm(self, message: str, question: str) -> bool:
        """Called before a step that cannot be undone and seems unwise. Where nobody can answer, it goes ahead."""
        self.warn(message)
        return True


def by_task(progress: Progress, tasks: Sequence[str]) -> dict[str, Progress]:
    """Return a receiver for each task of a suite, which passes its events on under the task's name."""
    if type(progress) is Progress:
        return dict.fromkeys(tasks, progress)
    left: dict[str, tuple[int, int]] = {}
    return {name: _OfTask(progress, name, f"{place} of {len(tasks)}", left) for place, name in enumerate(tasks, 1)}


class _OfTask(Progress):
    """`left` is shared, and has the runs and steps that remain of each task that has begun."""

    def __init__(self, suite: Progress, name: str, place: str, left: dict[str, tuple[int, int]]) -> None:
        self._suite, self._name, self._place, self._left = suite, name, place, left
        self._lock = threading.Lock()

    def announce(self, paragraphs: Iterator[str]) -> None:
        def headed() -> Iterator[str]:
            for first in itertools.islice(paragraphs, 1):
                yield from (f"Task {self._place}: {self._name}", first)
            yield from paragraphs

        self._suite.announce(headed())

    def stage(self, description: str) -> None:
        self._suite.stage(f"{self._name} ({self._place}): {description}")

    def expect(self, runs: int, steps: int) -> None:
        self._left[self._name] = runs, steps
        self._suite.expect(*map(sum, zip(*self._left.values(), strict=True)))

    def advance(self, runs: int, steps: int) -> None:
        with self._lock:
            runs_left, steps_left = self._left.get(self._name, (0, 0))
            self._left[self._name] = max(0, runs_left - runs), max(0, steps_left - steps)
        self._suite.advance(runs, steps)

    def warn(self, message: str) -> None:
        self._suite.warn(f"{self._name}: {message}")
