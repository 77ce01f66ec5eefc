"""Weight initialisation. A study has one rule for all arms, and that rule's scales depend on the activation."""

import contextlib
import functools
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
from actbench.specs import Spec, parse_spec

MUP = "mup"
"""This rule draws as `matched` does. `models.mup` then scales the draws, and also those of an activation's own rule."""
RULES = {
    "matched": "Variance 1 / fan-in, divided by E[f(Z)^2] after an activation f. For ReLU that is He's rule.",
    "he": "Variance 2 / fan-in.",
    "lecun": "Variance 1 / fan-in.",
    "xavier": "Variance 2 / (fan-in + fan-out). `xavier(dense_gain=1, conv_gain=1, bias=0)` takes a factor on the "
    "weights of dense layers, one on those of convolutions, and the value of every bias.",
    "critical": "Weights and biases on the activation's edge of chaos, or as in `matched` if it has none.",
    "siren": "Uniform within 1 / fan-in in the first layer, then within sqrt(6 / fan-in) divided by a sine's `omega`. "
    "Biases are as in `uniform`.",
    "uniform": "Weights and biases are uniform within 1 / sqrt(fan-in), as in PyTorch.",
    "gpt2": "Standard deviation 0.02.",
    MUP: "As `matched`, with weights and learning rates scaled from the model's `base_width` by muP.",
}
"""The rules with their descriptions. Weights are normal and biases zero unless a description says otherwise."""
PRETRAINED = "pretrained"
"""The name that takes the place of a rule when a checkpoint gives the weights."""
_GPT2_STD = 0.02
_PROBED_WIDTHS = 48, 192
_XAVIER = {"dense_gain": 1.0, "conv_gain": 1.0, "bias": 0.0}
"""The arguments of `xavier`: a factor on the weights of dense layers, one on convolutions', and every bias's value."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scales:
    """The numbers of an initialisation rule. They are arguments of the compiled program, so they may be traced."""

    gain: Any = 1.0
    """The standard deviation times sqrt(fan-in) of the weights that consume an activation."""
    input_gain: Any = 1.0
    """The standard deviation times sqrt(fan-in) of all other weights."""
    bias_std: Any = 0.0
    gain_by_width: dict[int, Any] = field(default_factory=dict)
    """Replaces `gain` after a vector activation, whose second moment depends on the width of its site."""


@dataclass(frozen=True)
class Wiring:
    """How a projection is connected within its model, as far as an initialisation rule depends on that."""

    after_site: int | None
    """The width of the site whose output it consumes, if it consumes one."""
    before_site: bool
    scale: float = 1.0
    """The architecture's own factor on the weights, which applies under every rule."""
    is_head: bool = False


@dataclass(frozen=True)
class Init:
    """A rule with its scales, which draws a layer's initial float32 arrays."""

    rule: str
    scales: Scales

    def weights(self, key: jax.Array, shape: tuple[int, ...], wiring: Wiring) -> jax.Array:
        """Draw a kernel whose last axis is its outputs."""
        fan_in, scales = math.prod(shape[:-1]), self.scales
        gain = scales.gain_by_width.get(wiring.after_site, scales.gain) if wiring.after_site else scales.input_gain
        if self.rule == "uniform":
            kernel = _uniform(key, shape) / math.sqrt(fan_in)
        elif given := _xavier(self.rule):
            deviation = math.sqrt(2 / (fan_in + math.prod(shape[:-2]) * shape[-1]))
            kernel = _normal(key, shape) * (deviation * given["conv_gain" if len(shape) > 2 else "dense_gain"])
        elif self.rule == "siren":
            # The recipe says nothing of a layer that touches no site, such as attention's. It keeps the variance.
            other = 1 / fan_in if wiring.before_site else math.sqrt(3 / fan_in)
            kernel = _uniform(key, shape) * (gain * math.sqrt(6 / fan_in) if wiring.after_site else other)
        else:
            kernel = _normal(key, shape) * (_GPT2_STD if self.rule == "gpt2" else gain / math.sqrt(fan_in))
        return kernel if wiring.scale == 1 else kernel * wiring.scale

    def bias(self, key: jax.Array, kernel_shape: tuple[int, ...], wiring: Wiring) -> jax.Array:
        shape = kernel_shape[-1:]
        if self.rule in ("uniform", "siren"):
            return _uniform(key, shape) / math.sqrt(math.prod(kernel_shape[:-1]))
        if self.rule == "critical" and wiring.after_site:
            return _normal(key, shape) * self.scales.bias_std
        return jnp.full(shape, _xavier(self.rule).get("bias", 0), jnp.float32)

    def table(self, key: jax.Array, shape: tuple[int, int]) -> jax.Array:
        """Draw an embedding. Its rows have about unit length, so that it can serve as an output layer too."""
        return _normal(key, shape) * (_GPT2_STD if self.rule == "gpt2" else shape[1] ** -0.5)


