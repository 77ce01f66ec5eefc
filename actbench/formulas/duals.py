"""Evaluating a tree together with its derivatives, from the leaves up.

Carrying derivatives forward is what keeps them clean. A condition selects a branch's slope along with its value, so
the other branch may be infinite or undefined, and the chain rule can take 0 times infinity for the 0 that it means.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from actbench.formulas.functions import STABLE_FORMS, UNARY, catalogue
from actbench.formulas.tree import CONDITIONS, Node

_TESTS = {"<": (jnp.less, jnp.greater_equal), "<=": (jnp.less_equal, jnp.greater)}


class Dual(NamedTuple):
    value: Array
    slopes: Mapping[str, Any] = {}
    """The derivative in `z` and in each knob that is wanted. One that is absent is 0."""


Leaves = Mapping[str, Dual]
Integrals = Mapping[Node, Callable[[Leaves], Dual]]


def evaluate(node: Node, leaves: Leaves, integrals: Integrals | None = None) -> Dual:
    """A stabilised tree at these values of `z` and the knobs, in z's dtype."""

    def at(part: Node, leaves: Leaves = leaves) -> Dual:
        return evaluate(part, leaves, integrals)

    dtype = leaves["z"].value.dtype
    match node.op:
        case "number":
            return Dual(jnp.asarray(node.value, dtype))
        case "z" | "knob":
            return leaves[node.value or "z"]
        case "integral":
            return (integrals or {})[node](leaves)
        case "where":
            holds, fails = _truth(node.args[0], at)
            first, second = at(node.args[1], _only(holds, leaves)), at(node.args[2], _only(fails, leaves))
            value = jnp.where(holds, first.value, jnp.where(fails, second.value, jnp.nan))
            return Dual(value, _select(holds, first, second))
        case op if op in CONDITIONS:
            holds, fails = _truth(node, at)
            return Dual(jnp.where(holds | fails, holds.astype(dtype), jnp.nan))
        case "^" if node.args[1].op == "number" and node.args[1].value.is_integer() and abs(node.args[1].value) < 1e6:
            return _differentiated(lambda u: u ** int(node.args[1].value), at(node.args[0]))
    return _apply(node.op, *map(at, node.args))


def _apply(op: str, *args: Dual) -> Dual:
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
            return _apply("max", args[0], _apply("neg", args[0]))
        case "max":
            return Dual(jnp.maximum(a, b), _select(_leads(*args), *args))
        case "min":
            return Dual(jnp.minimum(a, b), _select(_leads(*args[::-1]), *args))
        case "logaddexp":
            return _chain(jnp.logaddexp(a, b), args, jax.nn.sigmoid(a - b), jax.nn.sigmoid(b - a))
    if op in catalogue():
        definition = catalogue()[op]

        def function(u: Array, *knobs: Array) -> Array:
            u = jnp.broadcast_to(u, jnp.broadcast_shapes(u.shape, *(knob.shape for knob in knobs)))
            return definition.function(u, **dict(zip(definition.knobs, knobs, strict=False)))

        return _differentiated(function, *args)
    return _differentiated(STABLE_FORMS.get(op) or UNARY[op].on_arrays, *args)


def _differentiated(function: Callable[..., Array], *args: Dual) -> Dual:
    values = [arg.value for arg in args]

    def partial(index: int) -> Array:
        def varied(u: Array) -> Array:
            return function(*values[:index], u, *values[index + 1 :])

        return jax.jvp(varied, (values[index],), (jnp.ones_like(values[index]),))[1]

    return _chain(function(*values), args, *(partial(index) if arg.slopes else 0.0 for index, arg in enumerate(args)))


def _chain(value: Array, args: tuple[Dual, ...], *partials: Any) -> Dual:
    terms: dict[str, list[Any]] = {}
    for arg, partial in zip(args, partials, strict=True):
        for name, slope in arg.slopes.items():
            terms.setdefault(name, []).append(_times(partial, slope))
    return Dual(value, {name: functools.reduce(operator.add, parts) for name, parts in terms.items()})


def _times(a: Any, b: Any) -> Any:
    """A flat part stays flat whatever is done to it, as in sqrt(max(z, 0)) below 0 and tanh(exp(z)) far above."""
    product = a * b
    if isinstance(a, float) or isinstance(b, float):
        return product
    return jnp.where(jnp.isnan(product) & ((a == 0) | (b == 0)), 0, product)


def _leads(first: Dual, second: Dual) -> Array:
    """Whether the first is the larger, just left of z. All corners take that side, so that they can cancel."""
    tie = first.slopes.get("z", 0.0) < second.slopes.get("z", 0.0)
    if isinstance(tie, bool):
        return first.value >= second.value if tie else first.value > second.value
    return (first.value > second.value) | ((first.value == second.value) & tie)


def _select(condition: Array, first: Dual, second: Dual) -> dict[str, Array]:
    def slope(branch: Dual, name: str) -> Array:
        return jnp.asarray(branch.slopes.get(name, 0.0), branch.value.dtype)

    return {
        name: jnp.where(condition, slope(first, name), slope(second, name))
        for name in {**first.slopes, **second.slopes}
    }


def _only(used: Array, leaves: Leaves) -> Leaves:
    """The same numbers. Autodiff, which takes the second derivative, finds no way back to z from an unused branch."""
    z = leaves["z"]
    return {**leaves, "z": Dual(jnp.where(used, z.value, jax.lax.stop_gradient(z.value)), z.slopes)}


def _truth(node: Node, at: Callable[[Node], Dual]) -> tuple[Array, Array]:
    """Where a condition holds, and where it fails. At NaN it does neither, so that no branch hides a diverged run."""
    if node.op == "not":
        return _truth(node.args[0], at)[::-1]
    if node.op in ("and", "or"):
        (holds, fails), (other_holds, other_fails) = (_truth(arg, at) for arg in node.args)
        return (
            (holds & other_holds, fails | other_fails)
            if node.op == "and"
            else (holds | other_holds, fails & other_fails)
        )
    a, b = (at(arg).value for arg in node.args)
    if node.op in ("==", "!="):
        equal, unequal = a == b, (a < b) | (a > b)
        return (equal, unequal) if node.op == "==" else (unequal, equal)
    if node.op in (">", ">="):
        a, b = b, a
    test, opposite = _TESTS[node.op.replace(">", "<")]
    return test(a, b), opposite(a, b)
