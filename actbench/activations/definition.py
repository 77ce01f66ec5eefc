"""What an activation is: a definition in the registry, and that definition at chosen knobs."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp

from actbench.errors import InputError, unknown
from actbench.plugins import Source

FLOOR = 1e-4
"""How near a learned knob may come to a one-sided bound."""


@dataclass(frozen=True)
class Knob:
    """A real parameter of an activation, with the open interval that it must lie in."""

    default: float
    low: float = -math.inf
    high: float = math.inf

    def check(self, name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not self.low < value < self.high:
            raise InputError(f"{name} must be a number with {self.low:g} < {name} < {self.high:g}, not {value!r}")
        return float(value)

    def constrain(self, raw: jax.Array) -> jax.Array:
        """The value of a learned knob, from the unconstrained number that the optimiser moves."""
        if math.isfinite(self.low) and math.isfinite(self.high):
            return self.low + (self.high - self.low) * jax.nn.sigmoid(raw)
        return self.low + FLOOR + jax.nn.softplus(raw) if math.isfinite(self.low) else raw

    def unconstrain(self, value: jax.Array) -> jax.Array:
        """The inverse of `constrain`."""
        if math.isfinite(self.low) and math.isfinite(self.high):
            return jnp.log(value - self.low) - jnp.log(self.high - value)
        excess = value - self.low - FLOOR
        return excess + jnp.log(-jnp.expm1(-excess)) if math.isfinite(self.low) else value


@dataclass(frozen=True)
class Recipe:
    """What an activation needs around it, whatever the study's rules."""

    init: str | None = None
    alpha_dropout: bool = False


@dataclass(frozen=True)
class Definition:
    name: str
    function: Callable[..., jax.Array]
    """Takes the input, then the knobs by keyword. A vector activation acts along the last axis."""
    knobs: Mapping[str, Knob] = field(default_factory=dict)
    kind: Literal["pointwise", "vector"] = "pointwise"
    gated: bool = False
    """The function is a gate: the unit computes function(x W) * (x V)."""
    recipe: Recipe = Recipe()
    revision: int = 1
    """Raise it when a built-in's numbers change, so that old runs are not reused."""
    source: Source | None = None
    """Where a user's activation was defined."""


@dataclass(frozen=True)
class Activation:
    """A definition with a value for each knob."""

    definition: Definition
    knobs: Mapping[str, float]
    gated: bool = False
    learn: bool = False
    per_channel: bool = False

    def __call__(self, z: jax.Array, **knobs: Any) -> jax.Array:
        """The function, or a gated unit's gate, at these knobs or its own."""
        return self.definition.function(z, **{**self.knobs, **knobs})

    def with_knobs(self, knobs: Mapping[str, Any]) -> "Activation":
        """The same activation with some knobs changed, after checking their names and ranges."""
        allowed = self.definition.knobs
        for name in knobs:
            if name not in allowed:
                raise unknown(f"{self.definition.name} knob", name, allowed)
        checked = {name: allowed[name].check(name, value) for name, value in knobs.items()}
        return dataclasses.replace(self, knobs={**self.knobs, **checked})

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides the numbers, as JSON, and equal for every spelling. Run IDs hash it."""
        definition = self.definition
        version = definition.source.digest if definition.source else definition.revision
        flags = {"gated": self.gated, "learn": self.learn, "per_channel": self.per_channel}
        return {
            "name": definition.function.__name__,
            "version": version,
            "knobs": dict(self.knobs),
            **{name: True for name, value in flags.items() if value},
        }

    @property
    def traceable_knobs(self) -> bool:
        """Whether knobs can be arguments of a compiled program. A function that branches on one needs constants."""
        scalar = jax.ShapeDtypeStruct((), jnp.float32)
        try:
            jax.eval_shape(self, jax.ShapeDtypeStruct((2, 3), jnp.float32), **dict.fromkeys(self.knobs, scalar))
        except Exception:
            return False
        return True

    @property
    def second_moment(self) -> float:
        """E[f(Z)^2] for a standard normal Z."""
        import numpy as np

        z = np.linspace(-12, 12, 4801)
        values = np.asarray(jax.jit(lambda z: self(z))(z.astype(np.float32)), np.float64)
        return float(np.trapezoid(values**2 * np.exp(-(z**2) / 2), z) / math.sqrt(2 * math.pi))
