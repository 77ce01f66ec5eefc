"""An arm's hidden activations, averaged over seeds: their sparsity, their outliers and the loads on experts."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from actbench.analysis.curves import mean_of_all
from actbench.analysis.paired import Estimate, estimate
from actbench.analysis.scores import Cell, grouped
from actbench.records import RunRecord, Scores
from actbench.records.runs import Deployment, Peaks, Thresholded

TOLERANCE = 0.01
"""The share by which the loss may rise for the sparsity that a table quotes."""
_MOST_LOG = 700  # The interval of two seeds can pass the range of a float.
_RUN_FIGURES = ("sparsity", "largest_activation", "kurtosis", "unrounded_loss", "int8_loss", "fp8_loss")


def measurement(run: RunRecord | None) -> Deployment | None:
    return run.probes.deployment if run and run.probes and run.status == "done" else None


def measurements(cell: Cell) -> dict[int, Deployment]:
    """Return the hidden activations by seed. A run has none if it diverged or was trained without measuring them."""
    return {seed: found for seed, run in cell.runs.items() if (found := measurement(run))}


def run_figures(found: Deployment | None) -> dict[str, float | None]:
    """Summarise one run's hidden activations over all sites. All figures are None if any site could not be measured."""
    if found is None or found.unseen_sites or not found.sites:
        return dict.fromkeys(_RUN_FIGURES)
    sparsity, largest = fmean(site.sparsity for site in found.sites), max(site.largest for site in found.sites)
    kurtosis = max((site.kurtosis for site in found.sites if site.kurtosis is not None), default=None)
    figures = sparsity, largest, kurtosis, found.loss, found.int8_loss, found.fp8_loss
    return dict(zip(_RUN_FIGURES, figures, strict=True))


def largest_activations(cell: Cell) -> dict[int, float]:
    """Return the largest magnitude that any site puts out, for each seed at which it is known."""
    largest = {seed: run_figures(found)["largest_activation"] for seed, found in measurements(cell).items()}
    return {seed: value for seed, value in largest.items() if value is not None}


def arm_figures(cell: Cell, alpha: float, constant: Scores | None) -> dict[str, float | Estimate | None]:
    """Average the `run_figures` of an arm's measured runs.

    An increase is a run's rounded loss minus its own unrounded loss, with an interval over seeds.
    """
    runs: list[dict[str, Any]] = [run_figures(found) for found in measurements(cell).values()]
    reached = [tolerated(found, constant) for found in measurements(cell).values() if found.thresholded]

    def increase(name: str) -> Estimate | None:
        if any(run[name] is None for run in runs):
            return None
        return estimate([run[name] - run["unrounded_loss"] for run in runs], alpha)

    return {
        "deployment_seeds": len(runs) if "training" in cell.rules.holds else None,
        **{name: mean_of_all(run[name] for run in runs) for name in _RUN_FIGURES},
        "int8_increase": increase("int8_loss"),
        "fp8_increase": increase("fp8_loss"),
        "sparsity_at_1pct": _estimate_of_all([each.sparsity if each else None for each in reached], alpha),
        "seeds_within_1pct": sum(each.is_lower_bound for each in reached if each) if reached else None,
    }


def site_figures(cell: Cell) -> Iterator[dict[str, str | float | None]]:
    """Average each site's outputs over the seeds that were measured, in the order of the forward pass."""
    for seeds in zip(*(found.sites for found in measurements(cell).values()), strict=False):
        yield {
            "site": seeds[0].site,
            "seeds": len(seeds),
            "sparsity": mean_of_all(site.sparsity for site in seeds),
            "largest_activation": mean_of_all(site.largest for site in seeds),
            "kurtosis": mean_of_all(site.kurtosis for site in seeds),
        }


def _curve(found: Deployment | None) -> list[Thresholded]:
    """Return a run's sparsity and loss from no threshold to the highest, or nothing if it was not thresholded."""
    if not (found and found.thresholded):
        return []
    zeros = fmean(site.sparsity for site in found.sites)
    return [Thresholded(level=0, sparsity=zeros, loss=found.loss), *found.thresholded]


