"""A ladder's plates: its results as the figures against size take them."""

import math
from collections.abc import Callable, Iterator, Sequence

from actbench.analysis.cells import Cell
from actbench.analysis.curves import largest_activations
from actbench.analysis.ladder import Ladder
from actbench.analysis.paired import Estimate, estimate
from actbench.analysis.results import Analysis
from actbench.analysis.tuning import edge
from actbench.report import wording
from actbench.report.figures import scaling
from actbench.report.figures.palette import styles


def size_charts(results: Analysis, ladder: Ladder) -> Iterator[tuple[str, Sequence[scaling.SizeChart]]]:
    """Each kind of chart with its caption."""
    style, captions = styles(results), scaling.captions(results.alpha)
    yield captions["speedup"], scaling.speedup_charts(ladder.scaling, style)
    yield captions["score"], scaling.score_charts(ladder.scaling, style, wording.measure(results), results.alpha)
    if results.is_imported:
        return
    firsts = {group.rung: group.cells[0].arm for group in ladder.groups}
    by_params = len({arm.params for arm in firsts.values()}) == len(firsts)
    sizes = {rung: arm.params if by_params else arm.total_flops for rung, arm in firsts.items()}

    def marks(value: Callable[[Cell], Estimate | None], hollow: Callable[[Cell], object]) -> dict[str, list]:
        return {
            name: [
                scaling.Mark(c.arm.rung or "", sizes[c.arm.rung], value(c), bool(hollow(c)), c.no_valid_setting)
                for c in ladder.cells(name)
            ]
            for name in (cell.arm.name for cell in ladder.groups[0].cells)
        }

    def rate(cell: Cell) -> Estimate | None:
        return Estimate(cell.trial.learning_rate) if cell.trial and cell.stage == "tuned" else None

    def largest(cell: Cell) -> Estimate | None:
        """The interval is taken of the logarithms, as the axis is."""
        logs = estimate([math.log(value) for value in largest_activations(cell).values() if value], results.alpha)
        return logs and Estimate(*(math.exp(end) for end in (logs.mean, logs.low, logs.high) if end is not None))

    size = "parameters" if by_params else "training FLOPs"
    yield captions["rate"], scaling.rate_charts(marks(rate, lambda cell: edge(cell.selection)), style, size)
    yield captions["activation"], scaling.activation_charts(marks(largest, lambda cell: False), style, size)
