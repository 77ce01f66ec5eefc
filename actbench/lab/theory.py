"""How a signal travels through a wide, random, plain network: the mean-field theory.

A layer has weights of variance w / fan_in and biases of variance b. If its pre-activations have second moment q, the
next layer's have w V(q) + b, where V(q) = E[f(z)^2] for z ~ N(0, q). A small difference between two inputs grows by
w D(q) in mean square, where D(q) = E[f'(z)^2]. The edge of chaos is where w D = 1 at the fixed point of q.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from actbench.activations.curve import Curve
from actbench.activations.definition import Activation
from actbench.lab.moments import Joint, Moments, integrals_of, moments_at_zero
from actbench.records.lab import Edge
from actbench.usercode import remembered

SCAN = np.logspace(-4, 4, 49)
"""The grid of second moments that is scanned for fixed points."""
NEUTRAL = 1e-6
"""A fixed point is neutral if the map's slope there is within this distance of 1."""


class Signal:
    """The theory of one pointwise or gated activation. A gated unit's two projections are independent."""

    def __init__(self, activation: Activation) -> None:
        self.curve = Curve(activation)
        integrals = integrals_of(self.curve)
        self.moments = functools.cache(integrals.moments)
        self.kernel = integrals.kernel
        self.has_kernel = not isinstance(integrals, Joint)
        """Without a kernel, whatever concerns the correlation of two inputs is NaN."""

    def layer(self, weight: float, bias: float, q: float, c: float) -> tuple[float, float]:
        """Pass two inputs of second moment q and correlation c through one layer, and return the new q and c."""
        same, cross = weight * self.kernel(q, [1, c]) + bias
        return weight * self.moments(q).second + bias, float(np.clip(cross / same, -1, 1))

    def spare_bias(self, q: float) -> float:
        """The bias variance that puts the edge of chaos at this second moment. It may be negative."""
        second, _, slope = self.moments(q)
        return self.gap(q, second / slope) if 0 < slope < math.inf else math.nan

    def gap(self, first: float, second: float) -> float:
        """The difference of two numbers, or zero if it is smaller than the error of the integrals."""
        return 0.0 if abs(first - second) < max(1e-7, 10 * self.curve.epsilon) * abs(second) else first - second

    def edge_at(self, q: float) -> Edge | None:
        _, growth, slope = self.moments(q)
        if not math.isfinite(bias := self.spare_bias(q)):
            return None
        return Edge(weight_variance=1 / slope, bias_variance=bias, second_moment=q, map_slope=growth / slope)

    def edges(self, bias: float) -> list[Edge]:
        """The points of the edge of chaos that have this bias variance and a positive second moment."""
        found = (self.edge_at(q) for q in roots(lambda q: self.spare_bias(q) - bias))
        return [edge.model_copy(update={"bias_variance": bias}) for edge in found if edge]

    def marginal_edges(self) -> list[Edge]:
        """The isolated points of the edge at which the second moment neither attracts nor repels, to first order."""
        found = (self.edge_at(q) for q in roots(lambda q: self.gap(self.moments(q).growth, self.moments(q).slope)))
        return [edge for edge in found if edge and edge.bias_variance >= 0]

    @functools.cached_property
    def at_zero(self) -> Moments | None:
        """The limits of the moments as q falls to 0, if V(0) = 0."""
        return moments_at_zero(self.curve)

    def drift_from_zero(self, weight: float) -> float:
        """Positive if small second moments grow without biases, and negative if they shrink.

        It is the first relative change per layer that exceeds NEUTRAL, scanning upwards from the smallest second
        moment.
        """
        departures = (weight * self.moments(q).second / q - 1 for q in SCAN.tolist())
        return next((departure for departure in departures if not abs(departure) <= NEUTRAL), 0.0)

    def critical(self) -> Edge | None:
        """The point of the edge of chaos that `init = "critical"` uses.

        It is the point without biases if its fixed point is stable, and otherwise the point at q = 1. The result is
        None if that would need a negative bias variance.
        """
        _, growth, slope = self.at_zero or (0.0, 0.0, 0.0)
        if slope > 1e-12 and self.drift_from_zero(1 / slope) <= 0:
            return Edge(weight_variance=1 / slope, bias_variance=0, second_moment=0, map_slope=growth / slope)
        edge = next((edge for edge in self.edges(0.0) if abs(edge.map_slope) < 1), None) or self.edge_at(1.0)
        return edge if edge and edge.bias_variance >= 0 else None


def roots(function: Callable[[float], float]) -> list[float]:
    """The isolated second moments at which a function is zero.

    The scan is finer near 1, where the init rules put a root.
    """
    scanned = [(q, function(q)) for q in sorted([*SCAN.tolist(), 0.98, 1.02])]
    triples = zip(scanned, scanned[1:], scanned[2:], strict=False)
    found = [q for (_, before), (q, value), (_, after) in triples if before and after and not value]
    brackets = [(a, b) for (a, left), (b, right) in itertools.pairwise(scanned) if -math.inf < left * right < 0]
    if brackets:
        from scipy.optimize import brentq

        found += [brentq(function, a, b, rtol=1e-9) for a, b in brackets]
    return sorted(found)


def critical_point(activation: Activation) -> tuple[float, float] | None:
    """The weight and bias variance of `init = "critical"`, or None where the rule falls back to `matched`."""
    return None if activation.definition.kind == "vector" else _critical_point(activation)


@remembered
def _critical_point(activation: Activation) -> tuple[float, float] | None:
    edge = Signal(activation).critical()
    return None if edge is None else (float(f"{edge.weight_variance:.7g}"), float(f"{edge.bias_variance:.7g}"))
