"""This module holds the functions that a formula may call, and evaluates a tree on floats or on dual numbers.

Dual numbers give forward-mode differentiation, and avoid two sources of NaN in ordinary autodiff. A condition selects a
branch's derivative along with its value, so the other branch may be infinite or undefined. And the chain rule here
takes 0 times infinity to be 0.

At a corner of abs, max, min, clip or relu the derivative is the one from the left, so corners that cancel in the value
cancel in the derivative too. With two inputs it is from the left in g, or in u if the corner does not depend on g.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from actbench.activations.catalogue import ACTIVATIONS, smooth_leaky, tanh
from actbench.activations.numerics import FAR, log_mean_exp, magnitude, normal, with_derivatives
from actbench.formulas.tree import CONDITIONS, GATED_INPUTS, Node, has, in_z


@with_derivatives
def _expm1(u: Array) -> tuple[Array, ...]:
    """Return expm1 with the derivative exp(u). JAX's own is expm1(u) + 1, which rounds to zero in the left tail."""
    return jnp.expm1(u), jnp.exp(u)


@with_derivatives
def _asinh(u: Array) -> tuple[Array, ...]:
    return jnp.arcsinh(u), jax.lax.rsqrt(1 + u * u)


@with_derivatives
def _sech(u: Array) -> tuple[Array, ...]:
    e = jnp.exp(-magnitude(u))
    value = 2 * e / (1 + e * e)
    return value, -value * jnp.tanh(u)


@with_derivatives
def _logcosh(u: Array) -> tuple[Array, ...]:
    size = jnp.abs(u)
    near = jnp.log1p(2 * jnp.sinh(jnp.minimum(size, 1) / 2) ** 2)
    return jnp.where(size < 1, near, size + log_mean_exp(magnitude(2 * u))), tanh(u)


UNARY: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in ("exp", "log", "log1p", "log2", "log10", "sqrt", "cbrt")},
    **{name: getattr(jnp, name) for name in ("abs", "sign", "floor", "ceil", "sin", "cos", "tan", "sinh", "cosh")},
    **{f"a{name}": getattr(jnp, f"arc{name}") for name in ("sin", "cos", "tan", "cosh", "tanh")},
    "expm1": _expm1,
    "sech": _sech,
    "asinh": _asinh,
    "erf": jax.lax.erf,
    "erfc": jax.lax.erfc,
    "Phi": with_derivatives(normal),
}
"""The functions of one number that a formula may call, besides `BUILT_INS`."""
BUILT_INS = {
    name: found
    for name, found in ACTIVATIONS.builtin.items()
    if found.kind == "pointwise" and not (found.gated or found.learn)
}
"""The built-in activations that a formula may call, which are the fixed functions of one number."""
STABLE_FORMS: dict[str, Callable[..., Array]] = {
    "log_cosh": _logcosh,
    "centred_softplus": lambda u: smooth_leaky(jnp.maximum(u, -FAR), a=0.0, tau=1.0),
}
"""Functions that only the rewrite rules introduce. A formula cannot call them by name."""
ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **dict.fromkeys(("logistic", "expit", "sigma", "\N{GREEK SMALL LETTER SIGMA}"), "sigmoid"),
    **dict.fromkeys(("ndtr", "normcdf"), "Phi"),
    "ln": "log",
    "heaviside": "step",
    "maximum": "max",
    "minimum": "min",
    "clamp": "clip",
    "power": "pow",
}
CONSTANTS = {"pi": math.pi, "e": math.e}
_ON_FLOATS: dict[str, Callable[..., float]] = {
    **{name: getattr(math, name) for name in UNARY if hasattr(math, name)},
    "abs": abs,
    "sign": lambda u: (u > 0) - (u < 0),
    "sech": lambda u: 1 / math.cosh(u),
    "Phi": lambda u: math.erfc(-u / math.sqrt(2)) / 2,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": math.pow,
    "neg": operator.neg,
    "max": max,
    "min": min,
}


