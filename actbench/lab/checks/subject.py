"""A `Subject` is the activation under test, with the inputs, measurements and wording that the checks share."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from actbench.activations.curve import Curve
from actbench.activations.definition import Activation
from actbench.lab.anatomy import find_breaks, grid, near, steps_in
from actbench.records.lab import Accuracy, Break, Finding, Level

TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 3e-3}
"""The largest relative error that is allowed in each dtype."""
DTYPES = tuple(TOLERANCES)
MOST_BREAKS = 64
HELD = (1.0, -2.5, 0.0, 12.0, -100.0)
"""The values at which the other input is held. Every dtype represents them exactly."""
WIDTH = 4
"""The number of channels at which whole rows are tested."""
Check = Callable[["Subject"], Iterator[Finding]]


class Subject:
    """An activation under test. A function of two inputs is tested in `sections`, with the other input at each `held`.

    A section is a subject too: its input `axis` varies, and the other stays at the first value of `held`.
    """

    def __init__(
        self, activation: Activation, dtypes: Sequence[str] = DTYPES, held: Sequence[float] = HELD, axis: int = 0
    ) -> None:
        self._held = held
        self.activation = activation
        self.definition = activation.definition
        self.exact = Curve(activation, axis=axis, held=held[0])
        self.variable = self.definition.inputs[axis]
        self.dtypes = dtypes
        self.size = 1 + sum(abs(value) for value in activation.knobs.values()) + abs(held[0]) * activation.two_inputs
        """An estimate of the magnitude of intermediate values, whose rounding error even a small result inherits."""
        self.accuracy: list[Accuracy] = []

    def in_dtype(self, dtype: str) -> Curve:
        return Curve(self.activation, dtype, self.exact.axis, self.exact.held)

    def at(self, z: float) -> str:
        """Write an input for a message, as "z = 2" or "g = 2, u = 1"."""
        if not self.activation.two_inputs:
            return f"z = {z:.6g}"
        g, u = (self.exact.held, z) if self.exact.axis else (z, self.exact.held)
        return f"g = {g:.6g}, u = {u:.6g}"

    def called(self, quantity: str) -> str:
        """Name a quantity for a message. With two inputs, a derivative is named with its input: "derivative in g"."""
        quantity = "derivative" if quantity == "slope" else quantity
        return f"{quantity} in {self.variable}" if self.activation.two_inputs and quantity != "value" else quantity

    def found(self, quantity: str, z: float, got: float) -> str:
        """Return the opening of a message, such as "the derivative at z = 2 is 0.5"."""
        return f"the {self.called(quantity)} at {self.at(z)} is {got:.6g}"

    def label(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        """Mark the findings with the section that they were made in."""
        return (item.model_copy(update=self.exact.section_fields) for item in findings)

    def worst_accuracy(self) -> list[Accuracy]:
        """Return the largest errors that the checks have measured in any section, by dtype."""
        measured = [entry for section in self.sections for entry in section.accuracy]
        return [
            same[0].model_copy(update={key: max(getattr(entry, key) for entry in same) for key in ("value", "slope")})
            for dtype in self.dtypes
            if (same := [entry for entry in measured if entry.dtype == dtype])
        ]

    def all_breaks(self) -> list[Break]:
        """Return the corners and jumps of all sections, each with the first section in which it was found."""
        found: dict[tuple[object, ...], Break] = {}
        for section in self.sections:
            for item in section.breaks:
                found.setdefault((section.variable, item.kind, item.z), item)
        return list(found.values())

    def is_at_break(self, z: np.ndarray, rtol: float = 1e-6) -> np.ndarray:
        return near(z, [found.z for found in self.breaks], rtol)

    @functools.cached_property
    def sections(self) -> list["Subject"]:
        """The functions of one input that are tested. A function that has only one is its own section."""
        if not self.activation.two_inputs:
            return [self]
        return [Subject(self.activation, self.dtypes, [value], axis) for axis in (0, 1) for value in self._held]

    @functools.cached_property
    def breaks(self) -> list[Break]:
        return find_breaks(self.exact) if self.definition.kind != "vector" else []

    @functools.cached_property
    def special(self) -> np.ndarray:
        """The inputs where code tends to switch: halves, the function's constants, and steps in its derivative."""
        constants = np.array([value for value in self.exact.constants if 1e-6 < abs(value) < 1e4])
        steps = sorted(steps_in(self.exact.slope, self.exact.derivative_epsilon)[0], key=abs)[:MOST_BREAKS]
        return outwards(np.arange(-6, 6.5, 0.5), constants, -constants, steps)

    @functools.cached_property
    def inputs(self) -> np.ndarray:
        """The test inputs: a grid out to 1,000, and each special input with a neighbour on either side."""
        sides = self.special + np.outer([-1e-3, 1e-3], np.maximum(np.abs(self.special), 1))
        return outwards(self.special, sides.ravel(), grid(1e3, 240), np.linspace(-8.01, 8.02, 160))


def on_sections(test: Check) -> Check:
    """Make a check of one input run on every section. A flaw that shows in several is reported for the first."""

    def run(subject: Subject) -> Iterator[Finding]:
        seen: set[tuple[object, ...]] = set()
        for section in subject.sections:
            keyed = [(_flaw(item), item) for item in section.label(test(section))]
            yield from (item for key, item in keyed if key not in seen)
            seen.update(key for key, _ in keyed)

    return run


def _flaw(item: Finding) -> tuple[object, ...]:
    """Return a key that two findings of the same flaw share. Corners differ by position, except along a diagonal."""
    if item.z is None:
        return (item.what,)
    if item.check == "corners and jumps":
        return item.input, item.level, "diagonal" if abs(item.z) == abs(item.held or 0) else item.z
    return item.input, item.level, item.cause.partition(".")[0]


def outwards(*parts: Any) -> np.ndarray:
    """Return the distinct inputs, the nearest to 0 first, so that the first failure is the simplest."""
    z = np.unique(np.concatenate(parts)) + 0.0
    return z[np.argsort(np.abs(z), kind="stable")]


def finding(level: Level, check: str, what: str, cause: str = "", z: Any = None, dtype: str | None = None) -> Finding:
    return Finding(level=level, check=check, what=what, cause=cause, z=None if z is None else float(z), dtype=dtype)


def sample_rows(width: int = WIDTH, sizes: tuple[float, ...] = (1, 0.01, 10, 100)) -> np.ndarray:
    """Return random normal rows at each scale in `sizes`, then a row of zeros and a row of equal entries."""
    normal = np.random.default_rng(0).normal(size=(len(sizes), 6, width)).round(2).clip(-2, 2)
    return np.vstack([*(np.reshape(sizes, (-1, 1, 1)) * normal), np.zeros(width), np.ones(width)])


def row_text(row: np.ndarray) -> str:
    """Write a row of inputs for a message. A gated unit's row holds both of its projections."""
    parts = zip(("g", "u") if len(row) > WIDTH else ("z",), row.reshape(-1, WIDTH), strict=True)
    return ", ".join(f"{name} = [{', '.join(f'{value:.3g}' for value in part)}]" for name, part in parts)
