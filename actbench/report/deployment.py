"""The tables and rows on hidden activations: their sparsity, their outliers, and the cost of rounding them."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from actbench.analysis.cells import Cell, ComparisonGroup
from actbench.analysis.curves import SiteFigures, arm_figures, measurements, site_figures
from actbench.analysis.paired import Estimate
from actbench.analysis.results import Analysis
from actbench.report import numbers
from actbench.report.table import Table, listing


def summary(results: Analysis, group: ComparisonGroup, compact: bool = False) -> Table:
    """One row per arm. It has no rows if no arm was measured. `compact` suits a terminal, and has a shorter note."""
    measured = [found for cell in group.cells for found in measurements(cell).values()]
    rows = []
    for cell in group.cells if measured else ():
        found = arm_figures(cell, results.alpha)
        rows.append(
            [
                cell.arm.name,
                numbers.share(found.means.sparsity),
                numbers.figure(found.means.largest_activation),
                numbers.figure(found.means.kurtosis),
                numbers.figure(found.means.unrounded_loss, 4),
                _increase(found.int8_increase, found.means.unrounded_loss, compact),
                _increase(found.fp8_increase, found.means.unrounded_loss, compact),
            ]
        )
    unit = "token" if results.study.manifest.data.task == "language" else "example"
    examples = numbers.count(min((found.n for found in measured), default=0), f"validation {unit}")
    note = f"On {examples}. int8 and FP8 are what rounding the hidden activations adds to the loss."
    if not compact:
        note = (
            f"The selected weights on {examples}, as means over seeds. Sparsity is the share of exact zeros among a "
            "site's outputs, averaged over sites. The largest magnitude and the kurtosis (3 for a normal distribution) "
            "are those of the site where each is highest. int8 and FP8 are what rounding every site's outputs adds to "
            f"the loss on the same {unit}s, ± its {numbers.level(results.alpha)} interval. Each site has one scale, "
            "which takes its largest magnitude to 127 in int8 and to 448 in FP8 (E4M3). Weights are not rounded."
        )
    return Table(
        f"{group.setting}: hidden activations of the {group.stage} runs",
        ["activation", "sparsity", "largest", "kurtosis", "loss", "int8", "FP8"],
        rows,
        [note, *_gaps(group)] if measured else [],
    )


def by_site(results: Analysis, group: ComparisonGroup) -> Table:
    rows = [[cell.arm.name, site.site, *_entries(site)] for cell in group.cells for site in site_figures(cell)]
    title = f"{group.setting}: hidden activations by site"
    note = f"Sites are in the order of the forward pass, and figures are means over the {group.stage} runs."
    return Table(title, ["activation", "site", "sparsity", "largest", "kurtosis"], rows, [note], labels=2)


def arm_fields(results: Analysis, cell: Cell) -> dict[str, Any]:
    """The fields that an arm's row gets."""
    fields = asdict(arm_figures(cell, results.alpha))
    return {"deployment_seeds": fields.pop("seeds"), **fields.pop("means"), **fields}


def _entries(site: SiteFigures) -> list[str]:
    return [numbers.share(site.sparsity), numbers.figure(site.largest_activation), numbers.figure(site.kurtosis)]


def _increase(found: Estimate | None, loss: float | None, compact: bool) -> str:
    """Digits beyond the loss's fifth are left out, even where the interval would support them."""
    if found is None or loss is None:
        return numbers.MISSING
    place = max(numbers.last_place(found.half_width, found.mean), numbers.last_place(None, loss) - 2)
    half_width = [] if found.half_width is None else [numbers.rounded(found.half_width, place)]
    return ("±" if compact else " ± ").join([numbers.rounded(found.mean, place, "+"), *half_width])


def _gaps(group: ComparisonGroup) -> Iterator[str]:
    """Notes on why a figure is missing, or stands on fewer seeds than the arm's score."""
    measured = {cell: measurements(cell) for cell in group.cells}
    if any(found.unseen_sites for by_seed in measured.values() for found in by_seed.values()):
        yield "Sites inside the model's own scan, remat or jit cannot be seen, so figures over all sites are n/a."
    if short := [
        f"{len(by_seed)} of {len(cell.runs)} for {cell.arm.name}"
        for cell, by_seed in measured.items()
        if len(by_seed) < len(cell.runs)
    ]:
        yield f"The runs measured are {listing(short)}. The others diverged, or were trained without this measurement."
