"""How smoothly an arm trained."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np

from actbench.analysis.cells import Cell, SplitName
from actbench.analysis.tuning import Sensitivity, sensitivity
from actbench.records import Scores, Study
from actbench.tasks.metrics import Metric


@dataclass(frozen=True)
class Stability:
    """Over a cell's finished runs. None is a figure that was not measured."""

    collapsed: int | None
    """Runs that stayed finite and did no better than the constant predictor."""
    spikes: int
    max_grad_norm: float | None
    spread: float | None
    """The standard deviation of the deciding metric over seeds."""
    dead: float | None
    saturated: float | None
    sparse: float | None
    """Means over sites and seeds, after training."""
    sensitivity: Sensitivity | None


def beats(metric: Metric, value: float, constant: Scores) -> bool:
    """Whether a score is better than the constant predictor's by more than float32 rounding."""
    floor = constant.metrics[metric.name]
    return metric.sign * (value - floor) > 1e-6 * abs(floor)


def stability(study: Study, cell: Cell, split: SplitName, constant: Scores | None) -> Stability:
    """`constant` is the constant predictor's score on `split`."""
    metric, runs = study.manifest.metric_definition, cell.runs.values()
    values = cell.values(split, metric.name)
    finite = [value for seed, value in values.items() if cell.runs[seed].status == "done"]
    sites = [site for run in runs if run.probes and run.status == "done" for site in run.probes.final]
    return Stability(
        collapsed=sum(not beats(metric, value, constant) for value in finite) if constant and values else None,
        spikes=sum(run.spikes for run in runs),
        max_grad_norm=max((run.max_grad_norm for run in runs if run.max_grad_norm is not None), default=None),
        spread=float(np.std(list(values.values()), ddof=1)) if len(values) > 1 else None,
        dead=fmean(site.dead for site in sites) if sites else None,
        saturated=fmean(site.saturated for site in sites) if sites else None,
        sparse=fmean(site.sparse for site in sites) if sites else None,
        sensitivity=sensitivity(study, cell) if cell.stage == "tuned" else None,
    )