@functools.cache
def _xavier(rule: str) -> dict[str, float]:
    """Return the arguments of a rule such as `xavier(conv_gain=1.414)`, with their defaults. Other rules have none."""
    if rule.partition("(")[0].strip() != "xavier":
        return {}
    spec = parse_spec(rule)
    if spec.args:
        raise InputError("init: name each argument, as in xavier(conv_gain=1.414, bias=0.01)")
    for name, value in spec.kwargs.items():
        if name not in _XAVIER:
            raise unknown("argument of xavier", name, _XAVIER)
        if type(value) not in (int, float) or not (-1e6 if name == "bias" else 0) < value < 1e6:
            raise InputError(f"init: {name} must be a {'positive ' * (name != 'bias')}number below 1e6, not {value!r}")
    return _XAVIER | {name: float(value) for name, value in spec.kwargs.items()}


@contextlib.contextmanager
def _advising() -> Iterator[None]:
    """Turn the error of an integral that does not converge into an InputError that suggests another rule."""
    try:
        yield
    except Unresolved as error:
        raise InputError(f"its initial weights cannot be scaled, since {error}. Try init='he'.") from None


@_advising()
def choose_rule(asked: str, activation: Activation) -> tuple[str, str | None]:
    """Return the rule that this activation gets, and a note for the report if that is not the rule asked for."""
    if asked == PRETRAINED:
        return asked, None
    if given := _xavier(str(asked)):  # All spellings of one rule get one run ID.
        asked = Spec("xavier", (), {name: value for name, value in given.items() if value != _XAVIER[name]}).text
    elif asked not in RULES:
        raise unknown("init", str(asked), RULES)
    own = activation.definition.recipe.init
    if own and own != asked:
        return own, f"own recipe: {own} weights"
    if asked == MUP and activation.definition.kind == "vector":
        narrow, wide = (second_moment(activation, width) for width in _PROBED_WIDTHS)
        if not narrow / 2 <= wide <= 2 * narrow:
            raise InputError("muP needs outputs whose size does not depend on the width. Choose another init.")
    if asked == "critical" and critical_point(activation) is None:
        return "matched", "no critical point: matched weights"
    return asked, None


@_advising()
def scales(rule: str, activation: Activation, widths: Iterable[int] = ()) -> Scales:
    """Return the rule's scales for this activation at its knobs. `widths` are those of a vector activation's sites."""
    if rule == "he":
        return Scales(math.sqrt(2), math.sqrt(2))
    if rule == "siren" and activation.definition.recipe.init == "siren":
        # The recipe divides by the frequency, which is the derivative at 0.
        return Scales(1 / (abs(float(jax.grad(activation)(jnp.float32(0)))) or 1))
    if rule == "critical" and (point := critical_point(activation)):
        return Scales(math.sqrt(point[0]), bias_std=math.sqrt(point[1]))
    if rule in ("matched", "critical", MUP):
        by_width = {width: _matched_gain(rule, second_moment(activation, width)) for width in widths}
        return Scales(_matched_gain(rule, second_moment(activation)), gain_by_width=by_width)
    return Scales()


def _matched_gain(rule: str, moment: float) -> float:
    """Return the factor on the weights that restores a second moment of 1 after the activation."""
    if not 0 < moment < math.inf:
        raise InputError(f"init={rule!r} needs a finite, positive E[f(Z)^2], and it is {moment:g}. Try init='he'.")
    return moment**-0.5


def _normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Draw a vector and reshape it. That gives the same numbers as drawing several axes, and compiles much faster."""
    return jax.random.normal(key, (math.prod(shape),), jnp.float32).reshape(shape)


def _uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.uniform(key, (math.prod(shape),), jnp.float32, -1, 1).reshape(shape)
