"""Statistics of how stable an arm's training was."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np

from actbench.analysis.cells import Cell, SplitName
from actbench.analysis.tuning import Sensitivity, sensitivity
from actbench.records import Scores, Study
from actbench.tasks.metrics import Metric


@dataclass(frozen=True)
class Stability:
    """Stability statistics over the finished runs of one arm and stage. None means not measured."""

    collapsed: int | None
    """The number of runs that did not diverge, but scored no better than the constant predictor."""
    spikes: int
    max_grad_norm: float | None
    spread: float | None
    """The standard deviation of the deciding metric over seeds."""
    dead: float | None
    saturated: float | None
    sparse: float | None
    """The shares of dead units, saturated inputs and zero outputs after training, averaged over sites and seeds."""
    sensitivity: Sensitivity | None


def beats(metric: Metric, value: float, constant: Scores) -> bool:
    """Whether a score is better than the constant predictor's by more than float32 rounding."""
    floor = constant.metrics[metric.name]
    return metric.sign * (value - floor) > 1e-6 * abs(floor)


def stability(study: Study, cell: Cell, split: SplitName, constant: Scores | None) -> Stability:
    """Summarise the stability of the cell's runs. `constant` holds the constant predictor's scores on `split`."""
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
