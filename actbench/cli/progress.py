"""Shows progress on standard error: as a bar in a terminal, and otherwise as occasional log lines."""

import contextlib
import datetime
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from rich import progress as bars
from rich.console import Console
from rich.prompt import Confirm

from actbench import activity
from actbench.cli.streams import as_launched, columns, print_report
from actbench.report.frames import Frames
from actbench.report.table import paragraph
from actbench.study.progress import Progress
from actbench.suites import TasksFailed

Shown = TypeVar("Shown", bound=Frames)
_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_FRAMES = 0.5


class _Display(Progress):
    """Events only change the counts. `show` is called by the clock, so the display moves while no step completes."""

    def __init__(self, bar: bars.Progress, description: str) -> None:
        self._bar = bar
        self._task = bar.add_task(description, total=None, status="")
        self._lock = threading.Lock()
        self._runs = self._steps = self._total_runs = self._total_steps = 0
        self._started = time.monotonic()

    def announce(self, paragraphs: Iterator[str]) -> None:
        for text in paragraphs:
            self._line(paragraph(text, min(self._bar.console.width, 120), "  "))

    def stage(self, description: str) -> None:
        self._bar.update(self._task, description=description)
        if self._bar.disable:
            self._line(description)

    def expect(self, runs: int, steps: int) -> None:
        self._total_runs, self._total_steps = self._runs + runs, self._steps + steps
        self._bar.update(self._task, total=self._total_steps)

    def advance(self, runs: int, steps: int) -> None:
        with self._lock:
            self._runs += runs
            self._steps += steps
            self._bar.update(self._task, completed=self._steps)

    def warn(self, message: str) -> None:
        self._line(f"warning: {message}")

    def confirm(self, message: str, question: str) -> bool:
        message = as_launched(message)
        if not (sys.stdin and sys.stdin.isatty() and self._bar.console.is_terminal):
            return super().confirm(message, question)
        self._bar.stop()
        try:
            self._line(message)
            return Confirm.ask(question, console=self._bar.console, default=False)
        except EOFError:
            return False
        finally:
            self._bar.start()

    def show(self) -> None:
        task, parts = self._bar.tasks[0], []
        if self._runs < self._total_runs:
            parts += [f"{self._runs}/{self._total_runs} runs"]
            parts += [f"{self._steps:,}/{self._total_steps:,} steps"] * self._bar.disable
            if remaining := task.time_remaining:
                parts += [f"about {_duration(remaining)} remaining"]
        elif self._bar.disable:
            parts += [task.description]
        if not self._total_steps:  # Until training is planned, the bar follows other work, such as tokenising.
            share = activity.share()
            task.total, task.completed = share and 1, share or 0
        status = ", ".join([*parts, *activity.current()])
        self._bar.update(self._task, status=status, refresh=True)
        if self._bar.disable:
            self._line(f"  {_duration(time.monotonic() - self._started)}  {status}")

    def _line(self, text: str) -> None:
        self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _duration(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=round(seconds))


@contextlib.contextmanager
def showing_progress(description: str = "planning") -> Iterator[Progress]:
    """Display progress while the context lasts. `description` names the work until its first stage begins."""
    console = Console(stderr=True)
    bar = bars.Progress(
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.fields[status]}"),
        console=console,
        transient=True,
        auto_refresh=False,
        speed_estimate_period=300,
        disable=not console.is_terminal,
    )
    display, ended = _Display(bar, description), threading.Event()

    def keep_showing() -> None:
        while not ended.wait(_SECONDS_BETWEEN_LINES if bar.disable else _SECONDS_BETWEEN_FRAMES):
            display.show()

    clock = threading.Thread(target=keep_showing, daemon=True)
    with bar if console.is_terminal else contextlib.nullcontext():
        clock.start()
        try:
            yield display
        finally:
            ended.set()
            clock.join()


def print_results(work: Callable[[Progress], Shown]) -> Shown:
    """Show the progress of the work, and then print its report. A suite's is printed even if some task has failed."""
    try:
        with showing_progress() as progress:
            results = work(progress)
    except TasksFailed as error:
        print_report(error.results.report("text", columns()))
        sys.stdout.flush()
        raise
    print_report(results.report("text", columns()))
    sys.stdout.flush()
    return results