class Tolerated(NamedTuple):
    """The sparsity at which a run's loss first passes the `TOLERANCE`."""

    sparsity: float
    is_lower_bound: bool
    """Whether even the highest threshold stayed within the tolerance."""


def tolerated(found: Deployment | None, constant: Scores | None) -> Tolerated | None:
    """Interpolate linearly between the two thresholds on either side of the tolerance.

    A run has no figure if the `constant` predictor's validation loss is within the tolerance, since the run could then
    lose all of its activations.
    """
    if not (found and (curve := _curve(found))):
        return None
    limit = (1 + TOLERANCE) * found.loss
    if constant and constant.metrics["loss"] <= limit:
        return None
    for below, above in pairwise(curve):
        if above.loss is None or below.loss is None:
            return Tolerated(below.sparsity, False)
        if above.loss > limit:
            part = (limit - below.loss) / (above.loss - below.loss)
            return Tolerated(below.sparsity + part * (above.sparsity - below.sparsity), False)
    return Tolerated(curve[-1].sparsity, True)


def threshold_figures(cell: Cell, alpha: float) -> Iterator[dict[str, Any]]:
    """Average the sparsity and the loss at each level. An increase is a share of the same run's unchanged loss."""
    points = [(point, found.loss) for found in measurements(cell).values() for point in _curve(found)]
    for level, own in grouped(points, lambda pair: pair[0].level).items():
        increases = [point.loss / plain - 1 if plain and point.loss is not None else None for point, plain in own]
        yield {
            "level": level,
            "seeds": len(own),
            "sparsity": estimate([point.sparsity for point, _ in own], alpha),
            "loss": _estimate_of_all([point.loss for point, _ in own], alpha),
            "increase": _estimate_of_all(increases, alpha),
        }


def peaks_of(run: RunRecord | None) -> Peaks | None:
    return run.probes.peaks if run and run.probes else None


def _sound_peaks(cell: Cell) -> list[Peaks]:
    return [found for run in cell.runs.values() if run.status == "done" and (found := peaks_of(run))]


def peak_figures(cell: Cell, alpha: float) -> Iterator[dict[str, Any]]:
    """Average each site's largest output at each step, over the runs that did not diverge."""
    runs = _sound_peaks(cell)
    for site in runs[0].largest if runs else ():
        points = sorted((pair for run in runs for pair in zip(run.step, run.largest[site], strict=True)), key=_step)
        for step, own in grouped(points, _step).items():
            largest = geometric_estimate([value for _, value in own], alpha)
            yield {"site": site, "step": step, "seeds": len(own), "largest_activation": largest}


def _step(point: tuple[int, float | None]) -> int:
    return point[0]


def highest_peaks(cell: Cell, alpha: float) -> list[Estimate | None]:
    """Average, for each site, the largest output that a run had at any measured step."""
    by_site = zip(*(run.largest.values() for run in _sound_peaks(cell)), strict=True)
    highest = ([None if None in run else max(filter(None, run), default=0) for run in site] for site in by_site)
    return [geometric_estimate(values, alpha) for values in highest]


def load_figures(cell: Cell, alpha: float) -> Iterator[dict[str, Any]]:
    """Average the loads of each layer of experts by rank, from the busiest down.

    An expert's number means nothing across seeds, so means by number would look even however uneven each run is.
    """
    for seeds in zip(*(found.sites for found in measurements(cell).values()), strict=False):
        ranked = (sorted(site.loads, reverse=True) for site in seeds if site.loads)
        for rank, loads in enumerate(zip(*ranked, strict=True), 1):
            yield {
                "site": seeds[0].site,
                "rank": rank,
                "seeds": len(loads),
                "load": estimate(loads, alpha),
                "unused": loads.count(0) / len(loads),
            }


def geometric_estimate(values: Sequence[float | None], alpha: float) -> Estimate | None:
    """Return the geometric mean with the interval of the logarithms, or None unless every value is positive."""
    found = _estimate_of_all([math.log(value) if value else None for value in values], alpha)
    return found and Estimate(*(math.exp(min(end, _MOST_LOG)) for end in vars(found).values() if end is not None))


def _estimate_of_all(values: Sequence[float | None], alpha: float) -> Estimate | None:
    known = [value for value in values if value is not None]
    return estimate(known, alpha) if len(known) == len(values) else None