def constant_value(node: Node) -> float | None:
    """Evaluate a tree of constants. The result is NaN if it is undefined, and None if the tree is not constant."""
    if node.op in ("number", "constant"):
        return CONSTANTS.get(node.value, node.value)
    values = []
    for arg in node.args if node.op in _ON_FLOATS else ():
        if (value := constant_value(arg)) is None:
            return None
        values.append(value)
    try:
        return float(_ON_FLOATS[node.op](*values)) if values else None
    except (ArithmeticError, ValueError):
        return math.nan


class Dual(NamedTuple):
    """A value with its derivatives."""

    value: Array
    derivatives: Mapping[str, Any] = {}
    """The derivative in each input and knob that is wanted, by name. One that is absent is 0."""


Leaves = Mapping[str, Dual]
Integrals = Mapping[Node, Callable[[Leaves, str], Dual]]
"""For each integral in a tree, a function of the leaves and the name of the input that it runs along."""


def evaluate(node: Node, leaves: Leaves, integrals: Integrals | None = None, guarded: tuple[str, ...] = ()) -> Dual:
    """Evaluate a stabilised tree at these values of the inputs and the knobs, in the inputs' dtype.

    Autodiff finds no path from an unused branch to the inputs, nor to the `guarded` knobs.
    """

    def at(part: Node, leaves: Leaves = leaves) -> Dual:
        return evaluate(part, leaves, integrals, guarded)

    inputs = ("z",) if "z" in leaves else GATED_INPUTS  # Beside z, a leaf called g or u is a knob.
    dtype = leaves[inputs[0]].value.dtype
    match node.op:
        case "number":
            return Dual(jnp.asarray(node.value, dtype))
        case "z" | "knob":
            return leaves[node.value or "z"]
        case "integral":
            return (integrals or {})[node](leaves, in_z(node.args[0])[0])
        case "where":
            holds, fails = _truth(node.args[0], at)
            # An integral needs its knobs as single numbers, so beside one only the inputs are stopped.
            names = inputs if has(node, "integral") else (*inputs, *guarded)
            first, second = at(node.args[1], _only(holds, leaves, names)), at(node.args[2], _only(fails, leaves, names))
            value = jnp.where(holds, first.value, jnp.where(fails, second.value, jnp.nan))
            return Dual(value, _select(holds, first, second))
        case op if op in CONDITIONS:
            holds, fails = _truth(node, at)
            return Dual(jnp.where(holds | fails, holds.astype(dtype), jnp.nan))
        case "^" if node.args[1].op == "number" and node.args[1].value.is_integer() and abs(node.args[1].value) < 1e6:
            return _differentiated(lambda u: u ** int(node.args[1].value), at(node.args[0]))
    return _apply(node.op, inputs, *map(at, node.args))


def _apply(op: str, inputs: tuple[str, ...], *args: Dual) -> Dual:
    a, b = args[0].value, args[-1].value
    match op:
        case "+":
            return _chain(a + b, args, 1.0, 1.0)
        case "-":
            return _chain(a - b, args, 1.0, -1.0)
        case "neg":
            return _chain(-a, args, -1.0)
        case "*":
            return _chain(a * b, args, b, a)
        case "/":
            return _chain(a / b, args, 1 / b, -(a / b) / b)
        case "^":
            return _chain(a**b, args, _times(b, a ** (b - 1)), _times(a**b, jnp.log(a)))
        case "abs":
            return _apply("max", inputs, args[0], _apply("neg", inputs, args[0]))
        case "max":
            return Dual(jnp.maximum(a, b), _select(_leads(inputs, *args), *args))
        case "min":
            return Dual(jnp.minimum(a, b), _select(_leads(inputs, *args[::-1]), *args))
        case "logaddexp":
            return _chain(jnp.logaddexp(a, b), args, jax.nn.sigmoid(a - b), jax.nn.sigmoid(b - a))
    if definition := BUILT_INS.get(op):

        def function(u: Array, *knobs: Array) -> Array:
            u = jnp.broadcast_to(u, jnp.broadcast_shapes(u.shape, *(knob.shape for knob in knobs)))
            return definition.function(u, **dict(zip(definition.knobs, knobs, strict=False)))

        return _differentiated(function, *args)
    return _differentiated(STABLE_FORMS.get(op) or UNARY[op], *args)


