"""The analysis of a study's ladder: each baseline's curve, the speed-ups on each rung, and their trends."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from actbench.analysis.decisions import Decision, time_ratio
from actbench.analysis.paired import Estimate
from actbench.analysis.scaling_curve import Rung, Runs, Transform, transform_for
from actbench.analysis.scores import Cell, ComparisonGroup, SplitName, bracketed, grouped
from actbench.analysis.speedups import Fit, Speedup, Trend, fit_baseline, speedups, trend, with_directions
from actbench.errors import InputError


@dataclass(frozen=True)
class Scaling:
    """The curves, speed-ups and trends of one ladder. Arms are known by their names."""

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
    """Compute the speed-ups and trends of one ladder.

    Args:
        rungs: Each size's runs, by the name of the arm.
        candidates: The arms whose speed-ups are wanted.
        baselines: The arms through whose rungs a curve is fitted.
        transform: How scores become the losses that are fitted.
        alpha: The significance level.
        resolution: The smallest step of a score, as in `paired`.
    """
    _check(rungs)
    fits = {baseline: fit_baseline(rungs, baseline, transform) for baseline in baselines}
    found: list[Speedup] = []
    trends = []
    for candidate, fit in product(candidates, fits.values()):
        found += (own := speedups(rungs, candidate, fit, alpha, resolution))
        trends.append(trend(candidate, own, fit, alpha))
    return Scaling(tuple(rungs), transform, fits, tuple(found), tuple(with_directions(trends, alpha)))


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
    """The last stage of each rung, from small to large."""
    scaling: Scaling
    """The fitted curves, speed-ups and trends, without the rungs whose runs a corrected fault made wrong."""
    decisions: Sequence[Decision]
    alpha: float

    @property
    def title(self) -> str:
        return bracketed(self.model, self.ablation) or "The ladder"

    @property
    def candidates(self) -> list[str]:
        """The names of the arms that have a decision on some rung."""
        return list(dict.fromkeys(decision.cell.arm.name for decision in self.decisions))

    def cells(self, name: str) -> list[Cell]:
        return [cell for group in self.groups for cell in group.cells if cell.arm.name == name]

    def decisions_of(self, name: str) -> list[Decision]:
        return [decision for decision in self.decisions if decision.cell.arm.name == name]

    def deciding(self, name: str) -> Decision:
        """Return a candidate's decision on the largest rung that has all its runs. That is its finding overall.

        That is one test, fixed beforehand, so further rungs are no further chances of a win.
        """
        own = self.decisions_of(name)
        finished = [found for found in own if found.has_all_scores and "baseline missing" not in found.kinds]
        return finished[-1] if finished else own[0]

    @cached_property
    def left_out(self) -> dict[str, list[bool]]:
        """For each baseline, whether each interval that `leave_one_out` gives holds the true speed-up of 1."""
        scaling, found = self.scaling, {}
        for name in scaling.fits:
            ratios = (each.compute for each in leave_one_out(scaling.rungs, name, scaling.transform, self.alpha))
            found[name] = [each.low <= 1 <= each.high for each in ratios if each and each.low and each.high]
        return found


def ladders(groups: Sequence[ComparisonGroup], split: SplitName, decisions: Sequence[Decision]) -> Iterator[Ladder]:
    """Yield a ladder for each model and ablation that has rungs. There are none unless all arms' FLOPs are known."""
    if not all(cell.arm.total_flops or cell.arm.reference for group in groups for cell in group.cells):
        return
    on_rungs = (group for group in groups if group.arm.rung is not None and not group.arm.reference)
    for own in grouped(on_rungs, lambda group: (group.arm.ablation, group.arm.group_key.model_index)).values():
        cells, sound = [cell for group in own for cell in group.cells], [group for group in own if not group.is_faulty]
        arm, metric, alpha = cells[0].arm, cells[0].rules.metric, cells[0].rules.decision.alpha
        scored = next((scores for cell in cells for scores in cell.scores[split].values()), None)
        scaling = analyse_scaling(
            [_rung(group, split) for group in sound],
            list(dict.fromkeys(cell.arm.name for group in sound for cell in group.candidates)),
            list(dict.fromkeys(cell.arm.name for group in sound for cell in group.baselines)),
            transform_for(metric.name, metric.higher_is_better),
            alpha,
            1 / scored.n if scored and metric.name == "accuracy" else 0,
        )
        gaps = {(cell.arm.name, cell.arm.rung) for group in own for cell in group.cells if _has_gap(cell, group)}
        explained = (
            replace(found, reason="seeds are missing on this rung") if (found.activation, found.rung) in gaps else found
            for found in scaling.speedups
        )
        scaling = replace(scaling, speedups=tuple(_with_doubts(found, cells) for found in explained))
        decided = [decision for decision in decisions if decision.cell in cells]
        yield Ladder(arm.written_model, arm.ablation, own, scaling, decided, alpha)


def _rung(group: ComparisonGroup, split: SplitName) -> Rung:
    """An arm counts once it has all its scores. One whose every trial diverged counts as diverged on this rung."""
    arms = {}
    for cell in group.cells:
        values = {} if _has_gap(cell, group) else cell.values(split)
        arms[cell.arm.name] = Runs(
            cell.arm.total_flops,
            {0: float("nan")} if cell.no_valid_setting else values if len(values) == len(cell.seeds) else {},
            cell.diverged + cell.no_valid_setting,
            _seconds(cell, group),
            cell.level if len(cell.stops) > 1 else None,
        )
    return Rung(group.arm.rung or "", arms)


def _has_gap(cell: Cell, group: ComparisonGroup) -> bool:
    """Whether a user's table lacks some of the arm's seeds, or lacks them for a baseline that it is compared with."""
    return bool(cell.lacks_seeds_of) or any(cell.arm.name in other.lacks_seeds_of for other in group.baselines)


def _seconds(cell: Cell, group: ComparisonGroup) -> Estimate | None:
    """Time a whole run. Only ratios matter, so the interval is that of its ratio to the first baseline's."""
    first = group.baselines[0].cost if group.baselines else None
    if not (first and first.step_seconds) or (ratio := time_ratio(cell.cost, first)) is None:
        return None
    scale = first.step_seconds * cell.arm.steps
    return Estimate(ratio.mean * scale, ratio.low and ratio.low * scale, ratio.high and ratio.high * scale)


def _with_doubts(found: Speedup, cells: Sequence[Cell]) -> Speedup:
    """Add a note to a speed-up from a rung that was not tuned to an optimum."""
    names = found.activation, found.baseline
    on_edge = {cell.arm.name: cell.selection for cell in cells if cell.arm.rung == found.rung and cell.is_on_edge}
    doubts = [
        f"{name}'s best " + ("rate is on the grid's edge" if on_edge[name].edge else "recipe is on the edge of a range")
        for name in names
        if name in on_edge and found.compute
    ]
    return replace(found, note="; ".join(filter(None, [found.note, *doubts])) or None)
