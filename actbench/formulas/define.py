"""This module compiles formula("...", knob=value, ...) into a `Definition`, whose function has a custom derivative."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from actbench.activations.declare import SETTINGS, knobs_to_learn, ranged_knob
from actbench.activations.definition import Definition, Knob
from actbench.activations.numerics import wide
from actbench.errors import InputError, unknown
from actbench.formulas.evaluation import BUILT_INS, Dual, Leaves, constant_value, evaluate
from actbench.formulas.integral import Integral, integral_at
from actbench.formulas.parser import parse
from actbench.formulas.rewrite import fuse, stabilise
from actbench.formulas.tree import (
    COMPARISONS,
    GATED_INPUTS,
    Node,
    has,
    in_z,
    input_names,
    knob_names,
    substitute,
    to_text,
    walk,
)
from actbench.formulas.typeset import to_latex, to_mathml
from actbench.records import digest
from actbench.records.manifest import Formula
from actbench.specs import Spec

REVISION = 1
"""Part of every formula's run ID. Increase it when a change makes the same formula give other results."""
_BREAKING = (
    *COMPARISONS,
    *("abs", "max", "min", "sign", "floor", "ceil", "step", "leaky_relu", "elu", "selu", "relu2", "hard_swish"),
)
"""The operations that can put a corner or a jump into a function."""


def define(spec: Spec) -> tuple[Definition, Spec]:
    """Compile a `formula(...)` spec. Return its definition, and a spec of the `SETTINGS` that are given."""
    if len(spec.args) != 1 or not isinstance(text := spec.args[0], str):
        raise InputError('give one formula in quotes, as in formula("z * sigmoid(beta * z)", beta=1.5)')
    values = dict(spec.kwargs)
    settings = {key: values.pop(key) for key in SETTINGS if key in values}
    ranges = _ranges(values.pop("ranges", Spec("dict")))
    tree = parse(text, values, gated=True)
    _check_inputs(tree, values)
    knobs = knobs_of(tree, values, ranges)
    learned = knobs_to_learn(settings.get("learn", False), "formula", knobs)
    if settings.get("per_channel") is True and any(n.op == "integral" and _uses(n, learned) for n in walk(tree)):
        raise InputError("a numerical integral cannot have a knob for each channel. Leave out per_channel.")
    return definition_of(tree, knobs, learned), Spec(spec.name, (), settings)


def _check_inputs(tree: Node, knobs: Collection[str]) -> None:
    inputs = input_names(tree)
    if not has(tree, "z", "integral"):
        raise InputError("the formula does not use its input, z")
    if inputs in (("g",), ("u",)):
        (used,), (other,) = inputs, set(GATED_INPUTS) - set(inputs)
        lack = f"{other} is given a value, which makes it a knob" if other in knobs else f"it does not use {other}"
        raise InputError(
            f"the formula uses {used}, one of the two inputs of a gated unit, but {lack}. Use both, as in "
            f"silu(g) * u, or call a single input z. If {used} is a knob, give it a value: {used}=1"
        )
    if inputs == GATED_INPUTS and any(node.op == "integral" and not input_names(node) for node in walk(tree)):
        raise InputError("in a formula of g and u, an integral's slope must use the input that it runs along")


def _uses(node: Node, knobs: Collection[str]) -> bool:
    return any(name in knobs for name in knob_names(node))


def knobs_of(tree: Node, values: Mapping[str, Any], ranges: Mapping[str, Any]) -> dict[str, Knob]:
    """Build the formula's knobs. One that is passed directly to a built-in is also limited to that built-in's range."""
    for stray in sorted(ranges.keys() - values.keys()):
        raise InputError(f"ranges: {unknown('knob', stray, values)}")
    for unused in sorted(values.keys() - set(knob_names(tree))):
        raise InputError(f"the knob {unused} does not occur in the formula")
    knobs = {}
    for name, value in sorted(values.items()):
        knobs[name] = ranged_knob(name, Knob(0.0).check(name, value), ranges.get(name, (None, None)), name)
    for node in walk(tree):
        inner = BUILT_INS[node.op].knobs if node.op in BUILT_INS else {}
        for (key, needed), arg in zip(inner.items(), node.args[1:], strict=False):
            if (value := constant_value(substitute(arg, values))) is not None:
                needed.check(f"{key} of {node.op}", value)
            if arg.op == "knob":
                own = knobs[arg.value]
                knobs[arg.value] = Knob(own.default, max(own.low, needed.low), min(own.high, needed.high))
    return knobs


