"""Exact transformations of a model's traced program, which reach every layer and library that the model calls.

`Rewrite` replaces operations, `recomputed` rematerialises blocks, and `without_output_layer` takes off the head. They
run inside the training step, so FLOP counts and probes see the model as it is written.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend import core

from actbench.models.layers import BLOCK_SCOPE, SITE_SCOPE

CONVOLUTION = "conv_general_dilated"
RAGGED_PRODUCT = "ragged_dot_general"
PRODUCTS = ("dot_general", RAGGED_PRODUCT)
_MARK = re.compile(rf"{BLOCK_SCOPE}_\d+|{SITE_SCOPE}")


class ProductAxes(NamedTuple):
    """The axes of one operand of a product. Any others number separate products, as a batch or the experts do."""

    summed: tuple[int, ...]
    free: tuple[int, ...]


def product_axes(equation: Any, side: int) -> ProductAxes:
    """Return how a matrix product or a convolution uses its left (0) or right (1) operand."""
    if equation.primitive.name == CONVOLUTION:
        out, *inputs = equation.params["dimension_numbers"][side]
        return ProductAxes(tuple(inputs), (out,))
    ragged = equation.params.get("ragged_dot_dimension_numbers")
    summed, batch = (
        pair[side] for pair in (ragged.dot_dimension_numbers if ragged else equation.params["dimension_numbers"])
    )
    others = (*summed, *batch, *(ragged.rhs_group_dimensions if ragged and side else ()))
    return ProductAxes(
        tuple(summed), tuple(axis for axis in range(equation.invars[side].aval.ndim) if axis not in others)
    )


def within(equation: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """Yield every equation in the body of this loop, branch or call, at any depth."""
    for body in core.jaxprs_in_params(equation.params):
        for inner in body.eqns:
            yield inner
            yield from within(inner)


def in_site(equation: core.JaxprEqn, kind: str = "") -> bool:
    """Whether the equation is part of a site's function: at a site of this kind, or at any."""
    return f"{SITE_SCOPE}_{kind}" in str(equation.source_info.name_stack)


@dataclass(frozen=True)
class Rewrite:
    """Replaces each equation that `matches` with a call of `replacement(*operands, **parameters)`."""

    matches: Callable[[core.JaxprEqn], bool]
    replacement: Callable[..., jax.Array]

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, with the replacement made in all that it computes."""
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = core.jaxpr_as_fun(self.of(traced))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def of(self, value: Any) -> Any:
        """Rewrite a jaxpr, or the jaxprs in an equation's parameter. Loops and calls keep their structure."""
        if isinstance(value, core.Jaxpr):
            return value.replace(eqns=list(map(self._equation, value.eqns)))
        if isinstance(value, core.ClosedJaxpr):
            return value.replace(jaxpr=self.of(value.jaxpr))
        return tuple(map(self.of, value)) if type(value) is tuple else value

    def _equation(self, equation: Any) -> Any:
        if not self.matches(equation):
            if not any(map(self.matches, within(equation))):
                return equation  # JAX's caches know an unchanged body by its identity.
            return equation.replace(params={name: self.of(value) for name, value in equation.params.items()})
        operands = (jax.ShapeDtypeStruct(operand.aval.shape, operand.aval.dtype) for operand in equation.invars)
        (call,) = jax.make_jaxpr(jax.jit(functools.partial(self.replacement, **equation.params)))(*operands).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info)


def replacing_convolutions(replacement: Callable[..., jax.Array]) -> Rewrite:
    return Rewrite(lambda equation: equation.primitive.name == CONVOLUTION, replacement)


def depending_on(jaxpr: core.Jaxpr, inputs: Sequence[Any]) -> set[int]:
    """Return the `id` of each of these variables, and of every variable that is computed from any of them."""
    found = set(map(id, inputs))
    for equation in jaxpr.eqns:
        if any(id(variable) in found for variable in equation.invars):
            found.update(map(id, equation.outvars))
    return found


def part_of(jaxpr: core.Jaxpr, equations: Sequence[Any], results: Sequence[Any]) -> core.ClosedJaxpr:
    """Return a function of the equations that `results` need. Its arguments are what they read and do not compute."""
    needed, kept = {id(variable): variable for variable in results}, []
    for equation in reversed(equations):
        if [needed.pop(id(variable)) for variable in equation.outvars if id(variable) in needed] or equation.effects:
            kept.append(equation)
            needed |= {id(variable): variable for variable in equation.invars}
    arguments = [variable for variable in needed.values() if not isinstance(variable, core.Literal)]
    return core.ClosedJaxpr(jaxpr.replace(constvars=[], invars=arguments, outvars=results, eqns=kept[::-1]), [])


def recomputed(traced: core.ClosedJaxpr) -> Callable[..., list[Any]]:
    """Return the traced function in a form whose backward pass computes each block again.

    The blocks are those that the model declares, and each site outside them counts as one. The program is cut between
    one block and the next where it holds the fewest bytes, which in a residual network is the stream alone.

    Args:
        traced: A forward pass whose only arguments are the model's inputs.
    """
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
                equations = [_recomputed_inside(equation, signals) for equation in equations]
            block = part_of(jaxpr, equations, results)
            function = core.jaxpr_as_fun(block)
            if not is_container and any(map(_is_marked, equations)):
                function = jax.checkpoint(function)
            known |= zip(map(id, results), function(*(known[id(v)] for v in block.jaxpr.invars)), strict=True)
        return [v.val if isinstance(v, core.Literal) else known[id(v)] for v in jaxpr.outvars]

    return run


