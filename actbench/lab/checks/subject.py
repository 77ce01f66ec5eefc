"""The activation under test, with the inputs and facts that several checks share."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from actbench.activations.curve import Curve
from actbench.activations.definition import Activation
from actbench.lab.breaks import find_breaks, grid, steps_in
from actbench.records.lab import Accuracy, Break, Finding, Level

TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 3e-3}
"""The largest relative error that is allowed in each dtype."""
MOST_BREAKS = 64


class Subject:
    """For a function of two inputs, `axis` and `held` choose the section that is tested, as they do for a `Curve`."""

    def __init__(
        self, activation: Activation, dtypes: tuple[str, ...] = tuple(TOLERANCES), axis: int = 0, held: float = 1.0
    ) -> None:
        self.activation = activation
        self.definition = activation.definition
        self.exact = Curve(activation, axis=axis, held=held)
        self.variable = self.definition.inputs[axis]
        self.dtypes = dtypes
        self.size = 1 + sum(abs(value) for value in activation.knobs.values()) + abs(held) * activation.two_inputs
        """An estimate of the magnitude of intermediate values, whose rounding error even a small result inherits."""
        self.accuracy: list[Accuracy] = []

    def in_dtype(self, dtype: str) -> Curve:
        return Curve(self.activation, dtype, self.exact.axis, self.exact.held)

    def at(self, z: float) -> str:
        """An input as messages give it: "z = 2", or "g = 2, u = 1"."""
        if not self.activation.two_inputs:
            return f"z = {z:.6g}"
        g, u = (self.exact.held, z) if self.exact.axis else (z, self.exact.held)
        return f"g = {g:.6g}, u = {u:.6g}"

    def called(self, quantity: str) -> str:
        """A quantity as messages call it. With two inputs, a derivative is named with its input: "slope in g"."""
        return f"{quantity} in {self.variable}" if self.activation.two_inputs and quantity != "value" else quantity

    def found(self, quantity: str, z: float, got: float) -> str:
        """The opening of a message, such as "the slope at z = 2 is 0.5"."""
        return f"the {self.called(quantity)} at {self.at(z)} is {got:.6g}"

    def label(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        """The findings, marked with the section that they were made in."""
        return (item.model_copy(update=self.exact.place) for item in findings)

    def worst_accuracy(self) -> list[Accuracy]:
        """The largest errors that the checks have measured, by dtype."""
        return self.accuracy

    @functools.cached_property
    def breaks(self) -> list[Break]:
        return find_breaks(self.exact) if self.definition.kind != "vector" else []

    @functools.cached_property
    def special(self) -> np.ndarray:
        """Inputs where code tends to switch: halves, the function's own constants, and steps in autodiff's slope."""
        constants = np.array([value for value in self.exact.constants if 1e-6 < abs(value) < 1e4])
        steps = sorted(steps_in(self.exact.slope, self.exact.slope_epsilon)[0], key=abs)[:MOST_BREAKS]
        return outwards(np.arange(-6, 6.5, 0.5), constants, -constants, steps)

    @functools.cached_property
    def inputs(self) -> np.ndarray:
        """The test inputs: a grid out to 1,000, and each special input with a neighbour on either side."""
        sides = self.special + np.outer([-1e-3, 1e-3], np.maximum(np.abs(self.special), 1))
        return outwards(self.special, sides.ravel(), grid(1e3, 240), np.linspace(-8.01, 8.02, 160))


def outwards(*parts: Any) -> np.ndarray:
    """The distinct inputs, the nearest to 0 first, so that the first failure is the simplest."""
    z = np.unique(np.concatenate(parts)) + 0.0
    return z[np.argsort(np.abs(z), kind="stable")]


def finding(level: Level, check: str, what: str, cause: str = "", z: Any = None, dtype: str | None = None) -> Finding:
    return Finding(level=level, check=check, what=what, cause=cause, z=None if z is None else float(z), dtype=dtype)
