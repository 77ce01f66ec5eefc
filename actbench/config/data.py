"""The `data` section of a config."""

from typing import Literal, Self

from pydantic import model_validator

from actbench.config.fields import Fraction, Maybe, Natural, Section, Text


class DataSettings(Section):
    source: Text = "mnist1d"
    task: Maybe[Literal["classification", "binary", "regression", "language", "field"]] = None
    target: Maybe[str] = None
    head: Literal["identity", "softplus", "tanh"] = "identity"
    val_fraction: Fraction = 0.2
    test_fraction: Fraction = 0.2
    split_seed: Natural = 0

    @model_validator(mode="after")
    def _leaves_training_rows(self) -> Self:
        if self.val_fraction + self.test_fraction >= 1:
            raise ValueError("val_fraction and test_fraction leave nothing to train on")
        return self