def _cuts(jaxpr: Any, signals: set[int], last_use: dict[int, int]) -> list[int]:
    """Return the index of each equation that begins a block, followed by the number of equations."""
    changes = [0] * (len(jaxpr.eqns) + 2)
    for index, equation in enumerate(jaxpr.eqns):
        for variable in equation.outvars:
            if id(variable) in signals and id(variable) in last_use:
                size = variable.aval.size * variable.aval.dtype.itemsize
                changes[index + 1] += size
                changes[last_use[id(variable)] + 1] -= size
    held = list(itertools.accumulate(changes))
    marked = [index for index, equation in enumerate(jaxpr.eqns) if _is_marked(equation)]
    cuts = {0, len(jaxpr.eqns)}
    blocks = [mark if (mark := _mark(equation)) != SITE_SCOPE else None for equation in jaxpr.eqns] + [None]
    for index, following in itertools.pairwise([*marked, len(jaxpr.eqns)]):
        if _holds_blocks(jaxpr.eqns[index]):
            cuts |= {index, index + 1}
        if following > index + 1 or blocks[index] != blocks[following]:
            cuts.add(min(range(index + 1, following + 1), key=held.__getitem__))
    return sorted(cuts)


def _mark(equation: Any) -> str | None:
    """The name of the outermost declared block or site that the equation itself lies in."""
    found = _MARK.search(str(equation.source_info.name_stack))
    return found[0] if found else None


def _is_marked(equation: Any) -> bool:
    """Whether the equation lies in a declared block or a site, or has one in its body."""
    return any(map(_mark, (equation, *within(equation))))


def _holds_blocks(equation: Any) -> bool:
    """Whether the equation is a loop or a compiled call of the model's own, with blocks or sites inside."""
    return equation.primitive.name in ("scan", "jit") and not _mark(equation) and _is_marked(equation)


def _recomputed_inside(equation: Any, signals: set[int]) -> Any:
    """Rematerialise inside such an equation. Each trip of a loop is a block, and a call is cut like a whole model."""
    body = equation.params["jaxpr"]
    if equation.primitive.name == "scan":
        function = jax.checkpoint(core.jaxpr_as_fun(body), prevent_cse=False)
    else:
        pairs = zip(equation.invars, body.jaxpr.invars, strict=True)
        function = _by_blocks(body, [inner for outer, inner in pairs if id(outer) in signals])
    return equation.replace(params=equation.params | {"jaxpr": jax.make_jaxpr(function)(*body.in_avals)})


_ELEMENTWISE = {"add", "sub", "mul", "div", "neg", "max", "min", "tanh", "logistic", "convert_element_type"}
"""The operations that may follow the head's product: a bias, a scale, a soft cap and a change of dtype."""


@dataclass(frozen=True)
class OutputLayer:
    """A model's last matrix product and the elementwise operations after it, to apply to a few rows at a time.

    If the model ends in another way, this holds only its last elementwise operations, or nothing.
    """

    steps: tuple[tuple[Any, int], ...]
    """The equations in order, each with the index of the operand that takes the previous one's result."""

    def __call__(self, features: jax.Array, weights: Sequence[jax.Array]) -> jax.Array:
        """Map features of shape (..., width) to outputs of shape (..., out_dim)."""
        rows, others = features.reshape(-1, features.shape[-1]), iter(weights)
        for equation, position in self.steps:
            operands, params = [], equation.params
            for index, operand in enumerate(equation.invars):
                if index == position:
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
    """Take the output layer off a traced function, whose last argument is a model's input and first result its output.

    Returns:
        The rest of the function, and the layer. The rest returns the features in place of the output, then the
        function's other results, and then the layer's weights.
    """
    jaxpr = traced.jaxpr
    signals = depending_on(jaxpr, jaxpr.invars[-1:])
    makers = {id(variable): equation for equation in jaxpr.eqns for variable in equation.outvars}
    features = jaxpr.outvars[0]
    steps: list[tuple[Any, int]] = []
    while (equation := makers.get(id(features))) and (position := _signal_operand(equation, signals)) is not None:
        features = equation.invars[position]
        if equation.primitive.name != "reshape":
            steps.insert(0, (equation, position))
        if equation.primitive.name == "dot_general":
            break
    weights = [
        operand
        for equation, position in steps
        for index, operand in enumerate(equation.invars)
        if index != position and not isinstance(operand, core.Literal)
    ]
    rest = part_of(jaxpr, jaxpr.eqns, [features, *jaxpr.outvars[1:], *weights]).jaxpr
    return traced.replace(jaxpr=rest.replace(constvars=jaxpr.constvars, invars=jaxpr.invars)), OutputLayer(tuple(steps))


def _signal_operand(equation: Any, signals: set[int]) -> int | None:
    """Return the index of the operand that depends on the input, if the equation acts row by row."""
    positions = [index for index, operand in enumerate(equation.invars) if id(operand) in signals]
    if len(positions) != 1:
        return None
    name, result = equation.primitive.name, equation.outvars[0].aval.shape
    signal = equation.invars[positions[0]].aval.shape
    others = [operand.aval.shape for index, operand in enumerate(equation.invars) if index != positions[0]]
    if name == "dot_general":
        (contracted, _), (batch, _) = equation.params["dimension_numbers"]
        fits = positions == [0] and tuple(contracted) == (len(signal) - 1,) and not batch and len(others[0]) == 2
    elif name == "reshape":
        fits = signal[-1:] == result[-1:] and equation.params["dimensions"] is None
    else:
        fits = name in _ELEMENTWISE and signal == result and all(math.prod(shape[:-1]) == 1 for shape in others)
    return positions[0] if fits else None
