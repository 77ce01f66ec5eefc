"""The tables of hidden activations: by arm, by site, and the loads on experts."""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter, methodcaller

from actbench.analysis.hidden import TOLERANCE, measurements
from actbench.analysis.paired import Estimate
from actbench.analysis.scores import ComparisonGroup, grouped
from actbench.report import numbers, wording
from actbench.report.numbers import figure
from actbench.report.rows import Row, Rows
from actbench.report.table import Column, Table, evenly_spaced, listing, tabulate

_MOST_RANKS = 8
_ACTIVATION, _SITE = Column("activation", "_name"), Column("site", "site")
_SPARSITY, _LARGEST = Column("sparsity", "sparsity", numbers.share), Column("largest", "largest_activation", figure)


def by_arm(rows: Rows, group: ComparisonGroup, brief: bool) -> Table:
    """Show the hidden activations: their sparsity, their outliers, and the cost of zeroing or rounding them."""
    measured = [found for cell in group.cells for found in measurements(cell).values()]
    unit, level = "token" if wording.is_language(rows.results) else "example", numbers.level(rows.results.alpha)
    examples = numbers.count(min((found.n for found in measured), default=0), f"validation {unit}")
    has_thresholds, space = any(found.thresholded for found in measured), "" if brief else " "
    tolerated = f"at +{TOLERANCE:.0%}"
    note = f"On {examples}. int8 and FP8 are what rounding the hidden activations adds to the loss."
    thresholds = f' "{tolerated}" is the sparsity at which zeroing the smallest adds {TOLERANCE:.0%} to it.'
    if not brief:
        note = (
            f"The selected weights on {examples}, as means over seeds. Sparsity is the share of exact zeros among "
            "a site's outputs, averaged over sites. The largest magnitude and the kurtosis (3 for a normal "
            "distribution) are those of the site where each is highest. int8 and FP8 are what rounding every "
            f"site's outputs adds to the loss on the same {unit}s, ± its {level} interval. Each site has "
            "one scale, which takes its largest magnitude to 127 in int8 and to 448 in FP8 (E4M3). Weights are "
            "not rounded."
        )
        thresholds = (
            f' "{tolerated}" is the sparsity at which zeroing the smallest outputs raises that loss by '
            f"{TOLERANCE:.0%}. Every site gives up the same share of its nonzero outputs, by a threshold that is set "
            "on training examples."
        )
    arms = rows.arms(group) if measured else []
    thresholded = [row for row in arms if row["seeds_within_1pct"] is not None]
    if any(row["sparsity_at_1pct"] is None for row in thresholded):
        thresholds += " It is n/a if some run's loss is about as high as a constant predictor's, or higher."
    if any(row["sparsity_at_1pct"] and row["seeds_within_1pct"] for row in thresholded):
        thresholds += " A figure with > is a lower bound, because no threshold cost some run that much."
    columns = [
        _ACTIVATION,
        _SPARSITY,
        Column(tolerated, partial(_tolerated, space), when=has_thresholds),
        _LARGEST,
        Column("kurtosis", "kurtosis", figure, when=not (brief and has_thresholds)),  # A terminal has room for one.
        Column("loss", "unrounded_loss", partial(figure, digits=4)),
        Column("int8", partial(_increase, space, "int8_increase")),
        Column("FP8", partial(_increase, space, "fp8_increase")),
    ]
    title = wording.titled(group, f"hidden activations of the {group.stage} runs")
    return tabulate(title, arms, columns, [note + thresholds * has_thresholds, *_gaps(group)])


def _tolerated(space: str, row: Row) -> str | None:
    found = row["sparsity_at_1pct"]
    return found and f">{space}" * bool(row["seeds_within_1pct"]) + _percent(found, space)


def _percent(share: Estimate, space: str = " ") -> str:
    """Format a share and its interval in percent, to no finer than a tenth."""
    half_width = None if share.half_width is None else 100 * share.half_width
    digit = min(0, max(-1, numbers.last_digit(half_width, 1)))
    parts = [100 * share.mean, *([] if half_width is None else [half_width])]
    return f"{space}±{space}".join(numbers.rounded(part, digit) for part in parts) + "%"


def _increase(space: str, field: str, row: Row) -> str | None:
    """Digits beyond the loss's fifth are left out, even where the interval would support them."""
    found, loss = row[field], row["unrounded_loss"]
    if found is None or loss is None:
        return None
    digit = max(numbers.last_digit(found.half_width, found.mean), numbers.last_digit(None, loss) - 2)
    half_width = [] if found.half_width is None else [numbers.rounded(found.half_width, digit)]
    return f"{space}±{space}".join([numbers.rounded(found.mean, digit, "+"), *half_width])


def _gaps(group: ComparisonGroup) -> Iterator[str]:
    """Explain why a figure on hidden activations is missing, or stands on fewer seeds than the arm's score."""
    measured = {cell: measurements(cell) for cell in group.cells}
    if any(found.unseen_sites for by_seed in measured.values() for found in by_seed.values()):
        yield "Sites inside the model's own scan, remat or jit cannot be seen, so figures over all sites are n/a."
    if short := [
        f"{len(by_seed)} of {len(cell.runs)} for {cell.arm.name}"
        for cell, by_seed in measured.items()
        if len(by_seed) < len(cell.runs)
    ]:
        yield f"The runs measured are {listing(short)}. The others diverged, or were trained without this measurement."
    counts = {cell: sum(bool(found.thresholded) for found in by_seed.values()) for cell, by_seed in measured.items()}
    if any(counts.values()) and (
        short := [
            f"{n} of {len(cell.runs)} for {cell.arm.name}" for cell, n in counts.items() if n < len(measured[cell])
        ]
    ):
        yield f"The runs measured with thresholds are {listing(short)}."


def by_site(rows: Rows, group: ComparisonGroup) -> Table:
    note = f"Sites are in the order of the forward pass, and figures are means over the {group.stage} runs."
    title = wording.titled(group, "hidden activations by site")
    columns = [_ACTIVATION, _SITE, _SPARSITY, _LARGEST, Column("kurtosis", "kurtosis", figure)]
    return tabulate(title, rows.sites(group), columns, [note], labels=2)


def loads(rows: Rows, group: ComparisonGroup) -> Table:
    """Show the loads in each layer of experts, from the busiest expert to the idlest."""
    layers = grouped(rows.loads(group), itemgetter("_name", "site")).values()
    experts = max(map(len, layers), default=1)
    ranks = evenly_spaced(range(1, experts + 1), _MOST_RANKS)
    merged = [
        own[0] | {f"rank {row['rank']}": row["load"] for row in own} | {"unused": sum(row["unused"] for row in own)}
        for own in layers
    ]
    columns = [
        _ACTIVATION,
        _SITE,
        Column("busiest", "load", _percent),
        *(
            Column(f"rank {n}", methodcaller("get", f"rank {n}"), lambda load: numbers.share(load.mean))
            for n in ranks[1:]
        ),
        Column("unused", "unused", "{:.1f}".format),
    ]
    note = (
        f"The share of the router's choices that each expert gets on the validation examples, with the {group.stage} "
        "runs' selected weights. Each run's experts are ranked by their load before the mean over seeds is taken, and "
        f"the busiest has its {numbers.level(rows.results.alpha)} interval. An even load of {experts} experts is "
        f"{numbers.share(1 / experts)}. Unused is the mean number of experts that were never chosen."
    )
    return tabulate(wording.titled(group, "loads on the experts"), merged, columns, [note], labels=2)
