"""Taking the output layer off any model's traced program, so that it can be applied to a few positions at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core

from actbench.models.rewriting import depending_on, part_of

_ELEMENTWISE = {"add", "sub", "mul", "div", "neg", "max", "min", "tanh", "logistic", "convert_element_type"}
"""What may follow the last product: a bias, a scale, a soft cap and a change of type."""


@dataclass(frozen=True)
class OutputLayer:
    """The last matrix product and what follows it. Where a model ends in another way, it is what can be had of that."""

    steps: tuple[tuple[Any, int], ...]
    """In order, each equation and the place among its operands of the previous one's result."""

    def __call__(self, features: jax.Array, weights: Sequence[jax.Array]) -> jax.Array:
        """The outputs for features with any leading axes."""
        rows, others = features.reshape(-1, features.shape[-1]), iter(weights)
        for equation, place in self.steps:
            operands, params = [], equation.params
            for index, operand in enumerate(equation.invars):
                if index == place:
                    operands.append(rows)
                else:
                    operands.append(operand.val if isinstance(operand, core.Literal) else next(others))
            if equation.primitive.name == "dot_general":
                (_, contracted), batch = params["dimension_numbers"]
                params = params | {"dimension_numbers": (((1,), contracted), batch)}
            else:
                operands = [each.reshape(-1, each.shape[-1]) if getattr(each, "ndim", 0) else each for each in operands]
            rows = equation.primitive.bind(*operands, **params)
        return rows.reshape(*features.shape[:-1], -1)


def without_output_layer(traced: core.ClosedJaxpr) -> tuple[core.ClosedJaxpr, OutputLayer]:
    """Cut a function whose last argument is a model's input, and whose first result is its output.

    The function that is left returns the features, any further results, and then the output layer's weights.
    """
    jaxpr = traced.jaxpr
    signals = depending_on(jaxpr, jaxpr.invars[-1:])
    makers = {id(variable): equation for equation in jaxpr.eqns for variable in equation.outvars}
    features = jaxpr.outvars[0]
    steps: list[tuple[Any, int]] = []
    while (equation := makers.get(id(features))) and (place := _signal_place(equation, signals)) is not None:
        features = equation.invars[place]
        if equation.primitive.name != "reshape":
            steps.insert(0, (equation, place))
        if equation.primitive.name == "dot_general":
            break
    weights = [
        operand
        for equation, place in steps
        for index, operand in enumerate(equation.invars)
        if index != place and not isinstance(operand, core.Literal)
    ]
    rest = part_of(jaxpr, jaxpr.eqns, [features, *jaxpr.outvars[1:], *weights]).jaxpr
    return traced.replace(jaxpr=rest.replace(constvars=jaxpr.constvars, invars=jaxpr.invars)), OutputLayer(tuple(steps))


def _signal_place(equation: Any, signals: set[int]) -> int | None:
    """Which operand carries the signal, if the equation treats each of its rows alone and all of them alike."""
    places = [index for index, operand in enumerate(equation.invars) if id(operand) in signals]
    if len(places) != 1:
        return None
    name, result = equation.primitive.name, equation.outvars[0].aval.shape
    signal = equation.invars[places[0]].aval.shape
    others = [operand.aval.shape for index, operand in enumerate(equation.invars) if index != places[0]]
    if name == "dot_general":
        (contracted, _), (batch, _) = equation.params["dimension_numbers"]
        fits = places == [0] and tuple(contracted) == (len(signal) - 1,) and not batch and len(others[0]) == 2
    elif name == "reshape":
        fits = signal[-1:] == result[-1:] and equation.params["dimensions"] is None
    else:
        fits = name in _ELEMENTWISE and signal == result and all(math.prod(shape[:-1]) == 1 for shape in others)
    return places[0] if fits else None
