"""Reworking a traced function, which reaches every layer and library that a model calls."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core

CONVOLUTION = "conv_general_dilated"


@dataclass(frozen=True)
class Rewrite:
    """Puts `replacement(*operands, **parameters)` in the place of each equation that `matches`."""

    matches: Callable[[core.JaxprEqn], bool]
    replacement: Callable[..., jax.Array]

    def applies_to(self, jaxpr: core.Jaxpr) -> bool:
        return any(
            self.matches(equation) or any(map(self.applies_to, core.jaxprs_in_params(equation.params)))
            for equation in jaxpr.eqns
        )

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, with the replacement made in all that it computes."""
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = core.jaxpr_as_fun(self.of(traced))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def of(self, value: Any) -> Any:
        """A jaxpr, or any other parameter of an equation, rewritten. Loops and calls keep their structure."""
        if isinstance(value, core.Jaxpr):
            return value.replace(eqns=list(map(self._equation, value.eqns))) if self.applies_to(value) else value
        if isinstance(value, core.ClosedJaxpr):
            return value.replace(jaxpr=self.of(value.jaxpr)) if self.applies_to(value.jaxpr) else value
        return tuple(map(self.of, value)) if type(value) is tuple else value

    def _equation(self, equation: Any) -> Any:
        if not self.matches(equation):
            return equation.replace(params={name: self.of(value) for name, value in equation.params.items()})
        operands = (jax.ShapeDtypeStruct(operand.aval.shape, operand.aval.dtype) for operand in equation.invars)
        (call,) = jax.make_jaxpr(jax.jit(functools.partial(self.replacement, **equation.params)))(*operands).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info)


def replacing_convolutions(replacement: Callable[..., jax.Array]) -> Rewrite:
    return Rewrite(lambda equation: equation.primitive.name == CONVOLUTION, replacement)


def depending_on(jaxpr: core.Jaxpr, inputs: Sequence[Any]) -> set[int]:
    """The `id` of each of these variables, and of each that is computed from any of them."""
    found = set(map(id, inputs))
    for equation in jaxpr.eqns:
        if any(id(variable) in found for variable in equation.invars):
            found.update(map(id, equation.outvars))
    return found


def part_of(jaxpr: core.Jaxpr, equations: Sequence[Any], results: Sequence[Any]) -> core.ClosedJaxpr:
    """A function of those of the equations that the results need. It takes what they read and do not compute."""
    needed, kept = {id(variable): variable for variable in results}, []
    for equation in reversed(equations):
        if [needed.pop(id(variable)) for variable in equation.outvars if id(variable) in needed] or equation.effects:
            kept.append(equation)
            needed |= {id(variable): variable for variable in equation.invars}
    arguments = [variable for variable in needed.values() if not isinstance(variable, core.Literal)]
    return core.ClosedJaxpr(jaxpr.replace(constvars=[], invars=arguments, outvars=results, eqns=kept[::-1]), [])
