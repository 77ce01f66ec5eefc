"""The `decision` section of a config. docs/config.md describes each key."""

import itertools
import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from actbench.config.fields import Count, Many, Maybe, NonNegative, Number, Positive, Section, checked_as

MOST_INTERIM_COUNTS = 10


def _margin(value: Any, _: ValidatorFunctionWrapHandler) -> float | str:
    """A number, or a percentage in one spelling."""
    if isinstance(value, str) and (share := re.fullmatch(r"\s*(.*?)\s*%\s*", value)):
        return f"{checked_as(NonNegative, share[1]):.12g}%"
    return checked_as(NonNegative, value)


def _rising(counts: tuple[int, ...]) -> tuple[int, ...]:
    if any(later <= earlier for earlier, later in itertools.pairwise(counts)):
        raise ValueError(f"the counts must rise, as in [5, 10, 20], and are {list(counts[:20])}")
    if counts and counts[0] < 2:
        raise ValueError("the first count must be 2 or more, because one seed gives no interval")
    if len(counts) > MOST_INTERIM_COUNTS:
        raise ValueError(f"has {len(counts):,} counts, and the limit is {MOST_INTERIM_COUNTS}")
    return counts


class DecisionSettings(Section):
    metric: Maybe[str] = None
    margin: Annotated[float | str, WrapValidator(_margin)] = 0.005
    alpha: Annotated[Number, Field(gt=0, lt=1)] = 0.05
    max_time_ratio: Positive = 1.25
    max_memory_ratio: Positive = 1.25
    settle_at: Annotated[Many[Count], AfterValidator(_rising)] = ()

    later_keys = ("settle_at",)

    def margin_at(self, score: float) -> float:
        """The margin in the metric's units, against a baseline with this mean score."""
        return float(self.margin[:-1]) / 100 * abs(score) if isinstance(self.margin, str) else self.margin
