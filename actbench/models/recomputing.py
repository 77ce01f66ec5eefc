"""Rematerialisation of any model, by cutting its traced program into blocks that the backward pass computes again.

A model does not say where its blocks end, but its program shows it: between one site and the next there is a place
where the least is held, which in a residual network is the stream alone. Only what is held there is kept.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from actbench.models.rewriting import depending_on, part_of
from actbench.models.sites import SITE_SCOPE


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
