"""Tries a user's loss, metrics and optimiser before anything is trained, so that a fault is refused by name."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from actbench.activations import Activation
from actbench.activations.curve import Curve
from actbench.data import TrainingData
from actbench.errors import InputError
from actbench.lab.anatomy import find_breaks, grid
from actbench.models import Network, Tree, Weights
from actbench.models.budget import CountedLoss
from actbench.plugins import BoundPlugin
from actbench.tasks.heads import Objective
from actbench.tasks.scoring import Scorer
from actbench.training.optimizers import Optimizer

_REACH = 20.0
"""Pre-activations beyond this size are too rare for a corner there to matter."""


def input_derivative_order(objective: Objective, network: Network, data: TrainingData, batch_size: int) -> int:
    """Return how often the loss differentiates the model in its inputs: 0 for most losses, and 2 for a Laplacian."""
    orders = [0]

    def marked(order: int, x: jax.Array) -> jax.Array:
        """Pass `x` through an identity function whose derivative notes its own order, and is marked in turn."""
        function = jax.custom_jvp(lambda x: x)

        @function.defjvp
        def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
            orders.append(order + 1)
            return marked(order, *primals), marked(order + 1, *primals) * tangents[0]

        return function(x)

    def losses(weights: Weights, x: jax.Array) -> jax.Array:
        def model(inputs: jax.Array) -> jax.Array:
            return marked(0, network.apply(weights, jnp.asarray(inputs))[0])

        return counted_loss(objective, data)(model, x)

    jax.eval_shape(losses, network.abstract_weights(), network.model_config.inputs(batch_size))
    return max(orders)


def smoothness_warnings(name: str, activation: Activation, loss: str, order: int) -> Iterator[str]:
    """Warn if the activation has a jump or a corner that a loss with derivatives of this order cannot see.

    Automatic differentiation treats each smooth piece alone, so it misses all that happens between pieces.
    """
    if not order or activation.definition.kind == "vector":
        return
    curve = Curve(activation)
    breaks = [
        (variable, found)
        for axis, variable in enumerate("gu" if activation.two_inputs else "z")
        for found in find_breaks(curve.section(axis))
        if abs(found.z) < _REACH and (order > 1 or found.kind == "jump")
    ]
    opening = f"The loss {loss} takes {'a second' if order > 1 else 'the'} derivative of the model in its inputs, but"
    if order > 1 and not activation.gated and not np.any(np.nan_to_num(curve.curvature(grid(_REACH)))):
        yield (
            f"{opening} {name} is piecewise linear: its second derivative is 0 wherever it exists. The loss cannot see "
            "the network bend, so expect this arm to fail. Use a smooth activation, such as tanh or silu."
        )
    elif breaks:
        variable, found = breaks[0]
        yield (
            f"{opening} {name} has a {found.kind} at {variable} = {found.z:g}, which automatic differentiation leaves "
            "out. The loss may be small while the function is wrong. Use a smooth activation, such as tanh or silu."
        )


_TRIED_EXAMPLES = 7


def placeholder_targets(data: TrainingData, batch_size: int) -> jax.Array:
    """Return zeros with the shape and type of a batch's targets, for tracing."""
    like = data.sample.y
    return jnp.zeros((batch_size, *like.shape[1:]), like.dtype)


def counted_loss(objective: Objective, data: TrainingData) -> CountedLoss:
    """Return the loss as a function of the model and its inputs alone, which is what the FLOP counter takes."""
    return lambda model, x: objective.losses(model, x, placeholder_targets(data, len(x)))


def check_loss(plugin: BoundPlugin, network: Network, data: TrainingData, batch_size: int) -> None:
    """Trace a user's loss as training and evaluation will. Their batches differ in size, which exposes a wrong axis."""
    weights, calls = network.abstract_weights(), []

    def losses(params: Tree, state: Tree, x: jax.Array, train: bool) -> Any:
        def model(inputs: jax.Array) -> jax.Array:
            calls.append(train)
            return network.apply(Weights(params, state), jnp.asarray(inputs), train)[0]

        return plugin(model, x, placeholder_targets(data, len(x)))

    for size, train in ((batch_size, True), (batch_size + 1, False)):
        result = _traced(plugin, functools.partial(losses, train=train), *weights, network.model_config.inputs(size))
        positions = [(size, *data.in_shape)] if data.task.name == "language" else []
        _check_result(plugin, result, [(size,), (size, 1), *positions], "one loss per example")
        if not jnp.issubdtype(result.dtype, jnp.floating):
            raise plugin.refusal(f"returns {result.dtype}, which has no gradient. Return floating-point numbers.")
    if not calls:
        raise plugin.refusal("never calls the model, so nothing could be learned")
    with plugin.blamed("cannot be differentiated:"):
        gradient = jax.grad(lambda *args: losses(*args, train=True).sum())  # type: ignore[misc]
        jax.eval_shape(gradient, *weights, network.model_config.inputs(batch_size))


