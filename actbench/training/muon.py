"""Optax's Muon, with the matrices that a model fuses taken apart, and its work divided among a run's devices.

Hidden matrices are orthogonalised with momentum 0.95 and five Newton-Schulz steps. Embeddings, the head, biases, norms
and knobs get AdamW, which Optax runs there with Nesterov momentum. `consistent_rms=0.2` gives both kinds of update
about one size, so one rate serves both. A first layer on real inputs is hidden, a convolution's kernel is one matrix,
and scanned layers and experts are separate ones.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec

from actbench.config import TrainSettings
from actbench.models import Tree
from actbench.models.fused import Projections
from actbench.models.sharding import by_shares, device_count
from actbench.models.structure import Role

MUON_RMS = 0.2
"""Muon's updates are scaled to about the RMS of AdamW's, so that one learning rate serves both (Liu et al. 2025)."""
_MOST_STACKED = 2**25
"""The most numbers in one device's share of a stack of matrices, unless a single array has more."""


@dataclass(frozen=True)
class Matrix:
    """How Muon reads one array: not at all without a role, as it is, or cut into the projections that it fuses."""

    role: Role | None
    projections: Projections = ()

    @property
    def axes(self) -> Any:
        """Optax's description of what `cut` returns."""
        role = self.role
        if role is None or not self.projections:
            return role and optax.contrib.MuonDimensionNumbers(role.inputs, role.outputs)
        inputs = tuple(axis + sum(other > axis for other in role.outputs) - 1 for axis in role.inputs)
        return [optax.contrib.MuonDimensionNumbers(inputs, -1)] * len(self.projections)

    def cut(self, array: jax.Array) -> Any:
        """Return the array, or one array for each projection, with its outputs on the last axis."""
        if self.role is None or not self.projections:
            return array
        count = len(self.role.outputs)
        moved = jnp.moveaxis(array, self.role.outputs, range(-count, 0))
        ordered = _permuted(moved.reshape(*moved.shape[:-count], -1), np.concatenate(self.projections))
        return jnp.split(ordered, list(itertools.accumulate(map(len, self.projections[:-1]))), axis=-1)

    def join(self, parts: Any, like: jax.Array) -> jax.Array:
        """Undo `cut`."""
        if self.role is None or not self.projections:
            return parts
        outputs = self.role.outputs
        flat = _permuted(jnp.concatenate(parts, axis=-1), np.argsort(np.concatenate(self.projections)))
        moved = flat.reshape(*flat.shape[:-1], *(like.shape[axis] for axis in outputs))
        return jnp.moveaxis(moved, range(-len(outputs), 0), outputs)


def _permuted(array: jax.Array, order: np.ndarray) -> jax.Array:
    return array if (np.diff(order) == 1).all() else array[..., order]


def muon(rate: optax.Schedule, train: TrainSettings, matrices: Tree, stacks: bool) -> optax.GradientTransformation:
    """Return Optax's Muon, which sees each projection of a fused matrix as a matrix of its own.

    Args:
        rate: The learning rate's schedule.
        train: The settings, for the AdamW that updates all other arrays.
        matrices: A tree like the parameters, with a `Matrix` for each.
        stacks: Whether to orthogonalise matrices of one shape together, as a run on several devices always does.
    """
    whole = (_in_stacks if stacks or device_count() > 1 else optax.contrib.muon)(
        rate,
        adam_b1=train.beta1,
        adam_b2=train.beta2,
        muon_weight_dimension_numbers=jax.tree.map(lambda matrix: matrix.axes, matrices),
        consistent_rms=MUON_RMS,
    )

    def cut(tree: Any) -> Tree:
        return jax.tree.map(Matrix.cut, matrices, tree)

    def update(updates: Any, state: optax.OptState, params: Any = None) -> tuple[Tree, optax.OptState]:
        parts, state = whole.update(cut(updates), state, cut(params))
        return jax.tree.map(Matrix.join, matrices, parts, updates), state

    return optax.GradientTransformation(lambda params: whole.init(cut(params)), update)


