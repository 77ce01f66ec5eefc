"""The sides of the speed benchmarks. Each is a function from a folder with a workload to a `Sweep`."""

from collections.abc import Callable
from typing import Any

Sweep = Callable[[], Any]
"""Trains every run of the workload, and returns figures that JSON can hold: the seconds that took and the mean final
training loss, as a pair or, in the GPU benchmark, among others by name."""
