"""A study's compiled programs, which training, profiling, probing and testing all share."""

import math
import threading
from collections.abc import Sequence

from actbench.records import Manifest
from actbench.training import packing
from actbench.training.probes import Prober
from actbench.training.program import Program
from actbench.training.workload import Workload


class Programs:
    """Makes each workload's `Program` once, with the layout that the study's settings give it."""

    def __init__(self, manifest: Manifest) -> None:
        self._settings = settings = manifest.settings
        # Packing follows from the config and not from what is left to do, so a continued study repeats it.
        self._runs_per_arm = settings.runs_per_arm
        self._runs = self._runs_per_arm * len(manifest.arms)
        self._programs: dict[tuple[Workload, packing.Layout], Program] = {}
        self._probers: dict[Program, Prober] = {}
        self._most_lanes: dict[Workload, int] = {}
        self._lock = threading.Lock()

    def layout(self, workload: Workload) -> packing.Layout:
        if workload in self._most_lanes:
            return packing.stack_of(self._most_lanes[workload], workload.target)
        return packing.layout(workload, self._runs_per_arm, self._settings.execution)

    def of(self, workload: Workload, layout: packing.Layout | None = None) -> Program:
        """Return the program that the workload trains with, or its program for another layout."""
        key, execution = (workload, layout or self.layout(workload)), self._settings.execution
        with self._lock:
            if key not in self._programs:
                single_threaded = self.is_single_threaded(workload)
                self._programs[key] = Program(workload, *key[1], execution, single_threaded)
            return self._programs[key]

    def is_single_threaded(self, workload: Workload) -> bool:
        return packing.is_single_threaded(workload, self._runs, self._settings.execution)

    def alike(self, workloads: Sequence[Workload]) -> list[Program]:
        """Return programs whose costs can be compared, because all take the layout with the fewest lanes."""
        layout = min(map(self.layout, workloads), key=lambda layout: layout[0] or 0)
        return [self.of(workload, layout) for workload in workloads]

    def prober(self, program: Program) -> Prober | None:
        with self._lock:
            if self._settings.probes.enabled and program not in self._probers:
                self._probers[program] = Prober(program)
            return self._probers.get(program)

    def is_too_large(self, program: Program) -> bool:
        """Whether a stack of this size has run out of memory before."""
        return program.lanes > self._most_lanes.get(program.workload, program.lanes)

    def halve(self, program: Program) -> int:
        """Note that this stack ran out of memory, and return the size of the workload's stacks from now on."""
        self._most_lanes[program.workload] = half = math.ceil(program.lanes / 2)
        return half
