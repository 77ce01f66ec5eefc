"""One run's training step, as pure functions of a tree of state.

`train_step` is `value_and_grad` of `batch_loss`, an Optax `update`, and `apply_updates`. The rest of the file keeps a
step within its memory: by micro-batches, and by taking a large vocabulary's loss one piece of the batch at a time. Each
of those gives the plain step's result up to rounding.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from actbench.models import Hyperparameters, Network, Tree, Weights, kernels, sharding
from actbench.models.network import Forward
from actbench.models.rewriting import OutputLayer, recomputed, without_output_layer
from actbench.records import SPIKE_FACTOR
from actbench.tasks.cross_entropy import cross_entropy
from actbench.tasks.heads import Language, Model, Objective, Task
from actbench.training.optimizers import Optimizer, Recipe
from actbench.training.workload import Workload

_LOSS_AVERAGE_DECAY = 0.95
"""Decay of the loss's moving average, against which spikes are detected."""
_LARGE_VOCABULARY = 1024
_USUAL_PIECES = 8
_PIECE_LOGITS = 2**22, 2**27
"""The fewest and the most logits in a piece of a batch. Each piece costs a pass over the head's gradient."""
_FEWEST_ROWS = 1024
"""On a GPU, that pass takes longer than the piece's product unless each device has about this many positions."""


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
    """All that one run carries from step to step. Parameters have the names and shapes of the Flax module."""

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


class Aux(NamedTuple):
    """What a batch's loss returns beside the number that is differentiated."""

    model_state: Tree
    """The batch statistics and dropout counters after the batch."""
    unpenalized: jax.Array | None
    """The loss without the model's penalties, which is the one that is reported. None if the model has no penalty."""


Loss = Callable[[Any, Tree, jax.Array, jax.Array], tuple[jax.Array, Aux]]
"""Takes the parameters, the model's state, and a batch's inputs and targets."""


@dataclass(frozen=True, eq=False)
class Learner:
    """The loss and the optimiser that a step is made of. A backend may replace them with faster forms."""

    workload: Workload
    loss: Callable[[Any, Tree, jax.Array, jax.Array, Recipe], tuple[jax.Array, Aux]]
    """A `Loss` that also takes the recipe."""
    optimizer: Optimizer

    @classmethod
    def of(cls, workload: Workload, network: Network) -> "Learner":
        optimizer = Optimizer.of(network, workload.train, workload.own_optimizer)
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
    """Return a run's state before its first step.

    Args:
        network: The model.
        optimizer: The optimiser, whose state is made for the model's parameters.
        seed: An int32 scalar, which decides the initial weights, dropout and augmentation.
        rate: The peak learning rate, as a float32 scalar.
        hyperparameters: The initialisation scales and the activation's knobs.
        recipe: Values for the `train` settings that tuning varies.
        pretrained: A checkpoint's tensors, which replace the drawn weights.
    """
    model_key, augment_key = jax.random.split(jax.random.key(seed))
    params, model_state = network.init(model_key, hyperparameters, pretrained)
    whole, real = jnp.int32(0), jnp.float32(0)
    statistics = TrainingStatistics(whole, real, whole, real, real, real)
    opt_state = optimizer.at(rate, recipe).init(params)
    return TrainState(params, model_state, opt_state, rate, jax.random.key_data(augment_key), statistics, recipe)


