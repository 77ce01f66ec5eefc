"""Optimisations for GPUs, which change only speed and rounding. `scripts/benchmarks/kernels.py` shows their effect.

Apart from its matrix products, a step takes as long as its kernels need to read and write their arrays. `GpuBackend`
spares the passes over those arrays that XLA would not: here by the form of sums, and in the layers and the loss through
`Kernels.fewest_passes`.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from actbench.models.kernels import Kernels
from actbench.models.rewriting import Rewrite
from actbench.training.compiling import Backend, Loop
from actbench.training.step import Learner, TrainState, train_step
from actbench.training.workload import Workload

_OPTIONS: dict[str, Any] = {"xla_gpu_dot_merger_threshold_mb": 8}
"""XLA merges products that share a factor, and then copies their results apart. That pays only for small ones."""


def _sums_with_products(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Yield the equations, at any depth, that add a dense layer's outputs to an array of three or more axes."""
    products: set[int] = set()
    for equation in jaxpr.eqns:
        for body in core.jaxprs_in_params(equation.params):
            yield from _sums_with_products(body)
        name, takes_product = equation.primitive.name, any(id(operand) in products for operand in equation.invars)
        if name in ("add", "add_any") and takes_product:
            first, second = (operand.aval.shape for operand in equation.invars)
            if first != second:  # It adds a bias.
                products.add(id(equation.outvars[0]))
            elif len(first) > 2:
                yield equation
        elif (name == "reshape" and takes_product) or (name == "dot_general" and _is_dense(equation)):
            products.add(id(equation.outvars[0]))


def _is_dense(product: Any) -> bool:
    return product.invars[1].aval.ndim == 2


def _added_as_matrices(total: jax.Array, term: jax.Array, **_: Any) -> jax.Array:
    """Add in the form that cuBLAS takes into a product without a copy, as a residual branch and its gradient need.

    XLA takes the reshaped `total` for a temporary that the product may overwrite, and must then copy it first. It also
    tries only the first operand, which in a sum of three gradients would be a product that has its addend already.
    """
    shape = math.prod(total.shape[:-1]), total.shape[-1]
    return (term.reshape(shape) + total.reshape(shape)).reshape(total.shape)


class GpuBackend(Backend):
    def compiler_options(
        self, single_threaded: bool = False, minor: bool = False, remat: bool = False
    ) -> dict[str, Any]:
        return _OPTIONS | (super().compiler_options(single_threaded, minor, remat) or {})

    def kernels(self, workload: Workload) -> Kernels:
        return dataclasses.replace(super().kernels(workload), fewest_passes=True)

    def run_steps(self, learner: Learner, state: TrainState, loop: Loop, solo: bool) -> TrainState:
        def step(*args: Any) -> TrainState:
            traced, shapes = jax.make_jaxpr(functools.partial(train_step, learner), return_shape=True)(*args)
            sums = set(map(id, _sums_with_products(traced.jaxpr)))
            rewritten = Rewrite(lambda equation: id(equation) in sums, _added_as_matrices).of(traced)
            results = core.jaxpr_as_fun(rewritten)(*jax.tree.leaves(args))
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        return loop(step, state)
