"""Initialisation: one rule for all arms, whose numbers depend on the activation."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from actbench.activations import Activation
from actbench.errors import InputError, unknown
from actbench.lab.gaussian import Unresolved, second_moment
from actbench.lab.theory import critical_point

RULES = ("matched", "he", "lecun", "critical", "siren", "uniform", "gpt2")
PRETRAINED = "pretrained"
"""Stands in the place of a rule where a checkpoint gives the weights."""
_GPT2_STD = 0.02


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scales:
    """A rule's numbers. They are arguments of the compiled program, so they may be traced."""

    gain: Any = 1.0
    """For weights that consume an activation: their standard deviation times sqrt(fan-in)."""
    input_gain: Any = 1.0
    """The same, for all other weights."""
    bias_std: Any = 0.0
    gain_by_width: dict[int, Any] = field(default_factory=dict)
    """Replaces `gain` after a vector activation, whose second moment depends on the width of its site."""


@dataclass(frozen=True)
class Place:
    """Where a projection stands in a model, as far as a rule cares."""

    after_site: int | None
    """The width of the site whose output it consumes, if it consumes one."""
    before_site: bool
    scale: float = 1.0
    """The architecture's own factor on the weights, whatever the rule."""


@dataclass(frozen=True)
class Init:
    rule: str
    scales: Scales

    def weights(self, key: jax.Array, shape: tuple[int, ...], place: Place) -> jax.Array:
        """A kernel whose last axis is its outputs."""
        fan_in, scales = math.prod(shape[:-1]), self.scales
        gain = scales.gain_by_width.get(place.after_site, scales.gain) if place.after_site else scales.input_gain
        if self.rule == "uniform":
            kernel = _uniform(key, shape) / math.sqrt(fan_in)
        elif self.rule == "siren":
            # The recipe says nothing of a layer that touches no site, such as attention's. It keeps the variance.
            other = 1 / fan_in if place.before_site else math.sqrt(3 / fan_in)
            kernel = _uniform(key, shape) * (gain * math.sqrt(6 / fan_in) if place.after_site else other)
        else:
            kernel = _normal(key, shape) * (_GPT2_STD if self.rule == "gpt2" else gain / math.sqrt(fan_in))
        return kernel if place.scale == 1 else kernel * place.scale

    def bias(self, key: jax.Array, kernel_shape: tuple[int, ...], place: Place) -> jax.Array:
        shape = kernel_shape[-1:]
        if self.rule in ("uniform", "siren"):
            return _uniform(key, shape) / math.sqrt(math.prod(kernel_shape[:-1]))
        if self.rule == "critical" and place.after_site:
            return _normal(key, shape) * self.scales.bias_std
        return jnp.zeros(shape, jnp.float32)

    def table(self, key: jax.Array, shape: tuple[int, int]) -> jax.Array:
        """An embedding. Its rows have about unit length, so that it can serve as an output layer too."""
        return _normal(key, shape) * (_GPT2_STD if self.rule == "gpt2" else shape[1] ** -0.5)


@contextlib.contextmanager
def _advising() -> Iterator[None]:
    """Add a way out to the error of an integral that does not converge."""
    try:
        yield
    except Unresolved as error:
        raise InputError(f"its initial weights cannot be scaled, since {error}. Try init='he'.") from None


@_advising()
def choose_rule(asked: str, activation: Activation) -> tuple[str, str | None]:
    """The rule that this activation gets, and a note for the table if it is not the one asked for."""
    if asked == PRETRAINED:
        return asked, None
    if asked not in RULES:
        raise unknown("init", str(asked), RULES)
    own = activation.definition.recipe.init
    if own and own != asked:
        return own, f"own recipe: {own} weights"
    if asked == "critical" and critical_point(activation) is None:
        return "matched", "no critical point: matched weights"
    return asked, None


@_advising()
def scales(rule: str, activation: Activation, widths: Iterable[int] = ()) -> Scales:
    """The rule's numbers for this activation at its knobs. `widths` are those of a vector activation's sites."""
    if rule == "he":
        return Scales(math.sqrt(2), math.sqrt(2))
    if rule == "siren" and activation.definition.recipe.init == "siren":
        # The recipe divides by the frequency, which is the slope at 0.
        return Scales(1 / (abs(float(jax.grad(activation)(jnp.float32(0)))) or 1))
    if rule == "critical" and (point := critical_point(activation)):
        return Scales(math.sqrt(point[0]), bias_std=math.sqrt(point[1]))
    if rule in ("matched", "critical"):
        by_width = {width: _matched_gain(rule, second_moment(activation, width)) for width in widths}
        return Scales(_matched_gain(rule, second_moment(activation)), gain_by_width=by_width)
    return Scales()


def _matched_gain(rule: str, moment: float) -> float:
    """The factor on the weights that restores a second moment of 1 after the activation."""
    if not 0 < moment < math.inf:
        raise InputError(f"init={rule!r} needs a finite, positive E[f(Z)^2], and it is {moment:g}. Try init='he'.")
    return moment**-0.5


def _normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Drawn as a vector, which gives the same numbers and compiles much faster than an array of several axes."""
    return jax.random.normal(key, (math.prod(shape),), jnp.float32).reshape(shape)


def _uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.uniform(key, (math.prod(shape),), jnp.float32, -1, 1).reshape(shape)
