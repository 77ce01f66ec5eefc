"""This module computes an activation's expectations under one or two normal inputs.

`expect` and `expect_pair` integrate functions with corners, jumps or fast oscillation. They give the moments and
kernels of the signal theory, where inputs have mean 0 and second moment q, and the two projections of a gated unit are
independent.

The double integral is an adaptive integral over g of adaptive integrals over u. A corner along a diagonal is then a
single point of each inner integral, which halving finds cheaply. Cutting the plane into ever smaller squares, as
SciPy's cubature does, would need twice as many squares with every halving.

The tests hold the double integral to 1e-7 against closed forms. One that does not converge within 30 million points
gives no number, and a plan that needs it for its initialisation is refused.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from actbench.activations.curve import Curve
from actbench.activations.definition import Activation
from actbench.errors import InputError
from actbench.lab.anatomy import grid

REACH = 12.0
"""Integrals run over this many standard deviations on either side of 0."""

LOBATTO_NODES = np.concatenate([[-1.0], np.polynomial.Legendre.basis(6).deriv().roots().real, [1.0]])
LOBATTO_WEIGHTS = 2 / (42 * np.polynomial.Legendre.basis(6)(LOBATTO_NODES) ** 2)
"""The seven-point Gauss-Lobatto rule on [-1, 1]. The roots need `.real`, since newer NumPy returns them as complex."""
_MOST_PANELS = 8192
_NODES = 0.5 + LOBATTO_NODES * (0.5 - 1e-11)
"""The Lobatto nodes on [0, 1]. The ends are pulled in, so that a panel sees its own side of a jump at its edge."""
_NARROWEST = 1e-13
_MOST_POINTS = 3e7
_BLOCK = 128
"""The number of inner integrals that are refined together, which bounds the memory used."""
VECTOR_WIDTH = 64
"""The width at which a vector activation is measured when no layer gives one."""
_CELLS = (np.arange(-(2**14), 2**14) + 0.5) * (10 / 2**14)
_FREQUENCIES = 2 * np.pi * np.fft.rfftfreq(len(_CELLS), _CELLS[1] - _CELLS[0])
_SAMPLES = np.concatenate([grid(1e3, 160), np.linspace(-8.013, 8.027, 320), np.sinh(np.linspace(-28, 28.1, 30))])
"""The values of each input at which a function is tested for being a product."""
_TINY = 1e-14
"""The size of the inputs that stand for the limit q -> 0."""

Integrands = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]
"""A function from arrays of g and u to the values of each integrand."""


class Unresolved(InputError):
    """The integral did not reach its tolerance within the allowed work, so there is no number to trust."""


def expect(
    integrands: Callable[[np.ndarray], list[np.ndarray]], variance: float = 1.0, rtol: float = 1e-10
) -> np.ndarray:
    """Return E[g(z)] for each integrand g, with z ~ N(0, variance). It is not finite where the integral is not.

    Panels are halved until their halves agree with them. The rule is Lobatto's, whose nodes include a panel's ends, so
    no jump hides beside an edge. All panels of a round share one call, which SciPy's adaptive rules cannot do.
    """
    scale = math.sqrt(variance)

    def density(x: np.ndarray) -> np.ndarray:
        return np.stack(integrands(scale * x)) * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)

    def integrate(left: np.ndarray, width: float) -> np.ndarray:
        # The end nodes are pulled in slightly, so that each panel sees its own side of a jump at its edge.
        return density(left[:, None] + width * (0.5 + LOBATTO_NODES * (0.5 - 1e-8))) @ LOBATTO_WEIGHTS * (width / 2)

    width = 0.125
    left = np.arange(-REACH, REACH, width)
    with np.errstate(all="ignore"):
        whole = integrate(left, width)
        size = np.abs(whole).sum(axis=1, keepdims=True)
        total = np.where(np.abs(whole[:, [0, -1]]).sum(axis=1) > 1e-7 * size[:, 0] + 1e-20, np.inf, 0.0)
        while left.size:
            width /= 2
            left = np.stack([left, left + width], axis=1)
            halves = integrate(left.ravel(), width).reshape(len(whole), -1, 2)
            size = np.maximum(size, np.abs(halves).sum(axis=(1, 2))[:, None])
            error = np.abs(halves.sum(axis=2) - whole)
            rough = (error > rtol * size).any(axis=0)
            if width < 1e-12:
                # In panels this narrow a jump's error has vanished, so a large remaining error means a pole.
                total[(error > 1e-3 * size).any(axis=1)] = np.inf
            rough &= width >= 1e-12 and rough.sum() < _MOST_PANELS
            total += halves[:, ~rough].sum(axis=(1, 2))
            left, whole = left[rough].ravel(), halves[:, rough].reshape(len(whole), -1)
    return total


def expect_pair(
    integrands: Integrands, variance: float = 1.0, rtol: float = 1e-10, panels: int = 64, atol: float = 0.0
) -> np.ndarray:
    """Return E[h(g, u)] for each integrand h, with g and u independent and N(0, variance).

    The result is not finite if h has a pole. `rtol` is the error allowed in each panel, relative to E[|h|]. Each axis
    starts with `panels` panels, which are narrowest near 0. A feature that lies between their nodes can be missed.
    """
    scale, points = math.sqrt(variance), 0
    edges = 2 * np.sinh(np.arange(-panels // 2, panels // 2 + 1) * (2 * math.asinh(REACH / 2) / panels))

    def density(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        nonlocal points
        points += np.broadcast(x, y).size
        if points > _MOST_POINTS:
            raise Unresolved(
                f"an integral over g and u of variance {variance:.3g} does not converge within {_MOST_POINTS:.0e} "
                "points: the function oscillates too fast, has a pole, or is lost in rounding"
            )
        return np.stack(integrands(scale * x, scale * y)) * (np.exp(-(x**2 + y**2) / 2) / (2 * math.pi))

    def over_u(_: np.ndarray, x: np.ndarray) -> np.ndarray:
        blocks = [
            _integrate(lambda row, y, g=g: density(g[row, None], y), len(g), edges, allowed)  # type: ignore[misc]
            for g in np.array_split(x.ravel(), -(-x.size // _BLOCK))
        ]
        return np.concatenate(blocks, axis=1).reshape(-1, *x.shape)

    with np.errstate(all="ignore"):
        # A rough estimate of E[|h|] sets the tolerance. The grid is lopsided, so that it avoids the usual poles.
        x, step = np.linspace(-REACH, REACH + 0.013, 192, retstep=True)
        rough = np.abs(density(x[:, None], x + 0.0041)) * step**2
        size = rough.sum(axis=(1, 2))
        beyond_reach = rough[:, [0, -1]].sum(axis=(1, 2)) + rough[:, :, [0, -1]].sum(axis=(1, 2)) > 1e-7 * size + 1e-20
        allowed = rtol * size + atol
        # The outer integral must tolerate the error of the inner ones, or it would refine their noise.
        total = _integrate(over_u, 1, edges, 10 * allowed)[:, 0]
    return np.where(beyond_reach, np.inf, total)


def _integrate(
    function: Callable[[np.ndarray, np.ndarray], np.ndarray], count: int, edges: np.ndarray, allowed: np.ndarray
) -> np.ndarray:
    """Compute `count` integrals of several integrands each, and return them in shape (integrands, count).

    `function(row, x)` gives every integrand at the nodes x[i] of a panel that belongs to integral row[i]. A panel is
    halved until its halves agree with it within `allowed`, which has one entry per integrand.
    """

    def areas(row: np.ndarray, left: np.ndarray, width: np.ndarray) -> np.ndarray:
        return function(row, left[:, None] + width[:, None] * _NODES) @ LOBATTO_WEIGHTS * (width / 2)

    row = np.repeat(np.arange(count), len(edges) - 1)
    left, width = np.tile(edges[:-1], count), np.tile(np.diff(edges), count)
    whole = areas(row, left, width)
    total = np.zeros((len(whole), count))
    while row.size:
        starts = np.stack([left, left + width / 2], axis=1)
        halves = areas(row.repeat(2), starts.ravel(), width.repeat(2) / 2).reshape(len(whole), -1, 2)
        refined = halves.sum(axis=2)
        unsettled = np.abs(refined - whole) > allowed[:, None]
        split = unsettled.any(axis=0) & (width > _NARROWEST)
        # In the narrowest panels a jump's error has vanished, so what is still unsettled there is a pole.
        np.add.at(total.T, row[~split], np.where(unsettled, np.inf, refined).T[~split])
        row, left, width = row[split].repeat(2), starts[split].ravel(), width[split].repeat(2) / 2
        whole = halves[:, split].reshape(len(whole), -1)
    return total


def normal_rows(width: int) -> np.ndarray:
    """Return a fixed sample of standard normal vectors, stratified in each coordinate."""
    from scipy.special import ndtri

    count = max(64, 2**18 // width)
    strata = np.tile(np.arange(count)[:, None], width)
    generator = np.random.default_rng(0)
    return ndtri((generator.permuted(strata, axis=0) + generator.random(strata.shape)) / count)


def second_moment(activation: Activation, width: int = VECTOR_WIDTH) -> float:
    """Return E[f(Z)^2] for a standard normal Z, rounded so that machines agree on it.

    The result is not finite if the integral is not. For two inputs it is E[f(G, U)^2], which for a gate times u equals
    the second moment of the gate. For a vector activation it is a Monte Carlo estimate at this `width`.
    """
    curve = Curve(activation)
    with np.errstate(all="ignore"):
        if activation.definition.kind == "vector":
            moment = np.mean(curve.rows(normal_rows(width)) ** 2)
        elif activation.two_inputs:
            (moment,) = expect_pair(lambda g, u: [curve.value(g, u) ** 2], rtol=max(1e-11, curve.epsilon))
        else:
            (moment,) = expect(lambda z: [curve.value(z) ** 2])
    return float(f"{moment:.8g}")


class Moments(NamedTuple):
    """The expectations that the signal theory needs, for inputs of second moment q."""

    second: float
    """The output's second moment, V(q) = E[f^2]."""
    growth: float
    """The derivative of that second moment, dV/dq."""
    slope: float
    """D(q), the expected squared derivative. For two inputs it is the sum over both partial derivatives."""

    def times(self, other: "Moments") -> "Moments":
        """Return the moments of a product of two functions of independent inputs."""
        growth = self.second * other.growth + other.second * self.growth
        return Moments(self.second * other.second, growth, self.second * other.slope + other.second * self.slope)


