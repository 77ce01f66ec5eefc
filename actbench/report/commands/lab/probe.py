"""The result of `probe` as text."""

from collections.abc import Sequence

from actbench.records.runs import TINY_SLOPE, ArmView
from actbench.report import terminal
from actbench.report.commands.lab import number
from actbench.report.table import Table

_HEADER = ("site", "mean", "variance", "E[z²]", "theory", "dead", "saturated", "sparse", "gradient")
_LEGEND = (
    "Moments are of each site's input z, and theory is E[z²] at infinite width. Dead: units whose slope is 0 on every "
    f"example. Saturated: inputs with a slope under {TINY_SLOPE:g}. Sparse: outputs that are exactly 0. Gradient: the "
    "norm of the mean loss's gradient in z."
)


def label(arm: ArmView) -> str:
    within = "".join(f" [{name}]" for name in (arm.rung, arm.ablation) if name)
    return f"{arm.name or arm.activation} in {arm.model}{within}"


def probe_text(arms: Sequence[ArmView], width: int) -> str:
    return "\n\n".join([*(terminal.table(_table(arm), width) for arm in arms), terminal.paragraph(_LEGEND, width)])


def _table(arm: ArmView) -> Table:
    rows = [
        [
            site.site,
            *(number(x, 3) for x in (site.mean, site.variance, site.second_moment, site.predicted_second_moment)),
            *("n/a" if x is None else f"{x:.0%}" for x in (site.dead, site.saturated, site.sparse)),
            number(site.grad_norm, 2),
        ]
        for site in arm.sites
    ]
    notes = [*arm.problems] or ["No problem found at initialisation."]
    notes += [f"No prediction: {arm.no_theory}."] if arm.no_theory else []
    return Table(f"{label(arm)}: init={arm.init}, seed {arm.seed}, {arm.examples} examples", _HEADER, rows, notes)
