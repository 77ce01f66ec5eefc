"""Evaluates a `Translation` with JAX, and makes an activation's `Definition` of it.

The derivative is never JAX's own. It is the backward pass that PyTorch ran, so corners, masks and custom rules come out
as they do there. Higher derivatives are those of that first derivative.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from actbench.activations import catalogue
from actbench.activations.definition import Definition, Knob
from actbench.activations.numerics import wide
from actbench.errors import InputError
from actbench.records import digest
from actbench.records.translation import COTANGENT, LEAVES, Translation

REVISION = 1
"""Part of every import's run ID. Increase it when a change makes the same translation give other results."""
FAMILY = "torch"
"""The name that run IDs give every imported activation, whatever its own."""
Function = Callable[..., Any]


def _slope(function: Function) -> Function:
    return lambda z: jax.jvp(function, (z,), (jnp.ones_like(z),))[1]


def _power(base: Array, exponent: Array) -> Array:
    is_whole = isinstance(exponent, np.ndarray) and exponent.ndim == 0 and abs(exponent) <= 64 and exponent % 1 == 0
    return lax.integer_pow(base, int(exponent)) if is_whole else jnp.power(base, exponent)


def _named(library: Any, names: str) -> dict[str, Function]:
    return {name: getattr(library, name) for name in names.split()}


_BUILT_INS = _named(catalogue, "sigmoid silu gelu gelu_tanh mish")
"""PyTorch's fused functions run as the built-ins do, so that their step times compare fairly."""
INEXACT = {
    **_BUILT_INS,
    **{f"{name}_slope": _slope(function) for name, function in _BUILT_INS.items()},
    **_named(lax, "exp expm1 log log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"),
    **_named(lax, "erf erfc lgamma digamma bessel_i0e bessel_i1e"),
    **_named(jnp, "exp2 log2 log10"),
    "erfinv": lax.erf_inv,
}
"""The functions of one number that two libraries may round differently."""
REDUCTIONS = _named(jnp, "sum amax amin")
"""The operators that reduce the channels of one example."""
_UNARY = {
    **INEXACT,
    **REDUCTIONS,
    **_named(jnp, "abs floor ceil round trunc isnan signbit logical_not"),
    "neg": jnp.negative,
    "sign": lambda z: jnp.where(jnp.isnan(z), 0, jnp.sign(z)),
    "bfloat16": lambda z: lax.reduce_precision(z, 8, 7),
    "float16": lambda z: z.astype(jnp.float16).astype(z.dtype),
    "float64": lambda z: z,  # It only marks where the original widens a number.
}
_BINARY = {
    **_named(jnp, "add maximum minimum atan2 hypot fmod remainder logical_and logical_or logical_xor"),
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "pow": _power,
    "polygamma": lambda order, z: lax.polygamma(*jnp.broadcast_arrays(order, z)),
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}
_FUNCTIONS: dict[str, Any] = {**_UNARY, **_BINARY, "where": jnp.where}
OPERANDS = {"nan": 0, "inf": 0, "width": 0, **dict.fromkeys(_UNARY, 1), **dict.fromkeys(_BINARY, 2), "where": 3}
"""The number of operands of each operator. Most are named after the PyTorch function that they stand for."""


def definition_of(translation: Translation, name: str | None = None) -> Definition:
    """Return the activation that a translation describes, with its parameters as learned knobs."""
    operators = {str(node[0]) for node in translation.nodes}
    for operator, *operands in translation.nodes:
        if operator not in LEAVES and OPERANDS.get(str(operator)) != len(operands):
            raise InputError(
                f"the stored translation of {translation.name} has an operator that this version lacks: {operator} "
                f"of {len(operands)} operands. Upgrade actbench, or run the study's config to import it again."
            )
    parameters, is_gated = translation.parameters, len(translation.inputs) == 2
    per_channel = any(parameter.per_channel for parameter in parameters.values())
    scalars = tuple(key for key, parameter in parameters.items() if not parameter.per_channel)
    graph = translation.model_dump(mode="json", include={"inputs", "nodes", "value", "gradients"})
    shared = scalars if per_channel or mixes_channels(translation) else ()
    built_ins = {
        key: catalogue.ACTIVATIONS.builtin[key].revision for key in _BUILT_INS if {key, f"{key}_slope"} & operators
    }
    halves = f", with the {translation.gate} half of its channels as g" if translation.gate else ""
    return Definition(
        name or translation.name,
        _functions.setdefault(digest(graph), function_of(translation)),
        {key: Knob(parameter.start) for key, parameter in parameters.items()},
        kind="gated" if is_gated else "vector" if operators & {*REDUCTIONS, "profile"} else "pointwise",
        gated=is_gated,
        learn=bool(parameters),
        per_channel=per_channel,
        scalars=shared,
        doc=f"{translation.name}, imported from PyTorch{halves}",
        alias_of=FAMILY,
        revision=digest([REVISION, built_ins, graph, shared]),
        translation=translation,
    )


_functions: dict[str, Function] = {}
"""One function for each graph, because compiled programs are cached by their function."""


def mixes_channels(translation: Translation) -> bool:
    return any(node[0] in REDUCTIONS for node in translation.nodes)


