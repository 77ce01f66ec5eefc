"""This package examines an activation without training: its code, its shape, and how a signal passes through it."""

from actbench.lab.checks import check, vet
from actbench.lab.inspection import inspect
from actbench.lab.theory import critical_point

__all__ = ["check", "critical_point", "inspect", "vet"]
