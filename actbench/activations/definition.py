"""A `Definition` is a registered function with its knobs, and an `Activation` is one with a value for each knob."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from actbench.errors import InputError, unknown
from actbench.plugins import Source, remembered
from actbench.records.manifest import Formula
from actbench.records.translation import Translation

FLOOR = 1e-4
"""The least distance that a learned knob keeps from its bound, if it has only one."""
MARGIN = 1e-6
"""The least distance that a learned knob keeps from each of two bounds, as a share of the range."""
_SINGLE = np.finfo(np.float32)
Kind = Literal["pointwise", "vector", "gated"]
"""What an activation's function takes: one number, a vector of channels, or a gated unit's two numbers g and u."""
Interval = tuple[float, float]
Keywords = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Knob:
    """A real parameter of an activation, with its default and the open interval in which every value must lie."""

    default: float
    low: float = -math.inf
    high: float = math.inf

    @property
    def ends(self) -> tuple[float | None, ...]:
        """The range as users write it, with None for an infinite end."""
        return tuple(end if math.isfinite(end) else None for end in (self.low, self.high))

    @property
    def is_bounded(self) -> bool:
        return self.ends != (None, None)

    def rule(self, name: str) -> str:
        """Write the knob's range as an inequality."""
        if math.isfinite(self.low):
            return f"{self.low:g} < {name} < {self.high:g}" if math.isfinite(self.high) else f"{name} > {self.low:g}"
        return f"{name} < {self.high:g}" if math.isfinite(self.high) else f"any finite {name}"

    def check(self, name: str, value: Any, learn: bool = False) -> float:
        """Return the value as a float, and refuse one that is outside the range after rounding to float32.

        A value that is to be learned must also lie within `reach`.
        """
        if isinstance(value, bool) or not isinstance(value, Real) or not self.low < value < self.high:  # type: ignore[operator]
            raise InputError(f"{name} must be a number with {self.rule(name)}, not {value!r}")
        if value and not float(_SINGLE.tiny) <= abs(value) <= float(_SINGLE.max):  # type: ignore[operator]
            raise InputError(f"{name}={value!r} does not fit float32, in which knobs are kept")
        number = float(value) + 0.0  # Adding zero turns -0.0 into 0.0, so that both have one identity.
        low, high = self.reach if learn else (self.low, self.high)
        with np.errstate(over="ignore"):
            if not np.float32(low) < np.float32(number) < np.float32(high):
                need = f"a learned {name} must start inside ({low:.7g}, {high:.7g})"
                raise InputError(
                    f"{name}={value!r} is too near its bound: {need if learn else 'float32 rounds it there'}"
                )
        return number

    @property
    def reach(self) -> tuple[float, float]:
        """The interval that a learned value moves in. It is narrower than the range, whose ends rounding can reach."""
        gap = MARGIN * (self.high - self.low) if math.isfinite(self.high - self.low) else FLOOR
        low, high = (max(gap, MARGIN * abs(end)) if math.isfinite(end) else 0.0 for end in (self.low, self.high))
        return self.low + low, self.high - high

    def constrain(self, raw: jax.Array) -> jax.Array:
        """Return the value of a learned knob, from the unconstrained number that the optimiser moves."""
        low, high = self.reach
        if math.isfinite(low) and math.isfinite(high):
            return low + (high - low) * jax.nn.sigmoid(raw)
        if math.isfinite(low):
            return low + jax.nn.softplus(raw)
        return high - jax.nn.softplus(-raw) if math.isfinite(high) else raw

    def unconstrain(self, value: jax.Array) -> jax.Array:
        """Return the unconstrained number that `constrain` maps to this value."""
        low, high = self.reach
        if math.isfinite(low) and math.isfinite(high):
            return jnp.log(value - low) - jnp.log(high - value)
        if math.isfinite(low):
            return _inverse_softplus(value - low)
        return -_inverse_softplus(high - value) if math.isfinite(high) else value

    @property
    def extremes(self) -> tuple[float, ...]:
        """Values far from the default that tuning or an optimiser could arrive at."""
        if math.isfinite(self.high - self.low):
            gap = 1e-3 * (self.high - self.low)
            return self.low + gap, self.high - gap
        for bound in (self.low, self.high):
            if math.isfinite(bound):
                return bound + (self.default - bound) * 1e-3, bound + (self.default - bound) * 1e2
        size = abs(self.default) or 1.0
        return -size, 0.0, 1e-3 * size, 1e2 * size


def _inverse_softplus(value: jax.Array) -> jax.Array:
    return value + jnp.log(-jnp.expm1(-value))


