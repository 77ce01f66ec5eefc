"""What the records of an arm's runs say, averaged over seeds: curves, probes and stability."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median_high
from typing import Literal

import numpy as np

from actbench.analysis.paired import t_quantile
from actbench.analysis.scores import Cell, SplitName, grouped
from actbench.analysis.tuning import beats
from actbench.records import Curves, RunRecord, Scores
from actbench.records.runs import UsedShape
from actbench.tasks.metrics import Metric

_STORED = 5e-6  # Relative tolerance, because curves are stored with six significant digits and scores in full.


@dataclass(frozen=True)
class Band:
    """The mean of a curve over the runs that did not diverge, with Student's interval at each step."""

    step: tuple[int, ...]
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Reach:
    """How soon an arm's validation curve reached the baseline's reported validation score on the same seed."""

    reached: int
    seeds: int
    steps: int | None
    """The median over seeds of the first evaluation step that reached it. None if half or more never did."""
    seconds: float | None


def band(cell: Cell, pick: Callable[[Curves], Sequence[float]], alpha: float) -> Band | None:
    """Average the curve that `pick` takes from each run, or return None if no run has it.

    A run that `train.patience` stopped keeps its last value, so that every point is a mean over the same seeds.
    """
    curves = [run.curves for run in _done(cell)]
    steps = max((curve.step for curve in curves), key=len, default=())
    picked = [pick(curve) for curve in curves if 0 < len(pick(curve)) == len(curve.step)]
    values = np.array([np.pad(own, (0, len(steps) - len(own)), "edge") for own in picked])
    return _band(steps, values, alpha) if values.size else None


def _band(steps: tuple[int, ...], values: np.ndarray, alpha: float) -> Band:
    """Average values of shape (seeds, steps)."""
    n, mean = len(values), values.mean(axis=0)
    half = t_quantile(n - 1, alpha / 2) * values.std(axis=0, ddof=1) / math.sqrt(n) if n > 1 else 0
    return Band(steps, mean, mean - half, mean + half)


def difference(cell: Cell, baseline: Cell, pick: Callable[[Curves], Sequence[float]], alpha: float) -> Band | None:
    """Average the arm's curve minus the baseline's on the same seed, over the seeds on which neither run diverged.

    Arms with different numbers of steps, as under a budget of time, are compared at equal shares of their training,
    for which the baseline's curve is interpolated. A run that stopped early keeps its last value.
    """
    ours, theirs = (
        {run.seed: run.curves for run in _done(each) if 0 < len(pick(run.curves)) == len(run.curves.step)}
        for each in (cell, baseline)
    )
    if not (seeds := sorted(ours.keys() & theirs.keys())):
        return None
    stretch = baseline.arm.steps / cell.arm.steps
    longest = max((ours[seed].step for seed in seeds), key=len)
    later = [round(step / stretch) for step in max((theirs[seed].step for seed in seeds), key=len)]
    # Before the baseline's first evaluation there is nothing to subtract.
    steps = tuple(step for step in (*longest, *(step for step in later if step > longest[-1])) if step >= later[0])

    def at(found: Curves, factor: float) -> np.ndarray:
        return np.interp(factor * np.array(steps), found.step, pick(found))

    return _band(steps, np.array([at(ours[seed], 1) - at(theirs[seed], stretch) for seed in seeds]), alpha)


def val_band(cell: Cell, metric: str, alpha: float) -> Band | None:
    return band(cell, lambda curves: curves.val.get(metric, ()), alpha)


def knob_band(cell: Cell, path: str, alpha: float) -> Band | None:
    """Average a learned knob over seeds. The band begins at step 0 if every run recorded where the knob started."""
    found = band(cell, lambda curves: curves.knobs.get(path, ()), alpha)
    starts = [run.initial_knobs.get(path) for run in _done(cell)]
    if found is None or None in starts:
        return found
    start = _band((0,), np.array(starts)[:, None], alpha)
    joined = (np.r_[getattr(start, name), getattr(found, name)] for name in ("mean", "low", "high"))
    return Band((0, *found.step), *joined)


def knob_paths(cell: Cell) -> list[str]:
    return list(dict.fromkeys(path for run in _done(cell) for path in run.curves.knobs))


def late_gain(cell: Cell, metric: Metric) -> float | None:
    """Return how much better the mean validation curve ends than its best value in the first 80% of training."""
    curve = val_band(cell, metric.name, 0.5)
    if curve is None or all(run.stopped_step for run in _done(cell)):
        return None
    scores = metric.sign * curve.mean
    early = scores[np.array(curve.step) <= 0.8 * curve.step[-1]]
    return float(scores[-1] - early.max()) if early.size else None


