"""How many held-out examples it takes to tell two arms apart by one margin, judged on the validation split."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from cells import Cell
from runs import NotMeasured, Run, Runs, Settings, spelled, trained

FILE = Path(__file__).with_name("held_out.json")
_MEANS: dict[str, tuple[str, Callable[[float], float]]] = {
    "accuracy": ("correct", float),
    "bits per byte": ("loss", float),  # The margin is a share, so the unit does not matter.
    "rmse": ("squared_error", math.sqrt),
    "psnr": ("squared_error", lambda error: -10 * math.log10(error)),
}
"""For each metric, the per-example column that it reads, and the metric as a function of that column's mean."""


def examples_needed(runs: Runs, arms: Sequence[Cell], settings: Settings, seeds: int) -> int:
    """Return the size of a split on which the 95% interval of two arms' difference reaches one margin to each side.

    Each arm is at its best rate, and averaged over seeds. For a text, the size is in windows.
    """
    known, cell = json.loads(FILE.read_text()) if FILE.exists() else {}, arms[0]
    key = " ".join([cell.data, cell.model, *(arm.activation for arm in arms), spelled(settings), f"seeds={seeds}"])
    if key not in known:
        if not runs.trains:
            raise NotMeasured(key)
        first, second = (np.mean([_by_example(runs, arm, settings, seed) for seed in range(seeds)], 0) for arm in arms)
        metric, mean, step = _MEANS[cell.metric][1], first.mean(), 1e-7
        margins_per_unit = cell.lead(metric(mean + step), metric(mean)) / step
        known[key] = round((1.96 * np.std(first - second, ddof=1) * margins_per_unit) ** 2)
        FILE.write_text(json.dumps(known, indent=2) + "\n")
    return known[key]


def _by_example(runs: Runs, cell: Cell, settings: Settings, seed: int) -> np.ndarray:
    rate = cell.best_rate(runs, settings)
    run = Run(cell.data, cell.model, cell.activation, spelled({**cell.fixed, **settings}), rate, seed)
    pack, result = trained(run, keeps_weights=True)
    program = pack.program
    columns = program.evaluate(program.loaded([result.weights]), program.workload.data.val).columns
    return columns[_MEANS[cell.metric][0]][0].astype(np.float64)
