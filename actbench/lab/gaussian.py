"""Expectations under one or two normal inputs, for functions with corners, jumps or fast oscillation.

The double integral is computed as an adaptive integral over g of adaptive integrals over u. A corner along a diagonal
is then a single point of each inner integral, which halving finds cheaply. Cutting the plane into ever smaller squares,
as SciPy's cubature does, would need a number of squares that doubles with every halving.
"""

import math
from collections.abc import Callable

import numpy as np

from actbench.activations import Activation
from actbench.activations.curve import Curve
from actbench.errors import InputError

REACH = 12.0
"""Integrals run over this many standard deviations on either side of 0."""

LOBATTO_NODES = np.concatenate([[-1.0], np.polynomial.Legendre.basis(6).deriv().roots().real, [1.0]])
LOBATTO_WEIGHTS = 2 / (42 * np.polynomial.Legendre.basis(6)(LOBATTO_NODES) ** 2)
"""The seven-point Gauss-Lobatto rule on [-1, 1]. The roots need `.real`, since newer NumPy returns them as complex."""
_MOST_PANELS = 8192


def expect(
    integrands: Callable[[np.ndarray], list[np.ndarray]], variance: float = 1.0, rtol: float = 1e-10
) -> np.ndarray:
    """E[g(z)] for each g, with z ~ N(0, variance). The result is not finite where the integral is not.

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


Integrands = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]
"""Maps arrays of g and u to the values of each function that is integrated."""

_NODES = 0.5 + LOBATTO_NODES * (0.5 - 1e-11)
"""On [0, 1]. The ends are pulled in slightly, so that a panel sees its own side of a jump at its edge."""
_NARROWEST = 1e-13
_MOST_POINTS = 3e7
_BLOCK = 128
"""The number of inner integrals that are refined together, which bounds the memory used."""


class Unresolved(InputError):
    """The integral did not reach its tolerance within the allowed work, so there is no number to trust."""


def expect_pair(
    integrands: Integrands, variance: float = 1.0, rtol: float = 1e-10, panels: int = 64, atol: float = 0.0
) -> np.ndarray:
    """E[h(g, u)] for each integrand h, with g and u independent and N(0, variance). It is not finite if h has a pole.

    `rtol` is the error allowed in each panel, relative to E[|h|]. Each axis starts with `panels` panels, which are
    narrowest near 0. A feature that lies between their nodes can be missed.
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
    """`count` integrals of several integrands each, indexed by integrand and then by integral.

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


VECTOR_WIDTH = 64
"""The width at which a vector activation is measured when no layer gives one."""


def normal_rows(width: int) -> np.ndarray:
    """A fixed sample of standard normal vectors, stratified in each coordinate."""
    from scipy.special import ndtri

    count = max(64, 2**18 // width)
    strata = np.tile(np.arange(count)[:, None], width)
    generator = np.random.default_rng(0)
    return ndtri((generator.permuted(strata, axis=0) + generator.random(strata.shape)) / count)


def second_moment(activation: Activation, width: int = VECTOR_WIDTH) -> float:
    """E[f(Z)^2] for a standard normal Z, rounded so that machines agree on it. It is not finite if the integral is not.

    For two inputs it is E[f(G, U)^2], which for a gate times u equals the second moment of the gate. A vector
    activation's depends on the width of its layer, and is a Monte Carlo estimate.
    """
    curve = Curve(activation)
    with np.errstate(all="ignore"):
        if curve.activation.definition.kind == "vector":
            moment = np.mean(curve.rows(normal_rows(width)) ** 2)
        elif activation.two_inputs:
            (moment,) = expect_pair(lambda g, u: [curve.value(g, u) ** 2], rtol=max(1e-11, curve.epsilon))
        else:
            (moment,) = expect(lambda z: [curve.value(z) ** 2])
    return float(f"{moment:.8g}")
