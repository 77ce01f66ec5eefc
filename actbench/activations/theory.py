"""How a signal travels through a wide, random, plain network: the mean-field theory.

A layer has weights of variance w / fan_in and biases of variance b. If its pre-activations have second moment q, the
next layer's have w V(q) + b, where V(q) = E[f(z)^2] for z ~ N(0, q). A small difference between two inputs grows by
w D(q) in mean square, where D(q) = E[f'(z)^2]. The edge of chaos is where w D = 1 at the fixed point of q.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from actbench.activations.curve import Curve
from actbench.activations.definition import Activation
from actbench.activations.gaussian import expect

SCAN = np.logspace(-4, 4, 49)
"""The second moments among which fixed points are sought."""
NEUTRAL = 1e-6
"""A slope this near 1 neither attracts nor repels."""


class Moments(NamedTuple):
    second: float
    """V(q)."""
    growth: float
    """dV/dq."""
    slope: float
    """D(q)."""


class Edge(NamedTuple):
    """A point on the edge of chaos."""

    weight_variance: float
    bias_variance: float
    second_moment: float
    map_slope: float
    """The slope of the second-moment map there. The fixed point attracts if it is below 1."""


class Signal:
    """The theory of one pointwise or gated activation. A gated unit's two projections are independent."""

    def __init__(self, activation: Activation) -> None:
        self.curve = Curve(activation)
        self.gated = activation.gated
        self.moments = functools.cache(self._moments)

    def _moments(self, q: float) -> Moments:
        def integrands(z: np.ndarray) -> list[np.ndarray]:
            square = self.curve.value(z) ** 2
            # Differentiating the density, not f, keeps the growth right across jumps.
            return [square, square * (z**2 / q - 1) / (2 * q), self.curve.slope(z) ** 2]

        second, growth, slope = expect(integrands, q, max(1e-10, self.curve.epsilon / 10)).tolist()
        if self.gated:
            return Moments(q * second, second + q * growth, second + q * slope)
        return Moments(second, growth, slope)

    def edge_at(self, q: float) -> Edge:
        """The variances that put the edge of chaos at this second moment. The bias variance may come out negative."""
        second, growth, slope = self.moments(q)
        if not 0 < slope < math.inf:
            return Edge(math.nan, math.nan, q, math.nan)
        bias = q - second / slope
        return Edge(1 / slope, 0.0 if abs(bias) < max(1e-8, 10 * self.curve.epsilon) * q else bias, q, growth / slope)

    def zero_bias_edge(self) -> Edge | None:
        """The point on the edge of chaos without biases, if there is one whose fixed point does not repel."""
        tiny = np.array([-1e-12, 1e-12])
        value, slope = self.curve.value(tiny), self.curve.slope(tiny)
        passed = float(np.mean((value if self.gated else slope) ** 2))
        if 1e-12 < passed < math.inf and (self.gated or np.abs(value).max() < 1e-9):
            # At q = 0 the map's slope is 1, so the first visible departure from the diagonal decides.
            departures = (self.moments(q).second / (passed * q) - 1 for q in SCAN.tolist())
            if next((d for d in departures if not abs(d) <= NEUTRAL), 0.0) <= 0:
                return Edge(1 / passed, 0.0, 0.0, 1.0)
        edges = (self.edge_at(q) for q in roots(lambda q: self.edge_at(q).bias_variance))
        return next((edge._replace(bias_variance=0.0) for edge in edges if abs(edge.map_slope) < 1), None)

    def critical(self) -> Edge | None:
        """The zero-bias edge if it is stable, else the edge at second moment 1, if its bias variance can exist."""
        edge = self.zero_bias_edge() or self.edge_at(1.0)
        return edge if edge.bias_variance >= 0 else None


def roots(function: Callable[[float], float]) -> list[float]:
    """The second moments at which a function changes sign."""
    signed = [(q, value) for q in SCAN.tolist() if (value := function(q)) and math.isfinite(value)]
    brackets = [(a, b) for (a, left), (b, right) in itertools.pairwise(signed) if (left < 0) != (right < 0)]
    if not brackets:
        return []
    from scipy.optimize import brentq

    return [brentq(function, a, b, rtol=1e-9) for a, b in brackets]


def critical_point(activation: Activation) -> tuple[float, float] | None:
    """The weight and bias variance of `init = "critical"`, or None where the rule falls back to `matched`."""
    edge = None if activation.definition.kind == "vector" else Signal(activation).critical()
    return edge and (float(f"{edge.weight_variance:.7g}"), float(f"{edge.bias_variance:.7g}"))
