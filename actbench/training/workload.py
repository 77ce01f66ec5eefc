"""What is to be trained: a workload, which compiles once, and its jobs, which are arguments of that program."""

import contextlib
from dataclasses import dataclass
from typing import Literal

import jax

from actbench.config import TrainSettings
from actbench.data import TrainingData
from actbench.models import Counts, Hyperparameters, ModelConfig
from actbench.plugins import BoundPlugin, Source
from actbench.target import Target
from actbench.tasks.heads import Objective
from actbench.tasks.scoring import Scorer

REVISION = 1
"""Part of every run ID. Raise it when a change to training changes its results by more than rounding."""

Mend = Literal["batch statistics", "coordinates", "decay by role"]
"""A correction of results that format 1's release got wrong. `study.mends` says where each applies."""


@dataclass(frozen=True, eq=False)
class Workload:
    model_config: ModelConfig
    counts: Counts
    data: TrainingData
    train: TrainSettings
    """Its length is in `steps`, even where the config gives `epochs`."""
    objective: Objective
    scorer: Scorer
    target: Target
    own_optimizer: BoundPlugin | None = None
    """The plugin that `train.optimizer` names, if it names one."""
    mends: tuple[Mend, ...] = ()
    """Those that are in force. An older folder's unchanged study is finished without them."""

    @property
    def sources(self) -> list[Source]:
        """Where the user's own code among its parts is defined."""
        plugins = [self.own_optimizer, self.objective.plugin, *self.scorer.plugins.values()]
        found = [self.model_config.model.family.source, self.model_config.activation.definition.source]
        return [source for source in found if source] + [bound.plugin.source for bound in plugins if bound]

    def precision(self) -> contextlib.AbstractContextManager[None]:
        """A context to trace in. Unless they are told, accelerators multiply float32 matrices at a lower precision."""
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
    """A reported run keeps its weights and is probed. A tuning run keeps only its scores."""
    signature: str | None = None
    """Its trial's, for the record."""
    recipe: dict[str, float] | None = None
    """The `train` settings that its trial tunes, where they are arguments of the program."""
