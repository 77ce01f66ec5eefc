"""This module holds the mean-field theory of how a signal travels through a wide, random, plain network.

A layer has weights of variance w / fan_in and biases of variance b. If its pre-activations have second moment q, the
next layer's have w V(q) + b, where V(q) = E[f(z)^2] for z ~ N(0, q). A small difference between two inputs grows by w
D(q) in mean square, where D(q) = E[f'(z)^2]. The edge of chaos is where w D = 1 at the fixed point of q.

The kernel E[f(u) f(v)] maps the correlation of two inputs from layer to layer, and the depth scale is the number of
layers in which a correlation's distance from its fixed point falls by e. Both are computed for a gated unit only if it
is a function of g times a function of u. Fixed points of q are sought at 0 and from 1e-4 to 1e4, and one is stable if
the map's derivative is under 1 there.

`init = "critical"` takes the edge's point without biases if its fixed point is stable, and otherwise its point at q =
1, which need not be stable. Where that would need a negative bias variance, as for softplus, it uses `matched`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from actbench.activations.curve import Curve, rounded
from actbench.activations.definition import Activation
from actbench.lab.gaussian import Moments, factors_of, joint_moments, moments_at_zero
from actbench.plugins import remembered
from actbench.records.lab import Edge, FixedPoint, Phase, PhaseDiagram, Propagation, Stability, Theory

SCAN = np.logspace(-4, 4, 49)
"""The grid of second moments that is scanned for fixed points."""
NEUTRAL = 1e-6
"""A fixed point is neutral if the map's slope there is within this distance of 1."""
DEPTH = 20
"""The number of layers through which a signal is followed."""
_EDGE_WIDTH = 1e-4
"""A gradient factor within this distance of 1 counts as being on the edge of chaos."""


class Signal:
    """The theory of one pointwise or gated activation. A gated unit's two projections are independent."""

    def __init__(self, activation: Activation) -> None:
        self.curve = Curve(activation)
        self._factors = factors_of(self.curve)
        self.moments = functools.cache(self._moments)
        self.has_kernel = bool(self._factors)
        """Whether the unit is a product. Otherwise its kernel, an integral in four dimensions, is left as NaN."""

    def _moments(self, q: float) -> Moments:
        factors = [factor.moments(q) for factor in self._factors]
        return functools.reduce(Moments.times, factors) if factors else joint_moments(self.curve, q)

    def kernel(self, q: float, correlations: Sequence[float]) -> np.ndarray:
        """Return the expected product of the outputs for two examples, at each correlation of their inputs."""
        factors = [factor.kernel(q, correlations) for factor in self._factors]
        return np.prod(factors, axis=0) if factors else np.full(len(correlations), np.nan)

    def drift(self, weight: float, bias: float, q: float) -> float:
        """Return the amount by which one layer changes the second moment q."""
        return self.gap(weight * self.moments(q).second + bias, q)

    def layer(self, weight: float, bias: float, q: float, c: float) -> tuple[float, float]:
        """Pass two inputs of second moment q and correlation c through one layer, and return the new q and c."""
        same, cross = weight * self.kernel(q, [1, c]) + bias
        return weight * self.moments(q).second + bias, float(np.clip(cross / same, -1, 1))

    def spare_bias(self, q: float) -> float:
        """Return the bias variance that puts the edge of chaos at this second moment. It may be negative."""
        second, _, slope = self.moments(q)
        return self.gap(q, second / slope) if 0 < slope < math.inf else math.nan

    def gap(self, first: float, second: float) -> float:
        """Return the difference of two numbers, or zero if it is smaller than the error of the integrals."""
        return 0.0 if abs(first - second) < max(1e-7, 10 * self.curve.epsilon) * abs(second) else first - second

    def edge_at(self, q: float) -> Edge | None:
        """Return the point of the edge of chaos whose fixed point is q, or None. Its bias variance may be negative."""
        _, growth, slope = self.moments(q)
        if not math.isfinite(bias := self.spare_bias(q)):
            return None
        return Edge(weight_variance=1 / slope, bias_variance=bias, second_moment=q, map_slope=growth / slope)

    def edges(self, bias: float) -> list[Edge]:
        """Return the points of the edge of chaos that have this bias variance and a positive second moment."""
        found = (self.edge_at(q) for q in roots(lambda q: self.spare_bias(q) - bias))
        return [edge.model_copy(update={"bias_variance": bias}) for edge in found if edge]

    def marginal_edges(self) -> list[Edge]:
        """Return the edge's isolated points whose second moment neither attracts nor repels, to first order."""
        found = (self.edge_at(q) for q in roots(lambda q: self.gap(self.moments(q).growth, self.moments(q).slope)))
        return [edge for edge in found if edge and edge.bias_variance >= 0]

    @functools.cached_property
    def at_zero(self) -> Moments | None:
        """The limits of the moments as q falls to 0, if V(0) = 0."""
        return moments_at_zero(self.curve)

    def drift_from_zero(self, weight: float) -> float:
        """Return a number that is positive if small second moments grow without biases, and negative if they shrink.

        It is the first relative change per layer that exceeds NEUTRAL, scanning upwards from the smallest second
        moment.
        """
        departures = (weight * self.moments(q).second / q - 1 for q in SCAN.tolist())
        return next((departure for departure in departures if not abs(departure) <= NEUTRAL), 0.0)

    def critical(self) -> Edge | None:
        """Return the point of the edge of chaos that `init = "critical"` uses.

        It is the point without biases if its fixed point is stable, and otherwise the point at q = 1. The result is
        None if that would need a negative bias variance.
        """
        _, growth, slope = self.at_zero or (0.0, 0.0, 0.0)
        if slope > 1e-12 and self.drift_from_zero(1 / slope) <= 0:
            return Edge(weight_variance=1 / slope, bias_variance=0, second_moment=0, map_slope=growth / slope)
        edge = next((edge for edge in self.edges(0.0) if abs(edge.map_slope) < 1), None) or self.edge_at(1.0)
        return edge if edge and edge.bias_variance >= 0 else None