def _in_stacks(
    rate: optax.Schedule, muon_weight_dimension_numbers: Any, consistent_rms: float, **adam: Any
) -> optax.GradientTransformation:
    """Return `optax.contrib.muon` with the same state and updates, but with Newton-Schulz on stacks of matrices.

    Optax's own launches several kernels for each matrix in each iteration, and repeats all of them on every device.
    """
    axes = muon_weight_dimension_numbers
    # With this preconditioning, no iteration and a rate of -1, a matrix's update is its momentum times `size` below.
    momenta = optax.contrib.muon(
        lambda _: -1.0,
        ns_steps=0,
        preconditioning="schatten",
        adam_learning_rate=rate,
        muon_weight_dimension_numbers=axes,
        consistent_rms=consistent_rms,
        **adam,
    )

    # Without momentum, this is Newton-Schulz alone.
    newton_schulz = optax.contrib.scale_by_muon(
        beta=0.0, nesterov=False, weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(1, 2)
    )

    def orthogonal(stack: jax.Array) -> Any:
        size = consistent_rms * math.sqrt(max(stack.shape[1:]))
        result: Any = newton_schulz.update(stack / size, newton_schulz.init(stack))[0]
        return size * result

    def update(gradients: Any, state: optax.OptState, params: Any = None) -> tuple[Any, optax.OptState]:
        step = optax.tree.get(state, "MuonState").count
        updates, state = momenta.update(gradients, state, params)
        structure: Any = jax.tree.structure(updates)
        arrays = jax.tree.leaves(updates)
        hidden = {index: each for index, each in enumerate(structure.flatten_up_to(axes)) if each}
        stacks = [_as_stack(arrays[index], each) for index, each in hidden.items()]
        for (index, each), stack in zip(hidden.items(), _by_shape(orthogonal, stacks), strict=True):
            # The transpose of a function that only moves numbers is its inverse.
            undo = jax.linear_transpose(functools.partial(_as_stack, numbers=each), arrays[index])
            arrays[index] = -rate(step) * undo(stack)[0]
        return structure.unflatten(arrays), state

    return optax.GradientTransformation(momenta.init, update)


def _as_stack(array: jax.Array, numbers: Any) -> jax.Array:
    """Return an array whose axes Optax's `numbers` describe, with the shape (matrices, inputs, outputs)."""
    inputs, outputs = (np.atleast_1d(axes).tolist() for axes in numbers)
    moved = jnp.moveaxis(array, inputs + outputs, range(-len(inputs + outputs), 0))
    return moved.reshape(-1, *(math.prod(array.shape[axis] for axis in axes) for axes in (inputs, outputs)))


def _by_shape(function: Callable[[jax.Array], jax.Array], stacks: Sequence[jax.Array]) -> list[jax.Array]:
    """Return `function` of each stack. Those of one shape are joined, and each device takes a share of the matrices."""
    alike = collections.defaultdict(list)
    for index, stack in enumerate(stacks):
        alike[stack.shape].append(index)
    results: dict[int, jax.Array] = {}
    for shape, indices in alike.items():
        most = device_count() * max(1, _MOST_STACKED // math.prod(shape))
        for start in range(0, len(indices), most):
            joined = indices[start : start + most]
            result = _undivided(by_shares(function, _undivided(jnp.concatenate([stacks[index] for index in joined]))))
            results |= dict(zip(joined, jnp.split(result, len(joined)), strict=True))
    return [results[index] for index in range(len(stacks))]


def _undivided(stack: jax.Array) -> jax.Array:
    """Keep a stack's first axis whole on each device, so that one collective moves all of its matrices."""
    spec = PartitionSpec(None, PartitionSpec.UNCONSTRAINED, PartitionSpec.UNCONSTRAINED)
    return jax.lax.with_sharding_constraint(stack, spec) if device_count() > 1 else stack
