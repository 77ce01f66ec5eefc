"""What each figure shows. `drawing` turns these descriptions into pictures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from actbench.analysis import curves
from actbench.analysis.cells import Cell, ComparisonGroup
from actbench.analysis.comparisons import Comparison
from actbench.analysis.paired import Estimate
from actbench.analysis.results import Analysis
from actbench.analysis.tuning import expected_best
from actbench.report import wording
from actbench.report.figures.palette import Style, styles
from actbench.report.figures.scaling import SizeChart

Values = Sequence[float] | np.ndarray
Point = tuple[float, float]
_MOST_SITES, _FAR = 6, 5
_PROBES: tuple[tuple[Literal["initial", "final"], str, str], ...] = (
    ("initial", "second_moment", "pre-activation second moment"),
    ("final", "second_moment", "pre-activation second moment"),
    ("initial", "grad_norm", "gradient norm"),
    ("final", "grad_norm", "gradient norm"),
    ("final", "dead", "share of dead units"),
    ("final", "saturated", "share of saturated inputs"),
    ("final", "sparse", "share of exact zeros"),
)


@dataclass(frozen=True)
class Series:
    label: str
    style: Style
    x: Values
    y: Values
    low: Values | None = None
    high: Values | None = None
    joined: bool = True
    dashes: int = 0
    crosses: Sequence[Point] = ()
    """The points to mark with a cross: trials in which a run diverged."""
    rings: Sequence[Point] = ()
    """The points to mark with a ring: the selected trial."""


@dataclass(frozen=True)
class Lines:
    name: str
    """The chart's file name without a suffix."""
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    log: str = ""
    """The axes to draw logarithmically: "x", "y" or neither."""
    counts: bool = False
    """True if the x values are integers."""
    shares: bool = False
    """True if the y values are fractions between 0 and 1."""
    frame: Sequence[Series] = ()
    """The series that set the axis limits, so that a chart split into several figures has the same axes in each."""


@dataclass(frozen=True)
class Interval:
    label: str
    remark: str
    style: Style
    points: Values
    estimate: Estimate
    outer: Estimate | None
    hollow: bool


@dataclass(frozen=True)
class Forest:
    name: str
    title: str
    x_label: str
    rows: Sequence[Interval]
    margin: float


Chart = Lines | Forest | SizeChart


