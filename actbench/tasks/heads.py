"""Tasks, which say what a model's outputs mean and how they are scored, and the objective that training minimises.

A data set's fingerprint hashes the `repr` of its task, so the tasks' names and fields are part of every run ID.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from actbench.config import TrainSettings
from actbench.errors import InputError
from actbench.plugins import BoundPlugin, FunctionRegistry

UNSCORED = -1
"""The target at a position of a text window that is only padding, and counts in no metric."""
Head = Literal["identity", "softplus", "tanh"]
Array = TypeVar("Array", np.ndarray, jax.Array)


class Task(ABC):
    """Interprets a model's raw outputs. The output head is here, so that swapping the activation never reaches it."""

    name: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]
    """The keys of `actbench.tasks.metrics.METRICS` that the task always reports, with the main one first."""
    optional_metrics: ClassVar[tuple[str, ...]] = ()
    """The further built-in metrics that `data.metrics` may add."""

    @property
    @abstractmethod
    def out_dim(self) -> int:
        """The size of the last axis of a model's output."""

    @abstractmethod
    def scores(self, outputs: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        """Return the columns that the metrics need, `loss` among them, each of shape (examples,).

        Args:
            outputs: A model's float32 outputs, of shape (examples, out_dim), or (examples, length, out_dim) for text.
            y: The targets of those examples.
        """

    @abstractmethod
    def constant_outputs(self, y: np.ndarray) -> np.ndarray:
        """Return the outputs of the best constant predictor of the training targets, shaped as a model's for `y`."""

    def losses(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        """Return the task's own loss for each example."""
        return self.scores(outputs, y)["loss"]

    def loss(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        """Return the task's own mean loss over a batch."""
        return self.losses(outputs, y).mean()

    def in_own_units(self, outputs: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return outputs and targets in the units that a user reads, which differ only in a regression."""
        return outputs, y

    def labels(self, y: Array) -> Array:
        """Return the class index of each target, in a task that has classes."""
        return y


@dataclass(frozen=True)
class Classification(Task):
    """Classification with one logit for each class. The softmax is fused with the cross-entropy."""

    name: ClassVar[str] = "classification"
    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "loss")
    optional_metrics: ClassVar[tuple[str, ...]] = ("macro_f1",)

    frequencies: tuple[float, ...]
    """Each class's share of the training rows."""

    @property
    def out_dim(self) -> int:
        return len(self.frequencies)

    def scores(self, outputs: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        is_target = y[..., None] == jnp.arange(self.out_dim)
        loss = -jnp.where(is_target, jax.nn.log_softmax(outputs), 0).sum(axis=-1)
        return {"loss": loss, "correct": self._is_predicted(outputs, y) & jnp.isfinite(loss)}

    def _is_predicted(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        return self.predicted(outputs) == y

    def predicted(self, outputs: jax.Array) -> jax.Array:
        """Return the index of the likeliest class."""
        return outputs.argmax(axis=-1)

    def uniform_losses(self, outputs: jax.Array) -> jax.Array:
        """Return each example's cross-entropy against equal odds for all classes, which label smoothing mixes in."""
        return -jax.nn.log_softmax(outputs).reshape(len(outputs), -1).mean(axis=-1)

    def constant_outputs(self, y: np.ndarray) -> np.ndarray:
        return np.broadcast_to(np.log(self.frequencies).astype(np.float32), (*y.shape, self.out_dim))


@dataclass(frozen=True)
class SoftClassification(Classification):
    """Classification whose targets are rows of probabilities. Accuracy is judged by each row's likeliest class."""

    def scores(self, outputs: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        loss = -(y * jnp.where(y > 0, jax.nn.log_softmax(outputs), 0)).sum(axis=-1)
        return {"loss": loss, "correct": (self.predicted(outputs) == self.labels(y)) & jnp.isfinite(loss)}

    def labels(self, y: Array) -> Array:
        return y.argmax(axis=-1)

    def constant_outputs(self, y: np.ndarray) -> np.ndarray:
        return super().constant_outputs(y[..., 0])


@dataclass(frozen=True)
class Language(Classification):
    """Predicting the next character at each position of a window. An example is a window, weighted by its `count`."""

    name = "language"
    metrics: ClassVar[tuple[str, ...]] = ("loss", "perplexity", "accuracy")
    optional_metrics: ClassVar[tuple[str, ...]] = ("bits_per_byte",)

    def scores(self, outputs: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        return self._by_window(super().scores(outputs, y), y)

    def _is_predicted(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        """Whether `y` is the first largest logit. On a CPU, `argmax` over a vocabulary takes longer than the loss."""
        ahead, top = jnp.arange(self.out_dim) - y[..., None], outputs.max(axis=-1)
        before, own = (jnp.where(mask, outputs, -jnp.inf).max(axis=-1) for mask in (ahead < 0, ahead == 0))
        return (before < top) & (own == top)

    def constant_scores(self, logits: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        """Return the `scores` of predicting the same logits everywhere, without making a copy for each position."""
        return self._by_window({"loss": -jax.nn.log_softmax(logits)[y], "correct": y == logits.argmax()}, y)

    def _by_window(self, by_position: dict[str, jax.Array], y: jax.Array) -> dict[str, jax.Array]:
        scored = y != UNSCORED
        count = scored.sum(axis=-1)
        totals = {name: jnp.where(scored, each, 0).sum(axis=-1) for name, each in by_position.items()}
        return {name: total / jnp.maximum(count, 1) for name, total in totals.items()} | {"count": count}

    def loss(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        scores = self.scores(outputs, y)
        return (scores["loss"] * scores["count"]).sum() / scores["count"].sum()


@dataclass(frozen=True)
class Tokens(Language):
    """Predicting the next token, where the text that the tokens stand for is not known."""

    optional_metrics = ()


@dataclass(frozen=True)
class TextTokens(Tokens):
    """Predicting the next token of a known text, so that scores can be compared between tokenizers."""

    metrics = ("loss", "bits_per_byte", "perplexity", "accuracy")


@dataclass(frozen=True)
class Binary(Task):
    """Classification with two classes and one logit. The sigmoid is fused with the cross-entropy."""

    name = "binary"
    metrics = ("accuracy", "auc", "loss")
    optional_metrics = ("macro_f1",)

    positive_share: float

    @property
    def out_dim(self) -> int:
        return 1

    def scores(self, outputs: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        logit, positive = outputs.reshape(y.shape), y > 0
        loss = jax.nn.softplus(jnp.where(positive, -logit, logit))
        correct = ((logit > 0) == positive) & jnp.isfinite(logit)
        return {"loss": loss, "correct": correct, "logit": logit, "label": positive}

    def predicted(self, outputs: jax.Array) -> jax.Array:
        return (outputs[..., 0] > 0).astype(jnp.int32)

    def uniform_losses(self, outputs: jax.Array) -> jax.Array:
        return (jax.nn.softplus(outputs) + jax.nn.softplus(-outputs))[..., 0] / 2

    def constant_outputs(self, y: np.ndarray) -> np.ndarray:
        return np.full((*y.shape, 1), np.log(self.positive_share / (1 - self.positive_share)), np.float32)


@dataclass(frozen=True)
class Regression(Task):
    """Mean squared error on targets that are stored as (target - offset) / unit, with shape (examples, out_dim).

    The loss is on that scale, so one learning rate suits any unit. `squared_error` is in the target's own units.
    """

    name: ClassVar[str] = "regression"
    metrics: ClassVar[tuple[str, ...]] = ("rmse", "loss")

    head: Head
    unit: tuple[float, ...]
    # Fingerprints hash the repr. These two follow from the stored targets, or change no built-in metric.
    offset: tuple[float, ...] = field(repr=False)
    stored_mean: tuple[float, ...] = field(repr=False)

    @property
    def out_dim(self) -> int:
        return len(self.unit)

    def scores(self, outputs: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        error = self._through_head(outputs).reshape(y.shape) - y
        in_units = error * np.array([self.unit], np.float32)
        return {"loss": jnp.square(error).mean(axis=-1), "squared_error": jnp.square(in_units).mean(axis=-1)}

    def in_own_units(self, outputs: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        unit, offset = np.array([self.unit], np.float32), np.array([self.offset], np.float32)
        return self._through_head(outputs) * unit + offset, y * unit + offset

    def _through_head(self, outputs: jax.Array) -> jax.Array:
        if self.head == "identity":
            return outputs
        return jax.nn.softplus(outputs) if self.head == "softplus" else jnp.tanh(outputs)

    def constant_outputs(self, y: np.ndarray) -> np.ndarray:
        best = np.array(self.stored_mean)
        if self.head == "softplus":
            best = best + np.log(-np.expm1(-best))
        elif self.head == "tanh":
            best = np.arctanh(np.clip(best, -1 + 1e-7, 1 - 1e-7))  # One channel of a picture may sit at a limit.
        return np.broadcast_to(best.astype(np.float32), y.shape)


@dataclass(frozen=True)
class Field(Regression):
    """A picture as a function of its coordinates. Pixels span 0 to 1, and are stored from -1 to 1."""

    name = "field"
    metrics = ("psnr", "rmse", "loss")


LOSSES = FunctionRegistry("loss", "model", "x", "y")

Model = Callable[[jax.Array], jax.Array]
"""A function from a batch of inputs to raw outputs."""


def loss(function: Callable[..., Any] | None = None, /) -> Any:
    """Register a `function(model, x, y, ...)` that returns one loss per example, for `train.loss`.

    `model` maps a batch to raw outputs. It may be called on other inputs than `x`, and differentiated in its inputs.
    `x`, `y` and the outputs are standardised as training sees them, unless `data.scale` is off.

        @actbench.loss
        def huber(model, x, y, delta=1.0):
            return optax.huber_loss(model(x), y, delta=delta).mean(axis=-1)
    """
    return LOSSES.register(function)


def resolve_loss(train: TrainSettings) -> BoundPlugin | None:
    """Return the plugin that `train.loss` names, or None if training minimises the task's own loss."""
    return LOSSES.bind(train.loss, {"train.label_smoothing": train.label_smoothing}) if train.loss else None


@dataclass(frozen=True)
class Objective:
    """The loss that training minimises: the task's own, that with label smoothing, or a user's."""

    task: Task
    plugin: BoundPlugin | None = None
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        if self.label_smoothing and not (self.plugin or isinstance(self.task, Classification | Binary)):
            raise InputError(f"train.label_smoothing needs classes or text, and this task is {self.task.name}")

    @property
    def is_task_loss(self) -> bool:
        """Whether the objective equals the `loss` that reports show for validation and test data."""
        return not (self.plugin or self.label_smoothing)

    def losses(self, model: Model, x: jax.Array, y: jax.Array, smoothing: Any = None) -> jax.Array:
        """Return one loss for each example. On text, an example is a window in which every position is scored.

        Args:
            model: The model in training.
            x: A batch of inputs.
            y: The targets of that batch.
            smoothing: A value, which may be traced, that replaces a `label_smoothing` other than 0.
        """
        if self.plugin:
            return self.plugin(model, x, y).astype(jnp.float32).reshape(len(x), -1).mean(axis=-1)
        outputs = model(x)
        losses = self.task.losses(outputs, y)
        if self.label_smoothing and isinstance(self.task, Classification | Binary):
            share = self.label_smoothing if smoothing is None else smoothing
            return (1 - share) * losses + share * self.task.uniform_losses(outputs)
        return losses