def roots(function: Callable[[float], float]) -> list[float]:
    """Return the isolated zeros of a function of q. The scan is finer near 1, where the init rules put one."""
    scanned = [(q, function(q)) for q in sorted([*SCAN.tolist(), 0.98, 1.02])]
    triples = zip(scanned, scanned[1:], scanned[2:], strict=False)
    found = [q for (_, before), (q, value), (_, after) in triples if before and after and not value]
    brackets = [(a, b) for (a, left), (b, right) in itertools.pairwise(scanned) if -math.inf < left * right < 0]
    if brackets:
        from scipy.optimize import brentq

        found += [brentq(function, a, b, rtol=1e-9) for a, b in brackets]
    return sorted(found)


@remembered
def critical_point(activation: Activation) -> tuple[float, float] | None:
    """Return the weight and bias variance of `init = "critical"`, or None where the rule falls back to `matched`."""
    edge = None if activation.definition.kind == "vector" else Signal(activation).critical()
    return None if edge is None else (float(f"{edge.weight_variance:.7g}"), float(f"{edge.bias_variance:.7g}"))


def theory(signal: Signal, bias_variance: float = 0.05, phases: bool = False) -> Theory:
    """Follow a signal under each init rule, and find the edge of chaos. `phases` adds the phase diagram."""
    with np.errstate(all="ignore"):
        critical, second = signal.critical(), signal.moments(1.0).second
        inits = {"matched": (1 / second, 0.0), "he": (2.0, 0.0), "lecun": (1.0, 0.0)}
        if critical:
            inits["critical"] = critical.weight_variance, critical.bias_variance
        angles = np.linspace(0, np.pi, 37)
        kernel = signal.kernel(1.0, np.cos(angles).tolist())
        return Theory(
            inits=tuple(propagate(signal, name, *variances) for name, variances in inits.items()),
            critical=critical,
            bias_variance=bias_variance,
            edges=tuple(signal.edges(bias_variance)),
            marginal_edges=tuple(signal.marginal_edges()[:4]),
            has_kernel=signal.has_kernel,
            angles=tuple(angles.tolist()),
            kernel=rounded(np.where(np.abs(kernel) < 1e-6 * second, 0, kernel)),
            phases=phase_diagram(signal, max(weight for weight, _ in inits.values())) if phases else None,
        )


