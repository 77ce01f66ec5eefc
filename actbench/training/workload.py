"""What is to be trained: a workload, which compiles once, and its jobs, which are arguments."""

import contextlib
from dataclasses import dataclass

import jax

from actbench.config import TrainSettings
from actbench.data import TrainingData
from actbench.models import Blueprint, Counts, Numbers

REVISION = 1
"""Part of every run ID. Raise it when a change to training changes its numbers."""


@dataclass(frozen=True, eq=False)
class Workload:
    blueprint: Blueprint
    counts: Counts
    data: TrainingData
    train: TrainSettings

    def precision(self) -> contextlib.AbstractContextManager[None]:
        """Trace under this. Accelerators multiply float32 matrices at a lower precision unless they are told."""
        is_highest = self.train.precision == "highest"
        return jax.default_matmul_precision("highest") if is_highest else contextlib.nullcontext()


@dataclass(frozen=True)
class Job:
    """One run."""

    id: str
    seed: int
    learning_rate: float
    numbers: Numbers
    reported: bool = True
    """A reported run keeps its weights and is probed."""
