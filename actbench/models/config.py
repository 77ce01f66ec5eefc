"""The settings that decide what a network computes, and the Flax module that is built from them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx

from actbench.activations import Activation
from actbench.errors import InputError
from actbench.models.act import Act, Usage
from actbench.models.family import ModelSpec
from actbench.models.init import PRETRAINED, Init, Scales, scales
from actbench.models.linen import LinenAct, LinenModel, call_parameters


class Hyperparameters(NamedTuple):
    """The initialisation scales and the knobs. They are arguments of the compiled program, so trials share it."""

    scales: Scales
    knobs: dict[str, Any]


@dataclass(frozen=True)
class ModelConfig:
    model: ModelSpec
    activation: Activation
    init: str
    in_shape: tuple[int, ...]
    out_dim: int
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.init == PRETRAINED and not self.model.pretrained:
            raise InputError('init cannot be "pretrained". Name the weights in the model: llama(pretrained="...").')

    @functools.cached_property
    def traced_knobs(self) -> bool:
        """Whether one program serves every value of the knobs."""
        return self.activation.traced_knobs.keys() == self.activation.knobs.keys()

    @functools.cached_property
    def abstract_model(self) -> tuple[nnx.Module, Usage]:
        """The module with shapes in place of its arrays, and the kinds of layer that it made with `act`."""
        hyperparameters, usages = Hyperparameters(Scales(), self._knobs(self.activation)), []

        def build() -> nnx.Module:
            module, usage = self._build(jax.random.key(0), hyperparameters)
            usages.append(usage)
            return module

        return nnx.eval_shape(build), usages[0]

    def hyperparameters(self, activation: Activation | None = None) -> Hyperparameters:
        """The arguments of `build` for this activation, or for the same one at other knobs."""
        activation = activation or self.activation
        widths = self.abstract_model[1].consumed_widths if activation.definition.kind == "vector" else ()
        return Hyperparameters(scales(self.init, activation, widths), self._knobs(activation))

    def inputs(self, batch_size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch_size, *self.in_shape), jnp.int32 if self.model.context else jnp.float32)

    def build(self, key: jax.Array, hyperparameters: Hyperparameters) -> nnx.Module:
        """The Flax module. Initial weights and dropout have separate streams, which depend on the key alone."""
        return self._build(key, hyperparameters)[0]

    def _knobs(self, activation: Activation) -> dict[str, Any]:
        return activation.traced_knobs

    def _build(self, key: jax.Array, hyperparameters: Hyperparameters) -> tuple[nnx.Module, Usage]:
        module, act, rngs = self._call_family(Act, key, hyperparameters)
        if isinstance(module, linen.Module):
            # Only now is it known that the function builds a Linen model, so call it again with Linen layers.
            module, act, _ = self._call_family(functools.partial(LinenAct, True), key, hyperparameters)
            x = jnp.zeros_like(self.inputs(2))
            return LinenModel(module, self._describe, key, hyperparameters.knobs, x), act.usage
        if not (isinstance(module, nnx.Module) and callable(module)):
            raise InputError(f"it must return an NNX or a Linen module that can be called, not {type(module).__name__}")
        act.finish(module)
        _keep_arrays(module)
        if "rngs" in call_parameters(module):
            module.call_rngs = nnx.data(nnx.Rngs(rngs(), dropout=rngs.dropout()))  # type: ignore[attr-defined]
        return module, act.usage

    def _describe(self, key: jax.Array, knobs: Mapping[str, Any], train: bool) -> linen.Module:
        return self._call_family(functools.partial(LinenAct, train), key, Hyperparameters(Scales(), dict(knobs)))[0]

    def _call_family(
        self, kind: Callable[..., Act], key: jax.Array, hyperparameters: Hyperparameters
    ) -> tuple[Any, Act, nnx.Rngs]:
        params, dropout, own = jax.random.split(key, 3)
        keys, spatial_axes = {"params": params, "dropout": dropout}, max(1, len(self.in_shape) - 1)
        act = kind(self.activation, hyperparameters.knobs, Init(self.init, hyperparameters.scales), keys, spatial_axes)
        rngs = nnx.Rngs(**dict(zip(("default", "params", "dropout"), jax.random.split(own, 3), strict=True)))
        return self.model.family.build(act, self.in_shape, self.out_dim, rngs, **self.model.arguments), act, rngs


def _keep_arrays(module: nnx.Module) -> None:
    """Mark plain array attributes, such as a mask, as state. NNX does that itself, except under a trace."""
    for _, layer in list(nnx.iter_modules(module)):
        for name, value in list(vars(layer).items()):
            if isinstance(value, jax.Array) and not isinstance(value, nnx.Variable):
                setattr(layer, name, nnx.data(value))
