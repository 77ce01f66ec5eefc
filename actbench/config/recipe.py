"""`tune.recipe`: the settings that tuning varies beside the learning rate, and the points at which it tries them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import JsonValue

from actbench.errors import unknown

NUMBERS = (
    "train.warmup_steps",
    "train.weight_decay",
    "train.beta1",
    "train.beta2",
    "train.momentum",
    "train.clip",
    "train.final_rate_fraction",
    "train.decay_fraction",
    "train.label_smoothing",
)
"""The recipe keys whose values are arguments of the compiled program, so that tuning them compiles nothing new."""
WORDS = ("init", "train.optimizer", "train.schedule", "train.decay_all")
MOST_RECIPES = 32

Dimensions = Mapping[str, Sequence[JsonValue]]
Point = dict[str, JsonValue]


def checked(dimensions: dict[str, Any]) -> dict[str, Any]:
    """Refuse what is wrong whatever the other settings are. Planning checks the values themselves."""
    for key, values in dimensions.items():
        if key not in (*NUMBERS, *WORDS):
            error = unknown("recipe key", key, [*NUMBERS, *WORDS])
            raise ValueError(f"{error} The rate has tune.learning_rates, and an ablation can vary other settings")
        if len(values) < 2 or len(set(map(repr, values))) < len(values):
            raise ValueError(f"{key} needs two numbers, which are a range, or several different choices")
        if is_range(values) and not values[0] < values[1]:
            raise ValueError(f"the range of {key} must be [low, high] with low < high, not {list(values)}")
    if (count := _combinations(dimensions)) > MOST_RECIPES:
        raise ValueError(f"its choices make {count:,} recipes, and the limit is {MOST_RECIPES}")
    return dimensions


def is_range(values: Sequence[Any]) -> bool:
    return len(values) == 2 and all(type(value) in (int, float) for value in values)


def open_ends(dimensions: Dimensions) -> Iterator[tuple[str, str, JsonValue]]:
    """Yield the key, side and tried value of each end of a range that has further valid values beyond it."""
    for key, values in dimensions.items():
        if is_range(values):
            for side, share in (("lowest", 0), ("highest", 1)):
                value = _tried(key, values, share)
                if value != 0 and (key, value) != ("train.decay_fraction", 1):
                    yield key, side, value


def usual_count(dimensions: Dimensions) -> int:
    """Return a number of points that tries all choices equally often, with two for each range and one more."""
    combinations, ranges = _combinations(dimensions), sum(map(is_range, dimensions.values()))
    return combinations * math.ceil((2 * ranges + 1) / combinations)


def points(dimensions: Dimensions, count: int) -> list[Point]:
    """Return a Latin hypercube over the ranges, ends included, in which the combinations of choices take turns.

    It is built from the multiples of irrational numbers, so that no library's version can change a run's ID.
    """
    keys = sorted(dimensions)
    chosen = [key for key in keys if not is_range(dimensions[key])]
    turns = itertools.cycle(itertools.product(*(dimensions[key] for key in chosen)))
    found: list[Point] = [dict(zip(chosen, next(turns), strict=True)) for _ in range(count)]
    for key, prime in zip((key for key in keys if key not in chosen), (2, 3, 5, 7, 11, 13, 17, 19, 23), strict=False):
        order = sorted(range(count), key=lambda index: (index + 1) * math.sqrt(prime) % 1)
        for rank, index in enumerate(order):
            found[index][key] = _tried(key, dimensions[key], rank / (count - 1) if count > 1 else 0.5)
    return [{key: point[key] for key in keys} for point in found]


def _tried(key: str, ends: Sequence[JsonValue], share: float) -> float:
    low, high = (float(end) for end in ends if isinstance(end, int | float))
    value = between(low, high, share)
    return round(value) if key == "train.warmup_steps" else value


def between(low: float, high: float, share: float) -> float:
    """Return the value at this share of a range. A positive range of a factor of ten or more has a log scale."""
    on_log_scale = low > 0 and high >= 10 * low
    value = low * math.pow(high / low, share) if on_log_scale else low + share * (high - low)
    return min(max(rounded(value), low), high)


def rounded(value: float) -> float:
    """Round to five digits, which keeps run IDs the same on machines that round the last bit differently."""
    return float(f"{value:.5g}")


def _combinations(dimensions: Dimensions) -> int:
    return math.prod(len(values) for values in dimensions.values() if not is_range(values))
