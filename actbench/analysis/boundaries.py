"""The levels of a group-sequential design, from Lan and DeMets's Pocock-type spending function."""

import functools
from bisect import bisect_right
from statistics import NormalDist

import numpy as np


@functools.cache
def z_boundaries(counts: tuple[int, ...], alpha: float) -> tuple[float, ...]:
    """The two-sided boundary at each count. By the share t of the last count, `alpha ln(1 + (e - 1) t)` is spent."""
    shares = np.array(counts) / counts[-1]
    spent = np.diff(alpha * np.log1p((np.e - 1) * shares), prepend=0)
    correlation = np.sqrt(np.minimum.outer(shares, shares) / np.maximum.outer(shares, shares))
    found = [_two_sided(spent[0])]
    for count in range(2, len(counts) + 1):
        found.append(_next_boundary(np.array(found), correlation[:count, :count], spent[count - 1], alpha))
    return tuple(found)


def nominal_level(counts: tuple[int, ...], seeds: int, alpha: float) -> float:
    """The level at which a test on so many seeds is significant. A t-test is compared with it by its p-value."""
    if len(counts) == 1:
        return alpha
    boundary = z_boundaries(counts, alpha)[max(0, bisect_right(counts, seeds) - 1)]
    return float(f"{2 * NormalDist().cdf(-boundary):.4g}")  # The integration's error lies beyond these digits.


def _next_boundary(earlier: np.ndarray, correlation: np.ndarray, spent: float, alpha: float) -> float:
    """The boundary that is the first to be crossed with probability `spent`."""
    from scipy import optimize, stats

    def excess(boundary: float) -> float:
        below = stats.multivariate_normal.cdf(
            [*earlier, -boundary],
            cov=correlation,
            lower_limit=[*-earlier, -np.inf],
            abseps=1e-4 * spent,
            maxpts=200_000,
            rng=np.random.default_rng(0),
        )
        return np.log(2 * below / spent)

    return float(optimize.brentq(excess, _two_sided(alpha) - 0.01, _two_sided(spent) + 0.01, xtol=1e-5))


def _two_sided(level: float) -> float:
    return -NormalDist().inv_cdf(level / 2)
