"""One run's training step, as pure functions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from actbench.models import Hyperparameters, Network, Weights
from actbench.records import SPIKE_FACTOR
from actbench.training.optimizers import optimizer
from actbench.training.workload import Workload

_MEMORY = 0.95
"""Of the running mean that a spike is measured against."""


class TrainingStatistics(NamedTuple):
    """What a run notices about its own stability. It covers the steps before the first that was not finite."""

    good_steps: jax.Array
    max_grad_norm: jax.Array
    spikes: jax.Array
    first_loss: jax.Array
    running_loss: jax.Array
    loss_sum: jax.Array
    """Since the last evaluation."""


class State(NamedTuple):
    weights: Weights
    optimizer: optax.OptState
    learning_rate: jax.Array
    augment_key: jax.Array
    statistics: TrainingStatistics


def init_state(
    workload: Workload, network: Network, seed: jax.Array, rate: jax.Array, hyperparameters: Hyperparameters
) -> State:
    model_key, augment_key = jax.random.split(jax.random.key(seed))
    weights = network.init(model_key, hyperparameters)
    whole, real = jnp.int32(0), jnp.float32(0)
    return State(
        weights,
        optimizer(workload.train, rate).init(weights.params),
        rate,
        jax.random.key_data(augment_key),
        TrainingStatistics(whole, real, whole, real, real, real),
    )


def in_parts(network: Network, state: State) -> State:
    """The state as `train_step` takes it: the parameters and the optimiser's moments, each as a list of parts."""
    params, moments = jax.tree.map(
        lambda array: list(jnp.split(array, network.part_starts[1:])) if array.ndim else array,
        (state.weights.params, state.optimizer),
    )
    return state._replace(weights=state.weights._replace(params=params), optimizer=moments)


def joined(state: State) -> State:
    """The inverse of `in_parts`."""
    params, moments = jax.tree.map(
        lambda parts: jnp.concatenate(parts) if isinstance(parts, list) else parts,
        (state.weights.params, state.optimizer),
        is_leaf=lambda node: isinstance(node, list),
    )
    return state._replace(weights=state.weights._replace(params=params), optimizer=moments)


def train_step(
    workload: Workload, network: Network, state: State, step: jax.Array, x: jax.Array, y: jax.Array
) -> State:
    """Update on one batch. An update that is not finite is applied like any other: skipping it would hide it."""
    train, data = workload.train, workload.data
    key = jax.random.fold_in(jax.random.wrap_key_data(state.augment_key), step) if train.augment else None
    inputs = data.inputs(x, train.augment, key)

    def loss_of(params: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        outputs, rest = network.apply(Weights(params, state.weights.state), inputs, train=True)
        return data.task.loss(outputs, y), rest

    params = state.weights.params
    with workload.precision():
        (loss, rest), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
    limit = network.size if train.decay_all else network.decayed_size
    decayed = [
        jnp.where(jnp.arange(len(part)) < limit - start, part, 0)
        for start, part in zip(network.part_starts, params, strict=True)
    ]
    updates, moments = optimizer(train, state.learning_rate).update(grads, state.optimizer, decayed)
    # Clipping shares this norm. Adam would share only its squares, which XLA would then write out and read back.
    grad_norm = optax.tree.norm(grads if train.clip else jax.lax.optimization_barrier(grads))
    return state._replace(
        weights=Weights(optax.apply_updates(params, updates), rest),
        optimizer=moments,
        statistics=_watch(state.statistics, step, loss, grad_norm),
    )


def _watch(
    statistics: TrainingStatistics, step: jax.Array, loss: jax.Array, grad_norm: jax.Array
) -> TrainingStatistics:
    first = jnp.where(step == 0, loss, statistics.first_loss)
    running = jnp.where(step == 0, loss, statistics.running_loss)
    updated = TrainingStatistics(
        good_steps=statistics.good_steps + 1,
        max_grad_norm=jnp.maximum(statistics.max_grad_norm, grad_norm),
        spikes=statistics.spikes + (loss > jnp.maximum(SPIKE_FACTOR * running, first / 10)),
        first_loss=first,
        running_loss=_MEMORY * running + (1 - _MEMORY) * loss,
        loss_sum=statistics.loss_sum + loss,
    )
    healthy = (statistics.good_steps == step) & jnp.isfinite(loss + grad_norm)
    return jax.tree.map(lambda new, old: jnp.where(healthy, new, old), updated, statistics)
