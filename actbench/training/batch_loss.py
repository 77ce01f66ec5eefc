"""The loss of a batch, in whatever form keeps a step within its memory. Each form gives it up to rounding."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from actbench.models import Network, Tree, Weights, kernels
from actbench.models.output_layer import without_output_layer
from actbench.models.recomputing import recomputed
from actbench.training import large_vocabulary
from actbench.training.optimizers import Recipe
from actbench.training.workload import Workload

Loss = Callable[[Any, Tree, jax.Array, jax.Array], tuple[jax.Array, Tree]]
"""Takes the parameters, the model's state and a batch. Returns the mean loss and the next state."""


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
    objective, smoothing = workload.objective, (recipe or {}).get("label_smoothing")
    structure: Any = jax.tree.structure(model_state)

    def plain(inputs: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(network.apply_uncast(Weights(params, model_state), inputs, train=True))

    def forward(inputs: jax.Array) -> list[jax.Array]:
        """The outputs in the model's dtype, and then the arrays of its next state."""
        return recomputed(jax.make_jaxpr(plain)(inputs))(inputs) if workload.train.remat else plain(inputs)

    if not objective.plugin and large_vocabulary.piece_count(objective.task, y.size) > 1:
        trunk, layer = without_output_layer(jax.make_jaxpr(plain)(x))
        features, *rest = (recomputed if workload.train.remat else core.jaxpr_as_fun)(trunk)(x)
        next_state, weights = rest[: structure.num_leaves], rest[structure.num_leaves :]
        loss = large_vocabulary.mean_loss(objective, layer, features, weights, y, smoothing)
        return loss, jax.tree.unflatten(structure, next_state)

    uncast, *next_state = forward(x)

    def losses(uncast: jax.Array) -> jax.Array:
        def model(inputs: jax.Array) -> jax.Array:
            return (uncast if inputs is x else forward(jnp.asarray(inputs))[0]).astype(jnp.float32)

        return objective.losses(model, x, y, smoothing)

    with kernels.using(network.kernels):
        loss = (losses(uncast) if objective.plugin else kernels.lean(losses, uncast)).mean()
    return loss, jax.tree.unflatten(structure, next_state)


def value_and_grad(
    loss: Loss, micro_batches: int, params: Any, model_state: Tree, x: jax.Array, y: jax.Array
) -> tuple[tuple[jax.Array, Tree], Any]:
    """The mean loss, the next state, and the gradient, from one micro-batch after another.

    Each micro-batch goes on from the state that the last one left, and so has dropout masks of its own.
    """
    of_batch = jax.value_and_grad(loss, has_aux=True)
    if micro_batches == 1:
        return of_batch(params, model_state, x, y)

    def add(carry: tuple[Any, Tree], batch: tuple[jax.Array, ...]) -> tuple[tuple[Any, Tree], jax.Array]:
        total, state = carry
        (value, state), grads = of_batch(params, state, *batch)
        return (jax.tree.map(lambda a, b: a + b * (1 / micro_batches), total, grads), state), value

    start = jax.tree.map(jnp.zeros_like, params), model_state
    (grads, model_state), values = jax.lax.scan(add, start, _dealt(micro_batches, x, y))
    return (values.mean(), model_state), grads


def value(loss: Loss, micro_batches: int, params: Any, model_state: Tree, x: jax.Array, y: jax.Array) -> jax.Array:
    """That same mean loss alone, for a line search, which may differentiate it."""
    if micro_batches == 1:
        return loss(params, model_state, x, y)[0]
    step = jax.checkpoint(lambda state, batch: loss(params, state, *batch)[::-1], prevent_cse=False)
    return jax.lax.scan(step, model_state, _dealt(micro_batches, x, y))[1].mean()


def _dealt(micro_batches: int, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Examples are dealt out in turn, so that each device of a sharded batch has a part of every micro-batch."""
    return tuple(array.reshape(-1, micro_batches, *array.shape[1:]).swapaxes(0, 1) for array in arrays)