@dataclass(frozen=True)
class OneInput:
    """The integrals of a function of one number, which is `factor` times the curve."""

    curve: Curve
    factor: float = 1.0

    def moments(self, q: float) -> Moments:
        def integrands(z: np.ndarray) -> list[np.ndarray]:
            square = self.curve.value(z) ** 2
            # Differentiating the density instead of f keeps the growth right across jumps.
            return [square, square * (z**2 / q - 1) / (2 * q), self.curve.slope(z) ** 2]

        return Moments(*(self.factor**2 * expect(integrands, q, max(1e-10, self.curve.epsilon / 10))).tolist())

    def kernel(self, q: float, correlations: Sequence[float]) -> np.ndarray:
        """Compute the kernel by FFT. Each input is a shared normal plus its own, and averaging over its own blurs f."""
        spectrum = np.fft.rfft(self.factor * self.curve.value(math.sqrt(q) * _CELLS))
        results = []
        for c in correlations:
            blurred = np.fft.irfft(spectrum * np.exp(-(1 - abs(c)) * _FREQUENCIES**2 / 2))
            weights = np.exp(-(_CELLS**2 - _CELLS[len(_CELLS) // 2] ** 2) / (2 * abs(c) + 1e-30))
            results.append(np.average(blurred * (blurred if c >= 0 else blurred[::-1]), weights=weights))
        return np.array(results)


class Linear:
    """The integrals of f(u) = u, by which an ordinary gated unit multiplies its gate."""

    def moments(self, q: float) -> Moments:
        return Moments(q, 1.0, 1.0)

    def kernel(self, q: float, correlations: Sequence[float]) -> np.ndarray:
        return q * np.array(correlations)


def joint_moments(curve: Curve, q: float) -> Moments:
    """Return the moments of an f(g, u) that is no product, from double integrals."""

    def integrands(g: np.ndarray, u: np.ndarray) -> list[np.ndarray]:
        value, (in_g, in_u) = curve.value(g, u), curve.partials(g, u)
        # The value itself is integrated only to steer the panels to steep places, which its square can hide.
        return [value**2, value**2 * ((g**2 + u**2) / q - 2) / (2 * q), in_g**2 + in_u**2, value]

    return Moments(*expect_pair(integrands, q, max(1e-9, curve.epsilon), panels=16).tolist()[:3])


def factors_of(curve: Curve) -> list[OneInput | Linear]:
    """Split a unit into a product of functions of one input each, whose integrals are cheap, or return no factors.

    f(g, u) is such a product if on a grid its values and derivatives are those of f(g, u0) f(g0, u) / f(g0, u0).
    """
    if not curve.activation.two_inputs:
        return [OneInput(curve), Linear()] if curve.activation.gated else [OneInput(curve)]
    g, u = _SAMPLES[:, None], _SAMPLES + 1.3e-3
    with np.errstate(all="ignore"):
        values = curve.value(g, u)
        central = np.where((np.abs(g) < 3) & (np.abs(u) < 3) & np.isfinite(values), np.abs(values), 0)
        i, j = np.unravel_index(central.argmax(), central.shape)
        if not central[i, j]:
            return []
        a, b, factor = curve.section(0, float(u[j])), curve.section(1, float(g[i, 0])), 1 / float(values[i, j])
        products = a.value(g) * b.value(u), a.slope(g) * b.value(u), a.value(g) * b.slope(u)
        tolerance = max(1e-8, 100 * curve.epsilon)
        for found, product in zip((values, *curve.partials(g, u)), products, strict=True):
            # Far out, a factor may overflow although the function does not, or the reverse.
            compared = (np.isfinite(found) & np.isfinite(product)) | ((np.abs(g) < 12) & (np.abs(u) < 12))
            if not np.isclose(found, factor * product, tolerance, 1e-12 * central[i, j])[compared].all():
                return []
    return [OneInput(a), OneInput(b, factor)]


def moments_at_zero(curve: Curve) -> Moments | None:
    """Return the limits of the moments as q falls to 0, or None unless V(0) = 0, which makes q = 0 a fixed point."""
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