def propagate(signal: Signal, init: str, weight: float, bias: float) -> Propagation:
    """Follow a signal that enters with second moment 1 through layers with these weight and bias variances."""
    drift = functools.partial(signal.drift, weight, bias)
    flat = not any(drift(q) for q in SCAN.tolist())
    points = [] if flat else fixed_points(signal, weight, bias)
    # The signal enters at 1 and stops at the first fixed point in the direction of its drift.
    places = [point.second_moment for point in points]
    if drift(1.0) == 0:
        settles: float | None = 1.0
    elif drift(1.0) < 0:
        settles = max((q for q in places if q < 1), default=0.0)
    else:
        settles = min((q for q in places if q > 1), default=None)
    factor = None if settles is None else weight * signal.moments(max(settles, 1e-16)).slope
    factor = factor if factor is not None and math.isfinite(factor) else None
    path = [(1.0, 0.0)]
    for _ in range(DEPTH):
        # Rounding would push the signal off an unstable fixed point, which in theory it never leaves.
        q, c = signal.layer(weight, bias, *path[-1]) if 1e-100 < path[-1][0] < 1e100 else (math.nan, math.nan)
        path.append((1.0 if settles == 1.0 else q, c))
    moments, correlations = np.array(path).T
    return Propagation(
        init=init,
        weight_variance=weight,
        bias_variance=bias,
        fixed_points=tuple(points),
        every_point_fixed=flat,
        second_moments=rounded(moments),
        correlations=rounded(correlations.round(5) + 0.0),
        settles_at=settles,
        gradient_factor=factor,
        phase=_phase(factor),
        depth_scale=_depth_scale(signal, weight, bias, settles, factor) if settles and factor is not None else None,
    )


def fixed_points(signal: Signal, weight: float, bias: float) -> list[FixedPoint]:
    """Return the fixed points of the second moment under these weight and bias variances, with their stability."""

    def point(q: float, slope: float, drift: float = 0.0) -> FixedPoint:
        lean = drift if abs(abs(slope) - 1) <= NEUTRAL else abs(slope) - 1
        stability: Stability = "stable" if lean < 0 else "unstable" if lean else "neutral"
        return FixedPoint(second_moment=float(f"{q:.6g}"), slope=slope, stability=stability)

    points = [point(q, weight * signal.moments(q).growth) for q in roots(lambda q: signal.drift(weight, bias, q))]
    if bias == 0 and signal.at_zero is not None:
        points.insert(0, point(0.0, weight * signal.at_zero.growth, signal.drift_from_zero(weight)))
    return points


def _phase(factor: float | None) -> Phase:
    if factor is None:
        return "unbounded"
    return "critical" if abs(factor - 1) < _EDGE_WIDTH else "ordered" if factor < 1 else "chaotic"


def _depth_scale(signal: Signal, weight: float, bias: float, q: float, factor: float) -> float | None:
    """Return the number of layers over which a correlation's distance from its fixed point falls by a factor of e.

    It follows from the slope of the correlation map at its stable fixed point, which is c = 1 only in the ordered
    phase.
    """
    from scipy.optimize import brentq

    def mapped(c: float) -> float:
        return signal.layer(weight, bias, q, c)[1]

    if _phase(factor) == "critical" or not signal.has_kernel:
        return None
    # A jump decorrelates nearby inputs without showing in the gradient factor, so the map itself is tested.
    slope, top = factor, 1 - 1e-5
    if mapped(top) < top:
        c = brentq(lambda c: mapped(c) - c, 0, top, xtol=1e-8) if mapped(0) > 1e-9 else 0.0
        h = min(1e-3, (1 - c) / 2)
        slope = (mapped(c + h) - mapped(c - h)) / (2 * h)
    return None if slope >= 1 else -1 / math.log(slope) if slope > 1e-6 else 0.0


def phase_diagram(signal: Signal, largest_weight: float) -> PhaseDiagram:
    """Compute, on a grid of weight and bias variances, the gradient factor once a signal from q = 1 has settled.

    V(q) and D(q) are interpolated between the scanned values of q, which is accurate enough for a figure.
    """
    edge = [point for q in np.geomspace(1e-4, 100, 97).tolist() if (point := signal.edge_at(q))]
    weights, biases = np.linspace(0, 1.6 * largest_weight, 81)[1:], np.linspace(0, 0.6, 61)
    second, _, slope = np.log(np.maximum([signal.moments(q) for q in SCAN.tolist()], 1e-300)).T
    # Starting just below 1 keeps rounding from deciding the cells in which 1 is an unstable fixed point.
    q = np.full((len(biases), len(weights)), 1 - 1e-6)
    for _ in range(2000):
        q = np.clip(weights * np.exp(np.interp(np.log(q), np.log(SCAN), second)) + biases[:, None], SCAN[0], SCAN[-1])
    factors = np.where(q < SCAN[-1], weights * np.exp(np.interp(np.log(q), np.log(SCAN), slope)), np.nan)
    return PhaseDiagram(
        weight_variances=tuple(weights.tolist()),
        bias_variances=tuple(biases.tolist()),
        gradient_factors=tuple(rounded(row, 3) for row in factors),
        edge=tuple(point for point in edge if point.bias_variance >= 0),
    )
