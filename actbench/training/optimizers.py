"""Optimisers and schedules, at a learning rate that may be traced."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from actbench.config import TrainSettings

_EPSILON = 1e-8


def schedule(train: TrainSettings) -> optax.Schedule:
    """The fraction of the learning rate at each step. Warm-up starts above 0, so that no step is wasted."""
    first = 1 / (train.warmup + 1)
    if train.schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(first, 1.0, train.warmup, train.steps, train.final_rate_fraction)
    return optax.warmup_constant_schedule(first, 1.0, train.warmup)


def optimizer(train: TrainSettings, learning_rate: jax.Array | float) -> optax.GradientTransformation:
    """AdamW decays the weights directly. Adam and SGD add the decay to the gradient, after clipping."""
    clip = [optax.clip_by_global_norm(train.clip)] if train.clip else []
    decay = [optax.add_decayed_weights(train.weight_decay)] if train.weight_decay else []
    direction = optax.trace(train.momentum) if train.optimizer == "sgd" else _adam(train.beta1, train.beta2)
    middle = [direction, *decay] if train.optimizer == "adamw" else [*decay, direction]
    fraction = schedule(train)
    return optax.chain(*clip, *middle, optax.scale_by_learning_rate(lambda step: learning_rate * fraction(step)))


def _adam(beta1: float, beta2: float) -> optax.GradientTransformation:
    """Optax's, with one division per weight instead of three. On a CPU they take longer than reading the weights."""
    adam = optax.scale_by_adam(beta1, beta2)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        moments: Any = adam.update(grads, state)[1]
        first, second = (1 / (1 - beta**moments.count) for beta in (beta1, beta2))
        steps = jax.tree.map(lambda mu, nu: first * mu / (jnp.sqrt(second * nu) + _EPSILON), moments.mu, moments.nu)
        return steps, moments

    return optax.GradientTransformation(adam.init, update)
