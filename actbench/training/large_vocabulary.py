"""Losses and scores over a large vocabulary, whose logits would be the largest array of a step by far.

The output layer is applied to one piece of the batch at a time, and a piece's logits are gone before the next is made.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from actbench.models.output_layer import OutputLayer, without_output_layer
from actbench.tasks.heads import Language, Task
from actbench.tasks.losses import Model, Objective

_LARGE_VOCABULARY = 1024
_USUAL_PIECES = 8
_PIECE_LOGITS = 2**22, 2**27
"""The fewest and the most logits in a piece. Each piece also costs a pass over the output layer's gradient."""


def piece_count(task: Task, positions: int) -> int:
    """Into how many pieces the logits of this many positions are cut. It does not depend on the device."""
    if not isinstance(task, Language) or task.out_dim < _LARGE_VOCABULARY:
        return 1
    most, fewest = (math.ceil(positions * task.out_dim / logits) for logits in _PIECE_LOGITS)
    return max(fewest, min(most, _USUAL_PIECES))


def mean_loss(
    objective: Objective, layer: OutputLayer, features: jax.Array, weights: Sequence[Any], y: jax.Array, smoothing: Any
) -> jax.Array:
    """The mean over all positions. A piece has some positions of every window, so a sharded batch stays sharded."""
    pieces = piece_count(objective.task, y.size)
    shares = jnp.full(y.shape, 1 / y.size, jnp.float32)
    features, y, shares = (_cut(array, 1, pieces) for array in (features.reshape(*y.shape, -1), y, shares))

    def loss(weights: Any, features: jax.Array, y: jax.Array, shares: jax.Array, smoothing: Any) -> jax.Array:
        # As windows of one position each, these get a loss each.
        logits = layer(features.reshape(y.size, 1, -1), weights).astype(jnp.float32)
        return (objective.losses(lambda _: logits, logits, y.reshape(-1, 1), smoothing) * shares.ravel()).sum()

    return _summed(loss, list(weights), (features, y, shares), smoothing)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summed(loss: Callable[..., jax.Array], weights: Any, pieces: Any, smoothing: Any) -> jax.Array:
    return jax.lax.map(jax.checkpoint(lambda piece: loss(weights, *piece, smoothing)), pieces).sum()


@_summed.defjvp
def _summed_jvp(loss: Callable[..., jax.Array], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A piece's gradient is taken while its logits exist, so the backward pass need not compute them again."""
    weights, pieces, smoothing = primals

    def add(total: Any, piece: Any) -> tuple[Any, Any]:
        value, (of_weights, of_features) = jax.value_and_grad(loss, (0, 1))(weights, *piece, smoothing)
        return jax.tree.map(lambda a, b: a + b.astype(a.dtype), total, of_weights), (value, of_features)

    zeros = [jnp.zeros(array.shape, jnp.float32) for array in weights]
    of_weights, (values, of_features) = jax.lax.scan(add, zeros, pieces)
    pairs = zip([*of_weights, of_features], [*tangents[0], tangents[1][0]], strict=True)
    changes = [(slope.astype(jnp.float32) * tangent.astype(jnp.float32)).sum() for slope, tangent in pairs]
    return values.sum(), jnp.stack(changes).sum()


def per_example(task: Task, score: Callable[[jax.Array, jax.Array], Any], model: Model, x: jax.Array, y: Any) -> Any:
    """`score(model(x), y)`, whose arrays have a row per example. A piece is one or more whole windows."""
    if (pieces := piece_count(task, x.size)) == 1:
        return score(model(x), y)
    trunk, layer = without_output_layer(jax.make_jaxpr(lambda x: model(x))(x))
    features, *weights = core.jaxpr_as_fun(trunk)(x)
    cut = _cut(features.reshape(*x.shape, -1), 0, pieces), _cut(y, 0, pieces)
    scores = jax.lax.map(lambda piece: score(layer(piece[0], weights), piece[1]), cut)
    return jax.tree.map(lambda column: column.reshape(-1, *column.shape[2:])[: len(x)], scores)


def losses(objective: Objective, model: Model, x: jax.Array, y: jax.Array) -> jax.Array:
    """Each example's loss as training takes it. A user's loss is handed the model, and so all of its logits."""
    if objective.plugin:
        return objective.losses(model, x, y)
    return per_example(objective.task, lambda outputs, y: objective.losses(lambda _: outputs, x, y), model, x, y)


def predicted(task: Task, model: Model, x: jax.Array) -> jax.Array:
    """The model's outputs or, where those are too many to hold, the likeliest token at each position."""
    if piece_count(task, x.size) == 1:
        return model(x)
    return per_example(task, lambda logits, _: logits.argmax(axis=-1), model, x, x)


def _cut(array: jax.Array, axis: int, pieces: int) -> jax.Array:
    """At most so many equal pieces along a new first axis. Zeros fill the last."""
    size = math.ceil(array.shape[axis] / pieces)
    padding = [(0, -length % size if index == axis else 0) for index, length in enumerate(array.shape)]
    shape = (*array.shape[:axis], -1, size, *array.shape[axis + 1 :])
    return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)
