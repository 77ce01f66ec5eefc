"""Counts of a training step, read from its jaxpr so that they are the same on every backend."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core

from actbench.errors import InputError
from actbench.models.network import Network, Weights
from actbench.models.sites import Site, observing


@dataclass(frozen=True)
class Counts:
    params: int
    flops: int
    """Of the matrix products and convolutions in one forward and backward pass; a multiply-add is two."""
    sites: int
    """Calls of the activation in one forward pass."""
    out_shape: tuple[int, ...]
    work_bytes: int
    """The size of all intermediate results: an upper bound on a step's working memory."""


def count(network: Network, batch: jax.ShapeDtypeStruct) -> Counts:
    """Trace one training step on a batch of inputs."""
    sites, shapes = [], []

    def note(site: Site, z: jax.Array) -> jax.Array:
        sites.append(site)
        return z

    def total(params: jax.Array, state: list[jax.Array], x: jax.Array) -> jax.Array:
        outputs, _ = network.apply(Weights(params, state), x, train=True)
        shapes.append(outputs.shape)
        return outputs.sum()

    with observing(note):
        jaxpr = jax.make_jaxpr(jax.value_and_grad(total))(*network.abstract_weights(), batch).jaxpr
    work = sum(4 * math.prod(getattr(v.aval, "shape", ())) for eqn, _ in _equations(jaxpr) for v in eqn.outvars)
    return Counts(network.size, flops(jaxpr), len(sites), shapes[0], work)


def flops(jaxpr: core.Jaxpr) -> int:
    """Matrix and convolution FLOPs, with the body of a loop counted once per trip."""
    return sum(trips * _own_flops(equation) for equation, trips in _equations(jaxpr))


def _equations(jaxpr: core.Jaxpr, trips: int = 1) -> Iterator[tuple[Any, int]]:
    for equation in jaxpr.eqns:
        yield equation, trips
        inner = list(core.jaxprs_in_params(equation.params))
        name = equation.primitive.name
        if name == "while" and any(map(flops, inner)):
            raise InputError("the FLOPs of a while_loop cannot be counted. Use scan, or fori_loop with fixed bounds.")
        for body in [max(inner, key=flops)] if name == "cond" else inner:
            yield from _equations(body, trips * (equation.params["length"] if name == "scan" else 1))


def _own_flops(equation: Any) -> int:
    name = equation.primitive.name
    if name not in ("dot_general", "conv_general_dilated"):
        return 0
    left, right = (operand.aval.shape for operand in equation.invars[:2])
    outputs = math.prod(equation.outvars[0].aval.shape)
    if name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        return 2 * outputs * math.prod(left[axis] for axis in contracted)
    out_channels = right[equation.params["dimension_numbers"].rhs_spec[0]]
    # The gradient of a strided convolution dilates its input, and the zeros between are never multiplied.
    return 2 * outputs * (math.prod(right) // out_channels) // math.prod(equation.params["lhs_dilation"])
