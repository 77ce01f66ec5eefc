"""The Gaussian integrals that signal theory needs, for each form that an activation can have.

Inputs are normal with mean 0 and second moment q, and the two projections of a gated unit are independent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from actbench.activations.curve import Curve
from actbench.lab.breaks import grid
from actbench.lab.plane import expect_pair
from actbench.lab.quadrature import expect

_CELLS = (np.arange(-(2**14), 2**14) + 0.5) * (10 / 2**14)
_FREQUENCIES = 2 * np.pi * np.fft.rfftfreq(len(_CELLS), _CELLS[1] - _CELLS[0])
_SAMPLES = np.concatenate([grid(1e3, 160), np.linspace(-8.013, 8.027, 320), np.sinh(np.linspace(-28, 28.1, 30))])
"""The values of each input at which a function is tested for being a product."""
_TINY = 1e-14
"""The size of the inputs that stand for the limit q -> 0."""


class Moments(NamedTuple):
    second: float
    """V(q) = E[f^2]."""
    growth: float
    """dV/dq."""
    slope: float
    """D(q), the expected squared slope. For two inputs it is the sum over both partial derivatives."""


class Integrals(Protocol):
    def moments(self, q: float) -> Moments: ...

    def kernel(self, q: float, correlations: Sequence[float]) -> np.ndarray:
        """The expected product of the outputs for two examples, at each correlation of their inputs."""


@dataclass(frozen=True)
class OneInput:
    """A function of one number, which is `factor` times the curve."""

    curve: Curve
    factor: float = 1.0

    def moments(self, q: float) -> Moments:
        def integrands(z: np.ndarray) -> list[np.ndarray]:
            square = self.curve.value(z) ** 2
            # Differentiating the density instead of f keeps the growth right across jumps.
            return [square, square * (z**2 / q - 1) / (2 * q), self.curve.slope(z) ** 2]

        return Moments(*(self.factor**2 * expect(integrands, q, max(1e-10, self.curve.epsilon / 10))).tolist())

    def kernel(self, q: float, correlations: Sequence[float]) -> np.ndarray:
        """Each input is a shared normal plus one of its own. Averaging over its own blurs f, which one FFT does."""
        spectrum = np.fft.rfft(self.factor * self.curve.value(math.sqrt(q) * _CELLS))
        results = []
        for c in correlations:
            blurred = np.fft.irfft(spectrum * np.exp(-(1 - abs(c)) * _FREQUENCIES**2 / 2))
            weights = np.exp(-(_CELLS**2 - _CELLS[len(_CELLS) // 2] ** 2) / (2 * abs(c) + 1e-30))
            results.append(np.average(blurred * (blurred if c >= 0 else blurred[::-1]), weights=weights))
        return np.array(results)


class Linear:
    """The function f(u) = u, by which an ordinary gated unit multiplies its gate."""

    def moments(self, q: float) -> Moments:
        return Moments(q, 1.0, 1.0)

    def kernel(self, q: float, correlations: Sequence[float]) -> np.ndarray:
        return q * np.array(correlations)


@dataclass(frozen=True)
class Separable:
    """A function a(g) b(u). Its inputs are independent, so each expectation is a product of one-dimensional ones."""

    first: Integrals
    second: Integrals

    def moments(self, q: float) -> Moments:
        a, b = self.first.moments(q), self.second.moments(q)
        return Moments(
            a.second * b.second, a.second * b.growth + b.second * a.growth, a.second * b.slope + b.second * a.slope
        )

    def kernel(self, q: float, correlations: Sequence[float]) -> np.ndarray:
        return self.first.kernel(q, correlations) * self.second.kernel(q, correlations)


@dataclass(frozen=True)
class Joint:
    """Any other function of g and u. Its kernel would be an integral in four dimensions, and is not computed."""

    curve: Curve

    def moments(self, q: float) -> Moments:
        def integrands(g: np.ndarray, u: np.ndarray) -> list[np.ndarray]:
            value, (in_g, in_u) = self.curve.value(g, u), self.curve.partials(g, u)
            # The value itself is integrated only to steer the panels to steep places, which its square can hide.
            return [value**2, value**2 * ((g**2 + u**2) / q - 2) / (2 * q), in_g**2 + in_u**2, value]

        return Moments(*expect_pair(integrands, q, max(1e-9, self.curve.epsilon), panels=16).tolist()[:3])

    def kernel(self, q: float, correlations: Sequence[float]) -> np.ndarray:
        return np.full(len(correlations), np.nan)


def integrals_of(curve: Curve) -> Integrals:
    """Choose the cheapest way to integrate this activation."""
    if curve.activation.two_inputs:
        return _factorised(curve) or Joint(curve)
    return Separable(OneInput(curve), Linear()) if curve.activation.gated else OneInput(curve)


def _factorised(curve: Curve) -> Separable | None:
    """The factors of f, if on a grid its values and slopes are those of f(g, u0) f(g0, u) / f(g0, u0)."""
    g, u = _SAMPLES[:, None], _SAMPLES + 1.3e-3
    with np.errstate(all="ignore"):
        values = curve.value(g, u)
        central = np.where((np.abs(g) < 3) & (np.abs(u) < 3) & np.isfinite(values), np.abs(values), 0)
        i, j = np.unravel_index(central.argmax(), central.shape)
        if not central[i, j]:
            return None
        a, b, factor = curve.section(0, float(u[j])), curve.section(1, float(g[i, 0])), 1 / float(values[i, j])
        products = a.value(g) * b.value(u), a.slope(g) * b.value(u), a.value(g) * b.slope(u)
        tolerance = max(1e-8, 100 * curve.epsilon)
        for found, product in zip((values, *curve.partials(g, u)), products, strict=True):
            # Far out, a factor may overflow although the function does not, or the reverse.
            compared = (np.isfinite(found) & np.isfinite(product)) | ((np.abs(g) < 12) & (np.abs(u) < 12))
            if not np.isclose(found, factor * product, tolerance, 1e-12 * central[i, j])[compared].all():
                return None
    return Separable(OneInput(a), OneInput(b, factor))


def moments_at_zero(curve: Curve) -> Moments | None:
    """The limits of the moments as q falls to 0. None unless V(0) = 0, which makes q = 0 a fixed point."""
    tiny = np.array([-_TINY, _TINY])
    if curve.activation.two_inputs:

        def integrands(g: np.ndarray, u: np.ndarray) -> list[np.ndarray]:
            # Near the origin f equals its tangent, which is free of the rounding in its values.
            in_g, in_u = curve.partials(g, u)
            return [((g * in_g + u * in_u) / _TINY) ** 2, in_g**2 + in_u**2]

        if not np.abs(curve.value(tiny[:, None], 1.3 * tiny)).max() < 1e-7:
            return None
        growth, slope = expect_pair(integrands, _TINY**2, max(1e-9, curve.epsilon), 16, atol=1e-20).tolist()
    elif curve.activation.gated:
        growth = slope = float(np.mean(curve.value(tiny) ** 2))
    elif np.abs(curve.value(tiny)).max() < 1e-7:
        growth = slope = float(np.mean(curve.slope(tiny) ** 2))
    else:
        return None
    if not math.isfinite(growth + slope):
        return None
    return Moments(0.0, growth, slope) if slope > 1e-20 else Moments(0.0, 0.0, 0.0)
