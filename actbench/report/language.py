"""A language model's scores in all their units, side by side."""

from actbench.analysis.cells import ComparisonGroup
from actbench.analysis.results import Analysis
from actbench.report import numbers, wording
from actbench.report.table import Table

_UNITS = ("loss", "bits_per_byte", "perplexity")


def units(results: Analysis, group: ComparisonGroup) -> Table:
    """It has no rows unless the text's bytes are known."""
    is_known = "bits_per_byte" in results.study.manifest.data.metrics
    rows = [
        [
            cell.arm.name,
            *(numbers.plus_minus(cell.estimate(results.split, name, results.level(cell))) for name in _UNITS),
        ]
        for cell in group.cells
        if is_known and cell.runs
    ]
    note = (
        f"Of the {group.stage} stage. The loss is in nats per token. Only bits per byte can be compared with the "
        "scores of a model that has another tokenizer."
    )
    title = f"{group.setting}: {wording.SPLITS[results.split]} scores per token and per byte"
    return Table(title, ["activation", *map(wording.metric_name, _UNITS)], rows, [note])
