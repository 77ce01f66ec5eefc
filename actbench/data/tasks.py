"""Tasks: what a model's outputs mean, and how they are scored."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np


class Task(ABC):
    """Holds the output head, so that swapping the activation never reaches it."""

    name: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]
    """Keys of `actbench.metrics.METRICS`, the main one first."""

    @property
    @abstractmethod
    def out_dim(self) -> int:
        """The size of the last axis of a model's output."""

    @abstractmethod
    def scores(self, outputs: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        """The columns that the metrics need, `loss` among them, with one entry per example. Outputs are float32."""

    @abstractmethod
    def constant_outputs(self, y: np.ndarray) -> np.ndarray:
        """The outputs of the best constant predictor of the training targets, shaped as a model's would be for `y`."""

    def loss(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        """The scalar that training minimises."""
        return self.scores(outputs, y)["loss"].mean()


@dataclass(frozen=True)
class Classification(Task):
    """Softmax, fused with cross-entropy."""

    name = "classification"
    metrics = ("accuracy", "loss")

    frequencies: tuple[float, ...]
    """Each class's share of the training rows."""

    @property
    def out_dim(self) -> int:
        return len(self.frequencies)

    def scores(self, outputs: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        is_target = y[..., None] == jnp.arange(self.out_dim)
        loss = -jnp.where(is_target, jax.nn.log_softmax(outputs), 0).sum(axis=-1)
        return {"loss": loss, "correct": outputs.argmax(axis=-1) == y}

    def constant_outputs(self, y: np.ndarray) -> np.ndarray:
        return np.broadcast_to(np.log(self.frequencies).astype(np.float32), (*y.shape, self.out_dim))
