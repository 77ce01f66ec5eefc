"""What training minimises: the task's own loss, that loss with label smoothing, or a user's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from actbench.config import TrainSettings
from actbench.errors import InputError
from actbench.plugins import BoundPlugin, FunctionRegistry
from actbench.tasks.heads import Binary, Classification, Task

LOSSES = FunctionRegistry("loss", "model", "x", "y")

Model = Callable[[jax.Array], jax.Array]
"""Maps a batch of inputs to raw outputs."""


def loss(function: Callable[..., Any] | None = None, /) -> Any:
    """Register a function `(model, x, y, ...)` that returns one loss per example, for `train.loss`.

    `model` maps a batch to raw outputs. It may be called on other inputs than `x`, and differentiated in its inputs.
    `x`, `y` and the outputs are standardised as training sees them, unless `data.scale` is off.

        @actbench.loss
        def huber(model, x, y, delta=1.0):
            return optax.huber_loss(model(x), y, delta=delta).mean(axis=-1)
    """
    return LOSSES.register(function)


def resolve_loss(train: TrainSettings) -> BoundPlugin | None:
    """The plugin that `train.loss` names, if it names one."""
    return LOSSES.bind(train.loss, {"train.label_smoothing": train.label_smoothing}) if train.loss else None


@dataclass(frozen=True)
class Objective:
    task: Task
    plugin: BoundPlugin | None = None
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        if self.label_smoothing and not (self.plugin or isinstance(self.task, Classification | Binary)):
            raise InputError(f"train.label_smoothing needs classes or text, and this task is {self.task.name}")

    @property
    def is_task_loss(self) -> bool:
        """Whether it equals the `loss` that reports show for validation and test data."""
        return not (self.plugin or self.label_smoothing)

    def losses(self, model: Model, x: jax.Array, y: jax.Array, smoothing: Any = None) -> jax.Array:
        """One loss per example. On text, an example is a window, in which training scores every position.

        `smoothing`, which may be traced, replaces a `label_smoothing` that is not 0.
        """
        if self.plugin:
            return self.plugin(model, x, y).astype(jnp.float32).reshape(len(x), -1).mean(axis=-1)
        outputs = model(x)
        losses = self.task.losses(outputs, y)
        if self.label_smoothing and isinstance(self.task, Classification | Binary):
            share = self.label_smoothing if smoothing is None else smoothing
            return (1 - share) * losses + share * self.task.uniform_losses(outputs)
        return losses
