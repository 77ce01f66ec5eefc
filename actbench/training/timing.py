"""Times several pieces of work against each other, on a machine that other processes may be using.

A wall clock also counts the time for which the work waited for a core. Three things keep that out of a measurement:

- Work that stays on the calling thread is timed by its CPU time, which waiting does not add to.
- Any other work is timed by the wall clock, and a round is not used if other processes crowded the cores meanwhile.
- The pieces take turns in many rounds, so that a median ignores the stalls that neither of these can see.

The load is read every 0.15 s, and a round is crowded if others took over 15% of this process's cores and more than was
left idle. A series that loses most of its rounds is taken again, up to three times, and fewer than nine rounds give no
time. If an arm's upper quartile is over twice its lower one, its times are used only if more series agree. Steady
slowing that takes no core of this machine, such as another process on the same GPU, cannot be seen.
"""

import functools
import math
import os
import resource
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import psutil

ROUNDS = 25
"""The length of a series. Where rounds are slow, it has as few as `FEWEST_ROUNDS`."""
FEWEST_ROUNDS = 9
WARM_UP_ROUNDS = 3
SECONDS_PER_ARM = 2.0
"""Rounds beyond the fewest are taken only while an arm's timings add up to less than this, on average."""
_MOST_RETAKES = 3
"""How many series are taken again because most of their rounds could not be used."""
_WINDOW_SECONDS = 0.15
"""The load is judged over at least this long, because the system counts idle time in hundredths of a second."""
_OTHERS_SHARE = 0.15
"""The share of the cores that other processes may always take. It covers daemons and the rounding of idle time."""
_ON_THREAD = 0.85
"""The share of the process's CPU time that the calling thread must have taken, for work to count as its own."""
_USAGE = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class Reading(NamedTuple):
    """The clocks at one moment, in seconds, and the number of times that the calling thread has blocked."""

    wall: float
    thread: float
    process: float
    blocked: int


class Clock:
    """This machine's clocks. Tests replace `CLOCK`, so that none of them depends on real time."""

    def read(self) -> Reading:
        thread = time.thread_time() if self._counts_finely else 0.0
        return Reading(time.perf_counter(), thread, time.process_time(), resource.getrusage(_USAGE).ru_nvcsw)

    def cores(self) -> np.ndarray:
        """Return a row for each core that this process may use, with its idle seconds and all its counted seconds."""
        every = psutil.cpu_times(percpu=True)
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(every))
        # A container may list only its own cores, under other numbers.
        ours = [every[core] for core in allowed] if max(allowed) < len(every) else every
        return np.array([(core.idle + getattr(core, "iowait", 0), sum(core)) for core in ours])

    @functools.cached_property
    def _counts_finely(self) -> bool:
        """Whether CPU time is exact. Some sandboxes count it in ticks that are as long as a round."""
        return len({time.thread_time() for _ in range(100)}) > 10


CLOCK = Clock()


class Load:
    """Tells whether other processes have crowded this one's cores since it was made."""

    def __init__(self, is_cpu: bool) -> None:
        self._is_cpu, self._cores, self._start = is_cpu, CLOCK.cores(), CLOCK.read()

    @property
    def seconds(self) -> float:
        return CLOCK.read().wall - self._start.wall

    def is_crowded(self) -> bool:
        """A CPU's threads spread over all cores, while an accelerator needs only one core to launch its work."""
        now, cores = CLOCK.read(), CLOCK.cores()
        seconds, (idle, counted) = now.wall - self._start.wall, cores.sum(0) - self._cores.sum(0)
        capacity = seconds * len(cores)
        if counted < capacity / 2:  # This system does not report its load.
            return False
        others = capacity - idle - (now.process - self._start.process)
        return bool(others > _OTHERS_SHARE * capacity and idle < (others if self._is_cpu else seconds / 2))


class Timing(NamedTuple):
    """The seconds per unit of some work, and whether they are CPU time, which holds on a crowded machine too."""

    seconds: float
    is_cpu_time: bool