def check_metrics(scorer: Scorer, data: TrainingData) -> None:
    """Call each of the user's metrics on a few training targets, with random outputs like an untrained model's."""
    for plugin in scorer.plugins.values():

        def scores(outputs: Any, y: Any, plugin: BoundPlugin = plugin) -> Any:
            return plugin(*scorer.arguments(jnp.asarray(outputs), jnp.asarray(y)))

        found = []
        for size in (_TRIED_EXAMPLES, _TRIED_EXAMPLES + 1):
            y = data.sample.y[np.arange(size) % len(data.sample)]
            outputs = np.random.default_rng(0).normal(size=data.task.constant_outputs(y).shape).astype(np.float32)
            result = _traced(plugin, scores, outputs, y)
            if data.task.name == "language":
                _check_result(plugin, result, [y.shape], "on text one score per position")
            else:
                _check_result(plugin, result, [(size,), (size, 1)], "one score per example")
            with plugin.blamed():
                found.append(np.asarray(jax.jit(scores)(outputs, y), np.float64)[:_TRIED_EXAMPLES])
        if not np.isfinite(found).all():
            raise plugin.refusal("is not finite for outputs like an untrained model's. Make it finite for any outputs.")
        if not np.allclose(found[0], found[1], rtol=1e-3, atol=1e-5 * np.abs(found).max()):
            raise plugin.refusal("scores an example differently in another batch. A score may depend on its row alone.")


def check_optimizer(plugin: BoundPlugin, optimizer: Optimizer, network: Network) -> None:
    """Trace the first update of a user's optimiser on the model's tree of parameters."""
    made = []
    with _hinting("'function'", "Its learning_rate is a schedule, a function of the step."):
        _traced(plugin, lambda rate: made.append(plugin(lambda step: rate * jnp.ones_like(step))), jnp.float32(1))
    if not all(callable(getattr(made[0], name, None)) for name in ("init", "update")):
        raise plugin.refusal(f"must return an optax.GradientTransformation, not {type(made[0]).__name__}")

    def first_update(rate: jax.Array, params: Tree) -> tuple[Any, Any, Any]:
        transformation = optimizer.at(rate)
        before = transformation.init(params)
        extra = {"value": rate, "grad": params, "value_fn": optax.tree.norm}
        return before, *transformation.update(params, before, params, **extra)

    params = network.abstract_weights().params
    with _hinting("tree", f"The parameters are nested dictionaries, whose top-level keys are {', '.join(params)}."):
        before, updates, after = _traced(plugin, first_update, jnp.float32(1), params)
    if _layout(updates, types=False) != _layout(params, types=False):
        raise plugin.refusal("returns updates whose names or shapes are not those of the parameters")
    if _layout(before, types=True) != _layout(after, types=True):
        raise plugin.refusal("changes the structure, shapes or types of its state in an update, which a loop forbids")


@contextlib.contextmanager
def _hinting(sign: str, hint: str) -> Iterator[None]:
    """Add the hint to a refusal whose underlying error mentions `sign`."""
    try:
        yield
    except InputError as error:
        if sign not in str(error.__cause__):
            raise
        raise InputError(f"{str(error).rstrip('.')}. {hint}") from error.__cause__


def _traced(plugin: BoundPlugin, function: Callable[..., Any], *args: Any) -> Any:
    """Return the shapes of the function's result, or the result itself if it is not made of arrays."""
    others = []

    def arrays_only(*args: Any) -> Any:
        result = function(*args)
        if all(isinstance(leaf, jax.Array | np.ndarray | float | int) for leaf in jax.tree.leaves(result)):
            return result
        return others.append(result)

    with plugin.blamed():
        shapes = jax.eval_shape(arrays_only, *args)
    return others[0] if others else shapes


def _check_result(plugin: BoundPlugin, result: Any, shapes: list[tuple[int, ...]], wanted: str) -> None:
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise plugin.refusal(f"must return an array with {wanted}, not {type(result).__name__}")
    if result.shape not in shapes:
        raise plugin.refusal(f"must return {wanted}, an array of shape {shapes[0]}, and it has shape {result.shape}")
    if jnp.issubdtype(result.dtype, jnp.complexfloating):
        raise plugin.refusal("returns complex numbers")


def _layout(tree: Any, types: bool) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype if types else None) for leaf in leaves]
