"""The `train` section of a config. docs/config.md describes each key.

Run IDs leave out a key that is at its default. So a default here never changes, and a new key's default must give the
numbers that its absence gave.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from actbench.config.fields import (
    Count,
    Fraction,
    Many,
    Maybe,
    Natural,
    NonNegative,
    Positive,
    Section,
    none_if_blank,
)
from actbench.errors import InputError

LENGTHS = ("steps", "epochs", "tokens_per_param")
"""The keys that give the length of a run. A config sets one of them."""
_DEFAULT_STEPS = int("1000")
"""This very object, which `default_config` hands out, means that `steps` was left alone. A user's 1000 is another."""


def _schedule_name(name: Any) -> Any:
    return "cosine" if name in ("warmup_cosine", "warmup-cosine") else name


class TrainSettings(Section):
    steps: Count = _DEFAULT_STEPS
    """While `epochs` or `tokens_per_param` is set, this is not yet known: see `in_steps`."""
    epochs: Maybe[Positive] = None
    tokens_per_param: Maybe[Positive] = None
    batch_size: Count = 100
    accumulate: Count = 1
    remat: bool = False
    learning_rate: Positive = 1e-2
    optimizer: Annotated[str, AfterValidator(str.strip)] = "adamw"
    momentum: Fraction = 0.9
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    schedule: Annotated[Literal["cosine", "constant", "wsd"], BeforeValidator(_schedule_name)] = "cosine"
    warmup_steps: Maybe[Natural] = None
    decay_fraction: Annotated[Positive, Field(le=1)] = 0.2
    final_rate_fraction: Fraction = 0.0
    weight_decay: NonNegative = 0.0
    decay_all: bool = False
    clip: Maybe[NonNegative] = None
    loss: Maybe[str] = None
    label_smoothing: Fraction = 0.0
    dtype: Literal["float32", "bfloat16"] = "float32"
    precision: Literal["default", "highest"] = "default"
    shuffle: bool = True
    augment: Many[Literal["crop", "flip"]] = ()
    eval_every: Maybe[Count] = None
    eval_examples: Maybe[Count] = None
    select: Literal["best", "last"] = "best"
    select_metric: Maybe[str] = None
    checkpoint_seconds: NonNegative = 60.0

    later_keys = (
        "epochs",
        "tokens_per_param",
        "decay_fraction",
        "loss",
        "label_smoothing",
        "accumulate",
        "remat",
        "eval_examples",
    )

    @model_validator(mode="before")
    @classmethod
    def _has_one_length(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        if none_if_blank(values.get("steps")) is None or values["steps"] is _DEFAULT_STEPS:
            values = {key: value for key, value in values.items() if key != "steps"}
        given = [key for key in LENGTHS if none_if_blank(values.get(key)) is not None]
        if len(given) > 1:
            raise ValueError(
                f"{given[0]} and {given[1]} both give the length of a run. Keep one, and set the other to None"
            )
        return values

    @model_validator(mode="after")
    def _batch_divides(self) -> Self:
        if self.batch_size % self.accumulate:
            raise ValueError(
                f"accumulate ({self.accumulate}) must divide batch_size ({self.batch_size}), which is the whole "
                "batch of a step"
            )
        return self

    @model_validator(mode="after")
    def _schedule_fits(self) -> Self:
        if not self.has_steps:
            return self  # It is checked again once the data has given the number of steps.
        if self.warmup >= self.steps:
            raise ValueError(f"warmup_steps ({self.warmup}) must be fewer than steps ({self.steps})")
        if self.schedule == "wsd" and self.warmup + self.decay_steps > self.steps:
            raise ValueError(
                f"a warm-up of {self.warmup} steps and a decay of {self.decay_steps} do not fit into {self.steps} "
                "steps. Lower warmup_steps or decay_fraction"
            )
        return self

    def is_left_out(self, key: str) -> bool:
        return super().is_left_out(key) or (key == "steps" and not self.has_steps)

    @property
    def has_steps(self) -> bool:
        """Whether `steps` gives the length of a run."""
        return self.epochs is None and self.tokens_per_param is None

    def in_steps(self, examples: float) -> "TrainSettings":
        """These settings with their length in `steps`, rounded up.

        `examples` are those of one epoch or, with `tokens_per_param`, those that hold one token for each parameter.
        """
        if self.has_steps:
            return self
        key = "epochs" if self.epochs else "tokens_per_param"
        steps = math.ceil(round(min(getattr(self, key) * examples / self.batch_size, 2.0**62), 6))
        try:
            return TrainSettings.model_validate(self.model_dump() | {key: None, "steps": max(1, steps)})
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input", "steps")
            raise InputError(f"train.{key}={getattr(self, key):g} is {steps:,} steps, and {cause}") from None

    @property
    def micro_batch(self) -> int:
        """The examples that go through the model together."""
        return self.batch_size // self.accumulate

    @property
    def warmup(self) -> int:
        """Steps of linear warm-up."""
        if self.warmup_steps is not None:
            return self.warmup_steps
        return 0 if self.schedule == "constant" else self.steps // 20

    @property
    def decay_steps(self) -> int:
        """Steps of linear decay at the end of the `wsd` schedule."""
        return max(1, round(self.decay_fraction * self.steps))

    @property
    def eval_interval(self) -> int:
        """Steps between evaluations."""
        return min(self.eval_every or -(-self.steps // 20), self.steps)
