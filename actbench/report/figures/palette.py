"""Gives each activation a colour and a marker, which are the same in every figure."""

from dataclasses import dataclass

from actbench.analysis.results import Analysis

# Okabe and Ito's colours for colour-blind readers, without their yellow, which is faint on white.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = ("s", "^", "D", "v", "P", "h", ">")


@dataclass(frozen=True)
class Style:
    colour: str
    marker: str
    sheet: int | None
    """The index of the figure that shows this activation when a line chart is split to avoid repeating colours.

    None means that it appears in all of them.
    """


def styles(results: Analysis) -> dict[str, Style]:
    """Return each activation's style by name. The first baseline is black, and is in every part of a split chart."""
    first = next((group.baselines[0].arm.name for group in results.groups if group.baselines), None)
    arms = results.study.manifest.arms
    found = {arm.name: Style("#8c8c8c", "o", None) for arm in arms if arm.reference}
    found |= {first: Style("#000000", "o", None)} if first else {}
    others = [name for name in dict.fromkeys(arm.name for arm in arms) if name not in found]
    for index, name in enumerate(others):
        sheet, colour = divmod(index, len(COLOURS))
        found[name] = Style(COLOURS[colour], _MARKERS[index % len(_MARKERS)], sheet)
    return found
