"""What is to be trained: a workload, which compiles once, and its jobs, which are arguments."""

import contextlib
from dataclasses import dataclass

import jax

from actbench.config import TrainSettings
from actbench.data import TrainingData
from actbench.models import Counts, Hyperparameters, ModelConfig

REVISION = 1
"""Part of every run ID. Raise it when a change to training changes its numbers."""


@dataclass(frozen=True, eq=False)
class Workload:
    model_config: ModelConfig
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
    hyperparameters: Hyperparameters
    reported: bool = True
    """A reported run keeps its weights and is probed."""
