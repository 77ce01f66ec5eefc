"""Whether an activation is smooth enough for a loss that differentiates the model in its inputs."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from actbench.activations import Activation
from actbench.activations.curve import Curve
from actbench.data import TrainingData
from actbench.lab.breaks import find_breaks, grid
from actbench.models import Network, Weights
from actbench.study.plugin_checks import counted_loss
from actbench.tasks.losses import Objective

_REACH = 20.0
"""Pre-activations beyond this size are too rare for a corner there to matter."""


def input_derivative_order(objective: Objective, network: Network, data: TrainingData, batch_size: int) -> int:
    """How often the loss differentiates the model in its inputs: 0 for most losses, and 2 for a Laplacian."""
    orders = [0]

    def marked(order: int, x: jax.Array) -> jax.Array:
        """`x`, through a function whose derivative notes its order and is marked in turn."""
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
    """Autodiff differentiates each smooth piece alone, so it misses all that happens at a jump or a corner."""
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
