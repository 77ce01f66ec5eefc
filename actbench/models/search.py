"""The size at which a growing cost comes nearest to a target, in few tries, because each try traces a model."""

import itertools
from collections.abc import Callable

_SECANT_TRIES = 6
_MOST_REFUSALS = 128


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
