"""The sides of the speed benchmarks. Each is a function from a folder with a workload to a `Sweep`."""

from collections.abc import Callable

Sweep = Callable[[], tuple[float, float]]
"""Trains every run of the workload. It returns the seconds that took, and the mean final training loss."""
