"""The analysis of a study's ladder: each baseline's curve, the speed-ups on each rung, and their trends."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from actbench.analysis.cells import Cell, ComparisonGroup, SplitName
from actbench.analysis.comparisons import stops_of
from actbench.analysis.decisions import Decision, time_ratio
from actbench.analysis.paired import Estimate, nominal_level
from actbench.analysis.scaling_curve import Rung, Runs, Transform, transform_for
from actbench.analysis.speedups import Fit, Speedup, Trend, fit_baseline, settled, speedups, trend
from actbench.analysis.tuning import edge
from actbench.errors import InputError
from actbench.records import Place, Study


@dataclass(frozen=True)
class Scaling:
    rungs: tuple[Rung, ...]
    transform: Transform
    fits: Mapping[str, Fit]
    speedups: tuple[Speedup, ...]
    """One for each candidate, baseline and rung, in that order."""
    trends: tuple[Trend, ...]
    """One for each candidate and baseline. Together they are the family of Holm's correction."""


def analyse_scaling(
    rungs: Sequence[Rung],
    candidates: Sequence[str],
    baselines: Sequence[str],
    transform: Transform,
    alpha: float = 0.05,
    resolution: float = 0,
) -> Scaling:
    """Compute the speed-ups and trends of one ladder. `resolution` is the smallest step of a score, as in `paired`."""
    _check(rungs)
    fits = {baseline: fit_baseline(rungs, baseline, transform) for baseline in baselines}
    found: list[Speedup] = []
    trends = []
    for candidate, fit in product(candidates, fits.values()):
        found += (own := speedups(rungs, candidate, fit, alpha, resolution))
        trends.append(trend(candidate, own, fit, alpha))
    return Scaling(tuple(rungs), transform, fits, tuple(found), tuple(settled(trends, alpha)))


def leave_one_out(
    rungs: Sequence[Rung], baseline: str, transform: Transform, alpha: float = 0.05
) -> tuple[Speedup, ...]:
    """Leave each of the baseline's rungs out of the fit in turn, and treat it as a candidate.

    The true speed-up is 1, so an interval that misses 1 shows a curve that is trusted too much. This needs four rungs.
    """
    _check(rungs)
    found = []
    for index, rung in enumerate(rungs):
        if baseline in rung.arms:
            fit = fit_baseline([*rungs[:index], *rungs[index + 1 :]], baseline, transform)
            found.append(replace(speedups(rungs, baseline, fit, alpha)[index], time=None))
    return tuple(found)


def _check(rungs: Sequence[Rung]) -> None:
    for name, count in Counter(rung.name for rung in rungs).items():
        if count > 1:
            raise InputError(f"{count} rungs are named {name!r}. Give each rung a name of its own")
    for rung in rungs:
        for name, runs in rung.arms.items():
            for quantity, value in (("FLOPs", runs.flops), ("seconds", runs.seconds.mean if runs.seconds else 1)):
                if not 0 < value < math.inf:
                    raise InputError(f"the {quantity} of {name} on rung {rung.name} must be above 0, and are {value!r}")


@dataclass(frozen=True, eq=False)
class Ladder:
    """One model in the study as written or in one ablation, on every rung."""

    model: str
    ablation: str | None
    groups: Sequence[ComparisonGroup]
    """From small to large."""
    scaling: Scaling
    """It knows the arms by their names."""
    decisions: Sequence[Decision]
    alpha: float

    def cells(self, name: str) -> list[Cell]:
        return [cell for group in self.groups for cell in group.cells if cell.arm.name == name]

    def decisions_of(self, name: str) -> list[Decision]:
        return [decision for decision in self.decisions if decision.cell.arm.name == name]

    def deciding(self, name: str) -> Decision:
        """A candidate's decision on the largest rung that has all its runs, which is its finding over the ladder.

        That is one test, fixed beforehand, so further rungs are no further chances of a win.
        """
        own = self.decisions_of(name)
        finished = [found for found in own if found.has_all_scores and "baseline missing" not in found.kinds]
        return finished[-1] if finished else own[0]

    @cached_property
    def left_out(self) -> dict[str, list[Speedup]]:
        """For each baseline, the speed-ups of its own rungs, each against a curve that was fitted without it."""
        scaling = self.scaling
        checks = {name: leave_one_out(scaling.rungs, name, scaling.transform, self.alpha) for name in scaling.fits}
        return {name: [each for each in found if each.compute and each.compute.low] for name, found in checks.items()}