def train_step(learner: Learner, state: TrainState, step: jax.Array, x: jax.Array, y: jax.Array) -> TrainState:
    """Return the state after one update.

    An update that is not finite is applied like any other, because skipping it would hide a divergence.

    Args:
        learner: The loss and the optimiser.
        state: The state of one run, with no axis for lanes.
        step: The number of steps taken so far, as an int32 scalar.
        x: The batch's examples as the data set stores them, with shape (batch, ...).
        y: Their targets.
    """
    workload, augment = learner.workload, learner.workload.train.augment
    key = jax.random.fold_in(jax.random.wrap_key_data(state.augment_key), step) if augment else None
    inputs = workload.data.inputs(x, augment, key)

    def loss_of(params: Tree, model_state: Tree, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Aux]:
        return learner.loss(params, model_state, x, y, state.recipe)

    def value_fn(params: Tree) -> jax.Array:
        return value(loss_of, workload.train.accumulate, params, state.model_state, inputs, y)

    with workload.precision():
        (loss, aux), grads = value_and_grad(loss_of, workload.train.accumulate, *state.weights, inputs, y)
        # Optax's line searches and step-size rules read these extra arguments, and other optimisers ignore them.
        extra = {"value": loss, "grad": grads, "value_fn": value_fn}
        optimizer = learner.optimizer.at(state.learning_rate, state.recipe)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params, **extra)
    reported = loss if aux.unpenalized is None else aux.unpenalized
    return state._replace(
        params=optax.apply_updates(state.params, updates),
        model_state=aux.model_state,
        opt_state=opt_state,
        statistics=_updated(state.statistics, step, reported, optax.tree.norm(grads)),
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


def value_and_grad(
    loss: Loss, micro_batches: int, params: Any, model_state: Tree, x: jax.Array, y: jax.Array
) -> tuple[tuple[jax.Array, Aux], Any]:
    """Return the batch's loss with its `Aux`, and the gradient, as means over one micro-batch after another.

    Each micro-batch goes on from the state that the last one left, and so has dropout masks of its own.
    """
    of_batch = jax.value_and_grad(loss, has_aux=True)
    if micro_batches == 1:
        return of_batch(params, model_state, x, y)

    # XLA sums gradients across devices once, after the loop, but only if the loop adds them up unchanged.
    is_sharded = sharding.device_count() > 1

    def share(grads: Any) -> Any:
        return grads * (1 / micro_batches)

    def add(carry: tuple[Any, Tree], batch: tuple[jax.Array, ...]) -> tuple[tuple[Any, Tree], Any]:
        total, state = carry
        (value, (state, unpenalized)), grads = of_batch(params, state, *batch)
        total = jax.tree.map(lambda a, b: a + (b if is_sharded else share(b)), total, grads)
        return (total, state), (value, unpenalized)

    start = jax.tree.map(jnp.zeros_like, params), model_state
    (grads, model_state), values = jax.lax.scan(add, start, _dealt(micro_batches, x, y))
    value, unpenalized = jax.tree.map(lambda each: each.mean(), values)
    return (value, Aux(model_state, unpenalized)), jax.tree.map(share, grads) if is_sharded else grads


def value(loss: Loss, micro_batches: int, params: Any, model_state: Tree, x: jax.Array, y: jax.Array) -> jax.Array:
    """Return the loss of `value_and_grad` alone, for a line search, which may differentiate it."""
    if micro_batches == 1:
        return loss(params, model_state, x, y)[0]

    def step(state: Tree, batch: tuple[jax.Array, ...]) -> tuple[Tree, jax.Array]:
        value, aux = loss(params, state, *batch)
        return aux.model_state, value

    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), model_state, _dealt(micro_batches, x, y))[1].mean()


