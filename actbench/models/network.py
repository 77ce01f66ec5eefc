"""A model and an activation, as pure functions of one flat parameter vector.

With a flat vector the optimiser is a few large operations instead of many small ones, which is most of a small
model's step time. A large array costs more to copy in and out of the vector than that saves, so while a run trains,
the vector is cut into *parts*: each large array, and each stretch of small ones.
"""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from actbench.errors import InputError
from actbench.models import convolution
from actbench.models.blocks import FEED_FORWARD
from actbench.models.config import Hyperparameters, ModelConfig
from actbench.models.modes import call_parameters, mode_keywords
from actbench.models.sites import LearnedKnob, is_observed

_PLUMBING = ("site", "knobs", "stored", "params")
"""Parts of a knob's path that say nothing of where its site is."""
_LARGE = 2**14


class Weights(NamedTuple):
    params: Any
    """Every trained number, in one float32 vector or a list of its parts. Those that decay come first."""
    state: list[Any]
    """Everything else: batch statistics, fixed knobs and dropout's keys."""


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
    def names(self) -> list[str]:
        """A layer of `act` in a Linen model joins its own names with dots."""
        return re.split("[/.]", self.path)

    @property
    def decays(self) -> bool:
        """A bias or a scale has several axes in attention heads and in a stack of layers."""
        return len(self.shape) > 1 and not self.is_knob and self.names[-1] not in ("bias", "scale")

    @property
    def is_key(self) -> bool:
        return jnp.issubdtype(self.dtype, jax.dtypes.prng_key)


class Network:
    """Building it traces the model and allocates nothing."""

    def __init__(self, model_config: ModelConfig) -> None:
        self.model_config = model_config
        abstract_model, self.usage = model_config.abstract_model
        self._graph, state = nnx.split(abstract_model)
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
        *self._starts, self.size = itertools.accumulate((leaf.size for leaf in self._trained), initial=0)
        sizes = itertools.pairwise([_LARGE, *(leaf.size for leaf in self._trained)])
        self.part_starts = [start for start, pair in zip(self._starts, sizes, strict=True) if max(pair) >= _LARGE]
        self.decayed_size = sum(leaf.size for leaf in self._trained if leaf.decays)
        self.feed_forward_size = sum(leaf.size for leaf in self._trained if FEED_FORWARD in leaf.names)
        self._convolves: bool | None = None
        if not self.size:
            raise InputError("it has no parameters to train")

    def init(self, key: jax.Array, hyperparameters: Hyperparameters) -> Weights:
        return self._pack(self._arrays(self.model_config.build(key, hyperparameters)))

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
        module.train(training=True) if train else module.eval(training=False)
        if dtype != jnp.float32:
            # Its float32 statistics would promote all that follows it.
            module.set_attributes(nnx.BatchNorm, dtype=dtype, raise_if_not_found=False)
        return module

    def call(self, module: Any, x: jax.Array, train: bool = False) -> jax.Array:
        """The module's float32 outputs. It gets the mode and `rngs` as keywords if it takes them."""
        names = call_parameters(module)
        keywords = mode_keywords(names, train) | ({"rngs": module.call_rngs} if "rngs" in names else {})
        outputs = module(x.astype(self.model_config.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, **keywords)
        if not isinstance(outputs, jax.Array):
            raise InputError(f"its output must be one array, not {type(outputs).__name__}")
        return outputs.astype(jnp.float32)

    def apply(self, weights: Weights, x: jax.Array, train: bool = False) -> tuple[jax.Array, list[jax.Array]]:
        """Float32 outputs, and the state after the call."""

        def forward(weights: Weights, x: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
            return self._forward(weights, x, train)

        # What an observer sees must belong to its caller's trace, and replacing convolutions starts another.
        if is_observed() or not convolution.prefers_patches():
            return forward(weights, x)
        if self._convolves is None:
            self._convolves = convolution.TO_PATCHES.applies_to(jax.make_jaxpr(forward)(weights, x).jaxpr)
        if self._convolves:
            return convolution.TO_PATCHES.call(forward, weights, x)
        return forward(weights, x)

    def learned_knobs(self, weights: Weights) -> dict[str, jax.Array]:
        """Each learned knob by its path, averaged over channels."""
        ranges, leaves = self.model_config.activation.definition.knobs, [leaf for leaf in self._trained if leaf.is_knob]
        arrays = self.named(weights) if leaves else {}
        return {
            "/".join(name for name in leaf.names if name not in _PLUMBING): (
                ranges[leaf.names[-1]].constrain(arrays[leaf.path]).mean()
            )
            for leaf in leaves
        }

    def named(self, weights: Weights) -> dict[str, Any]:
        """Every array by its path in the module."""
        split: Any = np.split if isinstance(weights.params, np.ndarray) else jnp.split
        pieces, offset = [], 0
        for part in jax.tree.leaves(weights.params):
            pieces += split(part, [start - offset for start in self._starts if offset < start < offset + len(part)])
            offset += len(part)
        arrays = {leaf.path: piece.reshape(leaf.shape) for leaf, piece in zip(self._trained, pieces, strict=True)}
        return arrays | {leaf.path: array for leaf, array in zip(self._untrained, weights.state, strict=True)}

    def from_named(self, arrays: Mapping[str, np.ndarray]) -> Weights:
        """The inverse of `named`, on the host."""
        params = np.concatenate([arrays[leaf.path].ravel() for leaf in self._trained])
        return Weights(params, [arrays[leaf.path] for leaf in self._untrained])

    def _forward(self, weights: Weights, x: jax.Array, train: bool) -> tuple[jax.Array, list[jax.Array]]:
        module = self.module(weights, train, jnp.dtype(self.model_config.dtype))
        outputs = self.call(module, x, train)
        arrays = self._arrays(module)
        state = [arrays[leaf.path].astype(old.dtype) for leaf, old in zip(self._untrained, weights.state, strict=True)]
        for leaf, new, old in zip(self._untrained, state, weights.state, strict=True):
            if new.shape != old.shape:
                raise InputError(f"a call changes the shape of {leaf.path} from {old.shape} to {new.shape}")
        return outputs, state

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