def reach(cell: Cell, baseline: Cell, metric: Metric) -> Reach | None:
    """Measure how soon `cell` reaches the baseline's score. Seeds on which the baseline diverged are left out."""
    sign, targets = metric.sign, baseline.values("val", metric.name)
    for seed, run in baseline.runs.items():
        # With `train.eval_examples`, a curve has fewer examples than the score, so it is compared with a curve.
        if run.val and run.initial_val and run.initial_val.n != run.val.n and run.selected_step in run.curves.step:
            targets[seed] = run.curves.val[metric.name][run.curves.step.index(run.selected_step)]
    firsts = []
    for seed, run in cell.runs.items():
        if seed in targets and baseline.rows[seed].status == "done":
            scores = run.curves.val.get(metric.name, ()) if run.status == "done" else ()
            curve = zip(run.curves.step, scores, strict=False)
            goal = sign * targets[seed] - _STORED * abs(targets[seed])
            firsts.append(next((step for step, score in curve if sign * score >= goal), math.inf))
    if not firsts:
        return None
    steps = int(middle) if math.isfinite(middle := median_high(firsts)) else None
    step = cell.cost.step_seconds if cell.cost else None
    seconds = steps * step if steps is not None and step else None
    return Reach(sum(map(math.isfinite, firsts)), len(firsts), steps, seconds)


def site_means(cell: Cell, moment: Literal["initial", "final"], quantity: str) -> tuple[float, ...]:
    """Average one field of the probes over seeds, for each site in the order of the forward pass."""
    runs = cell.runs.values() if moment == "initial" else _done(cell)
    probed = [sites for run in runs if run.probes and (sites := getattr(run.probes, moment))]
    return tuple(fmean(getattr(probe, quantity) for probe in site) for site in zip(*probed, strict=False))


def used_shapes(cell: Cell) -> dict[str, UsedShape]:
    """Return each hidden function by its label, from the run in which its inputs' range has the median width."""
    found = grouped((shape for run in _done(cell) if run.probes for shape in run.probes.shapes), lambda each: each.part)
    return {
        part: sorted(own, key=lambda each: each.highest - each.lowest)[len(own) // 2] for part, own in found.items()
    }


def estimated_inputs(cell: Cell) -> tuple[float, float] | None:
    """Return the usual range of all sites' inputs after training, as a mean over seeds, or None without probes."""
    finals = [run.probes.final for run in _done(cell) if run.probes and run.probes.final]
    ends = [[end for site in sites for end in site.usual_range] for sites in finals]
    return (fmean(map(min, ends)), fmean(map(max, ends))) if ends else None


def _done(cell: Cell) -> list[RunRecord]:
    return [run for run in cell.runs.values() if run.status == "done"]


def stability(cell: Cell, split: SplitName, constant: Scores | None) -> dict[str, float | None]:
    """Summarise the stability of the cell's finished runs. None means not measured.

    A run has `collapsed` if it did not diverge, but scored no better on `split` than the `constant` predictor. `spread`
    is the standard deviation of the deciding metric over seeds. The shares of `dead` units, `saturated` inputs and
    `sparse` outputs are those after training, averaged over sites and seeds.
    """
    metric, runs, values = cell.rules.metric, cell.runs.values(), cell.values(split)
    finite = [value for seed, value in values.items() if cell.rows[seed].status == "done"]
    sites = [site for run in _done(cell) if run.probes for site in run.probes.final]
    return {
        "collapsed": sum(not beats(metric, value, constant) for value in finite) if constant and values else None,
        "spikes": sum(run.spikes for run in runs) if "training" in cell.rules.holds else None,
        "max_grad_norm": max((run.max_grad_norm for run in runs if run.max_grad_norm is not None), default=None),
        "spread": float(np.std(list(values.values()), ddof=1)) if len(values) > 1 else None,
        **{share: mean_of_all(getattr(site, share) for site in sites) for share in ("dead", "saturated", "sparse")},
    }


def mean_of_all(values: Iterable[float | None]) -> float | None:
    """The mean is None if any value is, since leaving out a seed that rounding broke would flatter the arm."""
    found = list(values)
    known = [value for value in found if value is not None]
    return fmean(known) if known and len(known) == len(found) else None
