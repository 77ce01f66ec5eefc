"""Checks of a function of two inputs. The checks of one input run on its sections, in g and in u."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from actbench.activations.definition import Activation
from actbench.lab.checks import floats
from actbench.lab.checks.subject import Subject, finding
from actbench.records.lab import Accuracy, Break, Finding

HELD = (1.0, -2.5, 0.0, 12.0, -100.0)
"""The values at which the other input is held. Every dtype represents them exactly."""


class TwoInputs(Subject):
    """A subject with a section along each input for every held value."""

    def __init__(self, activation: Activation, dtypes: tuple[str, ...], held: tuple[float, ...] = HELD) -> None:
        super().__init__(activation, dtypes)
        self.sections = [Subject(activation, dtypes, axis, value) for axis in (0, 1) for value in held]

    @functools.cached_property
    def breaks(self) -> list[Break]:
        """Each break once, with the first section in which it was found."""
        found: dict[tuple[object, ...], Break] = {}
        for section in self.sections:
            for item in section.breaks:
                found.setdefault((section.variable, item.kind, item.z), item)
        return list(found.values())

    def worst_accuracy(self) -> list[Accuracy]:
        measured = [entry for section in self.sections for entry in section.accuracy]
        return [
            same[0].model_copy(update={key: max(getattr(entry, key) for entry in same) for key in ("value", "slope")})
            for dtype in self.dtypes
            if (same := [entry for entry in measured if entry.dtype == dtype])
        ]


def on_sections(test: Callable[[Subject], Iterator[Finding]]) -> Callable[[Subject], Iterator[Finding]]:
    """Run a check of one input on every section. Most flaws show in many sections, and are reported for the first."""

    def run(subject: Subject) -> Iterator[Finding]:
        assert isinstance(subject, TwoInputs)
        seen: set[tuple[object, ...]] = set()
        for section in subject.sections:
            keyed = [(_flaw(item), item) for item in section.label(test(section))]
            yield from (item for key, item in keyed if key not in seen)
            seen.update(key for key, _ in keyed)

    return run


def _flaw(item: Finding) -> tuple[object, ...]:
    """What two findings share if they describe the same flaw. Corners differ by place, except along a diagonal."""
    if item.z is None:
        return (item.what,)
    if item.check == "corners and jumps":
        return item.input, item.level, "diagonal" if abs(item.z) == abs(item.held or 0) else item.z
    return item.input, item.level, item.cause.partition(".")[0]


def hidden_nan(subject: Subject) -> Iterator[Finding]:
    """A NaN that is always hidden is a fault. One that is hidden in some sections only is a warning."""
    assert isinstance(subject, TwoInputs)
    for name in subject.definition.inputs:
        sections = [section for section in subject.sections if section.variable == name]
        found = [item for section in sections for item in section.label(floats.hidden_nan(section))]
        for item in found[:1]:
            yield item if len(found) == len(sections) else item.model_copy(update={"level": "warning"})


def flat_slopes(subject: Subject) -> Iterator[Finding]:
    """A note for an input whose slope is 0 in every section."""
    assert isinstance(subject, TwoInputs)
    for name in subject.definition.inputs:
        if not any(np.any(s.exact.slope(s.inputs)) for s in subject.sections if s.variable == name):
            yield finding("note", "slope", f"the slope in {name} is 0 everywhere, so that projection gets no gradient")
