"""Shows progress on standard error: as a bar in a terminal, and otherwise as occasional log lines."""

import contextlib
import datetime
import threading
import time
from collections.abc import Iterator

from rich import progress as bars
from rich.console import Console

from actbench.study.progress import Progress

_SECONDS_BETWEEN_LINES = 10


class _Display(Progress):
    def __init__(self, bar: bars.Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("planning", total=None, status="")
        self._lock = threading.Lock()
        self._runs = self._steps = self._total_runs = self._total_steps = 0
        self._shown_at = time.monotonic()

    def stage(self, description: str) -> None:
        self._bar.update(self._task, description=description, status="")
        if self._bar.disable:
            self._line(description)

    def expect(self, runs: int, steps: int) -> None:
        self._total_runs, self._total_steps = self._runs + runs, self._steps + steps
        self._bar.update(self._task, total=self._total_steps)

    def advance(self, runs: int, steps: int) -> None:
        with self._lock:
            self._runs += runs
            self._steps += steps
            remaining = self._bar.tasks[0].time_remaining
            status = f"{self._runs}/{self._total_runs} runs"
            if remaining:
                status += f", about {datetime.timedelta(seconds=round(remaining))} remaining"
            self._bar.update(self._task, completed=self._steps, status=status)
            if self._bar.disable and time.monotonic() - self._shown_at > _SECONDS_BETWEEN_LINES:
                self._shown_at = time.monotonic()
                self._line(f"  {status}")

    def warn(self, message: str) -> None:
        self._line(f"warning: {message}")

    def _line(self, text: str) -> None:
        self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextlib.contextmanager
def showing_progress() -> Iterator[Progress]:
    console = Console(stderr=True)
    bar = bars.Progress(
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.fields[status]}"),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=300,
        disable=not console.is_terminal,
    )
    with bar if console.is_terminal else contextlib.nullcontext():
        yield _Display(bar)
