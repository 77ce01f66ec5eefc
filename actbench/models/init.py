"""Initialisation: one rule for all arms, whose numbers depend on the activation."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from actbench import activations
from actbench.activations import Activation
from actbench.errors import InputError, unknown

RULES = ("matched", "he", "lecun", "critical", "siren", "uniform")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scales:
    """A rule's numbers. They are arguments of the compiled program, so they may be traced."""

    gain: Any = 1.0
    """For weights that consume an activation: their standard deviation times sqrt(fan-in)."""
    input_gain: Any = 1.0
    """The same, for all other weights."""
    bias_std: Any = 0.0


@dataclass(frozen=True)
class Init:
    rule: str
    scales: Scales

    def weights(self, key: jax.Array, shape: tuple[int, ...], activated: bool) -> jax.Array:
        """A kernel whose last axis is its outputs. `activated` says that its input is an activation's output."""
        fan_in = math.prod(shape[:-1])
        if self.rule == "uniform":
            return _uniform(key, shape) / math.sqrt(fan_in)
        if self.rule == "siren":
            return _uniform(key, shape) * (self.scales.gain * math.sqrt(6 / fan_in) if activated else 1 / fan_in)
        gain = self.scales.gain if activated else self.scales.input_gain
        return jax.random.normal(key, shape, jnp.float32) * (gain / math.sqrt(fan_in))

    def bias(self, key: jax.Array, kernel_shape: tuple[int, ...], activated: bool) -> jax.Array:
        shape = kernel_shape[-1:]
        if self.rule in ("uniform", "siren"):
            return _uniform(key, shape) / math.sqrt(math.prod(kernel_shape[:-1]))
        if self.rule == "critical" and activated:
            return jax.random.normal(key, shape, jnp.float32) * self.scales.bias_std
        return jnp.zeros(shape, jnp.float32)


def choose_rule(asked: str, activation: Activation) -> tuple[str, str | None]:
    """The rule that this activation gets, and a note for the table if it is not the one asked for."""
    if asked not in RULES:
        raise unknown("init", asked, RULES)
    own = activation.definition.recipe.init
    if own and own != asked:
        return own, f"own recipe: {own} weights"
    if asked == "critical" and activations.critical_point(activation) is None:
        return "matched", "no critical point: matched weights"
    return asked, None


def scales(rule: str, activation: Activation) -> Scales:
    """The rule's numbers for this activation at its knobs."""
    if rule == "he":
        return Scales(math.sqrt(2), math.sqrt(2))
    if rule == "siren" and activation.definition.recipe.init == "siren":
        # The recipe divides by the frequency, which is the slope at 0.
        return Scales(1 / (abs(float(jax.grad(activation)(jnp.float32(0)))) or 1))
    if rule == "critical" and (point := activations.critical_point(activation)):
        return Scales(math.sqrt(point[0]), bias_std=math.sqrt(point[1]))
    if rule in ("matched", "critical"):
        # A gated unit multiplies by an independent unit normal, which leaves the second moment as it is.
        moment = activation.second_moment
        if not 0 < moment < math.inf:
            raise InputError(f"init={rule!r} needs a finite, positive E[f(Z)^2], and it is {moment:g}. Try init='he'.")
        return Scales(moment**-0.5)
    return Scales()


def _uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.uniform(key, shape, jnp.float32, -1, 1)