def definition_of(tree: Node, knobs: Mapping[str, Knob], learned: Collection[str] = ()) -> Definition:
    """Compile and typeset a tree. `learned` names the knobs that will be learned."""
    values = {key: knob.default for key, knob in knobs.items()}
    stable, gated = prepared(tree), input_names(tree) == GATED_INPUTS
    _check_integrals(stable, values, learned)
    start = tuple((key, values[key]) for key in learned)
    text = to_text(tree)
    learning = "learned" if len(learned) == len(knobs) else f"{' and '.join(learned)} learned"
    written = ", ".join([*(f"{key} = {value:g}" for key, value in values.items()), *[learning] * bool(learned)])
    # A range affects the numbers only through the transform of a learned knob.
    ranges = {key: [knobs[key].low, knobs[key].high] for key in learned}
    return Definition(
        "formula",
        compile_formula(tree, start),
        knobs,
        kind="gated" if gated else "pointwise",
        gated=gated,
        doc=text,
        revision=digest([revision_of(stable), text, ranges]),
        written=Formula(
            text=text, latex=to_latex(tree), mathml=to_mathml(tree), knobs=written, inputs="g, u" if gated else "z"
        ),
    )


def revision_of(*stable: Node) -> list[Any]:
    """Return the revision numbers of the formula compiler and of each built-in that these trees call."""
    ops = {{"centred_softplus": "smooth_leaky"}.get(node.op, node.op) for tree in stable for node in walk(tree)}
    return [REVISION, {name: found.revision for name, found in BUILT_INS.items() if name in ops}]


def _ranges(given: Any) -> dict[str, Any]:
    if not (isinstance(given, Spec) and given.name == "dict" and not given.args):
        raise InputError('write ranges={"a": (0, 1), "tau": (0, None)}')
    return {
        name: tuple(None if end == "inf" else end for end in ends) if isinstance(ends, tuple) else ends
        for name, ends in given.kwargs.items()
    }


def _check_integrals(stable: Node, values: Mapping[str, float], learned: Collection[str]) -> None:
    """Refuse an integral that does not exist, or whose table would not hold while its knobs are learned."""
    for node, table in integrals(stable, values, learned).items():
        if table.flaw is not None:
            place = round(table.flaw, 4) + 0.0
            raise InputError(f"the slope has no integral beyond z = {place:g}: it is undefined or infinite there")
        moving = any(part.op in _BREAKING and _uses(part, learned) for part in walk(node))
        if _uses(node, learned) and (moving or math.isfinite(table.reach)):
            raise InputError(
                "a numerical integral cannot learn its knobs if they can move a break in the slope, or if the slope "
                "oscillates without end. Tune them with tune.knobs instead."
            )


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
        derivatives = run(primals, [*inputs, *given]).derivatives
        terms = [(jnp.asarray(derivatives.get(n, 0.0), t.dtype) * t).astype(z.dtype) for n, t in given.items()]
        return core(*primals), jnp.broadcast_to(functools.reduce(jnp.add, terms), z.shape)

    return lambda *arrays, **knobs: core(*arrays, *(jnp.asarray(knobs[name], wide(arrays[0])) for name in knob_names))


@functools.lru_cache(maxsize=256)
def compile_formula(tree: Node, start: tuple[tuple[str, float], ...] = ()) -> Callable[..., Array]:
    """Compile a tree. `start` names the learned knobs, with the initial values that an integral's table is made for."""
    stable, inputs, learned = prepared(tree), input_names(tree) or ("z",), dict(start)

    def function(*arrays: Array, **knobs: Any) -> Array:
        # An integral's table needs fixed knobs as Python numbers. Tracing them fails here, so each value recompiles.
        tables = integrals(stable, {**knobs, **learned}, learned)

        def rule(leaves: Leaves) -> Dual:
            # If only the inputs are differentiated here, a loss on that derivative may yet be differentiated in a knob.
            guarded = tuple(name for name in learned if leaves[inputs[0]].derivatives and not leaves[name].derivatives)
            result = evaluate(stable, leaves, tables, guarded)
            if len(inputs) > 1 and has(stable, "where"):
                # A condition on one input could select a branch that hides a NaN in the other.
                g, u = (leaves[name].value for name in inputs)
                return result._replace(value=jnp.where(jnp.isnan(g) | jnp.isnan(u), jnp.nan, result.value))
            return result

        return differentiable(rule, knob_names(tree), inputs)(*arrays, **knobs)

    return function


def prepared(tree: Node) -> Node:
    """Apply all rewrites, and return the tree that is evaluated."""
    return fuse(stabilise(tree))


def integrals(stable: Node, knobs: Mapping[str, Any], learned: Collection[str] = ()) -> dict[Node, Integral]:
    """Return a table of areas for each integral in the tree, at these values of the knobs."""
    return {
        node: integral_at(in_z(node.args[0])[1], knobs, _uses(node, learned))
        for node in walk(stable)
        if node.op == "integral"
    }