def _dealt(micro_batches: int, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Deal examples out to micro-batches in turn, so that each device of a sharded batch has a part of every one."""
    return tuple(array.reshape(-1, micro_batches, *array.shape[1:]).swapaxes(0, 1) for array in arrays)


def batch_loss(
    workload: Workload,
    network: Network,
    params: Tree,
    model_state: Tree,
    x: jax.Array,
    y: jax.Array,
    recipe: Recipe = None,
) -> tuple[jax.Array, Aux]:
    """Return what training minimises: the mean loss of the batch, plus any penalties that the model gives.

    A user's loss may call the model many times, and under transformations that no state can leave. So every call
    starts from the same state, and the next state and the penalties are those of one plain call on the batch.
    """
    objective, smoothing, remat = workload.objective, (recipe or {}).get("label_smoothing"), workload.train.remat

    def plain(inputs: jax.Array) -> Forward:
        return network.forward(Weights(params, model_state), inputs, train=True)

    def forward(inputs: jax.Array) -> Forward:
        if not remat:
            return plain(inputs)
        traced, shapes = jax.make_jaxpr(plain, return_shape=True)(inputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), recomputed(traced)(inputs))

    def losses(uncast: jax.Array) -> jax.Array:
        def model(inputs: jax.Array) -> jax.Array:
            return (uncast if inputs is x else forward(jnp.asarray(inputs)).outputs).astype(jnp.float32)

        return objective.losses(model, x, y, smoothing)

    if objective.plugin or piece_count(objective.task, y.size) == 1:
        outputs, next_state, penalties = forward(x)
        with kernels.using(network.kernels):
            loss = (losses(outputs) if objective.plugin else kernels.lean(losses, outputs)).mean()
    else:
        traced, shapes = jax.make_jaxpr(plain, return_shape=True)(x)
        trunk, head = without_output_layer(traced)
        results, count = (recomputed if remat else core.jaxpr_as_fun)(trunk)(x), len(traced.out_avals)
        features, next_state, penalties = jax.tree.unflatten(jax.tree.structure(shapes), results[:count])
        with kernels.using(network.kernels):
            loss = _loss_in_pieces(objective, head, features, results[count:], y, smoothing)
    return sum(penalties.values(), loss), Aux(next_state, loss if penalties else None)


def piece_count(task: Task, positions: int) -> int:
    """Return the number of pieces that the logits of this many positions are cut into, on any device."""
    if not isinstance(task, Language) or task.out_dim < _LARGE_VOCABULARY:
        return 1
    most, fewest = (math.ceil(positions * task.out_dim / logits) for logits in _PIECE_LOGITS)
    return max(fewest, min(most, _USUAL_PIECES))


def _loss_in_pieces(
    objective: Objective, layer: OutputLayer, features: jax.Array, weights: Sequence[Any], y: jax.Array, smoothing: Any
) -> jax.Array:
    """Return the mean loss over all positions, applying the output layer to one piece of them at a time.

    A piece has some positions of every window, so a sharded batch stays sharded. Under FSDP the layer's weights are
    gathered once for all pieces, and its gradient is divided after the last.
    """
    pieces, is_fused = piece_count(objective.task, y.size), kernels.current().fewest_passes
    if is_fused:
        positions = y.size / sharding.device_count()
        fewest = math.ceil(positions * objective.task.out_dim / _PIECE_LOGITS[1])
        pieces = max(fewest, min(pieces, int(positions / _FEWEST_ROWS)))
    shares = jnp.full(y.shape, 1 / y.size, jnp.float32)
    features, y, shares = (_cut(array, 1, pieces) for array in (features.reshape(*y.shape, -1), y, shares))

    def loss(weights: Any, features: jax.Array, y: jax.Array, shares: jax.Array, smoothing: Any) -> jax.Array:
        # As windows of one position each, these get a loss each.
        logits = layer(features.reshape(y.size, 1, -1), weights)
        if is_fused:
            share = objective.label_smoothing if smoothing is None else smoothing
            losses = cross_entropy(logits[:, 0], y.ravel(), share if objective.label_smoothing else None)
        else:
            losses = objective.losses(lambda _: logits.astype(jnp.float32), logits, y.reshape(-1, 1), smoothing)
        return (losses * shares.ravel()).sum()

    return _summed(loss, sharding.whole(list(weights)), (features, y, shares), smoothing)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summed(loss: Callable[..., jax.Array], weights: Any, pieces: Any, smoothing: Any) -> jax.Array:
    return jax.lax.map(jax.checkpoint(lambda piece: loss(weights, *piece, smoothing)), pieces).sum()


@_summed.defjvp
def _summed_jvp(loss: Callable[..., jax.Array], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Take each piece's gradient while its logits exist, so that the backward pass need not compute them again."""
    weights, pieces, smoothing = primals

    def add(total: Any, piece: Any) -> tuple[Any, Any]:
        value, (of_weights, of_features) = jax.value_and_grad(loss, (0, 1))(weights, *piece, smoothing)
        total = jax.tree.map(lambda a, b: a + b.astype(a.dtype), total, of_weights)
        return sharding.whole(total), (value, of_features)

    zeros = [jnp.zeros(array.shape, jnp.float32) for array in weights]
    of_weights, (values, of_features) = jax.lax.scan(add, zeros, pieces)
    pairs = zip([*of_weights, of_features], [*tangents[0], tangents[1][0]], strict=True)
    changes = [(gradient.astype(jnp.float32) * tangent.astype(jnp.float32)).sum() for gradient, tangent in pairs]
    return values.sum(), jnp.stack(changes).sum()


def per_example(task: Task, score: Callable[[jax.Array, jax.Array], Any], model: Model, x: jax.Array, y: Any) -> Any:
    """Return `score(model(x), y)`, whose arrays have a row for each example, in pieces of whole windows."""
    if piece_count(task, x.size) == 1:
        return score(model(x), y)
    trunk, layer = without_output_layer(jax.make_jaxpr(lambda x: model(x))(x))
    features, *weights = core.jaxpr_as_fun(trunk)(x)

    def in_pieces(features: jax.Array, y: jax.Array) -> Any:
        pieces = piece_count(task, math.prod(features.shape[:-1]))
        cut = _cut(features, 0, pieces), _cut(y, 0, pieces)
        scores = jax.lax.map(lambda piece: score(layer(piece[0], weights), piece[1]), cut)
        return jax.tree.map(lambda column: column.reshape(-1, *column.shape[2:])[: len(y)], scores)

    return sharding.by_shares(in_pieces, features.reshape(*x.shape, -1), y)


def example_losses(objective: Objective, model: Model, x: jax.Array, y: jax.Array) -> jax.Array:
    """Return each example's training loss. A user's loss is handed the model, and so gets all logits at once."""
    if objective.plugin:
        return objective.losses(model, x, y)
    return per_example(objective.task, lambda outputs, y: objective.losses(lambda _: outputs, x, y), model, x, y)


def predicted(task: Task, model: Model, x: jax.Array) -> jax.Array:
    """Return the model's outputs or, where those are too many to hold, the likeliest token at each position."""
    if piece_count(task, x.size) == 1:
        return model(x)
    return per_example(task, lambda logits, _: logits.argmax(axis=-1), model, x, x)


def _cut(array: jax.Array, axis: int, pieces: int) -> jax.Array:
    """Cut an axis into at most so many equal pieces, along a new first axis. Zeros fill the last piece."""
    size = math.ceil(array.shape[axis] / pieces)
    padding = [(0, -length % size if index == axis else 0) for index, length in enumerate(array.shape)]
    shape = (*array.shape[:axis], -1, size, *array.shape[axis + 1 :])
    return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)
