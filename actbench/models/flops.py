"""Counts the FLOPs of a jaxpr, and names the operations in it that are costly and cannot be counted.

Matrix products and convolutions are counted. Operations whose work is about proportional to the size of their arrays
count as nothing. Every other primitive is uncounted, so one that JAX or a user adds is never taken as free.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import core

from actbench.models.layers import SITE_SCOPE
from actbench.models.rewriting import CONVOLUTION, PRODUCTS, product_axes

_FUSED_ATTENTION = {"dot_product_attention_fwd_wrapper": 2, "dot_product_attention_bwd_wrapper": 4}
"""cuDNN's calls, which a user's model may make, and the matrix products that each stands for."""
_CHEAP = {
    "arithmetic": """abs add add_any and cbrt ceil clamp clz complex conj div eq eq_to floor ge gt imag integer_pow
        is_finite le le_to lt lt_to max min mul mulhi ne neg nextafter not or population_count pow real rem round rsqrt
        select_n shift_left shift_right_arithmetic shift_right_logical sign sqrt square sub xor""",
    "functions": """acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cos cosh digamma erf erf_inv erfc exp
        exp2 expm1 igamma igamma_grad_a igammac lgamma log log1p logistic polygamma regularized_incomplete_beta sin sinh
        tan tanh zeta""",
    "reductions": """approx_top_k argmax argmin cumlogsumexp cummax cummin cumprod cumsum reduce reduce_and reduce_max
        reduce_min reduce_or reduce_prod reduce_sum reduce_window reduce_window_max reduce_window_min reduce_window_sum
        reduce_xor select_and_gather_add select_and_scatter select_and_scatter_add sort top_k""",
    "moving data": """addupdate bitcast_convert_type broadcast_in_dim concatenate convert_element_type copy device_put
        dynamic_slice dynamic_update_slice empty empty2 empty_ref free_ref freeze from_edtype gather get iota new_ref
        pad reduce_precision reshape rev scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub slice split
        squeeze stack swap tile to_edtype transpose unstack zeros_like""",
    "random numbers": """random_bits random_clone random_fold_in random_gamma random_seed random_split random_unwrap
        random_wrap rng_bit_generator rng_uniform threefry2x32""",
    "devices": """all_gather all_gather_invariant all_to_all axis_index layout_constraint pbroadcast platform_index pmax
        pmin ppermute psum psum_invariant pvary ragged_all_to_all reduce_scatter reshard shard_alike
        sharding_constraint""",
    "markers": """after_all check create_token debug_callback debug_print name optimization_barrier stage stop_gradient
        xla_metadata_value""",
    "calls, whose bodies are counted": """call closed_call composite compute_on cond custom_jvp_call custom_vjp_call
        custom_vmap_call eval_jaxpr jit remat2 remat_opt scan shard_map while xla_metadata_call""",
}
_KNOWN = {*PRODUCTS, CONVOLUTION, *_FUSED_ATTENTION, *" ".join(_CHEAP.values()).split()}
_COUNTING = "actbench_counting_{}_of_{}"


def counting(rows: int, padded: int) -> Any:
    """Return a context whose products count for `rows` in every `padded` rows, and so do those of their gradients.

    The padding depends on the device, and a count must not.
    """
    return jax.named_scope(_COUNTING.format(rows, padded))


class Operation(NamedTuple):
    """An equation, with how often it runs and the names of the scopes that it lies in."""

    equation: Any
    trips: int
    scopes: str

    @property
    def flops(self) -> int:
        """The FLOPs of all its trips, without those of the equations in its body. A multiply-add is two."""
        if not (own := _own_flops(self.equation)):
            return 0
        rows, padded = map(int, [(1, 1), *re.findall(_COUNTING.format(*[r"(\d+)"] * 2), self.scopes)][-1])
        return self.trips * own * rows // padded


def operations(jaxpr: core.Jaxpr, trips: int = 1, scopes: str = "") -> Iterator[Operation]:
    """Yield the equations of a jaxpr at any depth. Of a `cond`, only the costliest branch runs."""
    for equation in jaxpr.eqns:
        operation = Operation(equation, trips, f"{scopes}/{equation.source_info.name_stack}")
        yield operation
        name, params = equation.primitive.name, equation.params
        bodies = list(core.jaxprs_in_params(params)) if name in _KNOWN else []
        if name == "cond":
            bodies = [max(bodies, key=lambda body: (bool(uncounted(operations(body))), flops(body)))]
        repeats = params["length"] if name == "scan" else 1
        if name == "shard_map":
            repeats = math.prod(params["mesh"].shape[axis] for axis in params["manual_axes"])
        for body in bodies:
            yield from operations(body, trips * repeats, operation.scopes)


def flops(jaxpr: core.Jaxpr) -> int:
    """Return the FLOPs of a jaxpr's matrix products and convolutions. A loop's body counts once for each trip."""
    return sum(operation.flops for operation in operations(jaxpr))


def uncounted(found: Iterable[Operation]) -> tuple[str, ...]:
    """Name the operations that make a count too low. Those of an activation do not, since no count includes it."""
    names = set()
    for equation in (operation.equation for operation in found if SITE_SCOPE not in operation.scopes):
        name = equation.primitive.name
        if name == "while" and any(map(flops, core.jaxprs_in_params(equation.params))):
            names.add("while_loop")
        elif name not in _KNOWN and equation.outvars:  # A callback that returns nothing only logs.
            names.add(name)
    return tuple(sorted(names))


def _own_flops(equation: Any) -> int:
    name = equation.primitive.name
    if name not in (*PRODUCTS, CONVOLUTION, *_FUSED_ATTENTION):
        return 0
    left, right = (operand.aval.shape for operand in equation.invars[:2])
    if name in _FUSED_ATTENTION:
        keys = right[-2] if equation.params["layout"] else right[-3]  # Layout 0 has the length before the heads.
        return _FUSED_ATTENTION[name] * 2 * math.prod(left) * keys
    outputs = math.prod(right[axis] for axis in product_axes(equation, 1).free)
    if name in PRODUCTS:  # In a ragged product too, each number on the left meets one row of one matrix.
        return 2 * math.prod(left) * outputs
    # A transposed convolution dilates its input, and the zeros between are never multiplied.
    results = math.prod(equation.outvars[0].aval.shape)
    return 2 * results * (math.prod(right) // outputs) // math.prod(equation.params["lhs_dilation"])
