"""One run's training step, as pure functions of a tree of state."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from actbench.models import Hyperparameters, Network, Tree, Weights, kernels
from actbench.records import SPIKE_FACTOR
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
) -> TrainState:
    model_key, augment_key = jax.random.split(jax.random.key(seed))
    params, model_state = network.init(model_key, hyperparameters)
    whole, real = jnp.int32(0), jnp.float32(0)
    statistics = TrainingStatistics(whole, real, whole, real, real, real)
    opt_state = optimizer.at(rate, recipe).init(params)
    return TrainState(params, model_state, opt_state, rate, jax.random.key_data(augment_key), statistics, recipe)


def train_step(learner: Learner, state: TrainState, step: jax.Array, x: jax.Array, y: jax.Array) -> TrainState:
    """Update on one batch. An update that is not finite is applied like any other: skipping it would hide it."""
    workload, augment = learner.workload, learner.workload.train.augment
    key = jax.random.fold_in(jax.random.wrap_key_data(state.augment_key), step) if augment else None
    inputs = workload.data.inputs(x, augment, key)

    def loss_of(params: Tree) -> tuple[jax.Array, Tree]:
        return learner.loss(params, state.model_state, inputs, y, state.recipe)

    with workload.precision():
        (loss, model_state), grads = jax.value_and_grad(loss_of, has_aux=True)(state.params)
        # Optax's line searches and step-size rules read these extra arguments, and other optimisers ignore them.
        extra = {"value": loss, "grad": grads, "value_fn": lambda params: loss_of(params)[0]}
        optimizer = learner.optimizer.at(state.learning_rate, state.recipe)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params, **extra)
    return state._replace(
        params=optax.apply_updates(state.params, updates),
        model_state=model_state,
        opt_state=opt_state,
        statistics=_updated(state.statistics, step, loss, optax.tree.norm(grads)),
    )


def batch_loss(
    workload: Workload,
    network: Network,
    params: Tree,
    model_state: Tree,
    x: jax.Array,
    y: jax.Array,
    recipe: Recipe = None,
) -> tuple[jax.Array, Tree]:
    """The mean loss of a batch, and the batch statistics and dropout counters after it.

    A user's loss may call the model many times, and under transformations that no state can leave. So every call
    starts from the same state, and the next state is that of one plain call on the batch.
    """
    weights = Weights(params, model_state)
    uncast, next_state = network.apply_uncast(weights, x, train=True)

    def losses(uncast: jax.Array) -> jax.Array:
        outputs = uncast.astype(jnp.float32)

        def model(inputs: jax.Array) -> jax.Array:
            return outputs if inputs is x else network.apply(weights, jnp.asarray(inputs), train=True)[0]

        return workload.objective.losses(model, x, y, (recipe or {}).get("label_smoothing"))

    with kernels.using(network.kernels):
        return (losses(uncast) if workload.objective.plugin else kernels.lean(losses, uncast)).mean(), next_state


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
