"""Optimisers and schedules, at a learning rate that may be traced."""

import jax
import optax

from actbench.config import TrainSettings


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
    direction = (
        optax.trace(train.momentum) if train.optimizer == "sgd" else optax.scale_by_adam(train.beta1, train.beta2)
    )
    middle = [direction, *decay] if train.optimizer == "adamw" else [*decay, direction]
    fraction = schedule(train)
    return optax.chain(*clip, *middle, optax.scale_by_learning_rate(lambda step: learning_rate * fraction(step)))
