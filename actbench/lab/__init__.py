"""Examining an activation without training: checks of its code, its anatomy, and the theory of signal propagation."""

from actbench.lab.checks import check, vet
from actbench.lab.inspection import inspect
from actbench.lab.theory import critical_point

__all__ = ["check", "critical_point", "inspect", "vet"]
