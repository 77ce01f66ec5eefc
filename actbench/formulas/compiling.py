"""From a tree to a JAX function whose derivatives are those that `duals` carries."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from actbench.activations.numerics import wide
from actbench.formulas.duals import Dual, Leaves, evaluate
from actbench.formulas.integral import Integral, integral_at
from actbench.formulas.rewrite import fuse, stabilise
from actbench.formulas.tree import Node, knob_names, walk


def differentiable(rule: Callable[[Leaves], Dual], names: Sequence[str]) -> Callable[..., Array]:
    """A function of the input and these knobs. It computes in float32 or better, and returns the input's dtype."""

    def run(primals: Sequence[Array], wanted: Sequence[str]) -> Dual:
        z, *knobs = primals
        values = zip(("z", *names), (z.astype(wide(z)), *knobs), strict=True)
        return rule({name: Dual(value, {name: 1.0} if name in wanted else {}) for name, value in values})

    @jax.custom_jvp
    def core(z: Array, *knobs: Array) -> Array:
        return jnp.broadcast_to(run((z, *knobs), ()).value, z.shape).astype(z.dtype)

    @functools.partial(core.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        z = primals[0]
        given = {n: t for n, t in zip(("z", *names), tangents, strict=True) if not isinstance(t, SymbolicZero)}
        slopes = run(primals, ["z", *given]).slopes
        terms = [(jnp.asarray(slopes.get(n, 0.0), t.dtype) * t).astype(z.dtype) for n, t in given.items()]
        return core(*primals), jnp.broadcast_to(functools.reduce(jnp.add, terms), z.shape)

    return lambda z, **knobs: core(z, *(jnp.asarray(knobs[name], wide(z)) for name in names))


@functools.lru_cache(maxsize=256)
def compile_formula(tree: Node, start: tuple[tuple[str, float], ...] | None = None) -> Callable[..., Array]:
    """`start` holds the first values of knobs that are learned. Only a numerical integral needs them."""
    stable = prepared(tree)

    def function(z: Array, **knobs: Any) -> Array:
        # A table is made for the values of fixed knobs. Tracing them fails here, so each setting gets its own program.
        tables = integrals(stable, knobs if start is None else dict(start), start is not None)
        return differentiable(lambda leaves: evaluate(stable, leaves, tables), knob_names(tree))(z, **knobs)

    return function


def prepared(tree: Node) -> Node:
    """The tree that is evaluated."""
    return fuse(stabilise(tree))


def integrals(stable: Node, knobs: Mapping[str, Any], learned: bool = False) -> dict[Node, Integral]:
    return {node: integral_at(node.args[0], knobs, learned) for node in walk(stable) if node.op == "integral"}
