"""A model and an activation, as pure functions of one flat parameter vector.

With a flat vector the optimiser is a few large operations instead of many small ones, which is most of a small
model's step time.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from actbench.activations import Activation
from actbench.models.act import Act
from actbench.models.family import ModelSpec
from actbench.models.init import Init, Scales, scales
from actbench.models.sites import LearnedKnob, Site


class Numbers(NamedTuple):
    """What differs between the trials of an arm, apart from the learning rate."""

    scales: Scales
    knobs: dict[str, Any]


class Weights(NamedTuple):
    params: Any
    """Every trained number, in one float32 vector. Those that weight decay applies to come first."""
    state: list[Any]
    """Everything else: batch statistics, fixed knobs and dropout's keys."""


@dataclass(frozen=True)
class Blueprint:
    """All that decides a network's computation."""

    model: ModelSpec
    activation: Activation
    init: str
    in_shape: tuple[int, ...]
    out_dim: int
    dtype: str = "float32"

    @functools.cached_property
    def traced_knobs(self) -> bool:
        """Whether one program serves every value of the knobs."""
        return self.activation.learn or not self.activation.knobs or self.activation.traceable_knobs

    def numbers(self, activation: Activation | None = None) -> Numbers:
        """The arguments of `build` for this activation, or for the same one at other knobs."""
        activation = activation or self.activation
        return Numbers(scales(self.init, activation), dict(activation.knobs) if self.traced_knobs else {})

    def build(self, key: jax.Array, numbers: Numbers) -> nnx.Module:
        """The Flax module. Initial weights and dropout have separate streams, which depend on the key alone."""
        params, dropout, other = jax.random.split(key, 3)
        rngs = nnx.Rngs(other, params=params, dropout=dropout)
        act = Act(self.activation, numbers.knobs, Init(self.init, numbers.scales), rngs)
        return self.model.family.build(act, self.in_shape, self.out_dim, rngs, **self.model.arguments)


@dataclass(frozen=True)
class _Leaf:
    path: str
    shape: tuple[int, ...]
    dtype: Any
    trained: bool
    is_knob: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def decays(self) -> bool:
        return len(self.shape) > 1 and not self.is_knob

    @property
    def is_key(self) -> bool:
        return jnp.issubdtype(self.dtype, jax.dtypes.prng_key)


class Network:
    """Building it traces the model and allocates nothing."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        numbers = Numbers(Scales(), dict(blueprint.activation.knobs) if blueprint.traced_knobs else {})
        self._graph, state = nnx.split(nnx.eval_shape(lambda: blueprint.build(jax.random.key(0), numbers)))
        self._structure = jax.tree.structure(state)
        self._leaves = [
            _Leaf(
                "/".join(map(str, path)),
                leaf.shape,
                leaf.dtype,
                isinstance(variable, nnx.Param),
                isinstance(variable, LearnedKnob),
            )
            for path, variable in nnx.to_flat_state(state)
            for leaf in jax.tree.leaves(variable)
        ]
        self._trained = sorted((leaf for leaf in self._leaves if leaf.trained), key=lambda leaf: not leaf.decays)
        self._untrained = [leaf for leaf in self._leaves if not leaf.trained]
        self._cuts = np.cumsum([leaf.size for leaf in self._trained])[:-1]
        self.size = sum(leaf.size for leaf in self._trained)
        self.decayed_size = sum(leaf.size for leaf in self._trained if leaf.decays)

    def init(self, key: jax.Array, numbers: Numbers) -> Weights:
        return self._pack(self._arrays(self.blueprint.build(key, numbers)))

    def abstract_weights(self) -> Weights:
        """The shapes and types of the weights."""
        return jax.eval_shape(
            lambda arrays: self._pack(_raw_keys(arrays)),
            {leaf.path: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in self._leaves},
        )

    def module(self, weights: Weights, train: bool = False, dtype: Any = jnp.float32) -> nnx.Module:
        """The Flax module with these weights. Learned knobs stay float32 whatever the dtype."""
        arrays = self.named(weights)
        leaves = []
        for leaf in self._leaves:
            array = jnp.asarray(arrays[leaf.path])
            if leaf.is_key:
                array = jax.random.wrap_key_data(array)
            leaves.append(array.astype(dtype) if leaf.trained and not leaf.is_knob else array)
        module = nnx.merge(self._graph, jax.tree.unflatten(self._structure, leaves), copy=True)
        module.train() if train else module.eval()
        return module

    def apply(self, weights: Weights, x: jax.Array, train: bool = False) -> tuple[jax.Array, list[jax.Array]]:
        """Float32 outputs, and the state after the call."""
        dtype = jnp.dtype(self.blueprint.dtype)
        module = self.module(weights, train, dtype)
        outputs = module(x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x)
        arrays = self._arrays(module)
        state = [arrays[leaf.path].astype(old.dtype) for leaf, old in zip(self._untrained, weights.state, strict=True)]
        return outputs.astype(jnp.float32), state

    def learned_knobs(self, weights: Weights) -> dict[str, jax.Array]:
        """Each learned knob by its path, averaged over channels."""
        if not self.blueprint.activation.learn:
            return {}
        return {
            "/".join(map(str, (*(part for part in path if part != "site"), name))): value.mean()
            for path, site in nnx.iter_graph(self.module(weights))
            if isinstance(site, Site)
            for name, value in site.knob_values().items()
        }

    def named(self, weights: Weights) -> dict[str, Any]:
        """Every array by its path in the module."""
        split: Any = np.split if isinstance(weights.params, np.ndarray) else jnp.split
        pieces = zip(self._trained, split(weights.params, self._cuts), strict=True)
        arrays = {leaf.path: piece.reshape(leaf.shape) for leaf, piece in pieces}
        return arrays | {leaf.path: array for leaf, array in zip(self._untrained, weights.state, strict=True)}

    def from_named(self, arrays: Mapping[str, np.ndarray]) -> Weights:
        """The inverse of `named`, on the host."""
        params = np.concatenate([arrays[leaf.path].ravel() for leaf in self._trained])
        return Weights(params, [arrays[leaf.path] for leaf in self._untrained])

    def _arrays(self, module: nnx.Module) -> dict[str, jax.Array]:
        flat = nnx.to_flat_state(nnx.state(module))
        return _raw_keys({"/".join(map(str, path)): leaf for path, item in flat for leaf in jax.tree.leaves(item)})

    def _pack(self, arrays: Mapping[str, jax.Array]) -> Weights:
        params = jnp.concatenate([arrays[leaf.path].ravel().astype(jnp.float32) for leaf in self._trained])
        return Weights(params, [arrays[leaf.path] for leaf in self._untrained])


def _raw_keys(arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Typed keys cannot be saved, or selected from on the host."""
    return {
        path: jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array
        for path, array in arrays.items()
    }
