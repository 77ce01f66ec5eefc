"""Compiles a formula's tree into a JAX function, whose custom derivative comes from the dual numbers of `duals`."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from actbench.activations.numerics import wide
from actbench.formulas.duals import Dual, Leaves, evaluate
from actbench.formulas.integral import Integral, integral_at
from actbench.formulas.rewrite import fuse, stabilise
from actbench.formulas.tree import Node, has, in_z, input_names, knob_names, walk


def differentiable(
    rule: Callable[[Leaves], Dual], knob_names: Sequence[str], inputs: Sequence[str] = ("z",)
) -> Callable[..., Array]:
    """Make a JAX function of the inputs and knobs. It computes in float32 or better, and returns the inputs' dtype."""
    names = (*inputs, *knob_names)

    def run(primals: Sequence[Array], wanted: Sequence[str]) -> Dual:
        values = zip(names, (value.astype(wide(primals[0])) for value in primals), strict=True)
        return rule({name: Dual(value, {name: 1.0} if name in wanted else {}) for name, value in values})

    @jax.custom_jvp
    def core(*primals: Array) -> Array:
        return jnp.broadcast_to(run(primals, ()).value, primals[0].shape).astype(primals[0].dtype)

    @functools.partial(core.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        z = primals[0]
        given = {n: t for n, t in zip(names, tangents, strict=True) if not isinstance(t, SymbolicZero)}
        slopes = run(primals, [*inputs, *given]).slopes
        terms = [(jnp.asarray(slopes.get(n, 0.0), t.dtype) * t).astype(z.dtype) for n, t in given.items()]
        return core(*primals), jnp.broadcast_to(functools.reduce(jnp.add, terms), z.shape)

    return lambda *arrays, **knobs: core(*arrays, *(jnp.asarray(knobs[name], wide(arrays[0])) for name in knob_names))


@functools.lru_cache(maxsize=256)
def compile_formula(tree: Node, start: tuple[tuple[str, float], ...] = ()) -> Callable[..., Array]:
    """Compile a tree. `start` names the learned knobs, with the initial values that an integral's table is made for."""
    stable, inputs, learned = prepared(tree), input_names(tree) or ("z",), dict(start)

    def function(*arrays: Array, **knobs: Any) -> Array:
        # An integral's table needs fixed knobs as Python numbers. Tracing them fails here, so each value recompiles.
        tables = {
            node: functools.partial(_along, in_z(node.args[0])[0], table)
            for node, table in integrals(stable, {**knobs, **learned}, learned).items()
        }

        def rule(leaves: Leaves) -> Dual:
            # When only the inputs are differentiated here, a loss on that slope may yet be differentiated in a knob.
            guarded = tuple(name for name in learned if leaves[inputs[0]].slopes and not leaves[name].slopes)
            result = evaluate(stable, leaves, tables, guarded)
            if len(inputs) > 1 and has(stable, "where"):
                # A condition on one input could select a branch that hides a NaN in the other.
                g, u = (leaves[name].value for name in inputs)
                return result._replace(value=jnp.where(jnp.isnan(g) | jnp.isnan(u), jnp.nan, result.value))
            return result

        return differentiable(rule, knob_names(tree), inputs)(*arrays, **knobs)

    return function


def _along(name: str, table: Integral, leaves: Leaves) -> Dual:
    """Evaluate an integral, which calls its variable z, from 0 to the input of this name."""
    value, slopes = table({**leaves, "z": leaves[name]})
    return Dual(value, {name if key == "z" else key: slope for key, slope in slopes.items()})


def prepared(tree: Node) -> Node:
    """The tree after all rewrites, which is the one that is evaluated."""
    return fuse(stabilise(tree))


def integrals(stable: Node, knobs: Mapping[str, Any], learned: Collection[str] = ()) -> dict[Node, Integral]:
    """A table for each integral in the tree, at these knobs."""
    return {
        node: integral_at(in_z(node.args[0])[1], knobs, any(name in learned for name in knob_names(node)))
        for node in walk(stable)
        if node.op == "integral"
    }