@dataclass(frozen=True)
class Recipe:
    """The initialisation and dropout that an activation was designed for. They override the study's settings."""

    init: Literal["lecun", "siren"] | None = None
    """The rule for the weights around the activation: "lecun" or "siren"."""
    alpha_dropout: bool = False
    """Whether dropout after the activation is alpha dropout, as SELU needs."""


@dataclass(frozen=True)
class Claims:
    """Properties that an author declares and `check` tests. Each may be a function of the knobs that it names."""

    zero_at_zero: bool | Callable[..., bool] = False
    """Whether f(0) = 0."""
    monotonic: bool | Callable[..., bool] = False
    """Whether f never falls, or never rises."""
    odd: bool | Callable[..., bool] = False
    """Whether f(-z) = -f(z)."""
    even: bool | Callable[..., bool] = False
    """Whether f(-z) = f(z)."""
    homogeneous: bool | Callable[..., bool] = False
    """Whether f(cz) = c f(z) for all c > 0."""
    bounds: Interval | Callable[..., Interval] | None = None
    """The `(low, high)` of the value."""
    slope_bounds: Interval | Callable[..., Interval] | None = None
    """The `(low, high)` of the derivative."""
    jumps: tuple[float, ...] | Callable[..., tuple[float, ...]] = ()
    """Inputs at which the value jumps on purpose."""

    def at(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Evaluate the claims at these knobs and options, and return those that are made."""
        claims = {name: call_with(claim, keywords) if callable(claim) else claim for name, claim in vars(self).items()}
        return {name: claim for name, claim in claims.items() if claim}


def call_with(function: Callable[..., Any], keywords: Mapping[str, Any], *args: Any) -> Any:
    """Call a function with those of the keywords that it takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(*args, **{name: value for name, value in keywords.items() if takes_all or name in parameters})


@dataclass(frozen=True)
class Definition:
    """An activation's function, with all that its author declared about it."""

    name: str
    function: Callable[..., jax.Array]
    """The function of the inputs, with knobs and options as keywords. A vector activation acts on the last axis."""
    knobs: Mapping[str, Knob] = field(default_factory=dict, hash=False)
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The defaults of the keywords that are not real numbers. These are constants of the compiled program."""
    kind: Kind = "pointwise"
    gated: bool = False
    """Whether the unit has two projections. It is function(x W) * (x V), or function(x W, x V) if `kind` is gated."""
    learn: bool = False
    """Whether the knobs are learned when a config does not say."""
    slope: Callable[..., Any] | None = None
    """The derivative as written on paper, or a vector activation's Jacobian. Only `check` calls it."""
    claims: Claims = field(default=Claims(), hash=False)
    doc: str = ""
    """The function's docstring, whose first line is its formula."""
    alias_of: str | None = None
    """The built-in whose function this one reuses, as `swiglu` reuses `silu`. Run IDs use that name."""
    recipe: Recipe = Recipe()
    revision: int | str = 1
    """Part of every run ID. Increase it when a built-in's results change. For a formula it is a digest of the text."""
    source: Source | None = None
    """The file that defined a user's activation, or None for a built-in or a formula."""
    written: Formula | None = field(default=None, compare=False)
    """The formula that this definition was compiled from, or None for a Python function."""
    translation: Translation | None = field(default=None, compare=False)
    """The graph that this definition evaluates, if it was imported from PyTorch."""
    per_channel: bool = False
    """Whether learned knobs have a value for each channel when a config does not say."""
    scalars: tuple[str, ...] = ()
    """The knobs that stay one number for a site, even where the others have one for each channel."""

    @property
    def defaults(self) -> dict[str, float]:
        return {name: knob.default for name, knob in self.knobs.items()}

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the function's inputs, as messages and formulas give them."""
        return ("g", "u") if self.kind == "gated" else ("z",)

    @property
    def formula(self) -> str:
        return self.doc.partition("\n")[0].removesuffix(".")


@dataclass(frozen=True)
class Activation:
    """A definition with a value for each knob and option."""

    definition: Definition
    knobs: Mapping[str, float] = field(hash=False)
    gated: bool = False
    learned: tuple[str, ...] = ()
    """The names of the knobs that the optimiser moves."""
    per_channel: bool = False
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The options that differ from their defaults."""
    name: str | None = field(default=None, compare=False)
    """The label that the user gave the activation for reports. It has no effect on any number."""
    shared: bool = False
    """Whether all sites of one kind in a model learn a single set of knobs together, instead of one each."""

    def __call__(self, z: jax.Array, u: Any = None, /, **knobs: Any) -> jax.Array:
        """Apply the activation.

        Args:
            z: The input, of shape (..., channels). For a gated unit it is the first projection, g.
            u: A gated unit's second projection, of the same shape. Without it the result is the gate, at u = 1.
            **knobs: Values that replace the activation's own, each a scalar or of shape (channels,).

        Returns:
            An array of the input's shape, in the input's dtype if that is a floating-point type.
        """
        inputs = [jnp.asarray(z)]
        if self.two_inputs:
            inputs = jnp.broadcast_arrays(inputs[0], jnp.ones_like(inputs[0]) if u is None else jnp.asarray(u))
        dtype = jnp.result_type(*inputs)
        if self.two_inputs or not jnp.issubdtype(dtype, jnp.floating):
            inputs = [x.astype(dtype if jnp.issubdtype(dtype, jnp.floating) else float) for x in inputs]
        z = inputs[0]
        knobs = {name: jax.lax.broadcast_to_rank(k, z.ndim) if jnp.ndim(k) else k for name, k in knobs.items()}
        y = jnp.asarray(self.function(*inputs, **knobs)).astype(z.dtype)
        return y if self.two_inputs or u is None else y * jnp.asarray(u)

    @property
    def two_inputs(self) -> bool:
        """Whether the function itself takes both projections of a gated unit, as f(g, u)."""
        return self.definition.kind == "gated"

    @property
    def learn(self) -> bool:
        return bool(self.learned)

    def knob_shape(self, name: str, channels: int) -> tuple[int, ...]:
        """Return the shape of a learned knob at a site with this many channels."""
        return (channels,) if self.per_channel and name not in self.definition.scalars else ()

    def with_knobs(self, knobs: Mapping[str, Any]) -> "Activation":
        """Return the same activation with some knobs changed, after checking all names and ranges."""
        definition = self.definition
        for name in knobs:
            if name in definition.options:
                raise InputError(f"{name} of {definition.name} is an option, not a real knob. Give it a float default.")
            if name not in definition.knobs:
                raise unknown(f"{definition.name} knob", name, [*definition.knobs, *definition.options])
        values = {**self.knobs, **knobs}
        checked = {
            name: knob.check(name, values[name], name in self.learned) for name, knob in definition.knobs.items()
        }
        return dataclasses.replace(self, knobs=checked)

    @property
    def keywords(self) -> dict[str, Any]:
        """The value of every knob and option."""
        return {**self.definition.options, **self.options, **self.knobs}

    @property
    def function(self) -> Callable[..., Any]:
        """The author's function at these knobs and options, without the casts that calling the activation adds."""
        return functools.partial(self.definition.function, **self.options, **self.knobs)

    @property
    def identity(self) -> dict[str, Any]:
        """Everything about the activation that affects results, as JSON, equal for every spelling. Run IDs hash it."""
        definition = self.definition
        learn = sorted(self.learned) if len(self.learned) < len(self.knobs) else self.learn
        extras = {"gated": self.gated, "learn": learn, "per_channel": self.per_channel, "options": self.options}
        extras["shared"] = self.shared
        return {
            "name": definition.alias_of or definition.name,
            "version": definition.source.digest if definition.source else definition.revision,
            "knobs": dict(self.knobs),
            **{name: value for name, value in extras.items() if value},
        }

    @property
    def traced_knobs(self) -> dict[str, float]:
        """The knobs that a compiled program takes as arguments: all, or the learned ones if Python branches on any."""
        names = self.knobs if self.knobs and self.can_trace(self.knobs) else self.learned
        return {name: self.knobs[name] for name in names}

    def constants(self, traced: Collection[str]) -> Keywords:
        """Return the keywords that the function gets as Python values when the knobs `traced` are JAX tracers."""
        return tuple(item for item in {**self.options, **self.knobs}.items() if item[0] not in traced)

    def can_trace(self, names: Collection[str]) -> bool:
        """Return whether the function accepts JAX tracers for these knobs, while the others are Python numbers."""
        return _can_trace(self.definition, self.constants(names), tuple(names))


@remembered
def _can_trace(definition: Definition, constants: Keywords, names: tuple[str, ...]) -> bool:
    inputs = [jax.ShapeDtypeStruct((2, 8), jnp.float32) for _ in definition.inputs]
    knobs = dict.fromkeys(names, jax.ShapeDtypeStruct((), jnp.float32))
    try:
        jax.eval_shape(functools.partial(definition.function, **dict(constants)), *inputs, **knobs)
    except Exception:
        return False
    return True
