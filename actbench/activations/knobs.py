"""A real parameter of an activation: its range, and the transform that keeps it there while it is learned."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from actbench.errors import InputError

FLOOR = 1e-4
"""The least distance that a learned knob keeps from its bound, if it has only one."""
MARGIN = 1e-6
"""The least distance that a learned knob keeps from each of two bounds, as a share of the range."""
_SINGLE = np.finfo(np.float32)


@dataclass(frozen=True)
class Knob:
    """A knob's default value, and the open interval in which every value must lie."""

    default: float
    low: float = -math.inf
    high: float = math.inf

    def rule(self, name: str) -> str:
        """The range as an inequality."""
        if math.isfinite(self.low):
            return f"{self.low:g} < {name} < {self.high:g}" if math.isfinite(self.high) else f"{name} > {self.low:g}"
        return f"{name} < {self.high:g}" if math.isfinite(self.high) else f"any finite {name}"

    def check(self, name: str, value: Any, learn: bool = False) -> float:
        """Return the value as a float.

        It must be in range after rounding to float32, and within `reach` if it is learned.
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
        """The interval that a learned value moves in.

        It is narrower than the range, since rounding can land on its ends.
        """
        gap = MARGIN * (self.high - self.low) if math.isfinite(self.high - self.low) else FLOOR
        low, high = (max(gap, MARGIN * abs(end)) if math.isfinite(end) else 0.0 for end in (self.low, self.high))
        return self.low + low, self.high - high

    def constrain(self, raw: jax.Array) -> jax.Array:
        """The value of a learned knob, from the unconstrained number that the optimiser moves."""
        low, high = self.reach
        if math.isfinite(low) and math.isfinite(high):
            return low + (high - low) * jax.nn.sigmoid(raw)
        if math.isfinite(low):
            return low + jax.nn.softplus(raw)
        return high - jax.nn.softplus(-raw) if math.isfinite(high) else raw

    def unconstrain(self, value: jax.Array) -> jax.Array:
        """The inverse of `constrain`."""
        low, high = self.reach
        if math.isfinite(low) and math.isfinite(high):
            return jnp.log(value - low) - jnp.log(high - value)
        if math.isfinite(low):
            return _inverse_softplus(value - low)
        return -_inverse_softplus(high - value) if math.isfinite(high) else value

    @property
    def extremes(self) -> tuple[float, ...]:
        """Values far from the default that a sweep or an optimiser could arrive at."""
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