def holding_one(speedups: Sequence[Speedup]) -> int:
    """How many of their intervals hold 1."""
    return sum((each.compute.low or 1) <= 1 <= (each.compute.high or 1) for each in speedups if each.compute)


def ladders(
    study: Study, groups: Sequence[ComparisonGroup], split: SplitName, decisions: Sequence[Decision]
) -> Iterator[Ladder]:
    manifest, metric = study.manifest, study.manifest.metric_definition
    by_model: dict[Place, list[ComparisonGroup]] = {}
    # An imported table may lack its FLOPs.
    for group in groups if all(arm.total_flops or arm.reference for arm in manifest.arms) else ():
        if group.rung is not None and not group.reference:
            by_model.setdefault(group.place._replace(rung=None), []).append(group)
    for place, own in by_model.items():
        cells = [cell for group in own for cell in group.cells]
        scored = next((scores for cell in cells for scores in cell.scores[split].values()), None)
        sound = [group for group in own if not group.is_faulty]
        scaling = analyse_scaling(
            [_rung(study, group, split) for group in sound],
            list(dict.fromkeys(cell.arm.name for group in sound for cell in group.candidates)),
            list(dict.fromkeys(cell.arm.name for group in sound for cell in group.baselines)),
            transform_for(metric.name, metric.higher_is_better),
            alpha := manifest.settings.decision.alpha,
            1 / scored.n if scored and metric.name == "accuracy" else 0,
        )
        scaling = replace(scaling, speedups=tuple(_with_doubts(found, cells) for found in scaling.speedups))
        decided = [decision for decision in decisions if decision.cell in cells]
        yield Ladder(manifest.settings.models[place.model_index], place.ablation, own, scaling, decided, alpha)


def _rung(study: Study, group: ComparisonGroup, split: SplitName) -> Rung:
    """An arm counts once it has all its scores. One whose every trial diverged is a rung that diverged."""
    alpha, arms = study.manifest.settings.decision.alpha, {}
    for cell in group.cells:
        values, stops = cell.values(split, study.manifest.metric), stops_of(study, cell)
        arms[cell.arm.name] = Runs(
            cell.arm.total_flops,
            {0: float("nan")} if cell.no_valid_setting else values if len(values) == len(cell.seeds) else {},
            cell.diverged + cell.no_valid_setting,
            _seconds(cell, group),
            nominal_level(stops, len(cell.seeds), alpha) if len(stops) > 1 else None,
        )
    return Rung(group.rung or "", arms)


def _seconds(cell: Cell, group: ComparisonGroup) -> Estimate | None:
    """The time of a whole run. Only ratios matter, so its interval is that of its ratio to the first baseline's."""
    first = group.baselines[0].cost if group.baselines else None
    if first is None or (ratio := time_ratio(cell.cost, first)) is None:
        return None
    scale = first.step_seconds * cell.arm.steps
    return Estimate(ratio.mean * scale, ratio.low and ratio.low * scale, ratio.high and ratio.high * scale)


def _with_doubts(found: Speedup, cells: Sequence[Cell]) -> Speedup:
    """A figure from a rung that was not tuned to an optimum is marked."""
    names = found.activation, found.baseline
    on_edge = [cell.arm.name for cell in cells if cell.arm.rung == found.rung and edge(cell.selection)]
    doubts = [f"{name}'s best rate is on the grid's edge" for name in names if name in on_edge and found.compute]
    return replace(found, note="; ".join(filter(None, [found.note, *doubts])) or None)
