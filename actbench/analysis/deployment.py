"""What an arm's hidden activations are like after training, and what rounding them costs, over the reported seeds."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from actbench.analysis.cells import Cell
from actbench.analysis.paired import Estimate, estimate
from actbench.records import RunRecord
from actbench.records.probes import Deployment


@dataclass(frozen=True)
class RunFigures:
    """One run's figures over all of its sites. None means not measured, and so it is if any site was out of sight."""

    sparsity: float | None = None
    """The mean over sites."""
    largest_activation: float | None = None
    kurtosis: float | None = None
    """The largest over sites."""
    unrounded_loss: float | None = None
    int8_loss: float | None = None
    fp8_loss: float | None = None


@dataclass(frozen=True)
class ArmFigures:
    seeds: int
    """The number of runs that were measured."""
    means: RunFigures
    int8_increase: Estimate | None
    fp8_increase: Estimate | None
    """A run's rounded loss minus its own unrounded loss, with an interval over seeds."""


@dataclass(frozen=True)
class SiteFigures:
    """Means over the seeds that were measured."""

    site: str
    seeds: int
    sparsity: float | None
    largest_activation: float | None
    kurtosis: float | None


def measurement(run: RunRecord | None) -> Deployment | None:
    return run.probes.deployment if run and run.probes and run.status == "done" else None


def measurements(cell: Cell) -> dict[int, Deployment]:
    """By seed. A run has none if it diverged, was not probed, or is older than this measurement."""
    return {seed: found for seed, run in cell.runs.items() if (found := measurement(run))}


def run_figures(found: Deployment | None) -> RunFigures:
    if found is None or found.unseen_sites or not found.sites:
        return RunFigures()
    return RunFigures(
        sparsity=fmean(site.sparsity for site in found.sites),
        largest_activation=max(site.largest for site in found.sites),
        kurtosis=max((site.kurtosis for site in found.sites if site.kurtosis is not None), default=None),
        unrounded_loss=found.loss,
        int8_loss=found.int8_loss,
        fp8_loss=found.fp8_loss,
    )


def largest_activations(cell: Cell) -> dict[int, float]:
    """The largest magnitude that any site puts out, by seed. Seeds at which it is not known are left out."""
    largest = {seed: run_figures(found).largest_activation for seed, found in measurements(cell).items()}
    return {seed: value for seed, value in largest.items() if value is not None}


def arm_figures(cell: Cell, alpha: float) -> ArmFigures:
    runs = [vars(run_figures(found)) for found in measurements(cell).values()]

    def increase(name: str) -> Estimate | None:
        if any(run[name] is None for run in runs):
            return None
        return estimate([run[name] - run["unrounded_loss"] for run in runs], alpha)

    means = RunFigures(**{name: _mean(run[name] for run in runs) for name in vars(RunFigures())})
    return ArmFigures(len(runs), means, increase("int8_loss"), increase("fp8_loss"))


def site_figures(cell: Cell) -> list[SiteFigures]:
    """In the order of the forward pass."""
    return [
        SiteFigures(
            site=seeds[0].site,
            seeds=len(seeds),
            sparsity=_mean(site.sparsity for site in seeds),
            largest_activation=_mean(site.largest for site in seeds),
            kurtosis=_mean(site.kurtosis for site in seeds),
        )
        for seeds in zip(*(found.sites for found in measurements(cell).values()), strict=False)
    ]


def _mean(values: Iterable[float | None]) -> float | None:
    """None if any value is, since leaving out the seed at which rounding broke the model would flatter the arm."""
    found = list(values)
    known = [value for value in found if value is not None]
    return fmean(known) if known and len(known) == len(found) else None
