"""Reworking a traced function.

A model does not say where its blocks end, but its program shows it: between one site and the next there is a place
where the least is held, which in a residual network is the stream alone. Only what is held there is kept.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core

from actbench.models.layers import SITE_SCOPE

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


def recomputed(traced: core.ClosedJaxpr) -> Callable[..., list[Any]]:
    """The traced function, whose arguments are what the model reads of the data. It computes the same numbers."""
    return _by_blocks(traced, traced.jaxpr.invars)


def _by_blocks(traced: core.ClosedJaxpr, inputs: Sequence[Any]) -> Callable[..., list[Any]]:
    jaxpr = traced.jaxpr
    signals = depending_on(jaxpr, inputs)
    last_use = {id(variable): index for index, equation in enumerate(jaxpr.eqns) for variable in equation.invars}
    last_use |= {id(variable): len(jaxpr.eqns) for variable in jaxpr.outvars}
    cuts = _cuts(jaxpr, signals, last_use)

    def run(*args: Any) -> list[Any]:
        known = dict(zip(map(id, (*jaxpr.constvars, *jaxpr.invars)), (*traced.consts, *args), strict=True))
        for start, end in itertools.pairwise(cuts):
            equations = jaxpr.eqns[start:end]
            results = [v for equation in equations for v in equation.outvars if last_use.get(id(v), -1) >= end]
            if is_container := any(map(_holds_blocks, equations)):
                equations = [_within(equation, signals) for equation in equations]
            block = part_of(jaxpr, equations, results)
            function = core.jaxpr_as_fun(block)
            if not is_container and any(map(_is_at_site, equations)):
                function = jax.checkpoint(function)
            known |= zip(map(id, results), function(*(known[id(v)] for v in block.jaxpr.invars)), strict=True)
        return [v.val if isinstance(v, core.Literal) else known[id(v)] for v in jaxpr.outvars]

    return run


def _cuts(jaxpr: Any, signals: set[int], last_use: dict[int, int]) -> list[int]:
    """The equations before which a block begins, and the number of all."""
    changes = [0] * (len(jaxpr.eqns) + 2)
    for index, equation in enumerate(jaxpr.eqns):
        for variable in equation.outvars:
            if id(variable) in signals and id(variable) in last_use:
                size = variable.aval.size * variable.aval.dtype.itemsize
                changes[index + 1] += size
                changes[last_use[id(variable)] + 1] -= size
    held = list(itertools.accumulate(changes))
    sites = [index for index, equation in enumerate(jaxpr.eqns) if _is_at_site(equation)]
    cuts = {0, len(jaxpr.eqns)}
    for site, following in itertools.pairwise([*sites, len(jaxpr.eqns)]):
        if _holds_blocks(jaxpr.eqns[site]):
            cuts |= {site, site + 1}
        if following > site + 1:
            cuts.add(min(range(site + 1, following + 1), key=held.__getitem__))
    return sorted(cuts)


def _is_at_site(equation: Any) -> bool:
    inner = (each for body in core.jaxprs_in_params(equation.params) for each in body.eqns)
    return SITE_SCOPE in str(equation.source_info.name_stack) or any(map(_is_at_site, inner))


def _holds_blocks(equation: Any) -> bool:
    """Whether it is a loop or a compiled call of the model's own, with sites inside."""
    is_in_site = SITE_SCOPE in str(equation.source_info.name_stack)
    return equation.primitive.name in ("scan", "jit") and not is_in_site and _is_at_site(equation)


def _within(equation: Any, signals: set[int]) -> Any:
    """Each trip of a loop is a block, and a call is cut as the whole model is."""
    body = equation.params["jaxpr"]
    if equation.primitive.name == "scan":
        function = jax.checkpoint(core.jaxpr_as_fun(body), prevent_cse=False)
    else:
        pairs = zip(equation.invars, body.jaxpr.invars, strict=True)
        function = _by_blocks(body, [inner for outer, inner in pairs if id(outer) in signals])
    return equation.replace(params=equation.params | {"jaxpr": jax.make_jaxpr(function)(*body.in_avals)})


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