class Charts:
    """Describes the figures of one study. A method that takes a comparison group yields that group's charts."""

    def __init__(self, results: Analysis) -> None:
        self._results = results
        self._styles: Mapping[str, Style] = styles(results)
        self._validation = f"validation {wording.metric_name(results.metric)}"

    def differences(self, group: ComparisonGroup) -> Iterator[Chart]:
        found = [
            comparison for stage in self._results.stages(group)[::-1] for comparison in self._results.compared(stage)
        ]
        charts: list[Chart] = []
        for baseline in (cell.arm.name for cell in group.baselines):
            own = [comparison for comparison in found if comparison.baseline.arm.name == baseline]
            charts += self._forest(f"differences-{baseline}", f"Against {baseline}", group, own)
        yield from sorted(charts, key=lambda chart: chart.name.endswith("-far"))

    def effects(self, group: ComparisonGroup) -> Iterator[Chart]:
        results = self._results
        own = [
            effect
            for stage in results.stages(group)[::-1]
            for effect in results.effects
            if effect.split == results.split and effect.candidate in stage.cells
        ]
        yield from self._forest("effects", f"Effect of {group.ablation}", group, own)

    def learning(self, group: ComparisonGroup) -> Iterator[Chart]:
        metric, alpha = self._results.metric, self._results.alpha
        for stage in self._results.stages(group)[::-1]:
            series = [self._band(cell, curves.val_band(cell, metric, alpha)) for cell in stage.cells]
            title, log = f"Validation, {stage.stage}", "y" * (metric == "perplexity")
            yield from _sheets(Lines(f"validation-{stage.stage}", title, "step", self._validation, series, log))
        series = [self._band(cell, curves.band(cell, lambda found: found.train_loss, alpha)) for cell in group.cells]
        yield from _sheets(Lines("training", f"Training, {group.stage}", "step", "training loss", series, "y"))

    def tuning(self, group: ComparisonGroup) -> Iterator[Chart]:
        rates, best = [], []
        for cell in group.cells:
            ranking = cell.selection.ranking
            points = {score.trial.key: (score.trial.learning_rate, score.score) for score in ranking}
            # Of the recipes at one rate, the best stands for it.
            ranking = tuple({score.trial.learning_rate: score for score in reversed(ranking)}.values())
            ordered = sorted(points[score.trial.key] for score in ranking)
            rates.append(
                replace(
                    self._series(cell, [x for x, _ in ordered], [y for _, y in ordered]),
                    joined=not any(score.trial.knobs for score in ranking),
                    crosses=[points[score.trial.key] for score in ranking if score.diverged],
                    rings=[points[cell.selection.winner.key]] if cell.selection.winner else [],
                )
            )
            best.append(self._series(cell, range(1, len(cell.selection.screened) + 1), expected_best(cell.selection)))
        yield from _sheets(
            Lines("rates", "Quality against learning rate", "learning rate", self._validation, rates, "x")
        )
        yield from _sheets(Lines("trials", "Expected best score", "trials", self._validation, best, counts=True))

    def cost(self, group: ComparisonGroup) -> Iterator[Chart]:
        time, memory = [], []
        for cell in group.cells:
            if cell.cost and (score := self._results.score(cell)):
                point = self._series(cell, [cell.cost.step_seconds * 1e3], [score.mean])
                point = replace(point, joined=False)
                if score.low is not None and score.high is not None:
                    point = replace(point, low=[score.low], high=[score.high])
                time.append(point)
                memory += [replace(point, x=[cell.cost.peak_bytes / 2**20])] if cell.cost.peak_bytes else []
        quality = f"{group.stage} " * (not self._results.is_imported) + wording.measure(self._results)
        yield from _sheets(Lines("time", "Quality against step time", "ms per step", quality, time))
        yield from _sheets(Lines("memory", "Quality against memory", "peak MiB", quality, memory))

    def probes(self, group: ComparisonGroup) -> Iterator[Chart]:
        for moment, quantity, label in _PROBES:
            means = {cell: curves.site_means(cell, moment, quantity) for cell in group.cells}
            series = [self._series(cell, range(1, len(sites) + 1), sites) for cell, sites in means.items()]
            title = f"{label.capitalize()} {'at the start' if moment == 'initial' else 'at the end'}"
            shares = label.startswith("share")
            chart = Lines(f"{quantity}-{moment}", title, "site", label, series, counts=True, shares=shares)
            yield from _sheets(chart if shares else replace(chart, log="y"))

    def knobs(self, group: ComparisonGroup) -> Iterator[Chart]:
        for cell in group.cells:
            by_knob: dict[str, list[Series]] = {}
            for path in curves.knob_paths(cell):
                series = self._band(cell, curves.knob_band(cell, path, self._results.alpha))
                sites = by_knob.setdefault(path.rpartition("/")[2], [])
                sites.append(replace(series, label=path, dashes=len(sites) % _MOST_SITES))
            for knob, sites in by_knob.items():
                name, title = f"knobs-{cell.arm.name}-{knob}", cell.arm.name
                for start in range(0, len(sites), _MOST_SITES):
                    yield from _sheets(Lines(name, title, "step", knob, sites[start : start + _MOST_SITES]))

    def shapes(self) -> Iterator[Chart]:
        """Yield the plots of each activation's value and slope, which do not depend on a model."""
        arms = {arm.name: arm.shape for arm in self._results.study.manifest.arms if arm.shape}
        for name, label in (("value", "f(z)"), ("slope", "f'(z)")):
            series = [
                Series(activation, self._styles[activation], shape.z, np.array(getattr(shape, name), float))
                for activation, shape in arms.items()
            ]
            yield from _sheets(Lines(name, name.capitalize(), "z", label, series))

    def _series(self, cell: Cell, x: Values, y: Values) -> Series:
        return Series(cell.arm.name, self._styles[cell.arm.name], x, y)

    def _band(self, cell: Cell, band: curves.Band | None) -> Series:
        if band is None:
            return self._series(cell, (), ())
        series = replace(self._series(cell, band.step, band.mean), low=band.low, high=band.high)
        return replace(series, label=f"{series.label}, {cell.diverged} diverged") if cell.diverged else series

    def _forest(self, name: str, title: str, group: ComparisonGroup, found: Sequence[Comparison]) -> Iterator[Chart]:
        rows = [
            Interval(
                activation,
                f"{comparison.candidate.stage}: " * (not self._results.is_imported) + comparison.test.verdict,
                self._styles[activation],
                list(comparison.differences.values()),
                comparison.test.estimate,
                comparison.joint,
                hollow=comparison.candidate.stage != group.stage,
            )
            for activation in (cell.arm.name for cell in group.cells)
            for comparison in found
            if comparison.candidate.arm.name == activation and comparison.test.estimate
        ]
        margin = max((comparison.test.margin for comparison in found), default=0)
        label = f"improvement in {wording.measure(self._results)}"
        # Arms with far larger differences go into a separate chart, so that the others stay readable.
        extents = [max(margin, abs(row.estimate.mean), *map(abs, row.points)) for row in rows]
        limit = _FAR * sorted(extents)[(len(rows) - 1) // 2] if rows else 0
        if near := [row for row, extent in zip(rows, extents, strict=True) if extent <= limit]:
            yield Forest(name, title, label, near, margin)
        if far := [row for row, extent in zip(rows, extents, strict=True) if extent > limit]:
            yield Forest(f"{name}-far", f"{title}, on a wider scale", label, far, margin)


def _sheets(chart: Lines) -> Iterator[Lines]:
    drawn = [series for series in chart.series if len(series.x)]
    sheets = sorted({series.style.sheet for series in drawn if series.style.sheet is not None})
    if len(sheets) < 2:
        yield from [replace(chart, series=drawn)] if drawn else []
        return
    for number, sheet in enumerate(sheets, 1):
        own = [series for series in drawn if series.style.sheet in (sheet, None)]
        yield replace(chart, title=f"{chart.title} ({number}/{len(sheets)})", series=own, frame=drawn)
