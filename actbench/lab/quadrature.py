"""Expectations under a normal input, for functions that may have corners, jumps or fast oscillation anywhere."""

import math
from collections.abc import Callable

import numpy as np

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
