"""Checks a study's scores against those of another study, or against published figures."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from actbench.analysis.cells import Cell, ReportedStage, SplitName
from actbench.analysis.paired import Estimate
from actbench.analysis.results import Analysis
from actbench.errors import InputError
from actbench.specs import parse_spec


@dataclass(frozen=True)
class Expected:
    """A score that a study should reproduce.

    A stage, split or metric of None means the one that the study's decisions use.
    """

    model: str
    activation: str
    value: float
    tolerance: float
    stage: ReportedStage | None = None
    split: SplitName | None = None
    metric: str | None = None
    ablation: str | None = None
    rung: str | None = None
    fault: str | None = None
    """What a fault of an earlier release did to the runs that gave the value."""


@dataclass(frozen=True)
class Agreement:
    expected: Expected
    stage: ReportedStage
    split: SplitName
    metric: str
    found: Estimate | None
    """None if the study has no such row, or has not finished it."""
    fault: str | None = None
    """What a fault of an earlier release did to the runs on either side. Such a row never agrees."""

    @property
    def difference(self) -> float | None:
        """The study's score minus the expected one. The sign is not flipped for metrics where lower is better."""
        return self.found.mean - self.expected.value if self.found else None

    @property
    def agrees(self) -> bool:
        slack = 1e-12 * abs(self.expected.value)
        return (
            not self.fault and self.difference is not None and abs(self.difference) <= self.expected.tolerance + slack
        )


def expectations(other: Analysis, results: Analysis, tolerance: float) -> Iterator[Expected]:
    """Turn the scores of `other` into expected values, in the metric that decides `results`.

    They are test scores if both studies have been tested, and otherwise validation scores.
    """
    split: SplitName = "test" if other.look and results.look else "val"
    for cell in (cell for group in other.groups for cell in group.cells):
        if score := cell.estimate(split, results.metric, other.alpha):
            arm = cell.arm
            yield Expected(
                arm.model,
                arm.activation,
                score.mean,
                tolerance,
                cell.stage,
                split,
                results.metric,
                *arm.place[:2],
                arm.fault,
            )


def agreements(results: Analysis, rows: Iterable[Expected]) -> Iterator[Agreement]:
    cells: dict[tuple[object, ...], Cell] = {}
    for cell in (cell for group in results.groups for cell in group.cells):
        arm = cell.arm
        for name in (arm.activation, _canonical(arm.activation)):
            key = arm.ablation, arm.rung, _canonical(arm.model), name
            cells[(*key, cell.stage)] = cells[(*key, None)] = cell
    for row in rows:
        keys = [
            (row.ablation, row.rung, _canonical(row.model), name, row.stage)
            for name in (row.activation, _canonical(row.activation))
        ]
        match = next((cells[key] for key in keys if key in cells), None)
        split, metric = row.split or results.split, row.metric or results.metric
        whole = match is not None and len(match.scores[split]) == len(match.seeds)
        found = match.estimate(split, metric, results.alpha) if match and whole else None
        yield Agreement(
            row,
            match.stage if match else row.stage or results.last_groups[0].stage,
            split,
            metric,
            found,
            (match.arm.fault if match else None) or row.fault,
        )


def _canonical(text: str) -> tuple[object, ...]:
    """Return a key for a model or activation that ignores spacing, keyword order, and 1 versus 1.0."""
    try:
        spec = parse_spec(text)
    except InputError:
        return (text,)

    def show(value: object) -> object:
        return value if isinstance(value, int | float) else repr(value)

    return spec.name, tuple(map(show, spec.args)), tuple((key, show(spec.kwargs[key])) for key in sorted(spec.kwargs))