class Stopwatch:
    """Times one kind of work again and again, in amounts that each take about `seconds`.

    A short timing mostly measures the cost of a call. A stall can only make work look slower, so the amount follows
    the fastest timing so far.
    """

    def __init__(self, seconds: float, is_cpu: bool) -> None:
        self._seconds, self._is_cpu, self._fastest = seconds, is_cpu, math.inf
        self.amount = 1

    def time(self, work: Callable[[], object], units: int) -> Timing:
        """Time a function that does this many units of the work, and waits for their results."""
        start = CLOCK.read()
        work()
        wall, thread, process, blocked = np.subtract(CLOCK.read(), start)
        # Work that blocks in every unit, as a callback that reads a file does, takes longer than its CPU time.
        is_cpu_time = bool(self._is_cpu and thread > _ON_THREAD * process > 0 and blocked < units / 2)
        seconds = float(min(wall, process) if is_cpu_time else wall) / units
        self._fastest = min(self._fastest, seconds)
        return Timing(seconds, is_cpu_time)

    def resize(self) -> float:
        """Fit the amount to the fastest timing, and return the factor by which it was too small."""
        before, wanted = self.amount, self._seconds / self._fastest
        self.amount = max(1, round(wanted))
        return wanted / before


class Arm(NamedTuple):
    """What is timed of one arm. `turn` uses each of the stopwatches once, and returns their timings."""

    turn: Callable[[], Sequence[Timing]]
    stopwatches: Sequence[Stopwatch]


def rounds(arms: Sequence[Arm], is_cpu: bool, goes_on: Callable[[np.ndarray], bool], most_series: int) -> np.ndarray:
    """Time the arms in turns, and return the usable seconds, of shape (rounds, arms, stopwatches).

    On a busy machine there may be fewer than `FEWEST_ROUNDS` of them, or none.

    Args:
        arms: The arms, which all have the same number of stopwatches.
        is_cpu: Whether they compute on a CPU.
        goes_on: Is given the usable seconds after each series, and says whether to take another.
        most_series: The most series to take, apart from those that are taken again.
    """
    for arm in arms:
        for _ in range(WARM_UP_ROUNDS):
            arm.turn()
            for stopwatch in arm.stopwatches:
                stopwatch.resize()
    kept = np.empty((0, len(arms), len(arms[0].stopwatches)))
    series = retakes = taken = 0
    while series < most_series and retakes <= _MOST_RETAKES:
        deadline, taken_before, kept_before = CLOCK.read().wall + SECONDS_PER_ARM * len(arms), taken, len(kept)
        while taken - taken_before < (FEWEST_ROUNDS if CLOCK.read().wall > deadline else ROUNDS):
            usable, taken = _window(arms, is_cpu, taken)
            shortfall = max(stopwatch.resize() for arm in arms for stopwatch in arm.stopwatches)
            # If a stall lasted through the warm-up, all rounds so far were too short.
            kept = kept[:0] if shortfall > 2 else np.concatenate([kept, usable])
        is_spoilt = 2 * (len(kept) - kept_before) < taken - taken_before
        series, retakes = series + (not is_spoilt), retakes + is_spoilt
        if len(kept) >= FEWEST_ROUNDS and not goes_on(kept):
            break
    return kept


def _window(arms: Sequence[Arm], is_cpu: bool, taken: int) -> tuple[np.ndarray, int]:
    """Take rounds until the load can be judged. Returns the usable ones, and the new count of all that were taken."""
    load, found = Load(is_cpu), list[list[Sequence[Timing]]]()
    while not found or load.seconds < _WINDOW_SECONDS:
        turns = {index: arms[index].turn() for index in np.roll(range(len(arms)), taken + len(found))}
        found.append([turns[index] for index in range(len(arms))])
    seconds, is_cpu_time = np.moveaxis(np.array(found), -1, 0)
    return seconds[is_cpu_time.all((1, 2))] if load.is_crowded() else seconds, taken + len(found)
