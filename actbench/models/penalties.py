"""Penalties: scalars that a model adds to its training loss from anywhere in its forward pass.

`penalty` leaves a mark in the traced program and computes nothing, so a model that is evaluated or exported needs no
change. `collected` runs that program and returns the marked values beside its results. No array can be handed out of a
`scan`, a `jit` or a `remat` in any other way.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from actbench.errors import InputError
from actbench.models.rewriting import part_of, within

Penalties = dict[str, jax.Array]
"""The total of each penalty as a float32 scalar, by name."""
T = TypeVar("T")

_MARK = core.Primitive("actbench_penalty")
_MARK.multiple_results = True
_MARK.def_impl(lambda value, name: [])
_MARK.def_abstract_eval(lambda value, name: [])
mlir.register_lowering(_MARK, lambda context, value, name: [])
ad.primitive_jvps[_MARK] = lambda primals, tangents, name: (_MARK.bind(*primals, name=name), [])
batching.fancy_primitive_batchers[_MARK] = lambda axis, values, axes, name: (_MARK.bind(values[0].sum(), name=name), [])

_is_building = contextvars.ContextVar("is_building", default=False)


def penalty(name: str, value: jax.Array | float) -> None:
    """Add a number to the training loss, and to no reported loss. Call it while the model is called.

    Args:
        name: What the penalty is for. The values of all calls add up, also over the trips of a `scan` and over an axis
            that `vmap` maps.
        value: A real scalar, which includes any coefficient.
    """
    if not isinstance(name, str):
        raise InputError('a penalty has a name and a value, as in act.penalty("l1", 0.01 * jnp.abs(h).mean())')
    if jnp.shape(value) or jnp.iscomplexobj(value):
        found = f"has shape {jnp.shape(value)}. Take its mean or its sum" if jnp.shape(value) else "is complex"
        raise InputError(f"its penalty {name} must be one real number, and {found}")
    if _is_building.get():
        raise InputError(f"its penalty {name} is given while the model is built, and would never train. Use __call__.")
    _MARK.bind(jnp.asarray(value, jnp.float32), name=name)


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Within this context a model is built and not called, so a penalty is refused."""
    token = _is_building.set(True)
    try:
        yield
    finally:
        _is_building.reset(token)


def names_in(equation: core.JaxprEqn) -> list[str]:
    """Return the names of the penalties that an equation marks, or that its body does."""
    return [each.params["name"] for each in (equation, *within(equation)) if each.primitive is _MARK]


def collected(function: Callable[..., T], *args: Any) -> tuple[T, Penalties]:
    """Return `function(*args)`, and the penalties that it gives."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    results, penalties = _run(traced, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results), penalties


def _run(traced: core.ClosedJaxpr, *args: Any) -> tuple[list[Any], Penalties]:
    """Evaluate a jaxpr. Its equations keep their scopes, by which blocks and sites are known."""
    jaxpr, totals = traced.jaxpr, dict[str, jax.Array]()
    known = dict(zip(map(id, (*jaxpr.constvars, *jaxpr.invars)), (*traced.consts, *args), strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [each.val if isinstance(each, core.Literal) else known[id(each)] for each in variables]

    for has_penalties, group in itertools.groupby(jaxpr.eqns, lambda equation: bool(names_in(equation))):
        equations = list(group)
        if not has_penalties:
            made = [variable for equation in equations for variable in equation.outvars]
            plain = part_of(jaxpr, equations, made)
            known |= zip(map(id, made), core.jaxpr_as_fun(plain)(*read(plain.jaxpr.invars)), strict=True)
            continue
        for equation in equations:
            scope = str(equation.source_info.name_stack)
            with jax.named_scope(scope) if scope else contextlib.nullcontext():
                results, found = _with_penalties(equation, read(equation.invars))
            known |= zip(map(id, equation.outvars), results, strict=True)
            for name, value in found.items():
                totals[name] = totals[name] + value if name in totals else jnp.asarray(value, jnp.float32)
    return read(jaxpr.outvars), totals


def _with_penalties(equation: Any, operands: list[Any]) -> tuple[list[Any], Penalties]:
    """Evaluate a mark, or a loop, a branch or a call that has one in its body."""
    params, kind = equation.params, equation.primitive.name
    if equation.primitive is _MARK:
        return [], {params["name"]: operands[0]}
    if kind == "jit":
        return jax.jit(functools.partial(_run, params["jaxpr"]))(*operands)
    if kind == "remat2":
        body = functools.partial(_run, core.ClosedJaxpr(params["jaxpr"], []))
        return jax.checkpoint(body, prevent_cse=params["prevent_cse"], policy=params["policy"])(*operands)
    if kind == "scan":
        return _scanned(operands, **params)
    if kind == "cond":
        zeros = dict.fromkeys(names_in(equation), jnp.float32(0))

        def branch(traced: core.ClosedJaxpr, *args: Any) -> tuple[list[Any], Penalties]:
            results, found = _run(traced, *args)
            return results, zeros | found

        return jax.lax.switch(
            operands[0], [functools.partial(branch, each) for each in params["branches"]], *operands[1:]
        )
    raise InputError(
        f"its penalty {names_in(equation)[0]} is given inside a {kind.removesuffix('_call')}, which it cannot leave. "
        "Return the number from there, and call act.penalty outside."
    )


def _scanned(
    operands: list[Any], jaxpr: core.ClosedJaxpr, num_consts: int, num_carry: int, **options: Any
) -> tuple[list[Any], Penalties]:
    fixed, varying = operands[:num_consts], operands[num_consts:]

    def trip(carry: list[Any], slices: list[Any]) -> tuple[list[Any], Any]:
        results, found = _run(jaxpr, *fixed, *carry, *slices)
        return results[:num_carry], (results[num_carry:], found)

    carry, (stacked, found) = jax.lax.scan(trip, varying[:num_carry], varying[num_carry:], **options)
    return [*carry, *stacked], {name: values.sum() for name, values in found.items()}
