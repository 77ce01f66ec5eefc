"""Finite differences with an automatic step size and an estimate of their error."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

STEPS = 8.0 ** -np.arange(1, 12)
_STENCIL = np.arange(-2, 3)


class Derivative(NamedTuple):
    slope: np.ndarray
    error: np.ndarray
    """The estimated error of `slope`. It is large at a corner or a jump, where no derivative exists."""
    left: np.ndarray
    right: np.ndarray

    def contradicts(self, claimed: np.ndarray) -> np.ndarray:
        """A mask of where the claimed derivative differs from the estimate by much more than its error."""
        allowed = 10 * self.error + 1e-5 * np.abs(self.slope) + 1e-7
        return np.isfinite(allowed) & (np.abs(claimed - self.slope) > allowed)


def differentiate(
    shifted: Callable[[np.ndarray], np.ndarray], scale: np.ndarray | float, epsilon: float, size: np.ndarray | float
) -> Derivative:
    """Take centred and one-sided differences at several step sizes, and return those with the least estimated error.

    `shifted(t)[i]` is the function at its argument plus t[i] times `scale`. `epsilon` is the machine epsilon of its
    computation, and `size` is the magnitude of its intermediate values, which can exceed that of the result.
    """
    steps = STEPS[32 * epsilon < STEPS] if epsilon < 1e-4 else STEPS[:2]
    values = shifted(np.outer(_STENCIL, steps).ravel())
    far_left, near_left, middle, near_right, far_right = values.reshape(5, len(steps), *values.shape[1:])
    with np.errstate(all="ignore"):
        h = steps.reshape(-1, *[1] * (values.ndim - 1)) * scale
        centred = (8 * (near_right - near_left) - (far_right - far_left)) / (12 * h)
        left = (3 * middle - 4 * near_left + far_left) / (2 * h)
        right = (4 * near_right - 3 * middle - far_right) / (2 * h)
        rounding = 4 * epsilon * (np.abs(near_left) + np.abs(near_right) + np.abs(centred) * scale + size) / h
        change = np.abs(np.diff(centred, axis=0))
        # A long step can span a whole feature and still look converged. So its error includes any corner that a
        # shorter step sees, and it is discarded if a shorter step contradicts it.
        corner = np.fmax.accumulate(np.maximum(np.abs(right - left) - 4 * rounding, 0)[::-1])[::-1]
        error = np.concatenate([change, change[-1:]]) + rounding + corner
        for k in range(len(steps) - 1):
            refuted = (np.abs(centred[k + 1 :] - centred[k]) > 4 * (error[k + 1 :] + error[k])).any(axis=0)
            error[k] = np.where(refuted, np.inf, error[k])
    best = np.argmin(np.where(np.isnan(error), np.inf, error), axis=0)[None]
    return Derivative(*(np.take_along_axis(part, best, axis=0)[0] for part in (centred, error, left, right)))


def slope_of(
    function: Callable[[np.ndarray], np.ndarray], z: np.ndarray, epsilon: float, size: float = 1.0
) -> Derivative:
    """The derivative of a pointwise function at each z."""
    scale = np.maximum(np.abs(z), 1)
    return differentiate(lambda t: function(z + np.outer(t, scale)), scale, epsilon, size)
