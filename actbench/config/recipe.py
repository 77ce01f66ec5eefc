"""`tune.recipe`: the settings that tuning varies beside the learning rate, and the points at which it tries them.

The recipes are every combination of the choices, up to 32, repeated until there are two for each range and one more.
Their numbers form a Latin hypercube that includes the ranges' ends. A number is an argument of the compiled program,
unless a plugin reads it or it is a 0 that removes a part of the step. Each choice compiles once.
"""

import itertools
import math
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

from pydantic import JsonValue

from actbench.config.defaults import WARMUPS, Row
from actbench.errors import unknown

NUMBERS = (
    *WARMUPS,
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
Side = Literal["lowest", "highest"]

_AVERAGES = ("train.beta1", "train.beta2", "train.momentum")
"""The numbers whose range widens by their distance from 1."""
_HIGHEST = {
    **dict.fromkeys(_AVERAGES, 0.9999),
    **dict.fromkeys(WARMUPS, 0.8),
    "train.final_rate_fraction": 0.9,
    "train.decay_fraction": 1.0,
    "train.label_smoothing": 0.9,
}
"""The value at which a range stops widening. For a warm-up it is a share of the steps that the schedule leaves."""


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
        if is_range(values) and values[1] - values[0] > sys.float_info.max:
            raise ValueError(f"the range of {key} is wider than a float can hold")
    if dimensions.keys() >= set(WARMUPS):
        raise ValueError("{} and {} both give the warm-up. Keep one".format(*WARMUPS))
    if (count := _combinations(dimensions)) > MOST_RECIPES:
        raise ValueError(f"its choices make {count:,} recipes, and the limit is {MOST_RECIPES}")
    return dimensions


def is_range(values: Sequence[Any]) -> bool:
    return len(values) == 2 and all(type(value) in (int, float) for value in values)


def open_ends(dimensions: Dimensions) -> Iterator[tuple[str, Side, float]]:
    """Yield the key, side and tried value of each end of a range that has further valid values beyond it."""
    for key, values in dimensions.items():
        if is_range(values):
            ends: dict[Side, float] = {"lowest": _tried(key, values, 0), "highest": _tried(key, values, 1)}
            for side, value in ends.items():
                if value != 0 and (key, value) != ("train.decay_fraction", 1):
                    yield key, side, value


def beyond(key: str, ends: Sequence[JsonValue], side: Side, room: float = 1) -> Iterator[float]:
    """Yield the values by which a range widens on one side, until there is no further valid one.

    Each step is the factor from the range's middle to its end, kept between 2 and 10. A range goes down to 0 once it
    is below a tenth of its written end, unless 0 is invalid or, as for clipping, means the opposite.

    Args:
        key: The range's key in `tune.recipe`.
        ends: The range as written.
        side: The side on which it widens.
        room: What the schedule leaves for this key, in the key's own unit.
    """
    low, high = _tried(key, ends, 0), _tried(key, ends, 1)
    near, far = (1 - high, 1 - low) if key in _AVERAGES else (low, high)
    step = min(max(math.sqrt(far / near), 2), 10) if near > 0 else 2
    factor = step if (side == "highest") != (key in _AVERAGES) else 1 / step
    top = _HIGHEST.get(key, math.inf) * room
    value = exact = high if side == "highest" else low
    while value < top if side == "highest" else value > 0:
        exact = 1 - (1 - exact) * factor if key in _AVERAGES else exact * factor
        if side == "highest":
            exact = min(exact, top)
        elif exact < low / 10 and key not in ("train.clip", "train.decay_fraction"):
            exact = 0.0
        before, value = value, round(exact) if key == "train.warmup_steps" else rounded(exact)
        if value != before:
            yield value
        if exact in (0, top):
            return


def giving_way(defaults: Row, study: Row, given: Collection[str], variants: Sequence[Row]) -> Row:
    """Return the defaults without what their recipe and their warm-up would refuse or override in a user's config.

    Args:
        defaults: The default of every key.
        study: The study's validated values, by dotted key, with no default recipe.
        given: The keys that the user set.
        variants: The overrides of each rung and ablation, as written. All are tuned alike, so each counts for all.
    """
    varied = {key for overrides in variants for key in overrides}
    written = {*given, *varied}

    def values(key: str) -> list[Any]:
        return [each[key] for each in (study, *variants) if key in each]

    if all(value == defaults["train.optimizer"] for value in values("train.optimizer")):
        written.discard("train.optimizer")  # The recipe was chosen for this one.
    decays = [value for value in values("train.decay_fraction") if type(value) in (int, float)]
    room = rounded(1 - max(decays)) if "wsd" in values("train.schedule") else 1
    is_constant = "train.schedule" in written and "constant" in values("train.schedule")
    is_own = not all(values("tune.learning_rates")) or varied & {"tune.recipe", "tune.trials"}
    recipe = {} if is_own else {k: v for k, v in defaults["tune.recipe"].items() if not written & _rivals(k)}
    if is_range(ends := recipe.get("train.warmup_fraction", ())):
        recipe["train.warmup_fraction"] = [ends[0], min(ends[1], room)]
        if is_constant or room <= ends[0]:
            del recipe["train.warmup_fraction"]
    fraction = defaults["train.warmup_fraction"]
    fraction = None if fraction is None or is_constant else min(fraction, max(room, 0))
    return {**defaults, "tune.recipe": recipe, "train.warmup_fraction": fraction}


def _rivals(key: str) -> set[str]:
    """Return the keys with which a user decides this one, or may leave it without effect."""
    if key in WARMUPS:
        return set(WARMUPS)
    if key in ("train.decay_fraction", "train.final_rate_fraction"):
        return {key, "train.schedule", *WARMUPS}
    return {key, "train.optimizer"} if key in (*_AVERAGES, "train.decay_all", "train.weight_decay") else {key}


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
