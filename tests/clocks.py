"""Clocks that stand in for the machine's, so that no test depends on real time or on what else is running."""

import numpy as np

from actbench.training.timing import Clock, Reading


class Ticking(Clock):
    """Every reading is 50 ms after the last, so all work takes equally long. The system reports no load."""

    now = 0.0

    def read(self):
        self.now += 0.05
        return Reading(self.now, 0, 0, 0)

    def cores(self):
        return np.zeros((2, 2))


class Simulated(Clock):
    """A machine of two cores, on which time passes only through `work`.

    Args:
        wait: Is given the time and the seconds of some work, and returns how long that waits for other processes.
        on_thread: Whether work stays on the calling thread.
        reports_load: Whether the system shows other processes. It shows none on an accelerator or on a VM's host.
    """

    def __init__(self, wait=lambda now, seconds: 0, on_thread=False, reports_load=True):
        self.wait, self.on_thread, self.reports_load = wait, on_thread, reports_load
        self.now = self.busy = self.idle = 0.0
        self.blocked = 0

    def work(self, seconds):
        waited = self.wait(self.now, seconds)
        self.idle += 0 if waited else seconds
        self.now, self.busy = self.now + seconds + waited, self.busy + seconds

    def read(self):
        return Reading(self.now, self.busy * self.on_thread, self.busy, self.blocked)

    def cores(self):
        return np.array([(0, self.now), (self.idle, self.now)]) * self.reports_load
