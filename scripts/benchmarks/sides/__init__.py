"""The sides of the speed benchmarks. Each is a function from a folder with a workload to a `Sweep`."""

from collections.abc import Callable

Sweep = Callable[[], tuple[float, ...]]
"""Trains every run of the workload. It returns the seconds that took, the mean final training loss, and any figures
of its benchmark's own."""