def function_of(translation: Translation, rounding: Callable[[int, Array], Array] | None = None) -> Function:
    """Return the JAX function of the inputs and knobs. It computes in float32 or better, and keeps the inputs' dtype.

    `rounding` is given each node's index and result, and returns the result to go on with.
    """
    names = (*translation.inputs, *translation.parameters)

    def run(results: Sequence[int], primals: Sequence[Array], cotangent: Any = 1.0) -> list[Array]:
        dtype = wide(primals[0])
        leaves = {name: primal.astype(dtype) for name, primal in zip(names, primals, strict=True)}
        leaves[COTANGENT] = jnp.asarray(cotangent, dtype)
        return _evaluate(translation, results, leaves, rounding)

    def partials(results: Sequence[int], *primals: Array) -> list[Array]:
        return [jnp.broadcast_to(each, primals[0].shape) for each in run(results, primals)]

    @jax.custom_jvp
    def core(*primals: Array) -> Array:
        return partials([translation.value], *primals)[0].astype(primals[0].dtype)

    @functools.partial(core.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        z, moving = primals[0], {n: t for n, t in zip(names, tangents, strict=True) if not isinstance(t, SymbolicZero)}
        results, given = [translation.gradients[name] for name in moving], list(moving.values())
        if not mixes_channels(translation):
            slopes = _elementwise(functools.partial(partials, results))(*primals)
            terms = [(slope.astype(t.dtype) * t).astype(z.dtype) for slope, t in zip(slopes, given, strict=True)]
            return core(*primals), functools.reduce(jnp.add, terms)

        def backward(cotangent: Array) -> list[Array]:
            gradients = run(results, primals, cotangent)
            return [_summed_to(gradient, t.shape).astype(t.dtype) for gradient, t in zip(gradients, given, strict=True)]

        # The backward pass is linear in its cotangent, so its transpose is the forward derivative.
        return core(*primals), jax.vjp(backward, jnp.zeros_like(z))[1](given)[0]

    def function(*arrays: Array, **knobs: Any) -> Array:
        return core(*arrays, *(jnp.asarray(knobs[name], wide(arrays[0])) for name in translation.parameters))

    return function


def _evaluate(
    translation: Translation, results: Sequence[int], leaves: Mapping[Any, Array], rounding: Function | None
) -> list[Array]:
    """Compute the nodes with the indices `results`, and only those that they need."""
    nodes: Sequence[Any] = translation.nodes
    z = leaves[translation.inputs[0]]
    needed, width = set(results), z.shape[-1] if z.ndim else 1
    for index in reversed(range(len(nodes))):
        if index in needed and nodes[index][0] not in LEAVES:
            needed.update(nodes[index][1:])

    def number(value: Any) -> Any:
        with np.errstate(over="ignore"):
            return value.astype(z.dtype) if isinstance(value, Array) else np.asarray(value, z.dtype)

    values: dict[int, Any] = {}
    for index in sorted(needed):
        operator, *operands = nodes[index]
        if operator in ("input", "knob"):
            values[index] = leaves[operands[0]]
        elif operator == "profile":
            values[index] = number(np.array(operands)[(2 * np.arange(width) + 1) * len(operands) // (2 * width)])
        elif operator == "const" or not operands:
            values[index] = number({"nan": math.nan, "inf": math.inf, "width": width}.get(operator) or operands[0])
        elif operator in REDUCTIONS:
            values[index] = REDUCTIONS[operator](
                jnp.broadcast_to(number(values[operands[0]]), z.shape), -1, keepdims=True
            )
        else:
            conditions = len(operands) if operator.startswith("logical") else operator == "where"
            arguments = [values[each] if at < conditions else number(values[each]) for at, each in enumerate(operands)]
            values[index] = _FUNCTIONS[operator](*arguments)
        if rounding:
            values[index] = rounding(index, values[index])
    return [jnp.asarray(number(values[index])) for index in results]


def _elementwise(function: Function) -> Function:
    """Make a function of broadcast arrays take its derivatives in forward mode, whichever mode its caller uses.

    Reverse mode would turn an infinity in a branch that is not selected into NaN, where PyTorch's masks never compute
    that branch.
    """
    wrapped = jax.custom_jvp(function)

    def derivative(at: int, *primals: Array) -> Any:
        return _slope(lambda varied: function(*primals[:at], varied, *primals[at + 1 :]))(primals[at])

    @functools.partial(wrapped.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[list[Array], list[Array]]:
        results = wrapped(*primals)
        totals = [jnp.zeros_like(result) for result in results]
        for at, tangent in enumerate(tangents):
            if not isinstance(tangent, SymbolicZero):
                slopes = _elementwise(functools.partial(derivative, at))(*primals)
                totals = [total + slope * tangent for total, slope in zip(totals, slopes, strict=True)]
        return results, totals

    return wrapped


def _summed_to(array: Array, shape: tuple[int, ...]) -> Array:
    """Sum over the axes along which an array of this shape was broadcast."""
    array = jnp.broadcast_to(array, jnp.broadcast_shapes(array.shape, shape))
    padded = (1,) * (array.ndim - len(shape)) + shape
    return array.sum([axis for axis, size in enumerate(padded) if size == 1]).reshape(shape)
