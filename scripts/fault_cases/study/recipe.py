"""An optimiser, a loss, a metric and a data source, which the study uses under `faults.py --plugins`."""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax

import actbench


@actbench.optimizer
def lamb(learning_rate: optax.Schedule) -> optax.GradientTransformation:
    return optax.lamb(learning_rate)


@actbench.loss
def penalised(model: Callable[[jax.Array], jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    gradient = jax.grad(lambda x: model(x)[:, 0].sum())(x)
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y) + 0.01 * (gradient**2).sum(axis=1)


@actbench.metric(higher_is_better=True)
def likelihood(outputs: jax.Array, y: jax.Array) -> jax.Array:
    return jax.nn.softmax(outputs)[np.arange(len(y)), y]


@actbench.source
def stored() -> dict[str, np.ndarray]:
    return dict(np.load(Path(__file__).with_name("data.npz")))
