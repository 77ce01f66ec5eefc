"""Mathematical checks of an activation's code. They use only the function, so they serve plugins too."""

from actbench.lab.checks.suite import check, vet

__all__ = ["check", "vet"]
