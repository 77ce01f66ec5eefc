"""What is to be trained: a workload, which compiles once, and its jobs, which are arguments of that program."""

import contextlib
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from actbench.config import TrainSettings
from actbench.data import TrainingData
from actbench.models import Counts, Hyperparameters, ModelConfig, Network
from actbench.models.layers import MOST_COORDINATES
from actbench.plugins import BoundPlugin, Source
from actbench.records.spec import Treatment
from actbench.target import Target
from actbench.tasks.heads import Objective
from actbench.tasks.scoring import Scorer

REVISION = 1
"""Part of every run ID. Raise it when a change to training changes its results by more than rounding."""

_MOST_ROWS = 2**16


@dataclass(frozen=True, eq=False)
class Workload:
    """All that a compiled program depends on. Workloads compare by identity.

    Attributes:
        model_config: The model and its activation.
        counts: The model's parameters, and the FLOPs and working memory of one step.
        data: The training and validation examples. It has no test split.
        train: The training settings, whose length is in `steps` even where the config gives `epochs`.
        objective: The loss that training minimises.
        scorer: The metrics that evaluation computes.
        target: The devices that the program is built for. They are part of no run ID.
        own_optimizer: The plugin that `train.optimizer` names, if it names one.
    """

    model_config: ModelConfig
    counts: Counts
    data: TrainingData
    train: TrainSettings
    objective: Objective
    scorer: Scorer
    target: Target
    own_optimizer: BoundPlugin | None = None

    @functools.cached_property
    def treatments(self) -> tuple[Treatment, ...]:
        """The ways in which training adapts to this model and data."""
        network, train = Network(self.model_config), self.train
        decays = train.weight_decay and not (train.decay_all or self.own_optimizer)
        is_muon = train.optimizer == "muon" and not self.own_optimizer
        applies: dict[Treatment, object] = {
            "batch statistics": any(leaf.is_statistic for leaf in network.leaves),
            "coordinates": train.dtype == "bfloat16" and self._has_coordinates(),
            "decay by role": decays and self.model_config.model.family.source and network.vectors,
            "separate projections": is_muon and self.model_config.fused,
            "routed matrices": is_muon and any(role.is_routed for role in network.roles.values()),
        }
        return tuple(treatment for treatment, does in applies.items() if does)

    def _has_coordinates(self) -> bool:
        """Whether the inputs are a picture's coordinates, or a few columns in which bfloat16 merges some examples."""
        x = self.data.train.x[:_MOST_ROWS]
        if x.ndim != 2 or x.shape[1] > MOST_COORDINATES:
            return False
        rounded = x.astype(jnp.bfloat16).astype(np.float32)
        return self.data.task.name == "field" or len(np.unique(rounded, axis=0)) < len(np.unique(x, axis=0))

    @property
    def sources(self) -> list[Source]:
        """The definitions of the user's own code among the workload's parts."""
        plugins = [self.own_optimizer, self.objective.plugin, *self.scorer.plugins.values()]
        functions = self.model_config.assignment.reduced.parts.values()
        found = [self.model_config.model.family.source, *(each.definition.source for each in functions)]
        return [source for source in found if source] + [bound.plugin.source for bound in plugins if bound]

    def precision(self) -> contextlib.AbstractContextManager[None]:
        """Return the context to trace in. By default, accelerators multiply float32 matrices at a lower precision."""
        is_highest = self.train.precision == "highest"
        return jax.default_matmul_precision("highest") if is_highest else contextlib.nullcontext()


@dataclass(frozen=True)
class Job:
    """One run of a workload: the values that are arguments of its program."""

    id: str
    seed: int
    learning_rate: float
    hyperparameters: Hyperparameters
    reported: bool = True
    """A reported run keeps its weights and is probed. A tuning run keeps only its scores."""
    signature: str | None = None
    """The signature of the run's trial, which is copied into its record."""
    recipe: dict[str, float] | None = None
    """The `train` settings that the run's trial tunes, where they are arguments of the program."""
