"""Counts of a training step, read from its jaxpr so that they are the same on every backend."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from actbench.errors import InputError
from actbench.models.blocks import FEED_FORWARD
from actbench.models.network import Network, Weights
from actbench.models.rewriting import CONVOLUTION, replacing_convolutions
from actbench.models.sites import SITE_SCOPE

CountedLoss = Callable[[Callable[[jax.Array], jax.Array], jax.Array], jax.Array]
"""A loss as a function of the model and a batch of inputs."""
_FUSED_ATTENTION = {"dot_product_attention_fwd_wrapper": 2, "dot_product_attention_bwd_wrapper": 4}
"""cuDNN's calls, which a user's model may make, and the matrix products that each stands for."""


@dataclass(frozen=True)
class Counts:
    params: int
    flops: int
    """The FLOPs of the matrix products and convolutions in one forward and backward pass. A multiply-add is two."""
    feed_forward_params: int
    feed_forward_flops: int
    float32_flops: int
    """The FLOPs of the products whose operands are all float32."""
    has_live_site: bool
    """Whether the output depends on the activation."""
    out_shape: tuple[int, ...]
    work_bytes: int
    """The size of all intermediate results: an upper bound on a step's working memory."""


class _Operation(NamedTuple):
    equation: Any
    trips: int
    scopes: str


def count(network: Network, batch_size: int, loss: CountedLoss | None = None) -> Counts:
    """Trace one training step. Without `loss`, the step calls the model once."""

    def forward(weights: Weights, x: jax.Array) -> jax.Array:
        return network.apply(weights, x, train=True)[0]

    weights, x = network.abstract_weights(), network.model_config.inputs(batch_size)
    traced = jax.make_jaxpr(forward)(weights, x)
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise InputError(
            "it uses a layer or an array that is not an attribute of a module, as in a closure, and so could be "
            "neither trained nor saved"
        )

    def with_loss(loss: CountedLoss) -> core.ClosedJaxpr:
        return jax.make_jaxpr(lambda weights, x: loss(functools.partial(forward, weights), x))(weights, x)

    countable = core.jaxpr_as_fun(replacing_convolutions(_product_like).of(with_loss(loss) if loss else traced))
    step = jax.make_jaxpr(jax.value_and_grad(lambda *args: countable(*jax.tree.leaves(args))[0].sum()))(*weights, x)
    operations = list(_operations(step.jaxpr))
    work = sum(4 * math.prod(getattr(v.aval, "shape", ())) for op in operations for v in op.equation.outvars)
    products = [(op, amount) for op in operations if (amount := op.trips * _own_flops(op.equation))]
    return Counts(
        params=network.size,
        flops=sum(amount for _, amount in products),
        feed_forward_params=network.feed_forward_size,
        feed_forward_flops=sum(amount for op, amount in products if FEED_FORWARD in op.scopes),
        float32_flops=sum(
            amount for op, amount in products if all(v.aval.dtype == jnp.float32 for v in op.equation.invars)
        ),
        has_live_site=_has_live_site(traced.jaxpr),
        out_shape=traced.out_avals[0].shape,
        work_bytes=work,
    )


def flops(jaxpr: core.Jaxpr) -> int:
    """Matrix and convolution FLOPs, with the body of a loop counted once per trip."""
    return sum(operation.trips * _own_flops(operation.equation) for operation in _operations(jaxpr))


def _operations(jaxpr: core.Jaxpr, trips: int = 1, scopes: str = "") -> Iterator[_Operation]:
    for equation in jaxpr.eqns:
        operation = _Operation(equation, trips, f"{scopes}/{equation.source_info.name_stack}")
        yield operation
        inner = list(core.jaxprs_in_params(equation.params))
        name = equation.primitive.name
        if name == "while" and any(map(flops, inner)):
            raise InputError("the FLOPs of a while_loop cannot be counted. Use scan, or fori_loop with fixed bounds.")
        for body in [max(inner, key=flops)] if name == "cond" else inner:
            yield from _operations(body, trips * (equation.params["length"] if name == "scan" else 1), operation.scopes)


def _own_flops(equation: Any) -> int:
    name = equation.primitive.name
    if name in _FUSED_ATTENTION:
        query, key = (operand.aval.shape for operand in equation.invars[:2])
        keys = key[-2] if equation.params["layout"] else key[-3]  # Layout 0 has the length before the heads.
        return _FUSED_ATTENTION[name] * 2 * math.prod(query) * keys
    if name not in ("dot_general", CONVOLUTION):
        return 0
    left, right = (operand.aval.shape for operand in equation.invars[:2])
    outputs = math.prod(equation.outvars[0].aval.shape)
    if name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        return 2 * outputs * math.prod(left[axis] for axis in contracted)
    out_channels = right[equation.params["dimension_numbers"].rhs_spec[0]]
    # A transposed convolution dilates its input, and the zeros between are never multiplied.
    return 2 * outputs * (math.prod(right) // out_channels) // math.prod(equation.params["lhs_dilation"])


def _product_like(lhs: jax.Array, rhs: jax.Array, **conv: Any) -> jax.Array:
    """A matrix product that costs what the convolution costs, and whose gradients cost the same again.

    XLA's own gradient of a convolution has other shapes, which count padding and strides differently.
    """
    result = jax.eval_shape(lambda: jax.lax.conv_general_dilated_p.bind(lhs, rhs, **conv))
    out_channels = rhs.shape[conv["dimension_numbers"].rhs_spec[0]]
    positions = result.size // out_channels // math.prod(conv["lhs_dilation"])
    kernel = rhs.reshape(-1, out_channels)
    return jnp.full(result.shape, (jnp.full((positions, len(kernel)), lhs.sum()) @ kernel).sum(), result.dtype)


def _has_live_site(jaxpr: core.Jaxpr) -> bool:
    """Walk back from the outputs, so that a site whose result is thrown away does not count."""
    needed = {id(variable) for variable in jaxpr.outvars}
    for equation in reversed(jaxpr.eqns):
        if any(id(variable) in needed for variable in equation.outvars):
            inner = core.jaxprs_in_params(equation.params)
            if SITE_SCOPE in str(equation.source_info.name_stack) or any(map(_has_live_site, inner)):
                return True
            needed.update(map(id, equation.invars))
    return False
