"""Running an elementwise optimiser on a few long vectors instead of on many small arrays.

Each array costs the optimiser several kernels, and for a small model their launches are most of its time. A large array
costs more to copy into a shared vector than that saves, so it stays apart. The state is packed at the start of a chunk
of steps and unpacked at its end, so nothing outside the compiled chunk ever sees the vectors.
"""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from actbench.models import Tree
from actbench.models.rewriting import Rewrite
from actbench.training.optimizers import Optimizer, Recipe
from actbench.training.step import Learner, TrainState

_LARGE = 2**14


class Flattening:
    """Converts between a state and its packed form, and holds the learner that takes the packed form."""

    def __init__(self, learner: Learner, state: TrainState) -> None:
        arrays = jax.tree.leaves(state.params)
        self._structure: Any = jax.tree.structure(state.params)
        self._shapes = [(array.shape, array.size) for array in arrays]
        optimizer = learner.optimizer
        # Arrays share a vector only if weight decay treats them alike.
        decays = [bool(optimizer.train.weight_decay) and each for each in jax.tree.leaves(optimizer.decay_mask)]
        groups: dict[tuple[bool, int | None], list[int]] = {}
        for index, array in enumerate(arrays):
            groups.setdefault((decays[index], index if array.size >= _LARGE else None), []).append(index)
        self._groups = list(groups.values())
        self._original = state
        self.learner = dataclasses.replace(
            learner,
            loss=lambda vectors, *rest: learner.loss(self._tree(vectors), *rest),
            optimizer=_VectorOptimizer(optimizer.train, None, [decayed for decayed, _ in groups]),
        )

    def pack(self, state: TrainState) -> TrainState:
        """Each tree that is shaped like the parameters, as the optimiser's moments are, becomes a list of vectors."""
        params, opt_state = jax.tree.map(
            lambda node: self._vectors(node) if self._is_like_params(node) else node,
            (state.params, state.opt_state),
            is_leaf=self._is_like_params,
        )
        return state._replace(params=params, opt_state=opt_state)

    def unpack(self, state: TrainState) -> TrainState:
        params, opt_state = jax.tree.map(
            lambda before, node: self._tree(node) if self._is_like_params(before) else node,
            (self._original.params, self._original.opt_state),
            (state.params, state.opt_state),
            is_leaf=self._is_like_params,
        )
        return state._replace(params=params, opt_state=opt_state)

    def _is_like_params(self, node: Any) -> bool:
        return isinstance(node, dict) and jax.tree.structure(node) == self._structure

    def _vectors(self, tree: Tree) -> list[jax.Array]:
        arrays = jax.tree.leaves(tree)
        return [jnp.concatenate([arrays[index].ravel() for index in group]) for group in self._groups]

    def _tree(self, vectors: list[jax.Array]) -> Tree:
        arrays = {}
        for group, vector in zip(self._groups, vectors, strict=True):
            *starts, _ = itertools.accumulate(self._shapes[index][1] for index in group)
            for index, piece in zip(group, jnp.split(vector, starts), strict=True):
                arrays[index] = piece.reshape(self._shapes[index][0])
        return jax.tree.unflatten(self._structure, [arrays[index] for index in sorted(arrays)])


def _divides_by_scalar(equation: Any) -> bool:
    return equation.primitive.name == "div" and equation.invars[0].aval.ndim > equation.invars[1].aval.ndim == 0


_BY_RECIPROCAL = Rewrite(_divides_by_scalar, lambda vector, scalar: vector * (1 / scalar))
"""Adam's two bias corrections divide every weight by a scalar, which takes a CPU longer than reading the weights."""


class _VectorOptimizer(Optimizer):
    """The same Optax transformation, whose update is traced and then compiled in a cheaper form."""

    def at(self, learning_rate: jax.Array | float, recipe: Recipe = None) -> optax.GradientTransformationExtraArgs:
        plain = super().at(learning_rate, recipe)

        def update(grads: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
            # XLA would otherwise store the squared gradients, to share them between Adam and the step's gradient norm.
            # With clipping it shares the whole norm, which is worth having.
            grads = grads if self.train.clip else jax.lax.optimization_barrier(grads)
            return _BY_RECIPROCAL.call(plain.update, grads, state, params)

        return optax.GradientTransformationExtraArgs(plain.init, update)
