"""The figures of a report: which charts each holds, and its caption."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, product
from operator import attrgetter, itemgetter
from statistics import geometric_mean, median_high, median_low
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from actbench.analysis import curves, hidden
from actbench.analysis.checks import outcome
from actbench.analysis.comparisons import Comparison
from actbench.analysis.ladder import Ladder, Scaling
from actbench.analysis.paired import Estimate, estimate
from actbench.analysis.results import Analysis
from actbench.analysis.scaling_curve import Runs
from actbench.analysis.scores import Cell, ComparisonGroup, grouped
from actbench.analysis.tuning import expected_best
from actbench.records import Curves, Shape
from actbench.report import numbers, wording
from actbench.report.charts import (
    COLOURS,
    Axis,
    Chart,
    Forest,
    Interval,
    Plot,
    Series,
    Style,
    Values,
    estimates,
    has_marks,
    style_of,
)
from actbench.report.table import evenly_spaced

_Item = TypeVar("_Item")
_Value = Callable[[Cell], Estimate | None]
_MOST_SITES = 6
_SITES_OVER_TRAINING = 3
_NEAR_TOLERANCE = 5 * hidden.TOLERANCE
_MOST_BANDS = 3  # More bands of speed-ups than this hide each other.
_FAR = 5  # A difference this many times the median one goes into a plot of its own.
_BY_DEPTH = ("#440154", "#414487", "#2a788e", "#22a884", "#7ad151", "#d8b400")  # Viridis, with a darker end.
_LOSSES: dict[str, Callable[[Curves], Sequence[float]]] = {
    "validation": lambda found: found.val.get("loss", ()),
    "training": lambda found: found.train_loss,
}
_EXTENTS = {
    "measured": "Each curve covers the inputs that the function had at any site after training, without those over "
    "three standard deviations from their site's mean, in the run whose range has the median width. Parameters are as "
    "tuned, and learned ones as they started.",
    "estimated": "Where the runs recorded no range, a curve covers three standard deviations about each site's mean "
    "input after training, but at least -1 to 1 and at most -5 to 5, and its parameters are as written.",
    "fixed": "A function whose inputs were not measured is drawn from -5 to 5, with its parameters as written.",
}
_STEP, _FLOPS = Axis("step"), Axis("training FLOPs", "log")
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
class Figure:
    """Charts that share a caption. A figure that does not apply has no charts."""

    subject: str
    """The model that the charts show. A user's table may name none."""
    caption: str
    charts: Sequence[Chart]


def styles(studies: Sequence[Analysis]) -> dict[str, Style]:
    """Return each activation's style by name. The first baseline is black, and is in every part of a split plot."""
    groups = (group for results in studies for group in results.groups)
    first = next((group.baselines[0].arm.name for group in groups if group.baselines), None)
    arms = [cell.arm for results in studies for group in results.last_groups for cell in group.cells]
    found = {arm.name: Style("#8c8c8c", "o") for arm in arms if arm.reference}
    found |= {first: Style("#000000", "o")} if first else {}
    others = [name for name in dict.fromkeys(arm.name for arm in arms) if name not in found]
    return found | {name: style_of(index, len(others)) for index, name in enumerate(others)}


