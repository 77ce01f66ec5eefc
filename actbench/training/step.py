"""One run's training step, as pure functions of a tree of state."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from actbench.models import Hyperparameters, Network, Tree, Weights
from actbench.records import SPIKE_FACTOR
from actbench.training.batch_loss import batch_loss, value, value_and_grad
from actbench.training.optimizers import Optimizer, Recipe
from actbench.training.workload import Workload

_LOSS_AVERAGE_DECAY = 0.95
"""Decay of the loss's moving average, against which spikes are detected."""


class TrainingStatistics(NamedTuple):
    """Signs of a run's stability. They cover the steps before the first whose loss or gradient was not finite."""

    good_steps: jax.Array
    max_grad_norm: jax.Array
    spikes: jax.Array
    first_loss: jax.Array
    running_loss: jax.Array
    loss_sum: jax.Array
    """The sum of the batch losses since the last evaluation."""


class TrainState(NamedTuple):
    params: Tree
    model_state: Tree
    opt_state: optax.OptState
    learning_rate: jax.Array
    augment_key: jax.Array
    statistics: TrainingStatistics
    recipe: Recipe = None

    @property
    def weights(self) -> Weights:
        return Weights(self.params, self.model_state)


@dataclass(frozen=True, eq=False)
class Learner:
    """The functions that a step is made of."""

    workload: Workload
    loss: Callable[[Any, Tree, jax.Array, jax.Array, Recipe], tuple[jax.Array, Tree]]
    """Takes the parameters, the model's state, a batch and the recipe. Returns the mean loss and the next state."""
    optimizer: Optimizer

    @classmethod
    def of(cls, workload: Workload, network: Network) -> "Learner":
        optimizer = Optimizer.of(network, workload.train, workload.own_optimizer, "decay by role" in workload.mends)
        return cls(workload, functools.partial(batch_loss, workload, network), optimizer)


def init_state(
    network: Network,
    optimizer: Optimizer,
    seed: jax.Array,
    rate: jax.Array,
    hyperparameters: Hyperparameters,
    recipe: Recipe = None,
    pretrained: Mapping[str, jax.Array] | None = None,
) -> TrainState:
    model_key, augment_key = jax.random.split(jax.random.key(seed))
    params, model_state = network.init(model_key, hyperparameters, pretrained)
    whole, real = jnp.int32(0), jnp.float32(0)
    statistics = TrainingStatistics(whole, real, whole, real, real, real)
    opt_state = optimizer.at(rate, recipe).init(params)
    return TrainState(params, model_state, opt_state, rate, jax.random.key_data(augment_key), statistics, recipe)


def train_step(learner: Learner, state: TrainState, step: jax.Array, x: jax.Array, y: jax.Array) -> TrainState:
    """Update on one batch. An update that is not finite is applied like any other: skipping it would hide it."""
    workload, augment = learner.workload, learner.workload.train.augment
    key = jax.random.fold_in(jax.random.wrap_key_data(state.augment_key), step) if augment else None
    inputs = workload.data.inputs(x, augment, key)

    def loss_of(params: Tree, model_state: Tree, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Tree]:
        return learner.loss(params, model_state, x, y, state.recipe)

    def value_fn(params: Tree) -> jax.Array:
        return value(loss_of, workload.train.accumulate, params, state.model_state, inputs, y)

    with workload.precision():
        (loss, model_state), grads = value_and_grad(loss_of, workload.train.accumulate, *state.weights, inputs, y)
        # Optax's line searches and step-size rules read these extra arguments, and other optimisers ignore them.
        extra = {"value": loss, "grad": grads, "value_fn": value_fn}
        optimizer = learner.optimizer.at(state.learning_rate, state.recipe)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params, **extra)
    return state._replace(
        params=optax.apply_updates(state.params, updates),
        model_state=model_state,
        opt_state=opt_state,
        statistics=_updated(state.statistics, step, loss, optax.tree.norm(grads)),
    )


def _updated(old: TrainingStatistics, step: jax.Array, loss: jax.Array, grad_norm: jax.Array) -> TrainingStatistics:
    first = jnp.where(step == 0, loss, old.first_loss)
    running = jnp.where(step == 0, loss, old.running_loss)
    new = TrainingStatistics(
        good_steps=old.good_steps + 1,
        max_grad_norm=jnp.maximum(old.max_grad_norm, grad_norm),
        # A user's loss may be negative.
        spikes=old.spikes + (loss > jnp.maximum(SPIKE_FACTOR * jnp.abs(running), jnp.abs(first) / 10)),
        first_loss=first,
        running_loss=_LOSS_AVERAGE_DECAY * running + (1 - _LOSS_AVERAGE_DECAY) * loss,
        loss_sum=old.loss_sum + loss,
    )
    healthy = (old.good_steps == step) & jnp.isfinite(loss + grad_norm)
    return jax.tree.map(functools.partial(jnp.where, healthy), new, old)