def _differentiated(function: Callable[..., Array], *args: Dual) -> Dual:
    """Apply a JAX function to dual numbers, with partial derivatives from autodiff."""
    values = [arg.value for arg in args]

    def partial(index: int) -> Array:
        def varied(u: Array) -> Array:
            return function(*values[:index], u, *values[index + 1 :])

        return jax.jvp(varied, (values[index],), (jnp.ones_like(values[index]),))[1]

    value = function(*values)
    return _chain(value, args, *(partial(index) if arg.derivatives else 0.0 for index, arg in enumerate(args)))


def _chain(value: Array, args: tuple[Dual, ...], *partials: Any) -> Dual:
    """Apply the chain rule, given an operation's value and its partial derivative in each argument."""
    terms: dict[str, list[Any]] = {}
    for arg, partial in zip(args, partials, strict=True):
        for name, derivative in arg.derivatives.items():
            terms.setdefault(name, []).append(_times(partial, derivative))
    return Dual(value, {name: functools.reduce(operator.add, parts) for name, parts in terms.items()})


def _times(a: Any, b: Any) -> Any:
    """Multiply two derivatives, taking 0 times infinity as 0, as sqrt(max(z, 0)) needs below 0."""
    product = a * b
    if isinstance(a, float) or isinstance(b, float):
        return product
    return jnp.where(jnp.isnan(product) & ((a == 0) | (b == 0)), 0, product)


def _leads(inputs: tuple[str, ...], first: Dual, second: Dual) -> Array:
    """Return whether the first value is the larger. A tie goes to the one that is larger just left of the input.

    Every corner takes that side, so corners that cancel in the value also cancel in the derivative. With two inputs,
    the left of g decides, and then the left of u.
    """
    tie: Any = None
    for name in reversed(inputs):
        ours, theirs = first.derivatives.get(name, 0.0), second.derivatives.get(name, 0.0)
        tie = ours < theirs if tie is None else (ours < theirs) | ((ours == theirs) & tie)
    if isinstance(tie, bool):
        return first.value >= second.value if tie else first.value > second.value
    return (first.value > second.value) | ((first.value == second.value) & tie)


def _select(condition: Array, first: Dual, second: Dual) -> dict[str, Array]:
    def derivative(branch: Dual, name: str) -> Array:
        return jnp.asarray(branch.derivatives.get(name, 0.0), branch.value.dtype)

    return {
        name: jnp.where(condition, derivative(first, name), derivative(second, name))
        for name in {**first.derivatives, **second.derivatives}
    }


def _only(used: Array, leaves: Leaves, names: tuple[str, ...]) -> Leaves:
    """Return the same leaves, with the gradients of the named ones stopped where a branch is not used.

    Higher derivatives come from autodiff, which would otherwise carry a NaN back from the unused branch.
    """
    stopped = dict(leaves)
    for name in names:
        value, derivatives = leaves[name]
        stopped[name] = Dual(jnp.where(used, value, jax.lax.stop_gradient(value)), derivatives)
    return stopped


def _truth(node: Node, at: Callable[[Node], Dual]) -> tuple[Array, Array]:
    """Return masks of where a condition holds and where it fails. At NaN neither is set, so no branch hides it."""
    if node.op == "not":
        return _truth(node.args[0], at)[::-1]
    if node.op in ("and", "or"):
        (holds, fails), (other_holds, other_fails) = (_truth(arg, at) for arg in node.args)
        if node.op == "and":
            return holds & other_holds, fails | other_fails
        return holds | other_holds, fails & other_fails
    a, b = (at(arg).value for arg in node.args)
    if node.op in ("==", "!="):
        equal, unequal = a == b, (a < b) | (a > b)
        return (equal, unequal) if node.op == "==" else (unequal, equal)
    if node.op in (">", ">="):
        a, b = b, a
    return (a < b, a >= b) if node.op in ("<", ">") else (a <= b, a > b)