class Figures:
    """Makes the figures of one report."""

    def __init__(self, results: Analysis, styles: Mapping[str, Style]) -> None:
        self._results, self._styles, self._level = results, styles, numbers.level(results.alpha)
        self._validation = Axis(f"validation {numbers.metric_name(results.metric.name)}")
        self._paired = (
            f"To the right of 0 is {wording.positive(results)}, which is better. Ticks are seeds and the grey band is "
            f"the margin. Thick bars are the {self._level} interval over seeds"
        )

    def differences(self, group: ComparisonGroup) -> Figure:
        found = [each for stage in self._results.stages(group)[::-1] for each in self._results.compared(stage)]
        charts: list[Chart] = []
        for baseline in (cell.arm.name for cell in group.baselines):
            own = [comparison for comparison in found if comparison.baseline.arm.name == baseline]
            forests = self._forests(f"differences-{baseline}", f"Against {baseline}", group, own, outcome)
            charts += [replace(forest, x_label=f"{forest.x_label} over {baseline}") for forest in forests]
        thin = ", and thin bars the interval over seeds and test examples" * any(each.needs_examples for each in found)
        charts.sort(key=lambda chart: chart.name.endswith("-far"))
        return Figure(group.arm.setting, f"{self._paired}{thin}. Each row's result has faced every check.", charts)

    def effects(self, group: ComparisonGroup) -> Figure:
        results = self._results
        own = [
            effect
            for stage in results.stages(group)[::-1]
            for effect in results.effects
            if effect.split == results.split and effect.candidate in stage.cells
        ]
        charts = list(
            self._forests("effects", f"Effect of {group.arm.ablation}", group, own, attrgetter("test.verdict"))
        )
        caption = f"Each arm under the ablation, against itself as written. {self._paired}."
        return Figure(group.arm.setting, caption, charts)

    def _forests(
        self,
        name: str,
        title: str,
        group: ComparisonGroup,
        found: Sequence[Comparison],
        verdict: Callable[[Comparison], str],
    ) -> Iterator[Forest]:
        rows = [
            Interval(
                activation,
                f"{comparison.candidate.stage}: " * ("tuning" in self._results.holds) + verdict(comparison),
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
        extents = [max(margin, abs(row.estimate.mean), *map(abs, row.points)) for row in rows]
        for suffix, remark, own in _near_and_far(rows, extents):
            yield Forest(name + suffix, title + remark, label, own, margin)

    def learning(self, group: ComparisonGroup) -> Figure:
        metric, alpha, plots = self._results.metric.name, self._results.alpha, []
        y = replace(self._validation, scale="log if wide") if metric == "perplexity" else self._validation
        for stage in self._results.stages(group)[::-1]:
            series = [self._band(cell, curves.val_band(cell, metric, alpha)) for cell in stage.cells]
            plots.append(Plot(f"validation-{stage.stage}", f"Validation, {stage.stage}", _STEP, y, series))
        series = [self._band(cell, curves.band(cell, lambda found: found.train_loss, alpha)) for cell in group.cells]
        plots.append(Plot("training", f"Training, {group.stage}", _STEP, Axis("training loss", "log if wide"), series))
        return _figure(group, f"Means over the runs that did not diverge, with {self._level} intervals.", plots)

    def loss_differences(self, group: ComparisonGroup) -> Figure:
        """Show each arm's loss curves minus each baseline's, on a scale that suits the last third of training."""
        cells, plots = [cell for cell in group.cells if not cell.arm.reference], []
        by_share = len({cell.arm.steps for cell in cells}) > 1
        x = Axis("share of training (%)") if by_share else _STEP
        for baseline, (split, pick) in product(group.baselines, _LOSSES.items()):
            series, name = [], baseline.arm.name
            for cell in cells:
                if cell is not baseline and (band := curves.difference(cell, baseline, pick, self._results.alpha)):
                    steps = np.array(band.step) * (100 / cell.arm.steps if by_share else 1)
                    series.append(replace(self._band(cell, band), x=steps))
            extents = [float(np.abs(_late(each)).mean(axis=1).max()) for each in series]
            for suffix, remark, own in _near_and_far(series, extents):
                title, y = f"{split.capitalize()} loss against {name}{remark}", f"{split} loss − {name}'s"
                plot = Plot(f"{split}-loss-minus-{name}{suffix}", title, x, Axis(y), own, levels=[0])
                plots.append(_zoomed(plot))
        caption = (
            f"Each {group.stage} run's loss minus the baseline's on the same seed, so below 0 is better. Means over "
            f"the seeds on which neither diverged, with a {self._level} interval at each step, not corrected for the "
            "number of steps or arms. The scale suits the last third of training, and early steps that lie off it are "
            "left out."
        )
        shares = " The arms take different numbers of steps, and are compared at equal shares of them."
        return _figure(group, caption + shares * by_share, plots)

    def tuning(self, group: ComparisonGroup) -> Figure:
        rates, best = [], []
        for cell in group.cells:
            selection = cell.selection
            # Of the recipes at one rate, the best stands for it.
            by_rate = {score.trial.learning_rate: score for score in reversed(selection.ranking)}
            shown = [by_rate[rate] for rate in sorted(by_rate)]
            rates.append(
                self._series(
                    cell,
                    sorted(by_rate),
                    [score.score for score in shown],
                    joined=not any(score.trial.knobs for score in shown),
                    crosses=[(score.trial.learning_rate, score.score) for score in shown if score.diverged],
                    rings=[(selection.winner.learning_rate, selection.ranking[0].score)] if selection.winner else [],
                )
            )
            best.append(self._series(cell, range(1, len(selection.screened) + 1), expected_best(selection)))
        caption = (
            "Means over the tuning seeds. The expected best score is that of the winner among so many trials, drawn "
            "at random from those run: an arm that leads only on the right owes its lead to tuning."
        )
        by_rates = Plot("rates", "Quality against learning rate", Axis("learning rate", "log"), self._validation, rates)
        by_trials = Plot("trials", "Expected best score", Axis("trials", counts=True), self._validation, best)
        return _figure(group, caption, [by_rates, by_trials])

    def cost(self, group: ComparisonGroup) -> Figure:
        time, memory = [], []
        for cell in group.cells:
            if cell.cost and (score := self._results.score(cell)):
                name = cell.arm.name
                point = estimates(name, self._styles[name], [0.0], [score], joined=False)
                time += [replace(point, x=[cell.cost.step_seconds * 1e3])] if cell.cost.step_seconds else []
                memory += [replace(point, x=[cell.cost.peak_bytes / 2**20])] if cell.cost.peak_bytes else []
        y = Axis(f"{group.stage} " * ("tuning" in self._results.holds) + wording.measure(self._results))
        plots = [
            Plot("time", "Quality against step time", Axis("ms per step"), y, time),
            Plot("memory", "Quality against memory", Axis("peak MiB"), y, memory),
        ]
        return _figure(group, f"Bars are {self._level} intervals over seeds.", plots)

    def thresholds(self, group: ComparisonGroup) -> Figure:
        """Show the loss against the sparsity that thresholds give, over the whole range and near the tolerance."""
        whole, near = [], []
        for cell in group.cells:
            rows = list(hidden.threshold_figures(cell, self._results.alpha))
            zeros = [100 * row["sparsity"].mean for row in rows]
            whole.append(self._estimates(cell, zeros, [row["loss"] for row in rows]))
            near.append(self._estimates(cell, zeros, [row["increase"] for row in rows], factor=100))
        x, increase = Axis("zeros among the hidden activations (%)"), "increase in validation loss (%)"
        plots = [
            Plot("sparsity", "Loss against sparsity", x, Axis("validation loss", "log if wide"), whole),
            Plot("sparsity-increase", "What sparsity costs", x, Axis(increase, most=100 * _NEAR_TOLERANCE), near),
        ]
        caption = (
            f"The {group.stage} runs' selected weights, with each site's smallest outputs set to zero. An arm's first "
            f"point has no threshold. Means over seeds, with {self._level} intervals."
        )
        return _figure(group, caption, plots)

    def peaks(self, group: ComparisonGroup) -> Figure:
        """Show the largest activations over training at a few sites, and their highest value at every site."""
        alpha, y, plots = self._results.alpha, Axis("largest |activation|", "log if wide"), []
        found = {cell: grouped(hidden.peak_figures(cell, alpha), itemgetter("site")) for cell in group.cells}
        sites = list(dict.fromkeys(site for by_site in found.values() for site in by_site))
        for number, site in evenly_spaced(list(enumerate(sites, 1)), _SITES_OVER_TRAINING):
            series = [
                self._estimates(cell, [row["step"] for row in rows], [row["largest_activation"] for row in rows])
                for cell, by_site in found.items()
                if (rows := by_site.get(site))
            ]
            plots.append(Plot(f"largest-site-{number}", f"Site {number}: {site}", _STEP, y, series))
        if len(sites) > _SITES_OVER_TRAINING:
            highest = {cell: hidden.highest_peaks(cell, alpha) for cell in group.cells}
            series = [self._estimates(cell, range(1, len(own) + 1), own) for cell, own in highest.items()]
            plots.append(Plot("largest-by-site", "Highest over training", Axis("site", counts=True), y, series))
        caption = (
            "The largest magnitude among a hidden site's outputs, on one batch of validation examples. Geometric means "
            f"over the {group.stage} runs that did not diverge, with {self._level} intervals."
        )
        return _figure(group, caption, plots)

    def loads(self, group: ComparisonGroup) -> Figure:
        """Show the loads by rank, as multiples of an even load. Of a deep model it shows a few layers."""
        layers: dict[str, list[Series]] = {}
        for cell in group.cells:
            for site, rows in grouped(hidden.load_figures(cell, self._results.alpha), itemgetter("site")).items():
                ranks, loads = [row["rank"] for row in rows], [row["load"] for row in rows]
                layers.setdefault(site, []).append(self._estimates(cell, ranks, loads, factor=len(rows)))
        x, y = Axis("expert, from the busiest", counts=True), Axis("load / even load", include=(0,))
        plots = [
            Plot(f"loads-{site}", site, x, y, layers[site], parity=True)
            for site in evenly_spaced(list(layers), _MOST_SITES)
        ]
        caption = (
            f"Each {group.stage} run's experts are ranked by their share of the router's choices on validation "
            f"examples. Means over seeds, with {self._level} intervals."
        )
        return _figure(group, caption, plots)

    def probes(self, group: ComparisonGroup) -> Figure:
        plots = []
        for moment, quantity, label in _PROBES:
            means = {cell: curves.site_means(cell, moment, quantity) for cell in group.cells}
            series = [self._series(cell, range(1, len(sites) + 1), sites) for cell, sites in means.items()]
            title = f"{label.capitalize()} {'at the start' if moment == 'initial' else 'at the end'}"
            y = Axis(label, include=(0, 0.05)) if label.startswith("share") else Axis(label, "log if wide")
            plots.append(Plot(f"{quantity}-{moment}", title, Axis("site", counts=True), y, series))
        return _figure(group, "Sites in the order of the forward pass, as means over the reported seeds.", plots)

    def knobs(self, group: ComparisonGroup) -> Figure:
        """Show each learned knob in all layers together. Sites at different places in a layer are kept apart."""
        plots = []
        for cell in group.cells:
            name, paths = cell.arm.name, sorted(curves.knob_paths(cell), key=_in_natural_order)
            for place, own in grouped(paths, lambda path: re.sub(r"\d+/", "/", path)).items():
                knob, sites = place.rpartition("/")[2], []
                for number, path in enumerate(own):
                    series = self._band(cell, curves.knob_band(cell, path, self._results.alpha))
                    shade = number % _MOST_SITES * (_MOST_SITES - 1) // max(1, min(len(own), _MOST_SITES) - 1)
                    style, starts = Style(_BY_DEPTH[shade], style_of(shade).marker), [x == 0 for x in series.x]
                    sites.append(replace(series, label=path.rpartition("/")[0] or path, style=style, hollow=starts))
                first = {float(np.array(each.y)[0]) for each in sites if any(each.hollow)}
                y, levels = Axis(knob, whole_intervals=True), list(first) if len(first) == 1 else []
                plot = Plot(
                    f"knobs-{name}-{knob}", f"{knob} of {name}", _STEP, y, (), sites, levels=levels, hollow="start"
                )
                plots += plot.split([sites[i : i + _MOST_SITES] for i in range(0, len(sites), _MOST_SITES)])
        caption = (
            f"Each site's learned value, as a mean over channels and seeds, with {self._level} intervals over seeds."
        )
        lacks_start = not all(any(series.hollow) for plot in plots for series in plot.series)
        caption += (
            " A curve with no start marked begins at the first evaluation, as its runs recorded none." * lacks_start
        )
        return _figure(group, caption, plots)

    def shapes(self, group: ComparisonGroup) -> Figure:
        """Show each activation's value and derivative, over the range that its inputs had in this model."""
        found = [each for cell in group.cells for each in _functions(cell)]
        # A part that is another arm's whole function is shown once, unless its own inputs were measured.
        known = [each.written for each in found if each.label == each.arm]
        shown = []
        for each in found:
            if each.label == each.arm or each.extent == "measured" or each.written not in known:
                shown.append(each)
                known.append(each.written)
        plots = []
        for field, title, label in (("value", "Value", "f(z)"), ("slope", "Derivative", "f'(z)")):
            series = [
                Series(
                    each.label,
                    self._styles[each.arm],
                    each.shape.z,
                    getattr(each.shape, field),
                    dashes=each.number % _MOST_SITES,
                    marked_ends=True,
                )
                for each in shown
            ]
            for suffix, remark, own in _near_and_far(series, _relative_sizes(series), _FAR / 2):
                plots.append(Plot(field + suffix, title + remark, Axis("input z"), Axis(label), own))
        extents = {each.extent for each in shown}
        notes = [note for extent, note in _EXTENTS.items() if extent in extents]
        return _figure(group, " ".join([*notes, "A gated unit shows its gate, or f(z, 1)."]), plots)

    def _series(self, cell: Cell, x: Values, y: Values, **options: Any) -> Series:
        return Series(cell.arm.name, self._styles[cell.arm.name], x, y, **options)

    def _estimates(self, cell: Cell, x: Values, values: Sequence[Estimate | None], factor: float = 1) -> Series:
        """Make an arm's series with a band, from estimates that are multiplied by `factor`."""
        scaled = [each and Estimate(*(factor * e for e in vars(each).values() if e is not None)) for each in values]
        return estimates(cell.arm.name, self._styles[cell.arm.name], x, scaled, intervals="band")

    def _band(self, cell: Cell, band: curves.Band | None) -> Series:
        if band is None:
            return self._series(cell, (), ())
        remark = f"{cell.diverged} diverged" * bool(cell.diverged)
        return self._series(cell, band.step, band.mean, low=band.low, high=band.high, remark=remark)

    def ladder(self, ladder: Ladder) -> Figure:
        """Show the speed-ups, the scores, the best learning rates and the largest activations against size."""
        results, rungs = self._results, {group.arm.rung: group.arm for group in ladder.groups}
        by_params = len({arm.params for arm in rungs.values() if arm.params}) == len(rungs)
        sizes = {name: (arm.params or 0) if by_params else arm.total_flops for name, arm in rungs.items()}
        x = Axis("parameters", "log") if by_params else _FLOPS

        def against_size(name: str, title: str, label: str, value: _Value, edge: str = "") -> list[Plot]:
            def mark(cell: Cell) -> Mark:
                is_on_edge = bool(edge and cell.selection.edge)
                return Mark(cell.arm.rung or "", sizes[cell.arm.rung], value(cell), is_on_edge, cell.no_valid_setting)

            marks = {cell.arm.name: list(map(mark, ladder.cells(cell.arm.name))) for cell in ladder.groups[0].cells}
            series = [over_rungs(arm, self._styles[arm], own) for arm, own in marks.items()]
            names = _rung_names(mark for own in marks.values() for mark in own)
            plot = Plot(name, title, x, Axis(label, "log"), series, x_names=names, dodge=True, hollow=edge)
            return plot.split_by_colour()

        def rate(cell: Cell) -> Estimate | None:
            return Estimate(cell.trial.learning_rate) if cell.trial and cell.stage == "tuned" else None

        def largest(cell: Cell) -> Estimate | None:
            return hidden.geometric_estimate([*filter(None, hidden.largest_activations(cell).values())], results.alpha)

        captioned = {
            "Above 1, the candidate needs less than the baseline for its score. Bands join the rungs' intervals, which "
            "cover the seeds and the curve. A hollow mark lies beyond the baseline's rungs, and a gap is a rung with "
            "no figure.": speedup_plots(ladder.scaling, self._styles),
            f"Means over seeds, with {self._level} intervals. The line is the baseline's fitted curve. A cross at the "
            "top marks a rung on which a run diverged.": score_plots(
                ladder.scaling, self._styles, wording.measure(results), results.alpha
            ),
            "The rate that tuning selected on each rung.": against_size(
                "best-rate", "Best learning rate against size", "learning rate", rate, edge="at the grid's edge"
            ),
            "The largest absolute activation on each rung. Arms are moved a little apart sideways.": against_size(
                "largest-activation", "Largest activation against size", "largest |activation|", largest
            ),
        }
        captions = (f"{plots[0].title.partition(' over ')[0]}: {text}" for text, plots in captioned.items() if plots)
        return Figure(ladder.title, " ".join(captions), [plot for plots in captioned.values() for plot in plots])


def _figure(group: ComparisonGroup, caption: str, plots: Iterable[Plot]) -> Figure:
    return Figure(group.arm.setting, caption, [part for plot in plots for part in plot.split_by_colour()])


def _near_and_far(
    items: Sequence[_Item], extents: Sequence[float], factor: float = _FAR
) -> Iterator[tuple[str, str, list[_Item]]]:
    """Set apart the items that would flatten the others. Each set has a suffix for its name and one for its title."""
    limit = factor * median_low([extent for extent in extents if extent] or [0])
    if max(extents, default=0) < 2 * max((extent for extent in extents if extent <= limit), default=0):
        limit = math.inf  # A second plot would hardly change the scale of the first.
    for suffix, remark, is_far in (("", "", False), ("-far", ", on a wider scale", True)):
        if own := [item for item, extent in zip(items, extents, strict=True) if (extent > limit) == is_far]:
            yield suffix, remark, own


def _late(series: Series) -> np.ndarray:
    """Return the lower ends, the means and the upper ends in the last third of a curve, of shape (3, points)."""
    x = np.array(series.x)
    return np.array([series.low, series.y, series.high])[:, x >= x[-1] * 2 / 3]


def _zoomed(plot: Plot) -> Plot:
    """Fit a plot of differences to its last third, and leave out the early steps at which it would be off the scale.

    The scale covers 0, the late means, and their bands but for a rare spike, with some room for earlier values.
    """
    lates = list(map(_late, plot.series))
    low = min(0, *(min(np.quantile(lows, 0.1), means.min()) for lows, means, _ in lates))
    high = max(0, *(max(np.quantile(highs, 0.9), means.max()) for _, means, highs in lates))
    least, most = low - 0.4 * (high - low), high + 0.4 * (high - low)
    # The last step at which each curve is off the scale. A third of the curves may still run off the plot.
    lasts = [max((x for x, y in np.c_[each.x, each.y] if not least <= y <= most), default=0) for each in plot.series]
    begins, series = sorted(lasts, reverse=True)[len(lasts) // 3], []
    for each in plot.series:
        kept = np.array(each.x) > min(1.05 * begins, np.array(each.x)[-1] * 0.6)
        x, y, lows, highs = np.array([each.x, each.y, each.low, each.high])[:, kept]
        series.append(replace(each, x=x, y=y, low=lows, high=highs))
    return replace(plot, y=replace(plot.y, least=least, most=most, whole_intervals=True), series=series)


def _relative_sizes(series: Sequence[Series]) -> list[float]:
    """Return the width or the height of each curve, whichever is larger, as a multiple of the median curve's."""
    sizes = [(np.ptp(np.array(each.x)), np.abs(np.nan_to_num(np.array(each.y, float))).max()) for each in series]
    medians = [median_high(side) or 1 for side in zip(*sizes, strict=True)]
    return [float(max(np.divide(size, medians))) for size in sizes]


def _in_natural_order(path: str) -> str:
    """Return a key by which layer 2 comes before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), path)


class _Function(NamedTuple):
    """One of an arm's functions, as the figure of shapes draws it."""

    arm: str
    label: str
    number: int
    written: Shape
    shape: Shape
    extent: str
    """Where the range of `shape` comes from, as a key of `_EXTENTS`."""


def _functions(cell: Cell) -> Iterator[_Function]:
    if not (cell.plan and cell.plan.shape):
        return
    name, used, estimated = cell.arm.name, curves.used_shapes(cell), curves.estimated_inputs(cell)
    parts = [(part.site, f"{name}, at {part.site}", part.shape) for part in cell.plan.parts]
    for number, (site, label, written) in enumerate(parts or [(next(iter(used), "hidden"), name, cell.plan.shape)]):
        shape, extent = written, "fixed"
        if own := used.get(site):
            z = np.linspace(own.lowest, own.highest, len(own.value))
            shape, extent = Shape(z=z.tolist(), value=own.value, slope=own.slope), "measured"
        elif estimated and site.startswith("hidden"):
            # The plan's samples are too coarse to show less than -1 to 1.
            kept = [min(estimated[0], -1) <= z <= max(estimated[1], 1) for z in written.z]
            shape, extent = Shape(**{field: list(compress(values, kept)) for field, values in written}), "estimated"
        yield _Function(name, label, number, written, shape, extent)


class Mark(NamedTuple):
    """An arm's value on one rung of a ladder."""

    rung: str
    size: float
    """The rung's FLOPs or parameters."""
    value: Estimate | None
    hollow: bool = False
    diverged: bool = False


def over_rungs(name: str, style: Style, marks: Sequence[Mark], remark: str = "", **options: Any) -> Series:
    """Make one arm's series against size. Arms differ in their dashes too, so that the plot reads in grey."""
    marks, lost = sorted(marks, key=lambda mark: mark.size), sum(mark.diverged for mark in marks)
    return estimates(
        name,
        style,
        [mark.size for mark in marks],
        [mark.value for mark in marks],
        dashes=1 + COLOURS.index(style.colour) % 5 if style.colour in COLOURS else 0,
        hollow=[mark.hollow and mark.value is not None for mark in marks],
        crosses=[(mark.size, math.nan) for mark in marks if mark.diverged],
        remark=", ".join(filter(None, [remark, f"diverged on {numbers.count(lost, 'rung')}" * bool(lost)])),
        **options,
    )


def _rung_names(marks: Iterable[Mark]) -> dict[str, float]:
    by_rung = grouped(marks, lambda mark: mark.rung)
    return {rung: geometric_mean([mark.size for mark in own]) for rung, own in by_rung.items()}


def score_plots(scaling: Scaling, styles: Mapping[str, Style], measure: str, alpha: float) -> list[Plot]:
    """Plot each arm's score against FLOPs, with each baseline's fitted curve. `measure` is such as "test loss"."""

    def mark(rung: str, runs: Runs) -> Mark:
        """A diverged run's score would flatten the plot, and a mean without it would mislead, so neither is drawn."""
        scores = list(runs.scores.values())
        diverged = bool(runs.diverged) or not np.isfinite(scores).all()
        return Mark(rung, runs.flops, None if diverged else estimate(scores, alpha), diverged=diverged)

    series, marks = [], []
    for name in dict.fromkeys([*scaling.fits, *(trend.activation for trend in scaling.trends)]):
        own = [mark(rung.name, runs) for rung in scaling.rungs if (runs := rung.arms.get(name)) and runs.scores]
        if (fit := scaling.fits.get(name)) and fit.curve:
            flops = np.exp(np.linspace(fit.curve.positions[0], fit.curve.positions[-1], 60))
            remark = "badly fitted curve" if fit.reason else "fitted curve"
            series.append(over_rungs(name, styles[name], own, remark, curve=(flops, fit.score(flops))))
        else:
            series.append(over_rungs(name, styles[name], own, joined=False, outlined=True))
        marks += own
    plot = Plot("scaling", "Quality against compute", _FLOPS, Axis(measure), series, x_names=_rung_names(marks))
    return plot.split_by_colour()


def speedup_plots(scaling: Scaling, styles: Mapping[str, Style]) -> list[Plot]:
    """Plot the speed-ups over each baseline against FLOPs, in compute and, where it was measured, in time."""
    sizes, plots = {rung.name: runs.flops for rung in scaling.rungs for runs in rung.arms.values()}, []
    for baseline, kind in product(scaling.fits, ("compute", "time")):
        series, marks = [], []
        for trend in (trend for trend in scaling.trends if trend.baseline == baseline):
            own = [
                Mark(each.rung, each.flops or sizes[each.rung], getattr(each, kind), each.extrapolated)
                for each in scaling.speedups
                if (each.activation, each.baseline) == (trend.activation, baseline) and each.rung in sizes
            ]
            remark = trend.trend * (kind == "compute")
            series.append(over_rungs(trend.activation, styles[trend.activation], own, remark, intervals="both"))
            marks += own
        shown, title = list(filter(has_marks, series)), f"{kind.capitalize()} speed-up over {baseline}"
        count = math.ceil(len(shown) / _MOST_BANDS)
        plot = Plot(f"speedup-{kind}-{baseline}", title, _FLOPS, Axis(f"{kind} speed-up", "log"), shown)
        plot = replace(plot, x_names=_rung_names(marks), parity=True, dodge=True, hollow="extrapolated")
        plots += plot.split([shown[len(shown) * n // count : len(shown) * (n + 1) // count] for n in range(count)])
    return plots
