"""Finding the widths at which a model's size is nearest to a target. Each try traces a model, so tries are few."""

import itertools
import math
from collections.abc import Callable

import numpy as np

Widths = tuple[int, ...]
_SECANT_TRIES = 6
_MOST_REFUSALS = 128
_PARTS = 20
_FEW_LAYERS = 6
_TRADES = 4


def nearest(cost: Callable[[int], int | None], target: int, least: int, most: int, guess: float) -> int:
    """A size from `least` to `most`. `cost` is None at a size that the model refuses, which `most` must not be.

    Counts are nearly linear or quadratic in a width, so secants bracket the target in about three tries. Bisection
    takes over for a cost that rises in steps.
    """
    known: dict[int, int] = {}
    refused: set[int] = set()
    below, above, size = least - 1, most, most
    while True:
        if (amount := cost(size)) is None:
            refused.add(size)
        else:
            known[size] = amount
            below, above = (size, above) if amount < target else (below, size)
            if len(known) > 1:
                (first, at_first), (last, at_last) = list(known.items())[-2:]
                by_secant = at_first != at_last and len(known) <= _SECANT_TRIES
                slope = (at_last - at_first) / (last - first)
                guess = last + (target - at_last) / slope if by_secant else (below + above) / 2
        centre = min(max(round(guess), below + 1), above - 1)
        around = (centre + sign * step for step, sign in itertools.product(range(_MOST_REFUSALS), (1, -1)))
        untried = next((size for size in around if below < size < above and size not in refused), None)
        if untried is None or len(refused) >= _MOST_REFUSALS:
            return min(known, key=lambda size: (abs(known[size] - target), size))
        size = untried


def along(shape: Widths, first: float) -> Widths:
    """Widths in the proportions of `shape`. As `first` grows, the layers round up one after another."""
    exact = (width * first / shape[0] for width in shape)
    return tuple(max(1, math.floor(width + (layer + 0.5) / len(shape))) for layer, width in enumerate(exact))


def nearest_layers(cost: Callable[[Widths], int], target: int, shape: Widths, low: int, close: float) -> Widths:
    """A width for each layer, where the target lies between the whole widths `low` and `low + 1`."""
    ends = low * _PARTS, (low + 1) * _PARTS
    best = along(shape, nearest(lambda parts: cost(along(shape, parts / _PARTS)), target, *ends, ends[0]) / _PARTS)
    if abs(cost(best) / target - 1) <= close or len(best) > _FEW_LAYERS:
        return best
    # With few layers each unit is a large step, so trade units between layers. Their costs nearly add up.
    gains = np.array([cost(tuple((best + unit).tolist())) - cost(best) for unit in np.eye(len(best), dtype=int)])
    reaches = (min(2, max(1, width // 6)) for width in best)
    moves = np.array([*itertools.product(*(range(-reach, reach + 1) for reach in reaches))])
    misses = np.maximum(np.abs((cost(best) + moves @ gains) / target - 1), close / 2)
    promising = moves[np.lexsort((np.abs(moves / best).sum(axis=1), misses))[:_TRADES]]
    trades = [tuple(np.maximum(best + move, 1).tolist()) for move in promising]
    return min([best, *trades], key=lambda widths: max(abs(cost(widths) / target - 1), close / 2))
